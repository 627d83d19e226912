"""Learns which kinds of run come back and when, and evicts the one that promises the fewest hits for its room.

`ghosts` says which of the `kinds` a run is, `hazards` what a kind is worth at an age, `ranking` which run is worth
least, and `caution` how far to trust all that. Learning reuse by class and age is the idea of LHD (NSDI 2018).
"""

from __future__ import annotations

from array import array
from bisect import bisect_right
from dataclasses import dataclass

from prefixkv.core.cache.policy import CachedRun, EvictionPolicy, ServedRequest
from prefixkv.core.eviction.adaptive.caution import Caution
from prefixkv.core.eviction.adaptive.ghosts import MARKS, Ghost, Ghosts
from prefixkv.core.eviction.adaptive.hazards import Hazards, toward_lru
from prefixkv.core.eviction.adaptive.kinds import GROUPINGS, LEFT_BEHIND, SHARED, unshared_kind
from prefixkv.core.eviction.adaptive.ranking import Ranking

_ENDS = MARKS[1:]
_FIT_EVERY = 64  # Requests, at least.


@dataclass(slots=True)
class _Visit:
    """A request's note. Forks share it."""

    path: list[Ghost]
    marks: int
    uses: int  # Of its last ghost, which has moved on if this differs.
    released: int = -1  # When it last let go of its runs.


class Adaptive(EvictionPolicy):
    """A run's note is its kind, and the ghost at whose end it lies, if any. The clock counts requests."""

    def start(self, capacity: int, block_size: int) -> None:
        self._hazards = Hazards(GROUPINGS)
        self._ghosts = Ghosts(capacity, self._hazards)
        self._ranking = Ranking(self._hazards.fit(0))
        self._caution = Caution(block_size)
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
            self._ranking.change_kind(left, LEFT_BEHIND)
        self._caution.compare(request.num_cached, lru_hit)
        self._ghosts.age(now)
        if now >= self._next_fit:
            self._fit()

    def _fit(self) -> None:
        if self._caution.review():
            self._hazards.forget(0.5)
        self._ranking.set_worth(toward_lru(self._hazards.fit(self._now), self._caution.level))
        # A fit reads every wait, so spacing fits by their number keeps the cost for each request constant.
        self._next_fit = self._now + _FIT_EVERY + self._hazards.num_slots // 64

    def add(self, run: CachedRun, request: ServedRequest | None) -> None:
        now, tip = self._now, None
        if request is None or request.note is None:
            # From a lease, or a request that was never admitted. `last_used` ticks about as often as our clock.
            age = max(self._last_used - run.last_used, 0) * now // self._last_used
            self._ranking.add(run, SHARED if run.note is None else run.note[0], now - age)
            return
        visit: _Visit = request.note
        if visit.released != now:
            visit.released, self._last_used = now, max(run.last_used, 1)
            tip = self._release(visit, request, run)
        middle = run.offset + run.num_tokens // 2
        for ghost in visit.path:
            if ghost.kind < SHARED or middle < MARKS[ghost.end]:
                kind = ghost.kind
                break
        else:
            kind = unshared_kind(0, run.num_tokens)
        run.note = (kind, tip)
        self._ranking.add(run, kind, now)

    def _release(self, visit: _Visit, request: ServedRequest, run: CachedRun) -> Ghost | None:
        """`run` is the last of `request`. Returns the ghost that it ends, if that is the request's own."""
        tip = visit.path[-1] if visit.path else None
        if tip is not None and tip.uses == visit.uses and tip.kind < SHARED and tip.hashes:
            tip.run, tip.length = run, request.length
            if tip.end == visit.marks and tip.length >= MARKS[tip.end + 1]:
                ends = _ENDS[tip.end : bisect_right(_ENDS, tip.length)]
                self._ghosts.extend(tip, request.hashes(ends, MARKS[tip.end], tip.hashes[-1]))
        else:
            tip = None
        self._ghosts.release(visit.path, self._now)
        return tip

    def remove(self, run: CachedRun) -> None:
        self._ranking.remove(run)
        tip = run.note and run.note[1]
        if tip is not None and tip.run is run:
            tip.run = None

    def victim(self) -> CachedRun:
        return self._ranking.worst(self._now)
