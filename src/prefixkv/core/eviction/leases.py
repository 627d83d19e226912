"""Leases: prefixes that are evicted last."""

from __future__ import annotations

import heapq
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import count, islice
from operator import attrgetter

from prefixkv.core.cache.listener import CacheListener
from prefixkv.core.cache.matching import PrefixMatch, closest_continuation
from prefixkv.core.cache.node import Node
from prefixkv.core.cache.table import BlockTable
from prefixkv.core.cache.tree import RadixTree
from prefixkv.core.values.content import Content
from prefixkv.errors import StateError

_RANK = attrgetter("_rank")
_MAX_COMPARED = 8  # So that no request pays for a crowd of leases.
_ANY_CHILD = b"*"  # No child key is this short.


class Lease:
    """Keeps a prompt's blocks until all else is evicted, also those that are cached later. From `retain`.

    It lasts until `release()` or its `ttl`, whether or not the host keeps this object. It is a context manager.
    """

    __slots__ = ("_content", "_expires", "_hit_node", "_last_node", "_leader", "_leases", "_rank", "_wanted")

    def __init__(self, leases: Leases, content: Content, rank: tuple[int, int], expires: float | None) -> None:
        self._leases: Leases | None = leases
        self._content = content
        self._rank = rank
        self._expires = expires
        self._last_node: Node | None = None
        self._hit_node: Node | None = None  # A second lock, where its own prompt resumes, if that needs a point.
        self._wanted = b""  # The key of the child of `_last_node` that would continue it.
        self._leader: Lease | None = None  # A higher lease whose lock stands for its own.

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


class Leases(CacheListener):
    """A lease locks its path without holding its blocks, so eviction can always suspend it and go on."""

    def __init__(self, tree: RadixTree, clock: Callable[[], float]) -> None:
        self._tree = tree
        self.clock = clock
        self.all: dict[Lease, None] = {}
        self.by_last_node: dict[Node, dict[bytes, dict[Lease, None]]] = {}  # And then by the child that each lacks.
        self._hit_nodes: Counter[Node] = Counter()
        # Both are sorted, first to go first: by priority, then by age.
        self._ranked: dict[Node, list[Lease]] = {}  # By last node, those that lock any block.
        self._candidates: list[Lease] = []  # The last of each such list whose node is a leaf, or was lately.
        self._followers: dict[Lease, dict[Lease, None]] = {}  # By leader.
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
        if not self.all:
            self._tree.listeners.append(self)  # Last, because a lease may split the node that the others hear of.
        self.all[lease] = None
        self.resume(lease)
        return lease

    def remove(self, lease: Lease) -> None:
        self._wake_followers(lease)
        self.suspend(lease)
        del self.all[lease]
        if not self.all:
            self._tree.listeners.remove(self)
        lease._leases = None

    def expire(self) -> None:
        if self._deadlines:
            now = self.clock()
            while self._deadlines and self._deadlines[0][0] <= now:
                heapq.heappop(self._deadlines)[2].release()

    def count_active(self) -> int:
        """This changes nothing, and is safe on any thread."""
        first = self._deadlines[:1]
        if not first or first[0][0] > (now := self.clock()):
            return len(self.all)
        return len(self.all) - sum(expires <= now and lease in self.all for expires, _, lease in self._deadlines[:])

    def resume(self, lease: Lease) -> None:
        """Lock as much of the lease as is published."""
        tree, content = self._tree, lease._content
        size, length = tree.groups.block_size, content.num_tokens
        node, column, _ = tree.walk(lease._last_node or tree.root(content.scope), content, length // size)
        wanted = content.key(column * size, (column + 1) * size)
        if tree.partial_hits and column == length // size and length % size:
            end, candidate = closest_continuation(tree, node, column, content, length)
            if candidate is not None and end == length:
                node, column = candidate, column + 1
            else:
                wanted = _ANY_CHILD
        last = tree.lock(node, column)
        self.suspend(lease)
        if tree.groups.needs_points and 0 < (hit_end := content.longest_possible_hit(size) // size) < column:
            lease._hit_node = tree.lock(last, hit_end)
            self._hit_nodes[lease._hit_node] += 1
        lease._last_node, lease._wanted = last, wanted
        self.by_last_node.setdefault(last, {}).setdefault(wanted, {})[lease] = None
        if column:
            ranked = self._ranked.setdefault(last, [])
            insort(ranked, lease, key=_RANK)
            if ranked[-1] is lease:
                if len(ranked) > 1:
                    self._set_candidate(ranked[-2], False)
                self._set_candidate(lease, last.is_leaf)

    def resume_after_eviction(self, leases: list[Lease]) -> None:
        """Of those that now lack the same block, the highest locks for all. Or each eviction would move them all."""
        leaders: dict[tuple[Node, bytes], Lease] = {}
        size = self._tree.groups.block_size
        for lease in leases:
            self.resume(lease)
        for lease in sorted(leases, key=_RANK, reverse=True):
            last = lease._last_node
            if last and not lease._hit_node and lease._content.num_tokens >= (last.end_column + 1) * size:
                leader = leaders.setdefault((last, lease._wanted), lease)
                if leader is not lease:
                    self.suspend(lease)
                    lease._leader = leader
                    self._followers.setdefault(leader, {})[lease] = None

    def suspend(self, lease: Lease) -> None:
        if (leader := lease._leader) is not None:
            lease._leader = None
            self._followers.get(leader, {}).pop(lease, None)
        last, lease._last_node = lease._last_node, None
        if last is None:
            return
        at_last = self.by_last_node[last]
        del at_last[lease._wanted][lease]
        if not at_last[lease._wanted]:
            del at_last[lease._wanted]
        if not at_last:
            del self.by_last_node[last]
        if last.end_column:
            ranked = self._ranked[last]
            del ranked[bisect_left(ranked, lease._rank, key=_RANK)]
            self._set_candidate(lease, False)
            if ranked:
                self._set_candidate(ranked[-1], last.is_leaf)
            else:
                del self._ranked[last]
        self._tree.unlock(last, None)
        if (hit_node := lease._hit_node) is not None:
            lease._hit_node = None
            self._hit_nodes[hit_node] -= 1
            if not self._hit_nodes[hit_node]:
                del self._hit_nodes[hit_node]
            self._tree.unlock(hit_node, None)

    def suspend_where(self, affected: Callable[[Content], bool]) -> list[Lease]:
        """With partial hits, a lease's last block can go on past its prompt, into media or a mark that it lacks."""
        for leader in list(self._followers):
            self._wake_followers(leader)
        leases = [each for each in self.all if affected(each._content) or affected(each._last_node or each._content)]
        for lease in leases:
            self.suspend(lease)
        return leases

    def published(self, node: Node, column: int, table: BlockTable, publisher: Content) -> None:
        """Let the leases that lacked a new node take it in."""
        if column == node.start_column and node.parent in self.by_last_node:
            waiting = self.by_last_node[node.parent]
            for lease in [*waiting.get(node.child_key, ()), *waiting.get(_ANY_CHILD, ())]:
                self.resume(lease)
                self._wake_followers(lease)

    def evicted(self, node: Node, column: int, table: BlockTable) -> None:
        parent = node.parent
        if parent is not None and len(parent.children) == 1 and parent in self._ranked:  # It may become a leaf.
            self._set_candidate(self._ranked[parent][-1], True)

    def last_nodes(self) -> list[Node]:
        """List the node at the end of each of their locks."""
        return [node for lease in self.all for node in (lease._last_node, lease._hit_node) if node is not None]

    def ends_at(self, node: Node) -> bool:
        return node in self.by_last_node or node in self._hit_nodes

    def ends_within(self, content: Content, match: PrefixMatch) -> list[int]:
        """List the columns past the hit of `match` at which leases end that `content` begins with."""
        node, column, size = match.node, match.num_equal_columns, self._tree.groups.block_size
        if node is None or not self.all:
            return []
        path = node.path_after(match.num_tokens // size)
        ends = [each.end_column for each in path if each in self.by_last_node and each.end_column <= column]
        if column == node.end_column:
            uncached = self.by_last_node.get(node, {}).get(content.key(column * size, (column + 1) * size), ())
            for leased in (lease._content for lease in islice(self._with_followers(uncached), _MAX_COMPARED)):
                if leased.agrees_until(content, end := leased.boundary_before(leased.num_tokens, size)) == end:
                    ends.append(end // size)
        return ends

    def first_to_go(self) -> list[Lease]:
        """List the leases of the leaf whose highest lease is lowest. Fewer of them, or others, free nothing."""
        while self._candidates:
            last = self._candidates[0]._last_node
            if last is not None and last.is_leaf:
                return self._ranked[last][:]
            del self._candidates[0]
        return []

    def _with_followers(self, leases: Iterable[Lease]) -> Iterator[Lease]:
        for lease in leases:
            yield lease
            yield from self._with_followers(self._followers.get(lease, ()))

    def _wake_followers(self, leader: Lease) -> None:
        """Have each lock for itself again."""
        leases = list(self._followers.pop(leader, ()))
        for lease in leases:
            self.resume(lease)
            leases += self._followers.pop(lease, ())

    def _set_candidate(self, lease: Lease, is_one: bool) -> None:
        at = bisect_left(self._candidates, lease._rank, key=_RANK)
        was_one = at < len(self._candidates) and self._candidates[at] is lease
        self._candidates[at : at + was_one] = [lease] * is_one
