"""`Transfers`: the manager's side of offloading. It says which blocks to move, and moves no data itself."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np

from prefixkv._checks import describe
from prefixkv.core.outside.fetching import TierFetcher
from prefixkv.core.outside.ledger import Ledger, Transfer
from prefixkv.core.outside.saving import Saver, TierClient
from prefixkv.core.parts import Parts
from prefixkv.errors import InvalidTypeError, InvalidValueError, StateError


class Transfers:
    """The queue between a manager and its tiers, from `BlockManager.transfers()`. For the manager's thread."""

    def __init__(self, parts: Parts, client: TierClient | None = None) -> None:
        self._parts = parts
        self._ledger = Ledger()
        self._saver = Saver(parts, self._ledger, client)
        parts.scheduler.fetcher = TierFetcher(parts, self._ledger, self._saver)
        parts.tree.listeners.insert(0, self._saver)

    @property
    def closed(self) -> bool:
        """Whether `close()` has been called."""
        return self._saver not in self._parts.tree.listeners

    @property
    def pending(self) -> int:
        """The transfers that have yet to be finished."""
        return len(self._ledger.awaited)

    def take(self) -> list[Transfer]:
        """The transfers that have arisen since the last call. Carry them out in this order."""
        taken, self._ledger.queue = self._ledger.queue, []
        return taken

    def finish(self, transfer_id: int, succeeded: Iterable[bool] | None = None) -> None:
        """End a transfer. For a lookup or a load, `succeeded` says for each key whether it was found or arrived.

        `None` means that none did. Every rank must make the same calls at the same points. Raises
        `InvalidValueError` for an unknown id or the wrong number of results.
        """
        if transfer_id not in self._ledger.awaited:
            raise InvalidValueError(f"transfer {transfer_id!r} is not open: finish those with needs_finish, once each")
        keys = self._ledger.awaited[transfer_id][0].keys
        results = np.zeros(len(keys), bool) if succeeded is None else np.array(list(succeeded), bool)
        if results.shape != (len(keys),):
            raise InvalidValueError(f"transfer {transfer_id} has {len(keys)} keys, not {len(results)}")
        self._ledger.finish(transfer_id, results)

    def enable_spills(self, notify: Callable[[], None] | None = None) -> None:
        """From now on, report evictions as spills. `notify` is called at the end of each `plan` that has one.

        A spill's blocks are not held: the step just planned overwrites them. So the host must `take` after each
        `plan`, and submit all of it before that step runs.
        """
        if notify is not None and not callable(notify):
            raise InvalidTypeError(f"notify must be a function of no arguments, not {describe(notify)}")
        self._saver.spills, self._saver.notify_of_spill = True, notify

    def close(self) -> None:
        """Turn offloading off. Safe to call twice. Raises `StateError` unless every transfer has been finished."""
        if self.pending:
            raise StateError(f"{self.pending} transfers are open: finish them before closing")
        if not self.closed:
            self._parts.scheduler.fetcher = self._saver.client = self._saver.notify_of_spill = None
            self._parts.tree.listeners.remove(self._saver)
