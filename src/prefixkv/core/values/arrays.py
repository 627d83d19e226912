"""Array primitives. Each numpy call has a fixed cost, so most of them also have a Python loop for small inputs.

Block ids are `array("i")`. Tokens are `array("I")`, because CPython fills unsigned arrays several times faster.
"""

from __future__ import annotations

from array import array
from collections import deque
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from prefixkv._checks import MAX_INT32

Ints: TypeAlias = "array[int]"
Positions: TypeAlias = NDArray[np.int64]
Indices: TypeAlias = NDArray[np.intp]
Numbers: TypeAlias = Any
"""The memoryview of a numpy array. It is fast for single items, and its `obj` is the array."""

# Up to these sizes, the loop is faster.
_FEW_BLOCKS, _FEW_ITEMS, _FEW_ROWS = 40, 24, 6
_AS_ARRAY = [np.array(amount, np.int32) for amount in range(3)]  # numpy is slow to take a Python int.
_ONE = np.ones((), np.int64)


def as_numpy(ints: Ints) -> NDArray[np.int32]:
    """Return a view, which stops `ints` from being resized while it lives."""
    return np.frombuffer(ints, np.int32)


def as_ints(values: NDArray[Any], typecode: str = "i") -> Ints:
    """Copy `values`, which fit in int32, in row-major order."""
    ints: Ints = array(typecode)
    if len(values):
        ints.frombytes(np.ascontiguousarray(values, np.int32).data.cast("B"))
    return ints


def pack_unsigned(items: list[Any] | tuple[Any, ...] | range) -> Ints | None:
    """Pack `items` if each is plainly an int from 0 to `MAX_INT32`. If one may not be, return `None`."""
    if len(items) <= _FEW_ITEMS:
        for item in items:
            if type(item) is not int or not 0 <= item <= MAX_INT32:
                return None
        return array("I", items)
    ints = array("I")
    try:
        ints.fromlist(items if type(items) is list else list(items))
    except (TypeError, OverflowError):
        return None
    values = as_numpy(ints)
    lowest = values.item(values.argmin())  # Negative if one is too large.
    # `fromlist` takes bools and tensors of them, which can only be among the zeros and ones.
    types = set(map(type, map(items.__getitem__, (values < 2).nonzero()[0].tolist()))) if lowest < 2 else ()
    return ints if lowest >= 0 and all(each is int or issubclass(each, np.integer) for each in types) else None


def without(ints: Ints, value: int) -> Ints:
    """Return the items that are not `value`. The result can be `ints` itself."""
    if len(ints) <= _FEW_BLOCKS:
        return array("i", [item for item in ints if item != value]) if value in ints else ints
    items = as_numpy(ints)
    return as_ints(items[items != value])


def fill(counts: Numbers, ids: Ints, value: int) -> None:
    if len(ids) > _FEW_BLOCKS:
        counts.obj[as_numpy(ids).astype(np.intp)] = _AS_ARRAY[value]
    else:
        for each in ids:
            counts[each] = value


def add(counts: Numbers, ids: Ints, amount: int, limit: int = 0) -> int:
    """Add `amount` to the counts at the distinct `ids`, and return how many were below `limit` before."""
    if len(ids) > _FEW_BLOCKS:
        before = counts.obj[where := as_numpy(ids).astype(np.intp)]
        counts.obj[where] = before + _AS_ARRAY[amount]
        return limit and int(np.count_nonzero(before < _AS_ARRAY[limit]))
    num_below = 0
    for each in ids:
        if counts[each] < limit:
            num_below += 1
        counts[each] += amount
    return num_below


def subtract(counts: Numbers, ids: Ints, amount: int) -> tuple[int, Ints]:
    """Undo `add`. Return how many counts are now below `amount`, and the ids of those that are 0."""
    if len(ids) > _FEW_BLOCKS:
        where = as_numpy(ids).astype(np.intp)
        counts.obj[where] = after = counts.obj[where] - _AS_ARRAY[amount]
        most = after.item(after.argmax())
        num_below = len(ids) if most < amount else int(np.count_nonzero(after < _AS_ARRAY[amount]))
        if not most or after.item(first := after.argmin()):
            return num_below, ids[:0] if most else ids
        # Mostly it is only a sequence's unfilled last block that comes free.
        return num_below, ids[-1:] if first == len(ids) - 1 else as_ints(where[after == 0])
    num_below, zeros = 0, array("i")
    for each in ids:
        counts[each] = left = counts[each] - amount
        if left < amount:
            num_below += 1
            if not left:
                zeros.append(each)
    return num_below, zeros


def count_below(counts: Numbers, ids: Ints, limit: int) -> int:
    if len(ids) > _FEW_BLOCKS:
        return int(np.count_nonzero(counts.obj.take(as_numpy(ids)) < _AS_ARRAY[limit]))
    return len([each for each in ids if counts[each] < limit])


def find_and_empty_irregular(starts: Positions, ends: Positions, limits: Numbers, rows: Indices) -> list[int]:
    """Empty each range that is not of length 1 or ends past its row's limit, and return their indices."""
    if len(rows) > _FEW_ROWS:
        where = ((ends != starts + _ONE) | (ends > limits.obj[rows])).nonzero()[0]
        ends[where] = starts[where]
        found: list[int] = where.tolist()
        return found
    found = []
    for at, row in enumerate(rows.tolist()):
        if not (start := starts.item(at)) + 1 == ends.item(at) <= limits[row]:
            found.append(at)
            ends[at] = start
    return found


def find_reached(values: Positions, limits: Numbers, rows: Indices) -> list[int]:
    """Return the indices of the values that have reached their row's limit."""
    if len(rows) <= _FEW_ROWS:
        return [at for at, row in enumerate(rows.tolist()) if values.item(at) >= limits[row]]
    found: list[int] = (values >= limits.obj[rows]).nonzero()[0].tolist()
    return found


def append_to_each(arrays: list[Ints], items: Ints, lengths: Numbers, lasts: Numbers, rows: Indices) -> Positions:
    """Append an item to each array, and note its length and last item in its row. Return the lengths before."""
    before: Positions = lengths.obj[rows]
    if len(items) > _FEW_ROWS:
        lengths.obj[rows], lasts.obj[rows] = before + _ONE, as_numpy(items).astype(np.int64)
        deque(map(array.append, arrays, items), 0)  # A loop with no Python frames.
    else:
        for each, item, row in zip(arrays, items, rows.tolist()):
            each.append(item)
            lengths[row], lasts[row] = len(each), item
    return before


def copy_transposed(target: Numbers, shape: tuple[int, int, int], row: int, source: Ints, start: int, end: int) -> None:
    """Set `target[j, row, i] = source[i, j]` over the items [start, end) of `source`. Both are stored flat.

    Items that are negative, or past the end of `source`, become 0.
    """
    depth, height, width = shape
    if end - start <= _FEW_ITEMS:
        for at in range(start, end if end <= width * depth else width * depth):
            item = source[at] if at < len(source) else 0
            target[(at % depth * height + row) * width + at // depth] = item if item > 0 else 0
    elif start < width * depth:
        first, last = start // depth, min(width, -(-end // depth))
        items = as_numpy(source[first * depth : last * depth]).reshape(-1, depth).T
        part = target.obj.reshape(shape)[:, row, first:last]
        part[:], part[:, : items.shape[1]] = 0, np.maximum(items, 0)
