"""The paged allocator: which blocks are free, which are held, and which the index knows."""

from __future__ import annotations

from array import array

import numpy as np
from numpy.typing import NDArray

from prefixkv.core.values.tokens import Ints, as_ints, as_numpy

INDEXED = 1
HOLD = 2

_FEW = 40  # Up to here a Python loop beats the fixed cost of numpy.
_AS_ARRAY = [np.array(amount, np.int32) for amount in range(HOLD + 1)]  # numpy is slow to take a Python int.


def _ids(blocks: Ints) -> NDArray[np.intp]:
    return np.frombuffer(blocks, np.int32).astype(np.intp)


class Allocator:
    """Keeps one number per block: `HOLD` for each holder, plus `INDEXED` if it is published.

    A block is free exactly when its number is 0. So whatever the index or a policy does, a block that someone
    reads is never handed out. No call takes the same block twice.
    """

    __slots__ = ("_use", "free", "num_blocks", "num_free", "num_held", "use")

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = self.num_free = num_blocks
        self.num_held = 0
        self.free = as_ints(np.arange(num_blocks, dtype=np.int32))  # A stack, `num_free` deep.
        self.use = np.zeros(num_blocks, np.int32)
        self._use = self.use.data  # The same memory, faster for single items.

    @property
    def num_available(self) -> int:
        """The blocks that are free or can be evicted."""
        return self.num_blocks - self.num_held

    def take(self, count: int) -> Ints:
        """Hold `count` free blocks. The caller has made sure that there are so many."""
        self.num_free -= count
        self.num_held += count
        blocks = self.free[self.num_free : self.num_free + count]
        if count > _FEW:
            self.use[_ids(blocks)] = _AS_ARRAY[HOLD]
        else:
            use = self._use
            for block in blocks:
                use[block] = HOLD
        return blocks

    def hold(self, blocks: Ints) -> None:
        if len(blocks) > _FEW:
            ids = _ids(blocks)
            before = self.use[ids]
            self.num_held += int(np.count_nonzero(before < _AS_ARRAY[HOLD]))
            self.use[ids] = before + _AS_ARRAY[HOLD]
        else:
            use = self._use
            for block in blocks:
                if use[block] < HOLD:
                    self.num_held += 1
                use[block] += HOLD

    def release(self, blocks: Ints) -> None:
        self.num_held -= self._subtract(blocks, HOLD)

    def index(self, blocks: Ints) -> None:
        if len(blocks) > _FEW:
            self.use[_ids(blocks)] += _AS_ARRAY[INDEXED]
        else:
            use = self._use
            for block in blocks:
                use[block] += INDEXED

    def unindex(self, blocks: Ints) -> None:
        self._subtract(blocks, INDEXED)

    def count_unheld(self, blocks: Ints) -> int:
        if len(blocks) > _FEW:
            return int(np.count_nonzero(self.use.take(as_numpy(blocks)) < _AS_ARRAY[HOLD]))
        use = self._use
        return len([block for block in blocks if use[block] < HOLD])

    def count_held_only_by(self, holds: list[Ints]) -> int:
        """How many blocks nothing would hold after a `release` of each of `holds`, which may name a hold twice."""
        ids, counts = np.unique(np.frombuffer(b"".join(holds), np.int32), return_counts=True)
        return int(np.count_nonzero(self.use[ids] // HOLD <= counts))

    def any_indexed(self, blocks: Ints) -> bool:
        use = self._use
        return any(use[block] & INDEXED for block in blocks)

    def may_write(self, block: int, holders: int = 1) -> bool:
        """Whether `block` is unpublished and has just so many holders."""
        return self._use[block] == holders * HOLD

    def _subtract(self, blocks: Ints, amount: int) -> int:
        """Free the blocks that nothing uses any more, and count those that nothing holds."""
        if len(blocks) > _FEW:
            ids = _ids(blocks)
            self.use[ids] = after = self.use[ids] - _AS_ARRAY[amount]
            most = after.item(after.argmax())
            unheld = len(blocks) if most < HOLD else int(np.count_nonzero(after < _AS_ARRAY[HOLD]))
            if not most:
                freed = blocks
            elif after.item(first := after.argmin()):
                freed = blocks[:0]
            else:  # Mostly it is only a sequence's unfilled last block that comes free.
                freed = blocks[-1:] if first == len(blocks) - 1 else as_ints(ids[after == 0])
        else:
            use, freed, unheld = self._use, array("i"), 0
            for block in blocks:
                use[block] = left = use[block] - amount
                if left < HOLD:
                    unheld += 1
                    if not left:
                        freed.append(block)
        self.free[self.num_free : self.num_free + len(freed)] = freed
        self.num_free += len(freed)
        return unheld
