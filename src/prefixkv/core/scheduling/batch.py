"""`Batch`: a list of sequences, with the changes that a step makes to all of them at once."""

from __future__ import annotations

from collections.abc import Iterable
from operator import attrgetter

import numpy as np

from prefixkv.core.cache.table import BlockTable
from prefixkv.core.scheduling.rows import Rows
from prefixkv.core.scheduling.state import SequenceState
from prefixkv.core.values.arrays import Ints, Positions, append_to_each, find_reached

_MAX_BATCHES = 16
_ROW, _TOKENS = attrgetter("row"), attrgetter("tokens")


class Batch:
    def __init__(self, rows: Rows, states: list[SequenceState]) -> None:
        self.states = states
        self.row_numbers = np.array(list(map(_ROW, states)), np.intp)
        self.tokens = list(map(_TOKENS, states))
        self.is_current = True  # False once it is no longer remembered, or one of its sequences has closed.
        self._rows = rows
        self._list_indices: dict[SequenceState, int] | None = None
        self._by_table: dict[BlockTable, int] | None = None

    @property
    def list_indices(self) -> dict[SequenceState, int]:
        if self._list_indices is None:
            self._list_indices = {state: at for at, state in enumerate(self.states)}
        return self._list_indices

    @property
    def list_indices_by_table(self) -> dict[BlockTable, int]:
        if self._by_table is None:
            self._by_table = {state.table: at for at, state in enumerate(self.states)}
        return self._by_table

    def find(self, states: Iterable[SequenceState]) -> list[int]:
        """Return the list indices of those of `states` that are in it."""
        return [self.list_indices[state] for state in states if state in self.list_indices]

    def plan_to(self, ends: Positions) -> None:
        self._rows.num_planned.obj[self.row_numbers] = ends

    def advance_to(self, ends: Positions) -> None:
        """Mark the tokens up to `ends` as computed. Only a sequence with something to publish or release is visited."""
        rows, states = self._rows, self.states
        rows.num_computed.obj[self.row_numbers] = ends
        for list_index in find_reached(ends, rows.next_update_position, self.row_numbers):
            states[list_index].advance()

    def append(self, tokens: Ints) -> Positions:
        """Append one token to each sequence, and return their lengths before."""
        return append_to_each(self.tokens, tokens, self._rows.length, self._rows.last_token, self.row_numbers)


class RecentBatches:
    """A batch is reused while its list stays the same. Several are kept, because pipeline stages take turns."""

    def __init__(self) -> None:
        self._batches: list[Batch] = []  # The latest first.

    def find(self, states: list[SequenceState]) -> Batch | None:
        for at, batch in enumerate(self._batches):
            if batch.states == states:
                if at:
                    self._batches.insert(0, self._batches.pop(at))
                return batch
        return None

    def remember(self, batch: Batch) -> Batch:
        self._batches.insert(0, batch)
        if len(self._batches) > _MAX_BATCHES:
            self._batches.pop().is_current = False
        return batch

    def forget_those_with(self, state: SequenceState) -> None:
        for batch in self._batches[:]:
            if state in batch.states:
                batch.is_current = False
                self._batches.remove(batch)
