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
_FIRST_COMPARED = 512  # Tokens. A path can be far longer than what any waiter shares of it.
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
        self._num_waiting: int | None = 0  # In `_places`; `None` if one of them has changed since.
        # All who have waited, and have not been let in, closed or edited since. Only those in `_places` count.
        self.known: dict[Content, tuple[bytes, int]] = {}  # With the key and the hit limit of each.
        self._keys: list[bytes] = []  # Sorted.
        self._waiters: list[Content] = []  # Beside `_keys`.
        self._first_waiters: dict[tuple[int, int], Any] = {}  # For a range of `_keys`, who is first in the list.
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
            self._first_waiters.clear()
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
            self._num_waiting = None
            self._first_waiters.clear()

    def unpin_all(self) -> None:
        for waiter in list(self._pins):
            self._unpin(waiter)
        self._order.clear()

    def protect(self, run: Run, after_column: int, before_place: int | None = None) -> bool:
        """Pin the path to `run` wherever a waiter's hit ends past `after_column`. Returns whether that is anywhere.

        With `before_place`, only the waiters before that place in the list count.

        Those who share most of the path are nearest to it in sorted order, so the search widens a range around it:

            keys:   A B X    A B C Y    A B C Z   |   A Q
                             [-- share A B C --] path: A B C D
                    [------- share A B --------]
                    [------------ share A --------------]
        """
        if not self._places:
            return False
        keys, (path, low) = self._keys, self._locate(run)
        high, first_waiter, has_pinned = low, None, False
        while True:
            shared, waiter = max(
                self._nearest(range(low - 1, -1, -1), path), self._nearest(range(high, len(keys)), path), key=_FIRST
            )
            if waiter is None or shared <= after_column * self._index.geometry.block_size:
                return has_pinned
            prefix, inner_low, inner_high = path.scope.key + path.key(0, shared), low, high
            low, high = bisect_left(keys, prefix), bisect_left(keys, prefix + _PAST_ALL)
            if (low, high) == (inner_low, inner_high):
                raise InvariantError("a waiting sequence agrees with a run, and its key does not")
            if (low, high) not in self._first_waiters:
                sharing = [first_waiter, *self._waiters[low:inner_low], *self._waiters[inner_high:high]]
                listed = filter(self._places.__contains__, sharing)
                self._first_waiters[low, high] = min(listed, key=self._places.__getitem__)
            first_waiter = self._first_waiters[low, high]
            if before_place is None or self._places[first_waiter] < before_place:
                for column in self._hit_ends(waiter, run, shared):
                    if column > after_column:
                        self._pin(run, column, first_waiter)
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
            self.protect(tip, tip.start, before_place=self._places[waiter])  # The list may have changed since.
        return tip if tip.idle else None

    def _add(self, waiter: Content, limit: int) -> None:
        key = waiter.scope.key + waiter.key(0, limit)
        at = bisect_right(self._keys, key)
        self._keys.insert(at, key)
        self._waiters.insert(at, waiter)
        self.known[waiter] = key, limit

    def _locate(self, run: Run) -> tuple[Content, int]:
        """A start of the path to `run` that is long enough to tell it from every key, and its position among them."""
        keys, limit = self._keys, _FIRST_COMPARED
        while True:
            path = run.path(limit)
            prefix = path.scope.key + path.key(0, len(path.tokens))
            at = bisect_left(keys, prefix)
            if len(path.tokens) < limit or at == len(keys) or not keys[at].startswith(prefix):
                return path, at
            limit *= 8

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
