"""Runs a `Plan` or starts a `Builder`, and packs the outcome into an open step and a `Layout`."""

from __future__ import annotations

from itertools import compress
from operator import eq, lt
from typing import Any, Final

import numpy as np

from prefixkv.core.arrays.ints import INT32, INT64, Longs, longs_as_numpy
from prefixkv.core.arrays.loops import pack_longs, put, take
from prefixkv.core.arrays.step_loops import find_decodes, lay_out
from prefixkv.core.cache.groups import Range
from prefixkv.core.cache.kinds import NEVER
from prefixkv.core.eviction.evictor import Evictor
from prefixkv.core.scheduling.batch import Batch
from prefixkv.core.scheduling.builder import Builder
from prefixkv.core.scheduling.dense_tables import DenseTables
from prefixkv.core.scheduling.grants import Fetcher, Grants
from prefixkv.core.scheduling.layout import Layout, layout_class, no_state_work
from prefixkv.core.scheduling.lifecycle import Lifecycle
from prefixkv.core.scheduling.open_steps import OpenStep
from prefixkv.core.scheduling.planner import Plan
from prefixkv.core.scheduling.request import RequestInfo
from prefixkv.core.scheduling.state import SequenceState
from prefixkv.core.values.content import Content
from prefixkv.errors import CapacityError

Handles = list[Any]
"""The host's `Sequence` objects."""

Outcome = tuple[OpenStep, Layout, Handles, Handles, Handles, Handles, Handles]
"""A `Step`'s record and its layout; then its `sequences`, `ready`, `starved`, `waiting` and `preempted`."""

_NO_COPIES: Final = np.empty((0, 2), INT64)


class Scheduler:
    def __init__(self, lifecycle: Lifecycle, evictor: Evictor) -> None:
        holders = lifecycle.holders
        self.fetcher: Fetcher | None = None  # Set while tiers are attached.
        self._lifecycle = lifecycle
        self._evictor = evictor
        self._rows = holders.rows
        self._groups = groups = holders.tree.groups
        self._num_blocks = holders.tree.allocator.num_blocks
        # Up to this length, any sequence fits.
        self._safe_length = self._num_blocks // groups.count * groups.block_size if groups.count else NEVER
        self._states, self._has_indices = lifecycle.states, lifecycle.indices is not None
        self._no_state_work = no_state_work(groups.checkpoint_blocks)
        self._tables = DenseTables(groups, holders.table_changes)
        self._layout_class, self._windows = layout_class(groups.kinds)

    def open(self, content: Content, max_cached: int, store: bool, resume_at: tuple[int, ...]) -> SequenceState:
        holders, length = self._lifecycle.holders, len(content.tokens)
        if length > self._safe_length:
            self._check_capacity(length, content.atomic_ranges(), 0, None)
        holders.counters.open_sequences += 1
        return SequenceState(holders, content, RequestInfo(length, max_cached, resume_at), store and holders.use_cache)

    def plan(self, sequences: Handles, budget: int, caps: list[int] | None, preempts: bool, lookahead: int) -> Outcome:
        """Open the next step. It takes a `Plan` only if there is something to decide."""
        lifecycle = self._lifecycle
        batch, count, earlier_lookahead = lifecycle.batches.read(sequences), len(sequences), lifecycle.lookahead
        lifecycle.begin_step(lookahead)
        decodes = find_decodes(self._rows, batch.row_numbers, None if caps is None else pack_longs(caps))
        starts, ends, bounds, undecided, longest = decodes
        if longest + lookahead > self._safe_length and len(undecided):
            try:
                self._check_capacities(sequences, batch, undecided, lookahead)
            except CapacityError:
                lifecycle.lookahead = earlier_lookahead
                raise
        may_all_run = 0 < bounds[count] <= budget and not (self._states and self._states.due)
        if may_all_run and (not len(undecided) or (caps is None and self._add_columns(batch, undecided, ends))):
            step = self._open(batch, starts, ends)
            return step, self._lay_out(step), sequences, sequences.copy(), [], [], []

        self._evictor.leases.expire()  # The host's clock can raise, so it is read before anything changes.
        plan = Plan(lifecycle, self._evictor, self.fetcher, batch, starts, ends, budget, preempts)
        plan.walk(bounds, undecided, caps)
        plan.allocate_blocks()
        if plan.num_running == count:
            return self._pack(plan, sequences, batch, starts, ends, [], [], [])
        if preempts and plan.starved and not (plan.num_running or plan.waiting or plan.preempted):
            first = batch.states[plan.starved[0]]
            if not first.request.may_force_entry(len(first.tokens)) and not lifecycle.open_steps.steps:
                first.request.num_forced_entries -= 1  # Holding it back lets nobody else run, so allow it once more.
                return self.plan(sequences, budget, caps, preempts, lookahead)
        return self._pack_those_that_run(plan, sequences, batch)

    def begin(self, lookahead: int) -> Builder:
        self._evictor.leases.expire()
        self._lifecycle.begin_step(lookahead)
        return Builder(self._lifecycle, self._evictor, self.fetcher)

    def finish(self, builder: Builder, sequences: Handles) -> Outcome:
        builder.close()
        batch = self._lifecycle.batches.of(list(builder.starts))
        starts, ends = pack_longs(list(builder.starts.values())), take(self._rows.num_planned, batch.row_numbers)
        return self._pack(builder, sequences, batch, starts, ends, [], [], [])

    def _add_columns(self, batch: Batch, undecided: Longs, ends: Longs) -> bool:
        """If each of `undecided` only decodes into a new column, and there is room for all, give it that."""
        holders, states, lookahead = self._lifecycle.holders, batch.states, self._lifecycle.lookahead
        if self._states is not None or holders.stable_ids or not states[undecided[-1]].is_admitted:
            return False
        counts = [states[at].count_blocks_to_decode(lookahead) for at in undecided]
        allocator, total = holders.tree.allocator, sum(counts)
        if min(counts) < 0 or total > allocator.num_available:
            return False
        self._evictor.leases.expire()
        if total > allocator.num_free:
            holders.queue.update({}, None)
            self._evictor.evict_until_free(total)
        blocks, first = allocator.allocate(total), 0
        for at, count in zip(undecided, counts):
            states[at].table.extend(blocks[first : first + count])
            ends[at] = states[at].allow_decoding(lookahead)
            first += count
        return True

    def _check_capacity(self, length: int, unsplittable: list[Range], lookahead: int, sequence: Any) -> None:
        """Raise if a sequence could not run even in an empty pool."""
        if (peak := self._groups.peak_blocks(length, unsplittable, lookahead)) > self._num_blocks:
            slots = f" and {lookahead} look-ahead slots" if lookahead else ""
            raise CapacityError(
                f"a sequence of {length} tokens{slots} needs {peak} blocks at once, and the pool has "
                f"{self._num_blocks}: shorten or close it, or use a larger pool",
                sequence,
            )

    def _check_capacities(self, sequences: Handles, batch: Batch, undecided: Longs, lookahead: int) -> None:
        lengths = longs_as_numpy(take(self._rows.length, batch.row_numbers))
        where = longs_as_numpy(undecided)
        for at in where[lengths[where] > self._safe_length - lookahead].tolist():
            state = batch.states[at]
            if state.num_planned < len(state.tokens):
                self._check_capacity(len(state.tokens), state.unsplittable_ranges(), lookahead, sequences[at])

    def _pack_those_that_run(self, plan: Plan, listed: Handles, batch: Batch) -> Outcome:
        starved, waiting = [listed[at] for at in plan.starved], [listed[at] for at in plan.waiting]
        for at, successor in plan.preempted.items():
            listed[at]._state = successor
        preempted, count = [listed[at] for at in sorted(plan.preempted)], plan.num_walked
        sequences, states, starts, ends = listed[:count], batch.states[:count], plan.starts[:count], plan.ends[:count]
        if plan.num_running < count:
            runs = list(map(lt, starts, ends))
            sequences, states = list(compress(sequences, runs)), list(compress(states, runs))
            starts, ends = pack_longs(list(compress(starts, runs))), pack_longs(list(compress(ends, runs)))
        return self._pack(
            plan, sequences, self._lifecycle.batches.of(states), starts, ends, starved, waiting, preempted
        )

    def _pack(
        self,
        grants: Grants,
        sequences: Handles,
        batch: Batch,
        starts: Longs,
        ends: Longs,
        starved: Handles,
        waiting: Handles,
        preempted: Handles,
    ) -> Outcome:
        """Open the step in which all of `batch` run."""
        if batch.states:
            step = self._open(batch, starts, ends)
            state_work = grants.hand_over(step)
        else:
            step, state_work = OpenStep(batch, starts, ends), None
            step.earlier = self._lifecycle.open_steps.steps[:]
        layout = self._lay_out(step)
        if state_work is not None:
            layout.states = state_work
        if step.copies:
            layout.copies = np.array(step.copy_pairs(), np.int64)
            self._lifecycle.holders.counters.copied_blocks += len(layout.copies)
        ready = sequences.copy()
        if len(layout.logit_rows) < len(ready):
            ready = list(compress(sequences, map(eq, ends, map(len, batch.tokens))))
        if self._states is not None:
            self._lifecycle.send_back_lost()
            if not self._groups.count:
                self._evictor.drop_blockless_ends()
        return step, layout, sequences, ready, starved, waiting, preempted

    def _open(self, batch: Batch, starts: Longs, ends: Longs) -> OpenStep:
        self._lifecycle.open_steps.steps.append(step := OpenStep(batch, starts, ends))
        return step

    def _lay_out(self, step: OpenStep) -> Layout:
        batch, rows, groups, lookahead = step.batch, self._rows, self._groups, self._lifecycle.lookahead
        arrays = lay_out(rows, batch.row_numbers, batch.tokens, step.starts, step.ends)
        token_ids, positions, query_start, seq_lens, logit_rows, longest = arrays
        tables = self._tables.snapshot(batch, longest + lookahead)
        layout = self._layout_class(
            groups.block_size, self._windows, token_ids, positions, query_start, seq_lens, logit_rows, _NO_COPIES,
            tables, groups.kinds, None, self._no_state_work, lookahead,
        )  # fmt: skip
        if self._has_indices:
            layout.seq_indices = longs_as_numpy(take(rows.index, batch.row_numbers)).astype(INT32)
            both = take(rows.num_sent, batch.row_numbers) + take(rows.released_position, batch.row_numbers)
            layout._sent_and_released = np.ndarray((2, len(batch.states)), INT64, both)
            put(rows.num_sent, batch.row_numbers, step.ends, lookahead)
        return layout
