"""What one step does for recurrent state, so that requests with a common prefix compute it once.

A request cannot resume in the middle of another's step. So the first of them is told where the others branch off, ends
a step there, and the others wait for that checkpoint.
"""

from __future__ import annotations

from prefixkv.core.cache.node import Reason
from prefixkv.core.scheduling.holder import BlockHolder
from prefixkv.core.scheduling.open_steps import Claims
from prefixkv.core.scheduling.placement import Placement
from prefixkv.core.scheduling.state import SequenceState
from prefixkv.core.scheduling.working_states import StepStates, WorkingStates

_LOOK_AHEAD = 32  # How many of the next sequences in the list are compared with one that is admitted.


class Checkpointing:
    def __init__(self, states: WorkingStates, claims: Claims) -> None:
        self.states, self._claims = states, claims
        self.step = StepStates()
        self._too_late: dict[SequenceState, int] = {}  # The column to which each agrees with one that has passed it.

    def want_branches(self, state: SequenceState, placement: Placement, listed: list[SequenceState], at: int) -> None:
        """`state`, at this index of the plan's list, is about to be admitted."""
        others = [other for other in listed[at + 1 : at + 1 + _LOOK_AHEAD] if not other.is_admitted]
        for column in (self._too_late.get(state, 0), *(_count_shared_columns(state, other) for other in others)):
            if column > placement.last_saved:
                placement.want(column, Reason.BRANCH)

    def run(self, state: SequenceState, start: int, end: int) -> None:
        """`state` computes [start, end). It claims the columns from which others would compute what it will save."""
        self.states.run(self.step, state, start, end)
        placement, size = state.placement, state.table.groups.block_size
        if placement and state.publishes and (start < state.prompt_length or start == placement.last_saved * size):
            for column in {placement.last_published, placement.last_saved}:
                self._claims.add(state, column)

    def find_claimant(self, claims: Claims, state: SequenceState, column: int, block_size: int) -> BlockHolder | None:
        """Find a sequence that will publish a checkpoint past `column` for `state`, if need be by asking it to."""
        for other in claims.of(state, column, block_size):
            if not isinstance(other, SequenceState) or other is state or other in self.states.lost:
                continue
            placement, shared = other.placement, _count_shared_columns(other, state)
            if placement is None or not other.publishes or shared <= column:
                continue
            if other.num_planned <= shared * block_size and not other.is_closed:
                placement.want(shared, Reason.BRANCH)
                return other
            if max(column, placement.last_published) < placement.last_saved <= shared:
                return other
            self._too_late[state] = max(shared, self._too_late.get(state, 0))
        return None


def _count_shared_columns(first: SequenceState, second: SequenceState) -> int:
    """Count the columns of `first` that `second` could hit."""
    if first.scope.key != second.scope.key:
        return 0
    size, end = first.table.groups.block_size, first.agrees_until(second, min(first.num_keyed, second.max_hit_length))
    return second.boundary_before(end, size) // size
