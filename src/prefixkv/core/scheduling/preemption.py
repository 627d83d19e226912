"""The rules of `plan(preempt=True)`: when to wait instead, whom to preempt, and when a victim may come back."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from prefixkv.core.cache.geometry import Geometry
from prefixkv.core.cache.index import Index
from prefixkv.core.scheduling.flight import Pipeline
from prefixkv.core.scheduling.state import SequenceState
from prefixkv.core.values.tokens import Ints

# More would spare some recomputing, but leave the batch smaller for longer.
_HEADROOM_TOKENS = 4
# Two requests that take turns at the front of the list would throw away each other's prefill for ever. So one may
# preempt to be let in only so many times, until it has gained so many tokens.
_MAX_FORCED_ENTRIES, _PROGRESS_TOKENS = 4, 16


class Preemption:
    """Finds blocks for the sequences that lack them in one plan. Places are indexes into `states`.

    Args:
        lengths: how many tokens each sequence has in blocks. The plan keeps it up to date.
    """

    def __init__(
        self, index: Index, pipeline: Pipeline, states: list[SequenceState], lengths: NDArray[np.int64]
    ) -> None:
        self._index, self._pipeline, self._states, self._lengths = index, pipeline, states, lengths
        self._num_awaited = 0  # Returning blocks that earlier sequences wait for.
        # Counting reads the candidates' tables, so each answer is kept for as long as it holds.
        self._satisfiable_place = -1
        self._max_freed = index.allocator.num_blocks

    def books_returning(self, short: int, in_transfers: list[Ints], tail: Ints | None) -> bool:
        """Promise a sequence `short` of the blocks that open steps and transfers will give back, if there are enough.

        `tail` is its last column, if that is shared. Being left alone with it is as good as a block for a copy.
        """
        if not self._pipeline.flights and not in_transfers:
            return False
        if self._count_freed(self._ending_holds(in_transfers, tail)) < short:
            return False
        self._num_awaited += short
        return True

    def choose_victim(self, first: int, short: int, in_transfers: list[Ints], tail: Ints | None) -> int | None:
        """The last place from `first` on that holds blocks, or `None` if all of those together would free too few."""
        holders = (self._lengths[first:].nonzero()[0] + first).tolist()
        if not holders or short > self._max_freed:
            return None
        if first != self._satisfiable_place:
            freed = self._count_freed_by_last(holders, short, self._ending_holds(in_transfers, tail))
            if freed < short:
                self._max_freed = freed
                return None
            self._satisfiable_place = first
        return int(holders[-1])

    def _count_freed_by_last(self, holders: list[int], enough: int, ending_holds: list[Ints]) -> int:
        """What the last 1, 2, 4 and so on of `holders` would free, until that is `enough` or all are counted."""
        count = 1
        while True:
            freed = self._count_freed(ending_holds + [self._states[place].table for place in holders[-count:]])
            if freed >= enough or count >= len(holders):
                return freed
            count *= 2

    def _count_freed(self, holds: list[Ints]) -> int:
        index = self._index
        return index.allocator.count_held_only_by(list(map(index.geometry.present, holds))) - self._num_awaited

    def _ending_holds(self, in_transfers: list[Ints], tail: Ints | None) -> list[Ints]:
        holds = [*in_transfers, *_released_at_commit(self._index.geometry, self._pipeline)]
        return holds if tail is None or self._index.allocator.any_indexed(tail) else [*holds, tail]


def may_force_entry(state: SequenceState) -> bool:
    """Whether a sequence that is first in the list, and holds nothing, may preempt others to be let in."""
    return state.ticket.num_forced_entries < _MAX_FORCED_ENTRIES or _has_progressed(state)


def count_forced_entry(state: SequenceState) -> None:
    ticket = state.ticket
    if not ticket.num_forced_entries or _has_progressed(state):
        ticket.num_forced_entries, ticket.forced_entry_length = 0, len(state.tokens)
    ticket.num_forced_entries += 1


def count_headroom(geometry: Geometry, victim: SequenceState, lengths: NDArray[np.int64]) -> int:
    """The blocks that `victim`, and sequences of these lengths, take for their next few tokens.

    It is let in again only if they are left, or it would be the next victim at once. A length of 0 holds nothing.
    """
    num_drafts = max((end - start - 1 for start, end in victim.drafts), default=0)  # The others draft as many.
    lengths = np.append(lengths[lengths > 0], len(victim.tokens))
    later = lengths + _HEADROOM_TOKENS + num_drafts
    return (_count_columns(geometry, later) - _count_columns(geometry, lengths)) * geometry.groups


def _has_progressed(state: SequenceState) -> bool:
    return len(state.tokens) >= state.ticket.forced_entry_length + _PROGRESS_TOKENS


def _released_at_commit(geometry: Geometry, pipeline: Pipeline) -> Iterator[Ints]:
    for _, state, blocks in pipeline.deferred:
        yield state.table if blocks is None else blocks
    for flight in pipeline.flights:
        yield from (swap.sources for swap in flight.swaps.values())
    if geometry.windowed:
        for state in dict.fromkeys(state for flight in pipeline.flights for state, _ in flight.ranges()):
            for group, window in geometry.windowed if not state.closed else ():
                first, last = (geometry.first_column(window, at) for at in (state.slid, state.planned))
                yield state.table[first * geometry.groups + group : last * geometry.groups : geometry.groups]


def _count_columns(geometry: Geometry, lengths: NDArray[np.int64]) -> int:
    return -int((-lengths // geometry.block_size).sum())
