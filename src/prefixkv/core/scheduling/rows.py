"""The numbers that every decode step touches. Each is an array with a row per sequence, so a step is vectorized."""

from __future__ import annotations

from typing import Any

import numpy as np

from prefixkv.core.values.arrays import Numbers


class Rows:
    length: Numbers
    last_token: Numbers
    num_planned: Numbers
    num_computed: Numbers
    writable_end: Numbers
    """The position up to which it can decode in blocks that are its own to write, or -1 if `plan` must find out."""
    next_update_position: Numbers
    """The value of `num_computed` from which a commit has something to publish or release."""

    def __init__(self) -> None:
        self._unused: list[int] = []
        self._num_rows = 0
        self._bind(np.zeros((6, 64), np.int64))

    def add(self) -> int:
        if self._unused:
            return self._unused.pop()
        if self._num_rows == self._fields.shape[1]:
            self._bind(np.concatenate([self._fields, np.zeros_like(self._fields)], axis=1))
        self._num_rows += 1
        return self._num_rows - 1

    def remove(self, row: int) -> None:
        self._unused.append(row)

    def _bind(self, fields: Any) -> None:
        self._fields, views = fields, [field.data for field in fields]
        self.length, self.last_token, self.num_planned, self.num_computed = views[:4]
        self.writable_end, self.next_update_position = views[4:]
