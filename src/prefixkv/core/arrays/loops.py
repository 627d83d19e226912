"""Loops over tokens, reference counts and rows. Cython compiles them, with the types in `loops.pxd`.

Uncompiled, they leave all but short inputs to numpy, in `vectorized.py`.
"""

from __future__ import annotations

import sys
from array import array
from operator import attrgetter
from typing import Any

from prefixkv.core.arrays import vectorized, views
from prefixkv.core.arrays.ints import Ints, Longs, Numbers

views.start()
COMPILED = bool(views.is_compiled())
_FEW_BLOCKS, _FEW_ITEMS, _FEW_ROWS = (sys.maxsize,) * 3 if COMPILED else (40, 24, 6)
_TOKEN, _LONG = array("I", (0,)), array("q", (0,))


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
