"""What belongs to a request as a whole, and so outlives its preemptions."""

from __future__ import annotations

from typing import Any

# Two requests that take turns at the front of the list would throw away each other's prefill for ever. So one may
# preempt others to be admitted, a *forced entry*, only so many times until it has gained so many tokens.
_MAX_FORCED_ENTRIES, _PROGRESS_TOKENS = 4, 16


class RequestInfo:
    __slots__ = (
        "is_fork", "length_at_first_forced_entry", "max_cached", "note", "num_cached", "num_forced_entries",
        "num_in_tiers", "num_matched", "prompt_length", "resume_at", "was_preempted",
    )  # fmt: skip

    def __init__(self, prompt_length: int, max_cached: int, resume_at: tuple[int, ...] = ()) -> None:
        self.prompt_length = prompt_length
        self.max_cached = max_cached
        self.resume_at = resume_at
        self.num_cached: int | None = None  # Set by the first commit.
        self.num_matched = 0
        self.num_in_tiers = 0  # The tokens whose full-attention KV a tier has, with a resume point or without.
        self.is_fork = self.was_preempted = False
        self.num_forced_entries = self.length_at_first_forced_entry = 0
        self.note: Any = None  # The eviction policy's.

    def for_fork(self) -> RequestInfo:
        fork = RequestInfo(self.prompt_length, self.max_cached, self.resume_at)
        fork.num_cached, fork.num_matched, fork.num_in_tiers = self.num_cached, self.num_matched, self.num_in_tiers
        fork.is_fork, fork.note = True, self.note
        return fork

    def may_force_entry(self, length: int) -> bool:
        return self.num_forced_entries < _MAX_FORCED_ENTRIES or self._has_progressed(length)

    def count_forced_entry(self, length: int) -> None:
        if not self.num_forced_entries or self._has_progressed(length):
            self.num_forced_entries, self.length_at_first_forced_entry = 0, length
        self.num_forced_entries += 1

    def _has_progressed(self, length: int) -> bool:
        return length >= self.length_at_first_forced_entry + _PROGRESS_TOKENS
