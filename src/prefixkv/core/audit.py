"""Recomputes the manager's bookkeeping from first principles, and compares. It scans the pool, so it is for tests."""

from __future__ import annotations

from collections import Counter

import numpy as np

from prefixkv.core.cache.allocator import HOLD, INDEXED
from prefixkv.core.cache.geometry import HOLE
from prefixkv.core.cache.run import Run
from prefixkv.core.parts import Parts
from prefixkv.core.scheduling.state import SequenceState
from prefixkv.core.values.content import spans_within
from prefixkv.core.values.tokens import Ints, as_numpy
from prefixkv.errors import InvariantError


def audit(parts: Parts) -> None:
    runs, states = parts.index.runs(), list(parts.rows.states.values())
    tips = Counter(parts.rows.tips() + parts.leases.tips() + list(parts.evictor.queue.owners))
    _require(tips.keys() <= set(runs), "a pinned run is not in the index")
    _require(parts.index.num_idle == sum(run.idle for run in runs), "the count of idle runs is off")
    for run in runs:
        _check_run(parts, run, tips[run])
    for state in states:
        _check_state(parts, state)
    held = [state.table for state in states] + [blocks for each in parts.extensions for blocks in each.held()]
    held += [blocks for _, _, blocks in parts.pipeline.deferred if blocks]
    held += [swap.sources for flight in parts.pipeline.flights for swap in flight.swaps.values()]
    _check_blocks(parts, held, [run.blocks for run in runs])


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise InvariantError(fault)


def _check_blocks(parts: Parts, held: list[Ints], published: list[Ints]) -> None:
    allocator = parts.allocator
    holds, listings = (
        np.bincount(np.frombuffer(b"".join(tables), np.int32) - HOLE, minlength=allocator.num_blocks + 1)[1:]
        for tables in (held, published)
    )
    _require(listings.max() <= 1, "a block is published twice")
    _require(np.array_equal(allocator.use, holds * HOLD + listings * INDEXED), "a block's use count is off")
    _require(allocator.num_held == np.count_nonzero(holds), "the count of held blocks is off")
    free = np.sort(as_numpy(allocator.free)[: allocator.num_free])
    _require(np.array_equal(free, (allocator.use == 0).nonzero()[0]), "the free list is not the unused blocks")


def _check_run(parts: Parts, run: Run, tips: int) -> None:
    geometry = parts.geometry
    size, groups = geometry.block_size, geometry.groups
    _require(run.pins == tips + sum(child.pins > 0 for child in run.children.values()), "a run's pin count is off")
    _require(run.idle == (run.parent is not None and not run.pins), "a run is both idle and pinned, or neither")
    _require(run.pins or run.children or run.parent is not None, "an unused root was kept")
    _require((run.start < run.end) == (run.parent is not None), "a run is empty")
    _require(geometry.columns(len(run.tokens)) == run.end - run.start, "a run's tokens do not fit its columns")
    _require(len(run.blocks) == (run.end - run.start) * groups, "a run's blocks do not fit its columns")
    _require(len(run.tokens) % size == 0 or (len(run.tokens) < size and not run.children), "a run ends in mid-block")
    _require(run.spans == spans_within(run.spans, run.offset, run.offset + len(run.tokens)), "a run has a stray span")
    _require(run.sorted_labels is None or run.sorted_labels == sorted(run.children), "the sorted labels are off")
    for group, window in enumerate(geometry.windows):
        _require(window is not None or HOLE not in run.blocks[group::groups], "a full-attention group has a hole")
    for label, child in run.children.items():
        _require(child.parent is run and child.start == run.end == child.offset // size, "a child is misplaced")
        _require(label == child.label == child.key(child.offset, child.offset + size), "a child is mislabelled")


def _check_state(parts: Parts, state: SequenceState) -> None:
    geometry, rows = parts.geometry, parts.rows
    groups, table = geometry.groups, state.table
    _require(0 <= state.computed <= state.planned <= len(state.tokens), "a sequence's positions are out of order")
    _require(not (state.admitted and state in parts.evictor.queue.known), "a running sequence is in the queue")
    in_flight = state.ticket.is_loader or parts.pipeline.containing(state)
    _require(state.computed == state.planned or in_flight, "planned tokens are in no step")
    mirrored = rows.length[state.row], rows.last[state.row]
    _require(mirrored == (len(state.tokens), state.tokens[-1]), "a sequence's row is stale")
    _require(len(table) == geometry.columns(state.planned) * groups, "a table does not fit its sequence")
    if not state.closed and not state.ticket.is_loader:
        for group, window in enumerate(geometry.windows):
            first = 0 if window is None else geometry.first_column(window, state.computed)
            _require(HOLE not in table[first * groups + group :: groups], "a sequence lacks a block that it reads")
    if state.tip is None:
        return
    _require(state.tip.end * geometry.block_size <= min(state.computed, state.final), "an unfinished block is pinned")
    for run in state.tip.path_after(0):
        end = run.end * geometry.block_size
        _require(run.scope == state.scope and run.tokens_agree_until(state, end) == end, "a path has other tokens")
        own = table[run.start * groups : run.end * groups]
        _require(all(a == b or HOLE in (a, b) for a, b in zip(own, run.blocks)), "a duplicate block was not merged")
