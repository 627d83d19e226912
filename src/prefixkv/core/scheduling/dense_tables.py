"""Turns the sequences' own tables into a step's dense array, at a cost that does not grow with its padding.

The array's memory is kept from step to step. A row whose sequence is the same gets only its changes. From the first
row whose sequence is another, the blocks are copied again, and what stood there is cleared.
"""

from __future__ import annotations

import sys
from array import array
from typing import Final

import numpy as np
from numpy.typing import NDArray

from prefixkv.core.arrays.ints import INT32, NO_IDS, Ints
from prefixkv.core.arrays.table_loops import copy_rows, copy_table, patch_rows
from prefixkv.core.cache.groups import Groups
from prefixkv.core.cache.table import BlockTable, Change
from prefixkv.core.scheduling.batch import Batch

_COPY_BYTES = 2**18  # A step gets its own copy of an array up to this size. A larger one is lent, read-only.
_EXACT_WIDTH = 256  # Wider arrays grow in strides, because each new width moves every row.
_STRIDE: Final = 64
_MAX_BUFFERS: Final = 16  # Pipeline stages need one each, and another while a step still uses that.
_MAX_UNSEEN: Final = 4096  # A buffer that is so many changes behind is dropped.
_MAX_WASTE: Final = 16  # How many times as large as its array a buffer may be.


class _Buffer:
    """The dense array of a batch, `[groups, sequences, width]`, and the changes that it has yet to see."""

    def __init__(self, batch: Batch, capacity: int) -> None:
        self.batch = batch
        self.capacity = capacity
        self.unseen: list[Change] = []
        self._memory = np.zeros(capacity, INT32)
        self.dense = self._memory[:0].reshape(0, 0, 0)
        self._width = 0
        self._rows: dict[BlockTable, int] = {}  # The tables of its first rows, in order, as far as was needed.
        self._num_written: Ints = array("i")  # For each row, the columns that may not be 0.
        self._num_references = self._count_references()

    def is_lent(self) -> bool:
        """Whether a step or the host still has a view of it, which must not change under them."""
        return self._count_references() > self._num_references

    def can_show(self, size: int) -> bool:
        is_wasteful = self.capacity > _MAX_WASTE * size and self.capacity * 4 > _MAX_WASTE * _COPY_BYTES
        return size <= self.capacity and not is_wasteful and not self.is_lent()

    def show(self, batch: Batch, num_groups: int, width: int) -> None:
        """Make `dense` the array of `batch`."""
        states = batch.states
        num_kept = len(states) if batch is self.batch else self._change_to(batch)
        if width != self._width or len(states) != len(self._num_written):
            self._reshape(num_groups, len(states), width)
            num_kept = 0
        elif self.unseen:
            if len(self._rows) < num_kept:
                self._rows.update({states[row].table: row for row in range(len(self._rows), num_kept)})
            patch_rows(self.dense, self.unseen, self._rows, self._num_written)
        if num_kept < len(states):
            copy_rows(self.dense, num_kept, [state.table.ids for state in states[num_kept:]], self._num_written)
        self.unseen.clear()

    def _change_to(self, batch: Batch) -> int:
        """Return how many rows, from the first, keep their sequences."""
        num_kept = 0
        for old, new in zip(self.batch.states, batch.states):
            if old is not new:
                break
            num_kept += 1
        for _ in range(num_kept, len(self._rows)):
            self._rows.popitem()
        self.batch = batch
        return num_kept

    def _reshape(self, num_groups: int, height: int, width: int) -> None:
        if self.dense.nbytes <= _COPY_BYTES:
            self.dense.fill(0)
        else:
            copy_rows(self.dense, 0, [NO_IDS] * len(self._num_written), self._num_written)
        self.dense = self._memory[: num_groups * height * width].reshape(num_groups, height, width)
        self._width, self._num_written = width, array("i", (0,)) * height

    def _count_references(self) -> int:
        return sys.getrefcount(self._memory)


class DenseTables:
    def __init__(self, groups: Groups, changes: list[Change]) -> None:
        self._groups = groups
        self._changes = changes
        self._buffers: list[_Buffer] = []  # The one that was used longest ago first.

    def snapshot(self, batch: Batch, max_length: int) -> NDArray[np.int32]:
        """Return the tables of `batch` as `[groups, sequences, width]`. They cover `max_length` positions."""
        groups, height = self._groups, len(batch.states)
        width = groups.count_columns(max_length)
        if self._changes:
            if self._buffers:
                self._hand_out_changes()
            self._changes.clear()
        if not groups.count or not height:
            return np.empty((groups.count, height, 0), INT32)
        if height == 1 and groups.count == 1 and not groups.local and width * 4 <= _COPY_BYTES:
            return copy_table(batch.states[0].table.ids, width)
        if width > _EXACT_WIDTH:
            width += -width % _STRIDE
        size, buffers = groups.count * height * width, self._buffers
        if len(buffers) != 1 or (buffer := buffers[0]).batch is not batch or not buffer.can_show(size):
            buffer = self._take_buffer(batch, size)
            self._buffers.append(buffer)
        buffer.show(batch, groups.count, width)
        if size * 4 <= _COPY_BYTES:
            return buffer.dense.copy()
        tables = buffer.dense.view()
        tables.flags.writeable = False
        return tables

    def _hand_out_changes(self) -> None:
        for buffer in self._buffers:
            buffer.unseen += self._changes
            if len(buffer.unseen) > _MAX_UNSEEN:
                self._buffers = [other for other in self._buffers if other is not buffer]

    def _take_buffer(self, batch: Batch, size: int) -> _Buffer:
        """Prefer its own, then that of a batch which it follows. Take the oldest, or that would fall ever behind."""
        best: _Buffer | None = None
        for buffer in self._buffers:
            if buffer.can_show(size):
                if buffer.batch is batch:
                    best = buffer
                    break
                if best is None and (not buffer.batch.is_current or batch.has(buffer.batch.states[0])):
                    best = buffer
        if best is not None:
            self._buffers.remove(best)
            return best
        outgrown = [each for each in self._buffers if each.capacity < size and batch.has(each.batch.states[0])]
        self._buffers = [each for each in self._buffers[1 - _MAX_BUFFERS :] if each not in outgrown]
        return _Buffer(batch, size + size // 2)
