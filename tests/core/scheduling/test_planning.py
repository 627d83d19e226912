"""How `plan` decides, what a step holds, and when blocks are published."""

import pickle

import numpy as np
import pytest

from prefixkv import BlockManager, InvalidTypeError, InvalidValueError, Media, Prompt
from tests.core.helpers import hit, ids, make, run, start, warm


def test_the_arrays_of_a_mixed_step():
    manager = make()
    warm(manager, ids(1, 9))
    with start(manager, ids(21, 24)) as decoding, manager.open(ids(1, 10)) as cached, manager.open(ids(31, 40)) as cold:
        decoding.append(25)
        step = run(manager, decoding, cached, cold, max_tokens=8)
        for arrays in (step, pickle.loads(pickle.dumps(step.layout))):
            assert arrays.token_ids.tolist() == [25, 9, 10, *ids(31, 35)]
            assert arrays.positions.tolist() == [4, 8, 9, 0, 1, 2, 3, 4]
            assert (arrays.query_start.tolist(), arrays.seq_lens.tolist()) == ([0, 1, 3, 8], [5, 10, 5])
            assert (arrays.logit_rows.tolist(), arrays.copies.shape) == ([0, 2], (0, 2))
            tables, (indptr, indices, last_page_len) = arrays.block_tables(), arrays.csr()
            rows = [0, 1, 1, 2, 2, 2, 2, 2]
            assert np.array_equal(arrays.slots(), tables[rows, arrays.positions // 4] * 4 + arrays.positions % 4)
            assert (indptr.tolist(), last_page_len.tolist()) == ([0, 2, 5, 7], [1, 2, 1])
            assert indices.tolist() == [*tables[0, :2], *tables[1], *tables[2, :2]]
            assert {a.dtype.name for a in (arrays.token_ids, arrays.positions, arrays.slots())} == {"int64"}
            narrow = (arrays.query_start, arrays.seq_lens, tables, indptr, indices, last_page_len)
            assert {a.dtype.name for a in narrow} == {"int32"}
        assert step.ready == [decoding, cached]
        assert repr(step) == "<Step: 3 sequences, 8 tokens, 0 starved, 0 waiting, committed>"
        assert repr(cold) == "<Sequence: 10 tokens, 5 computed, 5 pending, 2 blocks>"


def test_an_empty_step_has_empty_arrays():
    step = run(make())
    assert (step.slots().size, step.block_tables().shape[0], step.csr()[0].tolist()) == (0, 0, [0])


@pytest.mark.parametrize(("end", "expected"), [("commit", 4), ("abort", 0)])
def test_only_a_commit_publishes_and_only_what_was_written(end, expected):
    manager = make()
    with manager.open(ids(1, 13)) as seq:
        step = manager.plan([seq], max_tokens=6)
        assert manager.probe(ids(1, 13)).num_cached == 0
        getattr(step, end)()
    assert hit(manager, ids(1, 13)) == expected


def test_an_exception_aborts_the_step():
    manager = make()
    with start(manager, ids(1, 4)) as seq:
        seq.append(5)
        before = manager.stats(), repr(seq)
        with pytest.raises(KeyboardInterrupt), manager.plan([seq]) as step:
            step.append([6])
            raise KeyboardInterrupt
        assert (manager.stats(), repr(seq)) == before


@pytest.mark.parametrize(("computed", "expected"), [(False, 0), (True, 4)])
def test_a_sampled_token_is_cached_only_once_it_has_kv(computed, expected):
    manager = make()
    with manager.open([1, 2, 3]) as seq:
        with manager.plan([seq]) as step:
            step.append([4])
        if computed:
            run(manager, seq)
    assert hit(manager, ids(1, 5)) == expected


@pytest.mark.parametrize(("partial_hits", "expected"), [(False, 4), (True, 7)])
def test_a_wholly_cached_prompt_still_computes_into_a_block_of_its_own(partial_hits, expected):
    manager = make(partial_hits=partial_hits)
    with manager.open(ids(1, 8)) as first, manager.open(ids(1, 8)) as second:
        shared = run(manager, first).block_tables()[0]
        step = run(manager, second)
        assert second.num_cached == expected
        assert not set(step.slots() // 4) & set(shared)


def test_max_cached_store_and_prefix_cache():
    manager = make()
    warm(manager, ids(1, 13))
    assert (warm(manager, ids(1, 13), max_cached=6), hit(manager, ids(1, 13))) == (4, 12)
    assert (warm(manager, ids(1, 21), store=False), hit(manager, ids(1, 21))) == (12, 12)
    off = make(prefix_cache=False)
    assert (warm(off, ids(1, 13)), warm(off, ids(1, 13)), off.stats().free_blocks) == (0, 0, 64)


def test_a_prefix_shared_within_a_batch_is_computed_once():
    manager = make()
    batch = [manager.open([*ids(1, 12), 100 + n]) for n in range(4)]
    assert run(manager, *batch, max_tokens=5).sequences == batch[:1]
    step = run(manager, *batch)
    assert (step.sequences, step.waiting) == (batch[:1], batch[1:])
    assert run(manager, *batch).token_ids.tolist() == [101, 102, 103]
    assert [seq.num_cached for seq in batch] == [0, 12, 12, 12]
    for seq in batch:
        seq.close()


def test_chunks_in_changing_order_compute_a_shared_prefix_once():
    manager, computed = make(), 0
    with manager.open([*ids(1, 32), 50]) as a, manager.open([*ids(1, 32), 60]) as b:
        while a.num_pending or b.num_pending:
            computed += len(run(manager, a, b, counts=[8, 8]).token_ids)
            a, b = b, a
    assert computed == 34


@pytest.mark.parametrize("leader", [{"store": False}, {"salt": "other"}])
def test_nothing_waits_for_what_it_could_not_hit(leader):
    manager = make()
    with (
        manager.open(Prompt(ids(1, 9), salt=leader.get("salt")), store=leader.get("store", True)) as first,
        manager.open(ids(1, 9)) as second,
    ):
        assert run(manager, first, second).sequences == [first, second]


def test_two_that_compute_the_same_block_end_up_with_one_copy():
    manager = make()
    with manager.open(ids(1, 9)) as a, manager.open(ids(1, 9), max_cached=0) as b:
        with manager.plan([a, b]) as step:
            assert manager.stats().held_blocks == 6
            step.append([10, 11])
        assert (manager.stats().held_blocks, manager.stats().merged_blocks) == (4, 2)
        tables = run(manager, a, b).block_tables()
        assert (tables[0] == tables[1]).tolist() == [True, True, False]


def test_a_hit_is_not_counted_as_free_space():
    manager = make(6)
    warm(manager, ids(1, 9))
    with start(manager, [50]), manager.open(ids(1, 24)) as large, manager.open(ids(1, 20)) as fitting:
        before = manager.stats()
        for _ in range(100):
            step = run(manager, large, fitting)
            assert (step.starved, step.sequences, manager.stats()) == ([large], [], before)
        assert manager.probe(ids(1, 20)).blocks_needed == 5
        assert len(set(run(manager, fitting).block_tables()[0])) == 5
        assert (fitting.num_cached, manager.stats().held_blocks) == (8, 6)


def test_admission_counts_what_those_before_will_need():
    manager = make(6)
    with manager.open(ids(1, 20)) as a, manager.open(ids(31, 38)) as b, manager.open(ids(41, 44)) as c:
        assert run(manager, a, b, counts={a: 4}).starved == [b]
        assert (a.num_blocks, b.num_blocks) == (1, 0)
        assert run(manager, a, c, counts=[4, None]).sequences == [a, c]


def test_running_sequences_go_on_after_a_starved_one():
    manager = make(3)
    with start(manager, ids(1, 4)) as full, start(manager, ids(11, 15)) as roomy:
        full.append(5)
        roomy.append(16)
        step = run(manager, full, roomy)
        assert (step.starved, step.sequences) == ([full], [roomy])


def test_the_budget_and_caps_apply_to_decoding_too():
    manager = make()
    batch = [start(manager, [n] * n) for n in range(1, 7)]
    for seq in batch:
        seq.append(0)
    assert run(manager, *batch, max_tokens=3, counts=[1, 0, 1, 1, 1, 1]).sequences == [batch[0], *batch[2:4]]
    assert run(manager, *batch).sequences == [batch[1], *batch[4:]]
    for seq in batch:
        seq.close()


def test_an_atomic_span_is_planned_whole():
    manager = make()
    with manager.open(Prompt(ids(1, 14), media=[Media(2, 9, b"x", atomic=True)])) as seq, manager.open([50]) as other:
        assert run(manager, seq, max_tokens=4).seq_lens.tolist() == [2]
        assert run(manager, other, seq, max_tokens=4).sequences == [other]
        assert run(manager, seq, max_tokens=4).seq_lens.tolist() == [11]


def test_a_request_counts_once_however_often_it_is_retried():
    manager = make(4)
    warm(manager, ids(1, 5))
    with manager.open(ids(1, 13)) as seq:
        with start(manager, ids(51, 55)):
            for _ in range(10):
                assert run(manager, seq).starved == [seq]
        manager.plan([seq]).abort()
        run(manager, seq)
        seq.preempt()
        assert run(manager, seq).positions.tolist() == [12]
        stats = manager.stats()
        assert (seq.num_cached, stats.requests, stats.prompt_tokens, stats.cached_tokens) == (4, 3, 23, 4)
        assert (stats.preemptions, stats.resumed_tokens, stats.resumed_cached_tokens) == (1, 13, 12)


def test_a_dropped_sequence_warns_and_its_blocks_come_back():
    manager = make()
    seq = start(manager, ids(1, 9))
    with pytest.warns(ResourceWarning, match=r"without close\(\)"):
        del seq
    assert repr(manager) == "<BlockManager: 64 blocks of 4 tokens, 0 held, 2 cached, 62 free>"


def test_large_tables_stay_as_they_were_planned():
    manager = BlockManager(200_000, 1)
    with manager.open([1] * 40_000) as a, manager.open([2] * 40_000) as b:
        kept = []
        for _ in range(12):
            with manager.plan([a, b]) as step:
                step.append([3, 4])
            kept.append((step.block_tables(), step.block_tables().copy()))
        assert all(np.array_equal(*pair) for pair in kept)
        assert np.count_nonzero(kept[-1][0]) == 2 * 40_011


def test_a_dropped_step_warns_and_is_aborted():
    manager = make()
    with manager.open(ids(1, 9)) as seq:
        with pytest.warns(ResourceWarning, match="step was dropped"):
            manager.plan([seq])
        assert run(manager, seq).token_ids.tolist() == ids(1, 9)


def test_a_waiting_sequence_keeps_its_place():
    manager = make(8)
    with manager.open(ids(1, 5)) as a, manager.open(ids(1, 24)) as b, manager.open([9] * 20) as c:
        step = run(manager, a, b, c)
        assert (step.sequences, step.waiting, step.starved) == ([a], [b], [c])
        assert run(manager, a, b, c).sequences == [b]


def test_max_cached_does_not_make_a_preempted_sequence_start_over():
    manager = make()
    with start(manager, ids(1, 13), max_cached=0) as seq:
        seq.preempt()
        assert (run(manager, seq).positions.tolist(), seq.num_cached) == ([12], 0)


@pytest.mark.parametrize("tokens", [[7, 8], [8]])
def test_append_skips_the_closed_with_or_without_their_tokens(tokens):
    manager = make()
    with manager.open([1]) as a, manager.open([2]) as b, manager.plan([a, b]) as step:
        a.close()
        step.append(tokens)
        assert (a.tokens.tolist(), b.tokens.tolist()) == ([1], [2, 8])


def test_a_layout_splits_into_passes_and_the_first_has_the_copies():
    manager = make()
    with start(manager, ids(1, 6)) as parent, parent.fork() as child, manager.open(ids(11, 19)) as long:
        parent.append(7)
        child.append([8, 9])
        with manager.plan([parent, long, child], counts=[None, 5, None]) as step:
            first, second = step.layout.split([[1], [2, 0]])
            assert (first.token_ids.tolist(), first.logit_rows.tolist()) == (ids(11, 15), [])
            assert (second.token_ids.tolist(), second.positions.tolist()) == ([8, 9, 7], [6, 7, 6])
            assert (second.query_start.tolist(), second.seq_lens.tolist()) == ([0, 2, 3], [8, 7])
            assert second.logit_rows.tolist() == [1, 2]
            assert second.slots().tolist() == step.slots()[[6, 7, 0]].tolist()
            assert (first.copies.tolist(), len(second.copies)) == (step.copies.tolist(), 0) and len(step.copies)
            for parts in ([[0, 1]], [[0, 1], [1, 2]], [[0, 1, 2, 3]]):
                with pytest.raises(InvalidValueError, match="exactly one part"):
                    step.layout.split(parts)
            with pytest.raises(InvalidTypeError, match="lists of sequence indices"):
                step.layout.split([0, 1, 2])
