"""Makes room, in this order: free blocks, scraps, passed window blocks, the policy's choice, the queue's, leases."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable
from typing import Any, cast

from prefixkv.core.cache.index import Index
from prefixkv.core.cache.run import Run
from prefixkv.core.eviction.history import History
from prefixkv.core.eviction.leases import Lease, Leases
from prefixkv.core.eviction.queue import Listed, WaitQueue
from prefixkv.core.eviction.windows import WindowBlocks
from prefixkv.core.stats import Counters
from prefixkv.core.values.tokens import Ints
from prefixkv.errors import InvariantError


class Evictor:
    def __init__(self, index: Index, leases: Leases, tips: Callable[[], list[Run]], counters: Counters) -> None:
        self._index = index
        self._allocator = index.allocator
        self._leases = leases
        self._tips = tips  # Of the running sequences.
        self._counters = counters
        self.queue = WaitQueue(index)
        self.listed: Callable[[], Listed | None] | None = None  # Set during a plan; asked only if it must evict.
        self.windows = WindowBlocks(index, self.queue) if index.geometry.windowed else None
        self.history = History(index.geometry.block_size)

    def take(self, count: int) -> Ints:
        """Hold `count` blocks. Every block that nothing holds can be had, and the caller has counted those."""
        if count > self._allocator.num_free:
            self._make_room(count)
        return self._allocator.take(count)

    def invalidate(self, run: Run, column: int) -> None:
        """Unpublish `run` from `column` on, and all below it. None of that may be pinned."""
        for below in reversed(run.subtree()):
            if below.parent is not None:
                cut = column if below is run else below.start
                self.history.record(below, cut, "invalidated")
                self._counters.invalidated_blocks += self._index.trim(below, cut)

    def _make_room(self, count: int) -> None:
        index, windows = self._index, self.windows
        suspended: list[Lease] = []
        self.queue.update(None if self.listed is None else self.listed())
        while (short := count - self._allocator.num_free) > 0:
            if index.scraps:
                scrap = next(iter(index.scraps))
                evicted = 0 if self.queue.protect(scrap, 0) else index.trim(scrap, 0)
            elif not (evicted := windows.evict_passed(short) if windows else 0):
                evicted = self._trim_victim(short) if index.num_idle else self._last_resort(short, suspended)
            self._counters.evicted_blocks += evicted
        for lease in suspended:
            self._leases.resume(lease)

    def _trim_victim(self, short: int) -> int:
        run = cast(Run, self._index.policy.victim())
        while run.children:
            run = next(iter(run.children.values()))
        return 0 if self.queue.protect(run, run.start) else self._trim(run, short)

    def _trim(self, run: Run, short: int) -> int:
        column = run.end + -short // self._index.geometry.groups
        if column <= (self.windows.first_block(run) if self.windows else run.start):
            column = run.start
        self.history.record(run, column, "evicted")
        return self._index.trim(run, column)

    def _last_resort(self, short: int, suspended: list[Lease]) -> int:
        """Every run is pinned. Take unheld window blocks from them, or make a waiter or else a lease let go."""
        lease, awaited = self._leases.first_to_go(), self.queue.owners
        if self.windows:
            spared = ChainMap[Run, Any](awaited, self._leases.by_tip if lease else {})
            if evicted := self.windows.evict_unheld(short, self._tips(), spared):
                return evicted
        if awaited:
            run = self.queue.give_way()
            return 0 if run is None else self._trim(run, short)
        if lease is None:
            raise InvariantError("blocks that nothing holds could not be evicted")
        self._leases.suspend(lease)
        suspended.append(lease)
        return 0
