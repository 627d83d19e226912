"""What the pool tells its tiers.

Published blocks are *saved* at once, so that eviction never waits for a store. A tier does not see the pool's hits,
so it is told of them by a *touch*. A tier may still have lost a block by the time the pool evicts it, so a host can
ask for a *spill*: a last chance to copy it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain

import numpy as np

from prefixkv.core.cache.geometry import HOLE
from prefixkv.core.outside.ledger import Ledger
from prefixkv.core.outside.tier_keys import BlockNames, Named, name_entries, tag
from prefixkv.core.parts import Extension, Parts
from prefixkv.core.scheduling.state import SequenceState
from prefixkv.core.values.tokens import Ints, as_ints, as_numpy
from prefixkv.errors import InvalidValueError


class Saver(Extension):
    def __init__(self, parts: Parts, ledger: Ledger) -> None:
        self._parts = parts
        self._ledger = ledger
        self.names = BlockNames(parts.allocator.num_blocks)
        self.on_spill: Callable[[], None] | None = None
        self.on_drop: Callable[[], None] | None = None
        self.needs_model = False  # Whether a store outlives the process.
        self.stored_model: str | None = None  # While the store is paused, the model of the entries in it.
        self._has_spilled = False

    def save(self, state: SequenceState, column: int, entries: Ints) -> None:
        """`state` is publishing `entries`, from `column` on."""
        parts, groups = self._parts, self._parts.geometry.groups
        blocks = parts.geometry.present(entries)[:]
        if not blocks:
            return
        places = (as_numpy(entries) != HOLE).nonzero()[0] + column * groups
        keys, tags = name_entries(parts.model, parts.geometry, state, places.tolist())
        self.names.assign(blocks, keys, tags)
        if state.ticket.is_loader:
            return
        parts.allocator.hold(blocks)
        self._ledger.post("save", keys, tags, as_numpy(blocks), on_finish=lambda _: parts.allocator.release(blocks))
        # Parents should outlast these blocks in a tier. Touching them each time that the sequence has grown by
        # about an eighth keeps the cost per block constant.
        shift = max(0, column.bit_length() - 4)
        if column and column >> shift != (column + len(entries) // groups) >> shift:
            self.touch(self.names.of(state.table[: column * groups]))

    def touch(self, named: Named) -> None:
        if named.keys:
            self._ledger.post("touch", named.keys, named.tags)

    def spill(self) -> None:
        if self.names.departed:
            blocks, *lists = zip(*reversed(self.names.departed))  # Children were evicted first.
            keys, tags, reused = (list(chain.from_iterable(each)) for each in lists)
            self._ledger.post("spill", keys, tags, np.concatenate(blocks), reused)
            self.names.departed.clear()
            self._has_spilled = True

    def forget_keys(self) -> None:
        for state in self._parts.rows.states.values():
            state.tier_keys.clear()

    def planned(self) -> None:
        self.spill()
        has_spilled, self._has_spilled = self._has_spilled, False
        if has_spilled and self.on_spill is not None:
            self.on_spill()

    def invalidated(self, names: list[tuple[str, str | bytes | int]]) -> None:
        self._drop(names, everywhere=True)

    def check_model(self, model: str) -> None:
        if self.needs_model and not model:
            raise InvalidValueError("a store is attached, so model must name the weights and cannot be empty")

    def cleared(self, renamed: bool) -> None:
        # Under a new identity the old entries cannot be hit, and other processes may still serve the old weights.
        self._drop([("model", None)], everywhere=not renamed)
        self.forget_keys()

    def held(self) -> list[Ints]:
        return [as_ints(each.blocks) for each, _ in self._ledger.awaited.values() if each.kind == "save"]

    def _drop(self, names: Sequence[tuple[str, str | bytes | int | None]], everywhere: bool) -> None:
        models = [self._parts.model] if self.stored_model is None else [self._parts.model, self.stored_model]
        tags = tuple(tag(model, kind, name) for model in models for kind, name in names)
        if self.names.departed:
            self.names.departed.clear()  # These were invalidated, not evicted.
        self._ledger.post("drop" if everywhere else "forget", [], [tags])
        if self.on_drop is not None:
            self.on_drop()
