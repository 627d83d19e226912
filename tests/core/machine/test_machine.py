from contextlib import ExitStack
from unittest.mock import patch

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from prefixkv import InvariantError
from tests.core.machine.long_run import constant_hash, large_scale_paths, run_episode
from tests.core.machine.world import ACTIONS, World

RANDOMS = st.randoms(use_true_random=True)
WEIGHTED = [action for action, weight in ACTIONS.items() for _ in range(max(1, round(weight)))]


class Machine(RuleBasedStateMachine):
    world = None

    @initialize(rng=RANDOMS)
    def build(self, rng):
        self.world, self.rng = World(rng), rng

    @rule(action=st.sampled_from(WEIGHTED), rng=RANDOMS)
    def act(self, action, rng):
        getattr(self.world, action)(rng)

    @invariant()
    def agrees_with_the_shadow(self):
        self.world.check()

    def teardown(self):
        if self.world is not None:
            self.world.drain(self.rng)


@pytest.mark.parametrize("setting", [ExitStack, constant_hash, large_scale_paths])
def test_no_wrong_read_leak_or_livelock(setting):
    with setting():
        run_state_machine_as_test(Machine, settings=settings(max_examples=30, stateful_step_count=100))


@pytest.mark.parametrize("first", [0, 40])
def test_deep_episodes(first):
    assert sum(run_episode(seed) for seed in range(first, first + 40)) == 10_000


PLANTED_BUGS = {
    "media left out of the comparison": (
        "values.content.Content.agrees_until",
        lambda self, whole, limit: self.tokens_agree_until(whole, limit),
    ),
    "a shared tail written in place": ("scheduling.planner.Plan._tail_is_shared", lambda *args: False),
    "blocks released inside an open step": ("scheduling.flight.Pipeline.defer", lambda *args: False),
    "a hit where the window is gone": ("cache.matching._can_resume", lambda *args: True),
    "a lent table patched": ("scheduling.tables._Mirror.is_lent", lambda self: False),
    "a merged duplicate leaked": ("scheduling.holdings.Holdings.release_when_unused", lambda *args: None),
    "waiting on nothing": ("scheduling.planner.Plan._owner_of_next_column", lambda self, state, position: state),
    "the queue unseen by eviction": ("eviction.queue.WaitQueue.protect", lambda *args, **options: False),
    "a waiter's edits unseen": ("scheduling.lifecycle.Lifecycle._edited", lambda self, state: state.tokens_changed()),
    "waiting for blocks that never come": ("scheduling.preemption.Preemption.books_returning", lambda *args: True),
    "nobody preempted": ("scheduling.preemption.Preemption.choose_victim", lambda *args: None),
    "invalidation ignored": ("invalidation.invalidate", lambda *args: None),
}


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("bug", PLANTED_BUGS)
def test_a_planted_bug_is_caught(bug):
    target, replacement = PLANTED_BUGS[bug]
    with patch(f"prefixkv.core.{target}", replacement), pytest.raises((AssertionError, InvariantError)):
        for seed in range(0, 3000, 3):
            run_episode(seed)
