"""Reads a text file in the forms that editors and operating systems save."""

from __future__ import annotations

import codecs
import os
import re
import unicodedata
from typing import NamedTuple

from prefixkv.errors import InvalidValueError

_MAX_BYTES = 2**22  # Far more than the demo uses, and it lets an endless file end.
_MARKS = (  # The mark of UTF-32 starts with that of UTF-16.
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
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
    for encoding in _encodings(data):
        try:
            text = codecs.getincrementaldecoder(encoding)().decode(data, final=len(data) < _MAX_BYTES)
        except UnicodeDecodeError:
            continue
        if _BINARY.search(text := text.rstrip("\x00\x1a")):
            continue
        if not (text := _tidy(text)):
            raise InvalidValueError(f"{path!r} has no text in it")
        return Document(text, "Windows-1252" if encoding == "cp1252" else None)
    raise InvalidValueError(f"{path!r} is not text in UTF-8, UTF-16 or Windows-1252: save it as plain text in UTF-8")


def _encodings(data: bytes) -> list[str]:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return [encoding]
    # Without a mark, UTF-16 shows as zeros on one side: the high bytes of spaces, digits and Latin letters.
    even, odd = data[::2].count(0), data[1::2].count(0)
    if max(even, odd) > len(data) / 50 + 4 * min(even, odd):
        return ["utf-16-be" if even > odd else "utf-16-le", "utf-8"]
    return ["utf-8", "cp1252"]


def _tidy(text: str) -> str:
    """Drop what nobody sees, since each stray character would cost a token."""
    text = _INVISIBLE.sub("", text).replace("\N{NO-BREAK SPACE}", " ")
    text = unicodedata.normalize("NFC", text)
    return "\n".join(line.rstrip() for line in text.splitlines()).strip("\n")
