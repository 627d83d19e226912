"""Turns the lines of a trace, in Mooncake's form or as token ids, into checked requests."""

from __future__ import annotations

import os
import reprlib
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from prefixkv._checks import check_int, check_type, describe
from prefixkv.core.arrays.ints import as_numpy
from prefixkv.core.manager import MAX_BLOCK_SIZE
from prefixkv.core.values.tokens import MAX_TOKENS, read_tokens
from prefixkv.errors import InvalidValueError, PrefixKVError
from prefixkv.replay._lines import read_lines
from prefixkv.replay._trace import Request, Trace

_PROMPT_FIELDS = ("hash_ids", "tokens", "token_ids", "prompt_token_ids", "input_ids")
_MAX_TIMESTAMP = 1e15  # Some 30,000 years in milliseconds; nanoseconds since 1970 are past it.


def read_trace(path: str | os.PathLike[str], *, block_size: int = 512) -> Trace:
    """Read JSONL, plain or gzip, from `path`, or from standard input if that is `"-"`.

    `block_size` is the number of tokens that each of a line's `hash_ids` stands for. Raises `InvalidValueError` if
    the file cannot be read or has no requests, and with the line's number and the cause if a line is bad.
    """
    check_type("path", path, str, os.PathLike)
    parser = _Parser(check_int("the trace's block size", block_size, 1, MAX_BLOCK_SIZE))
    # A file's name need not be valid text, and this one is printed and drawn.
    name = "standard input" if path == "-" else os.fsencode(path).decode(errors="replace")
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as stream:
            return Trace(name, parser.requests(stream, name))
    except OSError as error:
        raise InvalidValueError(f"cannot read {name}: {error.strerror or error}") from None


class _Parser:
    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._is_hashed: bool | None = None
        self._numbers: dict[int | str, int] = {}  # Hash ids can be any size; tokens have 31 bits.

    def requests(self, stream: IO[bytes], name: str) -> Iterator[Request]:
        for number, value in read_lines(stream, name):
            try:
                yield self._request(value, number)
            except PrefixKVError as error:
                raise InvalidValueError(f"{name}, line {number}: {error}") from None

    def _request(self, value: Any, line: int) -> Request:
        if not isinstance(value, dict):
            raise InvalidValueError(f"expected one JSON object a line, not {describe(value)}")
        fields = {key: item for key, item in value.items() if item is not None}
        field = self._prompt_field(fields)
        if field == "hash_ids":
            ids, length = self._hashed_prompt(fields)
        else:
            ids = _token_ids(field, fields[field])
            length = len(ids)
        if not length:
            raise InvalidValueError(f"'{field}' is empty: a prompt needs at least one token")
        output = None
        if field != "hash_ids" and "output_tokens" in fields:
            output = _token_ids("output_tokens", fields["output_tokens"])
        output_length = _count(fields, "output_length", 0) if output is None else len(output)
        if length + output_length > MAX_TOKENS:
            raise InvalidValueError(f"the prompt and output are longer than the limit of {MAX_TOKENS:,} tokens")
        for key in ("adapter", "salt"):
            if key in fields:
                check_type(f"'{key}'", fields[key], str, int)
        repeat = self._block_size if field == "hash_ids" else 1
        adapter, salt = (ascii(fields[key]) if key in fields else None for key in ("adapter", "salt"))
        return Request(ids, length, repeat, _timestamp(fields), output_length, output, adapter, salt, line)

    def _prompt_field(self, fields: dict[str, Any]) -> str:
        field = next((name for name in _PROMPT_FIELDS if name in fields), None)
        if field is None:
            raise InvalidValueError(f"it needs 'hash_ids' or 'tokens', and has {reprlib.repr(list(fields))}")
        if self._is_hashed is None:
            self._is_hashed = field == "hash_ids"
        if self._is_hashed != (field == "hash_ids"):
            raise InvalidValueError(f"it has '{field}', unlike the lines before it: a trace keeps to one form")
        return field

    def _hashed_prompt(self, fields: dict[str, Any]) -> tuple[NDArray[np.int32], int]:
        names, size, numbers = fields["hash_ids"], self._block_size, self._numbers
        check_type("'hash_ids'", names, list)
        if "input_length" not in fields:
            raise InvalidValueError("it has 'hash_ids' but no 'input_length'")
        length = _count(fields, "input_length", 1)
        if len(names) != -(-length // size):
            fits = [str(2**power) for power in range(17) if -(-length // 2**power) == len(names)]
            remedy = f"try --trace-block-size {fits[0]}" if fits else "check the line, or set --trace-block-size"
            raise InvalidValueError(
                f"{len(names)} hash_ids do not fit an input_length of {length} in blocks of {size} tokens: {remedy}"
            )
        if not set(map(type, names)) <= {int, str}:
            bad = next(name for name in names if type(name) not in (int, str))
            raise InvalidValueError(f"each of 'hash_ids' must be an integer or a string, not {describe(bad)}")
        return np.array([numbers.setdefault(name, len(numbers)) for name in names], np.int32), length


def _token_ids(field: str, value: Any) -> NDArray[np.int32]:
    if not isinstance(value, list):
        raise InvalidValueError(f"'{field}' must be a list of token ids, not {describe(value)}")
    return as_numpy(read_tokens(value))


def _count(fields: dict[str, Any], key: str, low: int) -> int:
    value = fields.get(key, low)
    if isinstance(value, float) and value.is_integer():  # As a data frame writes a column that has gaps.
        value = int(value)
    return check_int(f"'{key}'", value, low, MAX_TOKENS)


def _timestamp(fields: dict[str, Any]) -> float | None:
    """`None` for anything but milliseconds. Only a concurrent replay needs it, so only that one complains."""
    value = fields.get("timestamp")
    is_number = isinstance(value, (int, float)) and not isinstance(value, bool)
    return float(fields["timestamp"]) if is_number and abs(fields["timestamp"]) < _MAX_TIMESTAMP else None
