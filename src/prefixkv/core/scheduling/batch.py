"""`Batch`: a list of sequences, with the changes that a step makes to all of them at once."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Final

from prefixkv._checks import describe
from prefixkv.core.arrays.ints import Ints, Longs
from prefixkv.core.arrays.loops import attributes, pack_longs
from prefixkv.core.arrays.step_loops import append_drafts, append_to_each, mark_computed
from prefixkv.core.scheduling.holder import Holders
from prefixkv.core.scheduling.rows import Rows
from prefixkv.core.scheduling.state import SequenceState
from prefixkv.errors import InvalidTypeError, InvalidValueError, StateError

_MAX_BATCHES: Final = 16


class Batch:
    __slots__ = ("_list_indices", "_rows", "is_current", "row_numbers", "states", "tokens")

    def __init__(self, rows: Rows, states: list[SequenceState]) -> None:
        self.states = states
        self.row_numbers = pack_longs([state.row for state in states])
        self.tokens = [state.tokens for state in states]
        self.is_current = True  # False once it is no longer remembered, or one of its sequences has closed.
        self._rows = rows
        self._list_indices: dict[SequenceState, int] | None = None

    @property
    def list_indices(self) -> dict[SequenceState, int]:
        if self._list_indices is None:
            self._list_indices = dict(zip(self.states, range(len(self.states))))
        return self._list_indices

    def has(self, state: SequenceState) -> bool:
        return state in self.states if self._list_indices is None else state in self._list_indices

    def find(self, states: Iterable[SequenceState]) -> list[int]:
        """Return the list indices of those of `states` that are in it."""
        return [self.list_indices[state] for state in states if state in self.list_indices]

    def advance_to(self, ends: Longs) -> None:
        """Mark the tokens up to `ends` as computed. Only a sequence with something to publish or release is visited."""
        for list_index in mark_computed(self._rows, self.row_numbers, ends):
            self.states[list_index].advance()

    def append(self, tokens: Ints) -> Longs:
        """Append one token to each sequence, and return their lengths before."""
        return append_to_each(self._rows, self.row_numbers, self.tokens, tokens)

    def append_drafts(self, ids: Ints, bounds: Ints) -> None:
        for at in append_drafts(self._rows, self.row_numbers, self.tokens, ids, bounds):
            self.states[at].append(ids[bounds[at] : bounds[at + 1]], draft=True)


class RecentBatches:
    """A batch is reused while its list stays the same. Several are kept, because pipeline stages take turns."""

    def __init__(self, holders: Holders) -> None:
        self._holders = holders
        self._batches: list[Batch] = []  # The latest first.

    def read(self, sequences: list[Any]) -> Batch:
        """Return the batch of a host's list. Raises unless that has open sequences of this manager, each once."""
        try:
            states = attributes(sequences, "_state")
        except AttributeError:
            stranger = next(item for item in sequences if not hasattr(item, "_state"))
            raise InvalidTypeError(f"plan takes sequences from open(), not {describe(stranger)}") from None
        if (batch := self._find(states)) is not None:
            return batch
        holders = self._holders
        for state in states:
            if type(state) is not SequenceState or state.holders is not holders:
                raise InvalidValueError(f"sequence {states.index(state)} belongs to another manager")
            if state.is_closed:
                raise StateError(f"sequence {states.index(state)} is closed: take it off the list")
        batch = Batch(holders.rows, states)
        if len(states) > 1 and len(last_indices := batch.list_indices) < len(states):
            at = next(last_indices[state] for at, state in enumerate(states) if last_indices[state] != at)
            raise InvalidValueError(f"sequence {at} is repeated: pass each sequence once")
        return self._remember(batch)

    def of(self, states: list[SequenceState]) -> Batch:
        return self._find(states) or self._remember(Batch(self._holders.rows, states))

    def _find(self, states: list[Any]) -> Batch | None:
        for at, batch in enumerate(self._batches):
            if batch.states == states:
                if at:
                    self._batches.insert(0, self._batches.pop(at))
                return batch
        return None

    def _remember(self, batch: Batch) -> Batch:
        self._batches.insert(0, batch)
        if len(self._batches) > _MAX_BATCHES:
            self._batches.pop().is_current = False
        return batch

    def forget_those_with(self, state: SequenceState) -> None:
        for batch in self._batches[:]:
            if batch.has(state):
                batch.is_current = False
                self._batches.remove(batch)
