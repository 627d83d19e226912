"""Cost follows the request, never the pool. These count lines run and objects kept; they time nothing."""

import gc
import sys
import tracemalloc
from types import FunctionType, ModuleType

import numpy as np
import pytest

from prefixkv import Adapter, BlockManager, Media, Prompt


def serve(manager, prompt):
    with manager.open(prompt) as seq, manager.plan([seq]):
        return seq.num_cached


def unique(number, length):
    return np.full(length, number, np.int32)


def lines_run(work):
    count = 0

    def trace(frame, event, arg):
        nonlocal count
        count += 1
        return trace

    previous = sys.gettrace()
    gc.disable()  # A collection would run others' finalizers and callbacks, and their lines would count.
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(previous)
        gc.enable()
    return count


def objects_kept(manager):
    """What it reaches. A count of the whole process would move with other threads and tests."""
    found, pending = {}, [manager]
    for item in pending:
        if id(item) not in found and not isinstance(item, (type, FunctionType, ModuleType)):
            found[id(item)] = item
            pending += gc.get_referents(item)
    return sum(not isinstance(item, int) for item in found.values())  # Only small ints are shared.


@pytest.mark.uncompiled
def test_eviction_does_the_same_work_in_a_small_and_a_large_pool():
    def work_in(num_blocks):
        manager = BlockManager(num_blocks, 4)
        for number in range(num_blocks // 500):
            serve(manager, unique(number, 2000))
        assert manager.stats().free_blocks == 0
        return lines_run(lambda: serve(manager, unique(10**6, 400)))

    assert work_in(1_000) == work_in(1_000_000)


@pytest.mark.uncompiled
def test_a_long_prompt_runs_no_more_lines_and_keeps_no_more_objects_than_a_short_one():
    def cost(length):
        manager = BlockManager(70_000, 16)
        return lines_run(lambda: serve(manager, unique(1, length))), objects_kept(manager)

    cost(1_000)
    assert cost(1_000) == cost(1_000_000)


@pytest.mark.uncompiled
def test_many_siblings_cost_nothing():
    def work_with(children):
        manager = BlockManager(20_000, 4, partial_hits=True)
        for number in range(children):
            serve(manager, [1, 2, 3, 4, *[10 + number] * 4])
        return lines_run(lambda: serve(manager, [1, 2, 3, 4, 15, 15, 0, 0, 0]))

    assert work_with(10) == work_with(5_000)


def test_a_chain_deeper_than_the_recursion_limit():
    manager, depth = BlockManager(10_000, 1), sys.getrecursionlimit() + 100
    serve(manager, unique(1, depth + 1))
    for length in range(depth, 0, -1):
        serve(manager, [*[1] * length, 2])
    manager.check()
    assert serve(manager, unique(1, depth + 2)) == depth + 1
    manager.clear()
    assert manager.stats().free_blocks == 10_000


@pytest.mark.uncompiled
def test_twins_and_dead_branches_leave_no_node_per_block():
    def probe_after(twins, branches):
        manager = BlockManager(2_000, 4)
        batch = [manager.open([1, 1, 1]) for _ in range(twins)]
        for _ in range(400):
            with manager.plan(batch) as step:
                step.append([1] * twins)
        for seq in batch:
            seq.close()
        for length in range(4, 400, 4) if branches else ():
            serve(manager, Prompt([1] * length + [2] * 4, media=[Media(length, 1, b"x")]))
        manager.invalidate(media=b"x")
        if branches:
            serve(manager, unique(1, 401))
        return lines_run(lambda: manager.probe(unique(1, 401)))

    assert probe_after(1, False) == probe_after(2, False) == probe_after(1, True)


@pytest.mark.uncompiled
@pytest.mark.parametrize(("windows", "blocks_each"), [((None, 8), 4), ((None,), 0)])
def test_eviction_does_not_scan_the_leases(windows, blocks_each):
    def work_with(leases):
        manager = BlockManager(leases * blocks_each or 20, 4, windows=windows)
        for number in range(leases):
            manager.retain(unique(number, 8))
            serve(manager, unique(number, 8))
        serve(manager, [4000] * 3)  # The first eviction empties a queue that each of those requests added to once.
        return lines_run(lambda: serve(manager, [5000] * 8))

    assert work_with(20) == work_with(500)


@pytest.mark.uncompiled
def test_a_step_that_evicts_runs_no_line_for_each_waiting_sequence():
    def work_with(waiting):
        manager = BlockManager(600, 4)
        for number in range(300):
            serve(manager, unique(number, 8))
        batch = [manager.open(unique(1000, 4)), manager.open(unique(1001, 2400))]  # The second holds the others up.
        batch += [manager.open(unique(number % 10, 9)) for number in range(waiting)]

        def decode():
            for _ in range(8):
                with manager.plan(batch, preempt=True) as step:
                    step.append([1])

        decode()
        count = lines_run(decode)
        assert [manager.probe(unique(number, 9)).num_cached for number in (9, 10)] == [8, 0]
        for seq in batch:
            seq.close()
        return count

    assert work_with(100) == work_with(5_000)


def test_eviction_reads_no_more_of_an_entry_than_a_waiting_sequence_shares():
    length = 2**20
    manager = BlockManager(length // 16, 16)
    serve(manager, unique(1, length))
    with manager.open(unique(2, 16)) as running, manager.open(unique(1, 40)) as waiter:
        tracemalloc.start()
        for _ in range(2):  # The first trims the entry's own arrays, which are traced from then on.
            tracemalloc.reset_peak()
            before, _ = tracemalloc.get_traced_memory()
            with manager.plan([running, waiter], max_tokens=16):
                running.append([2] * 16)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert manager.stats().evicted_blocks == 2 and peak - before < length


@pytest.mark.parametrize("stages", [1, 2])
def test_a_decode_step_allocates_nothing_in_proportion_to_the_context(stages):
    count, context = 16, 2**17
    manager = BlockManager(stages * count * (context // 16 + 2), 16)
    batches = [[manager.open(unique(n * stages + s, context + 1)) for n in range(count)] for s in range(stages)]

    def decode(steps):
        for batch in batches * steps:
            with manager.plan(batch) as step:
                step.append(np.zeros(count, np.int64))
            manager.open([1]).close()

    decode(4)
    tracemalloc.start()
    decode(8)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < count * context // 16 * 4 / 20
    for batch in batches:
        for seq in batch:
            seq.close()


@pytest.mark.parametrize("options", [{}, {"windows": (None, 8), "partial_hits": True}, {"windows": (1,)}])
def test_memory_does_not_grow_with_the_tenants_served(options):
    manager = BlockManager(200, 4, **options)

    def traced_after(numbers):
        for number in numbers:
            prompt = Prompt(unique(number, 18), adapter=Adapter(number, 0), salt=str(number))
            with manager.retain(prompt, ttl=10**6):
                serve(manager, prompt)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    early, late = traced_after(range(400)), traced_after(range(400, 2400))
    tracemalloc.stop()
    assert late - early < 30_000


@pytest.mark.uncompiled
@pytest.mark.parametrize("crowd", ["on an inner node", "on the leaf that is cut"])
def test_a_crowd_of_leases_costs_an_eviction_nothing(crowd):
    def work_with(count):
        manager, document = BlockManager(100, 4), [1] * 200
        for number in range(count):
            manager.retain([*document, *[number + 2] * 4] if "inner" in crowd else [*document, *[1] * 200], ttl=10**6)
        manager.retain([1] * 400, priority=2)
        serve(manager, [1] * 400)
        held = [manager.open(unique(10**6 + number, 8)) for number in range(3)]
        manager.plan(held[:2]).commit()
        count = lines_run(lambda: (manager.plan(held).commit(), manager.stats()))
        assert manager.probe([1] * 400).num_cached == 400 - 24
        for seq in held:
            seq.close()
        return count

    assert work_with(20) == work_with(2_000)


@pytest.mark.uncompiled
def test_explain_does_not_compare_with_each_sibling():
    def work_with(children):
        manager = BlockManager(20_000, 4)
        for number in range(children):
            serve(manager, [1, 2, 3, 4, 5, 10 + number, 0, 0])
        return lines_run(lambda: manager.explain([1, 2, 3, 4, 5, 60, 1, 1, 1]))

    assert work_with(200) == work_with(5_000)
