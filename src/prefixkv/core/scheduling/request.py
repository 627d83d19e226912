"""What belongs to a request as a whole, and so outlives its preemptions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

# Two requests that take turns at the front of the list would throw away each other's prefill for ever. So one may
# preempt others to be admitted, a *forced entry*, only so many times until it has gained so many tokens.
_MAX_FORCED_ENTRIES, _PROGRESS_TOKENS = 4, 16


@dataclass(slots=True)
class RequestInfo:
    prompt_length: int
    max_cached: int
    resume_at: tuple[int, ...] = ()
    num_cached: int | None = None  # Set by the first commit.
    num_matched: int = 0
    num_in_tiers: int = 0  # The tokens whose full-attention KV a tier has, with a resume point or without.
    is_fork: bool = False
    was_preempted: bool = False
    num_forced_entries: int = 0
    length_at_first_forced_entry: int = 0
    note: Any = None  # The eviction policy's.

    def may_force_entry(self, length: int) -> bool:
        return self.num_forced_entries < _MAX_FORCED_ENTRIES or self._has_progressed(length)

    def count_forced_entry(self, length: int) -> None:
        if not self.num_forced_entries or self._has_progressed(length):
            self.num_forced_entries, self.length_at_first_forced_entry = 0, length
        self.num_forced_entries += 1

    def _has_progressed(self, length: int) -> bool:
        return length >= self.length_at_first_forced_entry + _PROGRESS_TOKENS
