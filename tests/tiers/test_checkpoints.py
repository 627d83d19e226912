"""Recurrent state in real tiers. The rig checks the bytes of every checkpoint that it loads."""

import pytest

from prefixkv import Adapter, Prompt, Recurrent
from tests.tiers.rig import files, fill, ids, make_pool

STATE = Recurrent(3)
TOKENS = ids(1, 41)  # Its checkpoint is at 24.


@pytest.mark.parametrize(("windows", "num_kv_blocks"), [(None, 6), ([None, 4], 7)])
def test_a_hit_from_a_tier_ends_at_a_checkpoint_of_its_own_adapter(rig, tier, windows, num_kv_blocks):
    host = rig(pool=make_pool(32, layer_windows=windows), recurrent=STATE, **tier)
    host.serve(TOKENS)
    assert (host.hit(TOKENS), host.manager.stats().loaded_blocks) == (24, num_kv_blocks + 3)
    assert host.hit(ids(1, 24)) == host.hit(Prompt(TOKENS, adapter=Adapter("sql", 1))) == 0
    assert not host.faults()


@pytest.mark.parametrize(("recurrent", "cached"), [(STATE, 24), (Recurrent(2), 0), (None, 0)])
def test_another_process_hits_only_with_the_same_state(rig, store, recurrent, cached):
    fill(store, TOKENS, num_blocks=32, recurrent=STATE)
    assert rig(32, store=store, recurrent=recurrent).hit(TOKENS) == cached


@pytest.mark.parametrize("piece", range(3))
@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_bytes(b"junk")])
def test_a_checkpoint_that_lacks_a_block_gives_way_to_an_earlier_one(rig, tmp_path, piece, damage):
    host = rig(32, store=tmp_path, recurrent=STATE)
    host.serve(TOKENS, resume_at=[12])
    assert host.tiers.flush()
    payload = host.state(TOKENS, 24)[piece].tobytes()
    [path] = [path for path in files(tmp_path) if path.read_bytes().endswith(payload)]
    damage(path)
    assert host.hit(TOKENS) == 12


def test_invalidation_reaches_checkpoints_in_a_tier(rig, tier):
    host, stale, other = rig(32, recurrent=STATE, **tier), Prompt(TOKENS, salt="a"), Prompt(TOKENS, salt="b")
    host.serve(stale), host.serve(other)
    host.manager.invalidate(salt="a")
    assert host.hit(other) == 24
    host.version += 1
    assert host.serve(stale) == 0 and host.hit(stale) == 24


def test_a_branch_that_only_a_tier_shows_gets_a_checkpoint(rig, tmp_path):
    host, document = rig(128, store=tmp_path, recurrent=STATE), ids(1, 300)
    hits = []
    for question in (1001, 1002, 1003):
        hits.append(host.serve(document + [question] * 40))
        host.evict_all()
    assert hits == [0, 0, 300]
