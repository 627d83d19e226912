"""What the pool asks of its tiers.

A sequence whose hit is short waits for a *lookup*, and then for a *load* of the longest prefix from which it could
resume. What arrives is published like any computed block, and the sequence then hits it. With recurrent state, the
lookup asks at each column for one block of a checkpoint, and the load brings all those of one checkpoint.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from prefixkv.core.cache.kinds import NEVER
from prefixkv.core.cache.matching import PrefixMatch, last_resumable_column
from prefixkv.core.cache.node import Reason
from prefixkv.core.cache.table import HOLE, BlockTable
from prefixkv.core.outside.ledger import Ledger
from prefixkv.core.outside.saving import Saver
from prefixkv.core.outside.tier_keys import Cells, checkpoint_cells, name_blocks
from prefixkv.core.parts import Parts
from prefixkv.core.scheduling.holder import BlockHolder
from prefixkv.core.scheduling.open_steps import Claims
from prefixkv.core.scheduling.request import RequestInfo
from prefixkv.core.scheduling.state import SequenceState
from prefixkv.core.values.arrays import Ints, as_ints, without
from prefixkv.core.values.content import Content

_MAX_FETCHES = 256
_MAX_TRIES = 3


@dataclass(slots=True)
class _Fetch:
    """How far a sequence has come with a try at the tiers."""

    stage: Literal["looking", "found", "loading", "done"]
    num_tries: int
    expected_hit_length: int  # What the pool had at the lookup, and then after the load.
    found: Cells = ()  # The blocks that the tiers have,
    checkpoints: list[int] = field(default_factory=list)  # and the columns at which they have a checkpoint.


class Load(BlockHolder):
    """Holds the blocks of a prefix while it arrives, so that is safe whatever the host does to the sequence."""

    def __init__(self, state: SequenceState, length: int) -> None:
        super().__init__(state.holders, state, RequestInfo(length, 0), publishes=True)
        tree = self.holders.tree
        self.is_admitted = self.shares_blocks = True
        self.last_node, self.tier_keys = tree.lock(tree.root(self.scope), 0), state.tier_keys[:]
        self.checkpoint: Ints = array("i")

    @property
    def num_planned(self) -> int:
        return self.prompt_length

    def finish(self, failed: Cells, has_checkpoint: bool) -> int:
        """Publish as far as a sequence can resume without the blocks that `failed`, and return that position.

        If only the checkpoint is missing, the rest is published all the same, since an earlier one may need it.
        """
        tree, points, size = self.holders.tree, self.holders.points, self.table.groups.block_size
        tree.allocator.release(as_ints(self.table.matrix()[failed]))
        self.table.matrix()[failed] = HOLE
        length = _longest_resumable(self, self.table) if tree.groups.count else self.num_planned * has_checkpoint
        tree.allocator.release(without(self._truncate_table(length), HOLE))
        if length and self.publishes and self.last_node is not None:
            self._publish(self.last_node, length // size)
        last = self.last_node
        if points and last and self.checkpoint and has_checkpoint and last.end_column * size == self.num_planned:
            points.keep(self, last, last.end_column, Reason.PROMPT, self.checkpoint)
        tree.allocator.release(self.checkpoint)
        self._release_passed(length)
        self._release_all()
        del self.holders.all[self]
        return length


class TierFetcher:
    """A step's `Fetcher`."""

    def __init__(self, parts: Parts, ledger: Ledger, saver: Saver) -> None:
        self._parts, self._ledger, self._saver = parts, ledger, saver
        self._block_size = parts.tree.groups.block_size
        self._claims = Claims()
        self._loads: dict[Load, int] = {}  # With the first column that each brings.
        self._fetches: WeakKeyDictionary[SequenceState, _Fetch] = WeakKeyDictionary()

    @property
    def holds_blocks(self) -> bool:
        return self._ledger.num_awaited["save"] + self._ledger.num_awaited["load"] > 0

    def held(self) -> list[Ints]:
        saves = [as_ints(each.blocks) for each, _ in self._ledger.awaited.values() if each.kind == "save"]
        return saves + [blocks for load in self._loads for blocks in (load.table.blocks(), load.checkpoint)]

    def find_load(self, state: SequenceState, column: int) -> BlockHolder | None:
        may_hit = self._claims and (column + 1) * self._block_size <= state.max_hit_length
        return self._claims.find_claimant(state, column, self._block_size) if may_hit else None

    def fetch(self, state: SequenceState, match: PrefixMatch, available: int, allocate: Callable[[int], Ints]) -> bool:
        fetch, awaited = self._fetches.get(state), self._ledger.num_awaited
        num_tries = 1 if fetch is None else fetch.num_tries + 1
        has_lost_hit = fetch and fetch.stage in ("found", "done") and match.num_tokens < fetch.expected_hit_length
        if has_lost_hit and num_tries <= _MAX_TRIES:
            fetch = None  # Nothing holds a waiting sequence's hit, and the pool has evicted some of it meanwhile.
        if fetch is not None and fetch.stage != "found":
            waits = fetch.stage != "done"
        elif match.num_tokens // self._block_size >= state.max_hit_length // self._block_size:
            waits = False
        elif awaited["lookup"] + awaited["load"] >= _MAX_FETCHES:
            waits = True
        elif fetch is None:
            waits = self._look_up(state, _Fetch("looking", num_tries, match.num_tokens))
        else:
            waits = self._load(state, fetch, match, available, allocate)
            fetch.stage = "loading" if waits else "done"
        return waits

    def note_hit(self, match: PrefixMatch) -> None:
        if match.num_tokens:
            checkpoint = match.point.checkpoint if match.point else None
            self._saver.touch(match.table.ids + checkpoint if checkpoint else match.table.ids, is_hit=True)

    def _published(self, state: SequenceState) -> BlockTable:
        """Return the tree's blocks for all the columns that `state` may hit, with holes where it has none."""
        tree, num_columns = self._parts.tree, state.max_hit_length // self._block_size
        table = BlockTable.of_holes(tree.groups, num_columns)
        if root := tree.roots.get(state.scope.key):
            table.replace(0, tree.walk(root, state, num_columns)[2])
        return table

    def _look_up(self, state: SequenceState, fetch: _Fetch) -> bool:
        groups, first = self._parts.tree.groups, fetch.expected_hit_length // self._block_size
        is_missing = np.ones((state.max_hit_length // self._block_size - first, groups.count + bool(groups.recurrent)))
        if groups.count:
            is_missing[:, : groups.count] = self._published(state).matrix()[first:] == HOLE
        columns, places = is_missing.nonzero()
        columns += first
        is_checkpoint = places == groups.count
        places[is_checkpoint] += groups.checkpoint_blocks - 1  # The block that a tier is the first to evict.

        def note_found(is_found: NDArray[np.bool_]) -> None:
            fetch.stage, fetch.found = "found", (columns[is_found & ~is_checkpoint], places[is_found & ~is_checkpoint])
            fetch.checkpoints = (columns[is_found & is_checkpoint] + 1).tolist()

        if len(columns):
            self._fetches[state] = fetch
            self._ledger.post("lookup", *name_blocks(self._parts.model, state, (columns, places)), on_finish=note_found)
        return bool(len(columns))

    def _load(
        self, state: SequenceState, fetch: _Fetch, match: PrefixMatch, available: int, allocate: Callable[[int], Ints]
    ) -> bool:
        tree, table, size = self._parts.tree, self._published(state), self._block_size
        obtainable = table.columns(0, table.num_columns)
        obtainable.matrix()[tuple(each[fetch.found[0] < table.num_columns] for each in fetch.found)] = 0
        length = _longest_resumable(state, obtainable) if tree.groups.count else NEVER
        if tree.groups.recurrent:
            state.request.num_in_tiers = length if tree.groups.count else 0
            positions = [column * size for column in fetch.checkpoints]
            length = _last_reachable(positions, min(length, state.max_hit_length), obtainable)
        for each in (table, obtainable):
            each.keep_for(length, keep_last=not tree.groups.full)  # The tree has no leaf without a block.
        missing, known = ((table.matrix() == HOLE) & (obtainable.matrix() != HOLE)).nonzero(), without(table.ids, HOLE)
        num_missing = len(missing[0])
        count = num_missing + tree.groups.checkpoint_blocks
        if length <= match.num_tokens or not count or count + tree.allocator.count_unheld(known) > available:
            return False
        load = Load(state, length)
        tree.allocator.hold(known)
        if match.node is not None:
            tree.unlock(tree.lock(match.node, match.num_equal_columns), state)  # Keeps the known part recent.
        blocks = allocate(count)
        table.matrix()[missing], load.checkpoint = blocks[:num_missing], blocks[num_missing:]
        self._saver.spill()  # Before the load that overwrites them.
        load.table.extend(table.ids)
        self._loads[load] = match.num_tokens // size
        self._claims.add(load, self._loads[load])

        def finish(has_arrived: NDArray[np.bool_]) -> None:
            self._parts.counters.loaded_blocks += int(np.count_nonzero(has_arrived))
            del self._loads[load]
            self._claims = Claims(self._loads.items())
            failed = tuple(each[~has_arrived[:num_missing]] for each in missing)
            fetch.stage, fetch.expected_hit_length = "done", load.finish(failed, bool(has_arrived[num_missing:].all()))
            if tree.groups.recurrent and not has_arrived.all():  # Try an earlier checkpoint, which may be whole.
                fetch.checkpoints = [column for column in fetch.checkpoints if column * size < length]
                fetch.num_tries, fetch.expected_hit_length = fetch.num_tries + 1, 0
                fetch.stage = "found" if fetch.num_tries <= _MAX_TRIES else "done"
            if state.is_closed and self._saver.client is not None:
                self._saver.client.note_abandoned_load()

        cells = tuple(map(np.concatenate, zip(missing, checkpoint_cells(tree.groups, length // size))))
        self._ledger.post("load", *name_blocks(self._parts.model, load, cells), blocks, on_finish=finish)
        return True


def _last_reachable(positions: list[int], limit: int, table: BlockTable) -> int:
    """Find the last of `positions`, up to `limit`, at which a checkpoint and the blocks of `table` allow a hit."""
    return next((each for each in reversed(positions) if each <= limit and table.has_blocks_for(each)), 0)


def _longest_resumable(content: Content, table: BlockTable) -> int:
    """Find the last position at which a sequence can resume. Unlike the tree, `table` has holes in full groups too."""
    first_holes = [ids.index(HOLE) for ids in map(table.group, table.groups.full) if HOLE in ids]
    after_last_block = int((table.matrix() != HOLE).nonzero()[0].max(initial=-1)) + 1
    return last_resumable_column(content, table, min([after_last_block, *first_holes])) * table.groups.block_size
