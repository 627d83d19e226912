"""Learns which categories of run come back and when, and evicts the one that promises the fewest hits for its size.

`ghosts` says in which of the `categories` a run is, `hazards` what a category is worth at an age, `ranking` which run
is worth least, and `caution` how far to trust all that. Learning reuse by class and age is LHD's idea (NSDI 2018).
"""

from __future__ import annotations

from array import array
from bisect import bisect_right
from dataclasses import dataclass

from prefixkv.core.cache.policy import CachedRun, EvictionPolicy, ServedRequest
from prefixkv.core.eviction.adaptive.categories import LEFT_BEHIND, PARTITIONS, SHARED, unshared_category
from prefixkv.core.eviction.adaptive.caution import Caution
from prefixkv.core.eviction.adaptive.ghosts import MARKS, Ghost, Ghosts
from prefixkv.core.eviction.adaptive.hazards import Hazards, toward_lru
from prefixkv.core.eviction.adaptive.ranking import Ranking

_ENDS = MARKS[1:]
_FIT_EVERY = 64  # Requests, at least.


@dataclass(slots=True)
class _Visit:
    """A request's note. Forks share it."""

    path: list[Ghost]
    marks: int
    uses: int  # Of its last ghost, which has moved on if this differs.
    released: int = -1  # When it last unlocked its runs.


class Adaptive(EvictionPolicy):
    """A run's note is its category, and the ghost at whose end it lies, if any. The clock counts requests."""

    def __init__(self, checkpoint_tokens: int = 0) -> None:
        self._checkpoint_tokens = checkpoint_tokens

    def start(self, capacity: int, block_size: int) -> None:
        self._hazards = Hazards(PARTITIONS)
        self._ghosts = Ghosts(capacity, self._hazards, self._checkpoint_tokens)
        self._ranking = Ranking(self._hazards.fit(0))
        self._caution = Caution(max(block_size, self._checkpoint_tokens))
        self._now = 0
        self._next_fit = _FIT_EVERY
        self._last_used = 1  # The latest that a run had.

    def admit(self, request: ServedRequest) -> None:
        self._now = now = self._now + 1
        length = request.prompt_length
        hashes = array("Q", request.hashes(_ENDS[: bisect_right(_ENDS, length)]))
        path, lru_hit, left = self._ghosts.meet(hashes, length, now)
        request.note = _Visit(path, len(hashes), path[-1].uses if path else 0)
        if left is not None:
            self._ranking.change_category(left, LEFT_BEHIND)
        self._caution.compare(request.num_matched, lru_hit)
        self._ghosts.age(now)
        if now >= self._next_fit:
            self._fit()

    def _fit(self) -> None:
        if self._caution.review():
            self._hazards.forget(0.5)
        self._ranking.set_worth(toward_lru(self._hazards.fit(self._now), self._caution.level))
        # A fit reads every wait, so spacing fits by their number keeps the cost for each request constant.
        self._next_fit = self._now + _FIT_EVERY + self._hazards.num_waits // 64

    def add(self, run: CachedRun, request: ServedRequest | None) -> None:
        now, last = self._now, None
        if request is None or request.note is None:
            # From a lease, or a request that was never admitted. `last_used` ticks about as often as our clock.
            age = max(self._last_used - run.last_used, 0) * now // self._last_used
            self._ranking.add(run, SHARED if run.note is None else run.note[0], now - age)
            return
        visit: _Visit = request.note
        if visit.released != now:
            visit.released, self._last_used = now, max(run.last_used, 1)
            last = self._release(visit, request, run)
        middle = run.offset + run.num_tokens // 2
        for ghost in visit.path:
            if ghost.category < SHARED or middle < MARKS[ghost.end]:
                category = ghost.category
                break
        else:
            category = unshared_category(0, run.num_tokens)
        run.note = (category, last)
        self._ranking.add(run, category, now)

    def _release(self, visit: _Visit, request: ServedRequest, run: CachedRun) -> Ghost | None:
        """`run` is the last of `request`. Returns the ghost that it ends, if that is the request's own."""
        last = visit.path[-1] if visit.path else None
        if last is not None and last.uses == visit.uses and last.category < SHARED and last.hashes:
            last.run, last.length = run, request.length
            if last.end == visit.marks and last.length >= MARKS[last.end + 1]:
                ends = _ENDS[last.end : bisect_right(_ENDS, last.length)]
                self._ghosts.extend(last, request.hashes(ends, MARKS[last.end], last.hashes[-1]))
        else:
            last = None
        self._ghosts.release(visit.path, self._now)
        return last

    def remove(self, run: CachedRun) -> None:
        self._ranking.remove(run)
        last = run.note and run.note[1]
        if last is not None and last.run is run:
            last.run = None

    def victim(self) -> CachedRun:
        return self._ranking.worst(self._now)
