"""`Plan`: decides who runs and how far, and allocates the blocks for it.

A sequence that decodes into a block of its own needs no decision, and is found by vector operations. Python code
sees only the others. Blocks are counted during the walk and allocated at its end, so that making room for one sequence
never evicts what a later one hits. The walk ends at the last sequence that can run, however long the queue behind it.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable
from itertools import chain
from typing import Protocol

from prefixkv.core.cache.groups import Range
from prefixkv.core.cache.matching import PrefixMatch
from prefixkv.core.cache.table import BlockTable
from prefixkv.core.eviction.evictor import Evictor, Need
from prefixkv.core.scheduling.admission import AdmissionCost, admission_cost
from prefixkv.core.scheduling.batch import Batch
from prefixkv.core.scheduling.checkpointing import Checkpointing
from prefixkv.core.scheduling.chunks import count_least_needed, count_still_needed, end_within_blocks
from prefixkv.core.scheduling.holder import BlockHolder
from prefixkv.core.scheduling.layout import StateWork
from prefixkv.core.scheduling.lifecycle import Lifecycle
from prefixkv.core.scheduling.open_steps import Claims, CopyOnWrite, OpenStep
from prefixkv.core.scheduling.placement import Placement
from prefixkv.core.scheduling.preemption import Preemption, count_headroom
from prefixkv.core.scheduling.state import SequenceState
from prefixkv.core.values.arrays import Ints, Positions


class Fetcher(Protocol):
    """The tiers, as a plan sees them."""

    @property
    def holds_blocks(self) -> bool: ...

    def held(self) -> list[Ints]:
        """List the blocks that transfers hold until they end."""

    def find_load(self, state: SequenceState, column: int) -> BlockHolder | None:
        """Find a load that is bringing this column of `state`."""

    def fetch(self, state: SequenceState, match: PrefixMatch, available: int, allocate: Callable[[int], Ints]) -> bool:
        """Say whether `state` should wait for a longer hit. It may `allocate` up to `available` blocks for that."""


class Plan:
    """One walk over a batch, after which the sequence at list index i has the positions [starts[i], ends[i])."""

    def __init__(
        self, lifecycle: Lifecycle, evictor: Evictor, fetcher: Fetcher | None, batch: Batch, budget: int, preempts: bool
    ) -> None:
        self._lifecycle, self._evictor, self._fetcher = lifecycle, evictor, fetcher
        self._tree = tree = lifecycle.holders.tree
        self._groups = tree.groups
        self._batch = batch
        self._budget = self._full_budget = budget  # In tokens.
        self._preempts = preempts
        self._preemption: Preemption | None = None  # Made when a sequence first lacks blocks.
        self._available = tree.allocator.num_available  # Blocks that are free or evictable, and not yet promised.
        self._reserved = 0  # Of those, what earlier sequences need in later steps. The rest is *spare* for admissions.
        self._set_aside = 0  # Blocks taken off `_available` for a sequence that waits for more.
        self._is_full = False  # Whether no more are admitted.
        self._growth: list[tuple[SequenceState, int]] = []  # With the number of new blocks.
        self._copying: list[tuple[SequenceState, int]] = []  # With the column.
        self._leaving: dict[int, tuple[int, int]] = {}  # A shared tail: how many copy it away, and their longest use.
        self.num_running = 0
        self.prefills: list[int] = []  # Those that run, but not as a plain decode of their last token.
        self.starved: list[int] = []  # Those that lack blocks.
        self.waiting: list[int] = []  # Those that wait for work that is under way.
        self.preempted: dict[int, SequenceState] = {}  # By list index, the state that each victim goes on with.
        self.admitted: dict[SequenceState, int] = {}
        self.copies: dict[SequenceState, CopyOnWrite] = {}
        self.claims = Claims()
        self._indices = lifecycle.indices
        self._unindexed: list[SequenceState] = []  # Those that run, and are promised an index.
        self._num_awaited_indices = 0
        self._checkpointing = lifecycle.states and Checkpointing(lifecycle.states, batch, self.claims)

    def walk(self, starts: Positions, ends: Positions, undecided: list[int], caps: list[int] | None, stop: int) -> None:
        """Decide on the list indices `undecided`. The rest decode one token while the budget lasts, up to `stop`."""
        self.starts, self.ends, self._stop = starts, ends, stop
        rows, size, num_groups = self._lifecycle.holders.rows, self._groups.block_size, self._groups.count
        states, growth, cursor = self._batch.states, self._growth, 0
        for at in chain(undecided, (len(states),)):
            num_decoding = at - cursor
            if num_decoding >= self._budget or at >= self._stop:
                num_decoding = max(0, min(num_decoding, self._stop - cursor, self._budget))
                self.num_running += num_decoding
                if cursor + num_decoding < len(states):
                    ends[cursor + num_decoding :] = starts[cursor + num_decoding :]
                break
            self._budget -= num_decoding
            self.num_running += num_decoding
            cursor, state = at + 1, states[at]
            if self._is_full and not state.is_admitted:
                continue
            row, cap = state.row, self._budget if caps is None else min(caps[at], self._budget)
            start = rows.num_planned[row]
            if rows.writable_end[row] == start == len(state.tokens) - 1 and cap and self._available >= num_groups:
                # It decodes into a new column. This is one sequence in every `block_size`, so it is kept short.
                growth.append((state, num_groups))
                if self._checkpointing:
                    self._checkpointing.run(state, start, start + 1)
                state.decode_into_new_column(start + size)
                ends[at] = start + 1
                self._available -= num_groups
                self._budget -= 1
                self.num_running += 1
            elif start < len(state.tokens):
                if not cap or (self._indices and not self._has_index_and_state(at, state)):
                    pass
                elif state.is_admitted:
                    self._continue(at, state, start, cap, state.unsplittable_ranges())
                else:
                    self._admit(at, state, cap, state.unsplittable_ranges())
                if state.is_admitted and not state.is_closed and rows.num_planned[row] < len(state.tokens):
                    self._reserved += count_still_needed(state)

    def allocate_blocks(self) -> list[tuple[int, int]]:
        """Allocate what the walk has promised. Returns the source and destination of each block to copy."""
        total = self._count_promised()
        blocks, at = self._allocate(total) if total else array("i"), 0
        for state, count in self._growth:
            state.table.extend(blocks[at : at + count])
            at += count
        pairs: list[tuple[int, int]] = []
        for state, column in self._copying:
            destinations = BlockTable(self._groups, blocks[at : at + self._groups.count])
            self.copies[state] = copy = CopyOnWrite(column, state.swap_column(column, destinations))
            pairs += zip(copy.sources.ids, destinations.ids)
            at += self._groups.count
        return pairs

    def assign_indices(self, step: OpenStep) -> StateWork | None:
        """Hand out the indices that the walk has promised, and return the work on recurrent states in `step`."""
        if self._checkpointing:
            step.states = self._checkpointing.step
            return self._checkpointing.states.finish_plan(step.states, self._unindexed, self._allocate_if_room)
        if self._indices:
            for state in self._unindexed:
                self._indices.give(state)
        return None

    # A sequence that holds nothing

    def _admit(self, at: int, state: SequenceState, cap: int, unsplittable: list[Range]) -> None:
        fetcher, is_first, headroom, size = self._fetcher, self._is_first(), 0, self._groups.block_size
        if state.is_victim:
            if _awaits_ids(state):
                self.waiting.append(at)
                self._stop_admitting(at)
                return
            if self._preempts and not is_first:
                headroom = count_headroom(state, self.ends[:at])
        max_hit_length = state.max_hit_length if state.holders.use_cache else 0
        while True:
            spare = self._available - self._reserved - headroom
            cost = admission_cost(self._tree, state, max_hit_length, unsplittable, spare)
            column = cost.match.num_tokens // size
            if claimant := self._find_claimant(state, column):
                self.waiting.append(at)
                self._reserve_unshared(state, cost, claimant.agrees_until(state, max_hit_length))
            elif fetcher and (column + 1) * size <= max_hit_length and (load := fetcher.find_load(state, column)):
                self.waiting.append(at)
                if self._preempts:
                    self._reserve_unshared(state, cost, load.agrees_until(state, min(max_hit_length, load.num_planned)))
            elif cost.peak_blocks > spare:
                if not (self._preempts and is_first):
                    self._starve(at)
                elif self._force_entry(at, state, cost, spare):
                    continue
            elif fetcher and self._waits_for_tiers(fetcher, state, cost, spare):
                self.waiting.append(at)
            elif self._start_after_hit(at, state, cost, cap, unsplittable, spare):
                self.admitted[state] = len(state.tokens)
            return

    def _start_after_hit(
        self, at: int, state: SequenceState, cost: AdmissionCost, cap: int, unsplittable: list[Range], spare: int
    ) -> bool:
        """Give `state` its hit and the tokens after it, unless the budget has no room for any."""
        allocator, match, size = self._tree.allocator, cost.match, self._groups.block_size
        start, must_copy = match.num_tokens, match.num_tokens % size > 0
        placement = state.placement_after(match) if self._groups.needs_points else None
        if self._checkpointing and placement:
            self._checkpointing.want_branches(at, state, placement)
        wanted_end = self._end_within_budget(state, placement, start, cap, unsplittable)
        end = end_within_blocks(self._groups, (start, wanted_end), must_copy, unsplittable, spare - cost.unheld_blocks)
        if end == start:
            return False
        num_held = allocator.num_held
        state.admit(match, placement)
        if self._checkpointing:
            self._checkpointing.states.start_from(self._checkpointing.step, state, match)
        self._available -= allocator.num_held - num_held
        self.starts[at] = start
        self._grant(at, state, start, end, must_copy)
        if (
            state.publishes
            and not self._checkpointing
            and start // size < match.num_equal_columns < self._groups.count_columns(end)
        ):
            self.claims.add(state, match.num_equal_columns)
        return True

    def _find_claimant(self, state: SequenceState, column: int) -> BlockHolder | None:
        """Find a sequence, in this step or an open one, that computes this column, if `state` could hit it."""
        steps, size = self._lifecycle.open_steps.steps, self._groups.block_size
        if (self.claims or steps) and (column + 1) * size <= state.max_hit_length:
            find = self._checkpointing.find_claimant if self._checkpointing else Claims.find_claimant
            for claims in (self.claims, *(step.claims for step in steps)):
                if claims and (claimant := find(claims, state, column, size)):
                    return claimant
        return None

    def _reserve_unshared(self, state: SequenceState, cost: AdmissionCost, num_shared: int) -> None:
        """`state` waits for another's first `num_shared` tokens. Reserve the blocks that it needs beyond those."""
        num_own_tokens = len(state.tokens) - (num_shared - num_shared % self._groups.block_size)
        self._reserved += min(self._groups.count_blocks(num_own_tokens), cost.peak_blocks)

    def _waits_for_tiers(self, fetcher: Fetcher, state: SequenceState, cost: AdmissionCost, spare: int) -> bool:
        num_held = self._tree.allocator.num_held
        waits = fetcher.fetch(state, cost.match, spare, self._allocate)
        num_taken = self._tree.allocator.num_held - num_held
        self._available -= num_taken
        if waits and self._preempts:  # Whoever was admitted on its blocks meanwhile would have to be preempted.
            self._reserved += max(0, cost.peak_blocks - num_taken)
        return waits

    def _force_entry(self, at: int, state: SequenceState, cost: AdmissionCost, spare: int) -> bool:
        """Call `_make_room` for the first sequence, which alone may preempt while it holds nothing."""
        # A partial hit takes a column more than its sequence needs, and can be given up.
        slack = self._groups.count if cost.match.num_tokens % self._groups.block_size else 0
        has_begun = bool(self.preempted)
        victims_from = at + 1 if self._may_force_entry(state) else len(self.starts)
        has_preempted = self._make_room(at, cost.peak_blocks - spare, victims_from, None, slack)
        if has_preempted and not has_begun:
            state.request.count_forced_entry(len(state.tokens))
        return has_preempted

    # A sequence that holds blocks

    def _continue(self, at: int, state: SequenceState, start: int, cap: int, unsplittable: list[Range]) -> None:
        if self._skips_or_waits(at, state, start, cap, unsplittable):
            return
        chunk = start, self._end_within_budget(state, state.placement, start, cap, unsplittable)
        while chunk[1] > start:
            tail = self._shared_tail(state, start)
            must_copy = tail is not None
            if (end := end_within_blocks(self._groups, chunk, must_copy, unsplittable, self._available)) > start:
                self._grant(at, state, start, end, must_copy)
                return
            if not self._preempts:
                self._starve(at)
                return
            num_lacking = count_least_needed(self._groups, chunk, must_copy, unsplittable) - self._available
            # If only the copy does not fit, the first sequence is the last victim: it comes back without the block.
            is_quiet = not (self._lifecycle.open_steps.steps or self._tiers_hold_blocks())
            is_last_victim = must_copy and is_quiet and self._is_first()
            if not self._make_room(at, num_lacking, at if is_last_victim else at + 1, tail):
                return

    def _skips_or_waits(self, at: int, state: SequenceState, start: int, cap: int, unsplittable: list[Range]) -> bool:
        """Between two steps of a prefill, others may have computed its next column, or begun to."""
        size, node, cost = self._groups.block_size, state.last_node, None
        column = start // size
        is_in_prefill = node is not None and node.end_column == column and state.max_hit_length >= (column + 1) * size
        if node is None or not is_in_prefill or self._lifecycle.open_steps.containing(state):
            return False
        if node.children and state.key(column * size, (column + 1) * size) in node.children:
            cost = admission_cost(self._tree, state, state.max_hit_length, unsplittable, self._available)
            cost = cost if cost.match.num_tokens > start and cost.peak_blocks <= self._available else None
        if self._find_claimant(state, cost.match.num_tokens // size if cost else column):
            self.waiting.append(at)
            return True
        if cost is not None:
            self._start_after_hit(at, state, cost, cap, unsplittable, self._available)
        return cost is not None

    def _shared_tail(self, state: SequenceState, start: int) -> Ints | None:
        """Return the blocks of the column in which `start` lies, if they must be copied before they are written."""
        column, offset = divmod(start, self._groups.block_size)
        if not offset or not self._groups.count:
            return None
        tail, may_write = state.table.columns(column, column + 1).ids, self._tree.allocator.may_write
        # The last to stay may write in place, but not over what the others would need back after an abort.
        num_leaving, longest = self._leaving.get(tail[0], (0, 0))
        return tail if start < longest or not all(may_write(block, 1 + num_leaving) for block in tail) else None

    # Tokens and blocks

    def _end_within_budget(
        self, state: SequenceState, placement: Placement | None, start: int, cap: int, unsplittable: list[Range]
    ) -> int:
        end = min(len(state.tokens), start + cap)
        if self._checkpointing and end > start + 1:
            stop = state.next_checkpoint_position(placement, start, self._count_promised())
            if stop and not any(first < stop < last for first, last in unsplittable):
                end = min(end, stop)
        for first, last in unsplittable:
            if first < end < last:
                is_first_work = self._budget == self._full_budget
                return first if first > start else last if is_first_work else start
        return end

    def _grant(self, at: int, state: SequenceState, start: int, end: int, must_copy: bool) -> None:
        groups = self._groups
        column, end_column = start // groups.block_size, groups.count_columns(end)
        if num_new := (end_column - state.table.num_columns) * groups.count:
            self._growth.append((state, num_new))
        if must_copy:
            self._copying.append((state, column))
            [tail] = state.table.group(0, column, column + 1)
            num_leaving, longest = self._leaving.get(tail, (0, 0))
            self._leaving[tail] = num_leaving + 1, max(longest, start)
        self._available -= num_new + must_copy * groups.count
        self._budget -= end - start
        self.num_running += 1
        self.ends[at] = end
        state.plan_to(end, end_column * groups.block_size)
        self.prefills.append(at)
        if self._indices and state.index is None:
            self._unindexed.append(state)
        if self._checkpointing:
            self._checkpointing.run(state, start, end)
        elif state.publishes:
            self.claims.add(state, column)

    def _count_promised(self) -> int:
        return self._tree.allocator.num_available - self._available - self._set_aside

    def _allocate(self, count: int) -> Ints:
        self._evict_for(count, Need.TOKENS)
        return self._tree.allocator.allocate(count)

    def _allocate_if_room(self, count: int, need: Need) -> Ints | None:
        if count <= self._available:
            self._evict_for(count, need)
            if count <= self._tree.allocator.num_free:
                self._available -= count
                return self._tree.allocator.allocate(count)
        return None

    def _evict_for(self, count: int, need: Need) -> None:
        if count > self._tree.allocator.num_free:
            batch, holders = self._batch, self._lifecycle.holders
            if self.preempted:
                batch = self._lifecycle.batch_of(list(map(self.preempted.get, range(len(batch.states)), batch.states)))
            if self.num_running == len(batch.states):
                holders.queue.update({}, None)
            else:  # Eviction spares what those that wait would hit.
                holders.queue.update(batch.list_indices, holders.rows.num_planned.obj[batch.row_numbers] == 0)
            self._evictor.evict_until_free(count, need)

    # Too few blocks or indices

    def _has_index_and_state(self, at: int, state: SequenceState) -> bool:
        """Whether it has an index or can be promised one. As for blocks, it may wait, preempt or starve."""
        lifecycle, states = self._lifecycle, self._batch.states
        if lifecycle.states and state in lifecycle.states.lost:
            self.waiting.append(at)
            return False
        while self._indices and state.index is None and len(self._indices.free) <= len(self._unindexed):
            is_forced = not state.is_admitted and self._is_first()
            may_preempt = state.is_admitted or (is_forced and self._may_force_entry(state) and not _awaits_ids(state))
            self._stop_admitting(at)
            holding = (self.starts[at + 1 :].nonzero()[0] + at + 1).tolist()
            returning = [each for _, each, blocks in lifecycle.open_steps.deferred if blocks is None]
            if self._preempts and sum([each.index is not None for each in returning]) > self._num_awaited_indices:
                self._num_awaited_indices += 1
                self.waiting.append(at)
                return False
            if not (self._preempts and may_preempt and any(states[each].index is not None for each in holding)):
                (self.waiting if _awaits_ids(state) else self.starved).append(at)
                return False
            if is_forced and not self.preempted:
                state.request.count_forced_entry(len(state.tokens))
            self._preempt(holding[-1])
        return True

    def _may_force_entry(self, state: SequenceState) -> bool:
        # Nobody comes before it, so any victims so far are its own.
        return bool(self.preempted) or state.request.may_force_entry(len(state.tokens))

    def _make_room(self, at: int, num_lacking: int, victims_from: int, tail: Ints | None, slack: int = 0) -> bool:
        """Make a sequence that lacks blocks wait, preempt one victim for it, or starve it, in that order.

        Returns whether it should try again. `tail` is its last column, if it needs a copy of that. It could do with
        `slack` blocks fewer than it asks for.
        """
        lifecycle, states = self._lifecycle, self._batch.states
        if self._preemption is None:
            self._preemption = Preemption(self._tree, lifecycle.open_steps, states, self.starts)
        in_transfers = [] if self._fetcher is None else self._fetcher.held()
        self._stop_admitting(at)
        if self._preemption.promise_returning(num_lacking, in_transfers, tail):
            self._set_aside += self._available
            self._available = 0
            self.waiting.append(at)
            return False
        victim = self._preemption.choose_victim(victims_from, num_lacking - slack, in_transfers, tail)
        if victim is None:
            self._starve(at)
            return False
        self._preempt(victim)
        return victim > at

    def _preempt(self, victim: int) -> None:
        allocator = self._tree.allocator
        num_held = allocator.num_held
        self.preempted[victim] = self._lifecycle.preempt(self._batch.states[victim], is_victim=True)
        self._available += num_held - allocator.num_held
        self.starts[victim] = self.ends[victim] = 0
        self._stop = min(self._stop, victim)

    def _starve(self, at: int) -> None:
        # Blocks that transfers hold come back by themselves, so the host must not preempt for them.
        (self.waiting if self._tiers_hold_blocks() else self.starved).append(at)
        self._stop_admitting(at)

    def _stop_admitting(self, at: int) -> None:
        """The walk can now end at the last sequence that holds blocks."""
        if not self._is_full:
            self._is_full = True
            holding = self.starts[: self._stop].nonzero()[0]
            self._stop = max(at, holding.item(-1) if len(holding) else 0) + 1

    def _is_first(self) -> bool:
        """Whether none of the sequences walked so far had anything to do."""
        return not (self.num_running or self.waiting or self.starved)

    def _tiers_hold_blocks(self) -> bool:
        return self._fetcher is not None and self._fetcher.holds_blocks


def _awaits_ids(state: SequenceState) -> bool:
    """A victim's unknown tokens would now be in the middle of a step, where the host expects none."""
    return not state.is_admitted and state.is_victim and bool(state.unknown_positions)
