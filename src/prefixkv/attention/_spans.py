"""Reads a step's tables on the host and refuses any that point outside the cache or the queries."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from prefixkv.attention.backend import Cache, Queries
from prefixkv.core.scheduling.sharing import LENGTH, MEMBER, SharedPrefixes
from prefixkv.errors import InvalidValueError


class Span(NamedTuple):
    """A sequence that is not padding. Rows `[row, row + queries)` together see keys `[first_key, end_key)`."""

    sequence: int
    row: int
    queries: int
    first_key: int
    end_key: int

    @property
    def rows(self) -> slice:
        return slice(self.row, self.row + self.queries)


class HostTables(NamedTuple):
    """A checked copy of a step's tables. The last three have an item per row of `q`; padding sees no key."""

    blocks: NDArray[np.int64]
    spans: list[Span]
    positions: NDArray[np.int64]
    first_keys: NDArray[np.int64]
    end_keys: NDArray[np.int64]


def _snapshot(tensor: Tensor) -> NDArray[np.int64]:
    """A private copy, so that what was checked cannot change before a kernel uses it."""
    return np.array(tensor.numpy(force=True), np.int64, order="C")


def read_slots(slots: Tensor, cache: Cache) -> NDArray[np.int64]:
    """The slots, none of them past the end of the cache."""
    values = _snapshot(slots)
    if len(values) and values.max() >= cache.num_blocks * cache.block_size:
        raise InvalidValueError(
            f"slot {values.max()} is outside a cache of {cache.num_blocks} blocks of {cache.block_size} tokens"
        )
    return values


def read_tables(queries: Queries, cache: Cache) -> HostTables:
    """Every block that a row of the result can see is in the cache."""
    blocks, size = _snapshot(queries.tables.block_tables), cache.block_size
    sequences = _read_sequences(queries, blocks.shape[1], size)
    positions = np.full(queries.tokens, -1)
    for _, row, end, length in sequences:
        positions[row:end] = length - 1 if end - row == 1 else np.arange(length - (end - row), length)
    first_keys, end_keys = queries.mask.key_ranges(positions)
    end_keys[positions < 0] = first_keys[positions < 0] = 0

    all_inside = blocks.size == 0 or (blocks.min() >= 0 and blocks.max() < cache.num_blocks)
    firsts, ends, spans = first_keys.tolist(), end_keys.tolist(), []
    for i, row, end, length in sequences:
        if not 0 <= min(ends[row:end]) <= (end_key := max(ends[row:end])) <= length:
            wrong = next(at for at in range(row, end) if not 0 <= ends[at] <= length)
            raise InvalidValueError(
                f"visible_until[{wrong}] is {ends[wrong]}, but must be from 0 to seq_lens[{i}], which is {length}: "
                f"compute a two-way span in one step"
            )
        spans.append(Span(i, row, end - row, firsts[row], end_key))
        if not all_inside and firsts[row] < end_key:
            seen = blocks[i, firsts[row] // size : -(-end_key // size)]
            if len(outside := seen[(seen < 0) | (seen >= cache.num_blocks)]):
                raise InvalidValueError(
                    f"block_tables[{i}] holds block {outside[0]}, but the cache has {cache.num_blocks} blocks"
                )
    return HostTables(blocks, spans, positions, first_keys, end_keys)


def _read_sequences(queries: Queries, width: int, block_size: int) -> list[tuple[int, int, int, int]]:
    """The index, first row, end of rows and length of each sequence that is not padding."""
    starts = queries.tables.query_start.tolist()
    if starts[0] != 0 or starts[-1] > queries.tokens or starts != sorted(starts):
        raise InvalidValueError(
            f"query_start must rise from 0 to at most the {queries.tokens} rows of q, but it is {np.array(starts)}"
        )
    sequences = []
    for i, (row, end, length) in enumerate(zip(starts, starts[1:], queries.tables.seq_lens.tolist())):
        if length == 0 or row == end:
            continue
        if length < end - row:
            raise InvalidValueError(f"seq_lens[{i}] is {length}, but must count the sequence's {end - row} queries")
        if length > width * block_size:
            raise InvalidValueError(
                f"seq_lens[{i}] is {length}, but block_tables has room for {width} blocks of {block_size} tokens"
            )
        sequences.append((i, row, end, length))
    return sequences


def read_shared_prefixes(shared: Tensor, tables: HostTables, block_size: int) -> list[tuple[list[Span], int]]:
    """The groups of a `SharedPrefixes.table` and their shared lengths, once the block tables confirm them."""
    table = shared.numpy().copy()
    stale = InvalidValueError("shared_prefixes does not describe these block tables: take it from the same step")
    if ((table[:, MEMBER] < 0) | (table[:, MEMBER] >= len(table))).any() or (table[:, LENGTH] % block_size).any():
        raise stale
    decoding = {span.sequence: span for span in tables.spans if span.queries == 1}
    groups = []
    for members, length in SharedPrefixes(table).groups():
        group = [decoding.pop(member) for member in members if member in decoding]
        prefixes = tables.blocks[members, : length // block_size]
        if len(group) < len(members) or not 0 < length <= min(tables.positions[span.row] for span in group):
            raise stale
        if (prefixes != prefixes[0]).any():
            raise stale
        groups.append((group, length))
    return groups
