"""Builds the parts of one manager and wires them together."""

from __future__ import annotations

from collections.abc import Callable

from prefixkv.core.cache.tree import RadixTree
from prefixkv.core.counters import Counters
from prefixkv.core.eviction.evictor import Evictor
from prefixkv.core.eviction.leases import Leases
from prefixkv.core.eviction.points import ResumePoints
from prefixkv.core.eviction.queue import WaitQueue
from prefixkv.core.scheduling.holder import Holders
from prefixkv.core.scheduling.lifecycle import Lifecycle
from prefixkv.core.scheduling.open_steps import OpenSteps
from prefixkv.core.scheduling.scheduler import Scheduler


class Parts:
    """Each part knows only those that are built before it."""

    def __init__(
        self,
        model: str,
        tree: RadixTree,
        clock: Callable[[], float],
        max_running: int | None,
        *,
        use_cache: bool,
        stable_ids: bool,
        key_lookahead: int,
    ) -> None:
        self.model = model
        self.tree = tree
        self.counters = Counters()
        self.leases = Leases(tree, clock)
        self.queue = WaitQueue(tree)
        self.points = points = ResumePoints(tree, self.leases, self.queue) if tree.groups.needs_points else None
        self.open_steps = OpenSteps()
        self.holders = holders = Holders(
            tree, self.queue, points, self.counters, use_cache, stable_ids, self.open_steps.defer
        )
        self.evictor = Evictor(
            tree, self.leases, self.queue, points, holders.last_nodes, holders.unlock_duplicates, self.counters
        )
        self.lifecycle = Lifecycle(self.holders, self.open_steps, max_running, key_lookahead)
        self.scheduler = Scheduler(self.lifecycle, self.evictor)
