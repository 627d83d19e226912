"""Leases: prefixes that are evicted last."""

from __future__ import annotations

import heapq
from bisect import bisect_left, insort
from collections.abc import Callable
from itertools import count
from operator import attrgetter

from prefixkv.core.cache.index import Index
from prefixkv.core.cache.matching import closest_continuation
from prefixkv.core.cache.run import Run
from prefixkv.core.values.content import Content
from prefixkv.errors import StateError

_RANK = attrgetter("_rank")
_ANY_CHILD = b"*"  # No label is this short.


class Lease:
    """Keeps a prompt's blocks until all else is evicted, also those that are cached later. From `retain`.

    It lasts until `release()` or its `ttl`, whether or not the host keeps this object. It is a context manager.
    """

    __slots__ = ("_content", "_expires", "_leases", "_rank", "_tip", "_wanted")

    def __init__(self, leases: Leases, content: Content, rank: tuple[int, int], expires: float | None) -> None:
        self._leases: Leases | None = leases
        self._content = content
        self._rank = rank
        self._expires = expires
        self._tip: Run | None = None
        self._wanted = b""  # The label of the child of `_tip` that would continue it.

    @property
    def active(self) -> bool:
        """Whether it is neither released nor expired."""
        return self._leases is not None and (self._expires is None or self._leases.clock() < self._expires)

    def release(self) -> None:
        """End the lease; its blocks stay cached like any others. Safe twice."""
        if self._leases is not None:
            self._leases.remove(self)

    def __enter__(self) -> Lease:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def __reduce__(self) -> str:
        raise StateError("a Lease belongs to its manager and cannot be copied or pickled: call retain() again")

    def __repr__(self) -> str:
        status = "active" if self.active else "ended"
        return f"<Lease: {len(self._content.tokens)} tokens, priority {self._rank[0]}, {status}>"


class Leases:
    """A lease pins its path without holding its blocks, so eviction can always suspend it and go on."""

    def __init__(self, index: Index, clock: Callable[[], float]) -> None:
        self._index = index
        self.clock = clock
        self.all: dict[Lease, None] = {}
        self.by_tip: dict[Run, dict[bytes, dict[Lease, None]]] = {}  # And then by the child that each lacks.
        self._ranked: list[Lease] = []  # Those that pin any block, first to go first: by priority, then by age.
        self._deadlines: list[tuple[float, int, Lease]] = []
        self._serial = count()

    def add(self, content: Content, priority: int, ttl: float | None) -> Lease:
        self.expire()
        serial, expires = next(self._serial), None if ttl is None else self.clock() + ttl
        lease = Lease(self, content, (priority, serial), expires)
        if expires is not None:
            if len(self._deadlines) > 2 * len(self.all):
                self._deadlines = sorted(entry for entry in self._deadlines if entry[2] in self.all)
            heapq.heappush(self._deadlines, (expires, serial, lease))
        self.all[lease] = None
        self.resume(lease)
        return lease

    def remove(self, lease: Lease) -> None:
        self.suspend(lease)
        del self.all[lease]
        lease._leases = None

    def expire(self) -> None:
        if self._deadlines:
            now = self.clock()
            while self._deadlines and self._deadlines[0][0] <= now:
                heapq.heappop(self._deadlines)[2].release()

    def count_active(self) -> int:
        """Changes nothing, and is safe on any thread."""
        deadlines = self._deadlines[:]
        now = self.clock() if deadlines else 0.0
        return len(self.all) - sum(expires <= now and lease in self.all for expires, _, lease in deadlines)

    def resume(self, lease: Lease) -> None:
        """Pin as much of the lease as is published."""
        index, content = self._index, lease._content
        size, length = index.geometry.block_size, len(content.tokens)
        run, column, _ = index.walk(lease._tip or index.root(content.scope), content, length // size)
        wanted = content.key(column * size, (column + 1) * size)
        if index.partial_hits and column == length // size and length % size:
            end, candidate = closest_continuation(index, run, column, content, length)
            if candidate is not None and end == length:
                run, column = candidate, column + 1
            else:
                wanted = _ANY_CHILD
        tip = index.pin(run, column)
        if index.geometry.windowed and length == column * size:
            index.anchor(tip, column - 1)  # The same prompt again computes its last block, so it resumes there.
        self.suspend(lease)
        lease._tip, lease._wanted = tip, wanted
        self.by_tip.setdefault(tip, {}).setdefault(wanted, {})[lease] = None
        if column:
            insort(self._ranked, lease, key=_RANK)

    def suspend(self, lease: Lease) -> None:
        tip, lease._tip = lease._tip, None
        if tip is None:
            return
        at_tip = self.by_tip[tip]
        del at_tip[lease._wanted][lease]
        if not at_tip[lease._wanted]:
            del at_tip[lease._wanted]
        if not at_tip:
            del self.by_tip[tip]
        if tip.end:
            del self._ranked[bisect_left(self._ranked, lease._rank, key=_RANK)]
        self._index.unpin(tip, None)

    def suspend_where(self, affected: Callable[[Content], bool]) -> list[Lease]:
        """With partial hits, a lease's last block can go on past its prompt, into media that the prompt lacks."""
        leases = [lease for lease in self.all if affected(lease._content) or (lease._tip and affected(lease._tip))]
        for lease in leases:
            self.suspend(lease)
        return leases

    def extend_over(self, parent: Run, child: Run) -> None:
        """Let the leases that lacked the newly published `child` take it in."""
        waiting = self.by_tip[parent]
        for lease in [*waiting.get(child.label, ()), *waiting.get(_ANY_CHILD, ())]:
            self.resume(lease)

    def tips(self) -> list[Run]:
        return [lease._tip for lease in self.all if lease._tip is not None]

    def first_to_go(self) -> Lease | None:
        """The lowest lease that ends in a leaf. Suspending any other would free nothing."""
        return next((lease for lease in self._ranked if lease._tip is not None and lease._tip.is_leaf), None)
