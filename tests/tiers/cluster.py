"""A real cluster on loopback, whose slots a test can move a step at a time."""

from itertools import pairwise

from redis.crc import key_slot

from tests.tiers.rig import until
from tests.tiers.server import PASSWORD

SLOTS = 16384


def node_id(node):
    return node.ask("CLUSTER", "MYID")


class Cluster:
    def __init__(self, nodes, num_shards):
        """The first `num_shards` nodes share the slots, and the others are primaries with none."""
        self.nodes = nodes
        for node, (first, end) in zip(nodes, pairwise(SLOTS * at // num_shards for at in range(num_shards + 1))):
            node.ask("CLUSTER", "ADDSLOTSRANGE", first, end - 1)
        for at, node in enumerate(nodes):
            node.ask("CLUSTER", "SET-CONFIG-EPOCH", at + 1)
        for at, node in enumerate(nodes):
            for other in nodes[:at]:
                node.ask("CLUSTER", "MEET", "127.0.0.1", other.port, other.bus_port)
        until(self.is_healthy)

    def is_healthy(self):
        views = [node.ask("CLUSTER", "NODES") for node in self.nodes]
        are_met = all(view.count(b" connected") == len(self.nodes) and b"handshake" not in view for view in views)
        return are_met and all(b"cluster_state:ok" in node.ask("CLUSTER", "INFO") for node in self.nodes)

    def names(self):
        return {name for node in self.nodes for name in node.client.scan_iter(count=1000)}

    def restart(self, node):
        assert node.start()
        until(self.is_healthy)

    def migration(self, name, source, target):
        return Migration(self, key_slot(name), source, target)


class Migration:
    def __init__(self, cluster, slot, source, target):
        self.cluster, self.slot, self.source, self.target = cluster, slot, source, target

    def begin(self):
        self.target.ask("CLUSTER", "SETSLOT", self.slot, "IMPORTING", node_id(self.source))
        self.source.ask("CLUSTER", "SETSLOT", self.slot, "MIGRATING", node_id(self.target))
        return self

    def move_keys(self):
        if names := self.source.ask("CLUSTER", "GETKEYSINSLOT", self.slot, 1000):
            self.source.ask("MIGRATE", "127.0.0.1", self.target.port, "", 0, 60_000, "AUTH", PASSWORD, "KEYS", *names)
        return self

    def finish(self):
        self.move_keys()
        others = [node for node in self.cluster.nodes if node not in (self.target, self.source)]
        self.target.ask("CLUSTER", "SETSLOT", self.slot, "NODE", node_id(self.target))
        for node in (self.source, *others):
            node.ask("CLUSTER", "SETSLOT", self.slot, "NODE", node_id(self.target))
        until(self.epochs_agree)  # Or a late message could undo a second move of the slot.

    def epochs_agree(self):
        views = [node.ask("CLUSTER", "NODES").splitlines() for node in self.cluster.nodes]
        return len({frozenset((line.split()[0], line.split()[6]) for line in view) for view in views}) == 1

    def reverse(self):
        Migration(self.cluster, self.slot, self.target, self.source).begin().finish()
