"""A deletion from a cluster whose slots may be moving.

The primaries are scanned one after another, so a key can escape by migrating from one that is still to be scanned
to one that has been. So each is asked about its own slots before and after a round of scans. A slot is finished
once a round leaves what they say of it unchanged, and rounds go on until all slots are finished.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Set
from contextlib import ExitStack, closing

from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from prefixkv.tiers._redis_nodes import Node, list_nodes
from prefixkv.tiers._redis_server import Server, checked, is_redirection
from prefixkv.tiers._redis_url import Address, ServerURL

_MIGRATING, _IMPORTING = "->-", "-<-"


def drop_from_cluster(
    url: ServerURL, locate_nodes: Callable[[], list[tuple[Node, Address]]], tags: Set[bytes]
) -> Iterator[int]:
    unfinished = set(range(REDIS_CLUSTER_HASH_SLOTS))
    while unfinished:
        with ExitStack() as stack:
            servers = {
                node.id: stack.enter_context(closing(Server(url, address)))
                for node, address in locate_nodes()
                if _may_have_keys(node)
            }
            finished = yield from _round(servers, tags)
        if unfinished.isdisjoint(finished):
            raise OSError(
                f"slot {min(unfinished)} is moving, has no primary, or has keys on a node that does not own it, so a "
                "deletion is unfinished: if that lasts, run `valkey-cli --cluster fix` or `redis-cli --cluster fix`"
            )
        unfinished -= finished


def _round(servers: dict[str, Server], tags: Set[bytes]) -> Generator[int, None, set[int]]:
    """Delete from every primary and its replicas. Returns the slots from which no key can have escaped."""
    views = {node_id: list_nodes(server) for node_id, server in servers.items()}
    # News of a change of role can take many seconds to spread, so each node's own word counts.
    before = [node for node in map(_myself, views.values()) if "master" in node.flags]
    primaries = {node.id: servers[node.id] for node in before}
    importers = [node.id for node in before if any(_IMPORTING in field for field in node.slots)]
    refused = set()
    # The keys of a half-migrated slot move one way, so a last scan of its importer finds those that got away.
    for node_id in (*primaries, *importers):
        server, asking = primaries[node_id], [("ASKING",)] * (node_id in importers)
        for names in server.scan(tags):
            replies = server.run(command for name in names for command in (*asking, ("UNLINK", name)))
            deleted = replies[len(asking) :: len(asking) + 1]
            checked([reply for reply in deleted if not is_redirection(reply)])
            refused |= {key_slot(name) for name, reply in zip(names, deleted) if is_redirection(reply)}
            yield sum(reply == 1 for reply in deleted)
    offsets = {node_id: server.replication_offset() for node_id, server in primaries.items()}
    for node_id, server in primaries.items():
        replicas = [node for node in views[node_id] if node.primary_id == node_id and "fail" not in node.flags]
        yield from server.wait_for_replicas(offsets[node_id], len(replicas))
    after = _claims([_myself(list_nodes(server)) for server in primaries.values()])
    return {slot for slot, claims in _claims(before).items() if claims == after.get(slot)} - refused


def _claims(primaries: list[Node]) -> dict[int, list[str]]:
    """What the primaries say of each slot, leaving out slots whose keys may be on none of them."""
    ids = {node.id for node in primaries}
    claims: dict[int, list[str]] = defaultdict(list)
    transfers = []
    for node in primaries:
        owner = f"{node.id} {node.epoch}"
        for field in node.slots:
            if field.startswith("["):
                transfers.append((node.id, field))
            else:
                first, _, last = field.partition("-")
                for slot in range(int(first), int(last or first) + 1):
                    claims[slot].append(owner)
    for node_id, field in transfers:
        slot, target = int(field[1:].partition("-")[0]), field[:-1].partition(_MIGRATING)[2]
        if target and target not in ids:
            claims.pop(slot, None)
        elif slot in claims:
            claims[slot].append(node_id + field)
    return claims


def _myself(nodes: list[Node]) -> Node:
    return next(node for node in nodes if "myself" in node.flags)


def _may_have_keys(node: Node) -> bool:
    """A primary without slots may be importing its first. If it is down, it was most likely replaced by a replica.

    To skip it is safe, since a slot that is migrating to a node that was not scanned stays unfinished.
    """
    return "master" in node.flags and (bool(node.slots) or not node.seems_down)
