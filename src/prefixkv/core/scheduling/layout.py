"""A step's arrays."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, fields
from functools import lru_cache
from itertools import chain
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from prefixkv._checks import check_int, describe, is_ordered
from prefixkv.core.arrays.step_loops import find_slots
from prefixkv.core.cache.kinds import Kinds, Windows, as_windows, kind_of
from prefixkv.core.scheduling.sharing import SharedPrefixes, find_shared_prefixes
from prefixkv.errors import InvalidTypeError, InvalidValueError, StateError

_FEW_ENTRIES = 256  # Tables up to this size are pickled as they are.

Indices = NDArray[np.intp]


@dataclass(frozen=True, eq=False)
class StateWork:
    """What to do to recurrent states before a step's forward, in the order of the fields. A checkpoint has k blocks."""

    saves: NDArray[np.int64]
    """`[n, 1 + k]`: an index, and the blocks to write its working state into."""
    copies: NDArray[np.int64]
    """`[n, 2]`: an index to copy the working state from, and one to copy it to. No index is both."""
    zeros: NDArray[np.int64]
    """`[n]`: the indices whose working state becomes that of an empty sequence."""
    loads: NDArray[np.int64]
    """`[n, 1 + k]`: an index, and the blocks to read its working state from."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        width = self.saves.shape[1]
        return (no_state_work, (width - 1,)) if self is no_state_work(width - 1) else super().__reduce_ex__(protocol)


@lru_cache(None)
def no_state_work(checkpoint_blocks: int) -> StateWork:
    """Most steps have none, so they share one value, which also pickles in a few bytes."""
    width = 1 + checkpoint_blocks
    return StateWork(*(np.empty(shape, np.int64) for shape in ((0, width), (0, 2), (0,), (0, width))))


@dataclass(slots=True, eq=False, repr=False)
class Layout:
    """All that a worker needs to run a step of S sequences and T tokens. Picklable; refers to no manager.

    Treat the arrays as read-only. Methods raise `InvalidValueError` for a group that does not exist.
    """

    block_size: int
    """Tokens per block."""
    windows: tuple[int | None, ...]
    """Each layer group's window. Reading it raises `StateError` if that cannot express `groups`."""
    token_ids: NDArray[np.int64]
    """`[T]`: the tokens to compute, packed in the order of the sequences. Unresolved ones are 0."""
    positions: NDArray[np.int64]
    """`[T]`: each token's position in its sequence."""
    query_start: NDArray[np.int32]
    """`[S + 1]`: sequence i has rows `query_start[i]` to `query_start[i + 1]`."""
    seq_lens: NDArray[np.int32]
    """`[S]`: each sequence's length, this step's tokens included."""
    logit_rows: NDArray[np.int64]
    """For each ready sequence, the row of its last token."""
    copies: NDArray[np.int64]
    """`[n, 2]`: whole blocks to copy (source, destination) before any write."""
    _tables: NDArray[np.int32]
    groups: Kinds = ()
    """Each layer group's kind."""
    seq_indices: NDArray[np.int32] | None = None
    """`[S]`: each sequence's index, or `None` without `max_running`."""
    states: StateWork = no_state_work(0)  # noqa: RUF009
    """The work on recurrent states to run before the forward."""
    lookahead: int = 0
    """How many slots each sequence has in the tables after its tokens."""
    _sent_and_released: NDArray[np.int64] | None = None  # `[2, S]`: `num_sent` and `released_position`.

    @property
    def num_groups(self) -> int:
        """The number of layer groups."""
        return len(self._tables)

    def block_tables(self, group: int = 0) -> NDArray[np.int32]:
        """`[S, width]`: column j is positions `[j * block_size, (j + 1) * block_size)`.

        Entries that the step neither reads nor writes mean nothing. They hold 0 unless the sequence has that block.
        """
        if type(group) is not int or not 0 <= group < len(self._tables):
            group = check_group(group, len(self._tables))
        table: NDArray[np.int32] = self._tables[group]
        return table

    def slots(self, group: int = 0) -> NDArray[np.int64]:
        """`[T]`: where to write each token's K and V, as `block * block_size + offset`."""
        if type(group) is not int or not 0 <= group < len(self._tables):
            group = check_group(group, len(self._tables))
        slots: NDArray[np.int64] = find_slots(self._tables, group, self.positions, self.query_start, self.block_size)
        return slots

    def lookahead_slots(self, group: int = 0) -> NDArray[np.int64]:
        """`[S, lookahead]`: the slots of the positions that follow each sequence's tokens, for a drafter's KV."""
        columns, offsets = np.divmod(self.seq_lens[:, None] + np.arange(self.lookahead), self.block_size)
        blocks = np.take_along_axis(self.block_tables(group), columns, 1).astype(np.int64)
        slots: NDArray[np.int64] = blocks * self.block_size + offsets
        return slots

    def table_changes(self, group: int = 0) -> NDArray[np.int64]:
        """`[n, 3]`: what to write into a worker's own table, as (index, column, block), with no entry twice.

        After those of all earlier steps, aborted ones or not, they make every entry right that the step uses.
        Raises `StateError` without `max_running`.
        """
        tables, size = self.block_tables(group), self.block_size
        if self.seq_indices is None or self._sent_and_released is None:
            raise StateError("table_changes names each sequence by its index: pass max_running to the manager")
        sent, released = self._sent_and_released
        firsts = np.maximum(-(-sent // size), self.groups[group].first_position(released) // size)
        counts = np.maximum(0, -(-(self.seq_lens + self.lookahead) // size) - firsts)
        rows = np.arange(len(counts)).repeat(counts)
        columns = np.arange(len(rows)) + (firsts + counts - counts.cumsum())[rows]
        return np.stack([self.seq_indices[rows], columns, tables[rows, columns]], axis=1, dtype=np.int64)

    def csr(self, group: int = 0) -> tuple[NDArray[np.int32], NDArray[np.int32], NDArray[np.int32]]:
        """The tables as FlashInfer takes them: `indptr[S + 1]`, `indices` and `last_page_len[S]`."""
        tables = self.block_tables(group)
        full, rest = np.divmod(self.seq_lens - 1, self.block_size)
        indptr = np.zeros(len(tables) + 1, np.int32)
        np.cumsum(full + 1, out=indptr[1:])
        return indptr, tables[np.arange(tables.shape[1]) <= full[:, None]], (rest + 1).astype(np.int32)

    def shared_prefixes(self, group: int = 0) -> SharedPrefixes:
        """Which decoding sequences begin with the same blocks, for `paged_attention`.

        A sequence that no longer reads its first block shares nothing.
        """
        tables, seq_lens = self.block_tables(group), self.seq_lens
        # A layout that a host has built or stored may have `windows` alone.
        kind = self.groups[group] if isinstance(self, _LayoutWithoutWindows) else kind_of(self.windows[group])
        seq_lens = np.where(kind.first_position(seq_lens - 1) < self.block_size, seq_lens, 0)
        return find_shared_prefixes(tables, self.query_start, seq_lens, self.block_size)

    def split(self, parts: Iterable[Iterable[int]]) -> list[Layout]:
        """A layout for each list of sequence indices, to run one step as several forward passes.

        Run them in order, since the first has all of the step's `copies` and `states`. Raises `InvalidValueError`
        unless each sequence is in exactly one part.
        """
        if not is_ordered(parts) or not all(map(is_ordered, parts := list(parts))):
            raise InvalidTypeError(f"split takes lists of sequence indices, as in [[0, 2], [1]], not {describe(parts)}")
        indices = [[check_int("a sequence's index", index, 0) for index in part] for part in parts]
        if sorted(chain.from_iterable(indices)) != list(range(len(self.seq_lens))):
            raise InvalidValueError(
                f"split needs each of the step's {len(self.seq_lens)} sequences in exactly one part"
            )
        return [self._select(np.array(part, np.intp), is_first=not at) for at, part in enumerate(indices)]

    def _select(self, part: NDArray[np.intp], is_first: bool) -> Layout:
        counts = np.diff(self.query_start)[part]
        query_start = np.concatenate([[0], counts.cumsum()]).astype(np.int32)
        rows = np.arange(query_start[-1]) + (self.query_start[part] - query_start[:-1]).repeat(counts)
        layout = copy(self)
        if self._sent_and_released is not None:
            layout._sent_and_released = self._sent_and_released[:, part]
        layout.token_ids, layout.positions = self.token_ids[rows], self.positions[rows]
        layout.query_start, layout.seq_lens = query_start, self.seq_lens[part]
        layout.logit_rows = np.isin(rows, self.logit_rows).nonzero()[0].astype(np.int64)
        layout.copies, layout._tables = self.copies if is_first else self.copies[:0], self._tables.take(part, axis=1)
        layout.seq_indices = None if self.seq_indices is None else self.seq_indices[part]
        layout.states = self.states if is_first else no_state_work(self.states.saves.shape[1] - 1)
        return layout

    def _arguments(self) -> list[Any]:
        return [getattr(self, each.name) for each in fields(self)]

    def __copy__(self) -> Layout:
        return type(self)(*self._arguments())

    def __reduce__(self) -> tuple[Any, ...]:
        """One long sequence makes the tables mostly padding, so only their stretches of blocks are sent."""
        tables = self._tables if self._tables.size <= _FEW_ENTRIES else _Unpadded(self._tables)
        return type(self), tuple([tables if each is self._tables else each for each in self._arguments()])

    def __repr__(self) -> str:
        return f"<Layout: {len(self.seq_lens)} sequences, {len(self.token_ids)} tokens>"


class _LayoutWithoutWindows(Layout):
    """A subclass, so that `windows` stays a plain field of every layout that has them."""

    __slots__ = ()
    windows = property(lambda self: as_windows(self.groups), lambda self, windows: None)

    def _arguments(self) -> list[Any]:
        return [() if each.name == "windows" else getattr(self, each.name) for each in fields(self)]


class _Unpadded:
    """Pickles as the stretches of an array that are not 0, and unpickles as the array."""

    def __init__(self, tables: NDArray[np.int32]) -> None:
        self._tables = tables

    def __reduce__(self) -> tuple[Any, ...]:
        flat = self._tables.ravel()
        places = (flat != 0).nonzero()[0]
        firsts = (np.diff(places, prepend=-2) > 1).nonzero()[0]
        return _pad, (self._tables.shape, flat[places], places[firsts], np.diff(firsts, append=len(places)))


def _pad(shape: tuple[int, ...], blocks: NDArray[np.int32], starts: Indices, lengths: Indices) -> NDArray[np.int32]:
    tables = np.zeros(shape, blocks.dtype)
    tables.ravel()[np.arange(len(blocks)) + (starts + lengths - lengths.cumsum()).repeat(lengths)] = blocks
    return tables


def check_group(group: int, num_groups: int) -> int:
    if not num_groups:
        raise InvalidValueError("the manager has no layer groups, so there are no block tables or slots")
    return check_int("group", group, 0, num_groups - 1)


def layout_class(kinds: Kinds) -> tuple[type[Layout], Windows]:
    """Return the class of the layouts for these groups, and what to pass as their `windows`."""
    with suppress(StateError):
        return Layout, as_windows(kinds)
    return _LayoutWithoutWindows, ()
