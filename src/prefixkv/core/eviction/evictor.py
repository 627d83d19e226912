"""Makes room when too few blocks are free.

It evicts in this order: what no likely hit uses, resume points that have outlived their worth, the policy's victims,
the resume points of running sequences, what waiting sequences would hit, and leases.
"""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum
from math import ceil
from typing import cast

from prefixkv.core.cache.matching import last_resumable_column
from prefixkv.core.cache.node import Node, ResumePoint
from prefixkv.core.cache.tree import RadixTree
from prefixkv.core.counters import Counters
from prefixkv.core.eviction.history import History
from prefixkv.core.eviction.leases import Lease, Leases
from prefixkv.core.eviction.points import ResumePoints
from prefixkv.core.eviction.queue import WaitQueue
from prefixkv.errors import InvariantError


class Need(IntEnum):
    """What room is made for, which decides how far eviction goes."""

    GUESS = 0  # It takes only what no likely hit uses.
    CHECKPOINT = 1  # It spares waiters and leases.
    TOKENS = 2


class Evictor:
    def __init__(
        self,
        tree: RadixTree,
        leases: Leases,
        queue: WaitQueue,
        points: ResumePoints | None,
        in_use: Callable[[], list[Node]],
        unlock_duplicates: Callable[[], bool],
        counters: Counters,
    ) -> None:
        self._tree = tree
        self._queue = queue
        self._points = points
        self._in_use = in_use  # Lists the last nodes of the running sequences.
        self._unlock_duplicates = unlock_duplicates
        self._counters = counters
        self.leases = leases
        self.history = History(tree.groups.block_size)

    def evict_until_free(self, num_blocks: int, need: Need = Need.TOKENS) -> None:
        """Evict until `num_blocks` are free, if `need` allows. The caller has updated the queue.

        The caller also knows that enough blocks are unheld. Each method below returns how many blocks it evicted,
        which is 0 if it only prepared that, or `None` if it has nothing to offer.
        """
        tree, points = self._tree, self._points
        suspended: list[Lease] = []
        while (num_lacking := num_blocks - tree.allocator.num_free) > 0:
            count = None
            if tree.short_prompts:
                node = next(iter(tree.short_prompts))
                count = 0 if self._queue.lock_if_awaited(node, 0) else tree.trim(node, 0)
            elif points is not None:
                count = self._evict_unlikely(points, num_lacking)
                if count is None and need > Need.GUESS:
                    count = self._evict_by_worth(points, num_lacking)
            elif tree.num_evictable:
                count = self._trim_unless_awaited(self._victim(), num_lacking)
            if count is None:
                if need < Need.TOKENS:
                    break
                count = self._unlock(num_lacking, suspended)
            self._counters.evicted_blocks += count
        if suspended:
            self.leases.resume_after_eviction(suspended)

    def drop_blockless_ends(self) -> None:
        """With no groups, tokens past the last checkpoint take no block, so no lack of blocks would remove them."""
        while self._points and len(self._tree.loose_ends) > self._tree.allocator.num_blocks:
            self._evict_loose_end(self._points)

    def invalidate(self, node: Node, column: int) -> None:
        """Unpublish `node` from `column` on, and all below it. None of that may be locked."""
        for below in reversed(node.subtree()):
            if below.parent is not None:
                cut = column if below is node else below.start_column
                self.history.record(below, cut, "invalidated")
                self._counters.invalidated_blocks += self._tree.trim(below, cut)

    # Where a hit needs a resume point

    def _evict_unlikely(self, points: ResumePoints, num_lacking: int) -> int | None:
        if self._tree.loose_ends:
            return self._evict_loose_end(points)
        if points.passed.unchecked:
            return points.passed.evict(num_lacking)
        guess = points.oldest_guess()
        return None if guess is None else self._evict_point(guess)

    def _evict_by_worth(self, points: ResumePoints, num_lacking: int) -> int | None:
        if point := points.outlived():
            return self._evict_point(point)
        if self._tree.num_evictable:
            leaf = self._victim()
            return 0 if points.passed.give_up_guess(within=leaf) else self._trim_unless_awaited(leaf, num_lacking)
        if points.passed.give_up_guess():
            return 0
        point = points.oldest_earlier_turn() or points.weakest(self._nodes_in_use(), spares_awaited=True)
        return None if point is None else self._tree.remove_point(point)

    def _evict_loose_end(self, points: ResumePoints) -> int:
        """Evict the end of a leaf that no hit can reach. Elsewhere, the local blocks before the end may be unwanted."""
        node, groups = self._tree.loose_ends.popitem(last=False)[0], self._tree.groups
        column = node.points[-1].column if node.points else node.start_column
        if column == node.end_column:
            return 0
        if node.children or not node.is_evictable:
            points.passed.note_unwanted(node, node.end_column, node.end_column)
            return 0
        if not groups.recurrent and node.table.blocks():
            table = node.path_table()
            if table.has_blocks_for(node.end_position):
                return 0
            column = max(last_resumable_column(node, table, node.end_column - 1), node.start_column)
        return 0 if self._queue.lock_if_awaited(node, column) else self._cut(node, column)

    def _evict_point(self, point: ResumePoint) -> int:
        """Evict a point, and with the last point of a leaf all that comes after the one before."""
        node = point.node
        assert node is not None
        if point is node.points[-1] and node.is_evictable and not node.children:
            column = _column_of_point_before_last(node)
            if not self._queue.lock_if_awaited(node, column):
                return self._cut(node, column)
        return self._tree.remove_point(point)

    def _nodes_in_use(self) -> list[Node]:
        nodes: dict[Node, None] = {}
        for last in self._in_use():
            for node in last.path_after(0):
                if node in nodes:
                    break
                nodes[node] = None
        return list(nodes)

    # Whole columns

    def _victim(self) -> Node:
        node = cast(Node, self._tree.policy.victim())
        while node.children:
            node = next(iter(node.children.values()))
        return node

    def _trim_unless_awaited(self, leaf: Node, num_lacking: int) -> int:
        return 0 if self._queue.lock_if_awaited(leaf, leaf.start_column) else self._trim(leaf, num_lacking)

    def _trim(self, leaf: Node, num_lacking: int) -> int:
        """Cut as much off `leaf` as is lacking, but no more than one resume point."""
        column = leaf.end_column - ceil(num_lacking / (self._tree.groups.count or 1))
        return self._cut(leaf, max(column, _column_of_point_before_last(leaf) if leaf.points else leaf.start_column))

    def _cut(self, leaf: Node, column: int) -> int:
        self.history.record(leaf, column, "evicted")
        return self._tree.trim(leaf, column)

    def _unlock(self, num_lacking: int, suspended: list[Lease]) -> int:
        """Every node is locked. Make a waiter or else a lease unlock, or take what those on running paths wanted."""
        if self._unlock_duplicates():  # A sequence that kept its own copy of a block locks the other, unheld.
            return 0
        if self._queue.locked_for:
            node = self._queue.give_way()
            return 0 if node is None else self._trim(node, num_lacking)
        if leases := self.leases.first_to_go():
            for lease in leases:
                self.leases.suspend(lease)
            suspended += leases
            return 0
        if self._points is not None:
            nodes = self._nodes_in_use()
            if point := self._points.weakest(nodes, spares_awaited=False):
                return self._tree.remove_point(point)
            if count := self._points.passed.evict_any(nodes, num_lacking):
                return count
        raise InvariantError("blocks that nothing holds could not be evicted")


def _column_of_point_before_last(leaf: Node) -> int:
    return leaf.points[-2].column if len(leaf.points) > 1 else leaf.start_column
