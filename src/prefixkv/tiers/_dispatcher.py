"""The thread that carries out the store's part of each transfer, in order.

    worker --> dispatcher <--> pool
                   |  ^
                   |  '------- reader <-- store
                   '---------> writer --> store

It alone copies between the store and the pool, and it ends the transfers that it is given, so no copy can follow the
end. It never waits for the store, so it keeps the deadlines whatever the store does.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import islice
from queue import Empty, SimpleQueue

import numpy as np

from prefixkv.core.outside.ledger import Transfer
from prefixkv.tiers._device import Device, Pairs
from prefixkv.tiers._format import Entry, Row, stored_key
from prefixkv.tiers._lanes import Event, Lane
from prefixkv.tiers._reader import Fetch, Reader, Reply
from prefixkv.tiers._stats import Tally
from prefixkv.tiers._store import Store
from prefixkv.tiers._touches import Stamps
from prefixkv.tiers._writer import Writer

Results = SimpleQueue[tuple[int, list[bool]]]

_STAGING_BYTES = 2**28


class Dispatcher:
    def __init__(
        self,
        device: Device,
        store: Store,
        prefix: bytes,
        queue_bytes: int,
        timeout: float,
        tally: Tally,
        results: Results,
    ) -> None:
        self._device = device
        self._prefix = prefix
        self._timeout = timeout
        self._tally = tally
        self._results = results
        self._lane = Lane(device.location)
        # A spill's blocks pass through these rows. Pinning memory for each spill would block its caller.
        num_rows = min(device.num_blocks, -(-min(queue_bytes // 2, _STAGING_BYTES) // device.block_bytes))
        self._staging = deque(device.allocate(num_rows))
        self._stamps = Stamps()
        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._fetches: deque[Fetch] = deque()  # In the order of their deadlines.
        self.reader = Reader(store, device.block_bytes, timeout, tally, self._deliver)
        self.writer = Writer(store, prefix, device.block_bytes, queue_bytes, timeout, tally)
        self.thread = threading.Thread(target=self._run, name="prefixkv-tiers", daemon=True)
        self.thread.start()

    # For the worker's thread. It may use a transfer's blocks once `ready` has passed.

    def save(self, transfer: Transfer, in_host: list[bool], ready: Event | None) -> None:
        self._inbox.put(partial(self._save, transfer, in_host, self._stamps.of(transfer), ready))

    def fetch(self, transfer: Transfer, in_host: list[bool], ready: Event | None) -> None:
        self._inbox.put(partial(self._fetch, Fetch(transfer, time.monotonic() + self._timeout, in_host), ready))

    def touch(self, transfer: Transfer) -> None:
        self.writer.touch(transfer.keys, transfer.tags, self._stamps.of(transfer))

    def spill(self, transfer: Transfer) -> None:
        """The store got these when they were published, but a prefix in use may have outlived its copy there."""
        self.writer.touch(transfer.keys, transfer.tags, stamps := self._stamps.of(transfer))
        room, lane = min(self.writer.spare_room, len(self._staging)), self._device.spill_lane
        if places := [at for at, reused in enumerate(transfer.reused) if reused][:room]:
            with lane.before_caller_goes_on():
                self._device.read(zip(transfer.blocks[places].tolist(), list(islice(self._staging, len(places)))))
            rows = {at: self._staging.popleft() for at in places}
            self._inbox.put(partial(self._restore, transfer, stamps, rows, lane.record()))

    def drop(self, tags: set[bytes]) -> None:
        self._inbox.put(partial(self.writer.drop, tags))
        self.catch_up()  # So that `pending_drops` is never 0 while there is something to delete.

    def catch_up(self) -> None:
        """Wait for all that was submitted to be begun. That takes copies in memory, and no more."""
        reached = threading.Event()
        self._inbox.put(reached.set)
        reached.wait()

    def stop(self) -> None:
        self._inbox.put(None)

    def _deliver(self, reply: Reply) -> None:
        self._inbox.put(partial(self._receive, reply))

    # Its own thread

    def _run(self) -> None:
        while self._turn():
            pass
        self._staging.clear()
        self.reader.stop()
        self.writer.stop()

    def _turn(self) -> bool:
        fetches = self._fetches
        try:
            while fetches and (fetches[0].is_over or fetches[0].deadline <= time.monotonic()):
                fetch = fetches.popleft()
                if not fetch.is_over:
                    self.reader.expire(fetch)
                    self._end(fetch)
            work = self._inbox.get(timeout=max(0, fetches[0].deadline - time.monotonic()) if fetches else None)
            if work is None:
                return False
            work()
        except Empty:
            pass
        except Exception as error:  # Such as a device error, or no memory for the write queue.
            self._tally.failed_copy(error)
        return True

    def _entries(self, transfer: Transfer, stamps: range) -> list[Entry]:
        named = zip(transfer.keys, transfer.tags, stamps)
        return [Entry(stored_key(self._prefix, key), tags, stamp) for key, tags, stamp in named]

    def _save(self, transfer: Transfer, in_host: list[bool], stamps: range, ready: Event | None) -> None:
        writer, entries = self.writer, self._entries(transfer, stamps)
        parent = transfer.parent and stored_key(self._prefix, transfer.parent)
        places = [at for at, entry in enumerate(entries) if not transfer.is_repeat or writer.is_lost(entry.key)]
        rows: dict[int, Row] = {}
        try:
            _wait_for(ready)
            taken = places[: writer.room_for(len(places), parent, transfer.is_repeat)]
            unread = {at: np.empty(self._device.block_bytes, np.uint8) for at in taken}
            self._copy(self._device.read, transfer, unread)
            rows = unread
        finally:
            count = writer.put([entries[at].with_data(rows.get(at)) for at in places], parent, transfer.is_repeat)
            refused = set(places[count:])
            self._results.put((transfer.id, [is_taken and at not in refused for at, is_taken in enumerate(in_host)]))

    def _restore(self, transfer: Transfer, stamps: range, rows: dict[int, Row], ready: Event | None) -> None:
        try:
            _wait_for(ready)
            entries = self._entries(transfer, stamps)
            self.writer.put_if_room([entries[at].with_data(row.copy()) for at, row in rows.items()])
        finally:
            self._staging += rows.values()

    def _fetch(self, fetch: Fetch, ready: Event | None) -> None:
        is_waiting = False
        try:
            _wait_for(ready)
            self._fetch_from_queue(fetch)
            is_waiting = bool(fetch.wanted) and self.reader.submit(fetch)
        finally:
            if is_waiting:
                self._fetches.append(fetch)
            else:
                self._end(fetch)

    def _fetch_from_queue(self, fetch: Fetch) -> None:
        queued: dict[int, Row | None] = {}
        for at, (key, tags, is_found) in enumerate(zip(fetch.transfer.keys, fetch.transfer.tags, fetch.results)):
            if not is_found:
                entry = Entry(stored_key(self._prefix, key), tags)
                if (row := self.writer.peek(entry.key)) is not None:
                    queued[at] = row
                elif not self.writer.is_stale(tags):
                    fetch.wanted.append((at, entry))
        self._accept(fetch, queued)

    def _receive(self, reply: Reply) -> None:
        reply.taken.set()
        if reply.fetch.is_over:  # Its blocks may belong to someone else by now.
            return
        self._accept(reply.fetch, reply.found)
        if reply.is_last:
            self._end(reply.fetch)

    def _accept(self, fetch: Fetch, found: dict[int, Row | None]) -> None:
        """Note what was found. For a load, copy it into the pool."""
        if fetch.transfer.kind == "load":
            self._copy(self._device.write, fetch.transfer, {at: row for at, row in found.items() if row is not None})
            self._tally.add("store_loaded_blocks", len(found))
        for at in found:
            fetch.results[at] = True

    def _copy(self, copy: Callable[[Pairs], None], transfer: Transfer, rows: dict[int, Row]) -> None:
        if rows:
            with self._lane.running():
                copy((transfer.blocks.item(at), row) for at, row in rows.items())
            self._lane.synchronize()

    def _end(self, fetch: Fetch) -> None:
        fetch.is_over = True
        self._tally.add("missed_blocks", fetch.results.count(False))
        self._results.put((fetch.transfer.id, fetch.results))


def _wait_for(event: Event | None) -> None:
    if event is not None:
        event.synchronize()
