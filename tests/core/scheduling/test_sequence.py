"""Forks, drafts, planning ahead and partial hits."""

import pytest

from prefixkv import BlockManager, Media, Prompt, StateError
from tests.core.helpers import P, hit, ids, make, run, start, warm


def test_forks_share_blocks_and_all_but_one_copy_the_tail():
    manager = make()
    with start(manager, ids(1, 6)) as parent, parent.fork() as a, parent.fork() as b:
        assert manager.stats().held_blocks == 2
        for token, seq in enumerate((parent, a, b)):
            seq.append(token)
        step = run(manager, parent, a, b)
        tables = step.block_tables()
        assert step.copies.tolist() == [[tables[2, 1], tables[0, 1]], [tables[2, 1], tables[1, 1]]]
        assert (manager.stats().held_blocks, manager.stats().requests) == (4, 1)


@pytest.mark.parametrize(("end", "computed", "held"), [("commit", 6, 2), ("abort", 0, 0)])
def test_a_fork_inside_a_step_shares_its_outcome(end, computed, held):
    manager = make()
    with manager.open(ids(1, 6)) as parent:
        step = manager.plan([parent])
        with parent.fork() as child:
            getattr(step, end)()
            manager.check()
            assert (child.num_computed, child.num_blocks, manager.stats().held_blocks) == (computed, held, held)


def test_an_aborted_copy_is_made_again():
    manager = make()
    with start(manager, ids(1, 6)) as parent, parent.fork() as child:
        child.append(7)
        step = manager.plan([child])
        step.abort()
        assert run(manager, child).copies[:, 0].tolist() == step.copies[:, 0].tolist() != []


@pytest.mark.parametrize(("kept", "expected"), [(3, 0), (4, 4)])
def test_a_rejected_draft_is_not_published(kept, expected):
    manager = make()
    with manager.open([1, 2, 3]) as seq:
        seq.append([50, 51], draft=True)
        with manager.plan([seq]) as step:
            assert step.token_ids.tolist() == [1, 2, 3, 50, 51]
            seq.truncate(kept)
            step.append([4])
        assert (seq.num_computed, seq.num_pending, seq.num_blocks) == (kept, 1, 1)
    assert hit(manager, [1, 2, 3, 50, 5]) == expected


def test_drafts_are_planned_whole_with_the_token_before_them():
    manager = make()
    warm(manager, ids(1, 12))
    with manager.open([50]) as other, manager.open(ids(1, 8)) as seq:
        seq.append([9, 10], draft=True)
        assert run(manager, other, seq, max_tokens=6).token_ids.tolist() == [50, 5, 6, 7]
        other.append(51)
        assert run(manager, other, seq, max_tokens=3).sequences == [other]
        assert run(manager, seq, max_tokens=3).token_ids.tolist() == [8, 9, 10]


def test_truncating_into_a_published_block_copies_it():
    manager = make()
    with start(manager, ids(1, 9)) as seq:
        seq.truncate(6)
        seq.append([60, 61])
        assert len(run(manager, seq).copies) == 1
    assert hit(manager, ids(1, 9)) == hit(manager, [*ids(1, 6), 60, 61, 0]) == 8


def test_truncating_inside_a_span_publishes_nothing_more():
    manager = make()
    with start(manager, Prompt([1, P, P, P, P, P], media=[Media(1, 5, b"x")])) as seq:
        seq.truncate(3)
        seq.append([4, 5])
        run(manager, seq)
    assert hit(manager, Prompt([1, P, P, 4, 5], media=[Media(1, 2, b"x")])) == 0
    assert hit(manager, Prompt([1, P, P, P, P, P], media=[Media(1, 5, b"x")])) == 4


def test_planning_ahead_publishes_nothing_unresolved():
    manager = make()
    with manager.open([1, 2, 3]) as seq:
        first = manager.plan([seq])
        seq.append_unknown()
        second = manager.plan([seq])
        assert (second.token_ids.tolist(), second.positions.tolist()) == ([0], [3])
        with pytest.raises(StateError, match="plan order"):
            second.commit()
        first.commit()
        second.commit()
        assert manager.probe([1, 2, 3, 0, 5]).num_cached == 0
        seq.resolve([4])
        assert (hit(manager, [1, 2, 3, 0, 5]), hit(manager, ids(1, 5))) == (0, 4)


def test_aborting_a_step_aborts_the_later_ones():
    manager = make()
    with manager.open(ids(1, 12)) as seq:
        first, second, third = (manager.plan([seq], max_tokens=4) for _ in range(3))
        second.abort()
        with pytest.raises(StateError, match="aborted"):
            third.commit()
        first.commit()
        assert (seq.num_computed, seq.num_pending, seq.num_blocks) == (4, 8, 1)


def test_aborting_a_step_in_which_nothing_runs_aborts_the_later_ones_too():
    manager = make()
    with manager.open(ids(1, 12)) as seq:
        first, empty, *later = (manager.plan([seq], counts=[count]) for count in (4, 0, 4, 4))
        empty.abort()
        for step in later:
            with pytest.raises(StateError, match="aborted"):
                step.commit()
        manager.plan([]).abort()
        first.commit()
        assert (seq.num_computed, seq.num_pending, seq.num_blocks) == (4, 8, 1)


@pytest.mark.parametrize("leave", ["close", "preempt"])
def test_blocks_stay_held_until_the_step_ends(leave):
    manager = make()
    with manager.open(ids(1, 9)) as seq:
        with manager.plan([seq]) as step:
            getattr(seq, leave)()
            step.append([10])
            assert (seq.num_blocks, manager.stats().held_blocks) == (0, 3)
        assert (manager.stats().held_blocks, len(seq)) == (0, 9 if leave == "close" else 10)
    assert hit(manager, ids(1, 9)) == 8


def test_partial_hits_run_to_the_exact_token():
    manager = BlockManager(64, 256, partial_hits=True)
    for tail in range(5):
        warm(manager, [*ids(1, 300 + 10 * tail), *[9000 + tail] * 300])
    assert hit(manager, [*ids(1, 325), 0]) == 325
    assert hit(manager, [*ids(1, 320), *[9002] * 400]) == 620
    assert hit(manager, [0, *ids(1, 325)]) == 0


def test_a_partial_hit_stops_at_a_different_image():
    manager, tokens = make(partial_hits=True), [1, 2, 3, 4, 5, P, P, 6, 7]
    warm(manager, Prompt(tokens, media=[Media(5, 2, b"A")]))
    assert hit(manager, Prompt(tokens, media=[Media(5, 2, b"B")])) == 5
    assert hit(manager, Prompt([*tokens[:7], 0], media=[Media(5, 2, b"A")])) == 7


@pytest.mark.parametrize("windows", [(None,), (None, 3)])
@pytest.mark.parametrize("start", [2, 4, 6])
def test_a_partial_hit_runs_to_the_start_of_an_atomic_span_that_must_be_computed(start, windows):
    manager = make(partial_hits=True, windows=windows)
    prompt = Prompt(ids(1, 14), media=[Media(start, 14 - start, b"A", atomic=True)])
    assert [warm(manager, prompt) for _ in range(3)] == [0, start, start]


def test_a_chat_with_partial_hits_leaves_one_unfilled_block():
    manager = make(partial_hits=True)
    assert [warm(manager, ids(1, length)) for length in (5, 7, 10, 15)] == [0, 5, 7, 10]
    assert manager.stats().cached_blocks == 4


def test_a_partial_hit_is_given_up_if_its_copy_does_not_fit():
    manager = make(2, partial_hits=True)
    warm(manager, ids(1, 8))
    assert hit(manager, ids(1, 8)) == 4


def test_a_partial_hit_finds_its_own_image_among_many_with_the_same_template():
    manager = BlockManager(64, 16, partial_hits=True)

    def ask(image, question):
        return Prompt([1, P, P, 2, question, 0], media=[Media(1, 2, image)])

    for question, image in enumerate([b"A", b"B", b"C"]):
        warm(manager, ask(image, question))
    assert [hit(manager, ask(image, 7)) for image in (b"A", b"B", b"C", b"D")] == [4, 4, 4, 1]


@pytest.mark.parametrize("how", ["truncated", "published by another", "between two chunks"])
@pytest.mark.parametrize(("is_known", "first"), [(False, 3), (True, 4)])
def test_the_row_before_an_unknown_token_is_never_skipped(how, is_known, first):
    manager = make(partial_hits=True)
    with manager.open(ids(1, 4)) as seq:
        if how == "truncated":
            run(manager, seq)
            seq.truncate(3)
            seq.append(4)
        else:
            if how == "between two chunks":
                run(manager, seq, max_tokens=3)
            warm(manager, ids(1, 4))
        seq.append([5, 6]) if is_known else seq.append_unknown(2)
        assert run(manager, seq).positions.tolist() == ids(first, 5)


@pytest.mark.parametrize("is_draft", [True, False])
@pytest.mark.parametrize(("kept", "expected"), [(3, 0), (4, 4)])
def test_tokens_dropped_after_a_preemption_inside_their_step_are_not_published(is_draft, kept, expected):
    manager = make()
    with manager.open([1, 2]) as seq:
        with manager.plan([seq]) as step:
            step.append([3])
        seq.append([4, 5], draft=is_draft)
        with manager.plan([seq]):
            seq.preempt()
            seq.truncate(kept)
        assert hit(manager, ids(1, 5)) == expected


@pytest.mark.parametrize(("resolves", "expected"), [(False, 0), (True, 4)])
def test_tokens_resolved_after_a_preemption_inside_their_step_are_published(resolves, expected):
    manager = make()
    with start(manager, ids(1, 3)) as seq:
        seq.append_unknown()
        with manager.plan([seq]):
            seq.preempt()
            seq.resolve([4] * resolves)
        assert (hit(manager, ids(1, 5)), hit(manager, [1, 2, 3, 0, 5])) == (expected, 0)


def test_a_step_whose_commit_is_refused_on_leaving_its_with_is_aborted():
    manager = make()
    with manager.open(ids(1, 5)) as a, manager.open(ids(11, 15)) as b:
        first = manager.plan([a])
        with pytest.raises(StateError, match="plan order"), manager.plan([b]) as second:
            pass
        assert "aborted" in repr(second) and b.num_pending == 5
        first.commit()
        assert run(manager, b).ready == [b]
