"""The thread that carries transfers out, in order.

    worker --> dispatcher <--> pool, host tier
                   |  ^
                   |  '------- reader <-- store
                   '---------> writer --> store

It alone copies to and from the pool, and it alone ends a transfer, so no copy can follow the end. It never waits
for the store, so it keeps the deadlines whatever the store does.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from queue import Empty, SimpleQueue

import numpy as np

from prefixkv.core.outside.ledger import Transfer
from prefixkv.tiers._device import Device
from prefixkv.tiers._format import Entry, Row, stored_key
from prefixkv.tiers._host import HostTier
from prefixkv.tiers._reader import Fetch, Reader, Reply
from prefixkv.tiers._stats import Tally
from prefixkv.tiers._store import Store
from prefixkv.tiers._writer import Writer


class Dispatcher:
    def __init__(
        self,
        device: Device,
        host: HostTier,
        store: Store | None,
        prefix: bytes,
        queue_bytes: int,
        timeout: float,
        tally: Tally,
    ) -> None:
        self._device = device
        self._host = host
        self._prefix = prefix
        self._timeout = timeout
        self._tally = tally
        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._fetches: deque[Fetch] = deque()  # In the order of their deadlines.
        self._takes_only_spills = False
        self._uses_store = True  # Drops reach it in any case.
        self.results: SimpleQueue[tuple[int, list[bool]]] = SimpleQueue()
        self.reader = None if store is None else Reader(store, device.block_bytes, timeout, tally, self._deliver)
        self.writer = None if store is None else Writer(store, device.block_bytes, queue_bytes, timeout, tally)
        self.thread = threading.Thread(target=self._run, name="prefixkv-tiers", daemon=True)
        self.thread.start()

    # For the worker's thread

    def submit(self, transfer: Transfer) -> None:
        if transfer.kind in ("save", "load", "spill"):
            self._device.follow_caller()
        if transfer.kind in ("lookup", "load"):
            self._inbox.put(partial(self._fetch, transfer))
        elif transfer.kind in ("drop", "forget"):
            self._inbox.put(partial(self._drop, transfer))
            self.catch_up()  # So that `pending_drops` is never 0 while there is something to delete.
        elif transfer.kind == "spill":
            must_copy = self._lacks_any(transfer)
            self._inbox.put(partial(self._spill, transfer, must_copy))
            if must_copy:
                self.catch_up()
        else:
            self._inbox.put(partial(self._save if transfer.kind == "save" else self._touch, transfer))

    def catch_up(self) -> None:
        """Wait for all that was submitted to be begun. That takes copies in memory, and no more."""
        reached = threading.Event()
        self._inbox.put(reached.set)
        reached.wait()

    def use_store(self, uses_store: bool) -> None:
        """It applies to the transfers that are submitted from now on."""
        self._inbox.put(partial(setattr, self, "_uses_store", uses_store))

    def stop(self) -> None:
        self._inbox.put(None)

    def _lacks_any(self, spill: Transfer) -> bool:
        """The host tier may change before the spill's turn comes. That can cost a block, and never a wrong one."""
        if self._host.capacity:
            return not all(key in self._host for key in spill.keys)
        return self.writer is not None and any(spill.reused)

    def _deliver(self, reply: Reply) -> None:
        self._inbox.put(partial(self._receive, reply))

    # Its own thread

    def _run(self) -> None:
        while self._turn():
            pass
        for lane in (self.reader, self.writer):
            if lane is not None:
                lane.stop()

    def _turn(self) -> bool:
        fetches = self._fetches
        try:
            while fetches and (fetches[0].is_over or fetches[0].deadline <= time.monotonic()):
                fetch = fetches.popleft()
                if self.reader is not None and not fetch.is_over:
                    self.reader.expire(fetch)
                    self._end(fetch)
            work = self._inbox.get(timeout=max(0, fetches[0].deadline - time.monotonic()) if fetches else None)
            if work is None:
                return False
            work()
        except Empty:
            pass
        except Exception as error:  # Such as a device error, or no memory for the write queue.
            self._tally.fault("copy", f"blocks could not be copied: {type(error).__name__}: {error}")
        return True

    def _save(self, transfer: Transfer) -> None:
        saved = False
        try:
            if not self._takes_only_spills:
                self._copy_to_host(transfer)
            self._copy_to_store(transfer, list(range(len(transfer.keys))), may_read=True)
            saved = True
        finally:
            self.results.put((transfer.id, [saved] * len(transfer.keys)))

    def _spill(self, transfer: Transfer, may_read: bool) -> None:
        # Write-through would fill a small tier with what the pool has too, and push out what only the tier has.
        self._takes_only_spills = self._host.capacity < 2 * self._device.num_blocks
        if may_read:
            self._copy_to_host(transfer)
        else:
            self._host.touch(transfer.keys)
        # The store got these when they were published, but a prefix in use may have outlived its copy there.
        self._copy_to_store(transfer, [at for at, reused in enumerate(transfer.reused) if reused], may_read)

    def _touch(self, transfer: Transfer) -> None:
        if not self._takes_only_spills:
            self._host.touch(transfer.keys)
        self._copy_to_store(transfer, [], may_read=False)

    def _drop(self, transfer: Transfer) -> None:
        tags = set(transfer.tags[0])
        if self.writer is not None and transfer.kind == "drop":
            self.writer.drop(tags)
        self._tally.add("deleted_blocks", self._host.drop(tags))

    def _copy_to_host(self, transfer: Transfer) -> None:
        rows = self._host.add(transfer.keys, transfer.tags, time.monotonic())
        try:
            self._device.read((transfer.blocks.item(at), row) for at, row in rows.items())
        except Exception:
            self._host.remove([transfer.keys[at] for at in rows])
            raise
        self._tally.add("host_saved_blocks", len(rows))

    def _copy_to_store(self, transfer: Transfer, places: list[int], may_read: bool) -> None:
        """Queue writes of the blocks at `places`, and touches of the others."""
        if self.writer is None or not self._uses_store:
            return
        rows: dict[int, Row] = {}
        unread = []
        for at in places[: self.writer.admit(len(places))]:
            if (row := self._host.get(transfer.keys[at])) is not None:
                rows[at] = row.copy()
            elif may_read:
                rows[at] = np.empty(self._device.block_bytes, np.uint8)
                unread.append((transfer.blocks.item(at), rows[at]))
        if unread:
            self._device.read(unread)
        named = enumerate(zip(transfer.keys, transfer.tags))
        self.writer.put([Entry(stored_key(self._prefix, key), tags, data=rows.get(at)) for at, (key, tags) in named])

    def _fetch(self, transfer: Transfer) -> None:
        fetch = Fetch(transfer, time.monotonic() + self._timeout, [False] * len(transfer.keys))
        is_waiting = False
        try:
            self._fetch_from_memory(fetch)
            is_waiting = bool(fetch.wanted) and self.reader is not None and self.reader.submit(fetch)
        finally:
            if is_waiting:
                self._fetches.append(fetch)
            else:
                self._end(fetch)

    def _fetch_from_memory(self, fetch: Fetch) -> None:
        transfer = fetch.transfer
        in_host: dict[int, Row | None] = {}
        in_queue: dict[int, Row | None] = {}
        for at, (key, tags) in enumerate(zip(transfer.keys, transfer.tags)):
            if (row := self._host.get(key)) is not None:
                in_host[at] = row
            elif self.writer is not None and self._uses_store:
                entry = Entry(stored_key(self._prefix, key), tags)
                if (row := self.writer.peek(entry.key)) is not None:
                    in_queue[at] = row
                elif not self.writer.is_stale(tags):
                    fetch.wanted.append((at, entry))
        self._host.reserve(transfer.keys, fetch.deadline + self._timeout if transfer.kind == "lookup" else 0.0)
        self._tally.add("host_loaded_blocks", self._accept(fetch, in_host))
        self._tally.add("store_loaded_blocks", self._accept(fetch, in_queue))

    def _receive(self, reply: Reply) -> None:
        reply.taken.set()
        if reply.fetch.is_over:  # Its blocks may belong to someone else by now.
            return
        self._tally.add("store_loaded_blocks", self._accept(reply.fetch, reply.found))
        if reply.is_last:
            self._end(reply.fetch)

    def _accept(self, fetch: Fetch, found: dict[int, Row | None]) -> int:
        """Note what was found. For a load, copy it into the pool, and return how many blocks that was."""
        loaded = []
        if fetch.transfer.kind == "load" and found:
            loaded = [(fetch.transfer.blocks.item(at), row) for at, row in found.items() if row is not None]
            self._device.write(loaded)
        for at in found:
            fetch.results[at] = True
        return len(loaded)

    def _end(self, fetch: Fetch) -> None:
        fetch.is_over = True
        self._tally.add("missed_blocks", fetch.results.count(False))
        self.results.put((fetch.transfer.id, fetch.results))
