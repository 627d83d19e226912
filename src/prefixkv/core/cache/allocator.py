"""The paged allocator. It knows which blocks are free, which are held, and which are published in the tree."""

from __future__ import annotations

from typing import Final

import numpy as np

from prefixkv.core.arrays.ints import Ints, Numbers, as_ints
from prefixkv.core.arrays.loops import add, subtract

PUBLISHED: Final = 1
HOLD: Final = 2


class Allocator:
    """Keeps a reference count for each block: `HOLD` for each holder, plus `PUBLISHED` if it is in the tree.

    A block is free exactly when its count is 0. So whatever the tree or a policy does, a block that someone
    reads is never handed out. No call may name the same block twice.
    """

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = self.num_free = num_blocks
        self.num_held = 0
        self.free = as_ints(np.arange(num_blocks, dtype=np.int32))  # A stack, `num_free` deep.
        self.ref_counts: Numbers = np.zeros(num_blocks, np.int32).data

    @property
    def num_available(self) -> int:
        """The blocks that are free or can be evicted."""
        return self.num_blocks - self.num_held

    def allocate(self, count: int) -> Ints:
        """Hold `count` free blocks. The caller has made sure that there are so many."""
        self.num_free -= count
        self.num_held += count
        blocks = self.free[self.num_free : self.num_free + count]
        add(self.ref_counts, blocks, HOLD, 0)
        return blocks

    def hold(self, blocks: Ints) -> None:
        self.num_held += add(self.ref_counts, blocks, HOLD, HOLD)

    def release(self, blocks: Ints) -> None:
        num_unheld, self.num_free = subtract(self.ref_counts, blocks, HOLD, self.free, self.num_free)
        self.num_held -= num_unheld

    def publish(self, blocks: Ints) -> None:
        if len(blocks) == 1:  # As in most decode steps, for each sequence that fills a block.
            self.ref_counts[blocks[0]] += PUBLISHED
        else:
            add(self.ref_counts, blocks, PUBLISHED, 0)

    def unpublish(self, blocks: Ints) -> None:
        self.num_free = subtract(self.ref_counts, blocks, PUBLISHED, self.free, self.num_free)[1]

    def count_unheld(self, blocks: Ints) -> int:
        return add(self.ref_counts, blocks, 0, HOLD)

    def count_held_only_by(self, holds: list[Ints]) -> int:
        """Count the blocks that nothing would hold after a `release` of each of `holds`, which may repeat a block."""
        ids, counts = np.unique(np.frombuffer(b"".join(holds), np.int32), return_counts=True)
        return int(np.count_nonzero(self.ref_counts.obj[ids] // HOLD <= counts))

    def any_published(self, blocks: Ints) -> bool:
        return any(self.ref_counts[block] & PUBLISHED for block in blocks)

    def may_write(self, block: int, num_holders: int = 1) -> bool:
        """Whether `block` is unpublished and has just so many holders."""
        return bool(self.ref_counts[block] == num_holders * HOLD)
