"""The immutable values with which a host says what a request's KV depends on."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from prefixkv._checks import check_int, check_name, check_salt, check_type, describe
from prefixkv.core.values.arrays import Ints
from prefixkv.core.values.content import Content, Scope, Span, Spans
from prefixkv.core.values.tokens import MAX_TOKENS, TokensLike, read_tokens
from prefixkv.errors import InvalidTypeError, InvalidValueError

_PLAIN = Scope.of(None, None, None)


@dataclass(frozen=True, slots=True)
class Adapter:
    """A LoRA adapter: its ID, and what tells one load of it from the next, such as `digest(weights)`.

    Raises `InvalidTypeError` unless `name` is a str or int and `version` is a str, bytes or int.
    """

    name: str | int
    version: str | bytes | int

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", check_name("an adapter's name", self.name, str))
        object.__setattr__(self, "version", check_name("an adapter's version", self.version, str, bytes))


@dataclass(frozen=True, slots=True)
class Media:
    """Positions [start, start + length), whose KV depends on more than their token ids.

    `digest` names the content: see `prefixkv.digest`. With `atomic`, no hit or chunk ends inside the span, as
    two-way attention within it requires. Raises `InvalidValueError` for an empty span or digest.
    """

    start: int
    length: int
    digest: bytes | str
    atomic: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "start", check_int("a media span's start", self.start, 0, MAX_TOKENS))
        object.__setattr__(self, "length", check_int("a media span's length", self.length, 1, MAX_TOKENS))
        check_type("a media span's digest", self.digest, bytes, str)
        check_type("atomic", self.atomic, bool)
        if not self.digest:
            raise InvalidValueError("a media span's digest is empty: pass digest(pixels)")


class Prompt:
    """Token ids and all else that their KV depends on. Immutable, and safe to build on any thread.

    `tokens` is a list, tuple, `array`, 1-D numpy array or CPU tensor of 1 to 2**24 ints in [0, 2**31); it is
    copied. Prompts with different salts share nothing. Raises `InvalidTypeError` or `InvalidValueError` for bad
    tokens, and for a span that leaves the prompt or overlaps another.
    """

    __slots__ = ("_content",)

    def __init__(
        self,
        tokens: TokensLike,
        *,
        adapter: Adapter | None = None,
        media: Iterable[Media] = (),
        salt: str | bytes | None = None,
    ) -> None:
        ids = read_tokens(tokens)
        if not ids:
            raise InvalidValueError("the prompt is empty: it needs at least one token")
        scope = _PLAIN if adapter is None and salt is None else _read_scope(adapter, salt)
        self._content = Content(scope, ids, () if type(media) is tuple and not media else _read_spans(media, ids))

    @property
    def tokens(self) -> NDArray[np.int32]:
        """The token ids, int32 and read-only."""
        return np.frombuffer(memoryview(self._content.tokens).toreadonly(), np.int32)

    @property
    def adapter(self) -> Adapter | None:
        """The adapter, if any."""
        _, name, version, _ = self._content.scope
        return None if name is None or version is None else Adapter(name, version)

    @property
    def media(self) -> tuple[Media, ...]:
        """The media spans, in order of position."""
        return tuple(Media(s.start, s.end - s.start, s.digest, s.atomic) for s in self._content.spans)

    @property
    def salt(self) -> str | bytes | None:
        """The salt, if any."""
        return self._content.scope.salt

    def __len__(self) -> int:
        return len(self._content.tokens)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Prompt) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __repr__(self) -> str:
        parts = [f"{len(self)} tokens"]
        if self.adapter is not None:
            parts.append(f"adapter {self.adapter.name!r}")
        if self.media:
            parts.append(f"{len(self.media)} media")
        if self.salt is not None:
            parts.append("salted")  # A salt is a secret, and reprs end up in logs.
        return f"<Prompt: {', '.join(parts)}>"

    def _identity(self) -> tuple[bytes, bytes]:
        return self._content.scope.key, self._content.key(0, len(self))


def content_of(prompt: Prompt | TokensLike) -> Content:
    """The content of a prompt, or of bare tokens. Callers must not change it."""
    return (prompt if isinstance(prompt, Prompt) else Prompt(prompt))._content


def _read_scope(adapter: Adapter | None, salt: str | bytes | None) -> Scope:
    check_salt(salt)
    if adapter is None:
        return Scope.of(None, None, salt)
    if not isinstance(adapter, Adapter):
        raise InvalidTypeError(f"adapter must be an Adapter(name, version), not {describe(adapter)}")
    return Scope.of(adapter.name, adapter.version, salt)


def _read_spans(media: Iterable[Media], tokens: Ints) -> Spans:
    if not isinstance(media, Iterable):
        raise InvalidTypeError(f"media must be a list of Media, not {describe(media)}")
    items = list(media)
    for item in items:
        check_type("each item of media", item, Media)
    spans: list[Span] = []
    for item in sorted(items, key=lambda item: item.start):
        start, end = item.start, item.start + item.length
        if end > len(tokens):
            raise InvalidValueError(f"media span [{start}, {end}) is outside the prompt of {len(tokens)} tokens")
        if spans and start < spans[-1].end:
            raise InvalidValueError(f"media span [{start}, {end}) overlaps [{spans[-1].start}, {spans[-1].end})")
        spans.append(Span.of(start, end, item.digest, item.atomic, tokens))
    return tuple(spans)
