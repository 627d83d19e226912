"""Runs a `Plan` or starts a `Builder`, and packs the outcome into an open step and a `Layout`."""

from __future__ import annotations

from array import array
from itertools import compress
from operator import eq, lt
from typing import Final

import numpy as np

from prefixkv.core.arrays.ints import INT32, INT64, Longs, longs_as_numpy
from prefixkv.core.arrays.loops import put, take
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
from prefixkv.core.scheduling.state import SequenceState
from prefixkv.errors import CapacityError

Mask = list[bool] | None
"""Which items of a list are meant; `None` for all. It can be shorter than the list."""

Outcome = tuple[OpenStep, Layout, Mask, Plan | None]
"""The step; who runs, of those passed; and the plan, if some do not run."""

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

    def check_capacity(
        self, length: int, unsplittable: list[Range], lookahead: int = 0, state: SequenceState | None = None
    ) -> None:
        """Raise if a sequence could not run even in an empty pool."""
        if length + lookahead <= self._safe_length:
            return
        if (peak := self._groups.peak_blocks(length, unsplittable, lookahead)) > self._num_blocks:
            slots = f" and {lookahead} look-ahead slots" if lookahead else ""
            raise CapacityError(
                f"a sequence of {length} tokens{slots} needs {peak} blocks at once, and the pool has "
                f"{self._num_blocks}: shorten or close it, or use a larger pool",
                state,
            )

    def plan(self, batch: Batch, budget: int, caps: list[int] | None, preempts: bool, lookahead: int) -> Outcome:
        """Open the next step. It takes a `Plan` only if some sequence does not just decode into blocks that it has."""
        lifecycle, count = self._lifecycle, len(batch.states)
        if lookahead != lifecycle.lookahead:
            lifecycle.set_lookahead(lookahead)
        decodes = find_decodes(self._rows, batch.row_numbers, None if caps is None else array("Q", caps))
        starts, ends, bounds, undecided, longest = decodes
        if 1 not in undecided and 0 < bounds[count] <= budget and not (self._states and self._states.due):
            step = self._open(batch, starts, ends)
            return step, self._lay_out(step), None, None

        if longest + lookahead > self._safe_length:
            self._check_capacities(batch, undecided, lookahead)
        self._evictor.leases.expire()  # The host's clock can raise, so it is read before anything changes.
        plan = Plan(lifecycle, self._evictor, self.fetcher, batch, starts, ends, budget, preempts)
        plan.walk(bounds, undecided, caps)
        plan.allocate_blocks()
        if preempts and plan.starved and not (plan.num_running or plan.waiting or plan.preempted):
            first = batch.states[plan.starved[0]]
            if not first.request.may_force_entry(len(first.tokens)) and not lifecycle.open_steps.steps:
                first.request.num_forced_entries -= 1  # Holding it back lets nobody else run, so allow it once more.
                return self.plan(batch, budget, caps, preempts, lookahead)
        if plan.num_running == count:
            return self._pack(plan, batch, starts, ends, None, None)
        starts, ends, states = starts[: plan.num_walked], ends[: plan.num_walked], batch.states[: plan.num_walked]
        running = [True] * plan.num_walked
        if plan.num_running < plan.num_walked:
            running = list(map(lt, starts, ends))
            starts, ends = array("Q", compress(starts, running)), array("Q", compress(ends, running))
            states = list(compress(states, running))
        return self._pack(plan, lifecycle.batches.of(states), starts, ends, running, plan)

    def begin(self, lookahead: int) -> Builder:
        self._evictor.leases.expire()
        self._lifecycle.set_lookahead(lookahead)
        return Builder(self._lifecycle, self._evictor, self.fetcher)

    def finish(self, builder: Builder) -> Outcome:
        builder.close()
        batch = self._lifecycle.batches.of(list(builder.starts))
        starts, ends = array("Q", builder.starts.values()), take(self._rows.num_planned, batch.row_numbers)
        return self._pack(builder, batch, starts, ends, None, None)

    def _check_capacities(self, batch: Batch, undecided: bytearray, lookahead: int) -> None:
        lengths = longs_as_numpy(take(self._rows.length, batch.row_numbers))
        for at in (lengths > self._safe_length - lookahead).nonzero()[0].tolist():
            state = batch.states[at]
            if undecided[at] and state.num_planned < len(state.tokens):
                self.check_capacity(len(state.tokens), state.unsplittable_ranges(), lookahead, state)

    def _pack(
        self, grants: Grants, batch: Batch, starts: Longs, ends: Longs, running: Mask, plan: Plan | None
    ) -> Outcome:
        """Open the step in which all of `batch` run."""
        if batch.states:
            step = self._open(batch, starts, ends)
            state_work = grants.hand_over(step)
        else:
            step, state_work = OpenStep(batch, starts, ends), None  # It holds no other up, so it is not listed as open.
        layout = self._lay_out(step)
        if state_work is not None:
            layout.states = state_work
        if step.copies:
            layout.copies = np.array(step.copy_pairs(), np.int64)
            self._lifecycle.holders.counters.copied_blocks += len(layout.copies)
        if self._states is not None:
            self._lifecycle.send_back_lost()
            if not self._groups.count:
                self._evictor.drop_blockless_ends()
        return step, layout, running, plan

    def _open(self, batch: Batch, starts: Longs, ends: Longs) -> OpenStep:
        put(self._rows.num_planned, batch.row_numbers, ends, 0)
        self._lifecycle.open_steps.steps.append(step := OpenStep(batch, starts, ends))
        return step

    def _lay_out(self, step: OpenStep) -> Layout:
        batch, rows, groups, lookahead = step.batch, self._rows, self._groups, self._lifecycle.lookahead
        arrays = lay_out(rows, batch.row_numbers, batch.tokens, step.starts, step.ends)
        token_ids, positions, query_start, seq_lens, logit_rows, longest = arrays
        if len(logit_rows) < len(batch.states):
            step.ready = list(map(eq, step.ends, map(len, batch.tokens)))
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
