"""The interface between the manager and an eviction policy."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol


class CachedRun(Protocol):
    """A node of the radix tree, as a policy sees it. Hashable by identity; only `note` may be written.

    A run can get shorter while a policy has it: at its end by eviction, at its start by a hit on a part of it.
    """

    note: Any
    """The policy's own, `None` at first."""

    @property
    def offset(self) -> int:
        """The position of its first token."""

    @property
    def num_tokens(self) -> int:
        """Its length in tokens."""

    @property
    def parent(self) -> CachedRun | None:
        """The run that it continues. At the start of a prompt that is an empty run, which is never evictable."""

    @property
    def is_leaf(self) -> bool:
        """Whether no other cached run continues it."""

    @property
    def last_used(self) -> int:
        """A number that is higher for a run that a sequence unlocked later."""


class ServedRequest(Protocol):
    """A sequence, as a policy sees it. Valid during the call only; only `note` may be written."""

    note: Any
    """The policy's own, `None` at first. Forks inherit it."""

    @property
    def prompt_length(self) -> int:
        """The tokens that it was opened with."""

    @property
    def length(self) -> int:
        """Its tokens now, generated ones included."""

    @property
    def num_cached(self) -> int:
        """The prompt tokens that it reused."""

    @property
    def num_matched(self) -> int:
        """The prompt tokens whose KV was cached. They exceed `num_cached` where a resume point was missing."""

    def hashes(self, ends: Sequence[int], start: int = 0, parent: int | None = None) -> list[int]:
        """A 64-bit hash at each of the rising positions `ends`, as far as its tokens are known.

        Each covers adapter, salt, media, all earlier tokens and the earlier `ends`. To continue an earlier list,
        pass the position where it ended and its last hash.
        """


class EvictionPolicy(ABC):
    """Ranks the runs that are evictable. Pass an instance as `BlockManager(eviction=...)`, one per manager.

    A policy only ranks. The manager takes what it needs from the end of the victim, or of a run that continues
    it, and falls back to LRU if a policy raises or names a run that it was not given. For ranks to agree, a
    policy must not depend on time, `hash()` or set order.
    """

    def start(self, capacity: int, block_size: int) -> None:  # noqa: B027
        """Called once, with the pool's size and a block's, both in tokens."""

    def admit(self, request: ServedRequest) -> None:  # noqa: B027
        """Called once for each request that is cached, when its first step commits."""

    @abstractmethod
    def add(self, run: CachedRun, request: ServedRequest | None) -> None:
        """`run` can now be evicted: `request` unlocked it, or a lease or a waiter (`None`). Children come first."""

    @abstractmethod
    def remove(self, run: CachedRun) -> None:
        """`run` can no longer be evicted: it is in use again, or gone."""

    @abstractmethod
    def victim(self) -> CachedRun:
        """The run to evict from next. Called only while there is one; it stays until `remove`."""
