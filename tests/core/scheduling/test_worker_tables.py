import pickle

import numpy as np
import pytest

from prefixkv import BlockManager, Chunked, Full, InvalidValueError, StateError
from tests.core.helpers import hit, ids, make, press, run, start, warm


def twins(manager, prompt):
    """Two sequences that compute `prompt` in one step."""
    sequences, builder = [manager.open(prompt), manager.open(prompt)], manager.begin_step()
    assert all(builder.add(seq, len(prompt)) for seq in sequences)
    shown = [seq.block_ids().tolist() for seq in sequences]
    builder.finish().commit()
    return sequences, shown


def test_block_ids_show_holes_and_are_a_copy():
    manager = make(windows=(None, 4))
    with start(manager, ids(1, 13)) as seq:
        full, windowed = seq.block_ids(), seq.block_ids(1)
        assert full.dtype == np.int32 and (full >= 0).all() and (windowed >= 0).tolist() == [False, False, True, True]
        full[:] = 77
        assert 77 not in seq.block_ids()
        with pytest.raises(InvalidValueError, match="group"):
            seq.block_ids(2)
    assert len(seq.block_ids()) == 0


def test_table_changes_are_the_whole_table_at_first_and_then_only_what_is_new():
    manager = make(max_running=4)
    with manager.open(ids(1, 7)) as seq:
        changes = []
        for _ in range(3):
            with manager.plan([seq]) as step:
                changes.append(step.table_changes().tolist())
                step.append([9])
        first, second, third = seq.block_ids().tolist()
        assert changes == [[[0, 0, first], [0, 1, second]], [], [[0, 2, third]]]


def test_table_changes_tell_of_a_merged_duplicate_and_repeat_after_an_abort():
    manager = make(max_running=4)
    (first, second), shown = twins(manager, ids(1, 5))
    with first, second:
        second.append(6)
        for _ in range(2):
            step = manager.plan([second])
            assert [second.index, 0, shown[0][0]] in step.table_changes().tolist()
            step.abort()


def test_table_changes_leave_out_holes_and_need_indices():
    manager = make(windows=(4,), max_running=1)
    warm(manager, ids(1, 16))
    with manager.open(ids(1, 17)) as seq:
        assert run(manager, seq).table_changes()[:, 1].tolist() == [3, 4]
    with (manager := make()).open([1]) as seq, pytest.raises(StateError, match="max_running"):
        run(manager, seq).table_changes()


@pytest.mark.parametrize("stable_ids", [False, True])
def test_duplicates_stay_unmerged_only_with_stable_ids_and_what_follows_them_is_published(stable_ids):
    manager = make(stable_ids=stable_ids)
    (first, second), shown = twins(manager, ids(1, 9))
    with first, second:
        assert (second.block_ids().tolist() == shown[1]) == stable_ids
        second.append([20, 21, 22])
        run(manager, second)
    assert hit(manager, [*ids(1, 9), 20, 21, 22, 0]) == 12


def test_a_kept_duplicate_does_not_pin_its_twins_blocks():
    manager = make(6, stable_ids=True)
    (first, second), shown = twins(manager, ids(1, 9))
    first.close()
    with second:
        second.append(ids(10, 24))
        assert run(manager, second).ready == [second] and second.block_ids()[:3].tolist() == shown[1]
    assert hit(manager, ids(1, 24)) == 20


@pytest.mark.parametrize("stable_ids", [False, True])
def test_rejected_drafts_keep_their_blocks_only_with_stable_ids(stable_ids):
    manager = make(8, stable_ids=stable_ids)
    with start(manager, ids(1, 3)) as seq:
        seq.append(4), seq.append(ids(5, 10), draft=True)
        with manager.plan([seq]) as step:
            shown = seq.block_ids().tolist()
            step.accept([0], [20])
        assert seq.block_ids().tolist() == (shown if stable_ids else shown[:1])
        press(manager, 5)
        assert run(manager, seq).block_tables().shape == (1, 2)
    assert manager.stats().held_blocks == 0


def test_an_abort_takes_back_only_the_ids_that_its_step_showed():
    manager = make(stable_ids=True)
    with manager.open(ids(1, 3)) as seq:
        run(manager, seq, lookahead=4)
        shown = seq.block_ids().tolist()
        seq.append(ids(4, 14))
        manager.plan([seq]).abort()
        assert seq.block_ids().tolist() == shown and len(shown) == 2


@pytest.mark.parametrize("groups", [(Full(),), (Chunked(4096), Full())])
def test_a_layout_pickles_without_its_padding(groups):
    manager = BlockManager(20_000, 16, groups=groups, max_running=256)
    sequences = [manager.open([number] * (2**17 if number == 0 else 20)) for number in range(256)]
    with manager.plan(sequences) as step:
        step.append([1] * 256)
    with manager.plan(sequences, lookahead=3) as step:
        data = pickle.dumps(step.layout)
    assert step.block_tables().nbytes > 8_000_000 and len(data) < 60_000
    copy = pickle.loads(data)
    for name in ("block_tables", "slots", "lookahead_slots", "table_changes"):
        for group in range(len(groups)):
            assert np.array_equal(getattr(copy, name)(group), getattr(step, name)(group))
    assert (copy.groups, copy.block_tables().dtype) == (groups, np.int32)
    for seq in sequences:
        seq.close()
