"""The few query heads of one token against keys that are read in place. Memory bandwidth bounds this.

The inner loops are unrolled while their IR is built, so that every sum stays in a register. Queries and sums are
`[chunks, HEADS, CHUNK]`, and each head has SPLIT scores.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils

from prefixkv.attention._cpu.abi import AHEAD, CHUNK, DECODE_TILE, HEADS, LANES, SPLIT
from prefixkv.attention._cpu.formats import each_chunk, item_size, load_chunk, load_operands, multiply_add
from prefixkv.attention._cpu.records import entry_at
from prefixkv.attention._cpu.simd import (
    CACHE_LINE,
    FLOATS,
    I64,
    LONGS,
    constant,
    emit_fma,
    emit_item,
    emit_load,
    emit_prefetch,
    emit_splat,
    emit_store,
    emit_variable,
    floats,
    jit,
    longs,
    primitive,
    round_up,
    shuffle,
    skip,
    splat,
    store,
    total,
)
from prefixkv.attention._cpu.softmax import adjust_scores, exponentiate, load_query, locate, store_result

_ADDRESS_BYTES = 8 * (2 * SPLIT + AHEAD)


def _for_each_count(b: Any, heads: Any, emit: Callable[[int], None]) -> None:
    for count in range(1, HEADS + 1):
        with b.if_then(b.icmp_signed(">=" if count == HEADS else "==", heads, I64(count))):
            emit(count)


def _four_totals(b: Any, vectors: list[Any]) -> Any:
    """The sum of each of four vectors' lanes. The shuffles stay within 128 bits, where they are cheapest."""

    def fold(x: Any, y: Any) -> Any:
        even = [first + lane for first in range(0, LANES, 4) for lane in (0, 2, LANES, LANES + 2)]
        return b.fadd(shuffle(b, x, y, even), shuffle(b, x, y, [lane + 1 for lane in even]))

    sums = fold(fold(*vectors[:2]), fold(*vectors[2:]))
    while (half := sums.type.count // 2) >= 4:
        sums = b.fadd(*(shuffle(b, sums, sums, list(range(first, first + half))) for first in (0, half)))
    return sums


def _prefetcher(b: Any, tag: Any, rows: Any, dim: Any) -> Callable[[], None]:
    """Each call requests two more chunks of the rows AHEAD, in address order. Any other order is much slower."""
    size = item_size(tag)
    row_bytes = b.mul(b.and_(b.add(dim, I64(CHUNK - 1)), I64(-CHUNK)), I64(size))
    row, offset = emit_variable(b, I64(AHEAD)), emit_variable(b, I64(0))

    def advance() -> None:
        i, at = b.load(row), b.load(offset)
        for line in range(0, 2 * CHUNK * size, CACHE_LINE):
            emit_prefetch(b, b.add(emit_item(b, rows, i), b.add(at, I64(line))))
        at = b.add(at, I64(2 * CHUNK * size))
        wrapped = b.icmp_signed(">=", at, row_bytes)
        b.store(b.add(i, b.zext(wrapped, I64)), row)
        b.store(b.select(wrapped, b.sub(at, row_bytes), at), offset)

    return advance


@primitive(types.void, None, types.int64, LONGS, types.int64, FLOATS, types.float32, FLOATS)
def _score_tile(b: Any, tag: Any, heads: Any, rows: Any, dim: Any, q: Any, scale: Any, scores: Any) -> None:
    """`scores[h, t] = q[h] . rows[t] * scale` for DECODE_TILE keys and up to HEADS heads."""

    def emit(count: int) -> None:
        keys, prefetch = 2 if count > 2 else 4, _prefetcher(b, tag, rows, dim)
        with cgutils.for_range_slice(b, I64(0), I64(DECODE_TILE), I64(keys)) as (first, _):
            now = [emit_item(b, rows, first, key) for key in range(keys)]
            sums = [emit_variable(b, constant(0.0)) for _ in range(count * keys)]
            with each_chunk(b, dim) as (number, start):
                packed = b.gep(q, [b.mul(number, I64(HEADS * CHUNK))])
                for _ in range(keys // 2):
                    prefetch()
                chunks = [load_operands(b, tag, address, start) for address in now]
                for part, head in product(range(len(chunks[0])), range(count)):
                    query = emit_load(b, packed, I64(head * CHUNK + part * LANES))
                    for variable, chunk in zip(sums[head * keys :], chunks):
                        b.store(multiply_add(b, tag, query, chunk[part], b.load(variable)), variable)
            scales = emit_splat(b, scale)
            for done in range(0, len(sums), 4):
                four = [b.load(variable) for variable in sums[done : done + 4]]
                totals = b.fmul(_four_totals(b, (four * 2)[:4]), shuffle(b, scales, scales, [0] * 4))
                for lane in range(0, len(four), keys):
                    run = shuffle(b, totals, totals, list(range(lane, lane + keys)))
                    emit_store(b, scores, b.add(first, I64((done + lane) // keys * SPLIT)), run)

    _for_each_count(b, heads, emit)


@primitive(types.void, None, types.int64, LONGS, types.int64, FLOATS, FLOATS)
def _sum_tile(b: Any, tag: Any, heads: Any, rows: Any, dim: Any, weights: Any, sums: Any) -> None:
    """`sums[h] += weights[h, t] * rows[t]` over DECODE_TILE values."""

    def emit(count: int) -> None:
        prefetch = _prefetcher(b, tag, rows, dim)
        with each_chunk(b, dim) as (number, start):
            packed = b.gep(sums, [b.mul(number, I64(HEADS * CHUNK))])
            running = [emit_variable(b, emit_load(b, packed, I64(i * LANES))) for i in range(2 * count)]
            with cgutils.for_range_slice(b, I64(0), I64(DECODE_TILE), I64(4)) as (first, _):
                for key in range(4):
                    if key % 2 == 0:
                        prefetch()
                    chunk = load_chunk(b, tag, emit_item(b, rows, first, key), start)
                    for head in range(count):
                        weight = emit_splat(b, emit_item(b, weights, first, head * SPLIT + key))
                        for variable, half in zip(running[2 * head :], chunk):
                            b.store(emit_fma(b, weight, half, b.load(variable)), variable)
            for i, variable in enumerate(running):
                emit_store(b, packed, I64(i * LANES), b.load(variable))

    _for_each_count(b, heads, emit)


def scratch_bytes(group: int, dim: int, v_dim: int) -> int:
    lines = -(-group // HEADS) * HEADS
    return _ADDRESS_BYTES + 4 * lines * (SPLIT + (-(-dim // CHUNK) - (-v_dim // CHUNK)) * CHUNK + LANES)


@jit
def attend_token(call: Any, tag: Any, task: Any, kv_head: int, scratch: int) -> None:
    group, dim, v_dim = call.shape.group, round_up(call.shape.dim, CHUNK), round_up(call.shape.v_dim, CHUNK)
    entry, count = entry_at(call, task.first_entry), task.end_key - task.first_key
    padded, lines, scale = round_up(count, DECODE_TILE), round_up(group, HEADS), np.float32(call.factors.scale)
    # The values' addresses follow the keys', so prefetching runs on from one into the other.
    keys, values = scratch, scratch + 8 * padded
    scores = floats(scratch + _ADDRESS_BYTES)
    q = skip(scores, lines * SPLIT)
    sums = skip(q, lines * dim)
    row_max = skip(sums, lines * v_dim)
    row_sum = skip(row_max, lines)

    locate(call, call.k, task, kv_head, task.first_key, padded, longs(keys))
    locate(call, call.v, task, kv_head, task.first_key, padded + AHEAD, longs(values))
    for h in range(group):
        packed = skip(q, (h - h % HEADS) * dim + h % HEADS * CHUNK)
        load_query(call, tag, entry.row, kv_head * group + h, packed, HEADS * CHUNK)
    for t in range(0, padded, DECODE_TILE):
        for h in range(0, group, HEADS):
            own = skip(scores, h * SPLIT + t)
            _score_tile(tag, group - h, longs(keys + 8 * t), call.shape.dim, skip(q, h * dim), scale, own)
    chunks = round_up(count, CHUNK) // CHUNK
    for h in range(group):
        own = skip(scores, h * SPLIT)
        row_max[h] = adjust_scores(call, entry, kv_head * group + h, own, CHUNK, task.first_key, chunks)
        row_sum[h] = total(exponentiate(np.float32(0), own, CHUNK, chunks, row_max[h], splat(0)))
    for i in range(0, lines * v_dim, LANES):
        store(sums, i, splat(0))
    for t in range(0, padded, DECODE_TILE):
        for h in range(0, group, HEADS):
            weights = skip(scores, h * SPLIT + t)
            _sum_tile(tag, group - h, longs(values + 8 * t), call.shape.v_dim, weights, skip(sums, h * v_dim))
    for h in range(group):
        packed = skip(sums, (h - h % HEADS) * v_dim + h % HEADS * CHUNK)
        store_result(call, tag, entry, kv_head * group + h, packed, HEADS * CHUNK, row_max[h], row_sum[h], scores)
