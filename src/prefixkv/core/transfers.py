"""The manager's side of offloading: which blocks to save, look up and load. It moves no data itself.

Published blocks are saved at once (write-through), so that eviction never waits. A sequence whose hit is short
waits for a *lookup*, and then for a *load* of the longest prefix from which it could resume. What arrives is
published like any computed block, and the sequence then hits it.

A tier does not see the pool's hits, so it is told of them by a *touch*. A tier may still have lost a block by the
time the pool evicts it, so a host can ask for a *spill*: a last chance to copy it.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import chain, count
from typing import Literal, cast

import numpy as np
from numpy.typing import NDArray

from prefixkv.core.checks import describe
from prefixkv.core.content import Content
from prefixkv.core.flight import Claims
from prefixkv.core.geometry import HOLE, holes, without_holes
from prefixkv.core.matching import Hit, resume_column
from prefixkv.core.parts import Parts
from prefixkv.core.state import Fetch, SequenceState, Ticket
from prefixkv.core.tier_keys import BlockNames, Named, entry_keys, entry_tags, tag
from prefixkv.core.tokens import Ints, as_ints, as_numpy
from prefixkv.errors import InvalidTypeError, InvalidValueError, StateError

_MAX_FETCHES = 256
_MAX_TRIES = 3


@dataclass(frozen=True, slots=True, eq=False)
class Transfer:
    """One piece of work for the tiers. Picklable, so that every rank can be given the same."""

    id: int
    """What to pass to `Transfers.finish`."""
    kind: Literal["save", "lookup", "load", "touch", "spill", "drop", "forget"]
    """Save these blocks; say which keys are stored; load them into these blocks; note that they were used; save
    these evicted blocks now; delete what has one of `tags[0]` from every tier; or do so only in tiers that end with
    the process."""
    keys: list[bytes]
    """A SHA-256 for each block, over model, adapter, salt, tokens, media, block size and group. Parents come first."""
    blocks: NDArray[np.int32]
    """For a save, a load or a spill, the block of each key. Only the first two hold them, until `finish`."""
    tags: list[tuple[bytes, ...]]
    """For each key, opaque names of what `invalidate` and `clear` can delete it by. The model's is first."""
    reused: list[bool] = field(default_factory=list)
    """For a spill, whether each block was hit while it was in the pool."""

    @property
    def needs_finish(self) -> bool:
        """Whether the manager waits for its end: true of a save, a lookup and a load."""
        return self.kind in ("save", "lookup", "load")


@dataclass(slots=True)
class _Try(Fetch):
    """Nothing holds a waiting sequence's hit. If the pool evicts part of it meanwhile, the sequence looks again."""

    number: int = 1
    expected: int = 0  # The hit that the pool had at the lookup, and then after the load.


@dataclass(slots=True)
class _Open:
    transfer: Transfer
    state: SequenceState
    entries: NDArray[np.intp]  # The place of each key in the sequence's table.


class Transfers:
    """The queue between a manager and its tiers, from `BlockManager.transfers()`. For the manager's thread."""

    def __init__(self, parts: Parts, on_close: Callable[[], None]) -> None:
        self._parts = parts
        self._on_close: Callable[[], None] | None = on_close
        self._on_spill: Callable[[], None] | None = None
        self._has_spilled = False
        self._needs_model = False  # Whether a store outlives the process.
        self._names = BlockNames(parts.allocator.num_blocks)
        self._ids = count()
        self._queue: list[Transfer] = []
        self._open: dict[int, _Open] = {}
        self._fetches = 0
        self._holders = 0
        self._claims = Claims()
        parts.planner.fetcher = _Fetcher(self)
        parts.holdings.on_publish = self._save

    @property
    def pending(self) -> int:
        """The transfers that have yet to be finished."""
        return len(self._open)

    def take(self) -> list[Transfer]:
        """The transfers that have arisen since the last call. Carry them out in this order."""
        taken, self._queue = self._queue, []
        return taken

    def finish(self, transfer_id: int, succeeded: Iterable[bool] | None = None) -> None:
        """End a transfer. For a lookup or a load, `succeeded` says for each key whether it was found or arrived.

        `None` means that none did. Every rank must make the same calls at the same points. Raises
        `InvalidValueError` for an unknown id or the wrong number of results.
        """
        if transfer_id not in self._open:
            raise InvalidValueError(f"transfer {transfer_id!r} is not open: finish each save, lookup and load once")
        work = self._open[transfer_id]
        keys, kind = work.transfer.keys, work.transfer.kind
        results = np.zeros(len(keys), bool) if succeeded is None else np.array(list(succeeded), bool)
        if results.shape != (len(keys),):
            raise InvalidValueError(f"transfer {transfer_id} has {len(keys)} keys, not {len(results)}")
        del self._open[transfer_id]
        self._holders -= kind != "lookup"
        self._fetches -= kind != "save"
        if kind == "save":
            self._parts.allocator.release(as_ints(work.transfer.blocks))
        elif kind == "lookup":
            fetch = cast(_Try, work.state.fetch)
            fetch.stage, fetch.found = "found", work.entries[results]
        else:
            self._publish(work.state, work.entries[~results])
            self._parts.counters.loaded_blocks += int(results.sum())

    def enable_spills(self, notify: Callable[[], None] | None = None) -> None:
        """From now on, report evictions as spills. `notify` is called at the end of each `plan` that has one.

        A spill's blocks are not held: the step just planned overwrites them. So the host must `take` after each
        `plan`, and submit all of it before that step runs.
        """
        if notify is not None and not callable(notify):
            raise InvalidTypeError(f"notify must be a function of no arguments, not {describe(notify)}")
        self._on_spill, self._names.departed = notify, []

    def close(self) -> None:
        """Turn offloading off. Safe to call twice. Raises `StateError` unless every transfer has been finished."""
        if self._open:
            raise StateError(f"{len(self._open)} transfers are open: finish them before closing")
        if self._on_close is not None:
            self._parts.planner.fetcher = self._parts.holdings.on_publish = None
            for state in self._parts.rows.states.values():
                state.tier_keys.clear()  # The model may change before tiers are attached again.
            self._on_close()
            self._on_close = None

    def _name(self, state: SequenceState, entries: NDArray[np.intp]) -> tuple[list[bytes], list[tuple[bytes, ...]]]:
        model, geometry, places = self._parts.model, self._parts.geometry, entries.tolist()
        return entry_keys(model, geometry, state, places), entry_tags(model, geometry, state, places)

    def _emit(
        self, kind: Literal["save", "lookup", "load"], state: SequenceState, entries: NDArray[np.intp], blocks: Ints
    ) -> Transfer:
        keys, tags = self._name(state, entries)
        transfer = Transfer(next(self._ids), kind, keys, as_numpy(blocks).copy(), tags)
        self._queue.append(transfer)
        self._open[transfer.id] = _Open(transfer, state, entries)
        self._holders += kind != "lookup"
        self._fetches += kind != "save"
        return transfer

    def _save(self, state: SequenceState, column: int, entries: Ints) -> None:
        blocks, groups = self._parts.geometry.present(entries), self._parts.geometry.groups
        if not blocks:
            return
        places = (as_numpy(entries) != HOLE).nonzero()[0] + column * groups
        if state.ticket.is_loader:
            self._names.assign(blocks, *self._name(state, places))
            return
        self._parts.allocator.hold(blocks)
        save = self._emit("save", state, places, blocks)
        self._names.assign(blocks, save.keys, save.tags)
        # Parents should outlast these blocks in a tier. Touching them each time that the sequence has grown by
        # about an eighth keeps the cost per block constant.
        shift = max(0, column.bit_length() - 4)
        if column and column >> shift != (column + len(entries) // groups) >> shift:
            self._touch(self._names.of(state.table[: column * groups]))

    def _touch(self, named: Named) -> None:
        if named.keys:
            self._queue.append(Transfer(next(self._ids), "touch", named.keys, np.empty(0, np.int32), named.tags))

    def _spill(self) -> None:
        if self._names.departed:
            blocks, *lists = zip(*reversed(self._names.departed))  # Children were evicted first.
            keys, tags, reused = (list(chain.from_iterable(each)) for each in lists)
            self._queue.append(Transfer(next(self._ids), "spill", keys, np.concatenate(blocks), tags, reused))
            self._names.departed.clear()
            self._has_spilled = True

    def _after_plan(self) -> None:
        self._spill()
        has_spilled, self._has_spilled = self._has_spilled, False
        if has_spilled and self._on_spill is not None:
            self._on_spill()

    def _fetch(self, state: SequenceState, hit: Hit, available: int) -> bool:
        waits = self._look_further(state, hit, available)
        if hit.length and not waits:
            self._touch(self._names.reuse(hit.table))
        return waits

    def _look_further(self, state: SequenceState, hit: Hit, available: int) -> bool:
        geometry, fetch = self._parts.geometry, cast("_Try | None", state.fetch)
        number = 1 if fetch is None else fetch.number + 1
        if fetch and fetch.stage in ("found", "done") and hit.length < fetch.expected and number <= _MAX_TRIES:
            fetch = None
        columns = state.hit_limit // geometry.block_size
        if fetch is not None and fetch.stage != "found":
            return fetch.stage != "done"
        if hit.length // geometry.block_size >= columns:
            return False
        if self._fetches >= _MAX_FETCHES:
            return True
        table = self._published(state, columns)
        if fetch is not None:
            loads = self._load(state, hit, table, fetch.found[fetch.found < len(table)], available)
            fetch.stage = "loading" if loads else "done"
            return loads
        first = hit.length // geometry.block_size * geometry.groups
        missing = (as_numpy(table)[first:] == HOLE).nonzero()[0] + first
        if len(missing):
            state.fetch = _Try("looking", None, number, hit.length)
            self._emit("lookup", state, missing, array("i"))
        return bool(len(missing))

    def _published(self, state: SequenceState, columns: int) -> Ints:
        """The table that the index has for the first `columns` columns, with holes for the rest."""
        index = self._parts.index
        root = index.roots.get(state.scope.key)
        table = array("i") if root is None else index.walk(root, state, columns)[2]
        return table + holes(columns * index.geometry.groups - len(table))

    def _load(self, state: SequenceState, hit: Hit, table: Ints, found: NDArray[np.intp], available: int) -> bool:
        parts, geometry = self._parts, self._parts.geometry
        obtainable = table[:]
        as_numpy(obtainable)[found] = 0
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
        loader.fetch, loader.shares, loader.tier_keys = state.fetch, True, state.tier_keys[:]
        parts.holdings.adopt(loader, Hit(0, array("i"), None, 0))
        parts.allocator.hold(known)
        if hit.run is not None:
            parts.index.unpin(parts.index.pin(hit.run, hit.matched), state)  # Keeps the known part recent.
        blocks = parts.evictor.take(len(missing))
        self._spill()  # Before the load that overwrites them.
        as_numpy(table)[missing] = as_numpy(blocks)
        loader.table = table
        loader.rewind(length, 0)
        self._claims.add(loader, hit.length // geometry.block_size, geometry.block_size)
        self._emit("load", loader, missing, blocks)
        return True

    def _resume_point(self, content: Content, table: Ints) -> int:
        geometry = self._parts.geometry
        columns = len(table) // geometry.groups
        for group, window in enumerate(geometry.windows):
            if window is None and HOLE in (blocks := table[group :: geometry.groups]):
                columns = min(columns, blocks.index(HOLE))
        return resume_column(geometry, content, table, columns) * geometry.block_size

    def _publish(self, loader: SequenceState, failed: NDArray[np.intp]) -> None:
        parts = self._parts
        parts.allocator.release(as_ints(as_numpy(loader.table)[failed]))
        as_numpy(loader.table)[failed] = HOLE
        length = self._resume_point(loader, loader.table)
        parts.allocator.release(without_holes(parts.holdings.cut(loader, length)))
        loader.rewind(length, length)
        parts.holdings.advance(loader, length)
        self._claims.discard(loader)
        fetch = cast(_Try, loader.fetch)
        fetch.stage, fetch.expected = "done", length
        parts.lifecycle.retire(loader)

    def _invalidate(self, adapter: str | int | None, salt: str | bytes | None, media: str | bytes | None) -> None:
        named = (("adapter", adapter), ("salt", salt), ("media", media))
        self._drop("drop", tuple(tag(self._parts.model, kind, name) for kind, name in named if name is not None))

    def _clear(self, renamed: bool) -> None:
        # Under a new identity the old entries cannot be hit, and other processes may still serve the old weights.
        self._drop("forget" if renamed else "drop", (tag(self._parts.model, "model", None),))
        for state in self._parts.rows.states.values():
            state.tier_keys.clear()

    def _drop(self, kind: Literal["drop", "forget"], tags: tuple[bytes, ...]) -> None:
        if self._names.departed:
            self._names.departed.clear()  # These were invalidated, not evicted.
        self._queue.append(Transfer(next(self._ids), kind, [], np.empty(0, np.int32), [tags]))

    def _held(self) -> list[Ints]:
        return [as_ints(work.transfer.blocks) for work in self._open.values() if work.transfer.kind == "save"]


class _Fetcher:
    """Keeps the planner's calls off the public `Transfers`."""

    def __init__(self, transfers: Transfers) -> None:
        self._transfers = transfers
        self.fetch = transfers._fetch

    @property
    def holds_blocks(self) -> bool:
        return self._transfers._holders > 0

    def is_loading(self, content: Content, column: int) -> bool:
        claims = self._transfers._claims
        return bool(claims) and bool(claims.owner(content, column, self._transfers._parts.geometry.block_size))
