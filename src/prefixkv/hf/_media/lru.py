"""A small cache with a budget."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

V = TypeVar("V")


class Lru(Generic[V]):
    """Keeps the most recently used values whose sizes fit in `budget`, and always the newest."""

    def __init__(self, budget: int) -> None:
        self._budget, self._used = budget, 0
        self._entries: OrderedDict[Hashable, tuple[V, int]] = OrderedDict()

    def get(self, key: Hashable) -> V | None:
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def put(self, key: Hashable, value: V, size: int) -> None:
        _, replaced = self._entries.pop(key, (None, 0))
        self._entries[key] = value, size
        self._used += size - replaced
        while self._used > self._budget and len(self._entries) > 1:
            self._used -= self._entries.popitem(last=False)[1][1]

    def clear(self) -> None:
        self._entries.clear()
        self._used = 0
