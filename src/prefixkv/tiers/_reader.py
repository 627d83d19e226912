"""The thread that reads from the store, behind a circuit breaker.

It never touches the pool. It hands verified bytes to the dispatcher, which ignores what comes too late.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue

from prefixkv.core.outside.ledger import Transfer
from prefixkv.tiers._format import CorruptError, Entry, Row, UnknownVersionError, decode
from prefixkv.tiers._stats import Tally
from prefixkv.tiers._store import BATCH_KEYS, READ_BYTES, Store

FIRST_RETRY, LAST_RETRY = 0.05, 1.0
"""Seconds between tries at a store that has failed. The pause doubles from the first to the last."""

_MAX_FETCHES = 1024
_PROBE = [Entry(bytes(32), ())]


@dataclass(slots=True, eq=False)
class Fetch:
    """A lookup or a load. The reader only reads it."""

    transfer: Transfer
    deadline: float
    results: list[bool]
    wanted: list[tuple[int, Entry]] = field(default_factory=list)
    """What to ask the store for, each with its place in the transfer."""
    is_over: bool = False


@dataclass(slots=True, eq=False)
class Reply:
    fetch: Fetch
    found: dict[int, Row | None]
    """By place in the transfer; `None` for a lookup."""
    is_last: bool
    taken: threading.Event = field(default_factory=threading.Event)


class Reader:
    def __init__(
        self, store: Store, block_bytes: int, timeout: float, tally: Tally, deliver: Callable[[Reply], None]
    ) -> None:
        self._store = store
        self._block_bytes = block_bytes
        self._timeout = timeout
        self._tally = tally
        self._deliver = deliver
        self._queue: SimpleQueue[Fetch | None] = SimpleQueue()
        self._answered_at = 0.0
        self._pause = FIRST_RETRY
        self.is_available = True
        self.thread = threading.Thread(target=self._run, name="prefixkv-store-reader", daemon=True)
        self.thread.start()

    def submit(self, fetch: Fetch) -> bool:
        """False if there will be no reply."""
        if not self.is_available:
            return False
        if self._queue.qsize() >= _MAX_FETCHES:
            self._tally.fault("overflow", f"{self._store.name}: too many reads are waiting")
            return False
        self._queue.put(fetch)
        return True

    def expire(self, fetch: Fetch) -> None:
        self._tally.fault("timeout", f"{self._store.name}: a {fetch.transfer.kind} took over {self._timeout:g} s")
        # A store that is only busy has answered something meanwhile, and stays in use.
        if self._answered_at < fetch.deadline - self._timeout:
            self.is_available = False

    def stop(self) -> None:
        self._queue.put(None)

    def _run(self) -> None:
        while True:
            try:
                # Even when all is well it wakes now and then, since `expire` may open the breaker at any time.
                fetch = self._queue.get(timeout=LAST_RETRY if self.is_available else self._pause)
            except Empty:
                if not self.is_available:
                    self._probe()
                continue
            if fetch is None:
                return
            try:
                if self.is_available:
                    self._serve(fetch)
            except Exception as error:
                self.is_available = False
                self._tally.error(self._store.name, error)
            self._deliver(Reply(fetch, {}, is_last=True))

    def _probe(self) -> None:
        """Retrying here, and not with a request, means that no request waits on a store known to be down."""
        try:
            self._store.find(_PROBE)
        except Exception:
            self._pause = min(2 * self._pause, LAST_RETRY)
        else:
            self._pause, self.is_available = FIRST_RETRY, True

    def _serve(self, fetch: Fetch) -> None:
        is_load = fetch.transfer.kind == "load"
        size = min(BATCH_KEYS, max(1, READ_BYTES // self._block_bytes)) if is_load else BATCH_KEYS
        previous = None
        for first in range(0, len(fetch.wanted), size):
            if fetch.is_over:
                return
            batch = fetch.wanted[first : first + size]
            found = self._read(batch) if is_load else self._find(batch)
            self._answered_at = time.monotonic()
            if previous is not None:
                previous.taken.wait(self._timeout)  # So that no more than two batches are in memory.
            self._deliver(previous := Reply(fetch, found, is_last=False))

    def _find(self, batch: list[tuple[int, Entry]]) -> dict[int, Row | None]:
        return {at: None for (at, _), found in zip(batch, self._store.find([entry for _, entry in batch])) if found}

    def _read(self, batch: list[tuple[int, Entry]]) -> dict[int, Row | None]:
        rows: dict[int, Row | None] = {}
        for (at, entry), stored in zip(batch, self._store.read([entry for _, entry in batch], self._block_bytes)):
            try:
                if stored is not None:
                    rows[at] = decode(entry, stored, self._block_bytes)
            except (CorruptError, UnknownVersionError) as error:
                self._tally.error(self._store.name, error)
                with suppress(OSError):
                    self._store.discard(entry)  # Or the recomputed block would be taken as stored already.
        return rows
