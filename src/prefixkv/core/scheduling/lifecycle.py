"""The changes that concern both sequences and open steps: commit, abort, truncate, fork, preempt and close."""

from __future__ import annotations

from collections import deque

from prefixkv.core.scheduling.batch import Batch, RecentBatches
from prefixkv.core.scheduling.holder import Holders
from prefixkv.core.scheduling.indices import Indices
from prefixkv.core.scheduling.open_steps import OpenStep, OpenSteps
from prefixkv.core.scheduling.state import SequenceState
from prefixkv.core.scheduling.working_states import WorkingStates
from prefixkv.core.values.arrays import Ints


class Lifecycle:
    """`Sequence` and `Step` have checked the arguments, so nothing here refuses."""

    def __init__(self, holders: Holders, open_steps: OpenSteps, max_running: int | None) -> None:
        self.holders = holders
        self.open_steps = open_steps
        self.indices = None if max_running is None else Indices(max_running)
        self.states: WorkingStates | None = None
        if holders.tree.groups.recurrent and holders.points and self.indices:
            self.states = WorkingStates(holders.points, self.indices, holders.counters)
        self.batches = RecentBatches()
        self._allocator = holders.tree.allocator
        # What the host dropped without ending it. The garbage collector fills these, on any thread.
        self.abandoned: deque[SequenceState] = deque()
        self.abandoned_steps: deque[OpenStep] = deque()

    def batch_of(self, states: list[SequenceState]) -> Batch:
        return self.batches.find(states) or self.batches.remember(Batch(self.holders.rows, states))

    def commit(self, step: OpenStep) -> None:
        """End the oldest open step."""
        step.status = "committed"
        del self.open_steps.steps[0]
        if step.copies:
            for copy in step.copies.values():
                self._allocator.release(copy.sources.ids)
        if step.admitted:
            for state, length in step.admitted.items():
                state.count_admission(length)
        step.batch.advance_to(step.ends)
        if step.forks:
            for state, (_, end) in step.forks.items():
                state.advance_to(end)
        if self.states is not None:
            if step.states is not None:
                self.states.commit(step.states)
            self.send_back_lost()
        if self.open_steps.deferred:
            self._release_deferred()

    def abort(self, step: OpenStep) -> None:
        """Undo `step` and the steps planned after it."""
        while step.status == "open":
            self._undo(self.open_steps.steps.pop())
        self._release_deferred()
        self.send_back_lost()

    def resolve(self, state: SequenceState, tokens: Ints) -> None:
        for each in self.open_steps.with_predecessors(state):
            each.resolve(tokens)

    def truncate(self, state: SequenceState, length: int) -> SequenceState:
        """Return the state in which it goes on: a new one, if it has let go of what the query at `length` needs."""
        self._truncate(state, length)
        if state.has_released_for(length) or (self.states is not None and state in self.states.lost):
            state = self.preempt(state)
        self.send_back_lost()
        return state

    def send_back_lost(self) -> None:
        """Have those that lost their recurrent state hold nothing, unless they are in an open step."""
        while self.states is not None and self.states.lost:
            idle = [state for state in self.states.lost if not (state.is_closed or self.open_steps.containing(state))]
            if not idle:
                break
            for state in idle:
                state.count_preemption()
                self._release(state)

    def fork(self, parent: SequenceState) -> SequenceState:
        child = self._inherit_appends(parent, parent.fork())
        self.holders.counters.open_sequences += 1
        if self.states is not None:
            self.states.fork(parent, child)
        for step in self.open_steps.containing(parent):
            step.forks[child] = step.range_of(parent)
            if parent in step.admitted:
                step.admitted[child] = step.admitted[parent]
            if parent in step.copies:
                step.copies[child] = copy = step.copies[parent]
                self._allocator.hold(copy.sources.ids)
        self.send_back_lost()
        return child

    def preempt(self, state: SequenceState, is_victim: bool = False) -> SequenceState:
        """Return a new state that holds nothing. The old one is closed, and stays until its open steps have ended."""
        if not state.is_admitted:
            return state
        successor = self._inherit_appends(state, state.successor(is_victim))
        self._end(state)
        if not is_victim:  # A plan does so at its end.
            self.send_back_lost()
        return successor

    def close(self, state: SequenceState) -> None:
        self.holders.counters.open_sequences -= 1
        self._end(state)
        if self.states is not None:
            self.send_back_lost()

    def abort_abandoned(self) -> None:
        while self.abandoned_steps:
            self.abort(self.abandoned_steps.popleft())

    def close_abandoned(self) -> None:
        while self.abandoned:
            self.close(self.abandoned.popleft())

    def _truncate(self, state: SequenceState, length: int) -> None:
        """If it was preempted inside a step, that step must not publish the dropped tokens either."""
        for each in self.open_steps.with_predecessors(state):
            if each is state or length < len(each.tokens):
                for step in self.open_steps.steps:
                    step.clip(each, length)
                if self.states is not None:
                    self.states.truncate(each, length)
                each.truncate(length)

    def _undo(self, step: OpenStep) -> None:
        step.status = "aborted"
        for state, (column, sources) in step.copies.items():
            self._allocator.release(state.swap_column(column, sources).ids)
        if self.states is not None and step.states is not None:
            self.states.abort(step.states)
        for state, (start, _) in step.ranges():
            self._allocator.release(state.rewind(start))
            if self.states is not None:
                self.states.lose(state)  # The forward may have written any part of it.
            if state in step.admitted:
                self._release(state)
        for state, length in list(step.lengths_before_append().items()):
            if not state.is_closed:
                self._truncate(state, length)

    def _end(self, state: SequenceState) -> None:
        state.close()
        self.batches.forget_those_with(state)
        if not self.open_steps.defer(state, None):
            self._release(state)
            state.retire()

    def _release(self, state: SequenceState) -> None:
        if self.indices is not None:
            if self.states is not None:
                self.states.release(state)
            self.indices.take_back(state)
        state.release()

    def _release_deferred(self) -> None:
        entries, self.open_steps.deferred = self.open_steps.deferred, []
        for entry in entries:
            if any(step.status == "open" for step in entry.steps):
                self.open_steps.deferred.append(entry)
            elif entry.blocks is None:
                self._release(entry.state)
                entry.state.retire()
            else:
                self._allocator.release(entry.blocks)

    def _inherit_appends(self, state: SequenceState, copy: SequenceState) -> SequenceState:
        """An abort drops the step's sampled token from a copy of the sequence too."""
        for step in self.open_steps.steps:
            if state in (lengths := step.lengths_before_append()):
                lengths[copy] = lengths[state]
        return copy
