"""What the pool tells its tiers.

Published blocks are *saved* at once, so that eviction never waits for a store. A tier does not see the pool's hits,
so it is told of them by a *touch*. A tier may still have lost a block by the time the pool evicts it, so a host can
ask for a *spill*: a last chance to copy it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain

import numpy as np

from prefixkv.core.cache.listener import CacheListener, Dependency
from prefixkv.core.cache.node import Node
from prefixkv.core.cache.table import HOLE, BlockTable
from prefixkv.core.outside.ledger import Ledger
from prefixkv.core.outside.tier_keys import BlockNames, NamedBlocks, name_blocks, tag
from prefixkv.core.parts import Parts
from prefixkv.core.scheduling.holder import BlockHolder
from prefixkv.core.scheduling.state import SequenceState
from prefixkv.core.values.arrays import as_numpy
from prefixkv.core.values.content import Content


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
    def __init__(self, parts: Parts, ledger: Ledger, client: TierClient | None) -> None:
        self._parts = parts
        self._ledger = ledger
        self._client = client
        self._names = BlockNames(parts.tree.allocator.num_blocks)
        self._evicted: list[NamedBlocks] = []
        self._has_spilled = False
        self.spills = client is not None
        self.notify_of_spill = None if client is None else client.hand_over

    def published(self, node: Node, column: int, table: BlockTable, publisher: Content) -> None:
        assert isinstance(publisher, BlockHolder)
        allocator, blocks = self._parts.tree.allocator, table.blocks()[:]
        if not blocks or len(node.tokens) < table.groups.block_size:
            return
        columns, groups = (table.matrix() != HOLE).nonzero()
        keys, tags = name_blocks(self._parts.model, publisher, (columns + column, groups))
        self._names.assign(blocks, keys, tags)
        if not isinstance(publisher, SequenceState):  # They have just come from a tier.
            return
        allocator.hold(blocks)
        self._ledger.post("save", keys, tags, as_numpy(blocks), on_finish=lambda _: allocator.release(blocks))
        # Parents should outlast these blocks in a tier. Touching them each time that the sequence has grown by
        # about an eighth keeps the cost per block constant.
        shift = max(0, column.bit_length() - 4)
        if column and column >> shift != (column + table.num_columns) >> shift:
            self.touch(publisher.table.columns(0, column), is_hit=False)

    def evicted(self, node: Node, column: int, table: BlockTable) -> None:
        named = self._names.of(table)
        self._names.is_named[named.blocks] = False
        if named.keys and self.spills:
            self._evicted.append(named)

    def dropped(self, stale: list[Dependency], renamed: bool) -> None:
        client, models = self._client, [self._parts.model]
        if client is not None and client.stored_model is not None:
            models.append(client.stored_model)
        self._evicted.clear()  # These were stale, and must not be spilled.
        # Under a new name the old entries cannot be hit, and other processes may still serve the old weights.
        tags = tuple(tag(model, *dependency) for model in models for dependency in stale)
        self._ledger.post("forget" if renamed else "drop", [], [tags])
        if client is not None:
            client.hand_over()

    def touch(self, table: BlockTable, is_hit: bool) -> None:
        named = self._names.of(table)
        self._names.is_reused[named.blocks] |= is_hit
        if named.keys:
            self._ledger.post("touch", named.keys, named.tags)

    def spill(self) -> None:
        """Queue a spill of what has been evicted since the last."""
        if self._evicted:
            blocks, *lists = zip(*reversed(self._evicted))  # Children were evicted first.
            keys, tags, reused = (list(chain.from_iterable(each)) for each in lists)
            self._ledger.post("spill", keys, tags, np.concatenate(blocks), reused)
            self._evicted.clear()
            self._has_spilled = True

    def end_plan(self) -> None:
        self.spill()
        has_spilled, self._has_spilled = self._has_spilled, False
        if has_spilled and self.notify_of_spill is not None:
            self.notify_of_spill()
