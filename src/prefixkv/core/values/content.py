"""Everything that KV depends on, in the form that the core compares: a scope, tokens and media spans."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from itertools import zip_longest
from operator import attrgetter
from typing import NamedTuple

from prefixkv.core.values.arrays import Ints, as_numpy
from prefixkv.core.values.digest import digest, encode_scalar

_NO_TOKEN = b"\xff\xff\xff\xff"  # Opens a span's key, so that it cannot be mistaken for the tokens around it.

Dependency = tuple[str, str | bytes | int | None]
"""Something that KV depends on and the host can name, such as `("adapter", "sql")`."""


class Scope(NamedTuple):
    """What all of a sequence's KV depends on. Different scopes share nothing."""

    key: bytes
    adapter: str | int | None
    version: str | bytes | int | None
    salt: str | bytes | None

    @classmethod
    def of(cls, adapter: str | int | None, version: str | bytes | int | None, salt: str | bytes | None) -> Scope:
        return cls(encode_scalar(adapter) + encode_scalar(version) + encode_scalar(salt), adapter, version, salt)

    def dependencies(self) -> list[Dependency]:
        """List what `invalidate` can name it by."""
        return [(field, name) for field, name in (("adapter", self.adapter), ("salt", self.salt)) if name is not None]


class Span(NamedTuple):
    """Positions [start, end) that belong to one piece of media."""

    start: int
    end: int
    digest: str | bytes
    atomic: bool
    key: bytes

    @classmethod
    def of(cls, start: int, end: int, media: str | bytes, atomic: bool, tokens: Ints) -> Span:
        # Attention inside an atomic span may run both ways, so its first block depends on its last token.
        inside = tokens[start:end].tobytes() if atomic else None
        return cls(start, end, media, atomic, _NO_TOKEN + digest(start, end, media, inside))

    def cut(self, end: int) -> Span:
        """Return what a truncation leaves. It differs from this span, and from a shorter one with the same digest."""
        return self._replace(end=end, key=_NO_TOKEN + digest(self.key, end))


Spans = tuple[Span, ...]
_START, _END = attrgetter("start"), attrgetter("end")


def spans_within(spans: Spans, start: int, end: int) -> Spans:
    """Return those of the sorted `spans` that overlap [start, end)."""
    return spans and spans[bisect_right(spans, start, key=_END) : bisect_left(spans, end, key=_START)]


class Content:
    """The tokens from position `offset` on, with the spans that overlap them."""

    __slots__ = ("offset", "scope", "spans", "tokens")

    def __init__(self, scope: Scope, tokens: Ints, spans: Spans, offset: int = 0) -> None:
        self.scope = scope
        self.tokens = tokens
        self.spans = spans
        self.offset = offset

    def key(self, start: int, end: int) -> bytes:
        """Spell out the positions [start, end) as bytes. At the same `start`, equal keys mean equal content.

        Each span stands before its first token, so that sorted keys are sorted by where their content differs.
        """
        tokens, offset = self.tokens, self.offset
        if not self.spans:
            return tokens[start - offset : end - offset].tobytes()
        pieces = []
        for span in spans_within(self.spans, start, end):
            first = max(start, span.start)
            pieces += [tokens[start - offset : first - offset].tobytes(), span.key]
            start = first
        return b"".join([*pieces, tokens[start - offset : end - offset].tobytes()])

    def atomic_ranges(self) -> list[tuple[int, int]]:
        return [(span.start, span.end) for span in self.spans if span.atomic] if self.spans else []

    def longest_possible_hit(self, unit: int) -> int:
        """Return the hit, in multiples of `unit` tokens, that a request would get if all of this were cached."""
        return self.boundary_before(len(self.tokens) - 1, unit)

    def boundary_before(self, position: int, unit: int) -> int:
        """Return the last multiple of `unit`, from 0 up to `position`, that cuts no atomic span."""
        length = max(0, position) // unit * unit
        for start, end in reversed(self.atomic_ranges()):
            if start < length < end:
                length = start // unit * unit
        return length

    def has_media(self, media: object) -> bool:
        return any(span.digest == media for span in self.spans)

    def agrees_until(self, other: Content, limit: int) -> int:
        """Find the first position, at most `limit`, where tokens or media differ from `other`, which starts at 0."""
        end = self.tokens_agree_until(other, limit)
        if self.spans or other.spans:
            start = self.offset
            for pair in zip_longest(spans_within(self.spans, start, end), spans_within(other.spans, start, end)):
                if pair[0] != pair[1]:
                    return max(start, min(span.start for span in pair if span is not None))
        return end

    def tokens_agree_until(self, other: Content, limit: int) -> int:
        start, mine = self.offset, self.tokens
        theirs = other.tokens[start : min(limit, start + len(mine))]
        if len(theirs) < len(mine):
            mine = mine[: len(theirs)]
        if mine == theirs:
            return start + len(mine)
        return start + int((as_numpy(mine) != as_numpy(theirs)).argmax())
