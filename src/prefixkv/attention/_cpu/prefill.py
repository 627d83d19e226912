"""Many query rows against the same keys, as matrix products with an online softmax. Arithmetic bounds this.

A row is one query head of one token. Tiles start at multiples of PREFILL_TILE, and a key that a row does not see
adds an exact zero. So the bits of a row whose keys are all in one task depend on nothing else in that task.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from prefixkv.attention._cpu.abi import CHUNK, LANES, PREFILL_TILE, STRIP
from prefixkv.attention._cpu.matmul import BLOCK, pack_keys, pack_values, right_offset, score_block, sum_block
from prefixkv.attention._cpu.records import entry_at
from prefixkv.attention._cpu.simd import (
    address_of,
    exp2,
    floats,
    inlined,
    jit,
    load,
    longs,
    maximum,
    prefetch,
    round_up,
    skip,
    splat,
    store,
    total,
)
from prefixkv.attention._cpu.softmax import FLOOR, adjust_scores, exponentiate, load_query, locate, store_result

_TILE_CHUNKS = PREFILL_TILE // CHUNK
_AHEAD = 2  # tokens
# What a strip keeps, in floats: four vectors with a lane per row, a vector per row, and its blocks of scores.
_SEEN, _ROW_MAX, _TILE_MAX, _DECAY, _LANE_SUMS = range(0, 5 * LANES, LANES)
_SCORES = _LANE_SUMS + STRIP * LANES
_Q = _SCORES + _TILE_CHUNKS * BLOCK  # then the blocks of its queries, and those of its sums


class _Strips(NamedTuple):
    """A task's rows in scratch memory."""

    memory: Any
    size: int  # of one strip
    sums_at: int
    rows: int
    number: int


def scratch_bytes(rows: int, dim: int, v_dim: int) -> int:
    chunks, v_chunks = -(-dim // CHUNK), -(-v_dim // CHUNK)
    right = max(chunks, _TILE_CHUNKS) * CHUNK * CHUNK
    return 16 * PREFILL_TILE + 4 * (right + -(-rows // STRIP) * (_Q + (chunks + v_chunks) * BLOCK))


@jit
def _seen_chunks(strip: Any, tile: int) -> tuple[int, int]:
    """The chunks of the tile that starts at key `tile` in which some row of `strip` sees a key."""
    seen = longs(address_of(strip))
    return max(seen[0] - tile, 0) // CHUNK, round_up(min(seen[1] - tile, PREFILL_TILE), CHUNK) // CHUNK


@jit
def _prefetch_head(call: Any, rows: Any, task: Any, number: int, head: int, dim: int) -> None:
    """A task's tokens lie too far apart in `q` and `out` for the processor to foresee them."""
    if number < task.num_entries:
        address = rows.address + entry_at(call, task.first_entry + number).row * rows.stride_token
        prefetch(address + head * rows.stride_head, dim * (2 if call.shape.is_bf16 else 4))


@jit
def _start(call: Any, tag: Any, task: Any, kv_head: int, strips: _Strips) -> None:
    group = call.shape.group
    number = member = 0
    for s in range(strips.number):
        strip = skip(strips.memory, s * strips.size)
        for i in range(0, strips.size, LANES):
            store(strip, i, splat(0))
        first_key, end_key = task.end_key, task.first_key
        for row in range(min(STRIP, strips.rows - s * STRIP)):
            entry = entry_at(call, task.first_entry + number)
            first_key, end_key = min(first_key, entry.first_key), max(end_key, entry.end_key)
            _prefetch_head(call, call.q, task, number + _AHEAD, kv_head * group + member, call.shape.dim)
            load_query(call, tag, entry.row, kv_head * group + member, skip(strip, _Q + row * CHUNK), BLOCK)
            number, member = (number, member + 1) if member + 1 < group else (number + 1, 0)
        seen = longs(address_of(strip))
        seen[0], seen[1] = first_key, end_key
        store(strip, _ROW_MAX, splat(FLOOR))


@inlined
def _softmax_strip(
    call: Any, tag: Any, task: Any, kv_head: int, strips: _Strips, s: int, tile: int, first: int, end: int
) -> None:
    """One step of the online softmax, over chunks `[first, end)` of the tile."""
    strip, group, rows = skip(strips.memory, s * strips.size), call.shape.group, min(STRIP, strips.rows - s * STRIP)
    scores = skip(strip, _SCORES + first * BLOCK)
    number, member = divmod(s * STRIP, group)
    for row in range(rows):
        entry, head = entry_at(call, task.first_entry + number), kv_head * group + member
        own = skip(scores, row * CHUNK)
        strip[_TILE_MAX + row] = adjust_scores(call, entry, head, own, BLOCK, tile + first * CHUNK, end - first)
        number, member = (number, member + 1) if member + 1 < group else (number + 1, 0)
    row_max = maximum(load(strip, _TILE_MAX), load(strip, _ROW_MAX))
    store(strip, _DECAY, exp2(load(strip, _ROW_MAX) - row_max))
    store(strip, _ROW_MAX, row_max)
    for row in range(rows):
        sums = load(strip, _LANE_SUMS + row * LANES) * splat(strip[_DECAY + row])
        sums = exponentiate(tag, skip(scores, row * CHUNK), BLOCK, end - first, strip[_ROW_MAX + row], sums)
        store(strip, _LANE_SUMS + row * LANES, sums)


@jit
def _softmax_tile(call: Any, tag: Any, task: Any, kv_head: int, strips: _Strips, tile: int) -> None:
    for s in range(strips.number):
        first, end = _seen_chunks(skip(strips.memory, s * strips.size), tile)
        if end - first == _TILE_CHUNKS:  # with constants, the loops over chunks are unrolled
            _softmax_strip(call, tag, task, kv_head, strips, s, tile, 0, _TILE_CHUNKS)
        elif first < end:
            _softmax_strip(call, tag, task, kv_head, strips, s, tile, first, end)


@jit
def _score_tile(call: Any, tag: Any, task: Any, strips: _Strips, tile: int, keys: int, right: Any, ahead: int) -> None:
    """`keys` and `ahead` are where the addresses are: of the tile's keys, and of the values to prefetch."""
    dim, scale = call.shape.dim, np.float32(call.factors.scale)
    left, share = (0 if call.shape.is_latent else PREFILL_TILE), -(-CHUNK // strips.number)
    for chunk in range(_TILE_CHUNKS):
        if tile + chunk * CHUNK >= task.end_key or tile + (chunk + 1) * CHUNK <= task.first_key:
            continue
        pack_keys(tag, longs(keys + 8 * chunk * CHUNK), dim, right)
        for s in range(strips.number):
            strip = skip(strips.memory, s * strips.size)
            first, end = _seen_chunks(strip, tile)
            if first <= chunk < end:
                count, out = min(share, left), skip(strip, _SCORES + chunk * BLOCK)
                rows, fetched = strips.rows - s * STRIP, (longs(ahead), count, call.shape.v_dim)
                score_block(tag, rows, skip(strip, _Q), right, round_up(dim, CHUNK) // CHUNK, scale, out, fetched)
                left, ahead = left - count, ahead + 8 * count


@jit
def _sum_tile(call: Any, tag: Any, task: Any, strips: _Strips, tile: int, values: int, right: Any, ahead: int) -> None:
    """`values` and `ahead` are where the addresses are: of the tile's values, and of the keys to prefetch."""
    v_dim = call.shape.v_dim
    chunks, used = round_up(v_dim, CHUNK) // CHUNK, round_up(min(task.end_key - tile, PREFILL_TILE), CHUNK) // CHUNK
    left, share = (
        min(max(task.end_key - tile - PREFILL_TILE, 0), PREFILL_TILE),
        -(-PREFILL_TILE // (chunks * strips.number)),
    )
    for chunk in range(chunks):
        pack_values(tag, longs(values), used, min(chunk * CHUNK, v_dim - CHUNK), right)
        for s in range(strips.number):
            strip = skip(strips.memory, s * strips.size)
            first, end = _seen_chunks(strip, tile)
            if first < end:
                count, out = min(share, left), skip(strip, strips.sums_at + chunk * BLOCK)
                rows, fetched = strips.rows - s * STRIP, (longs(ahead), count, call.shape.dim)
                weights, packed = skip(strip, _SCORES + first * BLOCK), skip(right, right_offset(tag, first))
                sum_block(tag, rows, weights, packed, end - first, skip(strip, _DECAY), out, fetched)
                left, ahead = left - count, ahead + 8 * count


@jit
def attend_rows(call: Any, tag: Any, task: Any, kv_head: int, scratch: int) -> None:
    group, rows = call.shape.group, task.num_entries * call.shape.group
    dim, v_dim = round_up(call.shape.dim, CHUNK), round_up(call.shape.v_dim, CHUNK)
    keys, values, right = scratch, scratch + 8 * PREFILL_TILE, floats(scratch + 16 * PREFILL_TILE)
    sums_at = _Q + dim * STRIP
    memory = skip(right, max(dim, PREFILL_TILE) * CHUNK)
    strips = _Strips(memory, sums_at + v_dim * STRIP, sums_at, rows, round_up(rows, STRIP) // STRIP)

    _start(call, tag, task, kv_head, strips)
    first_tile = task.first_key - task.first_key % PREFILL_TILE
    locate(call, call.k, task, kv_head, first_tile, PREFILL_TILE, longs(keys))
    for tile in range(first_tile, task.end_key, PREFILL_TILE):
        locate(call, call.v, task, kv_head, tile, PREFILL_TILE, longs(values))
        _score_tile(call, tag, task, strips, tile, keys, right, values)
        _softmax_tile(call, tag, task, kv_head, strips, tile)
        if tile + PREFILL_TILE < task.end_key:
            locate(call, call.k, task, kv_head, tile + PREFILL_TILE, PREFILL_TILE, longs(keys))
        _sum_tile(call, tag, task, strips, tile, values, right, keys)

    for number in range(task.num_entries):
        for member in range(group):
            s, row = divmod(number * group + member, STRIP)
            strip, entry = skip(memory, s * strips.size), entry_at(call, task.first_entry + number)
            sums, row_sum = skip(strip, sums_at + row * CHUNK), total(load(strip, _LANE_SUMS + row * LANES))
            _prefetch_head(call, call.out, task, number + _AHEAD, kv_head * group + member, call.shape.v_dim)
            store_result(call, tag, entry, kv_head * group + member, sums, BLOCK, strip[_ROW_MAX + row], row_sum, right)
