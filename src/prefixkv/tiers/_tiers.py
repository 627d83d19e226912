"""`Tiers`: joins a manager to a worker in the same process."""

from __future__ import annotations

import os
from collections import deque

from prefixkv._checks import check_type
from prefixkv.core.manager import BlockManager, attach_tiers
from prefixkv.core.outside.ledger import Transfer
from prefixkv.core.outside.spilling import TierClient
from prefixkv.errors import InvalidValueError
from prefixkv.pool import KVPool
from prefixkv.tiers._stats import TierStats
from prefixkv.tiers._worker import NEEDS_MODEL, QUEUE_BYTES, STORE_BYTES, TIMEOUT, TierWorker


class Tiers:
    """Keeps a manager's published blocks in host memory and in a store, and brings them back for later requests.

    Call `pump` once a step, on the manager's thread. A fault in a tier is a miss, and never raises. In a forked
    process every call but `stats` raises `StateError`. The options are those of `TierWorker`.

    Raises:
        InvalidTypeError, InvalidValueError: for an argument that cannot be used, a manager that does not suit the
            pool, or a store with a manager whose `model` is empty.
        StateError: if the manager has tiers already, or `prefix_cache=False`.
        MissingExtraError: for a URL, without the `redis` extra.
    """

    def __init__(
        self,
        manager: BlockManager,
        pool: KVPool,
        *,
        host_blocks: int = 0,
        store: str | os.PathLike[str] | None = None,
        store_bytes: int = STORE_BYTES,
        shard: tuple[int, int] = (0, 1),
        timeout: float = TIMEOUT,
        queue_bytes: int = QUEUE_BYTES,
    ) -> None:
        _check_pair(manager, pool)
        if store is not None and not manager.model:
            raise InvalidValueError(NEEDS_MODEL)
        self._manager = manager
        self._unsent: deque[Transfer] = deque()
        self._client = TierClient(self._hand_over, self._check_drop, self._note_abandoned_load)
        self._transfers = attach_tiers(manager, self._client)
        try:
            self._worker = TierWorker(
                pool,
                host_blocks=host_blocks,
                store=store,
                store_bytes=store_bytes,
                shard=shard,
                timeout=timeout,
                queue_bytes=queue_bytes,
            )
        except BaseException:
            self._transfers.close()
            raise
        self._worker._host.index.hears_of_spills = True

    def pump(self, wait: bool = False) -> int:
        """Start the manager's new transfers, finish those that have ended, and return how many had.

        Pass `wait=True` when a step ran nothing and has sequences waiting: if any transfer is under way, it blocks
        until one ends, which the time-out bounds.
        """
        self._hand_over()
        ended = self._worker.poll(wait)
        for transfer_id, results in ended.items():
            self._transfers.finish(transfer_id, results)
        return len(ended)

    def flush(self) -> bool:
        """Finish every transfer, and wait until the store has carried out the saves and drops so far.

        Returns False if it fails meanwhile or makes no progress for the time-out, or if a save since the last flush
        did not reach it.
        """
        self._settle()
        return self._worker.flush()

    def pause_store(self) -> None:
        """Stop saving to the store and loading from it, for KV that no other process could name. Host memory goes on.

        Call it before giving the manager a `model` that means something only in this process. Until `resume_store`,
        `invalidate` and `clear` also delete the stored entries of the `model` that the manager has now.
        """
        self._use_store(False)

    def resume_store(self) -> None:
        """Undo `pause_store`, once the manager's `model` names the weights again."""
        self._use_store(True)

    def close(self) -> None:
        """Flush, and stop the threads. The manager goes on without tiers. Safe to call twice."""
        self._settle()
        self._transfers.close()
        self._worker.close()

    def stats(self) -> TierStats:
        """A snapshot of the counters. Safe on any thread."""
        return self._worker.stats()

    def __enter__(self) -> Tiers:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _hand_over(self) -> None:
        """Ctrl-C can land while blocks are copied. The transfers behind it are kept, or they would never end."""
        self._worker._check_process()
        self._unsent += self._transfers.take()
        if self._unsent:
            while self._unsent:
                self._worker.submit(self._unsent.popleft())
            self._transfers.report_host(self._worker.host_changes())

    def _check_drop(self, model: str) -> None:
        self._worker._check_process()
        if not model and self._worker._store is not None:
            raise InvalidValueError("a store is attached, so model must name the weights and cannot be empty")

    def _use_store(self, uses_store: bool) -> None:
        self._hand_over()  # What has arisen so far is not affected.
        self._worker._is_paused = not uses_store
        self._client.stored_model = None if uses_store else self._manager.model

    def _note_abandoned_load(self) -> None:
        self._worker._tally.fault("abandoned", "a sequence was closed during its load")

    def _settle(self) -> None:
        while self.pump(wait=True):
            pass


def _check_pair(manager: BlockManager, pool: KVPool) -> None:
    check_type("manager", manager, BlockManager)
    check_type("pool", pool, KVPool)
    suits = (manager.block_size, manager.groups) == (pool.block_size, pool.groups)
    if pool.recurrent:
        suits &= manager.recurrent is not None and manager.recurrent.blocks == pool.recurrent.blocks
    if not suits or manager.num_blocks > pool.num_blocks:
        raise InvalidValueError(
            f"build the manager with pool.new_manager(), or with the pool's num_blocks={pool.num_blocks}, "
            f"block_size={pool.block_size}, groups={pool.groups} and recurrent={pool.recurrent}"
        )
