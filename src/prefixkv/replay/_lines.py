"""Streams the JSON values of a JSONL file, as people save one, within limits on size and nesting."""

from __future__ import annotations

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from itertools import count
from typing import IO, Any

import numpy as np

from prefixkv.errors import InvalidValueError

MAX_LINE = 32 * 2**20  # Characters: some four million token ids.
MAX_DEPTH = 32

_OTHER_FORMATS = {b"PK\x03\x04": "zip", b"BZh9": "bzip2", b"\xfd7zX": "xz", b"\x28\xb5\x2f\xfd": "zstd"}
_NOT_BRACKETS = bytes(set(range(256)) - set(b'[]{}"'))
_ESCAPE = re.compile(rb"\\.", re.DOTALL)
_BLANK = " \t\r\n\ufeff\x1a"  # Files that were joined have a BOM in the middle; DOS tools end one with Ctrl-Z.


class _Rejoined(io.RawIOBase):
    """A stream with its first bytes put back, since a pipe cannot seek. Closing it leaves the stream open."""

    def __init__(self, head: bytes, rest: IO[bytes] | gzip.GzipFile) -> None:
        self._head, self._rest = head, rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._head[: len(buffer)] or self._rest.read(len(buffer))
        self._head = self._head[len(data) :]
        buffer[: len(data)] = data
        return len(data)


def read_lines(stream: IO[bytes], name: str) -> Iterator[tuple[int, Any]]:
    """The number and value of each line that is not blank."""
    number = 1
    try:
        text = _decode(stream)
        for number in count(1):
            line = text.readline(MAX_LINE + 1)
            if not line:
                return
            if len(line) > MAX_LINE and not line.endswith("\n"):
                raise InvalidValueError(f"it is longer than the limit of {MAX_LINE:,} characters")
            if line := line.strip(_BLANK):
                yield number, _parse(line)
    except InvalidValueError as error:
        raise InvalidValueError(f"{name}, line {number}: {error}") from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InvalidValueError(f"{name}, near line {number}: the gzip data is damaged or cut off ({error})") from None
    except UnicodeError as error:
        raise InvalidValueError(f"{name}, near line {number}: the text is damaged or cut off ({error})") from None


def _decode(stream: IO[bytes]) -> io.TextIOWrapper:
    head = stream.read(4)
    raw = io.BufferedReader(_Rejoined(head, stream))
    if head.startswith(b"\x1f\x8b"):
        unzipped = gzip.GzipFile(fileobj=raw)
        head = unzipped.read(4)
        raw = io.BufferedReader(_Rejoined(head, unzipped))
    if head in _OTHER_FORMATS:
        raise InvalidValueError(f"this is a {_OTHER_FORMATS[head]} file: unpack it, or use gzip")
    # Bytes that are not UTF-8 stay distinct, so text in another encoding does no harm in a salt or an extra field.
    return io.TextIOWrapper(raw, json.detect_encoding(head), "surrogateescape")


def _parse(line: str) -> Any:
    if line.count("[") + line.count("{") > MAX_DEPTH and _depth(line) > MAX_DEPTH:
        raise InvalidValueError(f"it is nested deeper than the limit of {MAX_DEPTH} levels")
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        hint = ": a trace has one whole object a line" if line in ("[", "{") or error.msg == "Extra data" else ""
        raise InvalidValueError(f"not valid JSON ({error.msg} at column {error.colno}){hint}") from None
    except ValueError:
        raise InvalidValueError("a number in it has too many digits") from None


def _depth(line: str) -> int:
    """Measured before parsing, because the parser recurses. It stops early once past the limit."""
    marks = _ESCAPE.sub(b"", line.encode("ascii", "ignore")).translate(None, _NOT_BRACKETS)
    deepest = depth = quotes = 0
    for start in range(0, len(marks), 2**16):
        chunk = np.frombuffer(marks[start : start + 2**16], np.uint8)
        seen = quotes + (chunk == ord('"')).cumsum()
        change = np.isin(chunk, list(b"[{")).astype(np.int64) - np.isin(chunk, list(b"]}"))
        depths = depth + np.where(seen % 2, 0, change).cumsum()
        deepest, depth, quotes = max(deepest, int(depths.max())), int(depths[-1]), int(seen[-1])
        if deepest > MAX_DEPTH:
            break
    return deepest
