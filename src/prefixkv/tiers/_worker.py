"""`TierWorker`: the tiers of one pool, for a process that may have no manager."""

from __future__ import annotations

import os
import weakref
from contextlib import suppress
from queue import Empty, SimpleQueue

from prefixkv._checks import check_int, check_number, check_process, check_type, describe
from prefixkv.core.outside.ledger import Transfer
from prefixkv.core.outside.tier_keys import tag
from prefixkv.errors import InvalidTypeError, InvalidValueError, StateError
from prefixkv.pool import KVPool
from prefixkv.tiers._device import Device
from prefixkv.tiers._dispatcher import Dispatcher, Results
from prefixkv.tiers._format import key_prefix, stored_size
from prefixkv.tiers._host import HostTier
from prefixkv.tiers._lanes import Event
from prefixkv.tiers._stats import Tally, TierStats, logger
from prefixkv.tiers._store import open_store

STORE_BYTES, QUEUE_BYTES, TIMEOUT = 16 * 2**30, 2**30, 5.0
NEEDS_MODEL = "a store outlives the process: give the manager a model= that names the weights"

_MAX_BYTES, _MAX_TIMEOUT = 2**62, 3600
_UNNAMED_MODEL = tag("", "model", None)


class TierWorker:
    """Carries out a manager's transfers on one pool. One thread owns it, and only in the process that made it.

    A host with one pool uses `Tiers`, which wraps this. With tensor parallelism each rank has a worker and submits
    every transfer; a transfer is finished when all ranks have reported it, with their results ANDed.

    Args:
        pool: this rank's pool.
        host_blocks: the size of the tier in host memory, in blocks of `pool.bytes_per_block`.
        store: a directory, or a `redis://`, `rediss://`, `valkey://`, `valkeys://` or `unix://` URL. The manager's
            `model` must identify the weights.
        store_bytes: the most that a directory's entries may take. A server is limited by its own `maxmemory`.
        shard: `(rank, world_size)`: which share of the model the pool holds. It enters every stored key.
        timeout: the seconds for which a lookup or a load waits for the store.
        queue_bytes: the most KV that may wait to be written to the store. Beyond it, a chain's end is dropped.

    Raises:
        InvalidTypeError, InvalidValueError: for an argument that cannot be used, or if there would be no tier.
        MissingExtraError: for a URL, without the `redis` extra.
    """

    def __init__(
        self,
        pool: KVPool,
        *,
        host_blocks: int = 0,
        store: str | os.PathLike[str] | None = None,
        store_bytes: int = STORE_BYTES,
        shard: tuple[int, int] = (0, 1),
        timeout: float = TIMEOUT,
        queue_bytes: int = QUEUE_BYTES,
    ) -> None:
        check_type("pool", pool, KVPool)
        host_blocks = check_int("host_blocks", host_blocks, 0)
        store_bytes = check_int("store_bytes", store_bytes, stored_size((b"",), pool.bytes_per_block), _MAX_BYTES)
        queue_bytes = check_int("queue_bytes", queue_bytes, pool.bytes_per_block, _MAX_BYTES)
        prefix = key_prefix(pool.fingerprint, _read_shard(shard))
        timeout = check_number("timeout", timeout, high=_MAX_TIMEOUT)
        if store is None and not host_blocks:
            raise InvalidValueError("there is no tier: give host_blocks, a store or both")
        self._timeout, self._tally, device = timeout, Tally(), Device(pool)
        self._store = None if store is None else open_store(store, store_bytes, self._timeout, self._tally)
        self._host = HostTier(device, host_blocks, self._tally)
        self._num_blocks, self._process = pool.num_blocks, os.getpid()
        self._results: Results = SimpleQueue()  # From the dispatcher.
        self._num_dispatched = 0
        self._ending: dict[int, tuple[list[bool], Event | None]] = {}  # The transfers that the store has no part in.
        self._spill_before_load: Transfer | None = None
        self._is_closed = self._is_paused = False
        self._dispatcher: Dispatcher | None = None
        if self._store is not None:
            self._dispatcher = Dispatcher(device, self._store, prefix, queue_bytes, timeout, self._tally, self._results)
            weakref.finalize(self, self._dispatcher.stop).atexit = False  # Or its threads would keep the pool alive.

    def submit(self, transfer: Transfer) -> None:
        """Start a transfer. Submit all of `Transfers.take` in order, on the stream that runs the model.

        It never waits for the store. On a GPU it only launches copies, and a spill makes that stream wait for its own.
        On other devices it copies to and from host memory before it returns. A drop waits for earlier copies.

        Raises:
            InvalidTypeError, InvalidValueError: unless it is a `Transfer` for a pool of this size and, with a store,
                from a manager that has a `model`.
            StateError: after `close`, or in a forked process.
        """
        check_type("transfer", transfer, Transfer)
        self._check_process()
        if self._is_closed:
            raise StateError("the tier worker is closed")
        if len(transfer.blocks) and transfer.blocks.max() >= self._num_blocks:
            raise InvalidValueError(
                f"the transfer uses block {transfer.blocks.max()}: build its manager with this pool's "
                f"num_blocks={self._num_blocks}"
            )
        if self._store is not None and transfer.keys and transfer.tags[0][0] == _UNNAMED_MODEL:
            raise InvalidValueError(NEEDS_MODEL)
        spill, self._spill_before_load = self._spill_before_load, None
        dispatcher = None if self._is_paused else self._dispatcher
        if transfer.needs_finish:
            self._begin(transfer, spill if spill and spill.id + 1 == transfer.id else None, dispatcher)
        elif transfer.kind == "spill":
            self._spill(transfer, dispatcher)
        elif transfer.kind == "touch":
            self._host.index.touch(transfer.keys)
            if dispatcher is not None:
                dispatcher.touch(transfer)
        else:
            self._tally.add("deleted_blocks", self._host.index.drop(tags := set(transfer.tags[0])))
            if self._dispatcher is not None and transfer.kind == "drop":
                self._dispatcher.drop(tags)

    def poll(self, wait: bool = False) -> dict[int, list[bool]]:
        """The transfers that have ended since the last call: for each id, what to pass to `Transfers.finish`.

        The worker does not touch their blocks again. With `wait`, if any transfer is under way, it blocks until one
        ends, which the time-out bounds.
        """
        self._check_process()
        ending, reported = self._ending, []
        running = [event for _, event in ending.values() if event is not None and not event.query()]
        if wait and running and len(running) == len(ending):
            running[0].synchronize()
        elif wait and not ending and self._num_dispatched and not self._is_closed:
            reported.append(self._results.get())
        with suppress(Empty):
            while not self._results.empty():
                reported.append(self._results.get_nowait())
        self._num_dispatched -= len(reported)
        ended = [number for number, (_, event) in ending.items() if event is None or event.query()]
        return {number: ending.pop(number)[0] for number in ended} | dict(reported)

    def host_changes(self) -> dict[bytes, bool]:
        """The keys that have entered host memory (`True`) or left it since the last call, for `report_host`."""
        return self._host.index.take_changes()

    def flush(self) -> bool:
        """Wait until the store has carried out the saves and drops submitted so far.

        Returns False if it fails meanwhile or makes no progress for the time-out, or if a save since the last flush
        did not reach it.
        """
        self._check_process()
        if self._is_closed or self._dispatcher is None:
            return not self.stats().pending_drops
        self._dispatcher.catch_up()
        return self._dispatcher.writer.flush()

    def close(self) -> None:
        """Flush, stop the threads and free the host tier. Nothing touches the pool afterwards. Safe to call twice."""
        if self._is_closed:
            return
        self.flush()
        self._is_closed = True
        self._host.release()
        if (dispatcher := self._dispatcher) is not None and self._store is not None:
            may_be_stuck = dispatcher.writer.is_busy or not dispatcher.reader.is_available
            dispatcher.stop()
            dispatcher.thread.join()
            for thread in () if may_be_stuck else (dispatcher.reader.thread, dispatcher.writer.thread):
                thread.join(self._timeout)
            self._store.close()
            if self.stats().pending_drops:
                logger.error("%s still holds invalidated entries: invalidate them again", self._store.name)

    def stats(self) -> TierStats:
        """A snapshot of the counters. Safe on any thread."""
        dispatcher, (counts, faults) = self._dispatcher, self._tally.snapshot()
        return TierStats(
            host_blocks=self._host.index.capacity,
            host_used_blocks=len(self._host.index),
            queued_bytes=0 if dispatcher is None else dispatcher.writer.queued_bytes,
            pending_drops=0 if dispatcher is None else dispatcher.writer.pending_drops,
            store_available=dispatcher is not None and dispatcher.reader.is_available,
            faults=faults,
            **counts,
        )

    def __enter__(self) -> TierWorker:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_process(self) -> None:
        check_process(self._process, "a tier, or an engine that has one,")

    def _begin(self, transfer: Transfer, spill: Transfer | None, dispatcher: Dispatcher | None) -> None:
        """Do the host tier's part, and pass the rest on. The transfer ends whatever is raised."""
        results, ready = [False] * len(transfer.keys), None
        try:
            if transfer.kind == "save":
                results, ready = self._host.save(transfer)
            elif transfer.kind == "load":
                results, ready = self._host.load(transfer, spill)
            else:
                results = [self._host.index.row_of(key) is not None for key in transfer.keys]
        except BaseException as error:
            self._ending[transfer.id] = results, None
            if not isinstance(error, Exception):
                raise
            self._tally.failed_copy(error)
            return
        is_save = transfer.kind == "save"
        if dispatcher is None or (all(results) and not is_save):
            self._tally.add("missed_blocks", 0 if is_save else results.count(False))
            self._ending[transfer.id] = results, ready
        else:
            self._num_dispatched += 1
            (dispatcher.save if is_save else dispatcher.fetch)(transfer, results, ready)

    def _spill(self, spill: Transfer, dispatcher: Dispatcher | None) -> None:
        try:
            if dispatcher is not None:
                dispatcher.spill(spill)
            if spill.precedes_load:
                self._spill_before_load = spill
            else:
                self._host.spill(spill)
        except Exception as error:
            self._tally.failed_copy(error)


def _read_shard(shard: tuple[int, int]) -> tuple[int, int]:
    if not isinstance(shard, (tuple, list)) or len(shard) != 2:
        raise InvalidTypeError(f"shard must be (rank, world_size), not {describe(shard)}")
    world_size = check_int("the shard's world_size", shard[1], 1)
    return check_int("the shard's rank", shard[0], 0, world_size - 1), world_size
