from unittest.mock import Mock

import pytest

from prefixkv import InvalidTypeError, InvalidValueError, Prompt, StateError
from tests.core.helpers import ids, make, press, run, warm


def saved(manager, prompt):
    """Warm `prompt` with no lookup, and finish its save."""
    warm(manager, prompt, max_cached=0)
    [save] = manager.transfers().take()
    manager.transfers().finish(save.id)
    return save


def attached(num_blocks=8, **options):
    manager = make(num_blocks, **options)
    return manager, manager.transfers()


def kinds(queue):
    return [transfer.kind for transfer in queue.take()]


@pytest.mark.parametrize("arrived, hit", [([True] * 3, 12), ([True, False, True], 4), (None, 0)])
def test_only_blocks_that_arrive_are_hit(arrived, hit):
    manager, queue = attached()
    with manager.open(ids(1, 13)) as seq:
        for kind, results in (("lookup", [True] * 3), ("load", arrived)):
            assert run(manager, seq).waiting == run(manager, seq).waiting == [seq]
            [transfer] = queue.take()
            assert transfer.kind == kind and transfer.needs_finish
            queue.finish(transfer.id, results)
        assert (run(manager, seq).ready, seq.num_cached) == ([seq], hit)


def test_a_load_of_blocks_that_were_computed_meanwhile_gives_its_own_back():
    manager, queue = attached()
    with manager.open(ids(1, 13)) as seq:
        run(manager, seq)
        queue.finish(queue.take()[0].id, [True] * 3)
        run(manager, seq)
        [load] = queue.take()
        warm(manager, ids(1, 9), max_cached=0)
        queue.finish(load.id, [True] * 3)
        assert (manager.stats().merged_blocks, run(manager, seq).ready, seq.num_cached) == (2, [seq], 12)


def test_a_block_being_saved_is_not_handed_out():
    manager, queue = attached(4)
    warm(manager, ids(1, 13), max_cached=0)
    [save] = queue.take()
    with manager.open(ids(21, 28), max_cached=0) as seq:
        step = run(manager, seq)
        assert (step.waiting, step.starved) == ([seq], [])
        queue.finish(save.id)
        assert run(manager, seq).ready == [seq]


def test_a_refused_finish_changes_nothing():
    manager, queue = attached()
    warm(manager, ids(1, 9), max_cached=0)
    [save] = queue.take()
    with pytest.raises(InvalidValueError, match="2 keys, not 1"):
        queue.finish(save.id, [True])
    with pytest.raises(StateError, match="finish them"):
        queue.close()
    queue.finish(save.id)
    with pytest.raises(InvalidValueError, match="not open"):
        queue.finish(save.id)


def test_a_hit_in_the_pool_is_a_touch():
    manager, queue = attached()
    save = saved(manager, ids(1, 13))
    warm(manager, ids(1, 9))
    [touch] = queue.take()
    assert (touch.kind, touch.keys, touch.tags, queue.pending) == ("touch", save.keys[:2], save.tags[:2], 0)


def test_touching_parents_costs_a_constant_for_each_decoded_block():
    manager, queue = attached(2000)
    with manager.open([1] * 8000, max_cached=0) as seq:
        while seq.num_pending:
            manager.plan([seq], max_tokens=4).commit()
    assert 2000 < sum(len(transfer.keys) for transfer in queue.take() if transfer.kind == "touch") < 16 * 2000


def test_evictions_are_spills_only_if_asked_for():
    manager, queue = attached(4)
    saved(manager, ids(1, 13))
    press_blindly(manager, 4)
    assert kinds(queue) == []
    with pytest.raises(InvalidTypeError, match="notify"):
        queue.enable_spills(5)
    queue.enable_spills(notify := Mock())
    save = saved(manager, ids(1, 13))
    warm(manager, ids(1, 5)), queue.take()
    assert not notify.called
    press_blindly(manager, 4)
    [spill] = queue.take()
    assert (spill.kind, spill.keys, spill.blocks.tolist()) == ("spill", save.keys, save.blocks.tolist())
    assert (spill.reused, spill.needs_finish, notify.call_count) == ([True, False, False], False, 1)


def press_blindly(manager, blocks):
    """As `press`, with no lookup."""
    warm(manager, [7777] * 4 * blocks, max_cached=0, store=False)


@pytest.mark.parametrize("drop", [lambda manager: manager.invalidate(salt="s"), lambda manager: manager.clear()])
def test_invalidated_blocks_are_not_spilled(drop):
    manager, queue = attached(4)
    queue.enable_spills()
    saved(manager, Prompt(ids(1, 13), salt="s"))
    drop(manager)
    press_blindly(manager, 4)
    assert kinds(queue) == ["drop"]


def test_a_partial_node_is_not_spilled_under_its_blocks_earlier_name():
    manager, queue = attached(1, partial_hits=True)
    queue.enable_spills()
    saved(manager, ids(1, 4))
    warm(manager, [9, 9])
    assert (kinds(queue), manager.stats().cached_blocks) == (["spill"], 1)
    press_blindly(manager, 1)
    assert kinds(queue) == []


def test_after_close_nothing_waits_and_events_go_on():
    manager, queue = attached(4)
    events = manager.events()
    queue.close(), queue.close()
    warm(manager, ids(1, 13)), press(manager, 4)
    assert (kinds(queue), len(events.take())) == ([], 2)
    assert manager.transfers() is not queue


def test_a_spill_comes_before_the_load_that_overwrites_its_blocks():
    manager, queue = attached(4)
    queue.enable_spills()
    saved(manager, ids(21, 36))
    with manager.open(ids(1, 13)) as seq:
        run(manager, seq)
        queue.finish(queue.take()[0].id, [True] * 3)
        run(manager, seq)
        spill, load = queue.take()
    assert (spill.kind, load.kind, set(spill.blocks)) == ("spill", "load", set(load.blocks))


@pytest.mark.parametrize("evictions, hit", [(0, 12), (2, 12), (3, 0)])
def test_a_load_that_is_evicted_before_its_use_is_tried_again_twice(evictions, hit):
    manager, queue = attached(4)
    with manager.open(ids(1, 13)) as seq:
        while run(manager, seq).waiting:
            [transfer] = queue.take()
            queue.finish(transfer.id, [True] * 3)
            if transfer.kind == "load" and evictions:
                press_blindly(manager, 4)
                evictions -= 1
        assert (seq.num_cached, evictions) == (hit, 0)


def test_a_hit_that_is_evicted_during_the_lookup_is_looked_up_too():
    manager, queue = attached(4)
    saved(manager, ids(1, 5))
    with manager.open(ids(1, 13)) as seq:
        run(manager, seq), press_blindly(manager, 4)
        sizes = []
        while run(manager, seq).waiting:
            [transfer] = queue.take()
            sizes.append((transfer.kind, len(transfer.keys)))
            queue.finish(transfer.id, [True] * len(transfer.keys))
        assert (sizes, seq.num_cached) == ([("lookup", 2), ("lookup", 3), ("load", 3)], 12)


def loaded(manager, queue, prompt):
    """Open a sequence, and bring all that it can hit from a tier."""
    seq = manager.open(prompt)
    for _ in ("lookup", "load"):
        assert run(manager, seq).waiting == [seq]
        [transfer] = queue.take()
        queue.finish(transfer.id, [True] * len(transfer.keys))
    return seq


@pytest.mark.parametrize("preempt", [False, True])
def test_a_load_is_used_before_one_ahead_in_the_list_can_evict_it(preempt):
    manager, queue = attached(4)
    with loaded(manager, queue, ids(1, 9)) as a, manager.open(ids(21, 36), max_cached=0, store=False) as b:
        with manager.open([50]) as c, manager.plan([b, c, a], preempt=preempt) as step:
            assert (step.sequences, step.waiting, step.starved, a.num_cached) == ([a], [b], [], 8)
        a.close()
        assert run(manager, b).ready == [b] and "load" not in kinds(queue)


@pytest.mark.parametrize(("length", "counts"), [(4, None), (16, [None, 0])])
def test_nobody_waits_for_a_load_that_leaves_room_or_cannot_run(length, counts):
    manager, queue = attached(4)
    a, b = loaded(manager, queue, ids(1, 9)), manager.open([9] * length, max_cached=0)
    with a, b, manager.plan([b, a], counts=counts) as step:
        assert step.sequences == ([b] if counts else [b, a])


def test_a_save_names_its_parent_and_a_refused_one_is_repeated():
    manager, queue = attached()
    first = saved(manager, ids(1, 9))
    warm(manager, ids(1, 13), max_cached=8)
    [second] = [transfer for transfer in queue.take() if transfer.kind == "save"]
    assert (first.parent, second.parent, second.is_repeat) == (None, first.keys[-1], False)
    queue.finish(second.id, [False])
    for expected in (["touch", "save"], ["touch"]):
        warm(manager, ids(1, 13))
        taken = queue.take()
        assert [transfer.kind for transfer in taken] == expected
        if queue.pending:
            assert (taken[1].keys, taken[1].is_repeat) == (first.keys + second.keys, True)
            queue.finish(taken[1].id)
