"""A cluster whose nodes die and whose slots move. Most tests share one, over TLS, and leave it healthy."""

import os
import time
from contextlib import ExitStack, closing, suppress

import pytest
from redis.connection import AbstractConnection
from redis.crc import key_slot

from prefixkv import Prompt
from prefixkv.tiers._format import Entry
from prefixkv.tiers._redis import RedisStore
from prefixkv.tiers._redis_server import entry_name
from tests.tiers.cluster import Cluster, node_id
from tests.tiers.rig import PATIENCE, fill, ids, logged, until
from tests.tiers.server import COMMANDS, PASSWORD, Server

BLOCKS = 32
KEPT, TENANT, FULL = Prompt(ids(1, 97)), Prompt(ids(1, 97), salt="gone"), 96
"""24 blocks each, so that every shard has some."""


@pytest.fixture(scope="module")
def shared(certificates):
    with ExitStack() as stack:
        yield Cluster([Server.within(stack, certificates=certificates, is_node=True) for _ in range(4)], num_shards=3)


@pytest.fixture
def cluster(shared, monkeypatch):
    """Three shards that hold `KEPT` and `TENANT`, and a fourth node with no slots."""
    monkeypatch.setenv("SSL_CERT_FILE", os.devnull)  # Or each connection spends most of its time on the system's.
    for node in shared.nodes:
        node.client.flushall()
    fill(shared.nodes[0].url, KEPT, num_blocks=BLOCKS)
    shared.kept = shared.names()
    fill(shared.nodes[0].url, TENANT, num_blocks=BLOCKS)
    shared.tenant = shared.names() - shared.kept
    return shared


@pytest.fixture
def host(rig, cluster):
    return rig(BLOCKS, store=cluster.nodes[0].url)


@pytest.fixture
def before(monkeypatch):
    """`before(command, node, action)` runs the action once, just before a store sends that command to the node."""
    send, waiting = AbstractConnection.send_packed_command, []

    def send_after_actions(connection, chunks, *arguments, **options):
        for hook in list(waiting):
            command, node, action = hook
            if getattr(connection, "port", None) == node.port and f"\n{command}\r".encode() in b"".join(chunks):
                action()
                waiting.remove(hook)
        send(connection, chunks, *arguments, **options)

    monkeypatch.setattr(AbstractConnection, "send_packed_command", send_after_actions)
    yield lambda *hook: waiting.append(hook)
    assert not waiting, "an action was never due, or raised"


def tenants_name_on(node, cluster):
    return min(cluster.tenant.intersection(node.client.keys()))


def test_any_node_leads_to_all_entries_under_their_usual_names(rig, cluster, server):
    fill(server.url, KEPT, num_blocks=BLOCKS)
    assert cluster.kept == set(server.client.keys())
    assert [node.client.dbsize() > 0 for node in cluster.nodes] == [True, True, True, False]
    hosts = [rig(BLOCKS, store=node.url.replace("rediss", "valkeys")) for node in cluster.nodes[2:]]
    assert [(host.hit(TENANT), host.hit(Prompt(ids(1, 97), salt="other"))) for host in hosts] == [(FULL, 0)] * 2
    assert hosts[0].tiers.flush()  # Or it could write back what it has just evicted.
    hosts[1].manager.invalidate(salt="gone")
    assert (hosts[1].tiers.flush(), hosts[1].tiers.stats().deleted_blocks, cluster.names()) == (True, 24, cluster.kept)
    assert [(host.hit(TENANT), host.hit(KEPT), host.faults()) for host in hosts] == [(0, FULL, {})] * 2


def test_the_host_name_of_every_node_is_checked(rig, cluster, host, certificates, caplog):
    cluster.nodes[1].configure(certificates.options("elsewhere.invalid"))
    try:
        assert host.hit(KEPT) == 0 and "mismatch" in logged(caplog)[0]
        assert rig(BLOCKS, store=f"{cluster.nodes[0].url}&ssl_check_hostname=no").hit(KEPT) == FULL
    finally:
        cluster.nodes[1].configure(certificates.options("localhost"))


def test_the_documented_permissions_are_enough_and_fewer_allow_no_write(rig, cluster, caplog):
    needed = *COMMANDS, "command", "asking", "cluster|slots", "cluster|nodes", "info"
    url, *_ = [node.add_user(*needed) for node in cluster.nodes]
    host = rig(BLOCKS, store=url)
    host.manager.invalidate(salt="gone")
    assert (host.tiers.flush(), host.hit(KEPT), host.faults(), cluster.names()) == (True, FULL, {}, cluster.kept)
    url, *_ = [node.add_user(*needed[:-1]) for node in cluster.nodes]
    host = rig(BLOCKS, store=url)
    host.serve(TENANT), host.tiers.close()
    assert cluster.names() == cluster.kept and "'info'" in caplog.text and PASSWORD not in caplog.text


def test_a_full_shard_costs_the_end_of_a_prompt_and_allows_a_deletion(rig, cluster, host):
    host.manager.invalidate(salt="gone"), host.tiers.flush()
    cluster.nodes[1].configure({"maxmemory": 1})
    try:
        host.serve(TENANT), host.tiers.flush()
        stored = len(cluster.names() - cluster.kept)
        assert rig(BLOCKS, store=cluster.nodes[0].url).hit(TENANT) == 4 * stored < FULL
        assert (host.tiers.stats().unsaved_blocks, set(host.faults())) == (24 - stored, {"io"})
        host.manager.clear()
        assert host.tiers.flush() and not cluster.names()
    finally:
        cluster.nodes[1].configure({"maxmemory": 0})


def test_the_node_in_the_url_is_killed_during_a_load_a_save_and_a_deletion(rig, cluster, before, caplog):
    victim, new, arrivals = cluster.nodes[1], ids(201, 297), []
    loader, saver, deleter = hosts = [rig(BLOCKS, store=victim.url) for _ in range(3)]

    def wait_for_the_kill():
        arrivals.append(None)
        until(lambda: victim.process.returncode is not None)

    before("SET", victim, wait_for_the_kill), before("SCAN", victim, wait_for_the_kill)
    before("MGET", victim, lambda: (victim.client.save(), victim.stop()))
    saver.serve(new), deleter.manager.invalidate(salt="gone")
    until(lambda: len(arrivals) == 2)
    try:
        assert loader.hit(KEPT) == 0
        until(lambda: saver.tiers.stats().unsaved_blocks == 24)
        assert (deleter.tiers.flush(), deleter.tiers.flush(), deleter.tiers.stats().pending_drops) == (False, False, 1)
        for host in hosts:
            assert (host.hit(new), host.hit(KEPT), host.tiers.stats().store_available) == (0, 0, False)
            assert set(host.faults()) == {"unreachable"}
    finally:
        cluster.restart(victim)
    until(lambda: all(host.tiers.stats().store_available for host in hosts) and deleter.tiers.flush())
    assert [(host.hit(TENANT), host.hit(KEPT)) for host in hosts] == [(0, FULL)] * 3
    assert cluster.names().isdisjoint(cluster.tenant) and PASSWORD not in caplog.text


def test_a_frozen_node_costs_one_time_out_and_not_one_for_each_key(cluster):
    entries = [Entry(number.to_bytes(32, "little"), ()) for number in range(1000)]

    def answers(entries):
        with suppress(OSError):
            return store.find(entries) == [False] * len(entries)

    with closing(RedisStore(cluster.nodes[0].url, timeout=0.5)) as store:
        until(lambda: answers(entries))
        cluster.nodes[1].freeze()
        try:
            start = time.monotonic()
            assert not answers(entries) and time.monotonic() - start < PATIENCE
            # A probe must fail too, or requests would go on waiting for that node.
            assert not answers([entry for entry in entries if key_slot(entry_name(entry)) < 1000])
        finally:
            cluster.nodes[1].thaw()
        until(lambda: answers(entries))


@pytest.mark.parametrize(
    ("command", "target", "is_finished"), [("MGET", 2, True), ("MGET", 3, False), ("SET", 2, False), ("SET", 3, True)]
)
def test_a_slot_that_moves_during_a_load_or_a_save(cluster, host, before, command, target, is_finished):
    source = cluster.nodes[1]
    migration = cluster.migration(tenants_name_on(source, cluster), source, cluster.nodes[target])
    before(command, source, lambda: migration.begin().finish() if is_finished else migration.begin().move_keys())
    if command == "SET":
        source.client.flushall()
        host.serve(TENANT)
        assert host.tiers.flush()
    assert (host.hit(TENANT), host.faults()) == (FULL, {})
    assert tenants_name_on(migration.target, cluster)
    if not is_finished:
        migration.finish()
    migration.reverse()


@pytest.mark.parametrize("move", ["whole", "begun", "keys only", "there and back", "to a new node"])
def test_a_key_that_migrates_to_a_node_that_a_deletion_has_scanned(cluster, host, before, move):
    # Nodes are scanned in the order in which the first lists them.
    listed = cluster.nodes[0].ask("CLUSTER", "NODES")
    first, second, last = sorted(cluster.nodes[:3], key=lambda node: listed.index(node_id(node)))
    source, target = (last, cluster.nodes[3]) if move == "to a new node" else (second, first)
    migration = cluster.migration(tenants_name_on(source, cluster), source, target)
    if move in ("keys only", "to a new node"):
        migration.begin()
        before("SCAN", source, migration.move_keys)
    else:
        before("SCAN", source, lambda: migration.begin().move_keys() if move == "begun" else migration.begin().finish())
    if move == "there and back":
        before("SCAN", last, migration.reverse)
    host.manager.invalidate(salt="gone")
    assert (host.tiers.flush(), cluster.names(), host.hit(TENANT), host.hit(KEPT)) == (True, cluster.kept, 0, FULL)
    if move not in ("whole", "there and back"):
        migration.finish()
    if move != "there and back":
        migration.reverse()


def test_a_key_that_migrates_between_its_scan_and_its_deletion(cluster, host, before):
    source = cluster.nodes[1]
    migration = cluster.migration(tenants_name_on(source, cluster), source, cluster.nodes[0])
    before("UNLINK", source, lambda: migration.begin().finish())
    host.manager.invalidate(salt="gone")
    assert (host.tiers.flush(), cluster.names()) == (True, cluster.kept)
    migration.reverse()


def test_a_key_that_an_aborted_migration_left_behind_keeps_a_deletion_pending(cluster, host, caplog):
    source, target = cluster.nodes[1:3]
    migration = cluster.migration(tenants_name_on(source, cluster), source, target).begin().move_keys()
    for node in (source, target):
        node.ask("CLUSTER", "SETSLOT", migration.slot, "STABLE")
    host.manager.invalidate(salt="gone")
    assert (host.tiers.flush(), host.tiers.stats().pending_drops) == (False, 1) and "--cluster fix" in caplog.text
    migration.begin().finish()
    until(host.tiers.flush)
    assert cluster.names() == cluster.kept
    migration.reverse()


def test_a_cluster_of_one_shard(rig, start_server, caplog):
    node = start_server(is_node=True)
    host = rig(BLOCKS, store=node.url)
    host.manager.invalidate(salt="old")
    assert (host.hit(KEPT), host.tiers.flush()) == (0, False)  # No slot has a primary yet.
    cluster = Cluster([node], num_shards=1)
    until(lambda: host.tiers.stats().store_available and host.tiers.flush())
    host.serve(KEPT), host.serve(TENANT)
    assert (host.tiers.flush(), host.hit(TENANT)) == (True, FULL)
    host.manager.invalidate(salt="gone")
    assert (host.tiers.flush(), host.hit(TENANT), host.hit(KEPT), node.client.dbsize()) == (True, 0, FULL, 24)

    local = rig(BLOCKS, store=f"unix://:{PASSWORD}@{node.socket}")
    local.serve(TENANT), local.tiers.close()
    assert node.client.dbsize() == 24 and "Unix socket" in logged(caplog)[-1]

    node.configure({"cluster-require-full-coverage": "no"})
    node.ask("CLUSTER", "DELSLOTS", key_slot(min(cluster.names())))
    host.manager.clear()
    assert (host.tiers.flush(), host.tiers.stats().pending_drops) == (False, 1)


def test_a_failover_from_the_node_in_the_url_brings_no_deleted_entry_back(rig, start_server):
    primary, replica = (start_server(is_node=True) for _ in range(2))
    Cluster([primary, replica], num_shards=1)
    fill(primary.url, KEPT, TENANT, num_blocks=BLOCKS)
    replica.ask("CLUSTER", "REPLICATE", node_id(primary))
    until(lambda: replica.is_in_sync() and b"slave" in primary.ask("CLUSTER", "NODES"))
    host, idle = rig(BLOCKS, store=primary.url, timeout=0.5), rig(BLOCKS, store=primary.url)
    assert (idle.hit(KEPT), rig(BLOCKS, store=replica.url).hit(TENANT)) == (FULL, FULL)
    idle.evict_all(), idle.tiers.flush()

    replica.configure({"masterauth": "wrong"})
    primary.ask("CLIENT", "KILL", "TYPE", "replica")
    host.manager.invalidate(salt="gone")
    assert not host.tiers.flush()
    until(lambda: primary.client.dbsize() == 24)
    assert (host.tiers.stats().pending_drops, replica.client.dbsize()) == (1, 48)

    primary.stop()
    replica.configure({"cluster-node-timeout": 200})
    replica.ask("CLUSTER", "FAILOVER", "TAKEOVER")
    until(lambda: not host.tiers.stats().pending_drops)
    assert (replica.client.dbsize(), idle.hit(TENANT), idle.hit(KEPT), idle.faults()) == (24, 0, FULL, {})
