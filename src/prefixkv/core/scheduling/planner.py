"""`plan`: decides who runs and how far, and takes the blocks for it.

A sequence that decodes into a block of its own needs no decision, and is found by vector operations. Python code
sees only the others. Blocks are counted during the walk and taken at its end, so that making room for one sequence
never evicts what a later one hits. The walk ends at the last sequence that can run, however long the queue behind it.
"""

from __future__ import annotations

from array import array
from itertools import chain
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from prefixkv.core.cache.geometry import Range
from prefixkv.core.cache.index import Index
from prefixkv.core.cache.matching import Hit
from prefixkv.core.eviction.evictor import Evictor
from prefixkv.core.eviction.queue import Listed
from prefixkv.core.scheduling.admission import Quote, quote
from prefixkv.core.scheduling.flight import Claims, Swap
from prefixkv.core.scheduling.holdings import Holdings
from prefixkv.core.scheduling.lifecycle import Lifecycle
from prefixkv.core.scheduling.preemption import Preemption, count_forced_entry, count_headroom, may_force_entry
from prefixkv.core.scheduling.state import NO_ROOM, Batch, Rows, SequenceState
from prefixkv.core.scheduling.tables import BlockTables
from prefixkv.core.values.content import Content
from prefixkv.core.values.tokens import Ints

Positions = NDArray[np.int64]


class Fetcher(Protocol):
    """The tiers, as the planner sees them."""

    @property
    def holds_blocks(self) -> bool: ...

    def held(self) -> list[Ints]:
        """The blocks that transfers hold until they end."""

    def loader(self, content: Content, column: int) -> SequenceState | None:
        """The stand-in that is loading this column of `content`, if any."""

    def fetch(self, state: SequenceState, hit: Hit, available: int) -> bool:
        """Whether `state` should wait for a longer hit. May take up to `available` blocks for it."""


class Planner:
    """What planning needs from the rest of the manager."""

    def __init__(
        self, index: Index, evictor: Evictor, rows: Rows, lifecycle: Lifecycle, holdings: Holdings, tables: BlockTables
    ) -> None:
        self.index = index
        self.evictor = evictor
        self.rows = rows
        self.lifecycle = lifecycle
        self.pipeline = lifecycle.pipeline
        self.holdings = holdings
        self.edits = tables.edits
        self.use_cache = True
        self.fetcher: Fetcher | None = None


class Plan:
    """One walk over a batch. Sequence i ends up with positions [starts[i], ends[i]); places are indexes into it."""

    __slots__ = (
        "_available", "_batch", "_blocked", "_budget", "_copying", "_full_budget", "_geometry", "_growth", "_leaving",
        "_planner", "_preemption", "_preempts", "_reserved", "_set_aside", "_stop", "admitted", "chunks", "claims",
        "copies", "ends", "num_running", "preempted", "starts", "starved", "swaps", "waiting",
    )  # fmt: skip

    def __init__(
        self, planner: Planner, batch: Batch, starts: Positions, ends: Positions, budget: int, preempts: bool
    ) -> None:
        self._planner = planner
        self._batch = batch
        self._preempts = preempts
        self._preemption: Preemption | None = None  # Made when a sequence first lacks blocks.
        self._geometry = planner.index.geometry
        self._budget = self._full_budget = budget
        self._available = planner.index.allocator.num_available  # Less what this step has been promised.
        self._reserved = 0  # What the sequences so far will need in later steps.
        self._set_aside = 0  # Available blocks that are kept for those who wait for more.
        self._blocked = False  # Whether no more are let in.
        self._stop = len(starts)  # None from this place on can run.
        self._growth: list[tuple[SequenceState, int]] = []
        self._copying: list[tuple[SequenceState, int]] = []
        self._leaving: dict[int, tuple[int, int]] = {}  # A shared tail: how many copy it away, and their longest use.
        self.starts = starts
        self.ends = ends
        self.num_running = 0
        self.chunks: list[int] = []  # The places of those that do more, or less, than decode their last token.
        self.starved: list[int] = []
        self.waiting: list[int] = []
        self.preempted: dict[int, SequenceState] = {}  # By place, the state that each victim goes on with.
        self.admitted: dict[SequenceState, int] = {}
        self.swaps: dict[SequenceState, Swap] = {}
        self.claims = Claims()
        self.copies: list[tuple[int, int]] = []

    def run(self, places: list[int], caps: list[int] | None, stop: int) -> None:
        """Decide on the sequences before `stop`, and take their blocks."""
        self._stop, self._planner.evictor.listed = stop, self._listed
        self._walk(places, caps)
        self._take_blocks()
        self._planner.evictor.listed = None

    def _walk(self, places: list[int], caps: list[int] | None) -> None:
        """Decide on the sequences at `places`. Those between them decode one token while the budget lasts."""
        rows, size, groups = self._planner.rows, self._geometry.block_size, self._geometry.groups
        states, growth, cursor = self._batch.states, self._growth, 0
        for place in chain(places, (len(states),)):
            decoding = place - cursor
            if decoding >= self._budget or place >= self._stop:
                decoding = max(0, min(decoding, self._stop - cursor, self._budget))
                self.num_running += decoding
                if cursor + decoding < len(states):
                    self.ends[cursor + decoding :] = self.starts[cursor + decoding :]
                break
            self._budget -= decoding
            self.num_running += decoding
            cursor, state = place + 1, states[place]
            if self._blocked and not state.admitted:
                continue
            row, cap = state.row, self._budget if caps is None else min(caps[place], self._budget)
            start = rows.planned[row]
            if rows.room[row] == start == len(state.tokens) - 1 and cap and self._available >= groups:
                # It decodes into a new column. This is one sequence in every `block_size`, so it is kept short.
                growth.append((state, groups))
                rows.room[row] = start + size
                self.ends[place] = start + 1
                self._available -= groups
                self._budget -= 1
                self.num_running += 1
            elif start < len(state.tokens):
                self._consider(place, state, start, cap)

    def _consider(self, place: int, state: SequenceState, start: int, cap: int) -> None:
        if cap:
            whole = state.whole_ranges()
            if state.admitted:
                self._continue(place, state, start, cap, whole)
            else:
                self._admit(place, state, cap, whole)
        if state.admitted and not state.closed and state.planned < len(state.tokens):
            self._reserved += self._still_needed(state)

    def _admit(self, place: int, state: SequenceState, cap: int, whole: list[Range]) -> None:
        planner, fetcher, headroom = self._planner, self._planner.fetcher, 0
        is_first = self._is_first()
        if state.is_victim:
            if state.unknown:  # They would now be in the middle of a chunk, where the host does not expect them.
                self.waiting.append(place)
                self._block(place)
                return
            if self._preempts and not is_first:
                headroom = count_headroom(self._geometry, state, self.ends[:place])
        while True:
            spare = self._available - self._reserved - headroom
            offer = quote(planner.index, state, state.hit_limit if planner.use_cache else 0, whole, spare)
            if owner := self._owner_of_next_column(state, offer.hit.length):
                self.waiting.append(place)
                self._keep_place(state, offer, owner)
            elif fetcher is not None and (loader := self._loader(fetcher, state, offer.hit)):
                self.waiting.append(place)
                if self._preempts:
                    self._keep_place(state, offer, loader)
            elif offer.peak > spare:
                if not (self._preempts and is_first):
                    self._starve(place)
                elif self._force_entry(place, state, offer, spare):
                    continue
            elif fetcher is not None and self._fetches(fetcher, state, offer, spare):
                self.waiting.append(place)
            elif self._start_from(place, state, offer, cap, whole, spare):
                self.admitted[state] = len(state.tokens)
            return

    def _force_entry(self, place: int, state: SequenceState, offer: Quote, spare: int) -> bool:
        """`_find_room` for the first sequence, which alone may preempt while it holds nothing."""
        # A partial hit takes a column more than its sequence needs, and can be given up.
        slack = self._geometry.groups if offer.hit.length % self._geometry.block_size else 0
        has_begun = bool(self.preempted)  # Nobody comes before it, so the victims so far are its own.
        victims_from = place + 1 if has_begun or may_force_entry(state) else len(self.starts)
        has_preempted = self._find_room(place, offer.peak - spare, victims_from, slack=slack)
        if has_preempted and not has_begun:
            count_forced_entry(state)
        return has_preempted

    def _is_first(self) -> bool:
        """Whether none of the sequences walked so far had anything to do."""
        return not (self.num_running or self.waiting or self.starved)

    def _keep_place(self, state: SequenceState, offer: Quote, other: SequenceState) -> None:
        """`state` waits for `other`. Reserve the blocks that the two will not share."""
        limit = min(state.hit_limit, other.planned) if other.ticket.is_loader else state.hit_limit
        shared = other.agrees_until(state, limit) // self._geometry.block_size
        own = (self._geometry.columns(len(state.tokens)) - shared) * self._geometry.groups
        self._reserved += min(own, offer.peak)

    def _continue(self, place: int, state: SequenceState, start: int, cap: int, whole: list[Range]) -> None:
        if self._could_hit_more(state, start) and self._skips_or_waits(place, state, start, cap, whole):
            return
        end = self._chunk_end(state, start, cap, whole)
        while end > start:
            must_copy = self._tail_is_shared(state, start)
            if (reach := self._fit(start, end, must_copy, whole, self._available)) > start:
                self._grant(place, state, start, reach, must_copy)
                return
            short = self._least_needed(start, end, must_copy, whole) - self._available
            if not self._preempts:
                self._starve(place)
                return
            tail = state.table[start // self._geometry.block_size * self._geometry.groups :] if must_copy else None
            # If only the copy does not fit, the first sequence is the last victim: it comes back without the block.
            is_quiet = not (self._planner.pipeline.flights or self._transfers_hold_blocks())
            is_last_victim = must_copy and is_quiet and self._is_first()
            if not self._find_room(place, short, place if is_last_victim else place + 1, tail):
                return

    def _transfers_hold_blocks(self) -> bool:
        fetcher = self._planner.fetcher
        return fetcher is not None and fetcher.holds_blocks

    def _could_hit_more(self, state: SequenceState, start: int) -> bool:
        """Whether it is between two chunks of a prefill, with all that it has computed published."""
        column, size = start // self._geometry.block_size, self._geometry.block_size
        is_published = state.tip is not None and state.tip.end == column
        return is_published and state.hit_limit >= (column + 1) * size and not self._planner.pipeline.containing(state)

    def _skips_or_waits(self, place: int, state: SequenceState, start: int, cap: int, whole: list[Range]) -> bool:
        """Since its last chunk, others may have computed the next one, or begun to."""
        size, tip, offer = self._geometry.block_size, state.tip, None
        if tip is not None and tip.children and state.key(tip.end * size, (tip.end + 1) * size) in tip.children:
            offer = quote(self._planner.index, state, state.hit_limit, whole, self._available)
            offer = offer if offer.hit.length > start and offer.peak <= self._available else None
        if self._owner_of_next_column(state, offer.hit.length if offer else start):
            self.waiting.append(place)
            return True
        if offer is not None:
            self._start_from(place, state, offer, cap, whole, self._available)
        return offer is not None

    def _start_from(
        self, place: int, state: SequenceState, offer: Quote, cap: int, whole: list[Range], spare: int
    ) -> bool:
        """Give `state` its hit and a first chunk, unless the budget has no room for the chunk."""
        planner, hit, size = self._planner, offer.hit, self._geometry.block_size
        start, must_copy = hit.length, hit.length % size > 0
        end = self._fit(start, self._chunk_end(state, start, cap, whole), must_copy, whole, spare - offer.newly_held)
        if end == start:
            return False
        held = planner.index.allocator.num_held
        planner.holdings.adopt(state, hit if planner.use_cache else None)
        self._available -= planner.index.allocator.num_held - held
        self.starts[place] = start
        self._grant(place, state, start, end, must_copy)
        if state.store and start // size < hit.matched < self._geometry.columns(end):
            self.claims.add(state, hit.matched)
        return True

    def _fetches(self, fetcher: Fetcher, state: SequenceState, offer: Quote, spare: int) -> bool:
        allocator = self._planner.index.allocator
        held = allocator.num_held
        waits = fetcher.fetch(state, offer.hit, spare)
        taken = allocator.num_held - held
        self._available -= taken
        if waits and self._preempts:  # Whoever was let in on its blocks meanwhile would have to be preempted.
            self._reserved += max(0, offer.peak - taken)
        return waits

    def _owner_of_next_column(self, state: SequenceState, position: int) -> SequenceState | None:
        """The sequence, in this step or an open one, that computes what `state` could hit next."""
        flights, size = self._planner.pipeline.flights, self._geometry.block_size
        if (self.chunks or flights) and (position // size + 1) * size <= state.hit_limit:
            for claims in (self.claims, *(flight.claims for flight in flights)):
                if claims and (owner := claims.owner(state, position // size, size)):
                    return owner
        return None

    def _loader(self, fetcher: Fetcher, state: SequenceState, hit: Hit) -> SequenceState | None:
        column = hit.length // self._geometry.block_size
        return fetcher.loader(state, column) if (column + 1) * self._geometry.block_size <= state.hit_limit else None

    def _chunk_end(self, state: SequenceState, start: int, cap: int, whole: list[Range]) -> int:
        end = min(len(state.tokens), start + cap)
        for first, last in whole:
            if first < end < last:
                is_first_work = self._budget == self._full_budget
                return first if first > start else last if is_first_work else start
        return end

    def _fit(self, start: int, end: int, must_copy: bool, whole: list[Range], available: int) -> int:
        """`end` if there are blocks for it. If not, where a windowed sequence can get to, or `start`."""
        geometry = self._geometry
        reach = (geometry.columns(start) + available // geometry.groups - must_copy) * geometry.block_size
        if end <= reach:
            return end
        if not geometry.windowed:
            return start
        return max(start, next((first for first, last in whole if first < reach < last), reach))

    def _least_needed(self, start: int, end: int, must_copy: bool, whole: list[Range]) -> int:
        """The fewest blocks with which `_fit` gets past `start`."""
        geometry = self._geometry
        if geometry.windowed:
            end = next((last for first, last in whole if first <= start < last), start + 1)
        return (geometry.columns(end) - geometry.columns(start) + must_copy) * geometry.groups

    def _tail_is_shared(self, state: SequenceState, start: int) -> bool:
        groups, (column, offset) = self._geometry.groups, divmod(start, self._geometry.block_size)
        if not offset:
            return False
        tail = state.table[column * groups : (column + 1) * groups]
        # The last to stay may write in place, but not over what the others would need back after an abort.
        leavers, longest = self._leaving.get(tail[0], (0, 0))
        may_write = self._planner.index.allocator.may_write
        return start < longest or not all(may_write(block, 1 + leavers) for block in tail)

    def _grant(self, place: int, state: SequenceState, start: int, end: int, must_copy: bool) -> None:
        geometry, rows = self._geometry, self._planner.rows
        size, groups, columns = geometry.block_size, geometry.groups, geometry.columns(end)
        count = columns * groups - len(state.table)
        if count:
            self._growth.append((state, count))
        if must_copy:
            self._copying.append((state, start // size))
            tail = state.table[start // size * groups]
            leavers, longest = self._leaving.get(tail, (0, 0))
            self._leaving[tail] = leavers + 1, max(longest, start)
        self._available -= count + must_copy * groups
        self._budget -= end - start
        self.num_running += 1
        self.ends[place] = rows.planned[state.row] = end
        rows.room[state.row] = columns * size if end == len(state.tokens) else NO_ROOM
        self.chunks.append(place)
        if state.store:
            self.claims.add(state, start // size)

    def _starve(self, place: int) -> None:
        # Blocks that transfers hold come back by themselves, so the host must not preempt for them.
        (self.waiting if self._transfers_hold_blocks() else self.starved).append(place)
        self._block(place)

    def _find_room(self, place: int, short: int, victims_from: int, tail: Ints | None = None, slack: int = 0) -> bool:
        """Make a sequence that is `short` of blocks wait, preempt one victim for it, or starve it, in that order.

        Returns whether it should try again. `tail` is its last column, if it needs a copy of that. It could do with
        `slack` blocks fewer than it asks for.
        """
        planner = self._planner
        if self._preemption is None:
            self._preemption = Preemption(planner.index, planner.pipeline, self._batch.states, self.starts)
        in_transfers = [] if planner.fetcher is None else planner.fetcher.held()
        self._block(place)
        if self._preemption.books_returning(short, in_transfers, tail):
            self._set_aside += self._available
            self._available = 0
            self.waiting.append(place)
            return False
        victim = self._preemption.choose_victim(victims_from, short - slack, in_transfers, tail)
        if victim is None:
            self._starve(place)
            return False
        self._preempt(victim)
        return victim > place

    def _preempt(self, victim: int) -> None:
        planner, held = self._planner, self._planner.index.allocator.num_held
        self.preempted[victim] = successor = planner.lifecycle.preempt(self._batch.states[victim])
        successor.is_victim = True
        self._available += held - planner.index.allocator.num_held
        self.starts[victim] = self.ends[victim] = 0
        self._stop = min(self._stop, victim)

    def _block(self, place: int) -> None:
        """Let no more in, so that the walk can end at the last sequence that holds blocks."""
        if not self._blocked:
            self._blocked = True
            holders = self.starts[: self._stop].nonzero()[0]
            self._stop = max(place, holders.item(-1) if len(holders) else 0) + 1

    def _listed(self) -> Listed | None:
        """The list as eviction sees it, or `None` if all of it runs."""
        batch, rows = self._batch, self._planner.rows
        if self.num_running == len(batch.states):
            return None
        if self.preempted:
            states = list(map(self.preempted.get, range(len(batch.states)), batch.states))
            batch = rows.known_batch(states) or rows.remember(Batch(states))
        return Listed(batch.places, rows.planneds[batch.rows] == 0)

    def _still_needed(self, state: SequenceState) -> int:
        geometry, length = self._geometry, len(state.tokens)
        have = geometry.columns(state.planned) * geometry.groups
        needed = geometry.columns(length) * geometry.groups - have
        if geometry.windowed:
            held = have - geometry.blocks_behind(state.slid)
            needed = min(needed, max(0, geometry.peak(length, state.whole_ranges()) - held))
        return needed

    def _take_blocks(self) -> None:
        planner, groups = self._planner, self._geometry.groups
        total = planner.index.allocator.num_available - self._available - self._set_aside
        blocks: Ints = planner.evictor.take(total) if total else array("i")
        at, edits = 0, planner.edits
        for state, count in self._growth:
            table = state.table
            edits.append((state, len(table), len(table) + count))
            table += blocks[at : at + count]
            at += count
        for state, column in self._copying:
            sources = planner.holdings.replace(state, column, blocks[at : at + groups])
            self.swaps[state] = Swap(column, sources)
            self.copies += zip(sources, blocks[at : at + groups])
            at += groups
