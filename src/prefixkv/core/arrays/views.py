"""How a loop makes arrays, and reaches their items. `views.pxd` has what Cython uses in place of each of these."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prefixkv.core.arrays.ints import INT32, RAMP, Ints

empty, contiguous = np.empty, np.ascontiguousarray
zeros: Callable[[Ints, int], Ints] = operator.mul
"""Given an `array` of one 0, it returns one of so many."""


def start() -> None:
    """Each module of loops calls this first."""


def is_compiled() -> bool:
    return False


def int32s(items: Any) -> Any:
    """The caller must keep `items` alive, and at its size, for as long as it uses the result."""
    return items


int64s = int32s


def flat_int32s(items: Any) -> Any:
    """The same for a contiguous numpy array of any shape, in row-major order."""
    return items.ravel()


def count_up(out: Any, at: int, first: int, count: int) -> None:
    """Write `count` numbers, from `first` on, into the numpy array `out` from `at` on."""
    end = first + count
    out[at : at + count] = RAMP[first:end] if end <= len(RAMP) else np.arange(first, end)


def widen(out: Any, at: int, source: Ints, start: int, count: int) -> None:
    """The same for `count` items of `source`, from `start` on."""
    out[at : at + count] = np.frombuffer(source, INT32, count, 4 * start)


def as_dense_table(ids: Any, width: int) -> NDArray[np.int32]:
    """Copy the first `width` of `ids` into an array of the shape `[1, 1, width]`."""
    return np.ndarray((1, 1, width), INT32, ids[:])
