"""The steps that have been planned and not yet committed or aborted, and what must wait for them to end."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from prefixkv.core.arrays.ints import Ints, Longs
from prefixkv.core.cache.groups import Range
from prefixkv.core.cache.table import BlockTable
from prefixkv.core.scheduling.batch import Batch
from prefixkv.core.scheduling.holder import BlockHolder
from prefixkv.core.scheduling.state import SequenceState
from prefixkv.core.scheduling.working_states import StepStates
from prefixkv.core.values.content import Content


class Claims:
    """Records who is filling which column, so that others can wait for it and not compute it again."""

    __slots__ = ("_by_key", "_unsorted")

    def __init__(self, claims: Iterable[tuple[BlockHolder, int]] = ()) -> None:
        self._unsorted = list(claims)  # Most claims end before anyone asks.
        self._by_key: dict[tuple[bytes, int, bytes], list[BlockHolder]] = {}

    def __bool__(self) -> bool:
        return bool(self._unsorted or self._by_key)

    def add(self, holder: BlockHolder, column: int) -> None:
        self._unsorted.append((holder, column))

    def of(self, content: Content, column: int, block_size: int) -> Iterable[BlockHolder]:
        """List those who have claimed this column of `content`. They may differ from it in earlier ones."""
        for holder, claimed in self._unsorted:
            self._by_key.setdefault(_claim_key(holder, claimed, block_size), []).append(holder)
        self._unsorted.clear()
        return self._by_key.get(_claim_key(content, column, block_size), ())

    def find_claimant(self, content: Content, column: int, block_size: int) -> BlockHolder | None:
        """Find a holder that is filling this column of `content`, and will publish it."""
        for holder in self.of(content, column, block_size):
            if holder.num_planned > column * block_size and holder.will_publish(content, (column + 1) * block_size):
                return holder
        return None


def _claim_key(content: Content, column: int, block_size: int) -> tuple[bytes, int, bytes]:
    return content.scope.key, column, content.key(column * block_size, (column + 1) * block_size)


class CopyOnWrite(NamedTuple):
    """A column that a step copies before it writes. The step holds the sources, so that an abort can put them back."""

    column: int
    sources: BlockTable


class OpenStep:
    """The manager's record of one step, in which `batch.states[i]` computes the positions [starts[i], ends[i])."""

    __slots__ = (
        "_appended", "_lengths", "admitted", "batch", "claims", "columns_before", "copies", "earlier", "ends", "forks",
        "origins", "starts", "states", "status",
    )  # fmt: skip

    def __init__(self, batch: Batch, starts: Longs, ends: Longs) -> None:
        self.batch = batch
        self.starts = starts
        self.ends = ends
        self.status = "open"
        # A step in which nothing runs holds no other up, so it is not listed as open. These mark its turn.
        self.earlier: list[OpenStep] | None = None
        self.admitted: dict[SequenceState, int] = {}  # Those that held nothing before, with their lengths.
        self.copies: dict[SequenceState, CopyOnWrite] = {}
        self.forks: dict[SequenceState, Range] = {}  # Those made since it was planned, which share its outcome.
        self.origins: dict[SequenceState, SequenceState] = {}  # For each fork, the one of `batch` that it comes from.
        self.columns_before: dict[SequenceState, int] | None = None  # With `stable_ids`, of those that it has grown.
        self.claims: Claims | None = None
        self.states: StepStates | None = None
        self._appended: tuple[Batch, Longs] | None = None
        self._lengths: dict[SequenceState, int] = {}

    def __contains__(self, holder: BlockHolder) -> bool:
        return holder in self.batch.list_indices or holder in self.forks

    def has_any(self, states: list[SequenceState]) -> bool:
        return not (self.batch.list_indices.keys().isdisjoint(states) and self.forks.keys().isdisjoint(states))

    def range_of(self, state: SequenceState) -> Range:
        if state in self.forks:
            return self.forks[state]
        list_index = self.batch.list_indices[state]
        return self.starts[list_index], self.ends[list_index]

    def ranges(self) -> Iterator[tuple[SequenceState, Range]]:
        yield from zip(self.batch.states, zip(self.starts, self.ends))
        yield from self.forks.items()

    def copy_pairs(self) -> list[tuple[int, int]]:
        """List the source and the destination of each block that it copies."""
        return [
            pair
            for state, (column, sources) in self.copies.items()
            for pair in zip(sources.ids, state.table.ids_of(column, column + 1))
        ]

    def clip(self, state: SequenceState, length: int) -> None:
        """Forget this step's part in the KV of `state` from position `length` on."""
        if state in self:
            start, end = self.range_of(state)
            start, end = min(start, length), min(end, length)
            if state in self.forks:
                self.forks[state] = start, end
            else:
                list_index = self.batch.list_indices[state]
                self.starts[list_index], self.ends[list_index] = start, end

    def forget_append(self, state: SequenceState, length: int) -> None:
        """`state` has been truncated, perhaps by the token that this step gave it."""
        if self.lengths_before_append().get(state, -1) >= length:
            del self._lengths[state]

    def outdated_by_truncation(self, state: SequenceState, length: int) -> Iterator[tuple[SequenceState, int]]:
        """With a key look-ahead, yield who must compute again if `state` is cut to `length`, and from where.

        Only the token that replaces a rejected draft is known to the device while the step runs.
        """
        start, end = self.range_of(state)
        is_rejection = state not in self.forks and length < end and state.is_draft(length)
        if start < length <= end and not is_rejection:
            yield state, length - 1
        for fork, (first, last) in self.forks.items():
            if self.origins[fork] is state and length <= last and first < last:
                yield fork, max(first, length - 1)

    def append_sampled(self, batch: Batch, tokens: Ints) -> None:
        self._appended = batch, batch.append(tokens)
        if not self.batch.is_current:
            for state in batch.states:
                if not state.is_admitted:  # It was preempted since, and may be in the wait queue.
                    state.tokens_changed()

    def lengths_before_append(self) -> dict[SequenceState, int]:
        """Return what an abort cuts each sequence back to. It is built late, because most steps commit undisturbed."""
        if self._appended is not None:
            (batch, lengths), self._appended = self._appended, None
            self._lengths = dict(zip(batch.states, lengths))
        return self._lengths


class Deferred:
    """A release that waits for `steps` to end: of `blocks` that `state` gave up, or (`None`) of the closed `state`."""

    __slots__ = ("blocks", "state", "steps")

    def __init__(self, steps: list[OpenStep], state: SequenceState, blocks: Ints | None) -> None:
        self.steps, self.state, self.blocks = steps, state, blocks


class OpenSteps:
    def __init__(self) -> None:
        self.steps: list[OpenStep] = []  # The oldest first.
        self.deferred: list[Deferred] = []

    def containing(self, holder: BlockHolder) -> list[OpenStep]:
        return [step for step in self.steps if holder in step]

    def may_edit(self, state: SequenceState) -> bool:
        """Whether one of them can still add or drop tokens of `state`, which holds nothing."""
        is_appended_to = any(state in step.lengths_before_append() for step in self.steps)
        return is_appended_to or len(self.with_predecessors(state)) > 1

    def defer(self, holder: BlockHolder, blocks: Ints | None) -> bool:
        """Put a release off until the steps that `holder` is in have ended. Return whether there are any."""
        if steps := self.steps and self.containing(holder):
            assert isinstance(holder, SequenceState)
            self.deferred.append(Deferred(steps, holder, blocks))
        return bool(steps)

    def with_predecessors(self, state: SequenceState) -> list[SequenceState]:
        """List the states that its request had before preemptions and that are still in open steps, then `state`."""
        closed = self.closed() if state.request.was_preempted else []
        return [old for old in closed if old.request is state.request] + [state]

    def closed(self) -> list[SequenceState]:
        """List the states that are closed, and hold their blocks until these steps end."""
        return [entry.state for entry in self.deferred if entry.blocks is None]
