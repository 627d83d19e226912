"""A bounded memory of where runs were cut off, which lets `explain` tell "evicted" from "never seen"."""

from __future__ import annotations

from typing import Literal

from prefixkv.core.content import Content
from prefixkv.core.hashing import hash_block

Cause = Literal["evicted", "invalidated"]

_GENERATION = 2**14  # Two generations are kept: at most about 3 MB.


class History:
    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._recent: dict[int, Cause] = {}
        self._older: dict[int, Cause] = {}

    def record(self, content: Content, column: int, cause: Cause) -> None:
        """One entry for each cut, not for each block: a later match stops at the first block that went."""
        if len(self._recent) == _GENERATION:
            self._older, self._recent = self._recent, {}
        self._recent[self._name(content, column)] = cause

    def recall(self, content: Content, column: int) -> Cause | None:
        name = self._name(content, column)
        return self._recent.get(name) or self._older.get(name)

    def _name(self, content: Content, column: int) -> int:
        start = column * self._block_size
        return hash_block(content.scope.key + content.key(start, start + self._block_size), column)
