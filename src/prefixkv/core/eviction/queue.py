"""Keeps what waiting sequences would hit until all that nobody waits for has been evicted.

The queue is not matched against the cache, which would cost every step in proportion to its length. It is kept sorted
by content, and eviction looks up each run that it is about to take. A run that somebody waits for is pinned instead,
in the name of the first who does.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Mapping
from itertools import compress, filterfalse
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from prefixkv.core.cache.index import Index
from prefixkv.core.cache.matching import find_hit
from prefixkv.core.cache.run import Run
from prefixkv.core.values.content import Content
from prefixkv.errors import InvariantError

_PAST_ALL = b"\xff" * 64  # Sorts after any token or span that could follow in a key.
_FIRST, _END = itemgetter(0), attrgetter("end")


class Listed(NamedTuple):
    """The list that `plan` was given. Each sequence is a `Content` with a `hit_limit`."""

    places: Mapping[Any, int]
    is_waiting: NDArray[np.bool_]
    """For each place, whether the sequence there holds nothing."""


class WaitQueue:
    def __init__(self, index: Index) -> None:
        self._index = index
        self._places: Mapping[Any, int] = {}  # Empty if nobody in the list waits.
        self._num_waiting = 0
        # All who have waited, and have not been let in, closed or edited since. Only those in `_places` count.
        self.known: dict[Content, tuple[bytes, int]] = {}  # With the key and the hit limit of each.
        self._keys: list[bytes] = []  # Sorted.
        self._waiters: list[Content] = []  # Beside `_keys`.
        self.owners: dict[Run, Content] = {}  # The pinned runs.
        self._pins: dict[Content, list[Run]] = {}
        self._order: list[Content] = []  # The owners by place, and perhaps some former ones.

    def update(self, listed: Listed | None) -> None:
        """Take in the list of the plan that is about to evict. Python code runs only for those who came or went."""
        count = 0 if listed is None else int(np.count_nonzero(listed.is_waiting))
        if listed is None or not count:
            if self._places:
                self.unpin_all()
                self._places = {}
        elif listed.places is not self._places or count != self._num_waiting:
            self._places, self._num_waiting = listed.places, count
            for waiter in filterfalse(self.known.__contains__, compress(listed.places, listed.is_waiting.tolist())):
                self._add(waiter, waiter.hit_limit)
            for waiter in list(filterfalse(listed.places.__contains__, self._pins)):
                self._unpin(waiter)
            self._order = sorted(self._pins, key=listed.places.__getitem__)

    def discard(self, waiter: Content) -> None:
        """It was let in or closed, or its tokens changed. If it still waits, the next `update` finds it again."""
        if waiter in self.known:
            at = self._waiters.index(waiter, bisect_left(self._keys, self.known.pop(waiter)[0]))
            del self._keys[at], self._waiters[at]
            self._unpin(waiter)
            self._num_waiting = -1

    def unpin_all(self) -> None:
        for waiter in list(self._pins):
            self._unpin(waiter)
        self._order.clear()

    def protect(self, run: Run, after: int, before: int | None = None) -> bool:
        """Pin the path to `run` wherever a waiter's hit ends past column `after`. Returns whether that is anywhere.

        With `before`, only the waiters before that place in the list count.
        """
        if not self._places:
            return False
        index, keys, places, path = self._index, self._keys, self._places, run.path()
        low = high = bisect_left(keys, path.scope.key + path.key(0, len(path.tokens)))
        first: Any = None
        has_pinned = False
        # Those who share most of the path are nearest in sorted order, so work outwards from it.
        while True:
            shared, waiter = max(
                self._nearest(range(low - 1, -1, -1), path), self._nearest(range(high, len(keys)), path), key=_FIRST
            )
            if waiter is None or shared <= after * index.geometry.block_size:
                return has_pinned
            prefix, was = path.scope.key + path.key(0, shared), (low, high)
            low, high = bisect_left(keys, prefix), bisect_left(keys, prefix + _PAST_ALL)
            if (low, high) == was:
                raise InvariantError("a waiting sequence agrees with a run, and its key does not")
            sharing = [first, *self._waiters[low : was[0]], *self._waiters[was[1] : high]]
            first = min(filter(places.__contains__, sharing), key=places.__getitem__)
            if before is None or places[first] < before:
                for column in self._hit_ends(waiter, run, shared):
                    if column > after:
                        self._pin(run, column, first)
                        has_pinned = True

    def give_way(self) -> Run | None:
        """Unpin a run of the last waiter that has any. Returns it, unless its end is wanted for another reason."""
        while self._order[-1] not in self._pins:
            self._order.pop()
        waiter = self._order[-1]
        tip = self._pins[waiter].pop()
        if not self._pins[waiter]:
            del self._pins[self._order.pop()]
        del self.owners[tip]
        self._index.unpin(tip, None)
        if tip.idle:
            self.protect(tip, tip.start, before=self._places[waiter])  # The list may have changed since the pin.
        return tip if tip.idle else None

    def _add(self, waiter: Content, limit: int) -> None:
        key = waiter.scope.key + waiter.key(0, limit)
        at = bisect_right(self._keys, key)
        self._keys.insert(at, key)
        self._waiters.insert(at, waiter)
        self.known[waiter] = key, limit

    def _nearest(self, positions: Iterable[int], path: Content) -> tuple[int, Content | None]:
        """How many tokens of `path` the first listed waiter among `positions` could hit, and that waiter."""
        waiter = next(filter(self._places.__contains__, map(self._waiters.__getitem__, positions)), None)
        if waiter is None or waiter.scope != path.scope:
            return 0, None
        shared = path.agrees_until(waiter, self.known[waiter][1])
        return shared if self._index.partial_hits else shared - shared % self._index.geometry.block_size, waiter

    def _hit_ends(self, waiter: Content, run: Run, shared: int) -> list[int]:
        """The column at which its hit on the `shared` tokens ends, or those on both sides of a partial hit's end.

        A hit can be shorter than `shared`: it leaves out a part of an atomic span, and all whose window is gone.
        """
        index = self._index
        hit = find_hit(index, waiter, self.known[waiter][1], index.partial_hits)
        column, offset = divmod(min(shared, hit.length), index.geometry.block_size)
        # Several siblings can begin with the tokens of a partial hit, and it takes only one of them.
        is_partial = offset and any(hit.table[-1] in each.blocks for each in run.path_after(column))
        return [column + 1, column] if is_partial else [column]

    def _pin(self, run: Run, column: int, waiter: Content) -> None:
        tip = self._index.pin(run, column)
        if tip in self.owners:
            self._index.unpin(tip, None)
            return
        self.owners[tip] = waiter
        if waiter not in self._pins:
            insort(self._order, waiter, key=self._places.__getitem__)
        insort(self._pins.setdefault(waiter, []), tip, key=_END)

    def _unpin(self, waiter: Content) -> None:
        for tip in self._pins.pop(waiter, ()):
            del self.owners[tip]
            self._index.unpin(tip, None)
