"""`HostMirror`: a copy of the host tier's keys. It informs `probe`, `explain` and events, and no decision."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Protocol

from prefixkv.core.cache.node import Node
from prefixkv.core.outside.lookups import hit_with
from prefixkv.core.outside.tier_keys import Chain
from prefixkv.core.parts import Parts
from prefixkv.core.scheduling.state import SequenceState
from prefixkv.core.values.content import Content


class HostListener(Protocol):
    def left_pool(self, node: Node, column: int, keys: list[bytes | None]) -> None:
        """The columns of `node` from `column` on are being evicted. A tier knows each by its key, if it has one."""

    def host_changed(self, changes: Mapping[bytes, bool]) -> None: ...


class HostMirror:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self.keys: set[bytes] = set()
        self.listener: HostListener | None = None

    def update(self, changes: Mapping[bytes, bool]) -> None:
        for key, is_held in changes.items():
            (self.keys.add if is_held else self.keys.discard)(key)
        if self.listener is not None:
            self.listener.host_changed(changes)

    def count_loadable(self, content: Content, hit_length: int) -> int:
        """Count the tokens past the pool's hit that the host tier would add."""
        if not self.keys:
            return 0
        tree = self._parts.tree
        limit = content.max_hit_length if isinstance(content, SequenceState) else len(content.tokens) - 1
        chain = Chain(self._parts.model, tree.groups, content, [])
        return hit_with(self.keys, chain, tree, hit_length, limit) - hit_length
