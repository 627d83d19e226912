"""The rules of `plan(preempt=True)`: when to wait instead, whom to preempt, and when a victim may come back."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from prefixkv.core.cache.geometry import Geometry
from prefixkv.core.cache.index import Index
from prefixkv.core.scheduling.flight import Pipeline
from prefixkv.core.values.tokens import Ints

# More would spare some recomputing, but leave the batch smaller for longer.
_HEADROOM_TOKENS = 4


def choose_victim(index: Index, lengths: NDArray[np.int64], first: int, short: int) -> int | None:
    """The place of the last sequence from `first` on that holds blocks, given how many tokens each has in blocks.

    `None` if all of those together hold too few to make up for the `short` blocks.
    """
    geometry, later = index.geometry, lengths[first:]
    holders = later.nonzero()[0]
    # A partial hit takes a column more than its sequence needs, and can be given up.
    columns = _count_columns(geometry, later) + index.partial_hits
    return first + holders.item(-1) if len(holders) and columns * geometry.groups >= short else None


def count_headroom(geometry: Geometry, lengths: NDArray[np.int64]) -> int:
    """The blocks that sequences of these lengths take in their next few decode steps. 0 is one that holds none.

    A victim is let in again only if they are left, or it would be the next victim at once.
    """
    lengths = lengths[lengths > 0]
    return (_count_columns(geometry, lengths + _HEADROOM_TOKENS) - _count_columns(geometry, lengths)) * geometry.groups


def count_returning(index: Index, pipeline: Pipeline, in_transfers: list[Ints], tail: Ints | None) -> int:
    """The blocks that nothing will hold once the open steps have committed and the transfers have ended.

    If that leaves a sequence alone with its shared `tail`, it can write there, which is as good as a block for a copy.
    """
    if not pipeline.flights and not in_transfers:
        return 0
    holds = [*in_transfers, *_released_at_commit(index.geometry, pipeline)]
    if tail is not None and not index.allocator.any_indexed(tail):
        holds.append(tail)
    return index.allocator.count_held_only_by([index.geometry.present(blocks) for blocks in holds])


def _released_at_commit(geometry: Geometry, pipeline: Pipeline) -> Iterator[Ints]:
    for _, state, blocks in pipeline.deferred:
        yield state.table if blocks is None else blocks
    for flight in pipeline.flights:
        yield from (swap.sources for swap in flight.swaps.values())
    if geometry.windowed:
        for state in dict.fromkeys(state for flight in pipeline.flights for state, _ in flight.ranges()):
            for group, window in geometry.windowed if not state.closed else ():
                first, last = (geometry.first_column(window, at) for at in (state.slid, state.planned))
                yield state.table[first * geometry.groups + group : last * geometry.groups : geometry.groups]


def _count_columns(geometry: Geometry, lengths: NDArray[np.int64]) -> int:
    return -int((-lengths // geometry.block_size).sum())
