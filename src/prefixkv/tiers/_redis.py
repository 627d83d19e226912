"""A store in Valkey or Redis, on one server or in a cluster: a string per block."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Set
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

import redis
from redis.exceptions import ClusterDownError, ReadOnlyError, RedisClusterException

from prefixkv.tiers._format import Entry, header
from prefixkv.tiers._redis_cluster import Cluster
from prefixkv.tiers._redis_server import Command, Server, checked, entry_name
from prefixkv.tiers._redis_url import Address, ServerURL

_T = TypeVar("_T")

_TTL_SECONDS = 7 * 24 * 3600  # Lets the `volatile-*` policies evict entries, and retired models' entries go.
_UNREACHABLE = ConnectionError, redis.ConnectionError, ClusterDownError, RedisClusterException


class RedisStore:
    """Each thread has a client of its own, which it throws away at any failure, and with it what it knew of slots."""

    def __init__(self, url: str, timeout: float) -> None:
        self._url = ServerURL(url, timeout)
        self.name = self._url.name
        self._seeds = [self._url.address]  # In the order to try them. Replaced and never changed, so it needs no lock.
        self._clients: dict[int, Server | Cluster] = {}

    def find(self, entries: list[Entry]) -> list[bool]:
        return self._each("EXISTS", entries)

    def read(self, entries: list[Entry], payload_bytes: int) -> list[bytes | None]:
        with self._plain_errors():
            return self._call(lambda client: client.read(list(map(entry_name, entries))))

    def discard(self, entry: Entry) -> None:
        self._each("UNLINK", [entry])

    def touch(self, entries: list[Entry]) -> list[bool]:
        return self._each("EXPIRE", entries, _TTL_SECONDS)

    def write(self, entries: list[Entry]) -> Iterator[Entry]:
        with self._plain_errors():
            replies = self._run([("SET", entry_name(entry), _value(entry), "EX", _TTL_SECONDS) for entry in entries])
            stored = next((at for at, reply in enumerate(replies) if isinstance(reply, Exception)), len(entries))
            # Other shards took theirs, but a block whose parent is missing only takes up room.
            if orphans := [entry for entry, reply in zip(entries[stored:], replies[stored:]) if reply is True]:
                with suppress(OSError):
                    self._each("UNLINK", orphans)
            yield from entries[:stored]
            checked(replies)

    def drop(self, tags: Set[bytes]) -> Iterator[int]:
        self._disconnect()  # The server may have joined a cluster since it was last asked.
        with self._plain_errors():
            yield from self._client().drop(tags)

    def close(self) -> None:
        for client in list(self._clients.values()):
            client.close()

    def _each(self, command: str, entries: list[Entry], *arguments: int) -> list[bool]:
        with self._plain_errors():
            return list(map(bool, checked(self._run([(command, entry_name(entry), *arguments) for entry in entries]))))

    def _run(self, commands: list[Command]) -> list[Any]:
        return self._call(lambda client: client.run(commands))

    def _call(self, request: Callable[[Server | Cluster], _T]) -> _T:
        if isinstance(client := self._clients.get(threading.get_ident()), Cluster):
            try:
                return request(client)
            except redis.ConnectionError:  # The node may have been replaced long ago, while this thread was idle.
                self._disconnect()
        return request(self._client())

    def _client(self) -> Server | Cluster:
        thread = threading.get_ident()
        if thread not in self._clients:
            self._clients[thread] = self._connect()
        return self._clients[thread]

    def _disconnect(self) -> None:
        if client := self._clients.pop(threading.get_ident(), None):
            client.close()

    def _connect(self) -> Server | Cluster:
        """Through the first node that answers, among the URL's and those of the cluster as it was last seen."""
        seeds = self._seeds
        for address in seeds:
            # If this one fails, or has a stale view of the cluster, the next try starts with another.
            self._seeds = [*(seed for seed in self._seeds if seed != address), address]
            with ExitStack() as on_failure:
                server = Server(self._url, address)
                on_failure.callback(server.close)
                try:
                    is_cluster_node = server.is_cluster_node()
                except (redis.ConnectionError, redis.TimeoutError):
                    if address == seeds[-1]:
                        raise
                    continue
                client = self._join(server, address) if is_cluster_node else server
                if is_cluster_node or address == self._url.address:
                    known = client.addresses if isinstance(client, Cluster) else []
                    self._seeds = list(dict.fromkeys([address, self._url.address, *known]))
                    on_failure.pop_all()
                    return client
        raise ConnectionError("no node of the cluster answers")

    def _join(self, server: Server, address: Address | None) -> Cluster:
        if address is None:
            raise ConnectionError("a cluster cannot be used through a Unix socket: give a node's redis:// URL")
        return Cluster(self._url, address, server)

    @contextmanager
    def _plain_errors(self) -> Iterator[None]:
        """Raise built-in errors that hold no password; a server may quote the command that it refuses."""
        try:
            yield
        except Exception as error:
            self._disconnect()
            text = f"{type(error).__name__}: {error}".partition("with args beginning")[0]
            if isinstance(error, ReadOnlyError):
                text += " Give the URL of the primary"
            for secret in self._url.secrets:
                text = text.replace(secret, "***")
            if isinstance(error, (redis.TimeoutError, TimeoutError)):
                raise TimeoutError(text) from None
            raise (ConnectionError if isinstance(error, _UNREACHABLE) else OSError)(text) from None


def _value(entry: Entry) -> bytes:
    assert entry.data is not None
    return header(entry, entry.data.data) + entry.data.data
