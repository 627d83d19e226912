"""What a waiting sequence would hit is evicted after what nobody waits for."""

from contextlib import ExitStack

import pytest

from prefixkv import Adapter, Media, Prompt
from tests.core.helpers import P, ids, make, run, warm

A, B, C = ids(1, 9), ids(11, 19), ids(21, 29)


def cached(manager, *prompts):
    return [manager.probe(prompt).num_cached for prompt in prompts]


def press_before(manager, blocks, *waiters):
    """Hold so many blocks at once, in a step whose budget leaves `waiters` out."""
    length = 4 * blocks // len(manager.windows)
    with manager.open([7777] * length, store=False) as seq:
        assert run(manager, seq, *waiters, max_tokens=length).sequences == [seq]


def holding(*prompts, num_blocks=7, **options):
    manager = make(num_blocks, **options)
    for prompt in prompts:
        warm(manager, prompt)
    return manager


@pytest.mark.parametrize("eviction", ["lru", "adaptive"])
@pytest.mark.parametrize(("is_listed", "expected"), [(True, [8, 0, 8]), (False, [0, 8, 8])])
def test_the_oldest_entry_stays_only_if_a_listed_sequence_waits_for_it(eviction, is_listed, expected):
    manager = holding(A, B, C, eviction=eviction)
    with manager.open(A) as waiter:
        press_before(manager, 3, *[waiter] * is_listed)
        assert cached(manager, A, B, C) == expected


def test_only_the_part_that_it_would_hit_stays():
    manager = holding(A, B, C)
    with manager.open(A[:6] + [0] * 3) as waiter:
        press_before(manager, 3, waiter)
        assert cached(manager, A, B, C) == [4, 4, 8]


@pytest.mark.parametrize(
    "other", [Prompt(A, salt="x"), Prompt(A, adapter=Adapter("a", 1)), Prompt(A, media=[Media(0, 2, b"x")])]
)
def test_a_waiter_that_would_miss_keeps_nothing(other):
    manager = holding(A, B, C)
    with manager.open(other) as waiter:
        press_before(manager, 3, waiter)
        assert cached(manager, A, B, C) == [0, 8, 8]


def test_it_keeps_its_own_image_and_not_another():
    cat, dog = (Prompt([P] * 9, media=[Media(0, 6, name)]) for name in (b"cat", b"dog"))
    manager = holding(cat, dog, C)
    with manager.open(cat) as waiter:
        press_before(manager, 3, waiter)
        assert cached(manager, cat, dog) == [8, 0]


def test_the_last_waiter_gives_way_first_and_a_lease_after_all():
    manager = holding(A, B, C)
    with manager.retain(B), manager.open(A) as first, manager.open(C) as second:
        for blocks, expected in [(2, [8, 8, 4]), (4, [4, 8, 0]), (6, [0, 4, 0]), (7, [0, 0, 0])]:
            press_before(manager, blocks, first, second)
            assert cached(manager, A, B, C) == expected


@pytest.mark.parametrize("leave", ["close", "truncate", "delist"])
def test_an_entry_is_as_old_as_before_once_its_waiter_has_left(leave):
    manager = holding(A, B, C)
    with manager.open(A) as waiter:
        press_before(manager, 2, waiter)
        if leave == "close":
            waiter.close()
        elif leave == "truncate":
            waiter.truncate(2)
        press_before(manager, 4, *[waiter] * (leave == "truncate"))
        assert cached(manager, A, B, C) == [0, 4, 8]


def test_it_does_not_keep_what_is_invalidated():
    tenant = Prompt(A, salt="x")
    manager = holding(tenant, B, C)
    with manager.open(tenant) as waiter:
        press_before(manager, 3, waiter)
        manager.invalidate(salt="x")
        assert run(manager, waiter).positions[0] == 0


@pytest.mark.parametrize(("is_listed", "hit"), [(True, 12), (False, 0)])
def test_it_keeps_the_window_at_which_it_would_resume(is_listed, hit):
    manager, branch = holding(ids(1, 33), ids(41, 49), num_blocks=22, windows=(None, 4)), [*ids(1, 12), 0]
    with manager.open(branch) as waiter:
        press_before(manager, 12, *[waiter] * is_listed)
        assert cached(manager, branch) == [hit]


@pytest.mark.parametrize(("is_listed", "hit"), [(True, 2), (False, 0)])
def test_it_keeps_the_block_of_a_partial_hit(is_listed, hit):
    manager = holding([1, 2, 3], B, num_blocks=4, partial_hits=True)
    with ExitStack() as stack:
        press_before(manager, 2, *[stack.enter_context(manager.open([1, 2, 0]))] * is_listed)
        assert cached(manager, [1, 2, 0]) == [hit]


def test_it_keeps_the_window_of_a_partial_hit_though_another_waits_for_a_sibling():
    first, second = [1, 2, 3, 3, 3, 0], [1, 2, 6, 0]
    siblings = [1, 2, 7, *ids(1, 40)], [1, 2, 5, *ids(1, 40)], first[:-1]
    manager = holding(*siblings, num_blocks=30, partial_hits=True, windows=[4])
    with manager.open(first) as one, manager.open(second) as other:
        press_before(manager, 16, one, other)
        assert cached(manager, first, second) == [5, 2]


@pytest.mark.parametrize("shared", [508, 512, 516, 4096, 4100])
def test_it_keeps_its_part_of_a_long_entry(shared):
    document = ids(1, 5001)
    manager = holding(document, B, num_blocks=1253)
    with manager.open([*document[:shared], 0]) as waiter, manager.open([*document[:100], 0]) as other:
        press_before(manager, 1253 - shared // 4, waiter, other)
        assert cached(manager, document, B) == [shared, 0]


def test_who_gives_way_follows_the_order_of_the_list_as_it_changes():
    manager = holding(A, B, C)
    with manager.open(A) as a, manager.open(A) as twin, manager.open(C) as c:
        press_before(manager, 4, a, twin, c)
        assert cached(manager, A, C) == [8, 4]
        press_before(manager, 5, c, twin, a)
        assert cached(manager, A, C) == [4, 4]


def test_a_token_sampled_for_a_preempted_sequence_counts_towards_its_hit():
    manager = make(6)
    warm(manager, ids(101, 108))
    with manager.open(ids(1, 8)) as waiter, manager.open(ids(201, 209), store=False) as other:
        first = manager.plan([waiter])
        waiter.preempt()
        second = manager.plan([other, waiter], counts=[None, 0])  # It evicts, and so takes note of the waiter.
        first.append([9])  # Now its second block can be hit too.
        first.commit(), second.commit()
        warm(manager, ids(301, 304))
        other.append(ids(210, 213))
        run(manager, other, waiter, counts=[None, 0])
        assert [manager.probe(prompt).num_cached for prompt in (ids(1, 9), ids(301, 305))] == [8, 0]
