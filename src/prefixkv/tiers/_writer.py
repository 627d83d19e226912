"""The thread that changes the store: a bounded queue of writes, touches that can wait, and drops that cannot."""

from __future__ import annotations

import threading
import time
from collections import OrderedDict
from collections.abc import Collection, Set
from itertools import count, islice, takewhile
from math import inf

from prefixkv._recent import Recent
from prefixkv.tiers._format import Entry, Row, Tags
from prefixkv.tiers._reader import FIRST_RETRY, LAST_RETRY
from prefixkv.tiers._stats import Tally
from prefixkv.tiers._store import BATCH_KEYS, WRITE_BYTES, Store
from prefixkv.tiers._touches import Touches

_MAX_LOST = 2**17


class Writer:
    """Drops go before writes, and take what they cover out of the queue, so nothing stale is written after one.

    An entry that was meant for the store and did not get there is *lost*. Its children are then refused, and so are
    lost too, since no hit could reach them.
    """

    def __init__(
        self, store: Store, prefix: bytes, block_bytes: int, queue_bytes: int, timeout: float, tally: Tally
    ) -> None:
        self._store = store
        self._block_bytes = block_bytes
        self._capacity = queue_bytes // block_bytes
        self._timeout = timeout
        self._tally = tally
        self._changed = threading.Condition()
        self._queue: OrderedDict[bytes, Entry] = OrderedDict()  # An entry stays until it is stored.
        self._touches = Touches(prefix)
        self._lost: Recent[bytes, None] = Recent(_MAX_LOST)
        self._has_lost = False  # Since the last flush.
        self._drops: dict[bytes, int] = {}  # Numbered, since a tag may be dropped again while it is being deleted.
        self._numbers = count()
        self._progress = self._failures = 0
        self._retry_at, self._pause = 0.0, FIRST_RETRY
        self._is_stopped = self.is_busy = False
        self.thread = threading.Thread(target=self._run, name="prefixkv-store-writer", daemon=True)
        self.thread.start()

    @property
    def queued_bytes(self) -> int:
        return len(self._queue) * self._block_bytes

    @property
    def pending_drops(self) -> int:
        return len(self._drops)

    @property
    def spare_room(self) -> int:
        """For entries that the store probably has. They leave half of the queue to those that it has not."""
        return max(0, (self._capacity + 1) // 2 - len(self._queue))

    def is_lost(self, key: bytes | None) -> bool:
        return key in self._lost

    def room_for(self, num_entries: int, parent: bytes | None, is_repeat: bool) -> int:
        """Count how many entries `put` would take now."""
        if self.is_lost(parent) or (is_repeat and self._pause > FIRST_RETRY):  # That would be lost a second time.
            return 0
        if num_entries > (room := self._capacity - len(self._queue)):
            self._tally.fault("overflow", f"{self._store.name} takes blocks more slowly than they are computed")
        return min(num_entries, room)

    def put(self, chain: list[Entry], parent: bytes | None, is_repeat: bool) -> int:
        """Queue `chain` as far as it has data, and return how far that is. The rest is lost."""
        with self._changed:
            taken = [] if self.is_lost(parent) else list(takewhile(lambda entry: entry.data is not None, chain))
            self._enqueue(taken)
            self._has_lost |= len(taken) < len(chain)
            if not is_repeat:  # Or they have been counted.
                self._lose([entry.key for entry in chain[len(taken) :]])
        return len(taken)

    def put_if_room(self, entries: list[Entry]) -> None:
        """Those that are lost stay so, since their parents may be."""
        with self._changed:
            self._enqueue([entry for entry in entries if entry.key not in self._lost][: self.spare_room])

    def touch(self, keys: list[bytes], tags: list[Tags], stamps: range) -> None:
        with self._changed:
            if self._touches.add(keys, tags, stamps):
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
        """Wait for all to be done. False if the store fails, does nothing for the time-out, or has lost entries."""
        with self._changed:
            failures, self._retry_at = self._failures, 0.0
            while (self._queue or self._drops or self._touches or self.is_busy) and self._failures == failures:
                self._touches.hurry()
                self._changed.notify_all()
                progress = self._progress
                if not self._changed.wait(self._timeout) and self._progress == progress:
                    break
            else:
                has_lost, self._has_lost = self._has_lost, False
                return self._failures == failures and not has_lost
            self._has_lost = False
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
                due_at = max(self._retry_at, 0.0 if self._queue or self._drops else self._touches.due_at)
                if (pause := due_at - time.monotonic()) <= 0:
                    break
                self._changed.wait(None if pause == inf else pause)
            else:
                return False
            drops, self.is_busy = dict(self._drops), True
        try:
            if drops:
                self._delete(drops)
            else:
                self._send_touches()
                self._write()
        except Exception as error:
            self._tally.error(self._store.name, error)
            with self._changed:
                self._give_up_queue()
                self._failures += 1
                self._retry_at, self._pause = time.monotonic() + self._pause, min(2 * self._pause, LAST_RETRY)
        else:
            self._pause = FIRST_RETRY
        with self._changed:
            self.is_busy = False
            self._changed.notify_all()
        return True

    def _send_touches(self) -> None:
        with self._changed:
            due = self._touches.take_due(len(self._queue))
        if entries := self._touches.name(due):
            with self._changed:
                for entry in entries:
                    if (queued := self._queue.get(entry.key)) and queued.stamp < entry.stamp:
                        self._queue[entry.key] = entry.with_data(queued.data)
            self._store.touch(entries)
            self._progress += 1

    def _delete(self, drops: dict[bytes, int]) -> None:
        for deleted in self._store.drop(drops.keys()):
            self._tally.add("deleted_blocks", deleted)
            self._progress += 1
        with self._changed:
            for tag, number in drops.items():
                if self._drops[tag] == number:
                    del self._drops[tag]

    def _write(self) -> None:
        size = min(BATCH_KEYS, -(-WRITE_BYTES // self._block_bytes))
        with self._changed:
            batch = [] if self._drops else list(islice(self._queue.values(), size))
            self._touches.note_writes(len(batch))
        new = [entry for entry, found in zip(batch, self._store.touch(batch)) if not found] if batch else []
        for entry in self._store.write(new) if new else ():
            self._tally.add("store_saved_blocks", 1)
            self._progress += 1
            with self._changed:
                self._forget([entry])
        with self._changed:
            self._forget(batch)

    def _enqueue(self, entries: list[Entry]) -> None:
        for entry in entries:
            self._queue[entry.key] = entry
            self._lost.pop(entry.key, None)
        self._changed.notify_all()

    def _forget(self, entries: list[Entry]) -> None:
        """Take entries off the queue, unless they have been queued afresh."""
        for entry in entries:
            if self._queue.get(entry.key) is entry:
                del self._queue[entry.key]

    def _lose(self, keys: Collection[bytes]) -> None:
        self._tally.add("unsaved_blocks", len(keys))
        self._has_lost |= bool(keys)
        for key in keys:
            self._lost.put(key, None)

    def _give_up_queue(self) -> None:
        self._lose(self._queue)
        self._queue.clear()
        self._touches.clear()
