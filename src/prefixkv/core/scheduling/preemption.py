"""The rules of `plan(preempt=True)`: when to wait instead, whom to preempt, and when a victim may come back."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from prefixkv.core.arrays.ints import Ints
from prefixkv.core.arrays.loops import without
from prefixkv.core.cache.groups import Groups
from prefixkv.core.cache.table import HOLE
from prefixkv.core.cache.tree import RadixTree
from prefixkv.core.scheduling.open_steps import OpenSteps
from prefixkv.core.scheduling.state import SequenceState

# More would spare some recomputing, but leave the batch smaller for longer.
_HEADROOM_TOKENS = 4

Lengths: TypeAlias = NDArray[np.int64]


class Preemption:
    """Finds blocks for the sequences that lack them in one plan.

    `lengths` has the tokens that each of `states` has in blocks, and the plan keeps it up to date. `in_transfers` are
    the blocks that tiers hold. `tail` is the needy sequence's last column, if that is shared.
    """

    def __init__(self, tree: RadixTree, open_steps: OpenSteps, states: list[SequenceState], lengths: Lengths) -> None:
        self._allocator, self._groups = tree.allocator, tree.groups
        self._open_steps, self._states, self._lengths = open_steps, states, lengths
        self._num_promised = 0  # Returning blocks that earlier sequences wait for.
        # Counting reads the candidates' tables, so each answer is kept for as long as it holds.
        self._satisfiable_from = -1
        self._max_freed = tree.allocator.num_blocks

    def promise_returning(self, num_lacking: int, in_transfers: list[Ints], tail: Ints | None) -> bool:
        """Promise a sequence the blocks that it lacks, if open steps and transfers will give back enough."""
        is_busy = self._open_steps.steps or in_transfers
        if not is_busy or self._count_freed(self._ending_holds(in_transfers, tail)) < num_lacking:
            return False
        self._num_promised += num_lacking
        return True

    def choose_victim(self, first: int, num_lacking: int, in_transfers: list[Ints], tail: Ints | None) -> int | None:
        """Return the last list index from `first` on that holds blocks, or `None` if all of them would free too few."""
        candidates: list[int] = (self._lengths[first:].nonzero()[0] + first).tolist()
        if not candidates or num_lacking > self._max_freed:
            return None
        if first != self._satisfiable_from:
            freed = self._count_freed_by_last(candidates, num_lacking, self._ending_holds(in_transfers, tail))
            if freed < num_lacking:
                self._max_freed = freed
                return None
            self._satisfiable_from = first
        return candidates[-1]

    def _count_freed_by_last(self, candidates: list[int], enough: int, ending_holds: list[Ints]) -> int:
        """Count what the last 1, 2, 4 and so on of `candidates` would free, until that is `enough` or all are in."""
        count = 1
        while True:
            freed = self._count_freed(ending_holds + [self._states[at].table.blocks() for at in candidates[-count:]])
            if freed >= enough or count >= len(candidates):
                return freed
            count *= 2

    def _count_freed(self, holds: list[Ints]) -> int:
        return self._allocator.count_held_only_by(holds) - self._num_promised

    def _ending_holds(self, in_transfers: list[Ints], tail: Ints | None) -> list[Ints]:
        """Being left alone with an unpublished `tail` is as good as a block for a copy, so its own hold counts too."""
        holds = [*in_transfers, *_released_at_commit(self._open_steps, self._groups)]
        return holds if tail is None or self._allocator.any_published(tail) else [*holds, tail]


def count_headroom(victim: SequenceState, lengths: Lengths) -> int:
    """Count the blocks that `victim`, and sequences of these lengths, take for their next few tokens.

    It is admitted again only if they are left, or it would be the next victim at once. A length of 0 holds nothing.
    """
    groups, lengths = victim.table.groups, np.append(lengths[lengths > 0], len(victim.tokens))
    num_drafts = max((end - start - 1 for start, end in victim.drafts), default=0)  # The others draft as many.
    later = lengths + _HEADROOM_TOKENS + num_drafts
    return int((-lengths // groups.block_size - -later // groups.block_size).sum()) * groups.count


def _released_at_commit(open_steps: OpenSteps, groups: Groups) -> Iterator[Ints]:
    for entry in open_steps.deferred:
        yield entry.state.table.blocks() if entry.blocks is None else entry.blocks
    for step in open_steps.steps:
        yield from (copy.sources.ids for copy in step.copies.values())
        yield from step.states.held() if step.states else ()
    if groups.local:
        for state in dict.fromkeys(state for step in open_steps.steps for state, _ in step.ranges()):
            if not state.is_closed:
                for passed, first, end in groups.passed_between(state.released_position, state.num_planned):
                    for group in passed:
                        yield without(state.table.group(group, first, end), HOLE)
