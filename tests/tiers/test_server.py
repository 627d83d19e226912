"""All that can go wrong with a server."""

import traceback
from contextlib import closing

import pytest

from prefixkv import InvalidValueError, Prompt
from prefixkv.tiers._redis import RedisStore
from tests.tiers.rig import PATIENCE, fill, ids, logged, until
from tests.tiers.server import COMMANDS, PASSWORD

PROMPT, OTHER = ids(1, 13), ids(21, 33)


def test_each_form_of_url_reaches_the_same_entries(rig, server):
    fill(server.url, PROMPT)
    urls = server.url.replace("redis", "valkey"), f"unix://:{PASSWORD}@{server.socket}"
    for url in (*urls, f"{server.url}?decode_responses=yes"):
        assert rig(store=url).hit(PROMPT) == 12
    assert rig(store=server.url[:-1] + "1").hit(PROMPT) == 0
    assert all(server.client.ttl(name) > 0 for name in server.client.scan_iter())


def test_damaged_values_are_misses_and_are_replaced(rig, server, caplog):
    fill(server.url, ids(1, 5))
    good = set(server.client.keys())
    fill(server.url, PROMPT)
    for name in set(server.client.keys()) - good:
        server.client.setbit(name, 1000, 1 - server.client.getbit(name, 1000))
    host = rig(store=server.url)
    assert (host.serve(PROMPT), host.faults(), len(logged(caplog))) == (4, {"corrupt": 2}, 1)
    assert host.tiers.flush() and rig(store=server.url).hit(PROMPT) == 12


def test_a_drop_scans_every_page_and_spares_other_keys(rig, server):
    fill(server.url, *([number] * 401 for number in range(25)), num_blocks=128)
    server.client.set("someone:else", 1)
    assert server.client.dbsize() == 2501
    host = rig(store=server.url)
    host.manager.clear()
    assert host.tiers.flush() and server.client.keys() == [b"someone:else"]


def test_a_server_that_is_stopped_and_brought_back(rig, server, caplog):
    tenant = Prompt(PROMPT, salt="gone")
    fill(server.url, PROMPT, tenant)
    host = rig(store=server.url)
    assert (host.hit(PROMPT), host.hit(tenant), host.tiers.flush()) == (12, 12, True)
    server.client.save(), server.stop()
    host.manager.invalidate(salt="gone")
    assert (host.hit(PROMPT), host.serve(OTHER), host.tiers.flush()) == (0, 0, False)
    assert (set(host.faults()), len(logged(caplog))) == ({"unreachable"}, 1)
    assert server.start()
    until(lambda: host.tiers.stats().store_available)
    assert (host.hit(tenant), host.hit(PROMPT), host.serve(OTHER), host.tiers.flush()) == (0, 12, 0, True)
    other = rig(store=server.url)
    assert (other.hit(tenant), other.hit(OTHER)) == (0, 12)


@pytest.mark.parametrize("stage", ["lookup", "load"])
def test_a_server_that_is_frozen_and_thawed(rig, server, caplog, stage):
    fill(server.url, PROMPT)
    host = rig(store=f"{server.url}?socket_timeout=1000", timeout=1)
    with host.manager.open(PROMPT, store=False) as seq:
        for now in ("lookup", "load")[: 1 + (stage == "load")]:
            with host.manager.plan([seq]) as step:
                assert step.waiting == [seq]
            if now == stage:
                server.freeze()
            assert host.tiers.pump(wait=True) == 1
        with host.manager.plan([seq]) as step:
            assert (step.ready, seq.num_cached) == ([seq], 0)
    assert not host.tiers.stats().store_available
    assert (host.serve(OTHER), host.tiers.flush()) == (0, False)
    assert (set(host.faults()), len(logged(caplog))) == ({"timeout"}, 1)
    server.thaw()
    until(lambda: host.hit(PROMPT) == 12)


def test_a_full_server_still_serves(rig, server, caplog):
    fill(server.url, PROMPT)
    server.client.config_set("maxmemory", 1)
    host = rig(store=server.url)
    host.serve(OTHER), host.tiers.flush()
    assert (host.hit(OTHER), host.hit(PROMPT), set(host.faults())) == (0, 12, {"io"})
    assert ["maxmemory" in message for message in logged(caplog)] == [True]


def test_a_wrong_password_is_a_miss_and_stays_out_of_the_log(rig, server, caplog):
    fill(server.url, PROMPT)
    host = rig(store=server.url.replace(PASSWORD, "letmein"))
    assert (host.serve(PROMPT), host.tiers.stats().store_available) == (0, False)
    host.tiers.close()
    assert f"127.0.0.1:{server.port}" in caplog.text and "letmein" not in caplog.text


def test_a_password_that_the_server_quotes_stays_out_of_the_log(rig, server, caplog):
    server.client.config_set("maxmemory", 1)
    server.client.config_set("requirepass", "maxmemory")  # A word of the error that is to come.
    host = rig(store=server.url.replace(PASSWORD, "maxmemory"))
    host.serve(PROMPT), host.tiers.close()
    assert "***" in caplog.text and "maxmemory" not in caplog.text


@pytest.mark.parametrize(
    "url",
    [
        "redis://:{}/x@127.0.0.1",
        "redis://user:1#{}@127.0.0.1",
        "redis://127.0.0.1:{}",
        "redis://:{}@",
        "redis://:{}@127.0.0.1?colour=red",
        "redis://:{}@127.0.0.1?db=x",
        "http://:{}@127.0.0.1",
    ],
)
def test_a_bad_url_is_refused_without_being_shown(rig, url):
    with pytest.raises(InvalidValueError, match="redis://") as refusal:
        rig(store=url.format(PASSWORD))
    assert PASSWORD not in "".join(traceback.format_exception(refusal.value))
    assert refusal.value.__context__ is None


def test_the_host_name_in_a_certificate_is_checked_unless_the_url_says_not_to(rig, start_server, certificates, caplog):
    server = start_server(certificates=certificates)
    fill(server.url, PROMPT)
    assert rig(store=server.url.replace("rediss", "valkeys")).hit(PROMPT) == 12
    untrusting = server.url.partition("?")[0]
    assert rig(store=untrusting).hit(PROMPT) == 0
    server.configure(certificates.options("elsewhere.invalid"))
    host = rig(store=server.url)
    assert (host.hit(PROMPT), set(host.faults())) == (0, {"unreachable"}) and "mismatch" in logged(caplog)[-1]
    for url in (f"{server.url}&ssl_check_hostname=no", f"{untrusting}?ssl_cert_reqs=none"):
        assert rig(store=url).hit(PROMPT) == 12


def test_the_documented_permissions_are_enough(rig, server):
    url = server.add_user(*COMMANDS)
    fill(url, PROMPT)
    host = rig(store=url)
    assert host.hit(PROMPT) == 12
    host.manager.clear()
    assert (host.tiers.flush(), host.faults(), server.client.dbsize()) == (True, {}, 0)


@pytest.mark.parametrize("is_writable", [False, True])
def test_a_replica_serves_and_never_reports_a_deletion(rig, start_server, caplog, is_writable):
    primary, replica = start_server(), start_server()
    fill(primary.url, PROMPT)
    replica.ask("REPLICAOF", "127.0.0.1", primary.port)
    until(replica.is_in_sync)
    replica.configure({"masterauth": "wrong", "replica-read-only": "no" if is_writable else "yes"})
    primary.ask("CLIENT", "KILL", "TYPE", "replica")
    fill(primary.url, Prompt(PROMPT, salt="gone"))  # The replica never hears of it.
    host = rig(store=replica.url if is_writable else replica.add_user(*COMMANDS))
    host.manager.invalidate(salt="gone")
    assert (host.tiers.flush(), host.tiers.stats().pending_drops, host.hit(PROMPT)) == (False, 1, 12)
    assert "URL of the primary" in logged(caplog)[0]


def test_a_deletion_waits_for_the_replicas_of_a_single_server(rig, start_server):
    primary, replica = start_server(), start_server()
    fill(primary.url, PROMPT)
    replica.ask("REPLICAOF", "127.0.0.1", primary.port)
    until(replica.is_in_sync)
    replica.freeze()
    host = rig(store=primary.url, timeout=0.5)
    host.manager.clear()
    assert not host.tiers.flush() and host.tiers.stats().pending_drops == 1
    replica.thaw()
    until(lambda: not host.tiers.stats().pending_drops)
    assert replica.client.dbsize() == 0


def test_a_restart_between_two_pages_of_a_scan_starts_it_again(server):
    server.client.mset({f"prefixkv:{number}:00": 1 for number in range(2500)})
    with closing(RedisStore(server.url, PATIENCE)) as store:
        pages = store.drop({b"\0"})
        assert 0 < next(pages) < 2500
        server.client.save(), server.stop(), server.start()  # Its keys are now in another order.
        with pytest.raises(ConnectionError):
            list(pages)
        assert sum(store.drop({b"\0"})) > 0 == server.client.dbsize()


def test_a_limit_on_connections_does_not_stop_a_deletion(rig, server):
    fill(server.url, PROMPT)
    host = rig(store=f"{server.url}?max_connections=1")
    host.manager.clear()
    assert host.tiers.flush() and not server.client.keys()
