import random
from bisect import bisect_right

import numpy as np
import pytest

from prefixkv.core.eviction.adaptive.hazards import AGES, Hazards, Partition


def learn(gap_of_category, steps=3000):
    """Each step starts a wait of each category, which is hit after the gap that is drawn for it, or never."""
    categories = range(len(gap_of_category))
    hazards, due = Hazards([Partition([0 for _ in categories], 1, 4), Partition(list(categories), 1, 1)]), {}
    for now in range(steps):
        for wait_id in due.pop(now, ()):
            hazards.end(wait_id, now, 1)
        for category, gap in enumerate(gap_of_category):
            due.setdefault(now + gap(), []).append(hazards.begin(category, now, 1.0, now))
        if not now % 100:
            worth = hazards.fit(now)
    return worth


def at(age):
    return bisect_right(AGES, age) - 1


def test_with_no_data_worth_falls_with_age_and_ignores_category():
    worth = Hazards([Partition([0, 1], 1, 1)]).fit(0)
    assert (np.diff(worth) < 0).all()
    assert (worth[0] == worth[1]).all()


def test_waits_that_go_on_count_as_not_yet():
    rng = random.Random(0)
    worth = learn([lambda: 1 + int(rng.expovariate(1 / 2000))])
    # Few of these waits have ended. Those alone would suggest a rate several times higher.
    assert worth[0, at(200)] == pytest.approx(1 / 2000, rel=0.3)


def test_worth_rises_until_a_run_is_due_and_then_drops():
    rng = random.Random(0)
    worth = learn([lambda: 100 if rng.random() < 0.5 else 10**9, lambda: 10**9])
    assert worth[0, at(1)] == pytest.approx(0.5 / 110, rel=0.35)
    assert worth[0, at(64)] > 1.5 * worth[0, at(1)] > 20 * worth[0, at(400)]
    assert worth[0, at(1)] > 20 * worth[1, at(1)]
