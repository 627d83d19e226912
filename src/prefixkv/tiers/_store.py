"""What a persistent store must do, and which one a location names."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Set
from typing import Protocol

from prefixkv._extras import require
from prefixkv.errors import InvalidTypeError, InvalidValueError
from prefixkv.tiers._format import Entry
from prefixkv.tiers._stats import Tally

READ_BYTES, WRITE_BYTES = 2**20, 8 * 2**20
"""The KV in one call to a store. Larger reads lose more to page faults in fresh buffers than they save in calls."""
BATCH_KEYS = 1024

_SCHEMES = ("redis", "rediss", "valkey", "valkeys", "unix")
_ADDRESS = re.compile(r"([^/]*@)?([\w.-]+|\[[\w:]+]):\d{4,5}(/\d*)?")  # A server's, with the scheme left out.


class Store(Protocol):
    """Any call may raise or hang. One thread reads while another writes."""

    name: str
    """For logs; it has no password."""

    def find(self, entries: list[Entry]) -> list[bool]:
        """Say which are there."""

    def read(self, entries: list[Entry], payload_bytes: int) -> list[bytes | None]:
        """Return the stored bytes of each, unchecked, or `None` if it is not there."""

    def discard(self, entry: Entry) -> None:
        """Delete one that was found to be damaged."""

    def touch(self, entries: list[Entry]) -> list[bool]:
        """Mark them as used, and say which are there."""

    def write(self, entries: list[Entry]) -> Iterator[Entry]:
        """Store their data, yielding those that were stored. Parents come first: without room, the last are lost."""

    def drop(self, tags: Set[bytes]) -> Iterator[int]:
        """Delete what has any of `tags`, yielding how many went at each step."""

    def close(self) -> None: ...


def open_store(location: str | os.PathLike[str], budget: int, timeout: float, tally: Tally) -> Store:
    # No message here shows the location, which may hold a password.
    text = os.fspath(location) if isinstance(location, os.PathLike) else location
    if not isinstance(text, str):
        raise InvalidTypeError(f"store must be a path or a URL, not {type(location).__name__}")
    scheme, is_url, rest = text.partition("://")
    if is_url and scheme.lower() in _SCHEMES:
        require("redis", "a Valkey or Redis store", "redis")
        from prefixkv.tiers._redis import RedisStore

        return RedisStore(f"{scheme.lower().replace('valkey', 'redis')}://{rest}", timeout)
    # `Path` turns "redis://host" into "redis:/host", which nobody means as a directory.
    if is_url or not text or text.partition(":/")[0] in _SCHEMES:
        schemes = ", ".join(f"{scheme}://" for scheme in _SCHEMES)
        raise InvalidValueError(f"store must be a directory's path, or a str that starts with one of {schemes}")
    if isinstance(location, str) and _ADDRESS.fullmatch(text):
        raise InvalidValueError("store looks like a server's address: start it with redis://, or ./ for a directory")
    from prefixkv.tiers._directory import DirectoryStore  # Needs fcntl, which host memory alone should not.

    return DirectoryStore(text, budget, tally)
