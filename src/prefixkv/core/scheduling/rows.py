"""The numbers that every decode step touches. Each is an array with a row per sequence, so one loop serves a step."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from prefixkv.core.arrays.ints import INT64

_NUM_FIELDS = 13


class Rows:
    """Each field is the memoryview of a numpy array, which is its `obj`.

    A new sequence finds 0 in `num_planned` and `num_computed`, and -1 in `writable_end`, `index` and the drafts.
    """

    length: memoryview
    last_token: memoryview
    num_planned: memoryview
    num_computed: memoryview
    writable_end: memoryview
    """The position up to which it can decode in blocks that are its own to write, or -1 if `plan` must find out."""
    next_update_position: memoryview
    """The value of `num_computed` from which a commit has something to publish or release."""
    index: memoryview
    """With `max_running`, its index. Otherwise -1."""
    num_sent: memoryview
    """With `max_running`, the positions whose blocks the `table_changes` of earlier steps have given."""
    released_position: memoryview
    """With local groups, a copy of its sequence's, so that a step can tell the holes in its tables."""
    draft_start: memoryview
    draft_end: memoryview
    """The last of `SequenceState.drafts`, or -1."""
    earlier_draft_start: memoryview
    earlier_draft_end: memoryview
    """The one before: `accept` adds new drafts while those that it keeps are still being computed."""

    def __init__(self) -> None:
        self.unused: list[int] = []
        self.has_had_drafts = False
        self._grow(np.zeros((_NUM_FIELDS, 0), INT64))

    def add(self) -> int:
        if not self.unused:
            self._grow(self._fields)
        return self.unused.pop()

    def _grow(self, old: NDArray[np.int64]) -> None:
        new = np.full((_NUM_FIELDS, old.shape[1] or 64), -1, INT64)
        new[:2] = 0
        self._fields: NDArray[np.int64] = np.concatenate([old, new], axis=1)
        self.unused += reversed(range(old.shape[1], self._fields.shape[1]))
        views = [field.data for field in self._fields]
        self.num_planned, self.num_computed, self.length, self.last_token, self.writable_end = views[:5]
        self.next_update_position, self.index, self.num_sent, self.released_position = views[5:9]
        self.draft_start, self.draft_end, self.earlier_draft_start, self.earlier_draft_end = views[9:]
