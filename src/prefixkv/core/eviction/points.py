"""`ResumePoints`: decides which resume point is the next to go. `scheduling/placement.py` says where they are wanted.

Guesses go first, and the points of earlier turns keep a small share of the pool. Any other point has a *lifetime*,
which grows with the tokens that it saves for each block that it takes. If it goes unused for that long, it goes
before the policy's victim. Points that are as good as most outlive their nodes, so the policy decides among those.

The clock counts the blocks that requests have added to the cache, so one *turnover* of the pool is `num_blocks`.
"""

from __future__ import annotations

import heapq
from collections import OrderedDict
from itertools import count

from prefixkv.core.arrays.ints import Ints
from prefixkv.core.cache.listener import CacheListener
from prefixkv.core.cache.node import Node, Reason, ResumePoint
from prefixkv.core.cache.tree import RadixTree
from prefixkv.core.eviction.leases import Leases
from prefixkv.core.eviction.margin import Margin
from prefixkv.core.eviction.passed import PassedBlocks
from prefixkv.core.eviction.queue import WaitQueue
from prefixkv.core.values.content import Content

_EARLIER_TURNS_SHARE, _MIN_EARLIER_TURNS = 1 / 256, 4
_MIN_LIFETIME, _MAX_LIFETIME = 1 / 8, 8  # In turnovers.
_MEMORY = 2  # The turnovers over which the typical point is averaged.

_Rank = tuple[int, int, ResumePoint]  # The earliest end of its lifetime, a serial number, and the point.


class ResumePoints(CacheListener):
    def __init__(self, tree: RadixTree, leases: Leases, queue: WaitQueue) -> None:
        self.tree, self.leases, self._queue = tree, leases, queue
        self.passed = PassedBlocks(tree, queue)
        self.margin = Margin(tree.groups.block_size)
        self._guesses: OrderedDict[ResumePoint, None] = OrderedDict()  # The oldest first.
        self._earlier_turns: OrderedDict[ResumePoint, int] = OrderedDict()  # The same, with the blocks of each.
        self._earlier_turn_blocks = 0
        self._ranks: list[_Rank] = []  # A heap of the others. An entry is stale unless it is its point's `rank`.
        self._num_ranked = 0
        self._serial = count()
        self._clock = 0
        self._typical_saving = self._typical_cost = 0.0  # Sums over the points of recent prompts.
        tree.point_listeners.append(self)

    @property
    def num_spare_blocks(self) -> int:
        """The blocks that a guess may take: those that are free, or hold older guesses."""
        return self.tree.allocator.num_free + len(self._guesses) * self.tree.groups.checkpoint_blocks

    def keep(
        self, publisher: Content, last: Node, column: int, reason: Reason, checkpoint: Ints | None = None
    ) -> ResumePoint:
        """Keep a point at `column` of the path to `last`. If there is one, the stronger reason stands."""
        point = self.tree.add_point(last, column, checkpoint)
        self.use(point, reason)
        for listener in self.tree.listeners:
            listener.point_kept(point, publisher)
        return point

    def settle(self, point: ResumePoint) -> None:
        for listener in self.tree.listeners:
            listener.point_settled(point)

    def use(self, point: ResumePoint, reason: Reason = Reason.GUESS) -> None:
        """Start its lifetime afresh, if it is still there."""
        is_fresh = point.rank is not None and point.used_at == self._clock and reason <= point.reason
        if point.node is not None and not is_fresh:
            point.used_at = self._clock
            self._rank(point, max(point.reason, reason))

    def demote(self, point: ResumePoint, reason: Reason) -> None:
        if point.node is not None and reason < point.reason < Reason.BRANCH:
            self._rank(point, reason)

    def count_request(self, point: ResumePoint, num_new_columns: int) -> None:
        """A request has ended that computed so many columns, and leaves `point` for its next turn."""
        groups = self.tree.groups
        num_blocks = num_new_columns * len(groups.full) + groups.count_point_blocks(point.column, 0)
        self._clock += num_blocks
        saving, cost = self._saving_and_cost(point)
        fade = 1 / (1 + num_blocks / (_MEMORY * self.tree.allocator.num_blocks))
        self._typical_saving = self._typical_saving * fade + saving
        self._typical_cost = self._typical_cost * fade + cost

    def point_removed(self, point: ResumePoint) -> None:
        self._unrank(point)
        if point.node is not None:
            self.passed.note_unwanted(point.node, point.first_column, point.column)

    def oldest_guess(self) -> ResumePoint | None:
        return self._first_unawaited(self._guesses)

    def outlived(self) -> ResumePoint | None:
        """Find a point that should go before the policy's victim."""
        num_blocks = self.tree.allocator.num_blocks
        if self._earlier_turn_blocks > num_blocks * _EARLIER_TURNS_SHARE and (
            len(self._earlier_turns) > _MIN_EARLIER_TURNS
        ):
            return self.oldest_earlier_turn()
        while self._ranks and self._ranks[0][0] <= self._clock:
            point = (rank := heapq.heappop(self._ranks))[2]
            if point.rank == rank:  # Not `is`: compiled code copies tuples.
                if point.expires_at <= self._clock:  # It saves more by now if the point before it has gone.
                    point.expires_at = self._lifetime_end(point)
                self._push(point)
                if point.expires_at <= self._clock:
                    if not self.is_awaited(point):
                        return point
                    self.use(point)
        return None

    def oldest_earlier_turn(self) -> ResumePoint | None:
        return self._first_unawaited(self._earlier_turns)

    def weakest(self, nodes: list[Node], spares_awaited: bool) -> ResumePoint | None:
        """Find the point in `nodes` whose lifetime ends first, of those whose checkpoint nothing holds."""
        count_unheld = self.tree.allocator.count_unheld
        points = [p for node in nodes for p in node.points if not p.checkpoint or count_unheld(p.checkpoint)]
        points.sort(key=self._lifetime_end)
        return next((point for point in points if not (spares_awaited and self.is_awaited(point))), None)

    def is_awaited(self, point: ResumePoint) -> bool:
        """Whether it is the last point of a waiter's hit or of a lease. A lease also keeps the likely ones before."""
        assert point.node is not None
        self._queue.lock_if_awaited(point.node, point.column - 1)
        needs_checkpoint, is_likely = bool(self.tree.groups.recurrent), point.reason > Reason.EARLIER_TURN
        unvisited = [(point.node, True)]
        while unvisited:
            node, is_last = unvisited.pop()
            later = (p for p in node.points if p.column > point.column and (p.checkpoint or not needs_checkpoint))
            if node.lock_count and ((is_last := is_last and not any(later)) or (is_likely and self.leases.all)):
                if self.leases.ends_at(node) or (is_last and node in self._queue.locked_for):
                    return True
                unvisited += [(child, is_last) for child in node.children.values() if child.lock_count]
        return False

    def _first_unawaited(
        self, points: OrderedDict[ResumePoint, None] | OrderedDict[ResumePoint, int]
    ) -> ResumePoint | None:
        while points:
            if not self.is_awaited(point := next(iter(points))):
                return point
            self.use(point, Reason.REPLY)
        return None

    def _rank(self, point: ResumePoint, reason: Reason) -> None:
        rank = point.rank
        self._unrank(point)
        point.reason = reason
        if reason == Reason.GUESS:
            self._guesses[point] = None
        elif reason == Reason.EARLIER_TURN:
            self._earlier_turns[point] = num_blocks = self.tree.groups.count_point_blocks(point.column, 0)
            self._earlier_turn_blocks += num_blocks
        else:
            point.rank, point.expires_at = rank, self._lifetime_end(point)
            self._num_ranked += 1
            if rank is None or point.expires_at < rank[0]:  # An entry that is too early is moved when it comes up.
                self._push(point)

    def _push(self, point: ResumePoint) -> None:
        if len(self._ranks) > 2 * self._num_ranked:
            self._ranks = sorted(rank for rank in self._ranks if rank[2].rank == rank)
        point.rank = rank = point.expires_at, next(self._serial), point
        heapq.heappush(self._ranks, rank)

    def _unrank(self, point: ResumePoint) -> None:
        self._guesses.pop(point, None)
        self._earlier_turn_blocks -= self._earlier_turns.pop(point, 0)
        self._num_ranked -= point.rank is not None
        point.rank = None

    def _saving_and_cost(self, point: ResumePoint) -> tuple[int, int]:
        """Count the columns since the last point that is as likely to stay, and the blocks that a hit on them takes."""
        groups, earlier = self.tree.groups, point.node.points_until(point.column - 1) if point.node else ()
        least = max(point.reason, Reason.REPLY)
        start = next((p.column for p in earlier if p.reason >= least and p.column < point.column), 0)
        saving = point.column - start
        return saving, saving * len(groups.full) + groups.count_point_blocks(point.column, start)

    def _lifetime_end(self, point: ResumePoint) -> int:
        saving, cost = self._saving_and_cost(point)
        # A point that is worth half of what is typical lives for one turnover.
        worth = saving * self._typical_cost / (cost * self._typical_saving) if self._typical_saving else 1
        turnovers = min(max(worth / (1 - worth), _MIN_LIFETIME), _MAX_LIFETIME) if worth < 1 else _MAX_LIFETIME
        return point.used_at + 1 + int(turnovers * self.tree.allocator.num_blocks)
