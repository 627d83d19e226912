"""The thread that changes the store: a bounded queue of writes and touches, and drops that are never given up."""

from __future__ import annotations

import threading
import time
from collections import OrderedDict
from collections.abc import Set
from itertools import count

from prefixkv.tiers._format import Entry, Row, Tags
from prefixkv.tiers._reader import FIRST_RETRY, LAST_RETRY
from prefixkv.tiers._stats import Tally
from prefixkv.tiers._store import BATCH_KEYS, WRITE_BYTES, Store

_MAX_TOUCHES = 2**16


class Writer:
    """Drops go before writes, and take what they cover out of the queue, so nothing stale is written after one."""

    def __init__(self, store: Store, block_bytes: int, queue_bytes: int, timeout: float, tally: Tally) -> None:
        self._store = store
        self._block_bytes = block_bytes
        self._capacity = queue_bytes // block_bytes
        self._timeout = timeout
        self._tally = tally
        self._changed = threading.Condition()
        self._queue: OrderedDict[bytes, Entry] = OrderedDict()  # An entry stays until it is stored.
        self._blocks = 0  # The entries of the queue that have data.
        self._drops: dict[bytes, int] = {}  # Numbered, since a tag may be dropped again while it is being deleted.
        self._numbers = count()
        self._stamp = 0
        self._progress = self._failures = 0
        self._retry_at, self._pause = 0.0, FIRST_RETRY
        self._is_stopped = False
        self.thread = threading.Thread(target=self._run, name="prefixkv-store-writer", daemon=True)
        self.thread.start()

    @property
    def queued_bytes(self) -> int:
        return self._blocks * self._block_bytes

    @property
    def pending_drops(self) -> int:
        return len(self._drops)

    def admit(self, wanted: int) -> int:
        """How many of `wanted` blocks the queue has room for. The others count as unsaved."""
        room = self._capacity - self._blocks
        if wanted > room:
            self._tally.add("unsaved_blocks", wanted - room)
            self._tally.fault("overflow", f"{self._store.name} takes blocks more slowly than they are computed")
        return min(wanted, room)

    def put(self, entries: list[Entry]) -> None:
        """Queue a write for those with data, and a touch for the rest. Earlier entries count as more recent."""
        with self._changed:
            self._stamp = max(time.time_ns(), self._stamp + len(entries))
            for at, (key, tags, _, data) in enumerate(entries):
                queued = self._queue.get(key)
                if queued is not None and queued.data is not None:
                    data = queued.data
                elif data is not None:
                    self._blocks += 1
                elif queued is None and len(self._queue) - self._blocks >= _MAX_TOUCHES:
                    continue
                self._queue[key] = Entry(key, tags, self._stamp - at, data)
            self._changed.notify_all()

    def peek(self, key: bytes) -> Row | None:
        with self._changed:
            entry = self._queue.get(key)
        return None if entry is None else entry.data

    def is_stale(self, tags: Tags) -> bool:
        """Whether the store may still have an entry with these tags that should be gone."""
        return bool(self._drops) and any(tag in self._drops for tag in tags)

    def drop(self, tags: Set[bytes]) -> None:
        with self._changed:
            self._drops.update(dict.fromkeys(tags, next(self._numbers)))
            self._forget([entry for entry in self._queue.values() if not tags.isdisjoint(entry.tags)])
            self._changed.notify_all()

    def flush(self) -> bool:
        """Wait for the queue to empty. False if the store fails, or does nothing for the time-out."""
        with self._changed:
            failures, self._retry_at = self._failures, 0.0
            self._changed.notify_all()
            while (self._queue or self._drops) and self._failures == failures:
                progress = self._progress
                if not self._changed.wait(self._timeout) and self._progress == progress:
                    break
            else:
                return self._failures == failures
        self._tally.fault("timeout", f"{self._store.name}: a write took over {self._timeout:g} s")
        return False

    def stop(self) -> None:
        with self._changed:
            self._is_stopped = True
            self._give_up_queue()
            self._changed.notify_all()

    def _run(self) -> None:
        while self._work():
            pass

    def _work(self) -> bool:
        with self._changed:
            while not self._is_stopped:
                has_work, pause = self._queue or self._drops, self._retry_at - time.monotonic()
                if has_work and pause <= 0:
                    break
                self._changed.wait(pause if has_work else None)
            else:
                return False
            drops, batch = dict(self._drops), [] if self._drops else self._next_batch()
        try:
            if drops:
                self._delete(drops)
            else:
                self._write(batch)
        except Exception as error:
            self._tally.error(self._store.name, error)
            with self._changed:
                self._give_up_queue()
                self._failures += 1
                self._retry_at, self._pause = time.monotonic() + self._pause, min(2 * self._pause, LAST_RETRY)
                self._changed.notify_all()
        else:
            with self._changed:
                self._pause = FIRST_RETRY
                self._changed.notify_all()
        return True

    def _next_batch(self) -> list[Entry]:
        batch, size = [], 0
        for entry in self._queue.values():
            batch.append(entry)
            size += 0 if entry.data is None else self._block_bytes
            if size >= WRITE_BYTES or len(batch) == BATCH_KEYS:
                break
        return batch

    def _delete(self, drops: dict[bytes, int]) -> None:
        for deleted in self._store.drop(drops.keys()):
            self._tally.add("deleted_blocks", deleted)
            self._progress += 1
        with self._changed:
            for tag, number in drops.items():
                if self._drops[tag] == number:
                    del self._drops[tag]

    def _write(self, batch: list[Entry]) -> None:
        new = [entry for entry, found in zip(batch, self._store.touch(batch)) if not found and entry.data is not None]
        for entry in self._store.write(new) if new else ():
            self._tally.add("store_saved_blocks", 1)
            self._progress += 1
            with self._changed:
                self._forget([entry])
        with self._changed:
            self._forget(batch)

    def _forget(self, entries: list[Entry]) -> None:
        """Take entries off the queue, unless they have been queued afresh."""
        for entry in entries:
            if self._queue.get(entry.key) is entry:
                del self._queue[entry.key]
                self._blocks -= entry.data is not None

    def _give_up_queue(self) -> None:
        self._tally.add("unsaved_blocks", self._blocks)
        self._queue.clear()
        self._blocks = 0
