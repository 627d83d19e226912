"""Least recently used: the default policy."""

from __future__ import annotations

import heapq
from collections import OrderedDict
from itertools import count

from prefixkv.core.cache.policy import CachedRun, EvictionPolicy, ServedRequest


class LRU(EvictionPolicy):
    def __init__(self) -> None:
        self._queue: OrderedDict[CachedRun, None] = OrderedDict()
        # A run that comes back from a lease or a waiter keeps its age, so it cannot join the end of the queue.
        self._returned: dict[CachedRun, tuple[int, int, CachedRun]] = {}
        self._heap: list[tuple[int, int, CachedRun]] = []
        self._serial = count()

    def __contains__(self, run: object) -> bool:
        return run in self._queue or run in self._returned

    def admit(self, request: ServedRequest) -> None:
        """Compiled code would have to enter the interpreter for the inherited method."""

    def add(self, run: CachedRun, request: ServedRequest | None) -> None:
        if request is not None:
            self._queue[run] = None
            return
        if len(self._heap) > 2 * len(self._returned):
            self._heap = sorted(self._returned.values())
        self._returned[run] = entry = (run.last_used, next(self._serial), run)
        heapq.heappush(self._heap, entry)

    def remove(self, run: CachedRun) -> None:
        if run in self._returned:
            del self._returned[run]
        else:
            del self._queue[run]

    def victim(self) -> CachedRun:
        heap = self._heap
        while heap and self._returned.get(heap[0][2]) != heap[0]:  # Not `is`: compiled code copies tuples.
            heapq.heappop(heap)
        for oldest in self._queue:
            return heap[0][2] if heap and heap[0][0] <= oldest.last_used else oldest
        return heap[0][2]
