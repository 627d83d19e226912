"""The kinds of layer group. Each says which positions a query reads, and the rest of the core follows from that."""

from __future__ import annotations

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar, Final

import numpy as np

from prefixkv._checks import check_int, check_type, describe, is_ordered
from prefixkv.errors import InvalidTypeError, InvalidValueError, StateError

MAX_GROUPS = 256
NEVER: Final = 2**61  # A position that no sequence reaches. Compiled code is slow on ints that are twice as large.


class GroupKind(ABC):
    """What the layers of one group attend to: every position from `first_position` up to the query's own."""

    name: ClassVar[str]
    """What routers call it."""

    @property
    @abstractmethod
    def key_field(self) -> str | int | None:
        """What stands for it in the keys of tiers. Kinds that read different positions must differ in this."""

    @abstractmethod
    def first_position(self, query: Any) -> Any:
        """Return the first position, from 0 on, that `query` reads. It never falls as that int or numpy array rises."""

    def first_query_from(self, position: int) -> int:
        """Find the first query that reads nothing before `position`. Override the search to save time."""
        return bisect_left(range(NEVER), position, key=self.first_position)

    def peak_queries(self, length: int) -> range:
        """Span at least the queries below `length` that read more positions than the next. Override it to save time."""
        return range(length)


@dataclass(frozen=True)
class Full(GroupKind):
    """Full attention: a query reads every position up to its own."""

    name = "full_attention"
    key_field = None

    def first_position(self, query: Any) -> Any:
        """Return 0."""
        return query * 0


@dataclass(frozen=True)
class Window(GroupKind):
    """Sliding-window attention: a query reads the last `size` positions, its own included."""

    size: int
    name = "sliding_window"

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", check_int("a window", self.size, 1))

    @property
    def key_field(self) -> int:
        """Its size, as the `windows` argument spells it."""
        return self.size

    def first_position(self, query: Any) -> Any:
        """Return the start of the window that ends at `query`."""
        return (query - self.size + 1) * (query >= self.size)

    def first_query_from(self, position: int) -> int:
        """Return the query whose window starts at `position`."""
        return position + self.size - 1

    def peak_queries(self, length: int) -> range:
        """List none: a window never shrinks."""
        return range(0)


@dataclass(frozen=True)
class Chunked(GroupKind):
    """Chunked local attention: positions fall into chunks of `size`, and a query reads its own chunk up to itself."""

    size: int
    name = "chunked_local_attention"

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", check_int("a chunk's size", self.size, 1))

    @property
    def key_field(self) -> str:
        """Text, so that it differs from a window of the same size."""
        return f"chunked {self.size}"

    def first_position(self, query: Any) -> Any:
        """Return the start of the chunk in which `query` lies."""
        return query - query % self.size

    def first_query_from(self, position: int) -> int:
        """Return the first start of a chunk from `position` on."""
        return position + -position % self.size

    def peak_queries(self, length: int) -> range:
        """List the last query of each chunk."""
        return range(self.size - 1, length, self.size)


@dataclass(frozen=True)
class Recurrent:
    """A model's recurrent layers, such as Mamba's. They keep a state for each sequence, and no KV."""

    blocks: int
    """How many of the pool's blocks one checkpoint of that state fills."""
    draft_states: bool = False
    """Whether the host rolls its working state back over the rejected drafts of a sequence's latest step."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "blocks", check_int("a checkpoint's blocks", self.blocks, 1))
        check_type("draft_states", self.draft_states, bool)


Kinds = tuple[GroupKind, ...]
Windows = tuple[int | None, ...]


def kind_of(window: int | None) -> GroupKind:
    return Full() if window is None else Window(window)


def read_kinds(groups: Iterable[GroupKind] | None, windows: Iterable[int | None], is_recurrent: bool) -> Kinds:
    """Check the two arguments by which a host can describe its layer groups."""
    if groups is not None and not (isinstance(windows, tuple) and windows == (None,)):
        raise InvalidValueError("groups and windows say the same thing: pass only one of them")
    name, example = ("windows", "(None, 4096)") if groups is None else ("groups", "(Full(), Window(4096))")
    if not is_ordered(given := windows if groups is None else groups):
        raise InvalidTypeError(f"{name} needs an entry per layer group, as in {example}, not {describe(given)}")
    kinds = tuple(map(kind_of, windows) if groups is None else groups)
    for kind in kinds:
        check_type("each of groups", kind, GroupKind)
        if type(kind).__module__ != __name__:
            _check_own_kind(kind)
    hint = "" if kinds else ", without recurrent layers,"
    check_int(f"the number of {name}{hint}", len(kinds), 0 if is_recurrent else 1, MAX_GROUPS)
    return kinds


def _check_own_kind(kind: GroupKind) -> None:
    check_type(f"the name of {kind}", getattr(kind, "name", None), str)
    check_type(f"peak_queries of {kind}", kind.peak_queries(1), range)
    with suppress(TypeError, ValueError):
        firsts = np.asarray(kind.first_position(queries := np.arange(2**16)))
        if firsts.dtype.kind == "i" and (np.diff(firsts, prepend=0) >= 0).all() and (firsts <= queries).all():
            return
    raise InvalidValueError(f"first_position of {kind} must map an array to ints from 0 to each query that never fall")


def key_fields(kinds: Kinds) -> list[str | int | None]:
    """List what stands for each kind in the keys of tiers. A host's own is named too, so it can equal none of ours."""
    return [k.key_field if type(k).__module__ == __name__ else f"{type(k).__qualname__} {k.key_field}" for k in kinds]


def as_windows(kinds: Kinds) -> Windows:
    """Spell `kinds` as the `windows` argument does. Raises `StateError` for a kind that it cannot express."""
    if not all(type(kind) in (Full, Window) for kind in kinds):
        raise StateError(f"windows cannot express the groups {kinds}: read groups instead")
    return tuple(kind.size if isinstance(kind, Window) else None for kind in kinds)
