"""`Sequence`: the host's handle on one request."""

from __future__ import annotations

import warnings
from array import array

import numpy as np
from numpy.typing import NDArray

from prefixkv._checks import check_int, check_type, describe
from prefixkv.core.scheduling.admission import sequence_cost
from prefixkv.core.scheduling.layout import check_group
from prefixkv.core.scheduling.lifecycle import Lifecycle
from prefixkv.core.scheduling.state import SequenceState
from prefixkv.core.values.content import spans_within
from prefixkv.core.values.tokens import MAX_TOKENS, TokensLike, check_length, read_one_or_more
from prefixkv.errors import InvalidTypeError, InvalidValueError, StateError


class Sequence:
    """A prompt and what has been generated after it, from `BlockManager.open`. It closes on leaving a `with`.

    Once it is closed it can still be read, and calls that would change it raise `StateError`. If it is dropped
    without `close()`, it raises a `ResourceWarning`, and its blocks come back at the next `plan` or `stats`. But those
    of a transfer come back only through `received`.
    """

    __slots__ = ("__weakref__", "_lifecycle", "_receiver", "_state")

    def __init__(self, lifecycle: Lifecycle, state: SequenceState) -> None:
        self._lifecycle = lifecycle
        self._state = state
        self._receiver: SequenceState | None = None  # From `receive` to `received`. A preemption replaces `_state`.

    def __len__(self) -> int:
        return len(self._state.tokens)

    @property
    def tokens(self) -> NDArray[np.int32]:
        """A copy of all its token ids, int32. Unresolved ones are 0."""
        return np.frombuffer(self._state.tokens[:], np.int32)

    @property
    def closed(self) -> bool:
        """Whether `close()` has been called."""
        return self._state.is_closed

    @property
    def num_computed(self) -> int:
        """The tokens whose KV is written, by a hit or a committed step."""
        return self._state.computed_at_close if self._state.is_closed else self._state.num_computed

    @property
    def num_pending(self) -> int:
        """The tokens that are neither computed nor in an open step."""
        state = self._state
        return 0 if state.is_closed else len(state.tokens) - state.num_planned

    @property
    def num_unknown(self) -> int:
        """The tokens from `append_unknown` that have yet to be resolved."""
        return len(self._state.unknown_positions)

    @property
    def num_blocks(self) -> int:
        """The blocks that it holds, over all groups, shared ones included."""
        return 0 if self._state.is_closed else self._state.num_blocks

    @property
    def num_cached(self) -> int:
        """The prompt tokens that were reused. Known once it is planned, and fixed by its first committed step."""
        request = self._state.request
        return min(self._state.hit_length, request.prompt_length) if request.num_cached is None else request.num_cached

    @property
    def index(self) -> int | None:
        """With `max_running`, its index, from its first step until it holds nothing again. Otherwise `None`."""
        return None if self._state.is_closed else self._state.index

    @property
    def next_resume_point(self) -> int | None:
        """With recurrent state, the next position among its pending tokens at which a step should end, if any.

        `plan` ends its chunk there, unless that would split drafts. With the builder, that is for the host to do.
        """
        state, tree = self._state, self._state.holders.tree
        if state.is_closed or not tree.groups.recurrent:
            return None
        if state.is_admitted:
            return state.next_checkpoint_position(state.placement, state.num_planned)
        match = sequence_cost(state, 0, self._lifecycle.lookahead).match
        return state.next_checkpoint_position(state.placement_after(match), match.num_tokens)

    @property
    def receiving(self) -> range | None:
        """The positions whose KV is awaited, while `block_ids` has the blocks for them. A hit can leave none.

        It is `None` before a plan has let it in, and after `received`, `preempt` or `close`.
        """
        state = self._state
        if state.is_closed or not state.is_receiving:
            return None
        return range(state.num_computed, max(state.num_computed, state.num_to_receive))

    def block_ids(self, group: int = 0) -> NDArray[np.int32]:
        """A copy of its table in one layer group: a block for each `block_size` positions, and -1 for holes."""
        table = self._state.table
        group = check_group(group, table.groups.count)
        return np.frombuffer(table.group(group, 0, 0 if self._state.is_closed else None), np.int32)

    def append(self, tokens: TokensLike, draft: bool = False) -> None:
        """Add one token id or several. Drafts are planned whole, with the token before them, or not at all.

        Raises `InvalidTypeError` or `InvalidValueError` for bad ids, or past 2**24 tokens.
        """
        state, ids = self._open_state(), read_one_or_more(tokens)
        check_type("draft", draft, bool)
        check_length(len(state.tokens) + len(ids))
        self._lifecycle.append(state, ids, draft)

    def append_unknown(self, n: int = 1, draft: bool = False) -> None:
        """Add `n` tokens whose ids are still on the device, to plan a step ahead.

        They are 0 in `token_ids`, and the host feeds the real ids itself. Nothing from the first unresolved token
        on is published.
        """
        state, n = self._open_state(), check_int("n", n, 0, MAX_TOKENS)
        check_type("draft", draft, bool)
        check_length(len(state.tokens) + n)
        self._lifecycle.append(state, array("I", (0,)) * n, draft, unknown=True)

    def resolve(self, tokens: TokensLike) -> None:
        """Give the ids of the oldest unknown tokens. Raises `InvalidValueError` if there are fewer of those."""
        state, ids = self._open_state(), read_one_or_more(tokens)
        if len(ids) > (num_unknown := len(state.unknown_positions)):
            raise InvalidValueError(f"resolve got {len(ids)} tokens, but only {num_unknown} are unknown")
        self._lifecycle.resolve(state, ids)

    def truncate(self, length: int) -> None:
        """Drop the tokens from `length` on. Do it inside the step to keep rejected drafts from being published.

        Going back to where it has released the blocks of a window or chunk also preempts. So does dropping tokens that
        have entered a recurrent state, but for rejected drafts with `draft_states`. Raises `InvalidValueError` for a
        length below 1, past the end, or inside an atomic span.
        """
        state = self._idle_state("truncate")
        length = check_int("length", length, 1, len(state.tokens))
        for span in spans_within(state.spans, length, length):
            if span.atomic:
                raise InvalidValueError(f"length {length} is inside the atomic span [{span.start}, {span.end})")
        if length < len(state.tokens):
            self._state = self._lifecycle.truncate(state, length)

    def fork(self) -> Sequence:
        """A sequence with the same tokens and blocks. Inside a step, it shares that step's outcome."""
        return Sequence(self._lifecycle, self._lifecycle.fork(self._idle_state("fork")))

    def receive(self, n: int) -> None:
        """Say that another engine will send the KV of its first `n` tokens. It must hold nothing.

        The plan that lets it in gives it blocks for what its hit lacks, and it waits until `received`. Start the
        transfer once `receiving` is set, and earlier steps and spills are done. Raises `StateError` with recurrent
        layers, and `InvalidValueError` unless the tokens are known.
        """
        state, lifecycle = self._open_state(), self._lifecycle
        n = check_int("n, a number of known tokens,", n, 1, state.num_known)
        if lifecycle.states is not None:
            raise StateError("receive takes KV alone, and this manager's sequences also need a recurrent state")
        if self._receiver is not None:
            raise StateError("the sequence awaits a transfer already: end that with received()")
        if state.is_admitted:
            raise StateError("receive is for a sequence that holds nothing: call it before the first plan, or preempt")
        if lifecycle.open_steps.may_edit(state):
            raise StateError("an open step may still change the sequence's tokens: end that step first")
        state.expect(n)
        self._receiver = state

    def received(self, count: int) -> None:
        """End the transfer: the first `count` tokens have their KV, and nothing more will be written.

        What arrived is published, and the rest is computed. Pass 0 if it failed or never began. Call it even after
        `close` or `preempt`, since the blocks stay held until then. Raises `StateError` if no transfer is awaited.
        """
        if (state := self._receiver) is None:
            raise StateError("the sequence awaits no transfer: received() follows receive(), once")
        count = check_int("count", count, 0, state.num_to_receive)
        if state.is_receiving:
            self._lifecycle.received(state, count)
        elif count:
            raise StateError("no plan has given the sequence blocks, so nothing can have arrived: pass 0 to cancel")
        state.expect(0)
        self._receiver = None

    def preempt(self) -> None:
        """Give its blocks back and keep its tokens. The next `plan` matches it afresh."""
        self._state = self._lifecycle.preempt(self._open_state())

    def close(self) -> None:
        """Finish or abort. Safe twice, and inside an open step, whose blocks stay held until it ends."""
        if not self._state.is_closed:
            self._lifecycle.close(self._state)

    def __enter__(self) -> Sequence:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        if self._receiver is not None and self._receiver.is_receiving:
            warnings.warn("a sequence was dropped without received(), so its blocks stay held", ResourceWarning, 2)
        if not self._state.is_closed:
            # The collector can run inside a call to the manager, or on another thread, so only leave a note.
            self._lifecycle.abandoned.append(self._state)
            warnings.warn(f"a sequence of {len(self)} tokens was dropped without close()", ResourceWarning, 2)

    def __reduce__(self) -> str:
        raise StateError("a Sequence belongs to its manager and cannot be copied or pickled: use fork()")

    def __repr__(self) -> str:
        if self.closed:
            return f"<Sequence: {len(self)} tokens, closed>"
        progress = f"{self.num_computed} computed, {self.num_pending} pending"
        return f"<Sequence: {len(self)} tokens, {progress}, {self.num_blocks} blocks>"

    def _open_state(self) -> SequenceState:
        if self._state.is_closed:
            raise StateError("the sequence is closed: open a new one")
        return self._state

    def _idle_state(self, action: str) -> SequenceState:
        state = self._open_state()
        if state.num_to_receive:
            raise StateError(f"cannot {action} a sequence that awaits a transfer: call received() first")
        if state in self._lifecycle.holders.added:
            raise StateError(f"cannot {action} a sequence that is in an open builder: remove it, or finish first")
        return state


def state_of(sequence: Sequence, lifecycle: Lifecycle) -> SequenceState:
    """Raise unless it is an open sequence of this manager."""
    if not isinstance(sequence, Sequence):
        raise InvalidTypeError(f"expected a sequence from open(), not {describe(sequence)}")
    if sequence._lifecycle is not lifecycle:
        raise InvalidValueError("the sequence belongs to another manager")
    return sequence._open_state()
