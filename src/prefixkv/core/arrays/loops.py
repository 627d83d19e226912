"""Loops over tokens, block ids and tables. Cython compiles them, with the types in `loops.pxd`.

Uncompiled, they leave all but short inputs to numpy, in `vectorized.py`.
"""

from __future__ import annotations

import sys
from array import array
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prefixkv.core.arrays import vectorized, views
from prefixkv.core.arrays.ints import Ints, Longs, Numbers

views.start()
COMPILED = bool(views.is_compiled())
_FEW_BLOCKS, _FEW_ITEMS, _FEW_ROWS = (sys.maxsize,) * 3 if COMPILED else (40, 24, 6)
_TOKEN, _BLOCK, _LONG = array("I", (0,)), array("i", (0,)), array("q", (0,))


def pack(items: list[Any]) -> Ints | None:
    """Pack `items` if each is plainly an int from 0 to 2**31 - 1. If one may not be, return `None`."""
    if len(items) > _FEW_ITEMS:
        return vectorized.pack(items)
    packed = views.zeros(_TOKEN, len(items))
    out = views.int32s(packed)
    try:
        for at, item in enumerate(items):
            if type(item) is not int:
                return vectorized.pack(items)  # It takes numpy's ints too.
            value = item
            if value >> 31:
                return None
            out[at] = value
    except OverflowError:  # Compiled, `value` has 64 bits.
        return None
    return packed


def pack_rows(rows: list[Any]) -> tuple[Ints, Ints] | None:
    """Do as `pack` does with a list of lists. Return their items in one array, and the bounds of each list in that."""
    items: list[Any] = []
    bounds = views.zeros(_TOKEN, len(rows) + 1)
    bound_of = views.int32s(bounds)
    for at, row in enumerate(rows):
        if type(row) is not list:
            return None
        items.extend(row)
        bound_of[at + 1] = len(items)
    packed = pack(items)
    return None if packed is None else (packed, bounds)


def pack_longs(items: list[int]) -> Longs:
    """None of `items` is negative."""
    if len(items) > _FEW_ROWS:
        return array("Q", items)
    packed = views.zeros(_LONG, len(items))
    out = views.int64s(packed)
    for at, item in enumerate(items):
        out[at] = item
    return packed


def attributes(items: list[Any], name: str) -> list[Any]:
    """List the attribute `name` of each of `items`."""
    if len(items) > _FEW_BLOCKS:
        return list(map(attrgetter(name), items))
    return [getattr(item, name) for item in items]


def without(ints: Ints, value: int) -> Ints:
    """Copy the items that are not `value`."""
    if len(ints) > _FEW_ITEMS:
        return vectorized.without(ints, value)
    rest = ints[:]
    items, count = views.int32s(rest), 0
    for at in range(len(items)):
        if items[at] != value:
            items[count] = items[at]
            count += 1
    del rest[count:]
    return rest


def add(counts: Numbers, ids: Ints, amount: int, limit: int) -> int:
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


def subtract(counts: Numbers, ids: Ints, amount: int, stack: Ints, depth: int) -> tuple[int, int]:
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


def take_out(ids: Ints, num_groups: int, groups: list[int], first: int, end: int) -> Ints:
    """Make holes of a table's `groups` in the columns [first, end), and return the blocks that were there."""
    end = min(end, len(ids) // num_groups)
    if (end - first) * len(groups) > _FEW_BLOCKS:
        return vectorized.take_out(ids, num_groups, groups, first, end)
    taken = views.zeros(_BLOCK, max(0, end - first) * len(groups))
    id_of, out, count = views.int32s(ids), views.int32s(taken), 0
    for group in groups:
        for column in range(first, end):
            at = column * num_groups + group
            if id_of[at] >= 0:
                out[count], id_of[at] = id_of[at], -1
                count += 1
    return taken if count == len(taken) else taken[:count]


def find_with_count(
    ids: Ints, num_groups: int, groups: list[int], first: int, end: int, counts: Numbers, wanted: int, limit: int
) -> Ints:
    """Find the first `limit` blocks whose count is `wanted` in such a part of a table. Return their places in `ids`."""
    if (end - first) * len(groups) > _FEW_BLOCKS:
        return vectorized.find_with_count(ids, num_groups, groups, first, end, counts, wanted, limit)
    cells, chosen = views.zeros(_BLOCK, min(limit, (end - first) * len(groups))), array("i", groups)
    id_of, count_of, group_of = views.int32s(ids), views.int32s(counts), views.int32s(chosen)
    out, count = views.int32s(cells), 0
    for column in range(first, end):
        for each in range(len(group_of)):
            at = column * num_groups + group_of[each]
            if id_of[at] >= 0 and count_of[id_of[at]] == wanted:
                out[count] = at
                count += 1
                if count == limit:
                    return cells
    return cells[:count]


def take_out_at(ids: Ints, cells: Ints) -> Ints:
    """Make holes at these places of a table's `ids`, and return the blocks that were there."""
    if len(cells) > _FEW_BLOCKS:
        return vectorized.take_out_at(ids, cells)
    taken = views.zeros(_BLOCK, len(cells))
    id_of, where, out = views.int32s(ids), views.int32s(cells), views.int32s(taken)
    for at in range(len(where)):
        out[at], id_of[where[at]] = id_of[where[at]], -1
    return taken


def take(numbers: Numbers, indices: Longs) -> Longs:
    """Return `numbers[indices]`."""
    if len(indices) > _FEW_ITEMS:
        return vectorized.take(numbers, indices)
    taken = views.zeros(_LONG, len(indices))
    source, where, out = views.int64s(numbers), views.int64s(indices), views.int64s(taken)
    for at in range(len(where)):
        out[at] = source[where[at]]
    return taken


def put(numbers: Numbers, indices: Longs, values: Longs, addend: int) -> None:
    """Set `numbers[indices] = values + addend`."""
    if len(indices) > _FEW_ITEMS:
        vectorized.put(numbers, indices, values, addend)
        return
    out, where, source = views.int64s(numbers), views.int64s(indices), views.int64s(values)
    for at in range(len(where)):
        out[where[at]] = source[at] + addend


def copy_table(ids: Ints, width: int) -> NDArray[np.int32]:
    """Return the dense array of one table that has one group and no holes."""
    return views.as_dense_table(ids, width)


def copy_rows(dense: Any, first_row: int, tables: list[Ints], num_written: Ints) -> None:
    """Copy the ids of `tables` to the rows of `dense`, which is `[groups, rows, width]`, from `first_row` on.

    Holes, and the columns that a table lacks, become 0. `num_written` has each row's columns that may not be 0.
    """
    if len(tables) > _FEW_ROWS:
        vectorized.copy_rows(dense, first_row, tables, num_written)
        return
    num_groups, height, width = dense.shape[0], dense.shape[1], dense.shape[2]
    out, written, few = views.flat_int32s(dense), views.int32s(num_written), _FEW_ITEMS
    for row in range(first_row, first_row + len(tables)):
        table = tables[row - first_row]
        ids = views.int32s(table)
        num_columns = len(ids) // num_groups
        end, written[row] = max(num_columns, written[row]), num_columns
        if end * num_groups > few:
            vectorized.copy_columns(dense, row, table, 0, end)
            continue
        for group in range(num_groups):
            start = (group * height + row) * width
            for column in range(min(end, width)):
                out[start + column] = max(0, ids[column * num_groups + group]) if column < num_columns else 0


def patch_rows(dense: Any, changes: list[Any], rows: dict[Any, int], num_written: Ints) -> None:
    """Do as `copy_rows` does for each `Change` of a table that has one of `rows`."""
    num_groups, height, width = dense.shape[0], dense.shape[1], dense.shape[2]
    out, written, few = views.flat_int32s(dense), views.int32s(num_written), _FEW_ITEMS
    row_size = width * num_groups
    for table, first, end in changes:
        row = rows.get(table, -1)
        if row < 0:
            continue
        if end > written[row] * num_groups:
            written[row] = -(-end // num_groups)
        if end - first > few:
            vectorized.copy_columns(dense, row, table.ids, first // num_groups, -(-end // num_groups))
            continue
        ids = views.int32s(table.ids)
        while first < end and first < row_size:
            block = ids[first] if first < len(ids) else 0
            out[(first % num_groups * height + row) * width + first // num_groups] = block if block > 0 else 0
            first += 1
