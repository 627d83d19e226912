"""Turns the manager's `eviction=` argument into a policy that can be relied on."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

from prefixkv._checks import check_type
from prefixkv.core.cache.policy import CachedRun, EvictionPolicy, ServedRequest
from prefixkv.core.eviction.adaptive.policy import Adaptive
from prefixkv.core.eviction.lru import LRU
from prefixkv.errors import InvalidValueError

_log = logging.getLogger("prefixkv")

POLICIES: dict[str, Callable[[int], EvictionPolicy]] = {"lru": lambda _: LRU(), "adaptive": Adaptive}
"""Each is made from the size of a checkpoint, in tokens of KV."""


def choose_policy(eviction: str | EvictionPolicy, checkpoint_tokens: int) -> EvictionPolicy:
    check_type("eviction", eviction, str, EvictionPolicy)
    if isinstance(eviction, EvictionPolicy):
        return _Guarded(eviction)
    if eviction not in POLICIES:
        raise InvalidValueError(f"eviction must be one of {list(POLICIES)} or an EvictionPolicy, not {eviction!r}")
    return POLICIES[eviction](checkpoint_tokens)


class _Guarded(EvictionPolicy):
    """A host's policy, with an LRU beside it that takes over for good at its first fault.

    Policies are called in the middle of changes to the tree, where an exception would leave it broken.
    """

    def __init__(self, policy: EvictionPolicy) -> None:
        self._policy: EvictionPolicy | None = policy
        self._fallback = LRU()
        self._runs: set[CachedRun] = set()

    def start(self, capacity: int, block_size: int) -> None:
        self._call("start", capacity, block_size)

    def admit(self, request: ServedRequest) -> None:
        self._call("admit", request)

    def add(self, run: CachedRun, request: ServedRequest | None) -> None:
        self._runs.add(run)
        self._fallback.add(run, request)
        self._call("add", run, request)

    def remove(self, run: CachedRun) -> None:
        self._runs.remove(run)
        self._fallback.remove(run)
        self._call("remove", run)

    def victim(self) -> CachedRun:
        run: CachedRun = self._call("victim")
        return self._fallback.victim() if self._policy is None else run

    def _call(self, method: str, *args: object) -> Any:
        if self._policy is None:
            return None
        try:
            result = getattr(self._policy, method)(*args)
            if method == "victim" and result not in self._runs:
                raise InvalidValueError(f"victim() returned {result!r}, which cannot be evicted")
        except Exception:
            _log.exception("eviction policy %r failed; evicting by LRU from now on", self._policy)
            self._policy = result = None
        return result
