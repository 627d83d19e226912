"""Loops over a `BlockTable`'s ids, and over dense tables. They are compiled, or use numpy, like those of `loops.py`."""

from __future__ import annotations

import sys
from array import array
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prefixkv.core.arrays import vectorized, views
from prefixkv.core.arrays.ints import Ints, Numbers

views.start()
_FEW_BLOCKS, _FEW_ITEMS, _FEW_ROWS = (sys.maxsize,) * 3 if views.is_compiled() else (40, 24, 6)
_BLOCK = array("i", (0,))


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
