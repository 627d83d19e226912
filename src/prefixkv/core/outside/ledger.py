"""The transfers that have been asked for, and those that the manager still waits on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from prefixkv.core.outside.tier_keys import Tags

Kind = Literal["save", "lookup", "load", "touch", "spill", "drop", "forget"]
OnFinish = Callable[[NDArray[np.bool_]], None]  # It is given the result for each key.


@dataclass(frozen=True, slots=True, eq=False)
class Transfer:
    """One piece of work for the tiers. Picklable, so that every rank can be given the same."""

    id: int
    """What to pass to `Transfers.finish`."""
    kind: Kind
    """What to do: `save` or `spill` the blocks under their keys, `lookup` which keys are stored, `load` them into the
    blocks, `touch` them as used, `drop` every entry that has a tag in `tags[0]`, or `forget` those in tiers that end
    with the process."""
    keys: list[bytes]
    """A SHA-256 for each block, over model, adapter, salt, tokens, media, block size and group. Parents come first."""
    blocks: NDArray[np.int32]
    """For a save, a load or a spill, the block of each key. Only the first two hold them, until `finish`."""
    tags: Tags
    """For each key, opaque names of what `invalidate` and `clear` can delete it by. The model's is first."""
    reused: list[bool] = field(default_factory=list)
    """For a spill, whether each block is worth writing to a store that lacks it: it was hit, or never saved."""
    parent: bytes | None = None
    """For a save, the key of the block that the first follows. If a tier lost that, these are of no use to it."""
    is_repeat: bool = False
    """Whether a save offers a whole chain again, since some of it was refused. Only that part needs storing."""
    precedes_load: bool = False
    """Whether a spill makes room for the load that comes next, so that a full tier can exchange the two."""

    @property
    def needs_finish(self) -> bool:
        """Whether the manager waits for its end: true of a save, a lookup and a load."""
        return self.kind in ("save", "lookup", "load")


class Ledger:
    def __init__(self) -> None:
        self.queue: list[Transfer] = []
        self.awaited: dict[int, tuple[Transfer, OnFinish]] = {}
        self.num_awaited = {"save": 0, "lookup": 0, "load": 0}
        self._ids = count()

    def post(
        self,
        kind: Kind,
        keys: list[bytes],
        tags: Tags,
        blocks: Any = (),
        on_finish: OnFinish | None = None,
        **more: Any,
    ) -> None:
        transfer = Transfer(next(self._ids), kind, keys, np.array(blocks, np.int32), tags, **more)
        self.queue.append(transfer)
        if on_finish is not None:
            self.awaited[transfer.id] = transfer, on_finish
            self.num_awaited[kind] += 1

    def finish(self, transfer_id: int, results: NDArray[np.bool_]) -> None:
        transfer, on_finish = self.awaited.pop(transfer_id)
        self.num_awaited[transfer.kind] -= 1
        on_finish(results)
