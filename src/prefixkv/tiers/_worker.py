"""`TierWorker`: the tiers of one pool, for a process that may have no manager."""

from __future__ import annotations

import os
import weakref
from contextlib import suppress
from queue import Empty

from prefixkv._checks import check_int, check_number, check_type, describe
from prefixkv.core.outside.ledger import Transfer
from prefixkv.core.outside.tier_keys import tag
from prefixkv.errors import InvalidTypeError, InvalidValueError, StateError
from prefixkv.pool import KVPool
from prefixkv.tiers._device import Device
from prefixkv.tiers._dispatcher import Dispatcher
from prefixkv.tiers._format import key_prefix, stored_size
from prefixkv.tiers._host import HostTier
from prefixkv.tiers._stats import Tally, TierStats, logger
from prefixkv.tiers._store import open_store

STORE_BYTES, QUEUE_BYTES, TIMEOUT = 16 * 2**30, 2**30, 5.0
NEEDS_MODEL = "a store outlives the process: give the manager a model= that names the weights"

_MAX_BYTES, _MAX_TIMEOUT = 2**62, 3600
_UNNAMED_MODEL = tag("", "model", None)


class TierWorker:
    """Carries out a manager's transfers on one pool, on background threads. One thread owns it.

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
        queue_bytes: the most KV that may wait to be written to the store. Saves beyond it are dropped.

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
        self._host = HostTier(device.allocate(host_blocks))
        self._num_blocks = pool.num_blocks
        self._unreported = 0
        self._dispatcher = Dispatcher(device, self._host, self._store, prefix, queue_bytes, self._timeout, self._tally)
        self._stop = weakref.finalize(self, self._dispatcher.stop)  # Or its threads would keep the pool alive.
        self._stop.atexit = False

    def submit(self, transfer: Transfer) -> None:
        """Start a transfer. Submit them in the order of `Transfers.take`, on the stream that runs the model.

        It returns at once, except that a spill first copies the blocks that the tiers lack, and a drop waits for
        earlier copies. Neither waits for the store.

        Raises:
            InvalidTypeError, InvalidValueError: unless it is a `Transfer` for a pool of this size and, with a store,
                from a manager that has a `model`.
            StateError: after `close`.
        """
        check_type("transfer", transfer, Transfer)
        if not self._stop.alive:
            raise StateError("the tier worker is closed")
        if len(transfer.blocks) and transfer.blocks.max() >= self._num_blocks:
            raise InvalidValueError(
                f"the transfer uses block {transfer.blocks.max()}: build its manager with this pool's "
                f"num_blocks={self._num_blocks}"
            )
        if self._store is not None and transfer.keys and transfer.tags[0][0] == _UNNAMED_MODEL:
            raise InvalidValueError(NEEDS_MODEL)
        self._unreported += transfer.needs_finish
        self._dispatcher.submit(transfer)

    def poll(self, wait: bool = False) -> dict[int, list[bool]]:
        """The transfers that have ended since the last call: for each id, what to pass to `Transfers.finish`.

        The worker does not touch their blocks again. With `wait`, if any transfer is under way, it blocks until one
        ends, which the time-out bounds.
        """
        results, ended = self._dispatcher.results, []
        if wait and self._unreported and self._stop.alive:
            ended.append(results.get())
        with suppress(Empty):
            while not results.empty():
                ended.append(results.get_nowait())
        self._unreported -= len(ended)
        return dict(ended)

    def flush(self) -> bool:
        """Wait until the store has carried out the saves and drops submitted so far.

        Returns False if it fails meanwhile, or makes no progress for the time-out.
        """
        if not self._stop.alive:
            return not self.stats().pending_drops
        self._dispatcher.catch_up()
        return self._dispatcher.writer is None or self._dispatcher.writer.flush()

    def close(self) -> None:
        """Flush, stop the threads and free the host tier. Nothing touches the pool afterwards. Safe to call twice."""
        if not self._stop.alive:
            return
        flushed, dispatcher = self.flush(), self._dispatcher
        self._stop()
        dispatcher.thread.join()
        self._host.release()
        if self._store is not None:
            for lane in (dispatcher.reader, dispatcher.writer):
                if lane is not None and flushed and self.stats().store_available:  # Or it may be stuck for good.
                    lane.thread.join(self._timeout)
            self._store.close()
            if self.stats().pending_drops:
                logger.error("%s still holds invalidated entries: invalidate them again", self._store.name)

    def stats(self) -> TierStats:
        """A snapshot of the counters. Safe on any thread."""
        reader, writer = self._dispatcher.reader, self._dispatcher.writer
        counts, faults = self._tally.snapshot()
        return TierStats(
            host_blocks=self._host.capacity,
            host_used_blocks=len(self._host),
            queued_bytes=0 if writer is None else writer.queued_bytes,
            pending_drops=0 if writer is None else writer.pending_drops,
            store_available=reader is not None and reader.is_available,
            faults=faults,
            **counts,
        )

    def __enter__(self) -> TierWorker:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _read_shard(shard: tuple[int, int]) -> tuple[int, int]:
    if not isinstance(shard, (tuple, list)) or len(shard) != 2:
        raise InvalidTypeError(f"shard must be (rank, world_size), not {describe(shard)}")
    world_size = check_int("the shard's world_size", shard[1], 1)
    return check_int("the shard's rank", shard[0], 0, world_size - 1), world_size
