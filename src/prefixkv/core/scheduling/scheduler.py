"""Runs a `Plan` or starts a `Builder`, and packs the outcome into an open step and a `Layout`."""

from __future__ import annotations

from itertools import compress

import numpy as np
from numpy.typing import NDArray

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
from prefixkv.core.values.arrays import Positions, as_numpy, find_and_empty_irregular
from prefixkv.errors import CapacityError

Mask = list[bool] | None
"""Which items of a list are meant; `None` for all."""

Outcome = tuple[OpenStep, Layout, Mask, Mask, Plan | None]
"""The step; who runs, of those passed; who is ready, of those that run; and the plan, if some do not run."""

_RAMP = np.arange(2**16, dtype=np.int64)  # Copying a slice of it is faster than counting.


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
        """Open the next step. It takes a `Plan` only if some sequence does not just decode into a block it has."""
        if lookahead != self._lifecycle.lookahead:
            self._lifecycle.set_lookahead(lookahead)
        rows, row_numbers = self._rows, batch.row_numbers
        starts, ends = rows.num_planned.obj[row_numbers], rows.length.obj[row_numbers]
        undecided, stop = find_and_empty_irregular(starts, ends, rows.writable_end, row_numbers), len(starts)
        if caps is not None and 0 in caps:
            is_capped = np.array(caps) == 0
            undecided = sorted({*undecided, *is_capped.nonzero()[0].tolist()})
            ends[undecided] = starts[undecided]
            stop -= int(is_capped[::-1].argmin())
        if not undecided and 0 < len(starts) <= budget and not (self._states and self._states.due):
            step = self._open(batch, starts, ends)
            return step, self._decode_layout(step), None, None, None

        lengths = rows.length.obj[row_numbers]
        if undecided and lengths.item(lengths.argmax()) + lookahead > self._safe_length:
            for state in map(batch.states.__getitem__, undecided):
                if state.num_planned < len(state.tokens):
                    self.check_capacity(len(state.tokens), state.unsplittable_ranges(), lookahead, state)
        self._evictor.leases.expire()  # The host's clock can raise, so it is read before anything changes.
        plan = Plan(self._lifecycle, self._evictor, self.fetcher, batch, budget, preempts)
        plan.walk(starts, ends, undecided, caps, stop)
        plan.allocate_blocks()
        if preempts and plan.starved and not (plan.num_running or plan.waiting or plan.preempted):
            first = batch.states[plan.starved[0]]
            if not first.request.may_force_entry(len(first.tokens)) and not self._lifecycle.open_steps.steps:
                first.request.num_forced_entries -= 1  # Holding it back lets nobody else run, so allow it once more.
                return self.plan(batch, budget, caps, preempts, lookahead)
        if plan.num_running == len(starts):
            step, layout, ready = self._pack(plan, batch, starts, ends, lengths, plan.prefills)
            return step, layout, None, ready, None
        runs = ends > starts
        running = runs.tolist()
        batch = self._lifecycle.batch_of(list(compress(batch.states, running)))
        prefills = (runs.cumsum()[plan.prefills] - 1).tolist() if plan.prefills else []
        step, layout, ready = self._pack(plan, batch, starts[runs], ends[runs], lengths[runs], prefills)
        return step, layout, running, ready, plan

    def begin(self, lookahead: int) -> Builder:
        self._evictor.leases.expire()
        self._lifecycle.set_lookahead(lookahead)
        return Builder(self._lifecycle, self._evictor, self.fetcher)

    def finish(self, builder: Builder) -> Outcome:
        builder.close()
        batch, rows = self._lifecycle.batch_of(list(builder.starts)), self._rows
        starts = np.fromiter(builder.starts.values(), np.int64, len(batch.states))
        ends, lengths = rows.num_planned.obj[batch.row_numbers], rows.length.obj[batch.row_numbers]
        prefills = (starts + 1 < lengths).nonzero()[0].tolist()
        step, layout, ready = self._pack(builder, batch, starts, ends, lengths, prefills)
        return step, layout, None, ready, None

    def _pack(
        self, grants: Grants, batch: Batch, starts: Positions, ends: Positions, lengths: Positions, prefills: list[int]
    ) -> tuple[OpenStep, Layout, Mask]:
        """Open the step in which all of `batch` run. Returns who of them is ready, too."""
        if batch.states:
            step = self._open(batch, starts, ends)
            state_work = grants.hand_over(step)
        else:
            step, state_work = OpenStep(batch, starts, ends), None  # It holds no other up, so it is not listed as open.
        layout, ready = self._mixed_layout(step, prefills, lengths) if prefills else (self._decode_layout(step), None)
        if state_work is not None:
            layout.states = state_work
        if step.copies:
            layout.copies = np.array(step.copy_pairs(), np.int64)
            self._lifecycle.holders.counters.copied_blocks += len(layout.copies)
        if self._states is not None:
            self._lifecycle.send_back_lost()
            if not self._groups.count:
                self._evictor.drop_blockless_ends()
        return step, layout, ready

    def _open(self, batch: Batch, starts: Positions, ends: Positions) -> OpenStep:
        batch.plan_to(ends)
        self._lifecycle.open_steps.steps.append(step := OpenStep(batch, starts, ends))
        return step

    def _decode_layout(self, step: OpenStep) -> Layout:
        count = len(step.ends)
        token_ids = self._rows.last_token.obj[step.batch.row_numbers]
        query_start, logit_rows = np.arange(count + 1, dtype=np.int32), np.arange(count, dtype=np.int64)
        return self._layout(step, token_ids, step.starts.copy(), query_start, logit_rows)

    def _mixed_layout(self, step: OpenStep, prefills: list[int], lengths: Positions) -> tuple[Layout, Mask]:
        batch, starts, ends = step.batch, step.starts, step.ends
        if len(ends) == 1:
            start, end = starts.item(), ends.item()
            is_ready = end == lengths.item()
            token_ids = as_numpy(batch.tokens[0])[start:end].astype(np.int64)
            positions = _RAMP[start:end].copy() if end <= len(_RAMP) else np.arange(start, end, dtype=np.int64)
            query_start = np.array([0, end - start], np.int32)
            logit_rows = np.array([end - start - 1] * is_ready, np.int64)
            return self._layout(step, token_ids, positions, query_start, logit_rows), None if is_ready else [False]
        counts, ready = ends - starts, ends == lengths
        bounds = np.zeros(len(counts) + 1, np.int64)
        counts.cumsum(out=bounds[1:])
        positions = np.arange(bounds[-1]) + (starts - bounds[:-1]).repeat(counts)
        token_ids = self._rows.last_token.obj[batch.row_numbers].repeat(counts)
        for at in prefills:
            tokens = as_numpy(batch.tokens[at])[starts.item(at) : ends.item(at)]
            token_ids[bounds.item(at) : bounds.item(at + 1)] = tokens
        layout = self._layout(step, token_ids, positions, bounds.astype(np.int32), bounds[1:][ready] - 1)
        return layout, None if len(layout.logit_rows) == len(counts) else ready.tolist()

    def _layout(
        self, step: OpenStep, tokens: Positions, positions: Positions, bounds: NDArray[np.int32], logit_rows: Positions
    ) -> Layout:
        ends, groups, lookahead = step.ends, self._groups, self._lifecycle.lookahead
        if len(ends):
            tables = self._tables.snapshot(step.batch, ends.item(ends.argmax()) + lookahead)
        else:
            tables = np.empty((groups.count, 0, 0), np.int32)
        size, seq_lens, copies = groups.block_size, ends.astype(np.int32), np.empty((0, 2), np.int64)
        layout = self._layout_class(
            size, self._windows, tokens, positions, bounds, seq_lens, logit_rows, copies, tables, groups.kinds
        )
        layout.lookahead = lookahead
        if self._has_indices:
            rows, row_numbers = self._rows, step.batch.row_numbers
            layout.seq_indices = rows.index.obj[row_numbers].astype(np.int32)
            layout.states, layout._sent_and_released = self._no_state_work, rows.worker_fields.take(row_numbers, 1)
            rows.num_sent.obj[row_numbers] = ends + lookahead
        return layout
