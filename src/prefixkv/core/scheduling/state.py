"""What the manager knows about each sequence.

    0                   computed         planned              length
    |-- KV is written --|-- open steps --|------ pending ------|

The numbers that every decode step touches live in `Rows`, one array each, so that a step over many sequences is a
few vector operations.
"""

from __future__ import annotations

from array import array
from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from operator import attrgetter
from typing import Any, Literal

import numpy as np
import xxhash
from numpy.typing import NDArray

from prefixkv.core.cache.geometry import Range
from prefixkv.core.cache.run import Run
from prefixkv.core.values.content import Content
from prefixkv.core.values.hashing import root_hash
from prefixkv.core.values.tokens import Ints, as_numpy

NEVER = 2**62
NO_ROOM = -1
MAX_BATCHES = 16

_FEW = 6  # Up to here a Python loop beats the fixed cost of numpy.
_ONE = np.ones((), np.int64)  # numpy is slow to take a Python int.
_ROW, _TOKENS = attrgetter("row"), attrgetter("tokens")


class Rows:
    """Each field is there twice over the same memory: `x` for single items, `xs` for numpy.

    - `length`, `last`: mirror the sequence's token count and last token.
    - `room`: how far it can decode in blocks that are its own to write. `NO_ROOM` makes `plan` look closely.
    - `due`: the value of `computed` at which a commit has something to publish or release.
    """

    def __init__(self) -> None:
        self.states: dict[int, SequenceState] = {}
        self._spare: list[int] = []
        self._batches: list[Batch] = []  # The latest first. Several, because pipeline stages take turns.
        self._bind(np.zeros((6, 64), np.int64))

    def add(self, state: SequenceState) -> int:
        row = self._spare.pop() if self._spare else len(self.states)
        if row == self._all.shape[1]:
            self._bind(np.concatenate([self._all, np.zeros_like(self._all)], axis=1))
        self.states[row] = state
        self.planned[row] = self.computed[row] = 0
        self.room[row], self.due[row] = NO_ROOM, NEVER
        return row

    def remove(self, row: int) -> None:
        del self.states[row]
        self._spare.append(row)

    def find_unusual(self, batch: Batch, starts: NDArray[np.int64], ends: NDArray[np.int64]) -> list[int]:
        """The places of those that do not have just one token pending, with room for it. Their ends become starts."""
        if len(starts) > _FEW:
            places = ((ends != starts + _ONE) | (ends > self.rooms[batch.rows])).nonzero()[0]
            ends[places] = starts[places]
            unusual: list[int] = places.tolist()
            return unusual
        unusual = []
        for place, state in enumerate(batch.states):
            start = self.planned[state.row]
            if not start + 1 == len(state.tokens) <= self.room[state.row]:
                unusual.append(place)
                ends[place] = start
        return unusual

    def append_to_each(self, batch: Batch, tokens: Ints) -> NDArray[np.int64]:
        """Returns the lengths before."""
        lengths: NDArray[np.int64] = self.lengths[batch.rows]
        if len(tokens) > _FEW:
            self.lengths[batch.rows] = lengths + _ONE
            self.lasts[batch.rows] = as_numpy(tokens).astype(np.int64)
            deque(map(array.append, batch.tokens, tokens), 0)  # A loop with no Python frames.
        else:
            for state, token in zip(batch.states, tokens):
                state.tokens.append(token)
                self.length[state.row], self.last[state.row] = len(state.tokens), token
        return lengths

    def mark_computed(self, batch: Batch, ends: NDArray[np.int64]) -> list[tuple[SequenceState, int]]:
        """Returns those that are due, with their ends."""
        self.computeds[batch.rows] = ends
        if len(ends) <= _FEW:
            return [(state, end) for state, end in zip(batch.states, ends.tolist()) if end >= self.due[state.row]]
        places = (ends >= self.dues[batch.rows]).nonzero()[0]
        return list(zip(map(batch.states.__getitem__, places.tolist()), ends[places].tolist()))

    def tips(self) -> list[Run]:
        return [state.tip for state in self.states.values() if state.tip is not None]

    def known_batch(self, states: list[SequenceState]) -> Batch | None:
        """A recent batch of just these states. None of them has been closed since."""
        for at, batch in enumerate(self._batches):
            if batch.states == states:
                if at:
                    self._batches.insert(0, self._batches.pop(at))
                return batch
        return None

    def remember(self, batch: Batch) -> Batch:
        self._batches.insert(0, batch)
        if len(self._batches) > MAX_BATCHES:
            self._batches.pop().is_current = False
        return batch

    def forget_batches_with(self, state: SequenceState) -> None:
        for batch in self._batches[:]:
            if state in batch.states:
                batch.is_current = False
                self._batches.remove(batch)

    def _bind(self, fields: Any) -> None:
        self._all = fields
        self.lengths, self.lasts, self.planneds, self.computeds, self.rooms, self.dues = fields
        self.length, self.last, self.planned, self.computed, self.room, self.due = (field.data for field in fields)


@dataclass(slots=True)
class Ticket:
    """What belongs to a request, and outlives its preemptions."""

    prompt_length: int
    max_cached: int
    num_cached: int | None = None  # Set by the first commit.
    is_fork: bool = False
    is_loader: bool = False
    preempted: bool = False
    # How often it has preempted others to be let in, and its length at the first of those times.
    num_forced_entries: int = 0
    forced_entry_length: int = 0
    note: Any = None


@dataclass(slots=True)
class Fetch:
    """How far a sequence has come with a try at the tiers."""

    stage: Literal["looking", "found", "loading", "done"]
    tries: int
    expected: int  # The hit that the pool had at the lookup, and then after the load.
    found: Any = None  # The table entries that the tiers have.


class SequenceState(Content):
    __slots__ = (
        "admitted", "closed", "drafts", "fetch", "hit", "is_victim", "row", "rows", "shares", "slid", "store", "table",
        "ticket", "tier_keys", "tip", "unknown",
    )  # fmt: skip

    def __init__(self, rows: Rows, content: Content, ticket: Ticket, store: bool) -> None:
        self.scope = content.scope
        self.tokens = content.tokens[:]
        self.spans = content.spans
        self.offset = 0
        self.ticket = ticket
        self.store = store  # Whether it publishes.
        self.closed = False
        self.admitted = False  # Whether it has been matched and holds blocks.
        self.is_victim = False  # Whether it was `plan`, and not the host, that last preempted it.
        self.hit = 0
        self.table: Ints = array("i")
        self.tip: Run | None = None  # The run that it has pinned, at the end of its published columns.
        self.slid = 0  # The position for which its window blocks were last released.
        self.shares = False  # Whether others may hold its unpublished blocks.
        self.drafts: list[Range] = []  # Each with the token before it.
        self.unknown: list[int] = []  # The positions of tokens that are not resolved.
        self.fetch: Fetch | None = None
        self.tier_keys: list[bytes] = []
        self.rows = rows
        self.row = rows.add(self)
        self.tokens_changed()

    def copy(self, ticket: Ticket) -> SequenceState:
        """The same tokens, holding nothing."""
        twin = SequenceState(self.rows, self, ticket, self.store)
        twin.drafts, twin.unknown = self.drafts[:], self.unknown[:]
        return twin

    def tokens_changed(self) -> None:
        self.rows.length[self.row] = len(self.tokens)
        self.rows.last[self.row] = self.tokens[-1]

    @property
    def planned(self) -> int:
        planned: int = self.rows.planned[self.row]
        return planned

    @property
    def computed(self) -> int:
        computed: int = self.rows.computed[self.row]
        return computed

    def rewind(self, planned: int, computed: int) -> None:
        rows, row = self.rows, self.row
        rows.planned[row], rows.computed[row], rows.room[row] = planned, computed, NO_ROOM

    @property
    def final(self) -> int:
        """How many tokens, from the start, have known ids."""
        return self.unknown[0] if self.unknown else len(self.tokens)

    @property
    def hit_limit(self) -> int:
        """The longest hit that skips no row whose logits are needed: the last known token's, or the drafts'."""
        limit = min(self.final - 1, self.ticket.max_cached)
        return min(limit, self.drafts[0][0]) if self.drafts else limit

    def whole_ranges(self) -> list[Range]:
        """The sorted, disjoint ranges inside which no chunk may end."""
        if not self.spans and not self.drafts:
            return []
        merged: list[Range] = []
        for start, end in sorted(self.atomic_ranges() + self.drafts):
            if merged and start < merged[-1][1]:
                merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
            else:
                merged.append((start, end))
        return merged

    # The rest is what an eviction policy sees: `ServedRequest`.

    @property
    def prompt_length(self) -> int:
        return self.ticket.prompt_length

    @property
    def length(self) -> int:
        return len(self.tokens)

    @property
    def note(self) -> Any:
        return self.ticket.note

    @note.setter
    def note(self, note: Any) -> None:
        self.ticket.note = note

    @property
    def num_cached(self) -> int:
        return self.ticket.num_cached or 0

    def hashes(self, ends: Sequence[int], start: int = 0, parent: int | None = None) -> list[int]:
        seed = root_hash("", self.scope) if parent is None else parent
        pieces = pairwise([start, *ends[: bisect_right(ends, self.final)]])
        if self.spans:
            return [seed := xxhash.xxh3_64_intdigest(self.key(first, last), seed) for first, last in pieces]
        with memoryview(self.tokens) as view:
            return [seed := xxhash.xxh3_64_intdigest(view[first:last], seed) for first, last in pieces]


class Batch:
    """A list of sequences with what vector operations over it need. Reused while the list stays the same."""

    __slots__ = ("_places", "is_current", "rows", "states", "tokens")

    def __init__(self, states: list[SequenceState]) -> None:
        self.states = states
        self.rows = np.array(list(map(_ROW, states)), np.intp)
        self.tokens = list(map(_TOKENS, states))
        self.is_current = True  # False once it is no longer remembered, or one of its sequences has ended.
        self._places: dict[SequenceState, int] | None = None

    @property
    def places(self) -> dict[SequenceState, int]:
        if self._places is None:
            self._places = dict(zip(self.states, range(len(self.states))))
        return self._places
