"""Runs a `Plan` over a batch, and packs its outcome into an open step and a `Layout`."""

from __future__ import annotations

from itertools import compress

import numpy as np
from numpy.typing import NDArray

from prefixkv.core.cache.groups import Range
from prefixkv.core.cache.kinds import NEVER
from prefixkv.core.eviction.evictor import Evictor
from prefixkv.core.scheduling.batch import Batch
from prefixkv.core.scheduling.dense_tables import DenseTables
from prefixkv.core.scheduling.layout import Layout, layout_class, no_state_work
from prefixkv.core.scheduling.lifecycle import Lifecycle
from prefixkv.core.scheduling.open_steps import OpenStep
from prefixkv.core.scheduling.planner import Fetcher, Plan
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

    def check_capacity(self, length: int, unsplittable: list[Range], state: SequenceState | None = None) -> None:
        """Raise if a sequence could not run even in an empty pool."""
        if length > self._safe_length and (peak := self._groups.peak_blocks(length, unsplittable)) > self._num_blocks:
            raise CapacityError(
                f"a sequence of {length} tokens needs {peak} blocks at once, and the pool has {self._num_blocks}: "
                "shorten or close it, or use a larger pool",
                state,
            )

    def plan(self, batch: Batch, budget: int, caps: list[int] | None, preempts: bool) -> Outcome:
        """Open the next step. It takes a `Plan` only if some sequence does not just decode into a block it has."""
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
        if undecided and lengths.item(lengths.argmax()) > self._safe_length:
            for state in map(batch.states.__getitem__, undecided):
                if state.num_planned < len(state.tokens):
                    self.check_capacity(len(state.tokens), state.unsplittable_ranges(), state)
        self._evictor.leases.expire()  # The host's clock can raise, so it is read before anything changes.
        plan = Plan(self._lifecycle, self._evictor, self.fetcher, batch, budget, preempts)
        plan.walk(starts, ends, undecided, caps, stop)
        copies = plan.allocate_blocks()
        if preempts and plan.starved and not (plan.num_running or plan.waiting or plan.preempted):
            first = batch.states[plan.starved[0]]
            if not first.request.may_force_entry(len(first.tokens)) and not self._lifecycle.open_steps.steps:
                first.request.num_forced_entries -= 1  # Holding it back lets nobody else run, so allow it once more.
                return self.plan(batch, budget, caps, preempts)
        outcome = self._pack(batch, plan, lengths, copies)
        if self._states is not None:
            self._lifecycle.send_back_lost()
            if not self._groups.count:
                self._evictor.drop_blockless_ends()
        return outcome

    def _pack(self, batch: Batch, plan: Plan, lengths: Positions, copies: list[tuple[int, int]]) -> Outcome:
        starts, ends, prefills = plan.starts, plan.ends, plan.prefills
        running: Mask = None
        if plan.num_running < len(starts):
            runs = ends > starts
            running = runs.tolist()
            batch = self._lifecycle.batch_of(list(compress(batch.states, running or ())))
            prefills = (runs.cumsum()[prefills] - 1).tolist() if prefills else []
            starts, ends, lengths = starts[runs], ends[runs], lengths[runs]
        if not batch.states:
            step = OpenStep(batch, starts, ends)  # It holds no other step up, so it is not listed as open.
            return step, self._decode_layout(step), running, None, plan
        step = self._open(batch, starts, ends)
        step.admitted, step.copies, step.claims = plan.admitted, plan.copies, plan.claims
        state_work = plan.assign_indices(step) if self._has_indices else None
        layout, ready = self._mixed_layout(step, prefills, lengths) if prefills else (self._decode_layout(step), None)
        if state_work is not None:
            layout.states = state_work
        if copies:
            layout.copies = np.array(copies, np.int64)
            self._lifecycle.holders.counters.copied_blocks += len(copies)
        return step, layout, running, ready, None if running is None else plan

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
        ends, groups = step.ends, self._groups
        if len(ends):
            tables = self._tables.snapshot(step.batch, ends.item(ends.argmax()))
        else:
            tables = np.empty((groups.count, 0, 0), np.int32)
        size, seq_lens, copies = groups.block_size, ends.astype(np.int32), np.empty((0, 2), np.int64)
        layout = self._layout_class(
            size, self._windows, tokens, positions, bounds, seq_lens, logit_rows, copies, tables, groups.kinds
        )
        if self._has_indices:
            layout.seq_indices = self._rows.index.obj[step.batch.row_numbers].astype(np.int32)
            layout.states = self._no_state_work
        return layout
