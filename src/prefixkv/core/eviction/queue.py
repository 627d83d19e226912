"""Keeps what waiting sequences would hit until all that nobody waits for has been evicted.

The queue is not matched against the cache, which would cost every step in proportion to its length. It is kept sorted
by content, and eviction looks up each node that it is about to take. A node that somebody waits for is locked instead,
in the name of the first who does.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Mapping
from itertools import compress, filterfalse
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prefixkv.core.cache.kinds import NEVER
from prefixkv.core.cache.matching import match_prefix
from prefixkv.core.cache.node import Node
from prefixkv.core.cache.tree import RadixTree
from prefixkv.core.values.content import Content
from prefixkv.errors import InvariantError

_PAST_ALL = b"\xff" * 64  # Sorts after any token, span or mark that could follow in a key.
_FIRST_COMPARED = 512  # Tokens. A path can be far longer than what any waiter shares of it.
_END = attrgetter("end_column")


class WaitQueue:
    def __init__(self, tree: RadixTree) -> None:
        self._tree = tree
        self._list_indices: Mapping[Any, int] = {}  # Empty if nobody in the list waits.
        self._num_waiting: int | None = 0  # In `_list_indices`; `None` if one of them has changed since.
        # All who have waited, and have not been admitted, closed or edited since. Only those in `_list_indices` count.
        self.waiters: dict[Content, tuple[bytes, int]] = {}  # With the key and the hit limit of each.
        self._keys: list[bytes] = []  # Sorted.
        self._sorted_waiters: list[Content] = []  # Beside `_keys`.
        self._first_waiters: dict[tuple[int, int], Any] = {}  # For a range of `_keys`, who is first in the list.
        self.locked_for: dict[Node, Content] = {}  # The nodes that it has locked, and for whom.
        self._locks: dict[Content, list[Node]] = {}
        self._order: list[Content] = []  # Those with locks, by list index, and perhaps some former ones.
        self.num_spared = NEVER  # Those from this list index on have given way, in the eviction that is under way.

    @property
    def has_waiters(self) -> bool:
        return bool(self._list_indices)

    def update(self, list_indices: Mapping[Any, int], is_waiting: NDArray[np.bool_] | None) -> None:
        """Take in the list of the plan that is about to evict, with a mask of those that hold nothing, if any may.

        Each sequence is a `Content` with `max_hit_length` and `is_admitted`. Python code runs only for newcomers.
        """
        self.num_spared = NEVER
        if is_waiting is None or not (count := int(np.count_nonzero(is_waiting))):
            if self._list_indices:
                self.unlock_all()
                self._list_indices = {}
        elif list_indices is not self._list_indices or count != self._num_waiting:
            self._list_indices, self._num_waiting = list_indices, count
            self._first_waiters.clear()
            for waiter in filterfalse(self.waiters.__contains__, compress(list_indices, is_waiting.tolist())):
                if not waiter.is_admitted:  # As one that waits for a transfer is, though it may have no position yet.
                    self._add(waiter, waiter.max_hit_length)
            for waiter in list(filterfalse(list_indices.__contains__, self._locks)):
                self._unlock(waiter)
            self._order = sorted(self._locks, key=list_indices.__getitem__)

    def discard(self, waiter: Content) -> None:
        """It was admitted or closed, or its tokens changed. If it still waits, the next `update` finds it again."""
        if waiter in self.waiters:
            at = self._sorted_waiters.index(waiter, bisect_left(self._keys, self.waiters.pop(waiter)[0]))
            del self._keys[at], self._sorted_waiters[at]
            self._unlock(waiter)
            self._num_waiting = None
            self._first_waiters.clear()

    def unlock_all(self) -> None:
        for waiter in list(self._locks):
            self._unlock(waiter)
        self._order.clear()

    def lock_if_awaited(self, node: Node, after_column: int) -> bool:
        """Lock the path to `node` wherever a waiter's hit ends past `after_column`. Returns whether that is anywhere.

        Those who share most of the path are nearest to it in sorted order, so the search widens a range around it:

            keys:   A B X    A B C Y    A B C Z   |   A Q
                             [-- share A B C --] path: A B C D
                    [------- share A B --------]
                    [------------ share A --------------]
        """
        if not self._list_indices:
            return False
        keys, (path, low) = self._keys, self._locate(node)
        high, first_waiter, has_locked, size = low, None, False, self._tree.groups.block_size
        while True:
            sides = self._nearest(range(low - 1, -1, -1), path), self._nearest(range(high, len(keys)), path)
            shared = max(sides[0][0], sides[1][0])
            if shared <= after_column * size:
                return has_locked
            prefix, inner_low, inner_high = path.scope.key + path.key(0, shared), low, high
            low, high = bisect_left(keys, prefix), bisect_left(keys, prefix + _PAST_ALL)
            if (low, high) == (inner_low, inner_high):
                raise InvariantError("a waiting sequence agrees with a node, and its key does not")
            if (low, high) not in self._first_waiters:
                sharing = [first_waiter, *self._sorted_waiters[low:inner_low], *self._sorted_waiters[inner_high:high]]
                listed = filter(self._list_indices.__contains__, sharing)
                self._first_waiters[low, high] = min(listed, key=self._list_indices.__getitem__)
            first_waiter = self._first_waiters[low, high]
            if self._list_indices[first_waiter] < self.num_spared:
                # Either stands for the range, but inside a block one of them may hit a sibling of `node`.
                waiters = [each for count, each in sides if count == shared and each][: 2 if shared % size else 1]
                for column in [column for each in waiters for column in self._hit_ends(each, node, shared)]:
                    if column > after_column:
                        self._lock(node, column, first_waiter)
                        has_locked = True

    def give_way(self) -> Node | None:
        """Unlock a node of the last waiter that has any. Returns it, unless its end is wanted for another reason."""
        while self._order[-1] not in self._locks:
            self._order.pop()
        waiter = self._order[-1]
        last = self._locks[waiter].pop()
        if not self._locks[waiter]:
            del self._locks[self._order.pop()]
        del self.locked_for[last]
        self._tree.unlock(last, None)
        self.num_spared = self._list_indices[waiter]
        if last.is_evictable:  # The list may have changed since it was locked.
            self.lock_if_awaited(last, last.start_column)
        return last if last.is_evictable else None

    def _add(self, waiter: Content, limit: int) -> None:
        key = waiter.scope.key + waiter.key(0, limit)
        at = bisect_right(self._keys, key)
        self._keys.insert(at, key)
        self._sorted_waiters.insert(at, waiter)
        self.waiters[waiter] = key, limit

    def _locate(self, node: Node) -> tuple[Content, int]:
        """Return enough of the path to `node` to tell it from every key, and where it sorts among them."""
        keys, limit = self._keys, _FIRST_COMPARED
        while True:
            path = node.prefix(limit)
            prefix = path.scope.key + path.key(0, path.num_tokens)
            at = bisect_left(keys, prefix)
            if path.num_tokens < limit or at == len(keys) or not keys[at].startswith(prefix):
                return path, at
            limit *= 8

    def _nearest(self, ranks: Iterable[int], path: Content) -> tuple[int, Content | None]:
        """Return how many tokens of `path` the first listed waiter among `ranks` could hit, and that waiter."""
        waiter = next(filter(self._list_indices.__contains__, map(self._sorted_waiters.__getitem__, ranks)), None)
        if waiter is None or waiter.scope.key != path.scope.key:
            return 0, None
        shared = path.agrees_until(waiter, self.waiters[waiter][1])
        return shared if self._tree.partial_hits else shared - shared % self._tree.groups.block_size, waiter

    def _hit_ends(self, waiter: Content, node: Node, shared: int) -> list[int]:
        """List the column at which its hit on the `shared` tokens ends, or both sides of a partial hit's end.

        A hit can be shorter than `shared`: it leaves out a part of an atomic span, and all whose local blocks are gone.
        """
        tree = self._tree
        match = match_prefix(tree, waiter, self.waiters[waiter][1], tree.partial_hits)
        column, offset = divmod(min(shared, match.num_tokens), tree.groups.block_size)
        # Several siblings can begin with the tokens of a partial hit, and it takes only one of them.
        is_partial = offset and any(match.table.ids[-1] in each.table.ids for each in node.path_after(column))
        return [column + 1, column] if is_partial else [column]

    def _lock(self, node: Node, column: int, waiter: Content) -> None:
        last = node.ancestor_with(column - 1)
        if last.end_column == column and last in self.locked_for:
            return
        self.locked_for[last := self._tree.lock(node, column)] = waiter
        if waiter not in self._locks:
            insort(self._order, waiter, key=self._list_indices.__getitem__)
        insort(self._locks.setdefault(waiter, []), last, key=_END)

    def _unlock(self, waiter: Content) -> None:
        for last in self._locks.pop(waiter, ()):
            del self.locked_for[last]
            self._tree.unlock(last, None)
