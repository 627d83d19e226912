"""`plan(preempt=True)`."""

import random

import pytest

from benchmarks import load
from prefixkv import InvalidTypeError
from tests.core.helpers import ids, make, run, start, warm


@pytest.fixture
def full():
    """A pool of six, filled by three sequences that each need another block for their next token."""
    manager = make(6)
    batch = [start(manager, ids(first, first + 7)) for first in (10, 20, 30)]
    for seq in batch:
        seq.append(1)
    yield manager, batch
    for seq in batch:
        seq.close()
    manager.check()


def test_the_last_gives_its_blocks_in_the_same_plan_and_no_more_victims_are_taken(full):
    manager, (a, b, c) = full
    step = run(manager, a, b, c, preempt=True)
    assert (step.sequences, step.preempted, step.starved) == ([a, b], [c], [])
    assert (c.num_blocks, c.num_pending, manager.stats().preemptions) == (0, 9, 1)


def test_nobody_is_preempted_unless_asked(full):
    manager, batch = full
    step = run(manager, *batch)
    assert (step.sequences, step.preempted, step.starved) == ([], [], batch)
    with pytest.raises(InvalidTypeError, match="preempt"):
        manager.plan(batch, preempt=1)


def test_the_order_of_the_list_decides_and_not_that_of_arrival(full):
    manager, (a, b, c) = full
    assert run(manager, c, b, a, preempt=True).preempted == [a]


def test_an_abort_does_not_undo_it(full):
    manager, batch = full
    manager.plan(batch, preempt=True).abort()
    assert [seq.num_blocks for seq in batch] == [2, 2, 0]


def test_only_the_first_may_preempt_to_be_let_in(full):
    manager, (a, b, c) = full
    with manager.open(ids(40, 51)) as urgent, manager.open(ids(60, 63)) as second:
        step = run(manager, urgent, second, a, b, c, counts=[None, None, 0, 0, 0], preempt=True)
        assert (step.sequences, step.preempted) == ([urgent], [b, c])


def test_no_victim_is_taken_if_that_would_not_be_enough(full):
    manager, (_, _, c) = full
    with manager.open(ids(40, 51)) as large:
        step = run(manager, large, c, preempt=True)
        assert (step.preempted, c.num_blocks) == ([], 2) and large in step.starved


def test_those_who_would_free_only_shared_blocks_are_no_victims():
    manager = make(5)
    batch = [start(manager, ids(1, 16))]
    batch += [batch[0].fork() for _ in range(5)]
    for token, seq in enumerate(batch):
        seq.append(token)
    step = run(manager, *batch, preempt=True)
    assert (step.sequences, step.starved, step.preempted) == (batch[:1], batch[1:], [])
    with manager.open(ids(21, 28)) as urgent:  # All of them together do free their blocks.
        assert run(manager, urgent, *batch, preempt=True).preempted == batch
    for seq in batch:
        seq.close()


@pytest.mark.parametrize(("drafts", "is_preempted"), [(16, True), (28, False)])
def test_a_victim_counts_for_its_window_and_not_for_its_length(drafts, is_preempted):
    manager = make(8, windows=(4,))
    with start(manager, ids(1, 8)) as first, start(manager, ids(11, 13)) as needy, manager.open(ids(21, 119)) as long:
        while long.num_pending:
            run(manager, long, max_tokens=4)
        first.append(ids(200, 207))
        needy.append([9] * drafts, draft=True)
        assert run(manager, first, needy, long, preempt=True).preempted == [long] * is_preempted


ORDERS = {
    "round robin": lambda batch, rng: batch[1:] + batch[:1],
    "least computed first": lambda batch, rng: sorted(batch, key=lambda seq: seq.num_computed),
    "shortest first": lambda batch, rng: sorted(batch, key=len),
    "shuffled": lambda batch, rng: rng.sample(batch, len(batch)),
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("count", [2, 5])
def test_requests_that_take_turns_at_the_front_do_not_thrash(order, count):
    manager, rng, computed = make(64), random.Random(0), 0
    batch = [manager.open([number] * 180) for number in range(count)]  # No two fit together.
    while batch:
        batch = ORDERS[order](batch, rng)
        with manager.plan(batch, max_tokens=32, preempt=True) as step:
            step.append([7] * len(step.ready))
        computed += len(step.token_ids)
        assert step.sequences and computed <= 5 * count * 192  # Once, and again for four forced entries.
        for seq in step.ready:
            if len(seq) == 192:
                batch.remove(seq)
                seq.close()


@pytest.mark.parametrize(("gain", "other_runs", "gets_on"), [(15, True, False), (16, True, True), (0, False, True)])
def test_the_first_forces_a_fifth_entry_only_once_it_has_grown_or_nobody_else_runs(gain, other_runs, gets_on):
    manager = make(8)
    with start(manager, ids(1, 24)) as other, manager.open(ids(31, 42)) as seq:
        for _ in range(3):
            assert run(manager, seq, other, preempt=True).preempted == [other]
            seq.preempt()
            assert run(manager, other).sequences == [other]
        assert run(manager, seq, other, preempt=True).preempted == [other]
        seq.append([7] * gain)
        assert run(manager, other, seq, preempt=True).preempted == [seq]
        other.append([7] * other_runs)
        assert run(manager, seq, other, preempt=True).sequences == [seq if gets_on else other]


def test_a_victim_resumes_from_what_is_left_of_its_blocks(full):
    manager, (a, _, c) = full
    assert run(manager, a, c, preempt=True).preempted == [c]
    a.close()
    assert run(manager, c, preempt=True).positions.tolist() == [4, 5, 6, 7, 8]


@pytest.mark.parametrize(("length", "comes_back"), [(4, False), (8, True)])
def test_a_victim_comes_back_only_with_room_to_go_on(length, comes_back):
    manager = make(4 + length // 4)
    with start(manager, ids(1, 4)) as first, start(manager, [9] * length) as middle, start(manager, [8] * 12) as victim:
        first.append(1)
        assert run(manager, first, middle, victim, preempt=True).preempted == [victim]
        middle.close()
        victim.truncate(5)
        first.append(1)
        assert (victim in run(manager, first, victim, preempt=True).sequences) == comes_back


def test_blocks_that_an_open_step_gives_back_are_waited_for():
    manager = make(4)
    with start(manager, ids(1, 4)) as needy, start(manager, ids(11, 14)) as last, manager.open(ids(21, 28)) as leaving:
        with manager.plan([leaving]):
            leaving.close()
            needy.append(1)
            step = manager.plan([needy, last], preempt=True)
            assert (step.waiting, step.preempted, step.starved) == ([needy], [], [])
        step = run(manager, needy, last, preempt=True)
        assert (step.sequences, step.preempted) == ([needy], [])


def test_blocks_that_a_save_gives_back_are_waited_for():
    manager = make(4)
    with start(manager, ids(1, 4)) as needy, start(manager, ids(11, 14)) as last:
        transfers = manager.transfers()
        warm(manager, ids(21, 28), max_cached=0)
        needy.append(1)
        step = run(manager, needy, last, preempt=True)
        assert (step.waiting, step.preempted) == ([needy], [])
        transfers.finish(transfers.take()[0].id)
        assert run(manager, needy, last, preempt=True).sequences == [needy]


def test_a_victim_in_an_open_step_is_the_only_one_and_waits_for_its_ids():
    manager = make(3)
    batch = first, middle, victim = [manager.open(ids(at, at + size)) for at, size in ((1, 3), (11, 0), (21, 0))]
    with manager.plan(batch):
        for seq in batch:
            seq.append_unknown()
        with_victim = manager.plan([first, victim], preempt=True)
        assert (with_victim.waiting, with_victim.preempted) == ([first], [victim])
        assert manager.plan([first, middle, victim], counts=[1, 0, 1], preempt=True).preempted == []
    first.close()
    assert run(manager, victim, preempt=True).waiting == [victim]
    victim.resolve(5)
    assert run(manager, victim, preempt=True).token_ids.tolist() == [21, 5]
    middle.close()
    victim.close()


@pytest.mark.parametrize("requests", [(48, (100, 100), (200, 700), 4_000), (200, (20, 60), (20, 200), 2_000)])
def test_it_takes_no_more_passes_or_tokens_than_a_host_that_preempts_eagerly(requests):
    passes, tokens, preemptions = load.serve(load.in_plan, *requests)
    eager_passes, eager_tokens, eager_preemptions = load.serve(load.when_one_lacks_blocks, *requests)
    assert passes <= 1.03 * eager_passes and tokens <= 1.03 * eager_tokens
    assert 0 < preemptions <= eager_preemptions
