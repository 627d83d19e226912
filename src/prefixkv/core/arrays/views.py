"""How a loop reaches the items of an array. Uncompiled it needs no help; `views.pxd` has what Cython uses instead."""

from typing import Any


def is_compiled() -> bool:
    return False


def int32s(items: Any) -> Any:
    """The caller must keep `items` alive, and at its size, for as long as it uses the result."""
    return items


int64s = flags = int32s


def flat_int32s(items: Any) -> Any:
    """The same for a contiguous numpy array of any shape, in row-major order."""
    return items.ravel()
