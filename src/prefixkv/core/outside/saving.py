"""What the pool tells its tiers.

Published blocks are *saved* at once, so that eviction never waits for a store. A tier does not see the pool's hits,
so it is told of them by a *touch*. A tier may still have lost a block by the time the pool evicts it, so a host can
ask for a *spill*: a last chance to copy it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from prefixkv.core.cache.listener import CacheListener
from prefixkv.core.cache.node import Node, Reason, ResumePoint
from prefixkv.core.cache.table import HOLE, BlockTable
from prefixkv.core.outside.ledger import Ledger
from prefixkv.core.outside.tier_keys import Cells, checkpoint_cells, name_blocks, tag
from prefixkv.core.parts import Parts
from prefixkv.core.scheduling.holder import BlockHolder
from prefixkv.core.scheduling.state import SequenceState
from prefixkv.core.values.arrays import Ints, as_numpy
from prefixkv.core.values.content import Content, Dependency


@dataclass
class TierClient:
    """Tiers in the manager's own process, which can be called as soon as there is urgent work."""

    hand_over: Callable[[], None]
    """Called when a spill or a drop has been queued."""
    note_abandoned_load: Callable[[], None]
    """Called when a load ends after its sequence has closed."""
    has_store: bool
    stored_model: str | None = None
    """While the store is paused, the model of the entries in it."""


class Saver(CacheListener):
    """It keeps the key and tags of each published block, by block id, so that a touch or an eviction hashes nothing.

    The blocks of a partial node have none, nor have those that were published before tiers were attached.
    """

    def __init__(self, parts: Parts, ledger: Ledger, client: TierClient | None) -> None:
        self._parts, self._ledger, self.client = parts, ledger, client
        num_blocks = parts.tree.allocator.num_blocks
        self._keys, self._tags = np.zeros(num_blocks, "V32"), np.empty(num_blocks, object)
        self._is_named, self._is_reused = np.zeros((2, num_blocks), bool)
        self._evicted: list[NDArray[np.int32]] = []  # Since the last spill. Nothing is published until the next.
        self._has_spilled = False
        self.spills = client is not None
        self.notify_of_spill = None if client is None else client.hand_over

    def published(self, node: Node, column: int, table: BlockTable, publisher: Content) -> None:
        assert isinstance(publisher, BlockHolder)
        if not (blocks := table.blocks()) or node.num_tokens < table.groups.block_size:
            return
        columns, groups = (table.matrix() != HOLE).nonzero()
        if not self._name_and_save(publisher, (columns + column, groups), blocks[:]):
            return
        # Parents should outlast these blocks in a tier. Touching them each time that the sequence has grown by
        # about an eighth keeps the cost per block constant.
        shift = max(0, column.bit_length() - 4)
        if column and column >> shift != (column + table.num_columns) >> shift:
            self.touch(publisher.table.columns(0, column).ids, is_hit=False)

    def evicted(self, node: Node, column: int, table: BlockTable) -> None:
        self._forget(table.ids)

    def point_kept(self, point: ResumePoint, publisher: Content) -> None:
        """A guess is not saved, since it would take a tier's memory from what is wanted."""
        assert isinstance(publisher, BlockHolder)
        if point.checkpoint and point.reason > Reason.GUESS and not self._is_named[point.checkpoint[0]]:
            self._name_and_save(publisher, checkpoint_cells(publisher.table.groups, point.column), point.checkpoint)

    def point_removed(self, point: ResumePoint) -> None:
        if point.checkpoint:
            self._forget(point.checkpoint)

    def dropped(self, stale: list[Dependency], renamed: bool) -> None:
        client, models = self.client, [self._parts.model]
        if client is not None and client.stored_model is not None:
            models.append(client.stored_model)
        self._evicted.clear()  # These were stale, and must not be spilled.
        # Under a new name the old entries cannot be hit, and other processes may still serve the old weights.
        tags = tuple(tag(model, *dependency) for model in models for dependency in stale)
        self._ledger.post("forget" if renamed else "drop", [], [tags])
        if client is not None:
            client.hand_over()

    def touch(self, blocks: Ints, is_hit: bool) -> None:
        if len(ids := self._named_in(blocks)):
            self._is_reused[ids] |= is_hit
            self._ledger.post("touch", self._keys[ids].tolist(), self._tags[ids].tolist())

    def spill(self) -> None:
        if self._evicted:
            ids = np.concatenate(self._evicted[::-1])  # Children were evicted first.
            transfer = self._ledger.post("spill", self._keys[ids].tolist(), self._tags[ids].tolist(), ids)
            transfer.reused.extend(self._is_reused[ids].tolist())
            self._evicted, self._has_spilled = [], True

    def end_plan(self) -> None:
        self.spill()
        has_spilled, self._has_spilled = self._has_spilled, False
        if has_spilled and self.notify_of_spill is not None:
            self.notify_of_spill()

    def _name_and_save(self, publisher: BlockHolder, cells: Cells, blocks: Ints) -> bool:
        """Return whether they are saved, which they are unless they have just come from a tier."""
        allocator, ids = self._parts.tree.allocator, as_numpy(blocks)
        keys, tags = name_blocks(self._parts.model, publisher, cells)
        self._keys[ids], self._tags[ids] = np.frombuffer(b"".join(keys), "V32"), np.fromiter(tags, object, len(tags))
        self._is_named[ids], self._is_reused[ids] = True, False
        if is_computed := isinstance(publisher, SequenceState):
            allocator.hold(blocks)
            self._ledger.post("save", keys, tags, ids, on_finish=lambda _: allocator.release(blocks))
        return is_computed

    def _forget(self, blocks: Ints) -> None:
        ids = self._named_in(blocks)
        self._is_named[ids] = False
        if len(ids) and self.spills:
            self._evicted.append(ids)

    def _named_in(self, blocks: Ints) -> NDArray[np.int32]:
        ids = as_numpy(blocks)
        return ids.compress((ids != HOLE) & self._is_named[ids])
