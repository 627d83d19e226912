"""What stands in for a loop on long inputs where it is not compiled. The loop of the same name says what it does."""

from __future__ import annotations

from array import array
from collections import deque
from functools import lru_cache
from typing import Any

import numpy as np
from numpy import frombuffer
from numpy.typing import NDArray

from prefixkv.core.arrays.ints import INT32, INT64, RAMP, Ints, Longs, Numbers, as_ints, as_longs

_SCALARS = [np.array(amount, INT32) for amount in range(3)]  # numpy is slow to take a Python int.
_ONE = np.ones((), INT64)
_COUNTING = as_longs(RAMP)


def pack(items: list[Any]) -> Ints | None:
    ints = array("I")
    try:
        ints.fromlist(items)
    except (TypeError, OverflowError):
        return None
    values = frombuffer(ints, INT32)
    lowest = values.item(values.argmin())  # Negative if one is too large.
    # `fromlist` takes bools and tensors of them, which can only be among the zeros and ones.
    types = set(map(type, map(items.__getitem__, (values < 2).nonzero()[0].tolist()))) if lowest < 2 else ()
    return ints if lowest >= 0 and all(each is int or issubclass(each, np.integer) for each in types) else None


def without(ints: Ints, value: int) -> Ints:
    items = frombuffer(ints, INT32)
    return as_ints(items[items != value])


def add(counts: Numbers, ids: Ints, amount: int, limit: int) -> int:
    count_of, where = counts.obj, frombuffer(ids, INT32).astype(np.intp)
    before = count_of[where]
    if amount:
        count_of[where] = before + _SCALARS[amount]
    return limit and int(np.count_nonzero(before < _SCALARS[limit]))


def subtract(counts: Numbers, ids: Ints, amount: int, stack: Ints, depth: int) -> tuple[int, int]:
    count_of, where = counts.obj, frombuffer(ids, INT32).astype(np.intp)
    count_of[where] = after = count_of[where] - _SCALARS[amount]
    most = after.item(after.argmax())
    num_below = len(ids) if most < amount else int(np.count_nonzero(after < _SCALARS[amount]))
    first = most and after.argmin()
    # Mostly no block comes free, or all do, or only a sequence's unfilled last one.
    zeros = ids[:0] if after.item(first) else ids[first:] if first == len(ids) - 1 or not most else None
    zeros = as_ints(where[after == 0]) if zeros is None else zeros
    stack[depth : depth + len(zeros)] = zeros
    return num_below, depth + len(zeros)


def take_out(ids: Ints, num_groups: int, groups: list[int], first: int, end: int) -> Ints:
    columns = frombuffer(ids, INT32).reshape(-1, num_groups)[first:end]
    taken = columns.T[groups]
    for group in groups:
        columns[:, group] = -1
    return as_ints(taken[taken >= _SCALARS[0]])


def find_with_count(
    ids: Ints, num_groups: int, groups: list[int], first: int, end: int, counts: Numbers, wanted: int, limit: int
) -> Ints:
    blocks = frombuffer(ids, INT32).reshape(-1, num_groups)[first:end].take(groups, axis=1)
    cells = np.arange(first * num_groups, end * num_groups, dtype=INT32).reshape(-1, num_groups).take(groups, axis=1)
    return as_ints(cells[(counts.obj.take(blocks) == _SCALARS[wanted]) & (blocks >= _SCALARS[0])][:limit])


def take_out_at(ids: Ints, cells: Ints) -> Ints:
    table, where = frombuffer(ids, INT32), frombuffer(cells, INT32).astype(np.intp)
    taken, table[where] = table[where], -1
    return as_ints(taken)


def take(numbers: Numbers, indices: Longs) -> Longs:
    return as_longs(numbers.obj[frombuffer(indices, INT64)])


def put(numbers: Numbers, indices: Longs, values: Longs, addend: int) -> None:
    numbers.obj[frombuffer(indices, INT64)] = frombuffer(values, INT64) + addend


def copy_columns(dense: NDArray[np.int32], row: int, ids: Ints, first: int, end: int) -> None:
    num_groups, part = len(dense), dense[:, row, first:end]
    items = frombuffer(ids, INT32)[first * num_groups : (first + part.shape[1]) * num_groups].reshape(-1, num_groups)
    np.maximum(items.T, _SCALARS[0], out=part[:, : len(items)])
    part[:, len(items) :] = 0


def copy_rows(dense: NDArray[np.int32], first_row: int, tables: list[Ints], num_written: Ints) -> None:
    """The usual width is copied for all rows at once, and then the rest of each row that is wider."""
    num_groups, count = len(dense), len(tables)
    written = frombuffer(num_written, INT32)[first_row : first_row + count]
    num_columns = np.fromiter(map(len, tables), INT32, count) // num_groups
    ends, written[:] = np.maximum(num_columns, written), num_columns
    width = min(dense.shape[2], int(ends[ends <= 4 * ends.sum() // count].max()))
    stride = width * num_groups
    staged = np.zeros(count * stride, INT32)
    with staged.data as flat:
        for at, ids in zip(range(0, len(staged), stride or 1), tables):
            if len(ids) > stride:
                ids = ids[:stride]
            flat[at : at + len(ids)] = ids
    by_group = staged.reshape(count, width, num_groups).transpose(2, 0, 1)
    np.maximum(by_group, _SCALARS[0], out=dense[:, first_row : first_row + count, :width])
    for at in (ends > width).nonzero()[0].tolist():
        copy_columns(dense, first_row + at, tables[at], width, ends.item(at))


def find_decodes(rows: Any, row_numbers: Longs, caps: Longs | None) -> tuple[Longs, Longs, Longs, Longs, int]:
    where = frombuffer(row_numbers, INT64)
    starts, lengths = rows.num_planned.obj[where], rows.length.obj[where]
    longest, is_undecided = lengths.item(lengths.argmax()), starts + _ONE != lengths
    bounds = _COUNTING[: len(where) + 1]
    if rows.has_had_drafts or len(where) >= len(_COUNTING):
        is_undecided &= (rows.draft_start.obj[where] != starts) | (rows.draft_end.obj[where] != lengths)
        bounds = array("q", (0,)) + as_longs(np.add.accumulate(lengths - starts))
    is_undecided |= lengths > rows.writable_end.obj[where]
    if caps is not None:
        is_undecided |= lengths - starts > frombuffer(caps, INT64)
    undecided = is_undecided.nonzero()[0]
    lengths[undecided] = starts[undecided]
    return as_longs(starts), as_longs(lengths), bounds, as_longs(undecided), longest


def lay_out(rows: Any, row_numbers: Longs, tokens: list[Ints], starts: Longs, ends: Longs) -> tuple[Any, ...]:
    count, where = len(row_numbers), frombuffer(row_numbers, INT64)
    first, last = frombuffer(starts, INT64), frombuffer(ends, INT64)
    lengths, token_ids = rows.length.obj[where], rows.last_token.obj[where]
    seq_lens, longest = last.astype(INT32), last.item(last.argmax())
    rows.num_planned.obj[where], is_chunk = last, first + _ONE != lengths
    if not np.count_nonzero(is_chunk):
        logit_rows = RAMP[:count].copy() if count < len(RAMP) else np.arange(count, dtype=INT64)
        return token_ids, first.copy(), np.arange(count + 1, dtype=INT32), seq_lens, logit_rows, longest
    chunks = is_chunk.nonzero()[0].tolist()
    counts, bounds = last - first, np.zeros(count + 1, INT64)
    np.add.accumulate(counts, out=bounds[1:])
    positions = np.arange(bounds.item(-1)) + (first - bounds[:-1]).repeat(counts)
    if len(chunks) > count // 4:
        pieces = [own[start:end] for own, start, end in zip(tokens, starts, ends)]
        token_ids = frombuffer(b"".join(pieces), INT32).astype(INT64)
    else:
        token_ids = token_ids.repeat(counts)
        for at in chunks:
            token_ids[bounds.item(at) : bounds.item(at + 1)] = frombuffer(tokens[at], INT32)[starts[at] : ends[at]]
    return token_ids, positions, bounds.astype(INT32), seq_lens, bounds[1:][last == lengths] - _ONE, longest


def find_slots(tables: Any, positions: Any, query_start: Any, size: int) -> Any:
    count, width = tables.shape
    if count == 1:
        column, offset = divmod(positions.item(0), size)
        if offset + len(positions) <= size:
            first = tables.item(column) * size + offset
            return np.arange(first, first + len(positions), dtype=INT64)
        return _all_slots(tables[0, column:], size)[offset : offset + len(positions)]
    block_size = np.array(size)
    columns = positions // block_size
    rows = np.arange(0, count * width, width or 1, dtype=INT64)
    if len(positions) > count:
        rows = rows.repeat(query_start[1:] - query_start[:-1])
    rows += columns
    slots = tables.take(rows).astype(INT64)
    slots -= columns
    slots *= block_size
    slots += positions
    return slots


def _all_slots(blocks: NDArray[np.int32], size: int) -> NDArray[np.int64]:
    """List every slot of `blocks`. numpy is slow on short rows, so the offsets are added over many blocks at once."""
    slots, offsets = blocks.astype(INT64), _offsets(size)
    slots *= size
    if len(slots) * size <= len(offsets) // 8:
        return slots.repeat(size) + offsets[: len(slots) * size]
    # Repeating copies one item at a time, so make the items four times as wide first.
    slots = slots.repeat(size) if size % 4 else slots.repeat(4).reshape(-1, 4).repeat(size // 4, 0).ravel()
    for at in range(0, len(slots), len(offsets)):
        row = slots[at : at + len(offsets)]
        row += offsets[: len(row)]
    return slots


@lru_cache(8)
def _offsets(size: int) -> NDArray[np.int64]:
    return np.arange(max(1, 2**13 // size) * size, dtype=np.int64) % size


def mark_computed(rows: Any, row_numbers: Longs, ends: Longs) -> list[int]:
    where, last = frombuffer(row_numbers, INT64), frombuffer(ends, INT64)
    rows.num_computed.obj[where] = last
    due: list[int] = (last >= rows.next_update_position.obj[where]).nonzero()[0].tolist()
    return due


def append_to_each(rows: Any, row_numbers: Longs, tokens: list[Ints], ids: Ints) -> Longs:
    where, lengths = frombuffer(row_numbers, INT64), rows.length.obj
    before = lengths[where]
    lengths[where], rows.last_token.obj[where] = before + _ONE, frombuffer(ids, INT32).astype(INT64)
    deque(map(array.append, tokens, ids), 0)  # A loop with no Python frames.
    return as_longs(before)
