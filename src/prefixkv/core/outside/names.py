"""`BlockNames`: what the manager remembers about each published block for the sake of its tiers."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from prefixkv.core.arrays.ints import Ints, as_numpy
from prefixkv.core.cache.node import ResumePoint
from prefixkv.core.cache.table import HOLE
from prefixkv.core.outside.tier_keys import Tags

Ids = NDArray[np.int32]


class BlockNames:
    """Arrays by block id, so that a touch or an eviction hashes nothing.

    The blocks of a partial node have no name, nor have those that were published before tiers were attached.
    """

    def __init__(self, num_blocks: int) -> None:
        self._keys, self._tags = np.zeros(num_blocks, "V32"), np.empty(num_blocks, object)
        self._flags = np.zeros((5, num_blocks), bool)
        self.is_named = self._flags[0]
        self.is_offered = self._flags[1]  # It has been in a save, or came from a tier.
        self.is_refused = self._flags[2]  # Its last save failed, or that of its child did.
        self.is_reused = self._flags[3]  # It has been hit.
        self.is_needed = self._flags[4]  # A hit in a tier would read it, so it is spilled when the pool evicts it.

    def assign(self, ids: Ids, keys: list[bytes], tags: Tags) -> None:
        self._keys[ids], self._tags[ids] = np.frombuffer(b"".join(keys), "V32"), np.fromiter(tags, object, len(tags))
        self._flags[:, ids] = False
        self.is_named[ids] = True

    def of(self, ids: Ids) -> tuple[list[bytes], Tags]:
        return self._keys[ids].tolist(), self._tags[ids].tolist()

    def key_of(self, block: int) -> bytes:
        return bytes(self._keys[block])

    def named_in(self, blocks: Ints | Ids) -> Ids:
        ids = blocks.ravel() if isinstance(blocks, np.ndarray) else as_numpy(blocks)
        return ids.compress((ids != HOLE) & self.is_named[ids])

    def read_at(self, point: ResumePoint) -> tuple[Ids, Ids]:
        """List what a hit at `point` reads: the blocks of full groups before it, and then its own."""
        assert point.node is not None
        table = point.node.path_table()
        groups = table.groups
        table.truncate(point.column)
        for passed, first, end in groups.passed_between(0, point.first_column * groups.block_size):
            table.punch(passed, first, min(end, point.first_column - (not groups.full)))  # As a load keeps them.
        own = self.named_in(table.matrix().take([group for group, _ in groups.local], axis=1))
        if point.checkpoint:
            own = np.concatenate([own, self.named_in(point.checkpoint)])
        return self.named_in(table.matrix().take(groups.full, axis=1)), own
