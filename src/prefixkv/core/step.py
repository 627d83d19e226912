"""`Step`: the host's handle on one planned forward pass."""

from __future__ import annotations

import warnings
from array import array
from collections.abc import Collection, Iterable
from itertools import compress
from types import TracebackType
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from prefixkv._checks import describe, is_ordered
from prefixkv.core.arrays.ints import Ints
from prefixkv.core.scheduling.batch import Batch
from prefixkv.core.scheduling.drafts import Verdict, read_drafts
from prefixkv.core.scheduling.layout import Layout, StateWork
from prefixkv.core.scheduling.lifecycle import Lifecycle
from prefixkv.core.scheduling.scheduler import Outcome
from prefixkv.core.sequence import Sequence
from prefixkv.core.values.tokens import TokensLike, read_one_or_more
from prefixkv.errors import InvalidTypeError, InvalidValueError, StateError

_Item = TypeVar("_Item")


class Step:
    """What a plan or a builder decided, for S sequences and T tokens. The arrays are those of its `layout`.

    Leaving a `with` commits it; an exception aborts it, as does a commit that is refused there. The host runs `copies`,
    and then in each layer writes all of the step's K and V before it attends. If it is dropped while open, it raises a
    `ResourceWarning`, and the next `plan` or commit aborts it. A step in which nothing runs holds no other up, and need
    not be ended.
    """

    __slots__ = (
        "_appended", "_committed", "_lifecycle", "_open_step", "_resolved", "layout", "preempted", "ready", "sequences",
        "starved", "waiting",
    )  # fmt: skip

    sequences: list[Sequence]
    """Those that run, in the order in which they were passed."""
    ready: list[Sequence]
    """Those whose last token is in this step, so that a next one can be sampled."""
    starved: list[Sequence]
    """Those that lacked blocks. Without `preempt=True`, it is for the host to preempt or close one that holds some."""
    waiting: list[Sequence]
    """Those that wait for work under way: a prefix that another is computing, a transfer, or blocks to come back."""
    preempted: list[Sequence]
    """Those that `plan(preempt=True)` took blocks from, in the order of the list. An abort does not undo that."""
    layout: Layout
    """All of the arrays, as a picklable value."""

    def __init__(self, lifecycle: Lifecycle, outcome: Outcome) -> None:
        self._open_step, self.layout, self.sequences, self.ready, self.starved, self.waiting, self.preempted = outcome
        self._lifecycle = lifecycle
        self._appended = self._resolved = self._committed = False

    @property
    def token_ids(self) -> NDArray[np.int64]:
        """`[T]`: the tokens to compute, packed in the order of `sequences`. Unresolved ones are 0."""
        return self.layout.token_ids

    @property
    def positions(self) -> NDArray[np.int64]:
        """`[T]`: each token's position in its sequence."""
        return self.layout.positions

    @property
    def query_start(self) -> NDArray[np.int32]:
        """`[S + 1]`: sequence i has rows `query_start[i]` to `query_start[i + 1]`."""
        return self.layout.query_start

    @property
    def seq_lens(self) -> NDArray[np.int32]:
        """`[S]`: each sequence's length, this step's tokens included."""
        return self.layout.seq_lens

    @property
    def logit_rows(self) -> NDArray[np.int64]:
        """For each of `ready`, the row of its last token."""
        return self.layout.logit_rows

    @property
    def copies(self) -> NDArray[np.int64]:
        """`[n, 2]`: whole blocks to copy (source, destination) before any write."""
        return self.layout.copies

    @property
    def seq_indices(self) -> NDArray[np.int32] | None:
        """`[S]`: each sequence's index, or `None` without `max_running`."""
        return self.layout.seq_indices

    @property
    def states(self) -> StateWork:
        """The `saves`, `copies`, `zeros` and `loads` of recurrent states to run, in that order, before the forward."""
        return self.layout.states

    def slots(self, group: int = 0) -> NDArray[np.int64]:
        """`[T]`: where to write each token's K and V, as `block * block_size + offset`."""
        return self.layout.slots(group)

    def block_tables(self, group: int = 0) -> NDArray[np.int32]:
        """`[S, width]`, as flash-attn takes it. Entries that the step does not use mean nothing."""
        return self.layout.block_tables(group)

    def lookahead_slots(self, group: int = 0) -> NDArray[np.int64]:
        """`[S, lookahead]`: the slots of the positions that follow each sequence's tokens, for a drafter's KV."""
        return self.layout.lookahead_slots(group)

    def table_changes(self, group: int = 0) -> NDArray[np.int64]:
        """`[n, 3]`: (index, column, block) to write into a worker's own table. It needs `max_running`."""
        return self.layout.table_changes(group)

    def csr(self, group: int = 0) -> tuple[NDArray[np.int32], NDArray[np.int32], NDArray[np.int32]]:
        """The tables as FlashInfer takes them: `indptr[S + 1]`, `indices` and `last_page_len[S]`."""
        return self.layout.csr(group)

    def append(self, tokens: TokensLike) -> None:
        """Add one token to each of `ready`. Those closed since are skipped, and their tokens may be left out.

        Raises `InvalidValueError` for the wrong number of tokens, and `StateError` the second time.
        """
        ids = read_one_or_more(tokens)
        if self._appended or not self._lifecycle.append_to_all(self._open_step, ids, len(self.ready)):
            self._check_may_append()
            self._append(ids)
        self._appended = True

    def append_unknown(self) -> None:
        """Do as `append` does, with tokens whose ids are still on the device."""
        self._check_may_append()
        for state in self._append(array("I", (0,)) * len(self.ready)).states:
            state.mark_last_unknown()

    def resolve(self, tokens: TokensLike) -> None:
        """Give the id of the oldest unknown token of each of `ready`, before or after the commit. Skips as `append`.

        That token is a draft, if there are unknown ones: then use the sequence's own `resolve`.
        Raises `InvalidValueError` if one has no unknown token, and `StateError` the second time or after an abort.
        """
        if self._resolved or self._open_step.status == "aborted":
            raise StateError("the step was resolved or aborted already: give further ids with Sequence.resolve")
        ids, sequences = self._of_open(read_one_or_more(tokens), "a token"), self._open_ready()[0]
        if not all(sequence._state.unknown_positions for sequence in sequences):
            raise InvalidValueError("a ready sequence has no unknown token: resolve follows append_unknown")
        self._resolved = True
        for sequence, token in zip(sequences, ids):
            self._lifecycle.resolve(sequence._state, array("I", (token,)))

    def accept(self, counts: Iterable[int], tokens: TokensLike, drafts: Iterable[TokensLike] | None = None) -> None:
        """For each of `ready`: keep `counts[i]` of its drafts, append `tokens[i]`, and then the new `drafts[i]`.

        `drafts` is a 2-D array or a list of lists. This takes the place of `append`, and skips as that does. Raises
        `InvalidValueError` for a count above the number of drafts, and `StateError` if a sequence has gone on since.
        """
        self._check_may_append()
        step, lifecycle = self._open_step, self._lifecycle
        sequences, batch = self._open_ready()
        ids = array("I", self._of_open(read_one_or_more(tokens), "a token"))
        kept = self._of_open(_read_list("counts", counts), "a count")
        rows = None if drafts is None else self._of_open(_read_list("drafts", drafts), "drafts")
        verdict = Verdict(lifecycle, step, batch, kept, self.layout.seq_lens)
        if rows is not None:
            new, bounds = read_drafts(rows, verdict.lengths)
        for at in verdict.drop_rejected():
            sequences[at]._state = lifecycle.truncate(sequences[at]._state, verdict.lengths[at])
        batch = self._append(ids)
        if rows is not None:
            batch.append_drafts(new, bounds)

    def commit(self) -> None:
        """Declare the step's KV written, which publishes the blocks that it filled.

        Raises `StateError` if the step has ended, or an earlier one is still open.
        """
        if not self._lifecycle.commit(self._open_step):
            self._check_open("commit")
            raise StateError("steps commit in plan order: commit or abort the earlier open step first")
        self._committed = True  # Faster to read than the status, which is a field of compiled code.

    def abort(self) -> None:
        """Return the step's tokens to pending, and drop what `append` added. Later open steps are aborted too.

        With recurrent state, its sequences go back to their best checkpoints. Safe twice. Raises `StateError` if the
        step has committed.
        """
        step = self._open_step
        if step.status != "aborted":
            self._check_open("abort")
            steps = self._lifecycle.open_steps.steps
            first = step if step.earlier is None else next((s for s in steps if s not in step.earlier), None)
            if first is not None:
                self._lifecycle.abort(first)
            elif self._lifecycle.builder is not None:
                self._lifecycle.builder.abort()
            step.status = "aborted"

    def __enter__(self) -> Step:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            if kind is None and self._open_step.status == "open":
                self.commit()
        finally:
            # Also if the commit was refused: nobody is left to end it.
            if not self._committed and self._open_step.status == "open":
                self.abort()

    def __del__(self) -> None:
        if not self._committed and self._open_step.status == "open" and self._open_step.earlier is None:
            self._lifecycle.abandoned_steps.append(self._open_step)
            warnings.warn("a step was dropped without commit() or abort(), and will be aborted", ResourceWarning, 2)

    def __reduce__(self) -> str:
        raise StateError("a Step belongs to its manager and cannot be copied or pickled: send its layout")

    def __repr__(self) -> str:
        work = f"{len(self.sequences)} sequences, {len(self.token_ids)} tokens"
        return f"<Step: {work}, {len(self.starved)} starved, {len(self.waiting)} waiting, {self._open_step.status}>"

    def _check_open(self, action: str) -> None:
        if self._open_step.status != "open":
            raise StateError(f"cannot {action} a step that is {self._open_step.status}: plan a new one")

    def _check_may_append(self) -> None:
        if self._appended or self._open_step.status != "open":
            self._check_open("append to")
            raise StateError("step.append was called already: add further tokens with Sequence.append")

    def _append(self, ids: Ints) -> Batch:
        """Return those that got a token."""
        batch = self._open_ready()[1]
        if len(ids) != len(batch.states):
            ids = array("I", self._of_open(ids, "a token"))
        self._appended = True
        self._lifecycle.append_sampled(self._open_step, batch, ids)
        return batch

    def _open_ready(self) -> tuple[list[Sequence], Batch]:
        batch = self._open_step.batch
        if batch.is_current and len(self.ready) == len(batch.states):
            return self.ready, batch
        sequences = [sequence for sequence in self.ready if not sequence._state.is_closed]
        return sequences, Batch(self._lifecycle.holders.rows, [sequence._state for sequence in sequences])

    def _of_open(self, items: Collection[_Item], what: str) -> Collection[_Item]:
        """Take an item for each of `ready`, or for each that is open, and return those of the latter."""
        if self._open_step.batch.is_current and len(items) == len(self.ready):
            return items
        is_open = [not sequence._state.is_closed for sequence in self.ready]
        if len(items) == len(is_open):
            return list(compress(items, is_open))
        if len(items) != sum(is_open):
            raise InvalidValueError(f"the step needs {what} for each of {len(is_open)} ready, not {len(items)}")
        return items


def _read_list(name: str, items: Any) -> list[Any]:
    if type(items) is not list and not is_ordered(items):
        raise InvalidTypeError(f"{name} needs an entry for each ready sequence, not {describe(items)}")
    return list(items.tolist() if hasattr(items, "tolist") else items)
