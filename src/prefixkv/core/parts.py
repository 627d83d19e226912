"""Builds the parts of one manager and wires them together."""

from __future__ import annotations

from collections.abc import Callable

from prefixkv.core.cache.allocator import Allocator
from prefixkv.core.cache.geometry import Geometry
from prefixkv.core.cache.index import Index
from prefixkv.core.cache.policy import EvictionPolicy
from prefixkv.core.eviction.evictor import Evictor
from prefixkv.core.eviction.leases import Leases
from prefixkv.core.scheduling.flight import Pipeline
from prefixkv.core.scheduling.holdings import Holdings
from prefixkv.core.scheduling.lifecycle import Lifecycle
from prefixkv.core.scheduling.planner import Planner
from prefixkv.core.scheduling.scheduler import Scheduler
from prefixkv.core.scheduling.state import Rows
from prefixkv.core.scheduling.tables import BlockTables
from prefixkv.core.stats import Counters
from prefixkv.core.values.tokens import Ints


class Extension:
    """An optional feature, told of the calls that concern it. A manager without any pays nothing."""

    def planned(self) -> None:
        """A `plan` has taken its blocks."""

    def invalidated(self, names: list[tuple[str, str | bytes | int]]) -> None:
        """What depends on these adapters, salts or media has been dropped."""

    def check_model(self, model: str) -> None:
        """Raise if the model cannot be given this identity."""

    def cleared(self, renamed: bool) -> None:
        """Everything has been dropped. `Parts.model` is still the old identity."""

    def held(self) -> list[Ints]:
        """The blocks that it holds, for the audit."""
        return []


class Parts:
    """Each part knows only those above it."""

    def __init__(
        self,
        model: str,
        num_blocks: int,
        geometry: Geometry,
        policy: EvictionPolicy,
        partial_hits: bool,
        clock: Callable[[], float],
    ) -> None:
        self.model = model
        self.geometry = geometry
        self.counters = counters = Counters()
        self.allocator = Allocator(num_blocks)
        self.index = index = Index(geometry, self.allocator, policy, partial_hits)
        self.leases = Leases(index, clock)
        self.rows = Rows()
        self.evictor = Evictor(index, self.leases, self.rows.tips, counters)
        self.pipeline = Pipeline()
        tables = BlockTables(geometry)
        self.holdings = Holdings(index, self.evictor, self.leases, self.pipeline, tables, counters)
        self.lifecycle = Lifecycle(index, self.evictor.queue, self.rows, self.pipeline, self.holdings, counters)
        self.planner = Planner(index, self.evictor, self.rows, self.lifecycle, self.holdings, tables)
        self.scheduler = Scheduler(self.planner, self.leases, tables, counters)
        self.extensions: list[Extension] = []
