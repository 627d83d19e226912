"""Turns the sequences' own tables into a step's dense array, at a cost that does not grow with the context."""

from __future__ import annotations

import sys

import numpy as np
from numpy.typing import NDArray

from prefixkv.core.cache.geometry import HOLE, Geometry
from prefixkv.core.scheduling.state import Batch, SequenceState
from prefixkv.core.values.tokens import as_numpy

Edit = tuple[SequenceState, int, int]
"""Entries [first, last) of this sequence's table have changed."""

_COPY_BYTES = 2**18  # A step gets its own copy of an array up to this size. A larger one is lent, read-only.
_EXACT_WIDTH = 256  # Wider arrays grow in strides, because each new width means a rebuild.
_STRIDE = 64
_MAX_MIRRORS = 4  # Of one batch: while a step still uses one, the next step needs another.
_MAX_BEHIND = 4096
_FEW = 24  # Up to here a Python loop beats the fixed cost of numpy.


def _dense(batch: Batch, groups: int, width: int) -> NDArray[np.int32]:
    """The tables of `batch` as a flat `[groups, sequences, width]` that owns its memory."""
    stride = width * groups
    entries = np.zeros(len(batch.states) * stride, np.int32)
    with entries.data as flat:
        for at, state in zip(range(0, len(entries), stride), batch.states):
            flat[at : at + len(state.table)] = state.table
    if groups > 1:
        entries = entries.reshape(-1, groups).T.flatten()
    return np.maximum(entries, 0, out=entries)


class _Mirror:
    """The dense array of one batch, `[groups, sequences, width]`, and the edits that it has yet to see."""

    def __init__(self, batch: Batch, groups: int, width: int) -> None:
        self.behind: list[Edit] = []
        self._batch = batch
        self._entries = _dense(batch, groups, width)
        self.shape = (groups, len(batch.states), width)
        self._references = sys.getrefcount(self._entries)

    def array(self) -> NDArray[np.int32]:
        return self._entries.reshape(self.shape)

    def is_lent(self) -> bool:
        """Whether a step or the host still has a view of it, which must not change under them."""
        return sys.getrefcount(self._entries) > self._references

    def catch_up(self) -> None:
        (groups, count, width), places, flat = self.shape, self._batch.places, self._entries.data
        for state, first, last in self.behind:
            place, table = places.get(state), state.table
            if place is None:
                continue
            if last - first <= _FEW:
                for entry in range(first, last if last <= width * groups else width * groups):
                    block = table[entry] if entry < len(table) else HOLE
                    flat[(entry % groups * count + place) * width + entry // groups] = 0 if block == HOLE else block
            else:
                start, stop = first // groups, -(-last // groups)
                fresh = as_numpy(table[start * groups : stop * groups]).reshape(-1, groups).T
                self.array()[:, place, start:stop] = 0
                self.array()[:, place, start : start + fresh.shape[1]] = np.maximum(fresh, 0)
        self.behind.clear()


class BlockTables:
    """When a recent batch comes again, its array is patched and not rebuilt."""

    def __init__(self, geometry: Geometry) -> None:
        self._geometry = geometry
        self.edits: list[Edit] = []
        self._mirrors: dict[Batch, list[_Mirror]] = {}

    def snapshot(self, batch: Batch, longest: int) -> NDArray[np.int32]:
        """The int32 tables `[groups, sequences, width]` of `batch`, whose longest has `longest` tokens."""
        geometry = self._geometry
        width = geometry.columns(longest)
        if self.edits:
            if self._mirrors:
                self._hand_out_edits()
            self.edits.clear()
        if len(batch.states) == 1 and geometry.groups == 1 and not geometry.windowed and width * 4 <= _COPY_BYTES:
            return np.ndarray((1, 1, width), np.int32, batch.states[0].table[:])
        if width > _EXACT_WIDTH:
            width += -width % _STRIDE
        tables = self._fresh_mirror(batch, width).array()
        if tables.nbytes <= _COPY_BYTES:
            return tables.copy()
        tables.flags.writeable = False
        return tables

    def _hand_out_edits(self) -> None:
        for batch, mirrors in list(self._mirrors.items()):
            for mirror in mirrors:
                mirror.behind += self.edits
            mirrors[:] = [mirror for mirror in mirrors if len(mirror.behind) < _MAX_BEHIND]
            if not mirrors or not batch.is_current:
                del self._mirrors[batch]

    def _fresh_mirror(self, batch: Batch, width: int) -> _Mirror:
        """Take the free one that was used longest ago, so that none falls ever further behind."""
        mirrors = self._mirrors.get(batch)
        if not mirrors or mirrors[0].shape[2] != width:
            self._mirrors = {other: kept for other, kept in self._mirrors.items() if other.is_current}
            mirrors = self._mirrors[batch] = []
        for mirror in mirrors:
            if not mirror.is_lent():
                mirrors.remove(mirror)
                mirror.catch_up()
                break
        else:
            mirror = _Mirror(batch, self._geometry.groups, width)
            del mirrors[: 1 - _MAX_MIRRORS]
        mirrors.append(mirror)
        return mirror
