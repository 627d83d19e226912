"""Counts what the tiers do, and logs each kind of fault once."""

from __future__ import annotations

import logging
import threading
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, get_args

from prefixkv.tiers._format import CorruptError, UnknownVersionError

Fault = Literal["corrupt", "version", "foreign", "timeout", "unreachable", "io", "overflow", "copy", "abandoned"]
Count = Literal[
    "host_saved_blocks", "host_loaded_blocks", "store_saved_blocks", "store_loaded_blocks", "missed_blocks",
    "unsaved_blocks", "deleted_blocks",
]  # fmt: skip

logger = logging.getLogger("prefixkv.tiers")

_QUIET_SECONDS = 600  # A fault after so long without its kind is a new incident.
_KINDS: tuple[tuple[type[Exception], Fault], ...] = (
    (CorruptError, "corrupt"),
    (UnknownVersionError, "version"),
    (TimeoutError, "timeout"),
    (ConnectionError, "unreachable"),
)


@dataclass(frozen=True, slots=True, kw_only=True)
class TierStats:
    """A snapshot from `Tiers.stats()` or `TierWorker.stats()`."""

    host_blocks: int
    """The size of the host tier."""
    host_used_blocks: int
    """How much of it is filled."""
    host_saved_blocks: int
    """Blocks copied into host memory."""
    host_loaded_blocks: int
    """Blocks brought back from there."""
    store_saved_blocks: int
    """Blocks written to the store. One that it had already is not written again."""
    store_loaded_blocks: int
    """Blocks brought back from the store, or from its write queue."""
    missed_blocks: int
    """Blocks that a lookup did not find, or a load did not get."""
    unsaved_blocks: int
    """Blocks that the store was not given, because its queue was full, a write failed or it lacks their parent."""
    deleted_blocks: int
    """Entries deleted by `invalidate` and `clear`, over all tiers."""
    queued_bytes: int
    """KV that waits to be written to the store."""
    pending_drops: int
    """Names passed to `invalidate` or `clear` whose entries the store has yet to delete."""
    store_available: bool
    """Whether lookups go to the store. False if there is none, and from a failure until it answers again."""
    faults: Mapping[str, int]
    """Counts of `corrupt`, `version`, `foreign`, `timeout`, `unreachable`, `io`, `overflow`, `copy`, `abandoned`."""


class Tally:
    """Safe on any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts = Counter(dict.fromkeys(get_args(Count), 0))
        self._faults = Counter(dict.fromkeys(get_args(Fault), 0))
        self._last_seen: dict[Fault, float] = {}

    def add(self, name: Count, amount: int) -> None:
        with self._lock:
            self._counts[name] += amount

    def fault(self, kind: Fault, message: str) -> None:
        now = time.monotonic()
        with self._lock:
            self._faults[kind] += 1
            last, self._last_seen[kind] = self._last_seen.get(kind), now
        if last is None or now - last > _QUIET_SECONDS:
            logger.warning("%s; that is a cache miss, and repeats are counted as %r faults", message, kind)

    def error(self, where: str, error: Exception) -> None:
        self.fault(next((kind for cls, kind in _KINDS if isinstance(error, cls)), "io"), f"{where}: {error}")

    def failed_copy(self, error: Exception) -> None:
        self.fault("copy", f"blocks could not be copied: {type(error).__name__}: {error}")

    def snapshot(self) -> tuple[dict[str, int], dict[str, int]]:
        with self._lock:
            return dict(self._counts), dict(self._faults)
