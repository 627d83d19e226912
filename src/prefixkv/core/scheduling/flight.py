"""The work of open steps, and what must wait for it to end."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from prefixkv.core.cache.geometry import Range
from prefixkv.core.scheduling.state import Batch, SequenceState
from prefixkv.core.values.content import Content
from prefixkv.core.values.tokens import Ints

ClaimKey = tuple[bytes, int, bytes]


class Claims:
    """Who is filling which column, so that others can wait for it and not compute it again."""

    __slots__ = ("_by_key", "_unsorted")

    def __init__(self) -> None:
        self._unsorted: list[tuple[SequenceState, int]] = []  # Most claims end before anyone asks.
        self._by_key: dict[ClaimKey, list[SequenceState]] = {}

    def __bool__(self) -> bool:
        return bool(self._unsorted or self._by_key)

    def add(self, state: SequenceState, column: int) -> None:
        self._unsorted.append((state, column))

    def discard(self, state: SequenceState) -> None:
        self._unsorted = [claim for claim in self._unsorted if claim[0] is not state]
        remaining = {key: [each for each in states if each is not state] for key, states in self._by_key.items()}
        self._by_key = {key: states for key, states in remaining.items() if states}

    def owner(self, content: Content, column: int, block_size: int) -> SequenceState | None:
        """A sequence that is filling this column of `content`, and will publish it."""
        for state, claimed in self._unsorted:
            self._by_key.setdefault(_claim_key(state, claimed, block_size), []).append(state)
        self._unsorted.clear()
        end = (column + 1) * block_size
        for state in self._by_key.get(_claim_key(content, column, block_size), ()):
            is_filling = state.planned > end - block_size and state.computed < end <= state.final
            if is_filling and state.store and state.agrees_until(content, end) == end:
                return state
        return None


def _claim_key(content: Content, column: int, block_size: int) -> ClaimKey:
    return content.scope.key, column, content.key(column * block_size, (column + 1) * block_size)


class Swap(NamedTuple):
    """A column that a step copies on write. The step holds the sources, so that an abort can put them back."""

    column: int
    sources: Ints


class Flight:
    """One open step. `batch.states[i]` computes positions [starts[i], ends[i])."""

    __slots__ = ("_appended", "_lengths", "admitted", "batch", "claims", "ends", "outcome", "riders", "starts", "swaps")

    def __init__(self, batch: Batch, starts: NDArray[np.int64], ends: NDArray[np.int64]) -> None:
        self.batch = batch
        self.starts = starts
        self.ends = ends
        self.outcome = "open"
        self.admitted: dict[SequenceState, int] = {}  # Those that held nothing before, with their lengths.
        self.swaps: dict[SequenceState, Swap] = {}
        self.riders: dict[SequenceState, Range] = {}  # Forks made since, which share the outcome.
        self.claims: Claims | None = None
        self._appended: tuple[Batch, NDArray[np.int64]] | None = None
        self._lengths: dict[SequenceState, int] = {}

    def __contains__(self, state: SequenceState) -> bool:
        return state in self.batch.places or state in self.riders

    def range_of(self, state: SequenceState) -> Range:
        if state in self.riders:
            return self.riders[state]
        place = self.batch.places[state]
        return int(self.starts[place]), int(self.ends[place])

    def ranges(self) -> Iterator[tuple[SequenceState, Range]]:
        yield from zip(self.batch.states, zip(self.starts.tolist(), self.ends.tolist()))
        yield from self.riders.items()

    def clip(self, state: SequenceState, length: int) -> None:
        """Forget this step's part in the tokens of `state` from `length` on."""
        if state in self:
            start, end = (min(position, length) for position in self.range_of(state))
            if state in self.riders:
                self.riders[state] = start, end
            else:
                place = self.batch.places[state]
                self.starts[place], self.ends[place] = start, end
        if self.lengths_before_append().get(state, -1) >= length:
            del self._lengths[state]

    def note_append(self, batch: Batch, lengths: NDArray[np.int64]) -> None:
        self._appended = batch, lengths

    def lengths_before_append(self) -> dict[SequenceState, int]:
        """What an abort cuts each sequence back to. Built late, because most steps commit undisturbed."""
        if self._appended is not None:
            (batch, lengths), self._appended = self._appended, None
            self._lengths = dict(zip(batch.states, lengths.tolist()))
        return self._lengths


class Pipeline:
    """The open steps, oldest first."""

    def __init__(self) -> None:
        self.flights: list[Flight] = []
        # Blocks that a sequence gave up, or (`None`) the closed sequence itself, and the steps that still use them.
        self.deferred: list[tuple[list[Flight], SequenceState, Ints | None]] = []

    def containing(self, state: SequenceState) -> list[Flight]:
        return [flight for flight in self.flights if state in flight]

    def defer(self, state: SequenceState, blocks: Ints | None) -> bool:
        """Put a release off until the steps that `state` is in have ended. False if there are none."""
        flights = self.flights and self.containing(state)
        if flights:
            self.deferred.append((flights, state, blocks))
        return bool(flights)

    def predecessors(self, state: SequenceState) -> list[SequenceState]:
        """The states that `state` replaced at its preemptions, and that have yet to see their open steps out."""
        return [other for _, other, blocks in self.deferred if blocks is None and other.ticket is state.ticket]

    def pop_due(self) -> list[tuple[SequenceState, Ints | None]]:
        entries, self.deferred, due = self.deferred, [], []
        for entry in entries:
            if any(flight.outcome == "open" for flight in entry[0]):
                self.deferred.append(entry)
            else:
                due.append(entry[1:])
        return due
