"""What no policy can beat: a cache with no limit, and Belady's, which evicts what is needed furthest ahead."""

from __future__ import annotations

import heapq
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from prefixkv.replay._trace import Trace

Names = NDArray[np.uint64]


@dataclass(slots=True)
class _Node:
    """Blocks that one request was the last to use."""

    names: Names
    user: int
    children: dict[int, _Node] = field(default_factory=dict)


class Reuse:
    """For each request, how many of its blocks each later request is the next to hit.

    A block is never needed later than those that continue it, so Belady's choice always leaves whole prefixes, and
    these counts are all that it needs. Requests run one at a time; `concurrent` orders them by time and caches
    known outputs, and ignores the room that running requests take.
    """

    def __init__(self, trace: Trace, block_size: int, concurrent: bool, progress: Callable[[int], object]) -> None:
        self._block_size = block_size
        self._needs: list[int] = []
        self._limits: list[int] = []  # The longest hit that leaves a token to compute.
        self._next_uses: list[list[tuple[int, int]]] = []
        roots: dict[object, _Node] = {}
        mix = np.random.default_rng(0).integers(0, 2**64, block_size, np.uint64) | np.uint64(1)
        for number, request in enumerate(trace._requests(by_time=concurrent)):
            if not number % 64:
                progress(number)
            tokens = request.tokens()
            if concurrent and request.output is not None:
                tokens = np.concatenate([tokens, request.output[:-1]])
            full = len(tokens) // block_size
            self._needs.append(-(-len(tokens) // block_size))
            self._limits.append((request.length - 1) // block_size)
            self._next_uses.append([])
            names = tokens[: full * block_size].astype(np.uint64).reshape(full, block_size) @ mix
            self._visit(roots.setdefault((request.adapter, request.salt), _Node(names[:0].copy(), 0)), names, number)

    def _visit(self, node: _Node, names: Names, number: int) -> None:
        at, limit = 0, self._limits[number]
        while at < len(names):
            child = node.children.get(int(names[at]))
            if child is None:
                node.children[int(names[at])] = _Node(names[at:].copy(), number)
                return
            node, ours = child, names[at : at + len(child.names)]
            differs = np.flatnonzero(node.names[: len(ours)] != ours)
            count = int(differs[0]) if len(differs) else len(ours)
            if count < len(node.names):
                rest = _Node(node.names[count:], node.user, node.children)
                node.names, node.children = node.names[:count], {int(rest.names[0]): rest}
            if at < limit:
                self._next_uses[node.user].append((number, min(count, limit - at)))
            node.user, at = number, at + count

    def unlimited(self) -> int:
        """The tokens that a cache with no limit hits."""
        return sum(count for uses in self._next_uses for _, count in uses) * self._block_size

    def working_set(self) -> int:
        """The least capacity, in tokens, at which Belady's choice misses nothing."""
        awaited, kept, peak = [0] * len(self._needs), 0, 0
        for number, (need, uses) in enumerate(zip(self._needs, self._next_uses)):
            kept -= awaited[number]
            peak = max(peak, kept + need)
            for user, count in uses:
                awaited[user] += count
                kept += count
        return peak * self._block_size

    def belady(self, capacity: int) -> int:
        """The tokens that Belady's choice hits in a pool of `capacity` tokens."""
        blocks, hits, kept = capacity // self._block_size, 0, 0
        awaited = [0] * len(self._needs)
        furthest: list[int] = []
        for number, (need, uses) in enumerate(zip(self._needs, self._next_uses)):
            found, awaited[number] = awaited[number], 0
            kept -= found
            if need > blocks:
                # It does not run, so it only passes on what was kept for it, from the front.
                for user, count in uses:
                    passed = min(count, found)
                    found, kept, awaited[user] = found - passed, kept + passed, awaited[user] + passed
                    heapq.heappush(furthest, -user)
                continue
            hits += found
            while kept + need > blocks:
                user = -furthest[0]
                dropped = min(awaited[user], kept + need - blocks)
                awaited[user] -= dropped
                kept -= dropped
                if not awaited[user]:
                    heapq.heappop(furthest)
            for user, count in uses:
                awaited[user] += count
                kept += count
                heapq.heappush(furthest, -user)
        return hits * self._block_size
