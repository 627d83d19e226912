"""One Valkey or Redis server, on its own or as a node of a cluster, and the names of the entries in it.

The tags are part of each name. An index of them would be a key too, which the server could evict, and a drop
would then miss entries without knowing it.
"""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Set
from typing import Any

import redis
from redis.exceptions import AskError, ClusterCrossSlotError, ClusterDownError, MovedError

from prefixkv.tiers._format import Entry
from prefixkv.tiers._redis_url import Address, ServerURL

Command = tuple[Any, ...]
"""A command's name, its key, and any other arguments."""

_PREFIX = b"prefixkv:"
UNUSED_NAMES = _PREFIX + b"a", _PREFIX + b"b"
"""No entry has them, and they hash to different slots."""

_CODES = {"ASK": AskError, "MOVED": MovedError, "CROSSSLOT": ClusterCrossSlotError, "CLUSTERDOWN": ClusterDownError}
_SCAN_COUNT = 1000
_ACK_SECONDS = 1.0  # How often a replica tells its primary how far it has got.
_POLL_SECONDS = 0.02


class Server:
    def __init__(self, url: ServerURL, address: Address | None) -> None:
        self.client: Any = redis.Redis(connection_pool=url.new_pool(address))
        self._timeout = url.timeout

    def is_cluster_node(self) -> bool:
        """Only a cluster refuses keys of two slots. Asking in this way takes no further permission."""
        try:
            self.client.exists(*UNUSED_NAMES)
        except redis.ResponseError as error:
            if _has_code(error, "CROSSSLOT", "CLUSTERDOWN"):
                return True
            raise
        return False

    def run(self, commands: Iterable[Command]) -> list[Any]:
        return run_pipeline(self.client, commands)

    def read(self, names: list[bytes]) -> list[bytes | None]:
        return list(self.client.mget(names))

    def drop(self, tags: Set[bytes]) -> Iterator[int]:
        self.client.unlink(UNUSED_NAMES[0])  # A replica refuses it. Its scan could miss what its primary has.
        for names in self.scan(tags):
            yield self.client.unlink(*names) if names else 0
        try:
            offset = self.replication_offset()
        except redis.ResponseError:
            return  # INFO is optional here: an ACL or a proxy may refuse it.
        yield from self.wait_for_replicas(offset)

    def scan(self, tags: Set[bytes]) -> Iterator[list[bytes]]:
        """The names that have any of `tags`, a page at a time."""
        wanted, cursor = {tag.hex().encode() for tag in tags}, None
        # A cursor means nothing to a restarted server. The pool would reconnect silently, and one connection fails.
        with self.client.client() as connection:
            while cursor != 0:
                cursor, names = connection.scan(cursor or 0, match=_PREFIX + b"*", count=_SCAN_COUNT)
                yield [name for name in names if not wanted.isdisjoint(name.split(b":")[2:])]

    def replication_offset(self) -> int:
        return int(self._replication().get("master_repl_offset", 0))

    def wait_for_replicas(self, offset: int, expected: int = 0) -> Iterator[int]:
        """Until all that are connected, and at least `expected`, have reached `offset`. Yields 0 as it waits.

        A failover to a replica that is behind would bring deleted entries back. WAIT cannot tell: it covers only
        the writes of its own connection, and an earlier try may have done the deleting.
        """
        deadline = time.monotonic() + _ACK_SECONDS + self._timeout
        while True:
            info = self._replication()
            replicas = [info.get(f"slave{number}", {}) for number in range(info.get("connected_slaves", 0))]
            if len(replicas) >= expected and all(replica.get("offset", offset) >= offset for replica in replicas):
                return
            if time.monotonic() > deadline:
                raise TimeoutError("a replica has not confirmed a deletion: bring it back, or remove it")
            time.sleep(_POLL_SECONDS)
            yield 0

    def close(self) -> None:
        self.client.connection_pool.disconnect()

    def _replication(self) -> Any:
        info = self.client.info("replication")
        if info.get("role") == "slave":
            raise OSError("a replica cannot delete its primary's entries: give the URL of the primary")
        return info


def entry_name(entry: Entry) -> bytes:
    return _PREFIX + ":".join(part.hex() for part in (entry.key, *entry.tags)).encode()


def run_pipeline(client: Any, commands: Iterable[Command]) -> list[Any]:
    """A refusal is returned as its command's reply. Raising it here would quote the command, KV included."""
    with client.pipeline(transaction=False) as pipeline:
        for command in commands:
            pipeline.execute_command(*command)
        return list(pipeline.execute(raise_on_error=False))


def checked(replies: list[Any]) -> list[Any]:
    for reply in replies:
        if isinstance(reply, Exception):
            raise reply
    return replies


def is_redirection(reply: object) -> bool:
    return isinstance(reply, Exception) and _has_code(reply, "ASK", "MOVED")


def _has_code(error: Exception, *codes: str) -> bool:
    """Outside `RedisCluster`, redis-py 5 gives these errors no class, and leaves their code in the text."""
    return any(isinstance(error, _CODES[code]) or str(error).startswith(f"{code} ") for code in codes)
