"""Turns the sequences' own tables into a step's dense array, at a cost that does not grow with the context."""

from __future__ import annotations

import sys

import numpy as np
from numpy.typing import NDArray

from prefixkv.core.cache.groups import Groups
from prefixkv.core.cache.table import Change
from prefixkv.core.scheduling.batch import Batch
from prefixkv.core.values.arrays import copy_transposed

_COPY_BYTES = 2**18  # A step gets its own copy of an array up to this size. A larger one is lent, read-only.
_EXACT_WIDTH = 256  # Wider arrays grow in strides, because each new width means a rebuild.
_STRIDE = 64
_MAX_BUFFERS = 4  # Of one batch: while a step still uses one, the next step needs another.
_MAX_UNSEEN = 4096


class _Buffer:
    """The dense array of one batch, `[groups, sequences, width]`, and the changes that it has yet to see."""

    def __init__(self, batch: Batch, num_groups: int, width: int) -> None:
        self.shape = (num_groups, len(batch.states), width)
        self.unseen: list[Change] = []
        self._batch = batch
        self.flat = _build(batch, num_groups, width)
        self._references = sys.getrefcount(self.flat)

    def is_lent(self) -> bool:
        """Whether a step or the host still has a view of it, which must not change under them."""
        return sys.getrefcount(self.flat) > self._references

    def catch_up(self) -> None:
        flat, shape, find = self.flat.data, self.shape, self._batch.list_indices_by_table.get
        for table, first, end in self.unseen:
            if (list_index := find(table)) is not None:
                copy_transposed(flat, shape, list_index, table.ids, first, end)
        self.unseen.clear()


def _build(batch: Batch, num_groups: int, width: int) -> NDArray[np.int32]:
    """Return the tables of `batch` as a flat `[groups, sequences, width]` that owns its memory."""
    stride = width * num_groups
    dense = np.zeros(len(batch.states) * stride, np.int32)
    with dense.data as flat:
        for at, state in zip(range(0, len(dense), stride), batch.states):
            ids = state.table.ids
            if len(ids) > stride:  # It has kept blocks for later.
                ids = ids[:stride]
            flat[at : at + len(ids)] = ids
    if num_groups > 1:
        dense = dense.reshape(-1, num_groups).T.flatten()
    return np.maximum(dense, 0, out=dense)


class DenseTables:
    """When a recent batch comes again, its array is patched with the tables' `changes`, and not rebuilt."""

    def __init__(self, groups: Groups, changes: list[Change]) -> None:
        self._groups = groups
        self._changes = changes
        self._buffers: dict[Batch, list[_Buffer]] = {}

    def snapshot(self, batch: Batch, max_length: int) -> NDArray[np.int32]:
        """Return the tables of `batch` as `[groups, sequences, width]`. They cover `max_length` positions."""
        groups = self._groups
        width = groups.count_columns(max_length)
        if self._changes:
            if self._buffers:
                self._hand_out_changes()
            self._changes.clear()
        if not groups.count:
            return np.empty((0, len(batch.states), 0), np.int32)
        if len(batch.states) == 1 and groups.count == 1 and not groups.local and width * 4 <= _COPY_BYTES:
            return np.ndarray((1, 1, width), np.int32, batch.states[0].table.ids[:])
        if width > _EXACT_WIDTH:
            width += -width % _STRIDE
        tables = self._current_array(batch, width)
        if tables.nbytes <= _COPY_BYTES:
            return tables.copy()
        tables.flags.writeable = False
        return tables

    def _hand_out_changes(self) -> None:
        for batch, buffers in list(self._buffers.items()):
            for buffer in buffers:
                buffer.unseen += self._changes
            buffers[:] = [buffer for buffer in buffers if len(buffer.unseen) < _MAX_UNSEEN]
            if not buffers or not batch.is_current:
                del self._buffers[batch]

    def _current_array(self, batch: Batch, width: int) -> NDArray[np.int32]:
        """Use the free buffer that was used longest ago, so that none falls ever further behind."""
        buffers = self._buffers.get(batch)
        if not buffers or buffers[0].shape[2] != width:
            self._buffers = {other: kept for other, kept in self._buffers.items() if other.is_current}
            buffers = self._buffers[batch] = []
        for buffer in buffers:
            if not buffer.is_lent():
                buffers.remove(buffer)
                buffer.catch_up()
                break
        else:
            buffer = _Buffer(batch, self._groups.count, width)
            del buffers[: 1 - _MAX_BUFFERS]
        buffers.append(buffer)
        return buffer.flat.reshape(buffer.shape)
