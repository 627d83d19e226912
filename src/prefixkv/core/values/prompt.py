"""The immutable values with which a host says what a request's KV depends on."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from prefixkv._checks import check_int, check_name, check_salt, check_type, describe
from prefixkv.core.arrays.ints import Ints
from prefixkv.core.values.content import Content, Mark, Scope, Span, Spans, outside_atomic
from prefixkv.core.values.tokens import MAX_TOKENS, TokensLike, read_tokens
from prefixkv.errors import InvalidTypeError, InvalidValueError

_PLAIN = Scope.of(None, None, None)


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter: its ID, and what tells one load of it from the next, such as `digest(weights)`.

    It acts from position `start` on, as an activated LoRA does. What comes before is the base model's, and shared.
    Raises `InvalidTypeError` unless `name` is a str or int and `version` is a str, bytes or int.
    """

    name: str | int
    version: str | bytes | int
    start: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", check_name("an adapter's name", self.name, str))
        object.__setattr__(self, "version", check_name("an adapter's version", self.version, str, bytes))
        object.__setattr__(self, "start", check_int("an adapter's start", self.start, 0, MAX_TOKENS))

    def __getstate__(self) -> list[object]:
        return [self.name, self.version, self.start]

    def __setstate__(self, state: list[object]) -> None:
        """A stored one may have no `start`."""
        vars(self).update(zip(("name", "version", "start"), state))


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
    copied. Prompts with different salts share nothing but the tokens before `salt_start`, which are public. That, or an
    adapter's start, counts from the start of an atomic span that it lies in. Raises `InvalidTypeError` or
    `InvalidValueError` for bad tokens, and for a span that leaves the prompt or overlaps another.
    """

    __slots__ = ("_content",)

    def __init__(
        self,
        tokens: TokensLike,
        *,
        adapter: Adapter | None = None,
        media: Iterable[Media] = (),
        salt: str | bytes | None = None,
        salt_start: int = 0,
    ) -> None:
        ids = read_tokens(tokens)
        if not ids:
            raise InvalidValueError("the prompt is empty: it needs at least one token")
        if type(salt_start) is not int or salt_start:
            salt_start = check_int("salt_start, a position in the prompt,", salt_start, 0, len(ids))
            if salt_start and salt is None:
                raise InvalidValueError("salt_start says where the salt starts to count, so it needs a salt")
        spans = () if type(media) is tuple and not media else _read_spans(media, ids)
        scope = _PLAIN if adapter is None and salt is None else _read_scope(adapter, salt, salt_start, spans)
        self._content = Content(scope, ids, spans)

    @property
    def tokens(self) -> NDArray[np.int32]:
        """The token ids, int32 and read-only."""
        return np.frombuffer(memoryview(self._content.tokens).toreadonly(), np.int32)

    @property
    def adapter(self) -> Adapter | None:
        """The adapter, if any."""
        scope = self._content.scope
        start = mark.start if (mark := scope.mark_of("adapter")) else 0
        return None if scope.adapter is None or scope.version is None else Adapter(scope.adapter, scope.version, start)

    @property
    def media(self) -> tuple[Media, ...]:
        """The media spans, in order of position."""
        return tuple(Media(s.start, s.end - s.start, s.digest, s.atomic) for s in self._content.spans)

    @property
    def salt(self) -> str | bytes | None:
        """The salt, if any."""
        return self._content.scope.salt

    @property
    def salt_start(self) -> int:
        """How many tokens, from the start, are shared between salts."""
        return self._content.scope.start_of("salt")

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

    def _identity(self) -> tuple[Scope, bytes]:
        return self._content.scope, self._content.key(0, len(self))


def content_of(prompt: Prompt | TokensLike, key_lookahead: int) -> Content:
    """The content of a prompt, or of bare tokens. Callers must not change it."""
    content = (prompt if isinstance(prompt, Prompt) else Prompt(prompt))._content
    return Content(content.scope.with_lookahead(), content.tokens, content.spans) if key_lookahead else content


def _read_scope(adapter: Adapter | None, salt: str | bytes | None, salt_start: int, spans: Spans) -> Scope:
    check_salt(salt)
    if adapter is not None and not isinstance(adapter, Adapter):
        raise InvalidTypeError(f"adapter must be an Adapter(name, version), not {describe(adapter)}")
    name, version, start = (None, None, 0) if adapter is None else (adapter.name, adapter.version, adapter.start)
    marks, salt_start = [], outside_atomic(spans, salt_start)
    if start:  # Two starts in one atomic span give different KV, so the key has the exact one.
        marks.append(Mark.of(outside_atomic(spans, start), start, ("adapter", name), version))
    if salt_start:
        marks.append(Mark.of(salt_start, salt_start, ("salt", salt)))
    root = Scope.of(None if start else name, None if start else version, None if salt_start else salt)
    return Scope(root.key, name, version, salt, tuple(marks)) if marks else root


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
