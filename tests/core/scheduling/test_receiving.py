import pytest

from prefixkv import InvalidValueError, Media, Prompt, Recurrent, StateError
from tests.core.helpers import P, hit, ids, make, run, start, warm


def receiving(manager, prompt, n):
    seq = manager.open(prompt)
    seq.receive(n)
    assert seq.receiving is None and run(manager, seq).waiting == [seq]
    return seq


@pytest.mark.parametrize("count, goes_on_at, published", [(14, 14, 12), (10, 10, 8), (4, 4, 4), (0, 4, 4)])
def test_what_arrives_is_published_and_the_rest_is_computed(count, goes_on_at, published):
    manager = make()
    warm(manager, ids(1, 5))
    with receiving(manager, ids(1, 18), 14) as seq:
        assert (seq.receiving, seq.num_blocks, hit(manager, ids(1, 18))) == (range(4, 14), 4, 4)
        assert run(manager, seq).waiting == [seq]
        seq.received(count)
        assert (seq.receiving, hit(manager, ids(1, 18))) == (None, published)
        assert run(manager, seq).positions.tolist() == list(range(goes_on_at, 18))
        assert (seq.num_cached, manager.stats().received_tokens) == (4, goes_on_at - 4)
    assert manager.stats().held_blocks == 0


def test_the_last_token_is_computed_even_if_it_arrived():
    manager = make()
    with receiving(manager, ids(1, 8), 8) as seq:
        seq.received(8)
        step = run(manager, seq)
        assert (step.positions.tolist(), step.ready, len(step.copies)) == ([7], [seq], 0)


@pytest.mark.parametrize("key_lookahead, goes_on_at", [(0, 8), (1, 7)])
def test_with_a_key_lookahead_the_sender_cannot_have_known_a_later_token(key_lookahead, goes_on_at):
    manager = make(key_lookahead=key_lookahead)
    with receiving(manager, ids(1, 8), 8) as seq:
        seq.append(9)
        seq.received(8)
        assert hit(manager, ids(1, 10)) == goes_on_at // 4 * 4
        assert run(manager, seq).positions[0] == goes_on_at


def test_a_hit_can_leave_nothing_to_receive():
    manager = make(partial_hits=True)
    warm(manager, ids(1, 11))
    with receiving(manager, ids(1, 12), 6) as seq:
        assert seq.receiving == range(8, 8)
        seq.received(0)
        assert run(manager, seq).positions[0] == 8


@pytest.mark.parametrize("end", ["close", "preempt"])
def test_its_blocks_stay_held_until_the_other_side_has_stopped(end):
    manager = make(4)
    with receiving(manager, ids(1, 13), 12) as seq, manager.open(ids(21, 28)) as other:
        getattr(seq, end)()
        assert seq.receiving is None  # `block_ids` no longer shows the transfer's blocks.
        step = run(manager, other, preempt=True)
        assert (step.waiting, step.starved, manager.stats().held_blocks) == ([other], [], 3)
        seq.received(8)
        assert (manager.stats().held_blocks, hit(manager, ids(1, 9))) == (0, 8)
        assert run(manager, other).ready == [other]


def test_dropping_it_without_received_warns_even_if_it_is_closed():
    with pytest.warns(ResourceWarning, match="without received"):
        receiving(make(), ids(1, 9), 8).close()


def test_stable_ids_outlast_a_failed_transfer_and_it_can_then_be_a_victim():
    manager = make(5, stable_ids=True)
    with start(manager, ids(21, 28)) as first, receiving(manager, ids(1, 12), 11) as seq:
        shown = seq.block_ids().tolist()
        seq.received(0)
        step = manager.plan([seq])
        assert (step.block_tables()[0].tolist(), step.positions.tolist()) == (shown, list(range(12)))
        step.abort()
        first.append(9)
        assert seq.block_ids().tolist() == shown and run(manager, first, seq, preempt=True).preempted == [seq]


def test_with_stable_ids_a_transfer_short_of_its_window_is_a_preemption():
    manager = make(windows=(None, 4), stable_ids=True)
    warm(manager, ids(1, 5))
    with receiving(manager, ids(1, 21), 20) as seq:
        seq.received(12)
        assert (seq.num_blocks, manager.stats().preemptions) == (0, 1)


def test_it_is_never_a_victim():
    manager = make(5)
    warm(manager, ids(1, 5))
    with start(manager, ids(21, 28)) as first, receiving(manager, ids(1, 12), 11) as seq:
        first.append(9)
        step = run(manager, first, seq, preempt=True)
        assert (step.preempted, step.starved, step.waiting) == ([], [first], [seq])
        seq.received(11)
        assert run(manager, first, seq, preempt=True).preempted == [seq]


@pytest.mark.parametrize("count, goes_on_at", [(22, 22), (21, 21), (17, 0)])
def test_a_window_takes_only_the_blocks_that_will_be_read(count, goes_on_at):
    manager = make(windows=(None, 6))
    with receiving(manager, ids(1, 23), 22) as seq:
        assert (seq.block_ids(1) >= 0).tolist() == [False] * 4 + [True] * 2 and seq.num_blocks == 8
        seq.received(count)
        assert run(manager, seq).positions[0] == goes_on_at


@pytest.mark.parametrize("count, goes_on_at", [(24, 24), (12, 0)])
def test_a_hit_stands_in_a_pool_with_no_room_for_two_windows(count, goes_on_at):
    manager = make(3, windows=(8,))
    warm(manager, ids(1, 9))
    with receiving(manager, ids(1, 25), 24) as seq:
        assert seq.receiving == range(8, 24)
        seq.received(count)
        assert seq.num_computed == goes_on_at and run(manager, seq).sequences == [seq]


def test_a_transfer_that_ends_inside_an_atomic_span_counts_up_to_its_start():
    manager = make()
    with receiving(manager, Prompt([*ids(1, 5), *[P] * 6, 6], media=[Media(5, 6, b"a", atomic=True)]), 11) as seq:
        seq.received(9)
        assert run(manager, seq).positions[0] == 5


def test_what_was_invalidated_meanwhile_is_not_published():
    manager = make()
    with receiving(manager, Prompt(ids(1, 9), salt="a"), 8) as seq:
        manager.invalidate(salt="a")
        seq.received(8)
    assert hit(manager, Prompt(ids(1, 9), salt="a")) == 0


def test_the_builder_lets_it_in_with_no_tokens():
    manager = make(3)
    with manager.open(ids(1, 9)) as seq, manager.open(ids(21, 29)) as other:
        seq.receive(8), other.receive(8)
        builder = manager.begin_step()
        with pytest.raises(InvalidValueError, match="receive its KV first"):
            builder.add(seq, 1)
        assert builder.add(seq, 0) and len(seq.block_ids()) == 2
        assert not builder.add(other, 0) and not builder.add(seq, 1) and not builder.add(seq, 0)
        seq.received(8)
        assert builder.add(seq, 1)
        with builder.finish() as step:
            assert step.positions.tolist() == [8]
        other.received(0)


def test_bad_calls_name_their_cause():
    manager, hybrid = make(), make(recurrent=Recurrent(1), max_running=1)
    with manager.open(ids(1, 9)) as seq, start(manager, [5]) as running, hybrid.open([1, 2]) as stateful:
        for error, message, call in [
            (InvalidValueError, "from 1 to 9", lambda: seq.receive(10)),
            (StateError, "holds nothing", lambda: running.receive(1)),
            (StateError, "recurrent state", lambda: stateful.receive(1)),
            (StateError, "awaits no transfer", lambda: seq.received(0)),
            (StateError, "already", lambda: (seq.receive(8), seq.receive(8))),
            (StateError, "nothing can have arrived", lambda: seq.received(4)),
            (StateError, "awaits a transfer", seq.fork),
            (StateError, "awaits a transfer", lambda: seq.truncate(2)),
            (InvalidValueError, "from 0 to 8", lambda: seq.received(9)),
        ]:
            with pytest.raises(error, match=message):
                call()
        seq.received(0)
        assert run(manager, seq).ready == [seq]
