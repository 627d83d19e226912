"""`step.accept`: drops the rejected drafts of a whole batch at once, and reads the next ones.

A sequence whose drafts are in its row, and in blocks of its own, needs only the loops of `step_loops.py`. Any other is
truncated as a host would truncate it.
"""

from __future__ import annotations

from array import array
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prefixkv._checks import check_int, describe, is_ordered
from prefixkv.core.arrays.ints import Ints, Longs
from prefixkv.core.arrays.loops import pack, pack_rows
from prefixkv.core.arrays.step_loops import clip_to_planned, drop_drafts, find_accepted_lengths
from prefixkv.core.scheduling.batch import Batch
from prefixkv.core.scheduling.lifecycle import Lifecycle
from prefixkv.core.scheduling.open_steps import OpenStep
from prefixkv.core.values.tokens import MAX_TOKENS, check_length, read_tokens
from prefixkv.errors import InvalidTypeError, StateError

_GONE_ON = "a sequence has more tokens, or is in a later step: use its truncate and resolve instead"


class Verdict:
    """How many drafts each of `batch` keeps. Making one checks the host's `counts`, and changes nothing."""

    def __init__(
        self, lifecycle: Lifecycle, step: OpenStep, batch: Batch, counts: Collection[Any], seq_lens: NDArray[np.int32]
    ) -> None:
        self._lifecycle, self._step, self._batch = lifecycle, step, batch
        self._is_in_other_steps = self._check_other_steps()
        given = list(counts)
        packed = pack(given)
        zeros = array("I", (0,)) * len(given)
        self.lengths: Longs
        self.lengths, others = find_accepted_lengths(lifecycle.holders.rows, batch.row_numbers, packed or zeros)
        for at in range(len(given)) if packed is None else others:
            state = batch.states[at]
            length = len(state.tokens)
            if length != state.num_planned and length > seq_lens.item(self._list_index(at)):
                raise StateError(_GONE_ON)
            num_drafts = state.count_drafts_before(length)
            self.lengths[at] = length - num_drafts + check_int("a count of accepted drafts", given[at], 0, num_drafts)

    def drop_rejected(self) -> list[int]:
        """Return the list indices of those who are still to be truncated to their `lengths`."""
        batch, holders, lookahead = self._batch, self._lifecycle.holders, self._lifecycle.lookahead
        if self._is_in_other_steps:
            return [at for at, tokens in enumerate(batch.tokens) if self.lengths[at] < len(tokens)]
        size = holders.tree.groups.block_size
        with_spare, others = drop_drafts(holders.rows, batch.row_numbers, batch.tokens, self.lengths, lookahead, size)
        clip_to_planned(holders.rows, self._step.batch.row_numbers, self._step.ends)
        if not holders.stable_ids:
            for at in with_spare:
                batch.states[at].drop_spare_columns(lookahead)
        return others

    def _check_other_steps(self) -> bool:
        """Raise if one of the batch is in a later step. Say whether one may be in an earlier one."""
        lifecycle, states = self._lifecycle, self._batch.states
        steps = lifecycle.open_steps.steps
        turn = steps.index(self._step) if states else 0
        if lifecycle.builder is not None and any(state in lifecycle.holders.added for state in states):
            raise StateError(_GONE_ON)
        if any(later.has_any(states) for later in steps[turn + 1 :]):
            raise StateError(_GONE_ON)
        if turn and any(state.request.was_preempted for state in lifecycle.open_steps.closed()):
            return True
        return any(earlier.has_any(states) for earlier in steps[:turn])

    def _list_index(self, at: int) -> int:
        """Find where in the step it was, perhaps before a preemption."""
        in_step = self._step.batch.list_indices
        states = self._lifecycle.open_steps.with_predecessors(self._batch.states[at])
        return next(in_step[state] for state in states if state in in_step)


def read_drafts(rows: Collection[Any], lengths: Longs) -> tuple[Ints, Ints]:
    """Check the drafts that follow one more token after `lengths`. Return them in one array, and the bounds of each."""
    given = list(rows)
    packed = pack_rows(given)
    if packed is None:
        if not all(map(is_ordered, given)):
            raise InvalidTypeError(f"drafts needs a list of token ids for each ready sequence, not {describe(given)}")
        packed = pack_rows([read_tokens(row).tolist() for row in given])
        assert packed is not None
    ids, bounds = packed
    if max(lengths, default=0) + len(ids) >= MAX_TOKENS:
        for at, length in enumerate(lengths):
            check_length(length + 1 + bounds[at + 1] - bounds[at])
    return ids, bounds
