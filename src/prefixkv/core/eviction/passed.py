"""Evicts single blocks of local groups, which can go while the rest of their node stays.

Requests are likely to resume at a leaf's end, at a branch, at the end of a lock, and at a node marked as a resume
point. The blocks that are passed at the next such place are of least use.
"""

from __future__ import annotations

from collections.abc import Container

from prefixkv.core.cache.node import Node
from prefixkv.core.cache.tree import RadixTree
from prefixkv.core.eviction.queue import WaitQueue


def evict_passed(tree: RadixTree, queue: WaitQueue, max_blocks: int) -> int:
    """Evict up to `max_blocks` blocks that no likely request reads, and return how many."""
    while tree.maybe_passed:
        node = next(iter(tree.maybe_passed))
        last = _next_resume_point(tree, node)
        if queue.lock_if_awaited(last, node.start_column):  # Waiters resume on the way there, which is now locked.
            last = _next_resume_point(tree, node)
        if count := _evict(tree, node, max_blocks, last.offset + len(last.tokens)):
            return count
        del tree.maybe_passed[node]
    return 0


def evict_unheld(tree: RadixTree, last_nodes: list[Node], spared: Container[Node], max_blocks: int) -> int:
    """Evict any unheld blocks on the paths to `last_nodes`, but for those needed to resume near the end of `spared`."""
    count, seen = 0, set()
    for last in last_nodes:
        needed_from = last.end_column
        for node in last.path_after(0):
            if node in spared:
                needed_from = tree.groups.first_local_column((node.end_column - 1) * tree.groups.block_size)
            if node in seen or count == max_blocks:
                break
            seen.add(node)
            if node.end_column <= needed_from:
                count += _evict(tree, node, max_blocks - count, None)
    return count


def _next_resume_point(tree: RadixTree, node: Node) -> Node:
    """Find the first node, from `node` down, at whose end a request may resume, or from where none reads `node`."""
    groups, end_column = tree.groups, node.end_column
    while len(node.children) == 1 and not node.is_resume_point:
        [child] = node.children.values()
        is_out_of_reach = groups.first_local_column(node.end_column * groups.block_size) > end_column
        if is_out_of_reach or node.lock_count > min(child.lock_count, 1):
            break
        node = child
    return node


def _evict(tree: RadixTree, node: Node, max_blocks: int, resume_position: int | None) -> int:
    groups, count = tree.groups, 0
    hole_ends = node.hole_ends = node.hole_ends or [0] * groups.count  # So that no scan covers the same holes twice.
    for group, kind in groups.local:
        end = node.end_column
        if resume_position is not None:  # A leaf keeps its last block even if none reads it, or nothing would evict it.
            end = min(end, min(kind.first_position(resume_position), resume_position - 1) // groups.block_size)
        column = hole_ends[group] = max(hole_ends[group], node.start_column)
        while column < end and count < max_blocks:
            stop = min(end, column + max_blocks - count)
            num_evicted, is_all = tree.punch_unheld(node, group, column, stop)
            count += num_evicted
            if is_all and column == hole_ends[group]:
                hole_ends[group] = stop
            column = stop
    return count
