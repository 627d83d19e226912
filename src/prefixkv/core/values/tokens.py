"""Turns the containers that hosts keep token ids in into one checked form, `array("I")`."""

from __future__ import annotations

import operator
from array import array
from contextlib import suppress
from typing import Any, Final, TypeAlias

import numpy as np
from numpy.typing import NDArray

from prefixkv._checks import MAX_INT32, check_int, describe
from prefixkv.core.arrays.ints import Ints, as_ints
from prefixkv.core.arrays.loops import pack
from prefixkv.errors import InvalidTypeError, InvalidValueError

MAX_TOKENS: Final = 2**24

TokensLike: TypeAlias = Any
"""A list, tuple, range, `array`, 1-D numpy array or CPU tensor of ints."""


def read_tokens(tokens: TokensLike) -> Ints:
    """Check and copy token ids, of which there may be none."""
    if type(tokens) is list and len(tokens) <= MAX_TOKENS:
        return pack(tokens) or _read_each(tokens)
    if isinstance(tokens, (list, tuple, range)):
        # `len` overflows on the longest ranges.
        check_length(-((tokens.start - tokens.stop) // tokens.step) if isinstance(tokens, range) else len(tokens))
        return read_tokens(list(tokens))
    if isinstance(tokens, np.ndarray):
        return _read_array(tokens)
    if isinstance(tokens, (str, bytes, bytearray)):
        raise InvalidTypeError(f"tokens must be ids, not text: tokenize {describe(tokens)} first")
    if hasattr(tokens, "keys"):
        raise InvalidTypeError("tokens must be ids, not a mapping: from a tokenizer's output, pass its 'input_ids'")
    if getattr(tokens, "is_cpu", True) is False:
        raise InvalidTypeError(f"tokens must be on the CPU, not on {tokens.device}: pass tokens.cpu()")
    if isinstance(tokens, array) or hasattr(tokens, "__array__"):
        try:
            values = np.asarray(tokens)
        except (TypeError, RuntimeError) as error:
            raise InvalidTypeError(f"tokens must be a dense array of ints, not {describe(tokens)}") from error
        return _read_array(values)
    raise InvalidTypeError(f"tokens must be a list, tuple, array or 1-D tensor of ints, not {describe(tokens)}")


def read_one_or_more(tokens: TokensLike) -> Ints:
    """Do as `read_tokens` does, and count a bare id as one token."""
    if type(tokens) is not list and (isinstance(tokens, (int, float)) or getattr(tokens, "ndim", None) == 0):
        return array("I", (check_int("a token id", tokens, 0),))
    return read_tokens(tokens)


def check_length(length: int) -> None:
    if length > MAX_TOKENS:
        raise InvalidValueError(f"{length} tokens are more than the limit of {MAX_TOKENS} for one sequence")


def _read_each(tokens: Any) -> Ints:
    """Takes what `array.fromlist` takes, bools aside, so that a list's length does not decide whether it is read."""
    ints = array("I")
    for position, token in enumerate(tokens):
        with suppress(TypeError):
            index = operator.index(token)  # A tensor of one element has one, whatever its shape.
            token = token.item() if hasattr(token, "item") else token
            if not isinstance(token, bool):
                token = index
        if isinstance(token, (list, tuple)) or getattr(token, "ndim", 0) > 0:
            raise InvalidTypeError(
                f"tokens must be flat, but position {position} is nested: pass one row, such as tokens[0]"
            )
        ints.append(check_int(f"the token id at position {position}", token, 0))
    return ints


def _read_array(values: NDArray[Any]) -> Ints:
    if values.ndim != 1:
        remedy = ": pass one row, such as tokens[0]" if values.ndim == 2 else ""
        raise InvalidValueError(f"tokens must be 1-D, not of shape {list(values.shape)}{remedy}")
    if not len(values):
        return array("I")
    if values.dtype.kind not in "iu":
        raise InvalidTypeError(f"token ids must be ints, not {values.dtype}")
    check_length(len(values))
    position = values.argmin()
    if values.itemsize > 4 or values.dtype.kind == "u":
        position = position if values.item(position) < 0 else values.argmax()
    if not 0 <= values.item(position) <= MAX_INT32:
        check_int(f"the token id at position {position}", values.item(position), 0)
    return as_ints(values, "I")
