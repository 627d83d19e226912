"""A disk that fills before `store_bytes` does."""

import errno
import os
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest

from prefixkv.tiers._directory import DirectoryStore
from prefixkv.tiers._format import Entry, stored_size
from prefixkv.tiers._stats import Tally
from tests.tiers.rig import files, fill, ids, logged, until

PAGE, ROOM = 4096, 24
"""Each entry takes a page and an inode, and the disk has room for `ROOM` of one or the other."""


@contextmanager
def tmpfs(directory, limit):
    """Mounted in a namespace of its own, which takes no privilege and ends with the process that holds it."""
    script = f'mount -t tmpfs -o {limit} tmpfs "$0" && echo mounted && read _'
    command = ["sh", "-c", 'exec unshare -rm sh -c "$0" "$1"', script, directory]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline() or os.sysconf("SC_PAGESIZE") != PAGE:
            pytest.skip("this system cannot mount a small tmpfs in a user namespace")
        yield Path(f"/proc/{holder.pid}/root{directory}")


@pytest.fixture(params=["quota", "bytes", "inodes"])
def disk(request, tmp_path, monkeypatch):
    """Only root can set a quota, so that one is simulated, and runs everywhere."""
    if request.param != "quota":
        with tmpfs(tmp_path, f"size={ROOM * PAGE}" if request.param == "bytes" else f"nr_inodes={ROOM}") as path:
            yield path
        return
    real_open = os.open

    def open_within_quota(path, flags, *arguments, **options):
        is_new = flags & os.O_CREAT and str(path).startswith(str(tmp_path)) and not os.path.exists(path)
        if is_new and sum(len(names) for _, _, names in os.walk(tmp_path)) >= ROOM:
            raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
        return real_open(path, flags, *arguments, **options)

    monkeypatch.setattr(os, "open", open_within_quota)
    yield tmp_path


def take_the_rest(disk):
    """As another program would. Returns its files."""
    with suppress(OSError):
        for number in range(ROOM):
            with open(disk / f"theirs{number}", "wb", opener=os.open) as file:
                file.write(b"x")
    return list(disk.glob("theirs*"))


def usage_is_exact(disk):
    return int((disk / "prefixkv/usage").read_text()) == sum(path.stat().st_size for path in files(disk))


def test_the_oldest_entries_go(rig, disk):
    host, favourite = rig(store=disk), ids(1, 9)
    for number in range(100, 130):
        host.serve([number] * 9), host.serve(favourite)
        assert host.tiers.flush() and usage_is_exact(disk)
    other = rig(store=disk)
    assert (other.hit([100] * 9), other.hit([129] * 9), other.hit([128] * 9), other.hit(favourite)) == (0, 8, 8, 8)
    assert (host.faults(), host.tiers.stats().unsaved_blocks) == ({}, 0)


@pytest.mark.parametrize("usage", ["kept", "lost", "too high"])
def test_a_disk_that_someone_else_has_filled(rig, disk, usage):
    fill(disk, *([number] * 9 for number in range(4)))
    if usage == "lost":
        (disk / "prefixkv/usage").unlink()
    elif usage == "too high":
        (disk / "prefixkv/usage").write_text("10000000")
    theirs = take_the_rest(disk)
    fill(disk, ids(1, 5))
    host = rig(store=disk)
    assert (host.hit([0] * 9), host.hit([3] * 9), host.hit(ids(1, 5))) == (0, 8, 4)
    assert usage_is_exact(disk) and all(path.exists() for path in theirs)


def test_a_prompt_larger_than_the_disk_loses_its_end(rig, disk):
    host, prompt = rig(64, store=disk), ids(1, 161)
    for _ in range(2):
        host.serve(prompt), host.tiers.flush(), host.evict_all()
        assert usage_is_exact(disk)
    assert rig(64, store=disk).hit(prompt) == 4 * len(files(disk)) >= 40


@pytest.mark.parametrize("made", ["", "prefixkv"])
def test_a_full_disk_with_no_entry_to_delete(rig, disk, caplog, made):
    (disk / made).mkdir(exist_ok=True)
    theirs = take_the_rest(disk)
    host = rig(store=disk)
    host.serve(ids(1, 13)), host.tiers.flush()
    assert (host.hit(ids(1, 13)), host.tiers.stats().unsaved_blocks, set(host.faults())) == (0, 3, {"io"})
    assert ["free some space" in message for message in logged(caplog)] == [True]
    host.manager.invalidate(salt="gone")
    assert host.tiers.flush()
    for path in theirs:
        path.unlink()
    host.serve(ids(1, 13))
    assert host.tiers.flush() and rig(store=disk).hit(ids(1, 13)) == 12 and usage_is_exact(disk)


@pytest.mark.parametrize(("code", "left"), [(errno.ENOSPC, 36), (errno.EIO, 40)])
def test_a_write_that_no_deletion_helps_does_not_empty_the_store(rig, tmp_path, monkeypatch, code, left):
    def refuse(*paths):
        raise OSError(code, os.strerror(code))

    fill(tmp_path, ids(1, 161), num_blocks=64)
    monkeypatch.setattr(os, "replace", refuse)
    host = rig(store=tmp_path)
    host.serve(ids(201, 213)), host.tiers.flush()
    assert (len(files(tmp_path)), host.faults(), usage_is_exact(tmp_path)) == (left, {"io": 1}, True)


def test_a_batch_beyond_the_budget_loses_its_end_whatever_its_stamps(tmp_path):
    tags, data = (bytes(16),), np.zeros(100, np.uint8)
    batch = [Entry(bytes([number]) * 32, tags, stamp, data) for number, stamp in enumerate([5, 1, 9, 1, 8])]
    store = DirectoryStore(str(tmp_path), 3 * stored_size(tags, 100), Tally())
    assert len(list(store.write(batch))) == 3 and store.find(batch) == [True, True, True, False, False]


def test_a_prefix_in_use_outlasts_newer_entries(rig, disk):
    host, hot = rig(64, store=disk), ids(1, 9)
    for number in range(100, 100 + 2 * ROOM):
        host.serve(hot), host.serve([number] * 5)
        until(lambda: not host.tiers.stats().queued_bytes)
    other = rig(store=disk)
    assert (other.hit(hot), other.hit([100] * 5)) == (8, 0)
