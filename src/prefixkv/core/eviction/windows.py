"""Evicts single blocks of window groups, which can go while the rest of their run stays."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Container, Iterable

from prefixkv.core.cache.geometry import HOLE, holes
from prefixkv.core.cache.index import Index
from prefixkv.core.cache.run import Run
from prefixkv.core.eviction.queue import WaitQueue


class WindowBlocks:
    """A window block is *passed* if no leaf, branch, anchor or pin lies within a window after it."""

    def __init__(self, index: Index, queue: WaitQueue) -> None:
        self._index = index
        self._queue = queue
        self._geometry = geometry = index.geometry
        self._reach = max(geometry.columns(window - 1) for _, window in geometry.windowed)
        self._candidates: OrderedDict[Run, None] = OrderedDict()  # Runs that may have passed blocks, oldest first.
        # For each run and group, a column before which there are only holes, so that no scan covers those twice.
        self._floors: dict[Run, list[int]] = {}
        index.shape_observer = self

    def released(self, tip: Run, column: int) -> None:
        """Note that window blocks from `column` on, on the path to `tip`, may have lost a holder."""
        for run in reversed(list(tip.path_after(column))):
            self._candidates[run] = None

    def refilled(self, run: Run, column: int) -> None:
        if run in self._floors:
            self._floors[run] = [min(floor, column) for floor in self._floors[run]]

    def split(self, upper: Run, lower: Run) -> None:
        if lower in self._candidates:
            self._candidates[upper] = None
        if lower in self._floors:
            self._floors[upper] = [min(floor, upper.end) for floor in self._floors[lower]]

    def joined(self, upper: Run, lower: Run) -> None:
        self._candidates.pop(upper, None)
        self._candidates[lower] = None
        self._floors[lower] = self._floors.pop(upper, [0] * self._geometry.groups)

    def trimmed(self, run: Run) -> None:
        if run.parent is None:
            self._candidates.pop(run, None)
            self._floors.pop(run, None)
        else:
            self.refilled(run, run.end)

    def first_block(self, run: Run) -> int:
        """A column before which `run` has no block in any group."""
        return max(run.start, min(self._floors.get(run, (0,))))

    def evict_passed(self, wanted: int) -> int:
        """Evict up to `wanted` blocks that no continuation needs, and return how many."""
        while self._candidates:
            run = next(iter(self._candidates))
            last = self._next_resume_point(run)
            if self._queue.protect(last, run.start):  # Waiters resume on the way there, which is now pinned.
                last = self._next_resume_point(run)
            evicted = self._evict(run, wanted, last.offset + len(last.tokens))
            if evicted:
                return evicted
            del self._candidates[run]
        return 0

    def evict_unheld(self, wanted: int, tips: Iterable[Run], spared: Container[Run]) -> int:
        """Evict any unheld blocks on the paths to `tips`, but for the last windows of `spared` runs."""
        evicted, seen = 0, set()
        for tip in tips:
            needed_from = tip.end
            for run in tip.path_after(0):
                if run in spared:
                    needed_from = run.end - self._reach - 1
                if run in seen or evicted == wanted:
                    break
                seen.add(run)
                if run.end <= needed_from:
                    evicted += self._evict(run, wanted - evicted, None)
        return evicted

    def _next_resume_point(self, run: Run) -> Run:
        """The first run, from `run` down, at whose end a request is likely to resume."""
        far = run.end + self._reach
        while run.end <= far and len(run.children) == 1 and not run.anchor:
            [child] = run.children.values()
            if run.pins > min(child.pins, 1):
                break
            run = child
        return run

    def _evict(self, run: Run, wanted: int, resume_point: int | None) -> int:
        geometry, evicted = self._geometry, 0
        floors = self._floors.setdefault(run, [0] * geometry.groups)
        for group, window in geometry.windowed:
            last = run.end
            if resume_point is not None:  # A leaf keeps a block even for a window of 1, or nothing would evict it.
                last = min(last, geometry.first_column(max(window, 2), resume_point))
            column = floors[group] = max(floors[group], run.start)
            while column < last and evicted < wanted:
                stop = min(last, column + wanted - evicted)
                count, all_gone = self._evict_columns(run, group, column, stop)
                evicted += count
                if all_gone and column == floors[group]:
                    floors[group] = stop
                column = stop
        return evicted

    def _evict_columns(self, run: Run, group: int, first: int, last: int) -> tuple[int, bool]:
        """Evict one group's unheld blocks in [first, last). Returns how many, and whether none is left."""
        index, geometry = self._index, self._geometry
        taken = geometry.punch(run.blocks, group, first - run.start, last - run.start)
        blocks = geometry.present(taken)
        all_gone = index.allocator.count_unheld(blocks) == len(blocks)
        if not all_gone:
            for at, block in enumerate(taken):
                if block != HOLE and not index.allocator.count_unheld(taken[at : at + 1]):
                    run.blocks[(first - run.start + at) * geometry.groups + group], taken[at] = block, HOLE
            blocks = geometry.present(taken)
        index.allocator.unindex(blocks)
        for observer in index.observers if blocks else ():
            entries = holes(len(taken) * geometry.groups)
            entries[group :: geometry.groups] = taken
            observer.removed(run, first, entries)
        return len(blocks), all_gone
