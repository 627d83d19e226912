"""A step's dense tables reuse memory that earlier steps wrote, so each entry must be put right, padding included."""

import random
import tracemalloc
from contextlib import ExitStack

import numpy as np
import pytest

from prefixkv import BlockManager
from tests.core.machine.long_run import large_scale_paths


def assert_right(step, expected=None):
    for group in range(step.layout.num_groups):
        tables = step.block_tables(group)
        assert tables.flags.c_contiguous and tables.dtype == np.int32
        for row, ids in zip(tables, expected[group] if expected else [s.block_ids(group) for s in step.sequences]):
            ids = ids[: len(row)]
            assert row.tolist() == np.maximum(ids, 0).tolist() + [0] * (len(row) - len(ids))


@pytest.mark.parametrize("setting", [ExitStack, large_scale_paths])
@pytest.mark.parametrize("windows", [(None,), (None, 9, 30)])
def test_each_entry_is_right_as_sequences_come_go_and_move(windows, setting):
    rng, manager, kept = random.Random(0), BlockManager(20_000, 4, windows=windows), []

    def new():
        return manager.open([rng.randrange(10**6) for _ in range(rng.choice([1, 7, 30, 30, 30, 1200]))])

    batch = [new() for _ in range(14)]
    with setting():
        for _ in range(150):
            at, change = rng.randrange(len(batch)), rng.choice("....lljjstp")
            if change == "l" and len(batch) > 2:
                batch.pop(at).close()
            if change in "lj" and rng.random() < 0.6:
                batch.append(new())
            if change == "s":
                batch[0], batch[at] = batch[at], batch[0]
            if change == "t" and len(batch[at]) > 9:
                batch[at].truncate(len(batch[at]) - 9), batch[at].append(1)
            listed = batch[at::2] if change == "p" else batch
            with manager.plan(listed, max_tokens=700) as step:
                assert_right(step)
                if rng.random() < 0.2:
                    kept.append((step, [[s.block_ids(g) for s in step.sequences] for g in range(len(windows))]))
                step.append([1] * len(step.ready))
    for step, expected in kept:
        assert_right(step, expected)
    for seq in batch:
        seq.close()


@pytest.mark.parametrize("is_prefilling", [False, True])
def test_a_change_beside_a_long_request_allocates_nothing_in_proportion_to_the_padding(is_prefilling):
    manager, length = BlockManager(80_000, 16, windows=(None,) * 6), 2**17
    batch = [manager.open(np.full(50, number)) for number in range(63)] + [manager.open(np.full(length, 99))]
    with manager.plan(batch, max_tokens=length - 8192 if is_prefilling else None) as step:
        step.append([1] * len(step.ready))
    del step

    def churn(steps):
        for number in range(steps):
            batch.pop(number).close()
            batch.insert(0, manager.open(np.full(50, 100 + number)))
            with manager.plan(batch, max_tokens=1024) as step:
                step.append([1] * len(step.ready))
        return step.block_tables().nbytes * 6

    churn(4)
    tracemalloc.start()
    size = churn(6)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert size > 10**7 and peak < size / 10
    for seq in batch:
        seq.close()
