import logging
import random
from itertools import product
from unittest.mock import patch

import pytest

from prefixkv import EvictionPolicy
from tests.core.helpers import hit, ids, make, press, start, warm

A, B, C = ids(1, 9), ids(11, 19), ids(21, 29)


def cached(manager, *prompts):
    return [manager.probe(prompt).num_cached for prompt in prompts]


def test_short_prompts_do_not_push_out_real_entries_and_children_go_first():
    manager = make(4)
    warm(manager, A)
    for token in range(100):
        warm(manager, [100 + token] * 3)
    assert (hit(manager, A), manager.stats().evicted_blocks) == (8, 0)
    press(manager, 3)
    assert (cached(manager, A), manager.stats().evicted_blocks) == ([4], 1)


@pytest.mark.parametrize(("touch", "expected"), [(warm, [8, 0]), (cached, [0, 8])])
def test_a_use_refreshes_and_a_probe_does_not(touch, expected):
    manager = make(5)
    warm(manager, A)
    warm(manager, B)
    touch(manager, A)
    press(manager, 3)
    assert cached(manager, A, B) == expected


def test_room_for_one_sequence_is_not_made_from_the_hit_of_the_next():
    manager = make(7)
    warm(manager, A)
    warm(manager, B)
    with manager.open(ids(31, 46)) as cold, manager.open(A) as repeat, manager.plan([cold, repeat]):
        assert repeat.num_cached == 8


def test_leases_go_last_and_by_priority_and_never_starve():
    manager = make(7)
    leases = manager.retain(A, priority=2), manager.retain(B)
    for prompt in (A, B, C):
        warm(manager, prompt)
    for blocks, expected in [(3, [8, 8, 0]), (4, [8, 4, 0]), (6, [4, 0, 0]), (7, [0, 0, 0])]:
        press(manager, blocks)
        assert cached(manager, A, B, C) == expected
    warm(manager, A)
    warm(manager, C)
    press(manager, 5)
    assert cached(manager, A, C) == [8, 0]
    assert [lease.active for lease in leases] == [True, True]


@pytest.mark.parametrize(("ending", "expected"), [(None, [8, 0]), ("release", [0, 8]), ("expiry", [0, 8])])
def test_an_ended_lease_leaves_its_blocks_at_their_true_age(ending, expected):
    now = [0]
    manager = make(5, clock=lambda: now[0])
    warm(manager, A)
    lease = manager.retain(A, ttl=10)
    warm(manager, B)
    now[0] = 10 if ending == "expiry" else 9
    if ending == "release":
        lease.release()
        lease.release()
    press(manager, 3)
    assert cached(manager, A, B) == expected
    assert lease.active == (ending is None) == manager.stats().leases


def test_a_lease_keeps_the_window_that_its_prompt_needs():
    manager = make(24, windows=(None, 4))
    manager.retain(ids(1, 8))
    warm(manager, ids(1, 24))
    press(manager, 20)
    assert cached(manager, ids(1, 9)) == [8]


def test_the_clock_is_read_only_for_a_ttl():
    manager = make(3, clock=lambda: pytest.fail("the clock was read"))
    manager.retain(A)
    assert [warm(manager, prompt) for prompt in (A, B, A)] == [0, 0, 0]


class MostRecent(EvictionPolicy):
    def __init__(self):
        self.runs = {}

    def add(self, run, request):
        self.runs[run] = None

    def remove(self, run):
        del self.runs[run]

    def victim(self):
        return next(reversed(self.runs))


def test_a_host_can_bring_a_policy_and_children_still_go_first():
    manager = make(8, eviction=MostRecent())
    for prompt in (B, A, [*A[:4], *C[:5]]):
        warm(manager, prompt)
    press(manager, 5)
    assert cached(manager, A, B) == [4, 8]


@pytest.mark.parametrize("victim", [lambda self: None, lambda self: [], lambda self: 1 / 0])
def test_a_faulty_policy_is_logged_once_and_replaced_by_lru(victim, caplog):
    manager = make(6, eviction=type("Faulty", (MostRecent,), {"victim": victim})())
    warm(manager, A)
    warm(manager, B)
    with caplog.at_level(logging.ERROR, "prefixkv"), start(manager, ids(31, 42)), start(manager, [50]):
        assert cached(manager, A, B) == [0, 8]
    assert len(caplog.records) == 1


def test_unfilled_blocks_of_tiny_prompts_do_not_push_out_real_entries():
    manager = make(4, partial_hits=True)
    warm(manager, A)
    for token in range(100):
        warm(manager, [100 + token] * 3)
    assert cached(manager, A, [199] * 3) == [8, 2]


def test_a_lease_keeps_a_prompt_that_ends_on_a_block_boundary_hittable():
    manager = make(12, windows=(8,))
    warm(manager, [50] * 8)
    warm(manager, ids(1, 16))
    manager.retain(ids(1, 16))
    press(manager, 9)
    assert cached(manager, ids(1, 16), ids(1, 17), [50] * 9) == [12, 16, 0]


def test_a_lease_covers_the_block_of_a_partial_hit():
    manager = make(8, partial_hits=True)
    manager.retain(ids(1, 7))
    warm(manager, [*ids(1, 7), 50, 50, 50])
    warm(manager, B)
    press(manager, 6)
    assert cached(manager, [*ids(1, 7), 60], B) == [7, 0]


def test_reading_statistics_changes_no_decision():
    def blocks_given(look):
        now = [0]
        manager = make(4, clock=lambda: now[0])
        warm(manager, ids(1, 4))
        manager.retain(ids(1, 4), ttl=1)
        now[0] = 2
        assert not look or manager.stats().leases == 0
        warm(manager, ids(1, 8))
        with manager.open([9] * 16) as seq, manager.plan([seq]) as step:
            return step.block_tables().tolist()

    assert blocks_given(look=True) == blocks_given(look=False)


def test_a_clock_that_raises_leaves_the_manager_as_it_was():
    times = [0]
    manager = make(2, clock=lambda: times[0])
    warm(manager, ids(1, 8))
    manager.retain(ids(1, 8), ttl=5)
    with manager.open([50] * 8) as seq:
        times.clear()
        with pytest.raises(IndexError):
            manager.plan([seq])
        times.append(1)
        manager.check()
        assert (seq.num_pending, manager.stats().cached_blocks) == (8, 2)
        with manager.plan([seq]) as step:
            assert step.ready == [seq]


@pytest.mark.parametrize("options", [{}, {"partial_hits": True}, {"windows": (None, 6)}], ids=str)
def test_a_lease_that_another_locks_for_keeps_all_that_it_would_have_kept(options):
    def resume_each(leases, suspended):
        for lease in suspended:
            leases.resume(lease)

    def hits_over_time(seed):
        rng, manager, leases, seen = random.Random(seed), make(16, **options), [], []
        prompts = [
            [1] * shared + [number + 2] * own for number, (shared, own) in enumerate(product((6, 12), (0, 5, 8)))
        ]
        for _ in range(120):
            action, prompt = rng.choice("lllwwppri"), rng.choice(prompts)
            if action == "l":
                leases.append(manager.retain(prompt, priority=rng.randint(1, 4)))
            elif action == "w":
                warm(manager, prompt)
            elif action == "p":
                press(manager, 2 * rng.randint(5, 8))
            elif action == "r" and leases:
                leases.pop(rng.randrange(len(leases))).release()
            elif action == "i":
                manager.invalidate(salt="nobody's")
            seen.append([manager.probe(each).num_cached for each in prompts])
        return seen

    ours = list(map(hits_over_time, range(20)))
    with patch("prefixkv.core.eviction.leases.Leases.resume_after_eviction", resume_each):
        assert list(map(hits_over_time, range(20))) == ours
