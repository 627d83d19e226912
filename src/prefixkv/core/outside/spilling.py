"""What the pool tells its tiers about the blocks that it loses.

A host can ask for a *spill* at each eviction: a last chance to copy the blocks. Where a hit needs a resume point, the
point's blocks are spilled together when it goes, and a block of a full group only if such a point came after it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from prefixkv.core.cache.listener import CacheListener
from prefixkv.core.cache.node import Node, Reason, ResumePoint
from prefixkv.core.cache.table import HOLE, BlockTable
from prefixkv.core.outside.host_mirror import HostMirror
from prefixkv.core.outside.ledger import Ledger
from prefixkv.core.outside.names import BlockNames, Ids
from prefixkv.core.outside.spilled_points import SpilledPoints
from prefixkv.core.outside.tier_keys import tag
from prefixkv.core.parts import Parts
from prefixkv.core.values.content import Dependency


@dataclass
class TierClient:
    """Tiers in the manager's own process, which can be called as soon as there is urgent work."""

    hand_over: Callable[[], None]
    """Called when a spill or a drop has been queued."""
    check_drop: Callable[[str], None]
    """Called before a drop with the model's name from then on. It raises if the tiers could not follow."""
    note_abandoned_load: Callable[[], None]
    """Called when a load ends after its sequence has closed."""
    stored_model: str | None = None
    """While the store is paused, the model of the entries in it."""


class Spiller(CacheListener):
    def __init__(
        self, parts: Parts, ledger: Ledger, names: BlockNames, mirror: HostMirror, client: TierClient | None
    ) -> None:
        self._parts, self._ledger, self._names, self.client = parts, ledger, names, client
        self._mirror = mirror
        self._evicted: list[Ids] = []  # Since the last spill. None of them is written until the next.
        self._has_spilled = False
        self.is_enabled = client is not None
        self.notify = None if client is None else client.hand_over
        self.spilled_points = SpilledPoints(parts, names)

    def evicted(self, node: Node, column: int, table: BlockTable) -> None:
        if (listener := self._mirror.listener) and (full := table.groups.full) and HOLE not in table.group(full[-1]):
            names, blocks = self._names, table.group(full[-1])
            listener.left_pool(node, column, [names.key_of(b) if names.is_named[b] else None for b in blocks])
        ids = self._names.named_in(table.ids)
        self._names.is_named[ids] = False
        if self.is_enabled and len(ids := ids.compress(self._names.is_needed[ids])):
            self._evicted.append(ids)

    def point_removed(self, point: ResumePoint) -> None:
        """Guesses and earlier turns get little of the pool, and would take a full stay in a tier."""
        names, checkpoint = self._names, point.checkpoint
        is_whole = not self._parts.tree.groups.recurrent or (checkpoint and names.is_named[checkpoint[0]])
        if self.is_enabled and point.reason > Reason.EARLIER_TURN and is_whole:
            before, own = names.read_at(point)
            names.is_needed[before] = True
            self._evicted.append(own)
            self.spilled_points.remember(point, before, own)
        if checkpoint:
            names.is_named[checkpoint] = False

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

    def spill(self, precedes_load: bool = False) -> None:
        if self._evicted:
            ids, names = np.concatenate(self._evicted[::-1]), self._names  # Children were evicted first.
            if self._parts.tree.groups.local:  # The windows of two points can overlap.
                ids = ids[np.sort(np.unique(ids, return_index=True)[1])]
            reused = (names.is_reused[ids] | ~names.is_offered[ids]).tolist()
            if len(ids):
                self._ledger.post("spill", *names.of(ids), ids, reused=reused, precedes_load=precedes_load)
                self._has_spilled = True
            self._evicted = []

    def end_plan(self) -> None:
        self.spill()
        if self._has_spilled and self.notify is not None:
            self.notify()
        self._has_spilled = False  # Not if that was interrupted, since the next step too may overwrite the blocks.
