"""The directory's format on disk, and all that can go wrong with a disk."""

import fcntl
import os
import resource
import signal
import stat
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from prefixkv import Prompt
from tests.tiers.rig import files, fill, ids, logged, make_pool, until

PROMPT, OTHER = ids(1, 13), ids(21, 33)
NOBODY = 65534


def flip(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


DAMAGE = {
    "empty": (lambda data: b"", "corrupt"),
    "cut in the header": (lambda data: data[:30], "corrupt"),
    "cut by one byte": (lambda data: data[:-1], "corrupt"),
    "one byte longer": (lambda data: data + b"\0", "corrupt"),
    "a bit of the magic": (lambda data: flip(data, 0), "corrupt"),
    "a bit of the length": (lambda data: flip(data, 17), "corrupt"),
    "a bit of a tag": (lambda data: flip(data, 45), "corrupt"),
    "a bit of the KV": (lambda data: flip(data, len(data) - 1), "corrupt"),
    "a later version": (lambda data: data[:8] + b"\x02" + data[9:], "version"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_a_miss_and_is_replaced(rig, tmp_path, caplog, damage):
    change, kind = DAMAGE[damage]
    fill(tmp_path, PROMPT)
    for path in files(tmp_path)[1:]:
        path.write_bytes(change(path.read_bytes()))
    host = rig(store=tmp_path)
    assert (host.serve(PROMPT), host.faults(), len(logged(caplog))) == (4, {kind: 2}, 1)
    assert host.tiers.flush()
    assert rig(store=tmp_path).hit(PROMPT) == 12


def test_a_whole_entry_under_another_name_is_a_miss(rig, tmp_path):
    fill(tmp_path, PROMPT)
    first, second, _ = files(tmp_path)
    second.write_bytes(first.read_bytes())
    host = rig(store=tmp_path)
    assert (host.serve(PROMPT), host.faults()) == (4, {"corrupt": 1})


def test_an_entry_that_goes_between_lookup_and_load(rig, tmp_path):
    fill(tmp_path, PROMPT)
    host, second = rig(store=tmp_path), files(tmp_path)[1]
    with host.manager.open(PROMPT) as seq:
        for stage in ("lookup", "load"):
            with host.manager.plan([seq]) as step:
                assert step.waiting == [seq]
            if stage == "load":
                second.unlink()
            host.tiers.pump(wait=True)
        with host.manager.plan([seq]) as step:
            host.forward(Prompt(PROMPT), step)
        assert seq.num_cached == 4


def test_another_models_directory(rig, tmp_path, caplog):
    fill(tmp_path, PROMPT, model="other")
    host = rig(store=tmp_path)
    assert (host.serve(PROMPT), host.serve(OTHER), host.faults()) == (0, 0, {"foreign": 1})
    host.tiers.flush()
    owner = rig(store=tmp_path, model="other")
    assert (owner.hit(OTHER), owner.hit(PROMPT), owner.faults(), len(logged(caplog))) == (0, 12, {}, 1)


def test_files_are_private_and_other_files_are_left_alone(rig, tmp_path):
    store, umask = tmp_path / "new", os.umask(0)
    try:
        fill(store, PROMPT)
    finally:
        os.umask(umask)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in tmp_path.rglob("*")}
    assert modes == {(True, 0o700), (False, 0o600)}
    strays = [store / "notes.txt", files(store)[0].with_name("notes.txt")]
    for path in strays:
        path.write_text("mine")
    host = rig(store=store, store_bytes=1000)
    host.serve(OTHER), host.tiers.flush(), host.manager.clear(), host.tiers.flush()
    assert not files(store) and all(path.exists() for path in strays)


def test_writers_share_one_budget(rig, tmp_path):
    hosts = [rig(store=tmp_path, store_bytes=20_000) for _ in range(3)]

    def work(number):
        for request in range(25):
            hosts[number].serve([request] * 4 + [number] * 9)
            assert hosts[number].tiers.flush()
            with open(tmp_path / "prefixkv/usage") as usage:
                fcntl.flock(usage, fcntl.LOCK_EX)
                assert sum(path.stat().st_size for path in files(tmp_path)) <= int(usage.read()) <= 20_000

    with ThreadPoolExecutor() as threads:
        list(threads.map(work, range(3)))
    assert len(files(tmp_path)) >= 30 and not any(host.faults() for host in hosts)


@pytest.mark.parametrize("record", [b"", b"nonsense"])
def test_a_lost_usage_record_is_rebuilt(tmp_path, record):
    fill(tmp_path, PROMPT)
    (tmp_path / "prefixkv/usage").write_bytes(record)
    fill(tmp_path, OTHER, store_bytes=2000)
    assert len(files(tmp_path)) == 3


@contextmanager
def full_disk():
    """The kernel takes part of an entry, and refuses the rest."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_disk(rig, tmp_path, caplog):
    fill(tmp_path, PROMPT)
    host = rig(store=tmp_path)
    with full_disk():
        for prompt in (OTHER, ids(41, 53)):
            host.serve(prompt), host.tiers.flush()
        assert (host.hit(OTHER), host.hit(PROMPT)) == (0, 12)
    assert (host.tiers.stats().unsaved_blocks, host.faults(), len(logged(caplog))) == (6, {"io": 2}, 1)
    assert len(files(tmp_path)) == 3 and not (tmp_path / "prefixkv/incoming").exists()
    host.serve(OTHER), host.tiers.flush()
    assert rig(store=tmp_path).hit(OTHER) == 12


@contextmanager
def read_only(directory):
    """Root ignores permissions, so it becomes an ordinary user meanwhile."""
    paths, is_root = [directory, *directory.rglob("*")], os.geteuid() == 0
    for path in paths:
        path.chmod(0o555)
    if is_root:
        os.seteuid(NOBODY)
    try:
        yield
    finally:
        if is_root:
            os.seteuid(0)
        for path in paths:
            path.chmod(0o700)


@pytest.fixture
def reachable():
    """An ordinary user cannot get to `tmp_path`."""
    with tempfile.TemporaryDirectory() as directory:
        yield Path(directory)


def test_a_read_only_disk_still_serves(rig, reachable, caplog):
    fill(reachable, PROMPT)
    host = rig(store=reachable)
    with read_only(reachable):
        host.serve(OTHER), host.tiers.flush()
        assert (host.hit(OTHER), host.hit(PROMPT)) == (0, 12)
        host.tiers.close()
    assert (host.tiers.stats().unsaved_blocks, set(host.faults()), len(logged(caplog))) == (3, {"io"}, 1)


def test_a_drop_that_fails_hides_its_entries_and_is_retried(rig, reachable, caplog):
    tenant = Prompt(PROMPT, salt="gone")
    fill(reachable, tenant, PROMPT)
    host, quitter = rig(store=reachable), rig(store=reachable)
    assert host.hit(tenant) == 12
    with read_only(reachable):
        for each in (host, quitter):
            each.manager.invalidate(salt="gone")
            assert (each.hit(tenant), each.hit(PROMPT)) == (0, 12)
            assert not each.tiers.flush() and each.tiers.stats().pending_drops == 1
        quitter.tiers.close()
        assert len(files(reachable)) == 6 and "invalidate them again" in logged(caplog)[-1]
    until(lambda: not host.tiers.stats().pending_drops)
    assert len(files(reachable)) == 3
    host.tiers.close()


KILLED_WRITER = """
import os, signal, sys
from tests.tiers.rig import fill, ids

rename, renamed = os.replace, []

def die_in_the_second_file(source, target):
    if renamed:
        os.truncate(source, 300)
        os.kill(os.getpid(), signal.SIGKILL)
    renamed.append(rename(source, target))

os.replace = die_in_the_second_file
fill(sys.argv[1], ids(1, 13))
"""


def test_kill_9_during_a_write(rig, tmp_path):
    child = subprocess.run([sys.executable, "-c", KILLED_WRITER, tmp_path], cwd=Path(__file__).parents[2])
    assert child.returncode == -signal.SIGKILL and (tmp_path / "prefixkv/incoming").stat().st_size == 300
    host = rig(store=tmp_path)
    assert host.serve(PROMPT) == 4
    assert host.tiers.flush() and not host.faults() and not (tmp_path / "prefixkv/incoming").exists()
    assert rig(store=tmp_path).hit(PROMPT) == 12


def test_a_read_that_hangs_is_a_miss_and_its_late_bytes_go_nowhere(rig, tmp_path, caplog):
    fill(tmp_path, PROMPT)
    path = files(tmp_path)[0]
    path.rename(whole := tmp_path / "whole")
    os.mkfifo(path)  # Opening it blocks until someone writes.
    host = rig(store=tmp_path, timeout=1)
    assert (host.serve(PROMPT, store=False), host.faults()) == (0, {"timeout": 1})
    assert not host.tiers.stats().store_available
    assert (host.serve(ids(101, 132)), host.faults(), len(logged(caplog))) == (0, {"timeout": 1}, 1)
    before = host.pool.read_blocks(range(8))
    path.write_bytes(whole.read_bytes())
    until(lambda: host.tiers.stats().store_available)
    host.tiers.flush()
    assert host.pool.read_blocks(range(8)).equal(before)
    whole.replace(path)
    until(lambda: host.hit(PROMPT) == 12)


def test_what_arrives_before_the_deadline_is_used(rig, tmp_path):
    wide = {"num_kv_heads": 64, "head_dim": 256}  # A block is a whole batch.
    fill(tmp_path, PROMPT, pool=make_pool(**wide))
    path = files(tmp_path)[2]
    path.unlink(), os.mkfifo(path)
    host = rig(pool=make_pool(**wide), store=tmp_path, timeout=3)
    assert (host.serve(PROMPT, store=False), host.faults()) == (8, {"timeout": 1})
    path.write_bytes(b"")


def test_a_write_that_hangs_holds_no_block_and_fills_only_the_queue(rig, tmp_path):
    fill(tmp_path, ids(91, 95))
    host = rig(store=tmp_path, queue_bytes=4 * 512, timeout=0.5)
    with open(tmp_path / "prefixkv/usage") as usage:
        fcntl.flock(usage, fcntl.LOCK_EX)  # As a stopped process would hold it.
        host.serve(PROMPT), host.serve(OTHER)
        stats = host.tiers.stats()
        assert (host.manager.stats().held_blocks, stats.queued_bytes, stats.unsaved_blocks) == (0, 4 * 512, 2)
        assert not host.tiers.flush() and stats.faults["overflow"] == 1
        assert (host.hit(PROMPT), host.hit(OTHER)) == (12, 4)
        host.manager.clear()
        assert host.hit(PROMPT) == 0
    until(host.tiers.flush)
    assert not files(tmp_path)
