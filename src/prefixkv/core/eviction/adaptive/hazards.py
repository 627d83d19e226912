"""Learns how likely each category of run is to be hit at each age, and from that what it is worth to keep.

A *wait* lasts from a run's release to its next hit. One that is still going counts as "not yet", not as "never".
Time is counted in requests.
"""

from __future__ import annotations

from array import array
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

AGES = sorted({0} | {round(2 ** (step / 2)) for step in range(41)})
"""Where each age bucket starts. The last has no end."""

_STARTS = np.array(AGES, np.float64)
_WIDTHS = np.diff(_STARTS, append=_STARTS[-1] * 2**0.5)
_PRIOR = 0.1 / (_STARTS + _WIDTHS / 2 + 16)  # It falls with age, so that with no data the oldest is worth least.
_HALF_LIFE = 2048
_SPANS = (1, 2, 3, 4, 6, 8, 10, 13, 16, 20)  # The horizons that are tried, in buckets, besides "for ever".


class Partition(NamedTuple):
    """Categories that lend each other data, and how many hits it takes for that to outweigh coarser partitions."""

    sets: list[int]  # For each category.
    level_doubt: float  # For how often the set is hit,
    shape_doubt: float  # and for when.


class Hazards:
    """Sums use `bincount`, never BLAS, whose rounding depends on the CPU: ranks must agree."""

    def __init__(self, partitions: list[Partition]) -> None:
        self._shape = (len(partitions[0].sets), len(AGES))
        self._partitions = [
            (np.add.outer(np.array(sets) * len(AGES), np.arange(len(AGES))).ravel(), level_doubt, shape_doubt)
            for sets, level_doubt, shape_doubt in partitions
        ]
        # Waits in progress, by id; a free id weighs nothing.
        self._categories, self._starts, self._weights = array("q"), array("d"), array("d")
        self._free: list[int] = []
        self._ended = array("d")  # Since the last fit: category, age, weight, and the weight that was hit.
        self._counted: Floats = np.zeros(self._shape)  # The time of the waits in progress that `_waited` has already.
        self._waited = np.zeros(self._shape)
        self._hits = np.zeros(self._shape)
        self._fitted_at = 0

    @property
    def num_waits(self) -> int:
        return len(self._categories)

    def begin(self, category: int, start: int, weight: float, now: int) -> int:
        """Start a wait, and return its id. If `start` is in the past, only its time from `now` on counts."""
        if start < now:
            self._ended.extend((category, now - start, -weight, 0))
        if not self._free:
            self._categories.append(category)
            self._starts.append(start)
            self._weights.append(weight)
            return len(self._categories) - 1
        wait = self._free.pop()
        self._categories[wait], self._starts[wait], self._weights[wait] = category, start, weight
        return wait

    def end(self, wait: int, now: int, share_hit: float) -> None:
        weight = self._weights[wait]
        self._ended.extend((self._categories[wait], now - self._starts[wait], weight, weight * share_hit))
        self._weights[wait] = 0
        self._free.append(wait)

    def hit_part(self, wait: int, now: int, share: float) -> None:
        """End the wait of a share of the run. The rest waits on."""
        weight = self._weights[wait] * share
        self._ended.extend((self._categories[wait], now - self._starts[wait], weight, weight))
        self._weights[wait] -= weight

    def forget(self, keep: float) -> None:
        self._waited *= keep
        self._hits *= keep

    def fit(self, now: int) -> Floats:
        """`[category, age bucket]`: the hits to expect for each unit of time that a run is kept from then on."""
        self.forget(0.5 ** ((now - self._fitted_at) / _HALF_LIFE))
        self._fitted_at = now
        weights = np.array(self._weights)
        _, in_progress = self._time_spent(np.array(self._categories), now - np.array(self._starts), weights)
        categories, ages, ended_weights, hit_weights = np.array(self._ended).reshape(-1, 4).T
        del self._ended[:]
        cells, ended = self._time_spent(categories.astype(np.intp), ages, ended_weights)
        self._hits += self._tally(cells, hit_weights)
        self._waited += np.maximum(ended + in_progress - self._counted, 0)
        self._counted = in_progress
        typical = max(float(weights.sum()), 1.0) / max(len(weights) - len(self._free), 1)
        return _worth(self._estimate(self._hits.ravel() / typical, self._waited.ravel() / typical))

    def _time_spent(self, categories: NDArray[Any], ages: Floats, weights: Floats) -> tuple[NDArray[np.intp], Floats]:
        """The cell that each wait has reached, and their weighted time in each cell."""
        buckets = np.maximum(_STARTS.searchsorted(ages) - 1, 0)
        cells = categories * len(AGES) + buckets
        reached = self._tally(cells, weights)
        passed = reached[:, ::-1].cumsum(1)[:, ::-1] - reached
        return cells, passed * _WIDTHS + self._tally(cells, weights * (ages - _STARTS[buckets]))

    def _tally(self, cells: NDArray[np.intp], weights: Floats) -> Floats:
        sums = np.bincount(cells, weights, self._shape[0] * self._shape[1])
        return sums.astype(np.float64).reshape(self._shape)

    def _estimate(self, hits: Floats, waited: Floats) -> Floats:
        """Hits for each unit of time. Each partition corrects the one before: first in level, then age by age."""
        rates = np.tile(_PRIOR, self._shape[0])
        for cells, level_doubt, shape_doubt in self._partitions:
            both = np.array([np.bincount(cells, hits), np.bincount(cells, rates * waited)]).reshape(2, -1, len(AGES))
            seen, expected = both.sum(2, keepdims=True) + level_doubt
            level = seen / expected
            half = both / 2  # Neighbouring ages count for half, which evens out chance.
            both[..., 1:] += half[..., :-1]
            both[..., :-1] += half[..., 1:]
            rates *= (level * (both[0] + shape_doubt) / (level * both[1] + shape_doubt)).take(cells)
        return rates.reshape(self._shape)


def toward_lru(worth: Floats, steps: int) -> Floats:
    """Each step halves the say that `worth` has against plain age."""
    for _ in range(steps):
        worth = np.sqrt(worth * _PRIOR)
    return worth


def _worth(rates: Floats) -> Floats:
    """The best ratio of hits to time held, over the ages at which one could give the run up."""
    rates = np.maximum(rates.T, 1e-30, order="C")  # Age first, so that the slices below are contiguous.
    steps = np.minimum(rates * _WIDTHS[:, None], 2)
    hit = steps / (1 + steps / 2 + steps * steps / 8)  # Close to 1 - exp(-steps), and the same on every CPU.
    hit[1:] *= (1 - hit[:-1]).cumprod(0)
    hits, time = hit[::-1].cumsum(0)[::-1].copy(), (hit / rates)[::-1].cumsum(0)[::-1].copy()
    worth = hits / time
    padded = time * (1 + 1e-12)  # So that no difference rounds to 0.
    for span in _SPANS:
        np.maximum(worth[:-span], (hits[:-span] - hits[span:]) / (padded[:-span] - time[span:]), out=worth[:-span])
    return np.ascontiguousarray(worth.T)
