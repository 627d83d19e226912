import pytest

from prefixkv import CapacityError, Chunked, Full, Media, Prompt, Window
from tests.core.helpers import hit, ids, make, press, run, start, warm

HYBRID = (None, 4)


def test_a_windowed_sequence_runs_in_memory_bounded_by_its_window():
    manager = make(3, windows=(8,))
    with start(manager, ids(1, 200)) as seq:
        for token in range(201, 260):
            seq.append(token)
            assert run(manager, seq).ready == [seq]
    assert hit(manager, ids(1, 260)) == 256


def test_the_smallest_pool_for_a_window():
    assert warm(make(2, windows=(5,)), ids(1, 50)) == 0
    with pytest.raises(CapacityError, match="needs 3 blocks"):
        make(2, windows=(6,)).open(ids(1, 50))
    with pytest.raises(CapacityError, match="needs 4 blocks"):
        make(2, windows=(5,)).open(Prompt(ids(1, 50), media=[Media(8, 10, b"x", atomic=True)]))


def test_blocks_behind_the_window_are_released_and_stay_hittable():
    manager = make(windows=HYBRID)
    with start(manager, ids(1, 17)) as seq:
        assert (seq.num_blocks, manager.stats().cached_blocks) == (5 + 2, 3)
        assert hit(manager, [*ids(1, 8), 50]) == 8
        seq.append(18)
        assert run(manager, seq).block_tables(1)[0, :3].tolist() == [0, 0, 0]


@pytest.mark.parametrize("windows", [(4,), HYBRID])
def test_passed_blocks_go_first_and_are_never_handed_out_stale(windows):
    manager = make(16 * len(windows), windows=windows)
    warm(manager, ids(101, 108))
    warm(manager, ids(1, 49))
    press(manager, manager.stats().free_blocks + 4)
    prompts = [*ids(1, 8), 50], ids(1, 49), ids(101, 109)
    assert [manager.probe(prompt).num_cached for prompt in prompts] == [0, 48, 8]


def test_a_branch_point_keeps_its_window_once_it_is_known():
    manager = make(80, windows=HYBRID)

    def ask(question):
        cached = warm(manager, [*ids(1, 16), *[question] * 60])
        press(manager, manager.stats().free_blocks + 6)
        return cached

    assert [ask(question) for question in (50, 60, 70)] == [0, 0, 16]


def test_drafts_can_be_rejected_inside_the_step_without_losing_the_window():
    manager = make(windows=(4,))
    with start(manager, ids(1, 8)) as seq:
        seq.append(9)
        seq.append(ids(10, 20), draft=True)
        with manager.plan([seq]):
            seq.truncate(9)
        assert (seq.num_computed, manager.stats().preemptions) == (9, 0)


def test_truncating_to_where_the_window_is_gone_preempts():
    manager = make(windows=(4,))
    with start(manager, ids(1, 17)) as seq:
        seq.truncate(16)
        assert seq.num_computed == 16
        seq.truncate(10)
        assert (seq.num_computed, seq.num_blocks, seq.num_pending) == (0, 0, 10)
        assert run(manager, seq).positions.tolist() == [8, 9]


@pytest.mark.parametrize(
    ("kind", "length", "media", "partial_hits", "kept"),
    [
        (Chunked(16), 13, [], True, 12),
        (Window(4), 14, [], True, 13),
        (Window(4), 22, [Media(9, 13, b"x", atomic=True)], False, 8),
    ],
)
def test_a_lease_keeps_the_blocks_from_which_its_own_prompt_resumes(kind, length, media, partial_hits, kept):
    """The lease's last block reaches further than its prompt can hit."""
    prompt = Prompt(ids(1, length), media=media)

    def hit_after_pressure(is_leased):
        manager = make(40, groups=(kind, Full()), partial_hits=partial_hits)
        warm(manager, Prompt(ids(1, 40), media=media))
        if is_leased:
            manager.retain(prompt)
        press(manager, manager.stats().free_blocks + 8)
        return manager.probe(prompt).num_cached

    assert (hit_after_pressure(False), hit_after_pressure(True)) == (0, kept)


def test_a_leaf_that_ends_inside_a_block_keeps_its_window_though_a_fork_has_passed_it():
    def decode(seq, tokens):
        for token in tokens:
            seq.append(token)
            run(manager, seq)

    manager = make(20, windows=HYBRID, partial_hits=True)
    with start(manager, ids(1, 8)) as seq:
        decode(seq, ids(9, 20))
        with seq.fork() as child:
            decode(child, [0] * 12)
        decode(seq, [21])
    press(manager, 6)
    assert manager.probe(ids(1, 30)).num_cached == 21
