"""The nodes of a cluster as one of them sees it. `RedisCluster` knows only those that serve slots."""

from __future__ import annotations

from collections.abc import Set
from typing import NamedTuple

from prefixkv.tiers._redis_server import Server
from prefixkv.tiers._redis_url import Address


class Node(NamedTuple):
    """A line of CLUSTER NODES."""

    id: str
    ip: str
    hostname: str
    port: int
    flags: list[str]
    primary_id: str
    epoch: str
    """It rises when the node takes a slot over, which shows a slot that has left and come back."""
    slots: list[str]
    """`first-last` or `slot`. On the node's own line, also `[slot->-target]` and `[slot-<-source]`."""

    @property
    def seems_down(self) -> bool:
        return not {"fail", "fail?", "noaddr"}.isdisjoint(self.flags)


def list_nodes(server: Server) -> list[Node]:
    nodes = []
    # As two words, the command escapes redis-py's parser, which keys nodes by address and differs between versions.
    for line in server.client.execute_command("CLUSTER", "NODES").decode().splitlines():
        node_id, endpoint, flags, primary_id, _, _, epoch, _, *slots = line.split()
        address, hostname, *_ = f"{endpoint},".split(",")
        ip, _, port = address.partition("@")[0].rpartition(":")
        nodes.append(Node(node_id, ip, hostname, int(port), flags.split(","), primary_id, epoch, slots))
    return nodes


def locate(nodes: list[Node], hosts: Set[str], default_host: str) -> list[tuple[Node, Address]]:
    """By IP or by name, whichever the cluster gives its clients: `hosts` are some that it gave."""
    uses_ips = any(node.ip in hosts for node in nodes)
    return [(node, ((node.ip if uses_ips else node.hostname) or default_host, node.port)) for node in nodes]
