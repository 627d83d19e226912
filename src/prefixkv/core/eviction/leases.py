"""Leases: prefixes that are evicted last."""

from __future__ import annotations

import heapq
from bisect import bisect_left, insort
from collections.abc import Callable
from itertools import count
from operator import attrgetter

from prefixkv.core.content import Content
from prefixkv.core.index import Index
from prefixkv.core.run import Run

_RANK = attrgetter("_rank")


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

    def __repr__(self) -> str:
        status = "active" if self.active else "ended"
        return f"<Lease: {len(self._content.tokens)} tokens, priority {self._rank[0]}, {status}>"


class Leases:
    """A lease pins its path without holding its blocks, so eviction can always suspend it and go on."""

    def __init__(self, index: Index, clock: Callable[[], float]) -> None:
        self._index = index
        self.clock = clock
        self.ranked: list[Lease] = []  # First to go first: by priority, then by age.
        self.incomplete: dict[tuple[Run, bytes], dict[Lease, None]] = {}
        self._deadlines: list[tuple[float, int, Lease]] = []
        self._serial = count()

    def add(self, content: Content, priority: int, ttl: float | None) -> Lease:
        self.expire()
        serial, expires = next(self._serial), None if ttl is None else self.clock() + ttl
        lease = Lease(self, content, (priority, serial), expires)
        if expires is not None:
            if len(self._deadlines) > 2 * len(self.ranked):
                self._deadlines = sorted(entry for entry in self._deadlines if entry[2]._leases is not None)
            heapq.heappush(self._deadlines, (expires, serial, lease))
        insort(self.ranked, lease, key=_RANK)
        self.resume(lease)
        return lease

    def remove(self, lease: Lease) -> None:
        self.suspend(lease)
        del self.ranked[bisect_left(self.ranked, lease._rank, key=_RANK)]
        lease._leases = None

    def expire(self) -> None:
        if self._deadlines:
            now = self.clock()
            while self._deadlines and self._deadlines[0][0] <= now:
                heapq.heappop(self._deadlines)[2].release()

    def resume(self, lease: Lease) -> None:
        """Pin as much of the lease as is published."""
        index, content = self._index, lease._content
        size = index.geometry.block_size
        run, column, _ = index.walk(lease._tip or index.root(content.scope), content, len(content.tokens) // size)
        lease._wanted = content.key(column * size, (column + 1) * size)
        stub = run.children.get(lease._wanted) if column == run.end else None
        tip = index.pin(run, column) if stub is None else index.pin(stub, stub.end)
        if lease._tip is not None:
            index.unpin(lease._tip, None)
        lease._tip = tip
        self.incomplete.setdefault((tip, lease._wanted), {})[lease] = None

    def suspend(self, lease: Lease) -> None:
        if lease._tip is not None:
            place = (lease._tip, lease._wanted)
            del self.incomplete[place][lease]
            if not self.incomplete[place]:
                del self.incomplete[place]
            self._index.unpin(lease._tip, None)
            lease._tip = None

    def suspend_where(self, affected: Callable[[Content], bool]) -> list[Lease]:
        leases = [lease for lease in self.ranked if affected(lease._content)]
        for lease in leases:
            self.suspend(lease)
        return leases

    def extend_over(self, parent: Run, child: Run) -> None:
        """Let the leases that lacked the newly published `child` take it in."""
        for lease in self.incomplete.pop((parent, child.label), ()):
            self.resume(lease)

    def tips(self) -> list[Run]:
        return [lease._tip for lease in self.ranked if lease._tip is not None]

    def first_to_go(self) -> Lease | None:
        """The lowest lease that ends in a leaf. Suspending any other would free nothing."""
        for lease in self.ranked:
            tip = lease._tip
            if tip is not None and tip.end and not tip.children:
                return lease
        return None
