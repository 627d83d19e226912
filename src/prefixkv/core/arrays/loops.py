"""Loops over tokens, block ids and tables. Cython compiles them, with the types in `loops.pxd`.

Uncompiled, they leave all but short inputs to numpy, in `vectorized.py`.
"""

from __future__ import annotations

import sys
from array import array
from typing import Any

from prefixkv.core.arrays import vectorized, views
from prefixkv.core.arrays.ints import Ints, Longs

COMPILED = bool(views.is_compiled())
_FEW_BLOCKS, _FEW_ITEMS, _FEW_ROWS = (sys.maxsize,) * 3 if COMPILED else (40, 24, 6)
_TOKEN = array("I", (0,))


def pack(items: list[Any]) -> Ints | None:
    """Pack `items` if each is plainly an int from 0 to 2**31 - 1. If one may not be, return `None`."""
    if len(items) > _FEW_ITEMS:
        return vectorized.pack(items)
    packed = _TOKEN * len(items)
    out = views.int32s(packed)
    for at, item in enumerate(items):
        if type(item) is not int:
            return vectorized.pack(items)  # It takes numpy's ints too.
        try:
            value = item
        except OverflowError:  # Compiled, `value` has 64 bits.
            return None
        if value >> 31:
            return None
        out[at] = value
    return packed


def pack_rows(rows: list[Any]) -> tuple[Ints, Ints] | None:
    """Do as `pack` does with a list of lists. Return their items in one array, and the bounds of each list in that."""
    items: list[Any] = []
    bounds = _TOKEN * (len(rows) + 1)
    bound_of = views.int32s(bounds)
    for at, row in enumerate(rows):
        if type(row) is not list:
            return None
        items.extend(row)
        bound_of[at + 1] = len(items)
    packed = pack(items)
    return None if packed is None else (packed, bounds)


def without(ints: Ints, value: int) -> Ints:
    """Copy the items that are not `value`."""
    if len(ints) > _FEW_BLOCKS:
        return vectorized.without(ints, value)
    rest = ints[:]
    items, count = views.int32s(rest), 0
    for at in range(len(items)):
        if items[at] != value:
            items[count] = items[at]
            count += 1
    del rest[count:]
    return rest


def add(counts: Ints, ids: Ints, amount: int, limit: int) -> int:
    """Add `amount` to the counts at the distinct `ids`, and return how many were below `limit` before."""
    if len(ids) > _FEW_BLOCKS:
        return vectorized.add(counts, ids, amount, limit)
    count_of, id_of, num_below = views.int32s(counts), views.int32s(ids), 0
    for at in range(len(id_of)):
        each = id_of[at]
        if count_of[each] < limit:
            num_below += 1
        count_of[each] += amount
    return num_below


def subtract(counts: Ints, ids: Ints, amount: int, stack: Ints, depth: int) -> tuple[int, int]:
    """Undo `add`, and push the ids whose count is now 0. Return how many counts are below `amount`, and the depth."""
    if len(ids) > _FEW_BLOCKS:
        return vectorized.subtract(counts, ids, amount, stack, depth)
    count_of, id_of, zeros, num_below = views.int32s(counts), views.int32s(ids), views.int32s(stack), 0
    for at in range(len(id_of)):
        each = id_of[at]
        left = count_of[each] - amount
        count_of[each] = left
        if left < amount:
            num_below += 1
            if not left:
                zeros[depth] = each
                depth += 1
    return num_below, depth


def take(numbers: Longs, indices: Longs) -> Longs:
    """Return `numbers[indices]`."""
    if len(indices) > _FEW_ITEMS:
        return vectorized.take(numbers, indices)
    taken = array("q", (0,)) * len(indices)
    source, where, out = views.int64s(numbers), views.int64s(indices), views.int64s(taken)
    for at in range(len(where)):
        out[at] = source[where[at]]
    return taken


def put(numbers: Longs, indices: Longs, values: Longs, addend: int) -> None:
    """Set `numbers[indices] = values + addend`."""
    if len(indices) > _FEW_ITEMS:
        vectorized.put(numbers, indices, values, addend)
        return
    out, where, source = views.int64s(numbers), views.int64s(indices), views.int64s(values)
    for at in range(len(where)):
        out[where[at]] = source[at] + addend


def copy_columns(dense: Any, row: int, ids: Ints, first: int, end: int, num_written: Ints) -> None:
    """Copy the columns [first, end) of a table's `ids` to a row of `dense`, which is `[groups, rows, width]`.

    Holes, and the columns that the table lacks, become 0. `num_written` has each row's columns that may not be 0.
    """
    num_groups, height, width = dense.shape
    written = views.int32s(num_written)
    if end > written[row]:
        written[row] = end
    if (end - first) * num_groups > _FEW_ITEMS:
        vectorized.copy_columns(dense, row, ids, first, end)
    else:
        _copy_columns(views.flat_int32s(dense), num_groups, height, width, row, views.int32s(ids), first, end)


def copy_rows(dense: Any, first_row: int, tables: list[Ints], num_written: Ints) -> None:
    """Do as `copy_columns` does for whole `tables`, one in each row from `first_row` on."""
    if len(tables) > _FEW_ROWS:
        vectorized.copy_rows(dense, first_row, tables, num_written)
        return
    num_groups, height, width = dense.shape
    out, written, few = views.flat_int32s(dense), views.int32s(num_written), _FEW_ITEMS
    for row in range(first_row, first_row + len(tables)):
        table = tables[row - first_row]
        ids = views.int32s(table)
        num_columns = len(ids) // num_groups
        end, written[row] = max(num_columns, written[row]), num_columns
        if end * num_groups > few:
            vectorized.copy_columns(dense, row, table, 0, end)
        else:
            _copy_columns(out, num_groups, height, width, row, ids, 0, end)


def _copy_columns(out: Any, num_groups: int, height: int, width: int, row: int, ids: Any, first: int, end: int) -> None:
    for group in range(num_groups):
        start = (group * height + row) * width
        for column in range(first, end if end < width else width):
            at = column * num_groups + group
            block = ids[at] if at < len(ids) else 0
            out[start + column] = block if block > 0 else 0
