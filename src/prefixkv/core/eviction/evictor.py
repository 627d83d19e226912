"""Makes room when too few blocks are free.

It evicts in this order: prompts shorter than a block, passed blocks, the policy's victims, what waiting sequences
would hit, and leases.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable
from math import ceil
from typing import Any, cast

from prefixkv.core.cache.node import Node
from prefixkv.core.cache.tree import RadixTree
from prefixkv.core.eviction.history import History
from prefixkv.core.eviction.leases import Lease, Leases
from prefixkv.core.eviction.passed import evict_passed, evict_unheld
from prefixkv.core.eviction.queue import WaitQueue
from prefixkv.core.stats import Counters
from prefixkv.errors import InvariantError


class Evictor:
    def __init__(
        self, tree: RadixTree, leases: Leases, queue: WaitQueue, in_use: Callable[[], list[Node]], counters: Counters
    ) -> None:
        self._tree = tree
        self._queue = queue
        self._in_use = in_use  # Lists the last nodes of the running sequences.
        self._counters = counters
        self.leases = leases
        self.history = History(tree.groups.block_size)

    def evict_until_free(self, num_blocks: int) -> None:
        """Evict until `num_blocks` are free. The caller has updated the queue, and knows that enough are unheld."""
        tree, queue = self._tree, self._queue
        suspended: list[Lease] = []
        while (num_lacking := num_blocks - tree.allocator.num_free) > 0:
            if tree.short_prompts:
                node = next(iter(tree.short_prompts))
                count = 0 if queue.lock_if_awaited(node, 0) else tree.trim(node, 0)
            elif not (count := evict_passed(tree, queue, num_lacking) if tree.maybe_passed else 0):
                count = self._trim_victim(num_lacking) if tree.num_evictable else self._unlock(num_lacking, suspended)
            self._counters.evicted_blocks += count
        for lease in suspended:
            self.leases.resume(lease)

    def invalidate(self, node: Node, column: int) -> None:
        """Unpublish `node` from `column` on, and all below it. None of that may be locked."""
        for below in reversed(node.subtree()):
            if below.parent is not None:
                cut = column if below is node else below.start_column
                self.history.record(below, cut, "invalidated")
                self._counters.invalidated_blocks += self._tree.trim(below, cut)

    def _trim_victim(self, num_lacking: int) -> int:
        node = cast(Node, self._tree.policy.victim())
        while node.children:
            node = next(iter(node.children.values()))
        return 0 if self._queue.lock_if_awaited(node, node.start_column) else self._trim(node, num_lacking)

    def _trim(self, leaf: Node, num_lacking: int) -> int:
        column = leaf.end_column - ceil(num_lacking / self._tree.groups.count)
        if column <= leaf.start_column or (leaf.hole_ends and column <= min(leaf.hole_ends)):
            column = leaf.start_column  # No block would be left.
        self.history.record(leaf, column, "evicted")
        return self._tree.trim(leaf, column)

    def _unlock(self, num_lacking: int, suspended: list[Lease]) -> int:
        """Every node is locked. Take unheld local blocks from them, or make a waiter or else a lease unlock."""
        lease, awaited = self.leases.first_to_go(), self._queue.locked_for
        if self._tree.groups.local:
            spared = ChainMap[Node, Any](awaited, self.leases.by_last_node if lease else {})
            if count := evict_unheld(self._tree, self._in_use(), spared, num_lacking):
                return count
        if awaited:
            node = self._queue.give_way()
            return 0 if node is None else self._trim(node, num_lacking)
        if lease is None:
            raise InvariantError("blocks that nothing holds could not be evicted")
        self.leases.suspend(lease)
        suspended.append(lease)
        return 0
