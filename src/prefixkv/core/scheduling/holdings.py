"""Moves blocks between a sequence's table and the index: taking a hit, publishing, and letting go."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from prefixkv.core.cache.geometry import HOLE
from prefixkv.core.cache.index import Index
from prefixkv.core.cache.matching import Hit
from prefixkv.core.cache.run import Run
from prefixkv.core.eviction.evictor import Evictor
from prefixkv.core.eviction.leases import Leases
from prefixkv.core.scheduling.flight import Pipeline
from prefixkv.core.scheduling.state import NEVER, SequenceState
from prefixkv.core.scheduling.tables import BlockTables
from prefixkv.core.stats import Counters
from prefixkv.core.values.tokens import Ints, as_ints, as_numpy


class Holdings:
    """A sequence holds each block in its table once, and pins the path over its published columns."""

    def __init__(
        self, index: Index, evictor: Evictor, leases: Leases, pipeline: Pipeline, tables: BlockTables, counts: Counters
    ) -> None:
        self._index = index
        self._geometry = index.geometry
        self._allocator = index.allocator
        self._windows = evictor.windows
        self._queue = evictor.queue
        self._leases = leases
        self._pipeline = pipeline
        self._edits = tables.edits
        self._counters = counts
        self.on_publish: Callable[[SequenceState, int, Ints], None] | None = None

    def adopt(self, state: SequenceState, hit: Hit | None) -> None:
        """Make `hit` all that `state` holds. With `None` it starts from nothing, outside the index."""
        index, length = self._index, 0
        old_table, old_tip = state.table, state.tip
        if hit is not None:
            length = hit.length
            self._allocator.hold(self._geometry.present(hit.table))
            run, column = hit.run or index.root(state.scope), length // self._geometry.block_size
            if self._windows and hit.matched and (hit.matched < run.end or run.children):
                # Requests branch off here. Even if the window is gone now, keep it once it is computed again.
                branch = index.pin(run, hit.matched)
                branch.anchor = True
                state.tip = index.pin(branch, column)
                index.unpin(branch, state)
            else:
                state.tip = index.pin(run, column)
            if state.tip.start:
                index.compact(state.tip, 0)
            state.table = hit.table
        if state.admitted:
            self._let_go(state, old_table, old_tip)
        else:
            state.admitted, state.hit = True, length
            if self._queue.known:
                self._queue.discard(state)
        state.slid = length
        state.rewind(length, length)
        self._edits.append((state, 0, len(state.table)))
        self.set_due(state)

    def share(self, parent: SequenceState, child: SequenceState) -> None:
        """Give `child`, which holds nothing, all that `parent` holds."""
        child.admitted, child.hit, child.slid = True, parent.hit, parent.slid
        child.table = parent.table[:]
        self._allocator.hold(self._geometry.present(child.table))
        child.tip = parent.tip and self._index.pin(parent.tip, parent.tip.end)
        for state in (child, parent):
            state.shares = True
            state.rewind(parent.planned, parent.computed)
        self.set_due(child)

    def advance(self, state: SequenceState, computed: int) -> None:
        """Publish what is computed and final, then release what the windows have left behind."""
        tip, size = state.tip, self._geometry.block_size
        if state.store and tip is not None:
            columns = (min(computed, state.unknown[0]) if state.unknown else computed) // size
            if columns > tip.end:
                self._publish(state, tip, columns)
        if state.drafts:
            state.drafts = [draft for draft in state.drafts if draft[1] > computed]
        if self._windows and computed > state.slid:
            self._slide(state, computed)
        self.set_due(state)

    def set_due(self, state: SequenceState) -> None:
        due = (state.tip.end + 1) * self._geometry.block_size if state.store and state.tip is not None else NEVER
        if self._windows:
            due = min(due, self._geometry.next_slide(state.slid))
        state.rows.due[state.row] = 0 if state.drafts else due

    def cut(self, state: SequenceState, length: int) -> Ints:
        """Shorten the table to `length` tokens. Returns the blocks beyond, for the caller to release."""
        geometry, tip = self._geometry, state.tip
        keep = geometry.columns(length) * geometry.groups
        beyond = state.table[keep:]
        if beyond:
            self._edits.append((state, keep, len(state.table)))
            del state.table[keep:]
        if tip is not None and tip.end > length // geometry.block_size:
            state.tip = self._index.pin(tip, length // geometry.block_size)
            self._index.unpin(tip, state)
        self.set_due(state)
        return geometry.present(beyond)

    def replace(self, state: SequenceState, column: int, entries: Ints) -> Ints:
        """Overwrite the table from `column` on, and return what was there. No hold changes."""
        first = column * self._geometry.groups
        before = state.table[first : first + len(entries)]
        state.table[first : first + len(entries)] = entries
        self._edits.append((state, first, first + len(entries)))
        return before

    def release_when_unused(self, state: SequenceState, blocks: Ints) -> None:
        """Release blocks that have left the table of `state`, once no open step reads them."""
        if blocks and not self._pipeline.defer(state, blocks):
            self._allocator.release(blocks)

    def release_all(self, state: SequenceState) -> None:
        """Leave `state`, which is in no open step, holding nothing."""
        if not state.admitted:
            return
        if self._index.partial_hits and state.store and state.tip is not None:
            self._publish_stub(state, state.tip)
        self._edits.append((state, 0, len(state.table)))
        self._let_go(state, state.table, state.tip)
        state.table, state.tip = state.table[:0], None
        state.admitted, state.hit, state.slid = False, 0, 0
        state.rewind(0, 0)

    def detach(self, state: SequenceState) -> None:
        """Let `state` run on with its blocks, outside the index."""
        if state.tip is not None:
            self._index.unpin(state.tip, state)
        state.tip, state.store = None, False

    def _let_go(self, state: SequenceState, table: Ints, tip: Run | None) -> None:
        geometry = self._geometry
        self._allocator.release(geometry.present(table))
        if tip is not None:
            if self._windows:
                self._windows.released(tip, min(geometry.first_column(w, state.slid) for _, w in geometry.windowed))
            self._index.unpin(tip, state)

    def _slide(self, state: SequenceState, position: int) -> None:
        geometry = self._geometry
        for group, window in geometry.windowed:
            first, last = geometry.first_column(window, state.slid), geometry.first_column(window, position)
            if first < last:
                self._allocator.release(geometry.present(geometry.punch(state.table, group, first, last)))
                self._edits.append((state, first * geometry.groups + group, (last - 1) * geometry.groups + group + 1))
                if self._windows and state.tip is not None:
                    self._windows.released(state.tip, first)
        state.slid = position

    def _publish(self, state: SequenceState, tip: Run, columns: int) -> None:
        index, geometry = self._index, self._geometry
        if tip.children:
            run, column, published = index.walk(tip, state, columns)
            if column > tip.end:
                first = tip.end
                state.tip = index.pin(run, column)
                index.unpin(tip, state)
                tip = state.tip
                self._merge(state, tip, first, published)
                index.compact(tip, first - 1)
                if column == columns:
                    return
        entries = state.table[tip.end * geometry.groups : columns * geometry.groups]
        if not state.shares or self._are_unpublished(state, entries):
            self._append(state, tip, columns * geometry.block_size, entries)

    def _append(self, state: SequenceState, tip: Run, end: int, entries: Ints) -> None:
        if tip.sorted_labels:
            self._drop_covered_stubs(state, tip, end)
        if self.on_publish is not None and not end % self._geometry.block_size:
            self.on_publish(state, tip.end, entries)
        state.tip = self._index.append(tip, state, end, entries)
        if tip in self._leases.by_tip:
            self._leases.extend_over(tip, state.tip)

    def _are_unpublished(self, state: SequenceState, entries: Ints) -> bool:
        """False if a fork has published one of these blocks under other tokens. Then `state` publishes no more."""
        if self._allocator.any_indexed(self._geometry.present(entries)):
            state.store = False
        return state.store

    def _merge(self, state: SequenceState, tip: Run, first: int, published: Ints) -> None:
        """Others published these columns first: switch to their blocks, and fill their holes with ours."""
        groups = self._geometry.groups
        own = state.table[first * groups : tip.end * groups]
        if own == published:
            return
        mine, theirs = as_numpy(own), as_numpy(published)
        duplicate = (mine != theirs) & (mine != HOLE) & (theirs != HOLE)
        self._allocator.hold(as_ints(theirs[duplicate]))
        self.replace(state, first, as_ints(np.where(duplicate, theirs, mine)))
        self.release_when_unused(state, as_ints(mine[duplicate]))
        self._counters.merged_blocks += int(np.count_nonzero(duplicate))
        if self._windows:
            missing = as_ints(np.where(theirs == HOLE, mine, HOLE))
            if not state.shares or self._are_unpublished(state, missing):
                for run in reversed(list(tip.path_after(first))):
                    column = max(first, run.start)
                    self._refill(state, run, column, missing[(column - first) * groups : (run.end - first) * groups])

    def _refill(self, state: SequenceState, run: Run, column: int, entries: Ints) -> None:
        if self._windows and self._geometry.present(entries):
            self._index.refill(run, column, entries)
            self._windows.refilled(run, column)
            if self.on_publish is not None:
                self.on_publish(state, column, entries)

    def _publish_stub(self, state: SequenceState, tip: Run) -> None:
        """Publish the unfilled last block of a sequence that is done with it, for partial hits."""
        geometry, end = self._geometry, min(state.computed, state.final)
        start = tip.end * geometry.block_size
        entries = state.table[tip.end * geometry.groups : (tip.end + 1) * geometry.groups]
        if not start < end < start + geometry.block_size:
            return
        if not all(block != HOLE and self._allocator.may_write(block) for block in entries):
            return
        neighbours = self._index.nearest_children(tip, state.key(start, end))
        if all(child.agrees_until(state, end) < end for child in neighbours):
            self._append(state, tip, end, entries)

    def _drop_covered_stubs(self, state: SequenceState, tip: Run, end: int) -> None:
        size = self._geometry.block_size
        start = tip.end * size
        for child in self._index.nearest_children(tip, state.key(start, min(end, start + size))):
            if child.idle and len(child.tokens) < size and child.agrees_until(state, end) == start + len(child.tokens):
                self._index.trim(child, child.start)
