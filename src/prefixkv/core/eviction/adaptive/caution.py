"""Watches the adaptive policy's hits against those of a shadow LRU, and reins it in when it falls behind."""

from __future__ import annotations

from bisect import bisect_right
from math import sqrt

from prefixkv.core.eviction.adaptive.ghosts import MARKS

_ALARM = 2  # Standard deviations.
_FADE = 0.75  # What each review keeps of the evidence.
_HIGHEST = 6


class Caution:
    def __init__(self, tolerance: int) -> None:
        self._tolerance = tolerance  # A block, or a checkpoint: under LRU too, a point that saves less goes early.
        self._behind = self._variance = 0.0  # Of the tokens that LRU would have hit more.
        self._level = 0.0

    @property
    def level(self) -> int:
        """0 while what was learned can be trusted. At the highest, the ranking is all but LRU's."""
        return round(self._level)

    def compare(self, hit: int, lru_hit: int) -> None:
        # A difference within the tolerance, or between two marks, is only rounding.
        if lru_hit > hit + self._tolerance or (lru_hit < hit and lru_hit < MARKS[bisect_right(MARKS, hit) - 1]):
            self._behind += lru_hit - hit
            self._variance += (lru_hit - hit) ** 2

    def review(self) -> bool:
        """Whether LRU is ahead by more than chance."""
        spread = sqrt(self._variance)
        if self._behind > _ALARM * spread:
            self._level = min(self._level + 2, _HIGHEST)
            self._behind = self._variance = 0.0
            return True
        # It also eases with no evidence, since a policy that acts like LRU cannot show that it would do better.
        self._level = max(self._level - (1 / 4 if self._behind < -spread else 1 / 16), 0)
        self._behind *= _FADE
        self._variance *= _FADE * _FADE
        return False
