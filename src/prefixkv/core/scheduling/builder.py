"""`Builder`: a step that the host's own scheduler decides on, one sequence at a time.

Each `add` allocates at once, since the host reads the block ids. All that `remove` could not undo waits for the end.
"""

from __future__ import annotations

from prefixkv.core.arrays.ints import Ints
from prefixkv.core.eviction.evictor import Evictor
from prefixkv.core.scheduling.admission import AdmissionCost, sequence_cost
from prefixkv.core.scheduling.grants import Fetcher, Grants
from prefixkv.core.scheduling.lifecycle import Lifecycle
from prefixkv.core.scheduling.state import SequenceState


class Builder(Grants):
    """`StepBuilder` has checked the arguments. Between its calls nothing is promised, and other calls free blocks."""

    def __init__(self, lifecycle: Lifecycle, evictor: Evictor, fetcher: Fetcher | None) -> None:
        super().__init__(lifecycle, evictor, fetcher)
        self._keeps_ids = True
        self.starts: dict[SequenceState, int] = {}  # Those that were added, and where their chunks start.
        self._decided: dict[SequenceState, None] = {}  # Those of them that `add_in_place` did not take.
        self.is_abandoned = False
        lifecycle.builder, lifecycle.holders.added = self, self.starts

    def add_in_place(self, state: SequenceState, count: int) -> bool:
        """Add it if it only goes on in blocks that are its own to write, as most do. Say whether it does."""
        rows, row = state.rows, state.row
        start = rows.num_planned[row]
        end, length = start + count, len(state.tokens)
        if start < end <= rows.writable_end[row] and (end == length or (end < length and not state.drafts)):
            rows.num_planned[row], self.starts[state] = end, start
            return True
        return False

    def cost_of(self, state: SequenceState) -> AdmissionCost | None:
        """Match it, if it holds nothing."""
        return None if state.is_admitted else sequence_cost(state, self._tree.allocator.num_available, self._lookahead)

    def add(self, state: SequenceState, cost: AdmissionCost | None, start: int, end: int) -> bool:
        if state in self._lifecycle.lost or state.awaits_ids or self._lacks_index(state):
            return False
        if cost is None:
            must_copy = self._shared_tail(state, start) is not None
            num_needed = self._count_needed(state.table.num_columns, end, must_copy)
        else:
            must_copy = start % self._groups.block_size > 0
            num_needed = cost.unheld_blocks + self._count_needed(cost.match.table.num_columns, end, must_copy)
        if not self._has_room(num_needed):
            return False
        if cost is not None:
            self._give_hit(state, cost.match, state.placement_after(cost.match))
            self.admitted[state] = len(state.tokens)
        self._give_slots(state, start, end, must_copy)
        self.allocate_blocks()
        self.starts[state], self._decided[state] = start, None
        return True

    def let_in_receiver(self, state: SequenceState, cost: AdmissionCost) -> bool:
        if has_room := self._has_room(cost.peak_blocks):
            self._let_in_receiver(state, cost.match)
            self.allocate_blocks()
        return has_room

    def waits_for_tiers(self, state: SequenceState) -> bool:
        if not (fetcher := self._fetcher) or not (cost := self.cost_of(state)):
            return False
        if fetcher.find_load(state, cost.match.num_tokens // self._groups.block_size):
            return True
        return fetcher.fetch(state, cost.match, self._tree.allocator.num_available, self._allocate)

    def remove(self, state: SequenceState) -> None:
        """Undo its `add`, but for what that evicted."""
        allocator, start = self._tree.allocator, self.starts.pop(state)
        self._decided.pop(state, None)
        if state in self._unindexed:
            self._unindexed.remove(state)
        if copy := self.copies.pop(state, None):
            num_leaving, longest = self._leaving[tail := copy.sources.ids[0]]
            self._leaving[tail] = num_leaving - 1, longest
            allocator.release(state.swap_column(*copy).ids)
        allocator.release(state.rewind(start, self.columns_before.pop(state, state.table.num_columns)))
        if self.admitted.pop(state, None):
            if self._checkpointing and (checkpoint := self._checkpointing.step.hits.pop(state)):
                allocator.release(checkpoint)
            self._lifecycle.release(state)

    def held(self) -> list[Ints]:
        """List the blocks that it holds beside those in its sequences' tables."""
        sources = [copy.sources.ids for copy in self.copies.values()]
        return sources + self._checkpointing.step.held() if self._checkpointing else sources

    def close(self) -> None:
        """Nothing more is added or removed."""
        self._lifecycle.builder, self._lifecycle.holders.added = None, ()
        self._available = self._tree.allocator.num_available
        for state in self._decided:
            self._note_run(state, self.starts[state], state.num_planned)

    def abort(self) -> None:
        for state in reversed(list(self.starts)):
            self.remove(state)
        self.close()

    def _has_room(self, num_blocks: int) -> bool:
        self._available = self._tree.allocator.num_available
        return num_blocks <= self._available
