"""Takes a request's media as the engine's own, so that the caller may reuse or overwrite theirs."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from prefixkv.errors import InvalidValueError

T = TypeVar("T")


@dataclass(frozen=True)
class Source:
    name: str
    """How errors refer to it."""
    content: Any = field(repr=False)
    """Pixels or samples, or a file's bytes. Those tell whether it was seen before, with no need to decode it."""


def read_source(kind: str, index: int, given: Any, copy: Callable[[Any, str], Any]) -> Source:
    path = given if isinstance(given, str | os.PathLike) else getattr(given, "filename", None)
    name = f"{kind} {index}" + (f" ({os.fspath(path)!r:.200})" if path else "")
    return Source(name, take(given, name, copy))


def take(given: Any, name: str, copy: Callable[[Any, str], T]) -> bytes | T:
    """The bytes of a path's file, or a `copy` of anything else."""
    if not isinstance(given, str | os.PathLike):
        return copy(given, name)
    if isinstance(given, str) and given.startswith(("http://", "https://", "data:")):
        raise InvalidValueError(f"{name} is a URL, and the engine fetches nothing: pass its contents or a path to it")
    try:
        return Path(os.path.expanduser(given)).read_bytes()
    except (OSError, ValueError) as error:
        raise InvalidValueError(f"{name} cannot be read: {error}") from error


def name_all(sources: list[Source]) -> str:
    return " and ".join(source.name for source in sources)
