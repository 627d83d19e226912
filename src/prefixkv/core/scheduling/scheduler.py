"""Runs a `Plan` over a batch, and packs its outcome into an open step and its arrays."""

from __future__ import annotations

from itertools import compress

import numpy as np
from numpy.typing import NDArray

from prefixkv.core.eviction.leases import Leases
from prefixkv.core.scheduling.flight import Flight
from prefixkv.core.scheduling.layout import Layout
from prefixkv.core.scheduling.planner import Plan, Planner
from prefixkv.core.scheduling.preemption import may_force_entry
from prefixkv.core.scheduling.state import Batch, SequenceState
from prefixkv.core.scheduling.tables import BlockTables
from prefixkv.core.stats import Counters
from prefixkv.core.values.tokens import as_numpy
from prefixkv.errors import CapacityError

Mask = list[bool] | None
"""Which items of a list are meant; `None` for all."""

Outcome = tuple[Flight, Layout, Mask, Mask, Plan | None]
"""The step; who runs, of those passed; who is ready, of those that run; and the walk, if some do not run."""

_RAMP = np.arange(2**16, dtype=np.int64)  # Copying a slice of it is faster than counting.


class Scheduler:
    def __init__(self, planner: Planner, leases: Leases, tables: BlockTables, counters: Counters) -> None:
        self._planner = planner
        self._leases = leases
        self._geometry = geometry = planner.index.geometry
        self._num_blocks = planner.index.allocator.num_blocks
        self._always_fits = self._num_blocks // geometry.groups * geometry.block_size
        self._tables = tables
        self._counters = counters

    def check_capacity(self, length: int, whole: list[tuple[int, int]], state: SequenceState | None = None) -> None:
        """Raise if a sequence could not run even in an empty pool."""
        if length > self._always_fits and (peak := self._geometry.peak(length, whole)) > self._num_blocks:
            raise CapacityError(
                f"a sequence of {length} tokens needs {peak} blocks at once, and the pool has {self._num_blocks}: "
                "shorten or close it, or use a larger pool",
                state,
            )

    def plan(self, batch: Batch, budget: int, caps: list[int] | None, preempts: bool) -> Outcome:
        planner = self._planner
        rows = planner.rows
        starts, ends = rows.planneds[batch.rows], rows.lengths[batch.rows]
        places = rows.find_unusual(batch, starts, ends)
        stop = len(starts)
        if caps is not None and 0 in caps:
            is_capped = np.array(caps) == 0
            places = sorted({*places, *is_capped.nonzero()[0].tolist()})
            ends[places] = starts[places]
            stop -= int(is_capped[::-1].argmin())
        if not places and 0 < len(starts) <= budget:
            flight = Flight(batch, starts, ends)
            self._open(flight)
            return flight, self._decode_layout(flight), None, None, None

        lengths = rows.lengths[batch.rows]
        if places and lengths.item(lengths.argmax()) > self._always_fits:
            for state in map(batch.states.__getitem__, places):
                if state.planned < len(state.tokens):
                    self.check_capacity(len(state.tokens), state.whole_ranges(), state)
        self._leases.expire()  # The host's clock can raise, so it is read before anything changes.
        plan = Plan(planner, batch, starts, ends, budget, preempts)
        plan.run(places, caps, stop)
        if preempts and plan.starved and not (plan.num_running or plan.waiting or plan.preempted):
            first = batch.states[plan.starved[0]]
            if not may_force_entry(first) and not planner.pipeline.flights:  # It is held back for nobody's good.
                first.ticket.num_forced_entries -= 1
                return self.plan(batch, budget, caps, preempts)
        return self._pack(batch, plan, lengths)

    def _pack(self, batch: Batch, plan: Plan, lengths: NDArray[np.int64]) -> Outcome:
        starts, ends, chunks = plan.starts, plan.ends, plan.chunks
        running: Mask = None
        if plan.num_running < len(starts):
            runs = ends > starts
            running = runs.tolist()
            states = list(compress(batch.states, runs.tolist()))
            rows = self._planner.rows
            batch = rows.known_batch(states) or rows.remember(Batch(states))
            chunks = (runs.cumsum()[chunks] - 1).tolist() if chunks else []
            starts, ends, lengths = starts[runs], ends[runs], lengths[runs]
        flight = Flight(batch, starts, ends)
        if not batch.states:
            return flight, self._empty_layout(), running, None, plan
        flight.admitted, flight.swaps, flight.claims = plan.admitted, plan.swaps, plan.claims
        self._open(flight)
        layout, ready = self._chunk_layout(flight, chunks, lengths) if chunks else (self._decode_layout(flight), None)
        if plan.copies:
            layout.copies = np.array(plan.copies, np.int64)
            self._counters.copied_blocks += len(plan.copies)
        return flight, layout, running, ready, None if running is None else plan

    def _open(self, flight: Flight) -> None:
        self._planner.rows.planneds[flight.batch.rows] = flight.ends
        self._planner.pipeline.flights.append(flight)

    def _decode_layout(self, flight: Flight) -> Layout:
        count = len(flight.ends)
        token_ids = self._planner.rows.lasts[flight.batch.rows]
        query_start, logit_rows = np.arange(count + 1, dtype=np.int32), np.arange(count, dtype=np.int64)
        return self._layout(flight, token_ids, flight.starts.copy(), query_start, logit_rows)

    def _chunk_layout(self, flight: Flight, chunks: list[int], lengths: NDArray[np.int64]) -> tuple[Layout, Mask]:
        batch, starts, ends = flight.batch, flight.starts, flight.ends
        if len(ends) == 1:
            start, end = starts.item(), ends.item()
            is_ready = end == lengths.item()
            token_ids = as_numpy(batch.tokens[0])[start:end].astype(np.int64)
            positions = _RAMP[start:end].copy() if end <= len(_RAMP) else np.arange(start, end, dtype=np.int64)
            query_start = np.array([0, end - start], np.int32)
            logit_rows = np.array([end - start - 1] * is_ready, np.int64)
            return self._layout(flight, token_ids, positions, query_start, logit_rows), None if is_ready else [False]
        counts, ready = ends - starts, ends == lengths
        bounds = np.zeros(len(counts) + 1, np.int64)
        counts.cumsum(out=bounds[1:])
        positions = np.arange(bounds[-1]) + (starts - bounds[:-1]).repeat(counts)
        token_ids = self._planner.rows.lasts[batch.rows].repeat(counts)
        for place in chunks:
            tokens = as_numpy(batch.tokens[place])[starts.item(place) : ends.item(place)]
            token_ids[bounds.item(place) : bounds.item(place + 1)] = tokens
        layout = self._layout(flight, token_ids, positions, bounds.astype(np.int32), bounds[1:][ready] - 1)
        return layout, None if len(layout.logit_rows) == len(counts) else ready.tolist()

    def _layout(
        self,
        flight: Flight,
        token_ids: NDArray[np.int64],
        positions: NDArray[np.int64],
        query_start: NDArray[np.int32],
        logit_rows: NDArray[np.int64],
    ) -> Layout:
        ends = flight.ends
        tables = self._tables.snapshot(flight.batch, ends.item(ends.argmax()))
        seq_lens, copies = ends.astype(np.int32), np.empty((0, 2), np.int64)
        return Layout(
            self._geometry.block_size,
            self._geometry.windows,
            token_ids,
            positions,
            query_start,
            seq_lens,
            logit_rows,
            copies,
            tables,
        )

    def _empty_layout(self) -> Layout:
        none = np.empty(0, np.int64)
        query_start, tables = np.zeros(1, np.int32), np.empty((self._geometry.groups, 0, 0), np.int32)
        size, windows = self._geometry.block_size, self._geometry.windows
        return Layout(size, windows, none, none, query_start, none.astype(np.int32), none, none.reshape(0, 2), tables)
