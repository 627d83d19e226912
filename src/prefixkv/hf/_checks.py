"""Checks on the arguments that callers bring."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral, Real

from prefixkv.errors import InvalidTypeError, InvalidValueError, PrefixKVError


def describe(value: object) -> str:
    return f"{reprlib.repr(value)} ({type(value).__name__})"


def instance(name: str, value: object, *types: type) -> None:
    if not isinstance(value, types):
        raise InvalidTypeError(f"{name} must be {' or '.join(t.__name__ for t in types)}, not {describe(value)}")


def integer(name: str, value: object, low: int, high: int = 2**31 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise InvalidTypeError(f"{name} must be an int, not {describe(value)}")
    if not low <= int(value) <= high:
        raise InvalidValueError(f"{name} must be from {low} to {high}, not {describe(value)}")
    return int(value)


def number(name: str, value: object, *, zero: bool, high: float = 1e30) -> float:
    """`value` as a float up to `high`, from 0 if `zero` and otherwise above it."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise InvalidTypeError(f"{name} must be a number, not {describe(value)}")
    if not value <= high or value < 0 or math.isnan(value) or (value == 0 and not zero):
        lowest = "at least" if zero else "above"
        raise InvalidValueError(f"{name} must be {lowest} 0 and at most {high:g}, not {describe(value)}")
    return float(value)


@contextmanager
def blaming(index: int) -> Iterator[None]:
    """Say which request caused an error, in its `request` attribute and, if it is ours, in its message."""
    try:
        yield
    except Exception as error:
        vars(error)["request"] = index
        if isinstance(error, PrefixKVError):
            error.args = (f"request {index}: {error}",)
        raise
