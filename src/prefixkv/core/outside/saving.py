"""What the pool tells its tiers about the blocks that it has.

Blocks are *saved* early, so that eviction never waits for a store: those of full groups as they are published, and
those of a resume point once it is settled. A tier does not see the pool's hits, so it is told of them by a *touch*.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from prefixkv.core.arrays.ints import Ints, as_ints, as_numpy
from prefixkv.core.cache.listener import CacheListener
from prefixkv.core.cache.node import Node, Reason, ResumePoint
from prefixkv.core.cache.table import HOLE, BlockTable
from prefixkv.core.outside.ledger import Ledger
from prefixkv.core.outside.names import BlockNames, Ids
from prefixkv.core.outside.tier_keys import Cells, checkpoint_cells, name_blocks
from prefixkv.core.parts import Parts
from prefixkv.core.scheduling.holder import BlockHolder
from prefixkv.core.scheduling.state import SequenceState
from prefixkv.core.values.content import Content


class Saver(CacheListener):
    def __init__(self, parts: Parts, ledger: Ledger, names: BlockNames) -> None:
        self._parts, self._ledger, self._names = parts, ledger, names
        self._groups = parts.tree.groups
        self._settled: dict[ResumePoint, None] = {}
        self._refused_hits: list[tuple[Ids, list[bytes]]] = []

    def published(self, node: Node, column: int, table: BlockTable, publisher: Content) -> None:
        assert isinstance(publisher, BlockHolder)
        groups, names = self._groups, self._names
        if not (blocks := table.blocks()) or node.num_tokens < groups.block_size:
            return
        columns, places = (table.matrix() != HOLE).nonzero()
        self._name(publisher, (columns + column, places), blocks)
        # Where a hit needs a resume point, blocks are of use only if one follows, as it does after a load.
        in_full_groups = self._in_full_groups(table)
        if not (groups.needs_points and isinstance(publisher, SequenceState)):
            names.is_needed[names.named_in(in_full_groups)] = True
        if isinstance(publisher, SequenceState):
            end = publisher.placement.needed_until_column if publisher.placement else column + table.num_columns
            if len(ids := names.named_in(in_full_groups[: max(0, end - column)])):
                self._save_after_parents(ids, publisher.table, column, table.num_columns)

    def point_kept(self, point: ResumePoint, publisher: Content) -> None:
        assert isinstance(publisher, BlockHolder)
        if point.checkpoint and not self._names.is_named[point.checkpoint[0]]:
            self._name(publisher, checkpoint_cells(self._groups, point.column), point.checkpoint)

    def point_settled(self, point: ResumePoint) -> None:
        self._settled[point] = None

    def point_removed(self, point: ResumePoint) -> None:
        self._settled.pop(point, None)

    def note_hit(self, blocks: Ints) -> None:
        names = self._names
        names.is_reused[ids := names.named_in(blocks)] = True
        self._touch(ids := ids.compress(names.is_offered[ids]))
        if names.is_refused[ids].any():
            self._refused_hits.append((ids, names.of(ids)[0]))

    def save_what_is_due(self) -> None:
        """A save holds blocks, which must not come of a hit, a preemption or a `close`. So theirs wait for this."""
        names, points, hits = self._names, self._settled, self._refused_hits
        self._settled, self._refused_hits = {}, []
        for ids, keys in hits:
            is_same = [then == now for then, now in zip(keys, names.of(ids)[0])]
            self._save_again_if_refused(names.named_in(ids.compress(is_same)))
        for point in points:
            before, own = names.read_at(point)
            is_offered = names.is_offered[ids := np.concatenate([before, own])]
            if point.reason > Reason.GUESS and not is_offered.all():
                self._save_again_if_refused(ids.compress(is_offered))
                self._save(ids.compress(~is_offered), before.compress(is_offered[: len(before)])[-1:])
                if is_offered.any():
                    self._touch(ids)

    def _name(self, publisher: BlockHolder, cells: Cells, blocks: Ints) -> None:
        self._names.assign(ids := as_numpy(blocks), *name_blocks(self._parts.model, publisher, cells))
        self._names.is_offered[ids] = not isinstance(publisher, SequenceState)

    def _in_full_groups(self, table: BlockTable) -> Ids:
        return table.matrix().take(self._groups.full, axis=1)

    def _offered_between(self, table: BlockTable, first: int, end: int) -> Ids:
        ids = self._names.named_in(self._in_full_groups(table.columns(first, end)))
        return ids.compress(self._names.is_offered[ids])

    def _save_after_parents(self, ids: Ids, table: BlockTable, column: int, num_columns: int) -> None:
        # Parents should outlast these blocks in a tier. Seeing to them each time that the sequence has grown by
        # about an eighth keeps the cost per block constant.
        shift = max(0, column.bit_length() - 4)
        is_due = column >> shift != (column + num_columns) >> shift
        parents = self._offered_between(table, 0 if is_due else column - 1, column)
        if is_due:
            self._save_again_if_refused(parents)
        self._save(ids, parents[-1:])
        if is_due:
            self._touch(parents)

    def _save_again_if_refused(self, chain: Ids) -> None:
        """A store takes no block whose parent it was not given, so the chain could never grow there otherwise."""
        if self._names.is_refused[chain].any():
            self._save(chain, chain[:0], is_repeat=True)

    def _save(self, ids: Ids, parent: Ids, is_repeat: bool = False) -> None:
        """`parent` has the block before the first, if the tiers were offered one."""
        names, allocator, blocks = self._names, self._parts.tree.allocator, as_ints(ids)

        def finish(is_saved: NDArray[np.bool_]) -> None:
            names.is_refused[ids] = ~is_saved
            names.is_refused[parent] |= not is_saved[0]
            allocator.release(blocks)

        allocator.hold(blocks)
        names.is_offered[ids] = True
        parent_key = names.key_of(parent[0]) if len(parent) else None
        self._ledger.post("save", *names.of(ids), ids, finish, parent=parent_key, is_repeat=is_repeat)

    def _touch(self, ids: Ids) -> None:
        if len(ids):
            self._ledger.post("touch", *self._names.of(ids))
