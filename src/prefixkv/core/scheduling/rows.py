"""The numbers that every decode step touches. Each is an array with a row per sequence, so a step is vectorized."""

from __future__ import annotations

import numpy as np

from prefixkv.core.values.arrays import Numbers, Positions


class Rows:
    """Each field is a memoryview, for single rows. Its `obj` is the numpy array, for many."""

    length: Numbers
    last_token: Numbers
    num_planned: Numbers
    num_computed: Numbers
    writable_end: Numbers
    """The position up to which it can decode in blocks that are its own to write, or -1 if `plan` must find out."""
    next_update_position: Numbers
    """The value of `num_computed` from which a commit has something to publish or release."""
    index: Numbers
    """With `max_running`, its index. Otherwise, and in an unused row, -1."""
    num_sent: Numbers
    """With `max_running`, the positions whose blocks the `table_changes` of earlier steps have given."""
    released_position: Numbers
    """With local groups, a copy of its sequence's, so that a step can tell the holes in its tables."""

    def __init__(self) -> None:
        self.unused: list[int] = []
        self._grow(np.zeros((9, 0), np.int64))

    def add(self) -> int:
        if not self.unused:
            self._grow(self._fields)
        return self.unused.pop()

    def _grow(self, old: Positions) -> None:
        self._fields: Positions = np.concatenate([old, np.full((9, old.shape[1] or 64), -1, np.int64)], axis=1)
        self.unused += reversed(range(old.shape[1], self._fields.shape[1]))
        views = [field.data for field in self._fields]
        self.length, self.last_token, self.num_planned, self.num_computed = views[:4]
        self.writable_end, self.next_update_position, self.index = views[4:7]
        self.num_sent, self.released_position = views[7:]
        self.worker_fields = self._fields[7:]  # The last two, which a step reads together.
