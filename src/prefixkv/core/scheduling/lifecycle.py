"""What happens to sequences between plans: steps end, and the host edits, forks, preempts and closes."""

from __future__ import annotations

from bisect import bisect_left
from collections import deque
from dataclasses import replace

from prefixkv.core.cache.index import Index
from prefixkv.core.eviction.queue import WaitQueue
from prefixkv.core.scheduling.flight import Flight, Pipeline
from prefixkv.core.scheduling.holdings import Holdings
from prefixkv.core.scheduling.state import NO_ROOM, Batch, Rows, SequenceState
from prefixkv.core.stats import Counters
from prefixkv.core.values.content import spans_within
from prefixkv.core.values.tokens import Ints


class Lifecycle:
    """Arguments have been checked by `Sequence` and `Step`, so nothing here refuses."""

    def __init__(
        self, index: Index, queue: WaitQueue, rows: Rows, pipeline: Pipeline, holdings: Holdings, counters: Counters
    ) -> None:
        self._index = index
        self._queue = queue
        self.geometry = index.geometry
        self._allocator = index.allocator
        self._rows = rows
        self.pipeline = pipeline
        self._holdings = holdings
        self.counters = counters
        # What the host dropped without ending it. The garbage collector fills these, on any thread.
        self.abandoned: deque[SequenceState] = deque()
        self.abandoned_steps: deque[Flight] = deque()

    # Steps

    def append_sampled(self, flight: Flight, batch: Batch, tokens: Ints) -> None:
        flight.note_append(batch, self._rows.append_to_each(batch, tokens))

    def commit(self, flight: Flight) -> None:
        """End the oldest open step."""
        rows, advance = self._rows, self._holdings.advance
        flight.outcome = "committed"
        del self.pipeline.flights[0]
        if flight.swaps:
            for swap in flight.swaps.values():
                self._allocator.release(swap.sources)
        if flight.admitted:
            for state, length in flight.admitted.items():
                self._count_admission(state, length)
        for state, end in rows.mark_computed(flight.batch, flight.ends):
            advance(state, end)
        if flight.riders:
            for state, (_, end) in flight.riders.items():
                rows.computed[state.row] = end
                advance(state, end)
        if self.pipeline.deferred:
            self._release_deferred()

    def abort(self, flight: Flight) -> None:
        """Undo `flight` and the steps planned after it."""
        while flight.outcome == "open":
            self._undo(self.pipeline.flights.pop())
        self._release_deferred()

    def abort_abandoned(self) -> None:
        while self.abandoned_steps:
            self.abort(self.abandoned_steps.popleft())

    def _count_admission(self, state: SequenceState, length: int) -> None:
        ticket, counters = state.ticket, self.counters
        if ticket.num_cached is not None:
            if ticket.preempted:
                counters.resumed_tokens += length
                counters.resumed_cached_tokens += state.hit
            return
        ticket.num_cached = min(state.hit, ticket.prompt_length)
        if not ticket.is_fork:
            counters.requests += 1
            counters.prompt_tokens += ticket.prompt_length
            counters.cached_tokens += ticket.num_cached
            if state.store:
                self._index.policy.admit(state)

    def _undo(self, flight: Flight) -> None:
        holdings, groups = self._holdings, self.geometry.groups
        flight.outcome = "aborted"
        for state, (column, sources) in flight.swaps.items():
            kept = column * groups < len(state.table)
            self._allocator.release(holdings.replace(state, column, sources) if kept else sources)
        for state, (start, _) in flight.ranges():
            state.rewind(start, min(start, state.computed))
            self._allocator.release(holdings.cut(state, start))
            if state in flight.admitted:
                holdings.release_all(state)
        for state, length in list(flight.lengths_before_append().items()):
            if not state.closed:
                self._shorten_all(state, length)

    def _release_deferred(self) -> None:
        for state, blocks in self.pipeline.pop_due():
            if blocks is None:
                self.retire(state)
            else:
                self._allocator.release(blocks)

    # Sequences

    def append(self, state: SequenceState, tokens: Ints, draft: bool) -> None:
        start = len(state.tokens)
        state.tokens += tokens
        self._edited(state)
        if draft and tokens:
            state.drafts.append((start - 1, len(state.tokens)))
            self._rows.room[state.row] = NO_ROOM
            self._holdings.set_due(state)

    def resolve(self, state: SequenceState, tokens: Ints) -> None:
        for each in (*self.pipeline.predecessors(state), state):
            self._resolve(each, tokens)

    def _resolve(self, state: SequenceState, tokens: Ints) -> None:
        for position, token in zip(state.unknown, tokens):
            state.tokens[position] = token
        del state.unknown[: len(tokens)]
        self._edited(state)
        if state.admitted and state.computed >= self._rows.due[state.row]:
            self._holdings.advance(state, state.computed)

    def truncate(self, state: SequenceState, length: int) -> SequenceState:
        """Returns the state that the sequence goes on with, which is a new one if it had to be preempted."""
        self._shorten_all(state, length)
        window_is_gone = length < state.slid and (
            self.geometry.blocks_behind(length) < self.geometry.blocks_behind(state.slid)
        )
        return self.preempt(state) if window_is_gone else state

    def _shorten_all(self, state: SequenceState, length: int) -> None:
        """If it was preempted inside a step, that step must not publish the dropped tokens either."""
        for predecessor in self.pipeline.predecessors(state):
            if length < len(predecessor.tokens):
                self._shorten(predecessor, length)
        self._shorten(state, length)

    def _shorten(self, state: SequenceState, length: int) -> None:
        del state.tokens[length:], state.unknown[bisect_left(state.unknown, length) :]
        self._edited(state)
        state.drafts = [(start, min(end, length)) for start, end in state.drafts if start + 1 < length]
        del state.tier_keys[length // self.geometry.block_size :]
        state.ticket.prompt_length = min(state.ticket.prompt_length, length)
        state.spans = spans_within(state.spans, 0, length)
        if state.spans and (last := state.spans[-1]).end > length:
            # Its KV was computed for the longer span, so no other request can be said to have the same.
            state.spans = (*state.spans[:-1], last.cut(length))
            state.tier_keys.clear()
            self._holdings.detach(state)
        for flight in self.pipeline.flights:
            flight.clip(state, length)
        state.rewind(min(state.planned, length), min(state.computed, length))
        self._holdings.release_when_unused(state, self._holdings.cut(state, state.planned))

    def _edited(self, state: SequenceState) -> None:
        state.tokens_changed()
        if not state.admitted:
            self._queue.discard(state)

    def fork(self, parent: SequenceState) -> SequenceState:
        child = self._twin(parent, fork=True)
        child.is_victim = parent.is_victim
        self.counters.open_sequences += 1
        if parent.admitted:
            self._holdings.share(parent, child)
            for flight in self.pipeline.containing(parent):
                flight.riders[child] = flight.range_of(parent)
                if parent in flight.admitted:
                    flight.admitted[child] = flight.admitted[parent]
                if parent in flight.swaps:
                    flight.swaps[child] = swap = flight.swaps[parent]
                    self._allocator.hold(swap.sources)
        return child

    def preempt(self, state: SequenceState) -> SequenceState:
        """Returns a new state that holds nothing. The old one is closed, and sees its open steps out."""
        if not state.admitted:
            return state
        successor = self._twin(state, fork=False)
        state.ticket.preempted = True
        # The cap is there to get logits for these tokens, and the host has had them.
        state.ticket.max_cached = max(state.ticket.max_cached, state.computed)
        self.counters.preemptions += 1
        self._end(state)
        return successor

    def close(self, state: SequenceState) -> None:
        self.counters.open_sequences -= 1
        self._end(state)

    def close_abandoned(self) -> None:
        while self.abandoned:
            self.close(self.abandoned.popleft())

    def retire(self, state: SequenceState) -> None:
        self._holdings.release_all(state)
        self._rows.remove(state.row)

    def _end(self, state: SequenceState) -> None:
        state.closed = True
        if not state.admitted:
            self._queue.discard(state)
        self._rows.forget_batches_with(state)
        if not self.pipeline.defer(state, None):
            self.retire(state)

    def _twin(self, state: SequenceState, fork: bool) -> SequenceState:
        twin = state.copy(
            replace(state.ticket, is_fork=True, preempted=False, num_forced_entries=0) if fork else state.ticket
        )
        for flight in self.pipeline.flights:
            lengths = flight.lengths_before_append()
            if state in lengths:
                lengths[twin] = lengths[state]
        return twin
