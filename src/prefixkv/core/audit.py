"""Recomputes the manager's bookkeeping from first principles, and compares. It scans the pool, so it is for tests."""

from __future__ import annotations

from collections import Counter
from itertools import pairwise

import numpy as np

from prefixkv.core.arrays.ints import Ints, as_numpy
from prefixkv.core.cache.allocator import HOLD, PUBLISHED
from prefixkv.core.cache.groups import first_column
from prefixkv.core.cache.node import Node
from prefixkv.core.cache.table import HOLE
from prefixkv.core.parts import Parts
from prefixkv.core.scheduling.state import SequenceState
from prefixkv.core.values.content import spans_within
from prefixkv.errors import InvariantError


def audit(parts: Parts) -> None:
    nodes, fetcher = parts.tree.nodes(), parts.scheduler.fetcher
    states = [holder for holder in parts.holders.all if isinstance(holder, SequenceState)]
    locks = Counter(parts.holders.last_nodes() + parts.leases.last_nodes() + list(parts.queue.locked_for))
    _require(locks.keys() <= set(nodes), "a locked node is not in the tree")
    _require(parts.tree.num_evictable == sum(node.is_evictable for node in nodes), "the evictable nodes are miscounted")
    listed = {node for listing in parts.tree.nodes_by_dependency.values() for node in listing}
    named = {node for node in nodes if node.scope.marks or (node.parent is None and node.scope.dependencies())}
    _require(listed == named, "a node is missing from the list that invalidation uses, or has stayed in it")
    for node in nodes:
        _check_node(node, locks[node])
    for state in states:
        _check_state(parts, state)
    held = [state.table.ids for state in states] + (fetcher.held() if fetcher else [])
    held += [entry.blocks for entry in parts.open_steps.deferred if entry.blocks]
    held += [copy.sources.ids for step in parts.open_steps.steps for copy in step.copies.values()]
    held += [blocks for step in parts.open_steps.steps if step.states for blocks in step.states.held()]
    held += parts.lifecycle.builder.held() if parts.lifecycle.builder else []
    checkpoints = [point.checkpoint for node in nodes for point in node.points if point.checkpoint is not None]
    _require(len(checkpoints) == parts.tree.num_checkpoints, "the checkpoints are miscounted")
    _check_blocks(parts, held, [node.table.ids for node in nodes] + checkpoints)
    _check_indices(parts, states)


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise InvariantError(fault)


def _check_blocks(parts: Parts, held: list[Ints], published: list[Ints]) -> None:
    allocator, ref_counts = parts.tree.allocator, parts.tree.allocator.ref_counts.obj
    holds, listings = (
        np.bincount(np.frombuffer(b"".join(tables), np.int32) - HOLE, minlength=allocator.num_blocks + 1)[1:]
        for tables in (held, published)
    )
    _require(listings.max() <= 1, "a block is published twice")
    _require(np.array_equal(ref_counts, holds * HOLD + listings * PUBLISHED), "a block's reference count is off")
    _require(allocator.num_held == np.count_nonzero(holds), "the count of held blocks is off")
    free = np.sort(as_numpy(allocator.free)[: allocator.num_free])
    _require(np.array_equal(free, (ref_counts == 0).nonzero()[0]), "the free list is not the unused blocks")


def _check_indices(parts: Parts, states: list[SequenceState]) -> None:
    lifecycle = parts.lifecycle
    indices, working = lifecycle.indices, lifecycle.states
    _require(all(map(parts.open_steps.containing, lifecycle.lost)), "a sequence that cannot go on has kept its blocks")
    if indices is None:
        return
    taken = [state.index for state in states if state.index is not None]
    _require(sorted([*taken, *indices.free]) == list(range(indices.count)), "an index is shared or has leaked")
    for state in states:
        _require(state.is_admitted or state.index is None, "a sequence that holds nothing has an index")
        if working is not None and state.is_admitted:
            has_state = state.index is not None or state in working.forks
            _require(
                has_state or state in lifecycle.lost or state in parts.holders.added,
                "a sequence has no recurrent state",
            )
    if working is not None:
        _require(working.due.keys() <= indices.free.keys(), "an index was reused before its state was saved")


def _check_node(node: Node, num_locks: int) -> None:
    groups, length, children = node.table.groups, node.num_tokens, node.children
    size, num_columns, is_root = groups.block_size, node.end_column - node.start_column, node.parent is None
    num_locks += sum(child.lock_count > 0 for child in children.values())
    _require(node.lock_count == num_locks, "a node's lock count is off")
    _require(node.is_evictable == (not is_root and not num_locks), "a node is both evictable and locked, or neither")
    _require(num_locks or children or not is_root, "an unused root was kept")
    _require((num_columns > 0) != is_root, "a node is empty")
    _require(groups.count_columns(length) == num_columns, "a node's tokens do not fit its columns")
    _require(len(node.table.ids) == num_columns * groups.count, "a node's blocks do not fit its columns")
    _require(length % size == 0 or (length < size and not children), "a node ends in mid-block")
    spans = spans_within(node.spans, node.offset, node.offset + len(node.tokens))
    _require(node.spans == spans and len(set(spans)) == len(spans), "a node has a stray span")
    _require(node.sorted_child_keys in (None, sorted(children)), "the sorted child keys are off")
    _require(not any(HOLE in node.table.group(group) for group in groups.full), "a full-attention group has a hole")
    columns = [node.start_column, *(point.column for point in node.points), node.end_column + 1]
    is_placed = all(a < b for a, b in pairwise(columns)) and all(point.node is node for point in node.points)
    _require(is_placed, "a resume point is misplaced")
    sizes = {len(point.checkpoint) for point in node.points if point.checkpoint is not None}
    _require(sizes <= {groups.checkpoint_blocks}, "a checkpoint is torn")
    for key, child in children.items():
        is_adjacent = child.start_column == node.end_column == child.offset // size
        _require(child.parent is node and is_adjacent, "a child is misplaced")
        _require(key == child.child_key == child.key(child.offset, child.offset + size), "a child has the wrong key")


def _check_state(parts: Parts, state: SequenceState) -> None:
    table, rows, num_computed, num_planned = state.table, state.rows, state.num_computed, state.num_planned
    size = table.groups.block_size
    _require(0 <= num_computed <= num_planned <= len(state.tokens), "a sequence's positions are out of order")
    if state in parts.queue.waiters:
        key = state.scope.key + state.key(0, limit := state.max_hit_length)
        _require(not state.is_admitted and parts.queue.waiters[state] == (key, limit), "the wait queue is stale")
    is_in_step = parts.open_steps.containing(state) or state in parts.holders.added
    _require(num_computed == num_planned or is_in_step, "planned tokens are in no step")
    _require(state.is_receiving == (state in parts.lifecycle.receivers), "a transfer is not on record")
    in_row = rows.length[state.row], rows.last_token[state.row]
    _require(in_row == (len(state.tokens), state.tokens[-1]), "a sequence's row is stale")
    _require(len(table.ids) >= table.groups.count_blocks(num_planned), "a table does not fit its sequence")
    spare = table.columns(table.groups.count_columns(num_planned), table.num_columns).blocks()
    _require(all(map(parts.tree.allocator.may_write, spare)), "a block that a sequence keeps for later is shared")
    may_run = not (state.is_closed or state.is_receiving or state in parts.lifecycle.lost)
    for group, kind in enumerate(table.groups.kinds if may_run else ()):
        first = first_column(kind, num_computed, size)
        _require(HOLE not in table.group(group, first), "a sequence lacks a block that it reads")
    for node in state.last_node.path_after(0) if state.last_node else ():
        end, own = node.end_column * size, table.columns(node.start_column, node.end_column)
        _require(end <= min(num_computed, state.num_keyed), "an unfinished block is locked")
        is_same = node.scope.key == state.scope.key and node.agrees_until(state, end) == end
        _require(is_same, "a path has other content")
        first_duplicate = parts.holders.duplicates.get(state, node.end_column)
        merged = own.columns(0, max(0, first_duplicate - node.start_column)).ids
        _require(all(a == b or HOLE in (a, b) for a, b in zip(merged, node.table.ids)), "a duplicate was not merged")
