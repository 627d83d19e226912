"""Reads a step's tables on the host and refuses any that point outside the cache or the queries."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from prefixkv.attention.backend import Cache, Tables
from prefixkv.core.scheduling.sharing import LENGTH, MEMBER, SharedPrefixes
from prefixkv.errors import InvalidValueError


class Span(NamedTuple):
    """A sequence that is not padding. Rows `[row, row + queries)` together see keys `[first_key, length)`."""

    sequence: int
    row: int
    queries: int
    first_key: int
    length: int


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


def read_spans(tables: Tables, cache: Cache, tokens: int, window: int | None) -> tuple[NDArray[np.int64], list[Span]]:
    """The block tables and the sequences to attend for. Every block that one of them can see is in the cache."""
    blocks, size = _snapshot(tables.block_tables), cache.block_size
    starts = tables.query_start.tolist()
    if starts[0] != 0 or starts[-1] > tokens or starts != sorted(starts):
        raise InvalidValueError(
            f"query_start must rise from 0 to at most the {tokens} rows of q, but it is {np.array(starts)}"
        )
    all_inside = blocks.size == 0 or (blocks.min() >= 0 and blocks.max() < cache.num_blocks)
    spans = []
    for i, (row, end, length) in enumerate(zip(starts, starts[1:], tables.seq_lens.tolist())):
        if length == 0 or row == end:
            continue
        if length < end - row:
            raise InvalidValueError(f"seq_lens[{i}] is {length}, but must count the sequence's {end - row} queries")
        if length > blocks.shape[1] * size:
            raise InvalidValueError(
                f"seq_lens[{i}] is {length}, but block_tables has room for {blocks.shape[1]} blocks of {size} tokens"
            )
        first_key = 0 if window is None else max(0, length - (end - row) + 1 - window)
        if not all_inside:
            seen = blocks[i, first_key // size : -(-length // size)]
            if len(outside := seen[(seen < 0) | (seen >= cache.num_blocks)]):
                raise InvalidValueError(
                    f"block_tables[{i}] holds block {outside[0]}, but the cache has {cache.num_blocks} blocks"
                )
        spans.append(Span(i, row, end - row, first_key, length))
    return blocks, spans


def read_groups(
    shared: Tensor, blocks: NDArray[np.int64], spans: list[Span], block_size: int
) -> list[tuple[list[Span], int]]:
    """The groups of a `SharedPrefixes.table` and their shared lengths, once the block tables confirm them."""
    table = shared.numpy().copy()
    stale = InvalidValueError("shared_prefixes does not describe these block tables: take it from the same step")
    if ((table[:, MEMBER] < 0) | (table[:, MEMBER] >= len(table))).any() or (table[:, LENGTH] % block_size).any():
        raise stale
    decoding = {span.sequence: span for span in spans if span.queries == 1}
    groups = []
    for members, length in SharedPrefixes(table).groups():
        group = [decoding.pop(member) for member in members if member in decoding]
        prefixes = blocks[members, : length // block_size]
        if len(group) < len(members) or not 0 < length < min(span.length for span in group):
            raise stale
        if (prefixes != prefixes[0]).any():
            raise stale
        groups.append((group, length))
    return groups
