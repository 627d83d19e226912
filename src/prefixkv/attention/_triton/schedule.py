"""Tells each program of `attend` its work, from the lengths on the device, so that one CUDA graph serves all steps.

A pass has *items*: its sequences, or for shared prefixes the groups of them. An item's query rows are cut into tiles.
All keys of all tiles are then dealt evenly to the programs that the chip wants, so a long sequence's keys are split
many ways and a short one's not at all. Every program works this out for itself, 256 items at a time.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from prefixkv.attention._triton.arguments import Mask, Pass, Step, Tile
from prefixkv.attention._triton.common import loop, only_if
from prefixkv.core.scheduling import sharing

LENGTH, MEMBER, RANK, SIZE = (tl.constexpr(n) for n in (sharing.LENGTH, sharing.MEMBER, sharing.RANK, sharing.SIZE))
_ITEMS = tl.constexpr(256)


class Item(NamedTuple):
    sequence: tl.tensor  # whose block table is read
    first_token: tl.tensor
    queries: tl.tensor
    first_key: tl.tensor  # keys outside this range are left to another pass
    end_key: tl.tensor
    is_merged: tl.tensor  # whether another pass adds to its results


class Work(NamedTuple):
    item: tl.tensor
    tile: tl.tensor  # negative if there is no work
    split: tl.tensor
    splits: tl.tensor
    first_partial: tl.tensor


@triton.jit
def visible_keys(mask: Mask, position: tl.tensor, token: tl.tensor, used: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The first key that each row sees, and the end of them. `mask.Mask` derives the same on the host."""
    first_key = tl.maximum(position + 1 - mask.window, position - position % mask.chunk)
    until = tl.load(mask.visible_until + token, only_if(mask.has_visible_until, used), 0)
    return first_key, until + (position + 1) * (1 - mask.has_visible_until)


@triton.jit
def read_item(step: Step, plan: Pass, tile: Tile, index: tl.tensor) -> Item:
    """The rows after the last sequence count as one more, with no keys. What is not of this pass has no queries."""
    exists = index < step.sequences
    if tile.is_prefix:
        sequence = tl.load(step.shared + 4 * index + MEMBER, exists, 0)
        is_first = exists & (tl.load(step.shared + 4 * index + RANK, exists, 0) == 0)
        queries = tl.load(step.shared + 4 * index + SIZE, is_first, 0)
        length = tl.load(step.shared + 4 * sequence + LENGTH, is_first, 0)
        return Item(sequence, index, queries, 0 * index, length, is_first)
    else:  # noqa: RET505  (Triton would compile what follows a return)
        start = tl.load(step.query_start + index, index <= step.sequences, step.tokens)
        queries = tl.minimum(tl.load(step.query_start + index + 1, exists, step.tokens), step.tokens) - start
        queries = tl.where((queries >= plan.fewest_queries) & (queries <= plan.most_queries), queries, 0)
        shared = tl.load(step.shared + 4 * index + LENGTH, only_if(step.has_shared, exists), 0)
        shared = tl.where(queries == 1, shared, 0)
        return Item(index, start, queries, shared, tl.load(step.seq_lens + index, exists, 0), shared > 0)


@triton.jit
def _measure(step: Step, mask: Mask, tile: Tile, item: Item) -> tuple[tl.tensor, tl.tensor]:
    """An item's tiles, and about how many keys the last of them sees."""
    first_key, _ = visible_keys(mask, item.end_key - 1, item.first_token, item.queries < 0)
    keys = tl.maximum(item.end_key - tl.maximum(first_key, item.first_key), 0)
    return tl.cdiv(item.queries * step.group, tile.rows), keys


@triton.jit
def find_work(step: Step, mask: Mask, plan: Pass, tile: Tile, program: tl.tensor) -> Work:
    """At most `programs_wanted` programs belong to items that are split, which bounds the grid and the partials."""
    offsets = tl.arange(0, _ITEMS)
    all_keys = tl.zeros([_ITEMS], tl.int64)
    for first in loop(0, step.sequences + 1, _ITEMS):
        tiles, keys = _measure(step, mask, tile, read_item(step, plan, tile, first + offsets))
        all_keys += tiles.to(tl.int64) * keys
    share = tl.minimum(tl.cdiv(tl.sum(all_keys), plan.programs_wanted), 2**30).to(tl.int32)
    share = tl.maximum(share, plan.smallest_split)

    zero = tl.zeros([], tl.int32)
    index, done, done_partials = zero, zero, zero
    for first in loop(0, step.sequences + 1, _ITEMS):
        items = read_item(step, plan, tile, first + offsets)
        tiles, keys = _measure(step, mask, tile, items)
        splits = tl.maximum(keys // share, 1)
        is_before = only_if(tl.where(index == first, 1, 0), done + tl.cumsum(tiles * splits, 0) <= program)
        has_partials = is_before & ((splits > 1) | items.is_merged)
        done += tl.sum(tl.where(is_before, tiles * splits, 0))
        done_partials += tl.sum(tl.where(has_partials, items.queries * splits, 0))
        index += tl.sum(is_before.to(tl.int32))

    own_tiles, own_keys = _measure(step, mask, tile, read_item(step, plan, tile, index))
    own_splits = tl.maximum(own_keys // share, 1)
    # Later tiles see more keys, so they start first.
    number = own_tiles - 1 - (program - done) // own_splits
    return Work(index, number, (program - done) % own_splits, own_splits, plan.first_partial + done_partials)
