"""Commands for a cluster. `RedisCluster` maps keys to nodes and follows redirections.

Each node gets a plain pipeline. A cluster pipeline would repeat the commands of a frozen node one by one, and wait
a whole time-out for each.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Set
from typing import Any

import redis
from redis.cluster import ClusterNode, RedisCluster

from prefixkv.tiers._redis_cluster_drop import drop_from_cluster
from prefixkv.tiers._redis_nodes import Node, list_nodes, locate
from prefixkv.tiers._redis_server import UNUSED_NAMES, Command, Server, checked, is_redirection, run_pipeline
from prefixkv.tiers._redis_url import Address, ServerURL

_KEYLESS_CHECKS = ("CLUSTER", "SLOTS"), ("INFO", "replication"), ("ASKING",)


class Cluster:
    """Making one connects, and raises unless every slot has a primary that answers.

    A prompt's blocks are spread over all shards and a hit ends at the first that is missing, so a cluster that
    lacks a shard is of next to no use. Taking it as down keeps requests from waiting on that shard.
    """

    _client: Any

    def __init__(self, url: ServerURL, address: Address, seed: Server) -> None:
        self._url = url
        self._seed, self._seed_host = seed, address[0]
        self._pools: list[Any] = []
        host = f"[{address[0]}]" if ":" in address[0] else address[0]
        try:
            checked(seed.run(_KEYLESS_CHECKS))  # So that an ACL that could write and never delete is refused at once.
            self._client = RedisCluster(
                url=f"redis://{host}:{address[1]}",
                connection_pool_class=self._new_pool,
                protocol=2,
                require_full_coverage=True,
            )
            for node in self._client.get_primaries():
                replies = run_pipeline(self._client.get_redis_connection(node), [("EXISTS", UNUSED_NAMES[0])])
                checked([reply for reply in replies if not is_redirection(reply)])
            self.addresses = [address for node, address in self._locate_nodes() if not node.seems_down]
        except BaseException:
            self.close()
            raise

    def run(self, commands: list[Command]) -> list[Any]:
        nodes = [self._client.get_node_from_key(command[1]) for command in commands]
        places: dict[str, list[int]] = defaultdict(list)
        for at, node in enumerate(nodes):
            places[node.name].append(at)
        replies: list[Any] = [None] * len(commands)
        for share in places.values():
            connection = self._client.get_redis_connection(nodes[share[0]])
            for at, reply in zip(share, run_pipeline(connection, (commands[at] for at in share))):
                replies[at] = self._follow(commands[at], reply) if is_redirection(reply) else reply
        return replies

    def read(self, names: list[bytes]) -> list[bytes | None]:
        return [value for (value,) in checked(self.run([("MGET", name) for name in names]))]

    def drop(self, tags: Set[bytes]) -> Iterator[int]:
        return drop_from_cluster(self._url, self._locate_nodes, tags)

    def close(self) -> None:
        self._seed.close()
        for pool in self._pools:
            pool.disconnect()

    def _locate_nodes(self) -> list[tuple[Node, Address]]:
        return locate(list_nodes(self._seed), {node.host for node in self._client.get_nodes()}, self._seed_host)

    def _follow(self, command: Command, redirection: Any) -> Any:
        node = self._client.get_node_from_key(command[1])  # An earlier redirection may have renewed the map.
        # redis-py knows only nodes that have slots, and so not a new one that is importing its first.
        target = ClusterNode(redirection.host or node.host, redirection.port)  # type: ignore[no-untyped-call]
        self._client.nodes_manager.nodes_cache.setdefault(target.name, target)
        try:
            return self._client.execute_command(*command, target_nodes=node)  # Naming the node turns retries off.
        except redis.ResponseError as refusal:
            return refusal

    def _new_pool(self, host: str, port: int, redis_connect_func: Any, **ignored: Any) -> Any:
        """`RedisCluster` drops options that it does not know, and in redis-py 5 `ssl_check_hostname` is one."""
        self._pools.append(self._url.new_pool((host, port), redis_connect_func=redis_connect_func))
        return self._pools[-1]
