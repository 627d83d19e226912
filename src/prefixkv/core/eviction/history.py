"""A bounded memory of where runs were cut off, which lets `explain` tell "evicted" from "never seen"."""

from __future__ import annotations

from typing import Literal

from prefixkv.core.cache.run import Run
from prefixkv.core.values.content import Content
from prefixkv.core.values.hashing import hash_block

Cause = Literal["evicted", "invalidated"]

_GENERATION = 2**14  # Two generations are kept: at most about 3 MB.


class History:
    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._recent: dict[int, Cause] = {}
        self._older: dict[int, Cause] = {}

    def record(self, run: Run, column: int, cause: Cause) -> None:
        """One entry for each cut, not for each block: a later match stops at the first block that went."""
        if len(self._recent) == _GENERATION:
            self._older, self._recent = self._recent, {}
        self._recent[self._name(run if column > run.start else run.parent or run, run, column)] = cause

    def recall(self, content: Content, column: int) -> Cause | None:
        name = self._name(content, content, column)
        return self._recent.get(name) or self._older.get(name)

    def _name(self, before: Content, after: Content, column: int) -> int:
        """The blocks on both sides of the cut. Hashing all that precedes it would slow eviction down."""
        size = self._block_size
        cut = column * size
        if before is after and cut and not after.spans:
            return hash_block(after.scope.key + after.key(cut - size, cut + size), column)
        return hash_block(after.scope.key + before.key(max(0, cut - size), cut) + after.key(cut, cut + size), column)
