"""Least recently used: the default policy."""

from __future__ import annotations

import heapq
from itertools import count
from typing import cast

from prefixkv.core.cache.node import Node
from prefixkv.core.cache.policy import CachedRun, EvictionPolicy, ServedRequest


class LRU(EvictionPolicy):
    """Its queue is a list that is linked through the nodes, since an `OrderedDict` takes 100 bytes more for each."""

    def __init__(self) -> None:
        self._oldest: Node | None = None
        self._newest: Node | None = None
        # A run that comes back from a lease or a waiter keeps its age, so it cannot join the end of the queue.
        self._returned: dict[CachedRun, tuple[int, int, CachedRun]] = {}
        self._heap: list[tuple[int, int, CachedRun]] = []
        self._serial = count()

    def admit(self, request: ServedRequest) -> None:
        """Compiled code would have to enter the interpreter for the inherited method."""

    def add(self, run: CachedRun, request: ServedRequest | None) -> None:
        if request is not None:
            self._link(self._newest, node := cast(Node, run))
            self._newest = node
            return
        if len(self._heap) > 2 * len(self._returned):
            self._heap = sorted(self._returned.values())
        self._returned[run] = entry = (run.last_used, next(self._serial), run)
        heapq.heappush(self._heap, entry)

    def remove(self, run: CachedRun) -> None:
        if run in self._returned:
            del self._returned[run]
        else:
            node = cast(Node, run)
            self._link(node.older, node.newer)
            node.older = node.newer = None

    def victim(self) -> CachedRun:
        heap, oldest = self._heap, self._oldest
        while heap and self._returned.get(heap[0][2]) != heap[0]:  # Not `is`: compiled code copies tuples.
            heapq.heappop(heap)
        return heap[0][2] if oldest is None or (heap and heap[0][0] <= oldest.last_used) else oldest

    def _link(self, older: Node | None, newer: Node | None) -> None:
        if older is None:
            self._oldest = newer
        else:
            older.newer = newer
        if newer is None:
            self._newest = older
        else:
            newer.older = older
