import gc
import random
import subprocess
import sys
import tracemalloc
from functools import cache

import pytest

from benchmarks.eviction import Maker, agents, patternless, reversing
from prefixkv import BlockManager, Media, Prompt
from prefixkv.core.eviction.adaptive import caution, ghosts
from prefixkv.core.eviction.adaptive.categories import LEFT_BEHIND, SHARED, shared_category, unshared_category
from prefixkv.core.eviction.adaptive.policy import Adaptive
from prefixkv.replay import replay
from tests.core.helpers import ids, make, press, warm


def serve(manager, prompt, answer=()):
    with manager.open(prompt) as seq:
        manager.plan([seq]).commit()
        if answer:
            seq.append(answer)
            manager.plan([seq]).commit()
        return seq.num_cached


def text(number, length):
    return [number] * length


@cache
def chats():
    """Short openings are followed up, after a pause that LRU cannot bridge. Long ones never are."""
    make = Maker(seed=1)
    for start in range(700):
        is_long = make.rng.random() < 0.5
        opening = make.text(4000 if is_long else 1000)
        make.send(start, opening, make.text(64))
        if not is_long:
            make.send(start + make.rng.uniform(30, 50), opening + make.text(200), make.text(64))
    return make.trace("chats")


def gain(trace, capacity, **options):
    adaptive, lru = (replay(trace, capacity, eviction=name, **options).hit_rate for name in ("adaptive", "lru"))
    return 100 * (adaptive - lru)


def test_it_learns_what_comes_back_whatever_the_block_size():
    gains = [gain(chats(), 50_000, block_size=size) for size in (8, 64)]
    assert min(gains) > 10  # Of the 15 points that can be had.
    assert abs(gains[0] - gains[1]) < 1


def test_it_keeps_its_gain_when_requests_overlap_and_decode():
    assert gain(chats(), 70_000, concurrent=True, step_ms=100) > 8


def test_it_gains_on_agents_in_a_tight_pool():
    assert gain(agents(tasks=70), 100_000) > 3


def test_with_nothing_to_learn_it_stays_near_lru():
    assert gain(patternless(conversations=1000), 250_000) > -1.5


def test_when_the_pattern_reverses_the_shadow_lru_limits_the_loss(monkeypatch):
    trace = reversing(conversations=1600, phases=3, gap=150)
    guarded = gain(trace, 700_000)
    monkeypatch.setattr(caution.Caution, "review", lambda self: False)
    assert guarded > max(-1.5, gain(trace, 700_000))


def test_with_no_data_the_oldest_goes_first():
    manager = BlockManager(40, 16, eviction="adaptive")
    prompts = [text(number, 16 * blocks + 1) for number, blocks in enumerate([2, 20, 5, 9])]
    for prompt in prompts:
        serve(manager, prompt)
    serve(manager, text(9, 16 * 26))
    assert [manager.probe(prompt).num_cached for prompt in prompts] == [0, 0, 80, 144]


def test_leases_go_last_and_come_back_at_their_true_age():
    manager = make(5, eviction="adaptive")
    first, second, third = ids(1, 9), ids(11, 19), ids(21, 29)
    warm(manager, first)
    with manager.retain(first):
        warm(manager, second)
        press(manager, 3)
        assert [manager.probe(prompt).num_cached for prompt in (first, second)] == [8, 0]
        warm(manager, third)
    press(manager, 3)
    assert [manager.probe(prompt).num_cached for prompt in (first, third)] == [0, 8]


def test_a_grandparent_can_be_evicted_after_all_below_it_was_invalidated():
    manager = make(8, eviction="adaptive")
    warm(manager, ids(1, 5))
    for last in (50, 60):
        warm(manager, Prompt(ids(1, 8) + [last] * 5, media=[Media(4, 2, "image")]))
    manager.invalidate(media="image")
    press(manager, 8)
    assert manager.stats().cached_blocks == 0


def test_it_learns_with_windows():
    def hit_rate(eviction):
        manager = BlockManager(900, 64, windows=(None, 128), eviction=eviction)
        for request in chats()._requests():
            serve(manager, request.prompt())
        manager.check()
        return manager.stats().hit_rate

    assert hit_rate("adaptive") > hit_rate("lru") + 0.05


class Spy(Adaptive):
    def __init__(self):
        super().__init__()
        self.categories = []

    def add(self, run, request):
        super().add(run, request)
        self.categories.append(run.note[0])


def categories_after(policy, manager, prompt, answer=()):
    policy.categories.clear()
    serve(manager, prompt, answer)
    return policy.categories


def test_turns_are_followed_through_answers_and_evictions():
    manager = BlockManager(400, 16, eviction=(policy := Spy()))
    history = text(1, 1000)
    assert categories_after(policy, manager, history, text(2, 900)) == [unshared_category(0, 1000)]
    serve(manager, text(9, 6400))
    history += text(2, 900) + text(3, 200)
    assert manager.probe(history).num_cached == 0
    assert categories_after(policy, manager, history) == [unshared_category(1, 200)]
    assert categories_after(policy, manager, Prompt(history, salt="other")) == [unshared_category(0, 2100)]


def test_a_branch_makes_a_prefix_shared_and_a_dropped_answer_is_left_behind():
    manager = BlockManager(4000, 16, eviction=(policy := Spy()))
    system = text(1, 1024)
    serve(manager, system + text(2, 2000))
    opening = system + text(3, 2048)
    assert categories_after(policy, manager, opening, text(4, 1000)) == [unshared_category(0, 2048), shared_category(2)]
    assert categories_after(policy, manager, opening + text(5, 100))[-1] == shared_category(3) > SHARED
    assert policy.categories[0] < SHARED
    [left] = policy._ranking._queues[LEFT_BEHIND]
    assert left[-1].offset == len(opening)


def test_the_shadow_hits_what_lru_hits():
    rng, shadow_hits = random.Random(0), []
    policy, lru = Adaptive(), BlockManager(160, 64)
    manager = BlockManager(160, 64, eviction=policy)
    policy._caution.compare = lambda hit, lru_hit: shadow_hits.append(lru_hit)
    prompts = [text(rng.randrange(25), 1025) for _ in range(300)]
    for prompt in prompts:
        serve(manager, prompt)
    real_hits = [serve(lru, prompt) for prompt in prompts]
    assert 50 < real_hits.count(1024) < 250
    assert sum(real != shadow for real, shadow in zip(real_hits, shadow_hits, strict=True)) < 30


@pytest.mark.parametrize(("fewest", "most"), [(50, 10**6), (50, 60)], ids=["by reach", "by count"])
def test_memory_stops_growing(monkeypatch, fewest, most):
    monkeypatch.setattr(ghosts, "_FEWEST", fewest)
    monkeypatch.setattr(ghosts, "_MOST", most)
    manager, sizes = BlockManager(64, 16, eviction="adaptive"), []
    only_policy = [tracemalloc.Filter(True, f"*/{name}.py") for name in ("adaptive", "ghosts", "hazards", "ranking")]
    tracemalloc.start()
    try:
        for first in (0, 400):
            for number in range(first, first + 400):
                serve(manager, text(0, 32) + text(number + 1, 100))
            gc.collect()
            sizes.append(sum(trace.size for trace in tracemalloc.take_snapshot().filter_traces(only_policy).traces))
    finally:
        tracemalloc.stop()
    assert sizes[1] < 1.15 * sizes[0]


def test_every_process_decides_alike():
    code = (
        "from benchmarks.eviction import patternless; from prefixkv.replay import replay;"
        "print(replay(patternless(300), 50_000, eviction='adaptive').cached_tokens)"
    )
    other = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert int(other.stdout) == replay(patternless(300), 50_000, eviction="adaptive").cached_tokens


def test_work_for_a_request_does_not_grow_with_the_pool():
    def lines(num_blocks):
        manager, count = BlockManager(num_blocks, 16, eviction="adaptive"), 0

        def trace(frame, event, arg):
            nonlocal count
            count += event == "line"
            return trace if "eviction" in frame.f_code.co_filename else None

        for number in range(num_blocks // 6 + 200):
            serve(manager, text(number, 100))
        before = sys.gettrace()
        sys.settrace(trace)
        try:
            for number in range(200):
                serve(manager, text(10**6 + number, 100))
        finally:
            sys.settrace(before)
        return count / 200

    assert lines(12_000) <= lines(600) < 300
