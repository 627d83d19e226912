"""What the pool asks of its tiers.

A sequence whose hit is short waits for a *lookup*, and then for a *load* of the longest prefix from which it could
resume. What arrives is published like any computed block, and the sequence then hits it.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from prefixkv.core.cache.geometry import HOLE, holes, without_holes
from prefixkv.core.cache.matching import Hit, resume_column
from prefixkv.core.outside.ledger import Ledger
from prefixkv.core.outside.saving import Saver
from prefixkv.core.outside.tier_keys import name_entries
from prefixkv.core.parts import Parts
from prefixkv.core.scheduling.flight import Claims
from prefixkv.core.scheduling.state import Fetch, SequenceState, Ticket
from prefixkv.core.values.content import Content
from prefixkv.core.values.tokens import Ints, as_ints, as_numpy

_MAX_FETCHES = 256
_MAX_TRIES = 3


class TierFetcher:
    """The planner's `Fetcher`."""

    def __init__(self, parts: Parts, ledger: Ledger, saver: Saver) -> None:
        self._parts = parts
        self._ledger = ledger
        self._saver = saver
        self._claims = Claims()
        self._loaders: dict[SequenceState, None] = {}
        self.on_abandoned: Callable[[], None] | None = None  # Called if a load ends after its sequence has closed.

    @property
    def holds_blocks(self) -> bool:
        return self._ledger.num_awaited["save"] + self._ledger.num_awaited["load"] > 0

    def held(self) -> list[Ints]:
        return [*self._saver.held(), *(loader.table for loader in self._loaders)]

    def loader(self, content: Content, column: int) -> SequenceState | None:
        return self._claims.owner(content, column, self._parts.geometry.block_size) if self._claims else None

    def fetch(self, state: SequenceState, hit: Hit, available: int) -> bool:
        waits = self._look_further(state, hit, available)
        if hit.length and not waits:
            self._saver.touch(self._saver.names.reuse(hit.table))
        return waits

    def _look_further(self, state: SequenceState, hit: Hit, available: int) -> bool:
        geometry, fetch, awaited = self._parts.geometry, state.fetch, self._ledger.num_awaited
        tries = 1 if fetch is None else fetch.tries + 1
        if fetch and fetch.stage in ("found", "done") and hit.length < fetch.expected and tries <= _MAX_TRIES:
            fetch = None  # Nothing holds a waiting sequence's hit, and the pool has evicted some of it meanwhile.
        if fetch is not None and fetch.stage != "found":
            return fetch.stage != "done"
        column, columns = hit.length // geometry.block_size, state.hit_limit // geometry.block_size
        if column >= columns:
            return False
        if awaited["lookup"] + awaited["load"] >= _MAX_FETCHES:
            return True
        table = self._published(state, columns)
        if fetch is None:
            return self._look_up(state, Fetch("looking", tries, hit.length), table, column * geometry.groups)
        loads = self._load(state, fetch, hit, table, available)
        fetch.stage = "loading" if loads else "done"
        return loads

    def _look_up(self, state: SequenceState, fetch: Fetch, table: Ints, first: int) -> bool:
        missing = (as_numpy(table)[first:] == HOLE).nonzero()[0] + first

        def note_found(found: NDArray[np.bool_]) -> None:
            fetch.stage, fetch.found = "found", missing[found]

        if len(missing):
            state.fetch = fetch
            keys, tags = name_entries(self._parts.model, self._parts.geometry, state, missing.tolist())
            self._ledger.post("lookup", keys, tags, on_finish=note_found)
        return bool(len(missing))

    def _published(self, state: SequenceState, columns: int) -> Ints:
        """The table that the index has for the first `columns` columns, with holes for the rest."""
        index = self._parts.index
        root = index.roots.get(state.scope.key)
        table = array("i") if root is None else index.walk(root, state, columns)[2]
        return table + holes(columns * index.geometry.groups - len(table))

    def _load(self, state: SequenceState, fetch: Fetch, hit: Hit, table: Ints, available: int) -> bool:
        parts, geometry = self._parts, self._parts.geometry
        obtainable = table[:]
        as_numpy(obtainable)[fetch.found[fetch.found < len(table)]] = 0
        length = self._resume_point(state, obtainable)
        del obtainable[length // geometry.block_size * geometry.groups :], table[len(obtainable) :]
        for group, window in geometry.windowed:
            for each in (obtainable, table):
                geometry.punch(each, group, 0, geometry.first_column(window, length))
        missing = ((as_numpy(table) == HOLE) & (as_numpy(obtainable) != HOLE)).nonzero()[0]
        known = without_holes(table)
        needed = len(missing) + parts.allocator.count_unheld(known)
        if length <= hit.length or not len(missing) or needed > available:
            return False
        # A stand-in holds the blocks, so the load is safe whatever the host does to the sequence meanwhile.
        loader = SequenceState(parts.rows, state, Ticket(length, 0, is_loader=True), store=True)
        loader.shares, loader.tier_keys = True, state.tier_keys[:]
        parts.holdings.adopt(loader, Hit(0, array("i"), None, 0))
        parts.allocator.hold(known)
        if hit.run is not None:
            parts.index.unpin(parts.index.pin(hit.run, hit.matched), state)  # Keeps the known part recent.
        blocks = as_numpy(parts.evictor.take(len(missing)))
        self._saver.spill()  # Before the load that overwrites them.
        as_numpy(table)[missing] = blocks
        loader.table = table
        loader.rewind(length, 0)
        self._loaders[loader] = None
        self._claims.add(loader, hit.length // geometry.block_size)
        keys, tags = name_entries(parts.model, geometry, loader, missing.tolist())
        self._ledger.post("load", keys, tags, blocks, on_finish=partial(self._publish, state, loader, fetch, missing))
        return True

    def _resume_point(self, content: Content, table: Ints) -> int:
        geometry = self._parts.geometry
        columns = len(table) // geometry.groups
        for group, window in enumerate(geometry.windows):
            if window is None and HOLE in (blocks := table[group :: geometry.groups]):
                columns = min(columns, blocks.index(HOLE))
        return resume_column(geometry, content, table, columns) * geometry.block_size

    def _publish(
        self,
        state: SequenceState,
        loader: SequenceState,
        fetch: Fetch,
        entries: NDArray[np.intp],
        arrived: NDArray[np.bool_],
    ) -> None:
        parts, failed = self._parts, entries[~arrived]
        parts.counters.loaded_blocks += len(entries) - len(failed)
        parts.allocator.release(as_ints(as_numpy(loader.table)[failed]))
        as_numpy(loader.table)[failed] = HOLE
        length = self._resume_point(loader, loader.table)
        parts.allocator.release(without_holes(parts.holdings.cut(loader, length)))
        loader.rewind(length, length)
        parts.holdings.advance(loader, length)
        self._claims.discard(loader)
        del self._loaders[loader]
        fetch.stage, fetch.expected = "done", length
        parts.lifecycle.retire(loader)
        if state.closed and self.on_abandoned is not None:
            self.on_abandoned()
