"""With windows or recurrent state, tiers keep resume points and what they need, and nothing else."""

import pytest

from prefixkv import BlockManager, Recurrent
from prefixkv.tiers import Tiers
from tests.tiers.rig import files, ids, make_pool

HYBRIDS = [{"pool": [None, 8]}, {"recurrent": Recurrent(3)}]


def hybrid(rig, kind, num_blocks, **options):
    return rig(pool=make_pool(num_blocks, layer_windows=kind.get("pool")), recurrent=kind.get("recurrent"), **options)


def generate(manager, tiers, prompt, num_new=0):
    """Run a request with no KV, and return its hit."""
    with manager.open(prompt) as seq:
        while seq.num_pending:
            with manager.plan([seq], max_tokens=256) as step:
                if step.ready and len(seq) < len(prompt) + num_new:
                    step.append([5])
            tiers.pump(wait=not step.sequences)
    return seq.num_cached


@pytest.mark.parametrize(("host_blocks", "hit"), [(800, 2032), (100, 0)])
def test_four_chats_that_fit_without_their_passed_blocks(host_blocks, hit):
    pool = make_pool(300, num_layers=6, block_size=16, layer_windows=[None] + [128] * 5)
    manager = pool.new_manager()
    with Tiers(manager, pool, host_blocks=host_blocks) as tiers:
        hits = [[generate(manager, tiers, [chat] * 2048) for chat in range(4)] for _ in range(3)]
        assert hits == [[0] * 4, [hit] * 4, [hit] * 4]
        assert tiers.stats().host_used_blocks <= 4 * (128 + 5 * 9)


@pytest.mark.parametrize(("windows", "count"), [([None, 8], 25 + 6), ([8, 8], 6)])
def test_a_window_is_kept_only_where_a_prompt_ends(rig, tier, windows, count):
    host = rig(pool=make_pool(40, layer_windows=windows), **tier)
    host.serve(ids(1, 101), max_tokens=8), host.evict_all(), host.tiers.flush()
    stats = host.tiers.stats()
    assert stats.host_saved_blocks + stats.store_saved_blocks == count
    assert [host.hit([*ids(1, length), 0]) for length in (100, 84, 80)] == [100, 84, 0]


@pytest.mark.parametrize("host_blocks", [0, 400])
def test_of_a_replys_checkpoints_only_the_last_is_kept(tmp_path, host_blocks):
    pool = make_pool(300, block_size=16)
    manager = BlockManager(300, 16, model="m", recurrent=Recurrent(20), max_running=1)
    with Tiers(manager, pool, host_blocks=host_blocks, store=None if host_blocks else tmp_path) as tiers:
        generate(manager, tiers, prompt := ids(1, 100), num_new=1000)
        assert tiers.flush() and manager.stats().saved_checkpoints == 6
        with manager.open([9] * 300 * 16, max_cached=0, store=False) as seq:
            manager.plan([seq]).commit()
        last = 80 + 5 * 192
        assert tiers.stats().host_used_blocks + len(files(tmp_path)) == last // 16 + 2 * 20
        assert generate(manager, tiers, [*prompt, *[5] * 1000, 6]) == last


@pytest.mark.parametrize("kind", HYBRIDS, ids=str)
def test_a_point_gives_way_before_the_blocks_that_an_earlier_one_needs(rig, kind):
    hits = []
    for host_blocks in range(4, 40, 2):
        host = hybrid(rig, kind, 64, host_blocks=host_blocks)
        host.serve(ids(1, 81), resume_at=[20])
        hits.append(host.hit(ids(1, 81)))
    assert hits == sorted(hits) and hits[0] == 0 and 20 in hits and hits[-1] >= 64


@pytest.mark.parametrize("length", [24, 300])
@pytest.mark.parametrize("kind", HYBRIDS, ids=str)
def test_a_branch_stays_one_through_a_full_tier(rig, kind, length):
    host, hits = hybrid(rig, kind, 200, host_blocks=260), []
    for question in range(1001, 1007):
        for document in (1, 2):
            hits.append(host.serve([document] * length + [question] * 40))
            host.evict_all()
    assert hits == [0] * 4 + [length] * 8


@pytest.mark.parametrize("kind", HYBRIDS, ids=str)
def test_the_margin_is_learnt_from_turns_that_only_a_tier_has(rig, kind):
    host, hits = hybrid(rig, kind, 200, host_blocks=400), []
    for chat in range(18):
        host.serve([chat] * 200 + [100] * 40), host.evict_all()
        hits.append(host.serve([chat] * 200 + [101] * 80))
        host.evict_all()
    assert hits[0] == 0 and hits[-1] == 200


def test_blocks_that_the_pool_loses_during_the_lookup_are_looked_up_too(rig):
    host, prompt, number = rig(pool=make_pool(40, layer_windows=[None, 8]), host_blocks=1000), [1] * 41, 100
    host.serve(prompt)
    while host.manager.probe(prompt).num_cached:
        host.serve([number := number + 1] * 9)
    with host.manager.open(prompt) as seq:
        host.manager.plan([seq]).commit(), host.tiers.pump()
        host.evict_all()
        while seq.num_pending:
            host.manager.plan([seq]).commit(), host.tiers.pump()
    assert seq.num_cached == 40
