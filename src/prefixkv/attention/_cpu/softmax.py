"""What decode and prefill share: finding keys, the steps of a row's softmax, and storing its result.

Scores are kept in units of log 2. A row of scores lies in chunks that are `stride` floats apart. A *partial* is one
head's result for some of its keys: `v_dim` sums of weighted values, then the `row_max` and `row_sum` of the weights.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from prefixkv.attention._cpu.abi import CHUNK, LANES
from prefixkv.attention._cpu.formats import pack_query, store_bf16, store_weights, unpack_sums
from prefixkv.attention._cpu.simd import (
    LOG2E,
    absolute,
    exp2,
    floats,
    fma,
    inlined,
    jit,
    lane_numbers,
    largest,
    load,
    longs,
    mask,
    maximum,
    skip,
    splat,
    store,
    tanh,
)

FLOOR = -3e38  # stands for minus infinity as a maximum, where the difference of two must not be NaN


@jit
def locate(call: Any, pages: Any, task: Any, head: int, first_key: int, count: int, addresses: Any) -> None:
    """List the addresses of `count` rows of `pages` from `first_key` on. One outside the task gets the nearest inside.

    Whole tiles can then be read without touching an unused slot, which may hold NaN.
    """
    table, size = longs(call.tables.address + 8 * task.sequence * call.tables.width), call.tables.block_size
    begin, end = max(task.first_key - first_key, 0), min(task.end_key - first_key, count)
    column, offset = divmod(first_key + begin, size)
    base, stride_block, stride_token = pages.address + head * pages.stride_head, pages.stride_block, pages.stride_token
    done = begin
    while done < end:
        page, run = base + table[column] * stride_block + offset * stride_token, min(size - offset, end - done)
        for i in range(run):
            addresses[done + i] = page + i * stride_token
        done, column, offset = done + run, column + 1, 0
    for i in range(begin):
        addresses[i] = addresses[begin]
    for i in range(end, count):
        addresses[i] = addresses[end - 1]


@jit
def load_query(call: Any, tag: Any, row: int, head: int, packed: Any, stride: int) -> None:
    address = call.q.address + row * call.q.stride_token + head * call.q.stride_head
    pack_query(tag, address, call.shape.is_bf16, call.shape.dim, packed, stride)


@inlined
def adjust_scores(call: Any, entry: Any, head: int, scores: Any, stride: int, first_key: int, chunks: int) -> float:
    """Cap, bias and mask one row's scaled products with the keys from `first_key` on. Returns their maximum."""
    is_masked = entry.first_key > first_key or entry.end_key < first_key + chunks * CHUNK
    if is_masked or call.factors.softcap or call.optional.slopes:
        _apply_options(call, entry, head, scores, stride, first_key, chunks)
    even = odd = splat(FLOOR)
    for chunk in range(chunks):
        even, odd = maximum(load(scores, chunk * stride), even), maximum(load(scores, chunk * stride + LANES), odd)
    row_max: float = largest(maximum(even, odd))
    return row_max


@jit
def _apply_options(call: Any, entry: Any, head: int, scores: Any, stride: int, first_key: int, chunks: int) -> None:
    softcap, slopes = call.factors.softcap, call.optional.slopes
    # Counted from `first_key`, so that floats hold them exactly.
    first, end, position = entry.first_key - first_key, entry.end_key - first_key, entry.position - first_key
    for i in range(2 * chunks):
        at, keys = (i >> 1) * stride + (i & 1) * LANES, lane_numbers(i * LANES)
        x = load(scores, at)
        if softcap:
            x = splat(softcap) * tanh(x)
        if slopes:
            x = fma(splat(floats(slopes)[head] * -LOG2E), absolute(keys - splat(position)), x)
        store(scores, at, mask(x, keys, splat(first), splat(end)))


@inlined
def exponentiate(tag: Any, scores: Any, stride: int, chunks: int, row_max: float, lane_sums: Any) -> Any:
    """Turn one row's scores into weights, in place. Returns `lane_sums` with the weights added."""
    shift = splat(row_max)
    for chunk in range(chunks):
        first, second = exp2(load(scores, chunk * stride) - shift), exp2(load(scores, chunk * stride + LANES) - shift)
        store_weights(tag, skip(scores, chunk * stride), first, second)
        lane_sums = lane_sums + (first + second)
    return lane_sums


@jit
def partial_size(v_dim: int) -> int:
    """In floats."""
    return (v_dim + 2 + LANES - 1) // LANES * LANES


@jit
def find_partial(call: Any, number: int, head: int) -> Any:
    shape = call.shape
    return skip(
        floats(call.memory.partials), (number * shape.kv_heads * shape.group + head) * partial_size(shape.v_dim)
    )


@jit
def store_result(
    call: Any, tag: Any, entry: Any, head: int, sums: Any, stride: int, row_max: float, row_sum: float, spare: Any
) -> None:
    """Store a task's result for one head of `entry`. `spare` has room for a partial."""
    v_dim = call.shape.v_dim
    partial = spare if entry.partial < 0 else find_partial(call, entry.partial, head)
    unpack_sums(tag, sums, stride, v_dim, partial)
    partial[v_dim], partial[v_dim + 1] = row_max, row_sum
    if entry.partial < 0:
        merge_partials(call, entry.row, head, partial, 1)


@jit
def merge_partials(call: Any, row: int, head: int, partials: Any, count: int) -> None:
    """Combine one head's partials and its sink into `out`. A row that saw no key is padding."""
    v_dim, heads = call.shape.v_dim, call.shape.kv_heads * call.shape.group
    stride = heads * partial_size(v_dim)
    row_max = np.float32(FLOOR)
    for n in range(count):
        row_max = max(row_max, partials[n * stride + v_dim])
    row_sum = np.float32(0)
    if call.optional.sinks and row_max > np.float32(FLOOR):
        sink = np.float32(floats(call.optional.sinks)[head] * LOG2E)
        row_max = max(row_max, sink)
        row_sum = largest(exp2(splat(sink - row_max)))
    for n in range(count):  # each partial's maximum gives way to its weight in the whole
        partial = skip(partials, n * stride + v_dim)
        partial[0] = np.float32(1) if partial[0] == row_max else largest(exp2(splat(partial[0] - row_max)))
        row_sum += partial[0] * partial[1]

    out, is_bf16 = call.out.address + row * call.out.stride_token + head * call.out.stride_head, call.shape.is_bf16
    factor = splat(np.float32(call.factors.v_scale) / row_sum if row_sum != 0 else np.float32(0))
    for i in range(0, v_dim, LANES):
        at, sums = min(i, v_dim - LANES), splat(0)
        for n in range(count):
            sums = fma(splat(partials[n * stride + v_dim]), load(partials, n * stride + at), sums)
        if is_bf16:
            store_bf16(out + 2 * at, sums * factor)
        else:
            store(floats(out), at, sums * factor)
    if call.optional.lse:
        floats(call.optional.lse)[row * heads + head] = row_max / LOG2E + math.log(row_sum)
