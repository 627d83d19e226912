"""Finds the evictable leaf that is worth least, at a cost that does not grow with their number."""

from __future__ import annotations

from bisect import bisect_left, bisect_right, insort
from itertools import count
from math import inf
from typing import Any

from prefixkv.core.cache.policy import CachedRun
from prefixkv.core.eviction.adaptive.hazards import AGES, Floats

_Entry = tuple[int, int, int, CachedRun]  # When it was released, a serial number, its category, and the run.


class Ranking:
    """Leaves queue by category and age. Worth rises and then falls with age, so only the ends of a queue compete."""

    def __init__(self, worth: Floats) -> None:
        self._worth: Any = worth.data  # A memoryview gives single floats faster than numpy.
        self._entries: dict[CachedRun, _Entry] = {}
        self._queues: list[list[_Entry]] = [[] for _ in worth]
        self._queued: set[CachedRun] = set()  # The others have children, and wait for them.
        self._maybe_leaves: dict[CachedRun, None] = {}
        self._lowest = [inf] * len(worth)  # For each category, the worth of its worse end,
        self._ends = [0] * len(worth)  # and which end that is.
        self._changed: dict[int, None] = {}
        self._category = 0  # The category with the lowest of all.
        self._expires = 0
        self._serial = count()

    def set_worth(self, worth: Floats) -> None:
        self._worth, self._expires = worth.data, 0

    def add(self, run: CachedRun, category: int, since: int) -> None:
        self._entries[run] = entry = (since, next(self._serial), category, run)
        if run.is_leaf:
            self._enqueue(entry)

    def remove(self, run: CachedRun) -> None:
        entry = self._entries.pop(run)
        self._maybe_leaves.pop(run, None)
        if run in self._queued:
            self._queued.remove(run)
            queue = self._queues[entry[2]]
            del queue[bisect_left(queue, entry)]
            self._changed[entry[2]] = None
        parent = run.parent
        if parent is not None and parent in self._entries:
            self._maybe_leaves[parent] = None

    def change_category(self, run: CachedRun, category: int) -> None:
        if run in self._entries:
            since = self._entries[run][0]
            self.remove(run)
            self.add(run, category, since)

    def worst(self, now: int) -> CachedRun:
        if self._maybe_leaves:
            for run in self._maybe_leaves:
                if run.is_leaf and run not in self._queued:
                    self._enqueue(self._entries[run])
            self._maybe_leaves.clear()
        if now >= self._expires:
            # Ages move slowly compared with how long runs stay, which is about as many requests as there are runs.
            self._expires = now + 2 + len(self._queued) // 16
            self._changed.update({category: None for category, queue in enumerate(self._queues) if queue})
        if self._changed:
            self._rescore(now)
        return self._queues[self._category][self._ends[self._category]][3]

    def _enqueue(self, entry: _Entry) -> None:
        self._queued.add(entry[3])
        insort(self._queues[entry[2]], entry)
        self._changed[entry[2]] = None

    def _rescore(self, now: int) -> None:
        worth, lowest = self._worth, self._lowest
        for category in self._changed:
            if queue := self._queues[category]:
                oldest, newest = now - queue[0][0], now - queue[-1][0]
                # The slight slope breaks ties as LRU would.
                old = worth[category, bisect_right(AGES, oldest) - 1] / (1 + 1e-9 * oldest)
                new = worth[category, bisect_right(AGES, newest) - 1]
                lowest[category], self._ends[category] = (new, -1) if new < old else (old, 0)
            else:
                lowest[category] = inf
        self._changed.clear()
        self._category = lowest.index(min(lowest))
