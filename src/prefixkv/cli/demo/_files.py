"""Reads a text file in the forms that editors and operating systems save."""

from __future__ import annotations

import codecs
import math
import os
import re
import unicodedata
from typing import NamedTuple

from charset_normalizer import CharsetMatch, from_bytes

from prefixkv.errors import InvalidValueError

_MAX_BYTES = 2**22  # Far more than the demo uses, and it lets an endless file end.
# The likeliest first. The library's own ranking takes short texts, and those with many symbols, for UTF-16.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "utf_16_le", "utf_16_be"]
_END_MARKS = "\x00\x1a"
_FORMATS = {
    b"%PDF-": "a PDF",
    b"PK\x03\x04": "a Word, OpenDocument or zip file",
    b"\xd0\xcf\x11\xe0": "a Word or Excel file",
    b"{\\rtf": "rich text (RTF)",
    b"\x1f\x8b": "compressed",
}
_BINARY = re.compile("[\x00-\x06\x0e-\x19\x1c-\x1f]")
_INVISIBLE = re.compile(r"\ufeff|\x1b\[[0-9;]*m|(?<!\r)\r+(?=\n)")  # Marks, colour codes, and the CR of CRLF.


class Document(NamedTuple):
    text: str
    guessed_encoding: str | None


def read_document(path: str) -> Document:
    """The text with plain line ends. Raises `InvalidValueError`, naming the file, unless it holds some."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(_MAX_BYTES)
    except (OSError, ValueError) as error:
        raise InvalidValueError(f"cannot read {path!r}: {getattr(error, 'strerror', None) or error}") from None
    for start, kind in _FORMATS.items():
        if data.startswith(start):
            raise InvalidValueError(f"{path!r} is {kind}: save it as plain text")
    if len(data) == _MAX_BYTES:  # Blank out a character that the limit has cut in two.
        data = data[: codecs.utf_8_decode(data, "ignore", False)[1]].ljust(_MAX_BYTES)
    # No limit on how odd a text may look, since logs and tables do.
    readings = from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    best = min(filter(_is_text, readings), key=lambda reading: _ENCODINGS.index(reading.encoding), default=None)
    if best is None:
        raise InvalidValueError(
            f"{path!r} is not text in UTF-8, UTF-16 or Windows-1252: save it as plain text in UTF-8"
        )
    if not (text := _tidy(str(best).rstrip(_END_MARKS))):
        raise InvalidValueError(f"{path!r} has no text in it")
    return Document(text, "Windows-1252" if best.encoding == "cp1252" else None)


def _is_text(reading: CharsetMatch) -> bool:
    """Most byte strings are valid as UTF-16, and then read as ideographs without a single space, digit or letter."""
    is_plausible = not reading.encoding.startswith("utf_16_") or "Basic Latin" in reading.alphabets
    return is_plausible and not _BINARY.search(str(reading).rstrip(_END_MARKS))


def _tidy(text: str) -> str:
    """Drop what nobody sees, since each stray character would cost a token."""
    text = _INVISIBLE.sub("", text).replace("\N{NO-BREAK SPACE}", " ")
    text = unicodedata.normalize("NFC", text)
    return "\n".join(line.rstrip() for line in text.splitlines()).strip("\n")
