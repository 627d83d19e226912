"""`StepBuilder`: the host's handle on a step that its own scheduler decides on."""

from __future__ import annotations

import warnings
from collections.abc import Callable

from prefixkv._checks import check_int, describe
from prefixkv.core.parts import Parts
from prefixkv.core.scheduling.state import SequenceState
from prefixkv.core.sequence import Sequence, state_of
from prefixkv.core.step import Step
from prefixkv.errors import InvalidValueError, StateError


class StepBuilder:
    """Builds a step one sequence at a time. From `BlockManager.begin_step`; end it with `finish` or `abort`.

    Meanwhile there can be no other plan, and an added sequence cannot be truncated or forked. Preempting or closing
    one removes it. Aborting an earlier step aborts the builder too. If it is dropped while open, it raises a
    `ResourceWarning`, and the next plan aborts it.
    """

    __slots__ = ("_builder", "_end_plan", "_lifecycle", "_parts", "_sequences")

    def __init__(self, parts: Parts, lookahead: int, end_plan: Callable[[], None]) -> None:
        self._parts, self._lifecycle, self._end_plan = parts, parts.lifecycle, end_plan
        self._sequences: dict[SequenceState, Sequence] = {}
        self._builder = parts.scheduler.begin(lookahead)

    def add(self, sequence: Sequence, n: int) -> bool:
        """Give it slots for exactly `n` tokens: after its hit if it holds nothing, or else from where it stands.

        If so, its `block_ids` are valid at once. It returns `False`, and changes nothing, if blocks or an index are
        lacking, or the sequence must wait: for `received`, for an open step after which it starts again, or as a victim
        of `plan` for its unknown tokens. After `receive`, pass 0 to give it the blocks for that; it is then in no step.

        Raises `InvalidValueError` if it was added already, has fewer tokens, or would stop inside an atomic span or
        drafts.
        """
        builder, state = self._builder, self._state_of(sequence)
        if state in builder.starts:
            raise InvalidValueError("the sequence was added already: remove it first")
        if type(n) is not int or not builder.add_in_place(state, n):
            if state.is_receiving:
                check_int("n", n, 0)
                return False
            cost = builder.cost_of(state)
            if cost is not None and state.num_to_receive:
                check_int("n, for a sequence that is to receive its KV first,", n, 0, 0)
                is_let_in = builder.let_in_receiver(state, cost)
                self._end_plan()  # The transfer may start now, so tiers must hear of what it overwrites.
                return is_let_in
            start = state.num_planned if cost is None else cost.match.num_tokens
            if not builder.add(state, cost, start, _check_chunk(state, start, n)):
                return False
        self._sequences[state] = sequence
        return True

    def remove(self, sequence: Sequence) -> None:
        """Undo its `add`. What that evicted stays evicted. Raises `InvalidValueError` if it is not in the step."""
        if (state := self._state_of(sequence)) not in self._builder.starts:
            raise InvalidValueError(f"{describe(sequence)} is not in this step")
        self._builder.remove(state)

    def waits_for_tiers(self, sequence: Sequence) -> bool:
        """Have the tiers bring a longer hit for a sequence that holds nothing, and say whether one may yet arrive.

        `add` uses only the pool, so ask this in each step until it is false. It always is without tiers.
        """
        return self._builder.waits_for_tiers(self._state_of(sequence))

    def finish(self) -> Step:
        """The step, whose `sequences` are those that were added, in that order. Raises `StateError` the second time."""
        self._check_open()
        sequences = list(map(self._sequences.__getitem__, self._builder.starts))
        step = Step(self._lifecycle, self._parts.scheduler.finish(self._builder, sequences))
        self._sequences.clear()
        self._end_plan()
        return step

    def abort(self) -> None:
        """Remove every sequence, and make no step. It does nothing once the builder has ended."""
        if self._lifecycle.builder is self._builder:
            self._builder.abort()
            self._sequences.clear()
            self._end_plan()

    def __del__(self) -> None:
        if hasattr(self, "_builder") and self._lifecycle.builder is self._builder:
            self._builder.is_abandoned = True
            warnings.warn("a builder was dropped without finish() or abort(), and will be aborted", ResourceWarning, 2)

    def __reduce__(self) -> str:
        raise StateError("a StepBuilder belongs to its manager and cannot be copied or pickled: send a step's layout")

    def __repr__(self) -> str:
        status = "open" if self._lifecycle.builder is self._builder else "ended"
        return f"<StepBuilder: {len(self._builder.starts)} sequences, {status}>"

    def _check_open(self) -> None:
        if self._lifecycle.builder is not self._builder:
            raise StateError("the builder has finished or was aborted: call begin_step() again")

    def _state_of(self, sequence: Sequence) -> SequenceState:
        self._check_open()
        return state_of(sequence, self._lifecycle)


def _check_chunk(state: SequenceState, start: int, count: int) -> int:
    """Return where it ends."""
    end = start + check_int("n", count, 1)
    if end > len(state.tokens):
        raise InvalidValueError(
            f"n is {count}, and the sequence has {len(state.tokens) - start} tokens from position {start} on: "
            "probe(sequence) says where it starts"
        )
    for first, last in state.unsplittable_ranges():
        if first < end < last:
            raise InvalidValueError(
                f"the chunk would end at {end}, inside the atomic span or drafts [{first}, {last}): "
                "end it before or after them, or truncate the drafts"
            )
    return end
