"""When each entry was last used, and the marks of that which wait to be sent to the store."""

from __future__ import annotations

import time
from math import inf

from prefixkv._recent import Recent
from prefixkv.core.outside.ledger import Transfer
from prefixkv.tiers._format import Entry, Tags, stored_key
from prefixkv.tiers._store import BATCH_KEYS

_DELAY_SECONDS = 2.0
# Writes can evict what is about to be marked, so only few may overtake the marks: this share of their number.
_MAX_WRITES = 1 / 8
_MAX_TOUCHES = 2**16
_MAX_ENDS, _MAX_BACKDATING = 4096, 60 * 10**9

_Touch = tuple[bytes, tuple[Tags, int]]


class Stamps:
    """Times of use, in nanoseconds. A child's is before its parent's, so that a full store loses a chain's end."""

    def __init__(self) -> None:
        self._latest = 0
        self._of_ends: Recent[bytes | None, int] = Recent(_MAX_ENDS)  # For the last key of each recent transfer.

    def of(self, transfer: Transfer) -> range:
        first = self._latest = max(time.time_ns(), self._latest + len(transfer.keys))
        if (parent := self._of_ends.get(transfer.parent, 0)) > first - _MAX_BACKDATING:
            first = parent - 1
        stamps = range(first, first - len(transfer.keys), -1)
        if transfer.keys:
            self._of_ends.put(transfer.keys[-1], stamps[-1])
        return stamps


class Touches:
    """Sending a touch takes Python time for each block, which a hit's forward pass would lose to the writer's thread.

    So they are collected for a while, and a prefix that is hit often is sent once. The keys are the manager's, and the
    writer's lock guards it all.
    """

    def __init__(self, prefix: bytes) -> None:
        self._prefix = prefix
        self._waiting: dict[bytes, tuple[Tags, int]] = {}
        self._waiting_until, self._num_writes = inf, 0
        self._due: list[_Touch] = []

    def __bool__(self) -> bool:
        return bool(self._waiting or self._due)

    @property
    def due_at(self) -> float:
        return 0.0 if self._due else self._waiting_until

    def add(self, keys: list[bytes], tags: list[Tags], stamps: range) -> bool:
        """Return whether `due_at` has moved."""
        due_at = self.due_at
        if len(self._waiting) < _MAX_TOUCHES:
            self._waiting.update(zip(keys, zip(tags, stamps)))
        delay = _DELAY_SECONDS if len(self._waiting) < _MAX_TOUCHES // 2 else 0.0
        self._waiting_until = min(self._waiting_until, time.monotonic() + delay)
        return self.due_at < due_at

    def hurry(self) -> None:
        if self._waiting:
            self._waiting_until = 0.0

    def note_writes(self, count: int) -> None:
        if self._waiting:
            self._num_writes += count

    def take_due(self, num_queued_writes: int) -> list[_Touch]:
        """Take one batch."""
        is_overtaken = self._num_writes + num_queued_writes > _MAX_WRITES * len(self._waiting)
        if not self._due and (is_overtaken or self._waiting_until <= time.monotonic()):
            waiting = self._waiting
            self.clear()
            self._due = list(waiting.items())
        batch = self._due[-BATCH_KEYS:]
        del self._due[-BATCH_KEYS:]
        return batch

    def name(self, batch: list[_Touch]) -> list[Entry]:
        return [Entry(stored_key(self._prefix, key), tags, stamp) for key, (tags, stamp) in batch]

    def clear(self) -> None:
        self._waiting, self._waiting_until, self._num_writes, self._due = {}, inf, 0, []
