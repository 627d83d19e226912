"""Checks on the arguments that callers bring, for every package."""

from __future__ import annotations

import os
import reprlib
from collections.abc import Iterable, Mapping
from math import inf
from numbers import Integral, Real
from sys import float_info
from typing import Any

import numpy as np

from prefixkv.errors import InvalidTypeError, InvalidValueError, StateError

MAX_INT32 = 2**31 - 1


def describe(value: object) -> str:
    """A value and its type, short enough for an error message."""
    if isinstance(value, int) and value.bit_length() > 128:
        return f"an int of {value.bit_length()} bits"
    return f"{reprlib.repr(value)} ({type(value).__name__})"


def check_int(name: str, value: Any, low: int, high: int = MAX_INT32) -> int:
    """Return `value` as an int in [low, high]."""
    if type(value) is not int:
        value = _as_int(name, value)
    if not low <= value <= high:
        raise InvalidValueError(f"{name} must be from {low} to {high}, not {describe(value)}")
    number: int = value
    return number


def _as_int(name: str, value: Any) -> int:
    """Takes numpy and tensor scalars, but no bools."""
    scalar = value.item() if getattr(value, "ndim", None) == 0 else value
    if isinstance(scalar, bool) or not isinstance(scalar, int | Integral):
        raise InvalidTypeError(f"{name} must be an int, not {describe(value)}")
    return int(scalar)


def check_number(name: str, value: object, *, zero: bool = False, high: float = float_info.max) -> float:
    """Return `value` as a float up to `high`, which must be above 0 unless `zero` allows it."""
    if isinstance(value, bool) or not isinstance(value, float | int | Real):
        raise InvalidTypeError(f"{name} must be a number, not {describe(value)}")
    number = value if isinstance(value, int) else float(value)  # An int can be too large for a float.
    if not (0 < number <= high or (zero and number == 0)):
        lowest = "at least" if zero else "above"
        unbounded = {float_info.max: f"finite and {lowest} zero", inf: f"{lowest} zero"}
        allowed = unbounded.get(high, f"{lowest} 0 and at most {high:g}")
        raise InvalidValueError(f"{name} must be {allowed}, not {describe(value)}")
    return float(min(number, float_info.max))


def check_type(name: str, value: object, *types: type) -> None:
    """Raise unless `value` is one of `types`. A bool does not pass for an int."""
    if not isinstance(value, types) or (isinstance(value, bool) and bool not in types):
        raise InvalidTypeError(f"{name} must be {' or '.join(t.__name__ for t in types)}, not {describe(value)}")


def check_name(what: str, name: Any, *types: type) -> Any:
    """Return `name` if it is an int or one of `types`. A numpy int becomes a plain one."""
    if isinstance(name, np.integer):
        return int(name)
    check_type(what, name, *types, int)
    return name


def check_salt(salt: object) -> None:
    if salt is not None and not isinstance(salt, (str, bytes)):
        raise InvalidTypeError(f"salt must be str or bytes, not {type(salt).__name__}")  # Its value is a secret.


def check_process(process: int, what: str) -> None:
    """Raise unless this is the `process` that made `what`, whose threads a fork does not copy."""
    if os.getpid() != process:
        raise StateError(f"{what} cannot be used after a fork: make a new one in the process that uses it")


def is_ordered(value: object) -> bool:
    """Whether `value` can stand for a list. A set's order differs between processes, and a dict gives only keys."""
    is_scalar = isinstance(value, (str, bytes)) or getattr(value, "ndim", None) == 0
    return isinstance(value, Iterable) and not is_scalar and not isinstance(value, (set, frozenset, Mapping))
