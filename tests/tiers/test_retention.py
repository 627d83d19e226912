"""What tiers keep when they are full."""

import pytest

from tests.tiers.rig import files, fill, ids

HOT = ids(1, 13)
ENTRY = 40 + 16 + 512  # Header, the model's tag, and a block.


def one_off(number):
    return [1000 + number] * 5


def test_a_host_tier_smaller_than_the_pool_adds_to_it(rig):
    host = rig(16, host_blocks=6)
    host.serve(HOT)
    for number in range(40):
        assert host.serve(HOT) == 12
        host.serve(one_off(number))
    while host.manager.probe(HOT).num_cached:
        host.serve(one_off(number := number + 1))
    assert host.serve(HOT) == 12
    assert host.serve(one_off(0)) == 0


def test_a_load_is_not_pushed_out_by_the_blocks_that_it_evicts(rig):
    host = rig(4, host_blocks=3)
    host.serve(HOT), host.serve(ids(21, 33))
    assert host.manager.probe(HOT).num_cached == 0
    assert host.serve(HOT) == 12


def test_hits_in_the_pool_keep_a_prefix_in_the_store(rig, tmp_path):
    host = rig(64, store=tmp_path, store_bytes=10 * ENTRY)
    host.serve(HOT), host.serve(cold := ids(21, 33))
    for number in range(20):
        host.serve(HOT), host.serve(one_off(number)), host.tiers.flush()
    assert host.manager.stats().evicted_blocks == 0
    other = rig(store=tmp_path)
    assert (other.hit(HOT), other.hit(cold)) == (12, 0)


@pytest.mark.parametrize("host_blocks", [0, 64])
def test_a_reused_prefix_that_the_store_lost_is_written_again_on_eviction(rig, tmp_path, host_blocks):
    host = rig(store=tmp_path, host_blocks=host_blocks)
    host.serve(HOT), host.serve(HOT), host.serve(cold := ids(21, 33)), host.tiers.flush()
    for path in files(tmp_path):
        path.unlink()
    host.evict_all(), host.tiers.flush()
    other = rig(store=tmp_path)
    assert (other.hit(HOT), other.hit(cold)) == (12, 0)


@pytest.mark.parametrize("chunk", [None, 4])
def test_the_directory_evicts_children_before_parents(rig, tmp_path, chunk):
    host = rig(64, store=tmp_path, store_bytes=10 * ENTRY)
    host.serve(ids(1, 33), max_tokens=chunk), host.tiers.flush()
    host.serve(ids(101, 117)), host.tiers.flush()
    assert len(files(tmp_path)) == 9
    assert rig(16, store=tmp_path).hit(ids(1, 33)) == 20


def test_the_host_tier_evicts_children_before_parents(rig):
    host = rig(8, host_blocks=8)
    host.serve(ids(1, 25), max_tokens=4), host.evict_all()
    host.serve(ids(101, 117))
    assert host.hit(ids(1, 25)) == 16


def test_a_prompt_larger_than_the_tier_keeps_its_start(rig, tmp_path):
    fill(tmp_path, ids(1, 29), store_bytes=3 * ENTRY)
    assert rig(store=tmp_path).hit(ids(1, 29)) == 12
    host = rig(host_blocks=3)
    host.serve(ids(1, 29))
    assert host.hit(ids(1, 29)) == 12
