"""The core keeps its numbers in the standard library's `array`, whose items and slices cost far less than numpy's."""

from __future__ import annotations

from array import array
from typing import Any, Final, TypeAlias

import numpy as np
from numpy.typing import NDArray

Ints: TypeAlias = "array[int]"
"""32 bits each. Block ids are `"i"`. Tokens are `"I"`, because CPython fills unsigned arrays several times faster."""
Longs: TypeAlias = "array[int]"
"""64 bits each: a number for each sequence."""
Numbers: TypeAlias = Any
"""The memoryview of a numpy array, which is its `obj`. What lasts is kept so, since numpy then needs no new view."""

INT32: Final = np.dtype(np.int32)
INT64: Final = np.dtype(np.int64)
NO_IDS: Final = array("i")  # Slicing this is faster than making a new one.
RAMP: Final = np.arange(2**16, dtype=INT64)  # Copying a slice of it is faster than counting.


def as_numpy(ints: Ints) -> NDArray[np.int32]:
    """Return a view, which stops `ints` from being resized while it lives."""
    return np.frombuffer(ints, INT32)


def longs_as_numpy(longs: Longs) -> NDArray[np.int64]:
    return np.frombuffer(longs, INT64)


def as_ints(values: NDArray[Any], typecode: str = "i") -> Ints:
    """Copy `values`, which fit in int32, in row-major order."""
    ints: Ints = array(typecode)
    if len(values):
        ints.frombytes(np.ascontiguousarray(values, INT32).data.cast("B"))
    return ints


def as_longs(values: NDArray[np.int64]) -> Longs:
    return array("q", values.tobytes())
