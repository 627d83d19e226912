"""What waits to go to the store: writes, of which an overflow loses a chain's end, and touches."""

import pytest

from prefixkv.tiers._directory import DirectoryStore
from tests.tiers.rig import SIZE, files, fill, ids, until

BLOCK = 512
LONG = ids(1, 41)


def stored(rig, directory, prompt):
    """The blocks that another process hits, which must be all that there are."""
    count = rig(64, store=directory).hit(prompt) // SIZE
    assert len(files(directory)) == count, "the chain has a hole"
    return count


@pytest.mark.parametrize(("queue_blocks", "flushes", "count"), [(1, [False, False, True], 2), (2, [True] * 3, 4)])
def test_an_overflow_cuts_a_chain_at_its_end_and_flush_says_so(rig, tmp_path, queue_blocks, flushes, count):
    host, prompt, flushed = rig(store=tmp_path, queue_bytes=queue_blocks * BLOCK), ids(1, 17), []
    with host.manager.open(prompt, max_cached=0) as seq:
        while seq.num_pending:
            with host.manager.plan([seq], max_tokens=8) as step:
                host.forward(prompt, step)
            flushed.append(host.tiers.flush())
    assert (flushed, stored(rig, tmp_path, prompt)) == (flushes, count)


@pytest.mark.parametrize("chunk", [4, 12, None])
def test_hits_complete_a_chain_that_was_cut(rig, tmp_path, chunk):
    host = rig(16, store=tmp_path, queue_bytes=2 * BLOCK)
    for _ in range(6):
        host.serve(LONG, max_tokens=chunk), host.tiers.flush()
        count = stored(rig, tmp_path, LONG)
    assert count == 10 and host.tiers.stats().store_saved_blocks == 10


def test_a_prefix_whose_write_failed_is_written_when_it_is_used_again(rig, tmp_path, monkeypatch):
    def fail(store, entries):
        raise OSError("the disk is away")

    host, system = rig(16, store=tmp_path), ids(1, 12)
    with monkeypatch.context() as patch:
        patch.setattr(DirectoryStore, "write", fail)
        host.serve([*system, 0])
        until(lambda: host.tiers.stats().unsaved_blocks == 3)
    assert not host.tiers.flush()
    host.serve(system + [1] * 5)
    assert not host.tiers.flush() and not files(tmp_path)
    host.serve(second := system + [2] * 5)
    assert host.tiers.flush() and stored(rig, tmp_path, second) == 4


def test_hits_leave_the_store_alone_until_their_touches_are_due(rig, tmp_path, monkeypatch):
    fill(tmp_path, LONG, num_blocks=16)
    host, touched, touch = rig(16, store=tmp_path), [], DirectoryStore.touch
    monkeypatch.setattr("prefixkv.tiers._touches._DELAY_SECONDS", 3600)
    monkeypatch.setattr(DirectoryStore, "touch", lambda store, some: touched.extend(some) or touch(store, some))
    assert [host.serve(LONG) for _ in range(20)] == [40] * 20 and not touched
    assert host.tiers.flush() and len(touched) == 10
    monkeypatch.setattr("prefixkv.tiers._touches._DELAY_SECONDS", 0.01)
    host.serve(LONG)
    until(lambda: len(touched) == 20)


def test_a_hit_that_writes_little_does_not_send_its_touches(rig, tmp_path, monkeypatch):
    fill(tmp_path, LONG, num_blocks=16)
    monkeypatch.setattr("prefixkv.tiers._touches._DELAY_SECONDS", 3600)
    host, [first, *_] = rig(16, store=tmp_path), files(tmp_path)
    stamp = first.stat().st_mtime_ns
    for number, is_sent in ((1, False), (2, True)):
        host.serve(LONG + [number] * 4)
        until(lambda: not host.tiers.stats().queued_bytes)
        assert (first.stat().st_mtime_ns > stamp) == is_sent


def test_touches_go_before_writes_that_could_evict_their_entries(rig, tmp_path, monkeypatch):
    monkeypatch.setattr("prefixkv.tiers._touches._DELAY_SECONDS", 3600)
    host, hot = rig(64, store=tmp_path, store_bytes=10 * (BLOCK + 56)), ids(1, 13)
    for number in range(20):
        host.serve(hot), host.serve([1000 + number] * 5)
        until(lambda: not host.tiers.stats().queued_bytes)
    assert rig(store=tmp_path).hit(hot) == 12


def test_a_spill_puts_no_hole_in_a_chain_that_was_cut(rig, tmp_path):
    host = rig(16, store=tmp_path, queue_bytes=2 * BLOCK)
    for _ in range(2):
        host.serve(LONG)
        assert not host.tiers.flush()
    host.serve([7] * 32, max_cached=0, store=False), host.tiers.flush()
    assert stored(rig, tmp_path, LONG) == 4


@pytest.mark.parametrize("chunk", [4, 8, 40])
def test_a_chain_longer_than_the_directory_keeps_its_start(rig, tmp_path, chunk):
    host, prompt = rig(64, store=tmp_path, store_bytes=23 * (BLOCK + 56)), ids(1, 161)
    with host.manager.open(prompt, max_cached=0) as seq:
        while seq.num_pending:
            with host.manager.plan([seq], max_tokens=chunk) as step:
                host.forward(prompt, step)
            host.tiers.flush()
    assert stored(rig, tmp_path, prompt) == 23
