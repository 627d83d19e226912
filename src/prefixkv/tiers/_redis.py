"""A store in a Valkey or Redis server: a string per block.

The tags are part of each name. An index of them would be a key too, which the server could evict, and a drop
would then miss entries without knowing it.
"""

from __future__ import annotations

from collections.abc import Iterator, Set
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import redis

from prefixkv.errors import InvalidValueError
from prefixkv.tiers._format import Entry, header

_PREFIX = b"prefixkv:"
_TTL_SECONDS = 7 * 24 * 3600  # Lets the `volatile-*` policies evict entries, and retired models' entries go.
_SCAN_COUNT = 1000


class RedisStore:
    def __init__(self, url: str, timeout: float) -> None:
        try:
            parts = urlsplit(url)
            # A password with a bare "/", "?" or "#" would be cut there, and its start taken for the host.
            if "@" in parts.fragment + parts.query + ("" if parts.scheme == "unix" else parts.path):
                raise ValueError
            if not (parts.path if parts.scheme == "unix" else parts.hostname):
                raise ValueError
            pool: Any = redis.ConnectionPool.from_url(url, protocol=2, socket_read_size=2**20)
            options = pool.connection_kwargs
            options.update(socket_timeout=timeout, socket_connect_timeout=timeout, decode_responses=False)
            pool.connection_class(**options)  # Rejects unknown options now. It does not connect.
        except (ValueError, TypeError, redis.RedisError):
            pool = None  # The error may quote the URL, so it must not become the context of ours.
        if pool is None:
            raise InvalidValueError(
                "the store's URL cannot be used: write redis://[[user]:password@]host[:port][/db] or unix:///path, "
                "with the password percent-encoded and only options that the redis client knows"
            )
        self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        self._secrets = [str(value) for name, value in options.items() if "password" in name and value]
        self._client: Any = redis.Redis(connection_pool=pool)

    def find(self, entries: list[Entry]) -> list[bool]:
        return self._each("EXISTS", entries)

    def read(self, entries: list[Entry], payload_bytes: int) -> list[bytes | None]:
        with self._plain_errors():
            return list(self._client.mget(list(map(_name, entries))))

    def discard(self, entry: Entry) -> None:
        self._each("UNLINK", [entry])

    def touch(self, entries: list[Entry]) -> list[bool]:
        return self._each("EXPIRE", entries, _TTL_SECONDS)

    def write(self, entries: list[Entry]) -> Iterator[Entry]:
        with self._plain_errors(), self._client.pipeline(transaction=False) as pipeline:
            for entry in entries:
                assert entry.data is not None
                pipeline.set(_name(entry), header(entry, entry.data.data) + entry.data.data, ex=_TTL_SECONDS)
            replies = pipeline.execute(raise_on_error=False)  # Raising would quote the command, KV included.
            for entry, reply in zip(entries, replies):
                if isinstance(reply, Exception):
                    raise reply
                yield entry

    def drop(self, tags: Set[bytes]) -> Iterator[int]:
        wanted, cursor = {tag.hex().encode() for tag in tags}, None
        with self._plain_errors():
            while cursor != 0:
                cursor, names = self._client.scan(cursor or 0, match=_PREFIX + b"*", count=_SCAN_COUNT)
                stale = [name for name in names if not wanted.isdisjoint(name.split(b":")[2:])]
                yield self._client.unlink(*stale) if stale else 0

    def close(self) -> None:
        self._client.connection_pool.disconnect()

    def _each(self, command: str, entries: list[Entry], *arguments: int) -> list[bool]:
        with self._plain_errors(), self._client.pipeline(transaction=False) as pipeline:
            for entry in entries:
                pipeline.execute_command(command, _name(entry), *arguments)
            return list(map(bool, pipeline.execute()))

    @contextmanager
    def _plain_errors(self) -> Iterator[None]:
        """Raise built-in errors that hold no password; a server may quote the command that it refuses."""
        try:
            yield
        except Exception as error:
            text = f"{type(error).__name__}: {error}".partition("with args beginning")[0]
            for secret in self._secrets:
                text = text.replace(secret, "***")
            if isinstance(error, redis.TimeoutError):
                raise TimeoutError(text) from None
            raise (ConnectionError if isinstance(error, redis.ConnectionError) else OSError)(text) from None


def _name(entry: Entry) -> bytes:
    return _PREFIX + ":".join(part.hex() for part in (entry.key, *entry.tags)).encode()
