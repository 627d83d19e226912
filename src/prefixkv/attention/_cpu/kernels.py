"""The Numba kernels. They trust every address and index, which `_spans` has checked and `schedule` has copied.

Each entry point takes one record (see `abi`) and may run on many threads at once, which draw tasks from it.
Scores are kept in units of log 2.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from numba import types
from numba.core.registry import cpu_target

from prefixkv.attention._cpu import abi
from prefixkv.attention._cpu.abi import AHEAD, CHUNK, HEADS, LANES, PANEL, SPLIT, STRIP, TILE, WIDE_TILE
from prefixkv.attention._cpu.simd import (
    LOG2E,
    copy_bytes,
    exp2,
    floats,
    fma,
    lane_numbers,
    largest,
    load,
    longs,
    mask,
    maximum,
    primitive,
    skip,
    splat,
    store,
    take_ticket,
    tanh,
    total,
)
from prefixkv.attention._cpu.tiles import prefetch_row, score_strip, score_tile, weigh_strip, weigh_tile, widen_row

_TAGS: dict[torch.dtype, np.generic] = {
    torch.float32: np.float32(0),
    torch.float16: np.int16(0),
    torch.bfloat16: np.uint16(0),
    torch.float8_e4m3fn: np.int8(0),
    torch.float8_e5m2: np.uint8(0),
}
_FLOOR = -3e38  # stands for minus infinity as a maximum, where the difference of two must not be NaN

_Decorator = Callable[[Callable[..., Any]], Any]
_jit: _Decorator = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
# Each level of calls optimises everything beneath it again, so the outermost are inlined before they are compiled.
_inlined: _Decorator = numba.njit(inline="always")


def _view(record: np.dtype[np.void]) -> Any:
    kind = numba.from_dtype(record)
    as_pointer = cpu_target.target_context.get_value_type(kind)
    return primitive(kind, types.voidptr)(lambda b, call: b.bitcast(call, as_pointer))


_attend_record, _write_record = _view(abi.ATTEND), _view(abi.WRITE)


@_jit
def _round_up(n: int, step: int) -> int:
    return (n + step - 1) // step * step


@_jit
def _locate(a: Any, sequence: int, head: int, low: int, count: int, padded: int, k_rows: int, v_rows: int) -> None:
    """List the addresses of `count` keys and values from position `low`, then repeat the last up to `padded`.

    Whole tiles can then be read without touching an unused slot, which may hold NaN.
    """
    table, keys, values = longs(a.tables + 8 * sequence * a.width), longs(k_rows), longs(v_rows)
    column, offset = low // a.block_size, low % a.block_size
    k_token, v_token = a.k_token, a.v_token
    done = 0
    while done < count:
        k = a.k + table[column] * a.k_block + head * a.k_head + offset * k_token
        v = a.v + table[column] * a.v_block + head * a.v_head + offset * v_token
        run = min(a.block_size - offset, count - done)
        for i in range(done, done + run):
            keys[i], values[i] = k, v
            k, v = k + k_token, v + v_token
        done, column, offset = done + run, column + 1, 0
    for i in range(count, padded):
        keys[i], values[i] = keys[count - 1], values[count - 1]


@_jit
def _pack_query(a: Any, row: int, head: int, packed: Any, chunk_step: int, step: int) -> None:
    """Scale a query and put its elements in the order in which those of keys arrive."""
    q, order, scale = floats(a.q + row * a.q_token + head * a.q_head), longs(a.k_order), np.float32(a.scale)
    for chunk in range((a.dim + CHUNK - 1) // CHUNK):
        for lane in range(CHUNK):
            source = order[chunk * CHUNK + lane]
            packed[chunk * chunk_step + lane * step] = q[source] * scale if source >= 0 else np.float32(0)


@_jit
def _partial(a: Any, entry: int, head: int) -> Any:
    return skip(floats(a.partials), (entry * a.kv_heads * a.group + head) * (_round_up(a.v_dim, CHUNK) + LANES))


@_jit
def _weigh_scores(a: Any, scores: Any, count: int, distance: int, head: int) -> tuple[float, float]:
    """Turn one head's scores into weights, in place. The first key is `distance` before the query."""
    padded = _round_up(count, TILE)
    if a.softcap:
        cap = splat(a.softcap)
        for i in range(0, padded, LANES):
            store(scores, i, cap * tanh(load(scores, i)))
    if a.slopes:
        slope = splat(floats(a.slopes)[head] * LOG2E)
        for i in range(0, padded, LANES):
            store(scores, i, fma(slope, lane_numbers(i - distance), load(scores, i)))
    for i in range(count, padded):
        scores[i] = -np.inf
    tops = splat(_FLOOR)
    for i in range(0, padded, LANES):
        tops = maximum(load(scores, i), tops)
    top, sums = largest(tops), splat(0)
    for i in range(0, padded, LANES):
        weights = exp2(load(scores, i) - splat(top))
        store(scores, i, weights)
        sums = sums + weights
    return top, total(sums)


@_jit
def _attend_token(a: Any, task: Any, kv_head: int, scratch: int, tag: Any) -> None:
    """One token's query heads against at most SPLIT keys, read in place. Memory bandwidth bounds this."""
    group, dim, v_dim = a.group, _round_up(a.dim, CHUNK), _round_up(a.v_dim, CHUNK)
    entry = longs(a.entries + 8 * abi.ENTRY_FIELDS * task[abi.FIRST])
    count = task[abi.HIGH] - task[abi.LOW]
    padded, lines = _round_up(count, TILE), _round_up(group, HEADS)
    # The values' addresses follow the keys', so prefetching runs on from one into the other.
    k_rows, v_rows = scratch, scratch + 8 * padded
    scores = floats(scratch + 8 * (2 * SPLIT + AHEAD))
    q = skip(scores, lines * SPLIT)
    sums = skip(q, lines * dim)

    _locate(a, task[abi.SEQUENCE], kv_head, task[abi.LOW], count, padded, k_rows, v_rows)
    for i in range(padded, padded + AHEAD):
        longs(v_rows)[i] = longs(v_rows)[count - 1]
    for h in range(group):
        packed = skip(q, (h - h % HEADS) * dim + h % HEADS * CHUNK)
        _pack_query(a, entry[abi.ROW], kv_head * group + h, packed, HEADS * CHUNK, 1)
    for t in range(0, padded, TILE):
        for h in range(0, group, HEADS):
            score_tile(tag, group - h, longs(k_rows + 8 * t), a.dim, skip(q, h * dim), skip(scores, h * SPLIT + t))
    for h in range(group):
        head = kv_head * group + h
        partial = _partial(a, task[abi.FIRST], head)
        distance = entry[abi.POSITION] - task[abi.LOW]
        partial[v_dim], partial[v_dim + 1] = _weigh_scores(a, skip(scores, h * SPLIT), count, distance, head)
    for i in range(0, lines * v_dim, LANES):
        store(sums, i, splat(0))
    for t in range(0, padded, TILE):
        for h in range(0, group, HEADS):
            weights = skip(scores, h * SPLIT + t)
            weigh_tile(tag, group - h, longs(v_rows + 8 * t), a.v_dim, weights, skip(sums, h * v_dim))
    for h in range(group):
        partial = _partial(a, task[abi.FIRST], kv_head * group + h)
        packed = skip(sums, (h - h % HEADS) * v_dim + h % HEADS * CHUNK)
        for i in range(0, v_dim, LANES):
            store(partial, i, load(packed, (i - i % CHUNK) * HEADS + i % CHUNK))


# What a panel keeps for each of its rows. A row's lead is its position less that of the task's first row.
_TOP, _WEIGHT, _DECAY, _LEAD, _SLOPE, _STATE = range(0, 6 * PANEL, PANEL)


@_jit
def _weigh_panel(a: Any, scores: Any, count: int, distance: int, masked: bool, state: Any) -> None:
    """One step of the online softmax. The first key is `distance` before the task's first row."""
    cap, window = splat(a.softcap), splat(a.window)
    for half in range(0, PANEL, LANES):
        if a.softcap:
            for i in range(half, count * PANEL, PANEL):
                store(scores, i, cap * tanh(load(scores, i)))
        if masked or a.slopes:
            lead, slope = load(state, _LEAD + half), load(state, _SLOPE + half)
            for t in range(count):
                gap = lead + splat(distance - t)
                store(scores, t * PANEL + half, mask(load(scores, t * PANEL + half) - slope * gap, gap, window))
        before = top = load(state, _TOP + half)
        for i in range(half, count * PANEL, PANEL):
            top = maximum(load(scores, i), top)
        decay = exp2(before - top)
        weight = load(state, _WEIGHT + half) * decay
        for i in range(half, count * PANEL, PANEL):
            weights = exp2(load(scores, i) - top)
            store(scores, i, weights)
            weight = weight + weights
        store(state, _TOP + half, top)
        store(state, _WEIGHT + half, weight)
        store(state, _DECAY + half, decay)
    for i in range(0, PANEL, LANES):  # the key that makes the count even
        store(scores, count * PANEL + i, splat(0))


@_jit
def _attend_tokens(a: Any, task: Any, kv_head: int, scratch: int, tag: Any) -> None:
    """Several tokens' query heads against the same keys, as matrix products. Arithmetic bounds this."""
    group, dim, v_dim = a.group, _round_up(a.dim, CHUNK), _round_up(a.v_dim, CHUNK)
    entries = longs(a.entries + 8 * abi.ENTRY_FIELDS * task[abi.FIRST])
    rows = task[abi.COUNT] * group
    k_rows, v_rows = scratch, scratch + 16 * WIDE_TILE
    scores = floats(v_rows + 16 * WIDE_TILE)
    keys = skip(scores, (WIDE_TILE + 1) * PANEL)
    values = skip(keys, WIDE_TILE * dim)
    v_stride = v_dim + CHUNK  # room for the last strip, and no power of two, whose rows would share cache sets
    panels = skip(values, WIDE_TILE * v_stride)
    # A panel is its state, then its queries [dim, PANEL], then its sums [v_stride, PANEL].
    q_at, sums_at, size = _STATE, _STATE + dim * PANEL, _STATE + (dim + v_stride) * PANEL
    num_panels = _round_up(rows, PANEL) // PANEL

    for i in range(0, WIDE_TILE * v_stride + num_panels * size, LANES):
        store(values, i, splat(0))
    anchor = earliest = latest = entries[abi.POSITION]
    for r in range(rows):
        entry, head = r // group * abi.ENTRY_FIELDS, kv_head * group + r % group
        lane, position = skip(panels, r // PANEL * size + r % PANEL), entries[entry + abi.POSITION]
        earliest, latest = min(earliest, position), max(latest, position)
        lane[_TOP], lane[_LEAD] = _FLOOR, position - anchor
        lane[_SLOPE] = floats(a.slopes)[head] * LOG2E if a.slopes else 0.0
        _pack_query(a, entries[entry + abi.ROW], head, skip(lane, q_at), CHUNK * PANEL, PANEL)

    for low in range(task[abi.LOW], task[abi.HIGH], WIDE_TILE):
        count = min(WIDE_TILE, task[abi.HIGH] - low)
        known = min(2 * WIDE_TILE, task[abi.HIGH] - low)
        _locate(a, task[abi.SEQUENCE], kv_head, low, known, 2 * WIDE_TILE, k_rows, v_rows)
        for t in range(_round_up(count, STRIP)):
            widen_row(tag, longs(k_rows)[t], a.dim, skip(keys, t * dim))
            widen_row(tag, longs(v_rows)[t], a.v_dim, skip(values, t * v_stride))
        masked = low + count - 1 > earliest or latest - low >= a.window
        fetched = WIDE_TILE
        for p in range(num_panels):
            panel = skip(panels, p * size)
            for t in range(0, count, STRIP):
                # The next tile is requested a little at a time, so that it arrives during the arithmetic.
                while fetched < known and (fetched - WIDE_TILE) * num_panels < p * WIDE_TILE + t + STRIP:
                    prefetch_row(tag, longs(k_rows)[fetched], a.dim)
                    prefetch_row(tag, longs(v_rows)[fetched], a.v_dim)
                    fetched += 1
                score_strip(skip(keys, t * dim), dim, skip(panel, q_at), skip(scores, t * PANEL))
            _weigh_panel(a, scores, count, anchor - low, masked, panel)
            for i in range(0, v_dim, STRIP):
                sums = skip(panel, sums_at + i * PANEL)
                weigh_strip(skip(values, i), v_stride, count + count % 2, scores, skip(panel, _DECAY), sums)

    for r in range(rows):
        lane = skip(panels, r // PANEL * size + r % PANEL)
        partial = _partial(a, task[abi.FIRST] + r // group, kv_head * group + r % group)
        for i in range(v_dim):
            partial[i] = lane[sums_at + i * PANEL]
        partial[v_dim], partial[v_dim + 1] = lane[_TOP], lane[_WEIGHT]


def scratch_bytes(group: int, tokens: int, dim: int, v_dim: int) -> int:
    """What a thread needs for tasks of up to `tokens` tokens: the larger of the two layouts above."""
    dims = dim + v_dim + 3 * CHUNK
    one = 8 * (2 * SPLIT + AHEAD) + 4 * (group + HEADS) * (SPLIT + dims)
    panels = -(-tokens * group // PANEL)
    many = 32 * WIDE_TILE + 4 * ((WIDE_TILE + 1) * (PANEL + dims) + panels * (_STATE + dims * PANEL))
    return -(-max(one, many if tokens > 1 else 0) // 64) * 64


@_inlined
def _attend(call: Any, tag: Any) -> None:
    a = _attend_record(call)
    scratch = a.scratch + take_ticket(call, abi.NEXT_WORKER) * a.scratch_bytes
    while True:
        ticket = take_ticket(call, abi.NEXT_TASK)
        if ticket >= a.num_tasks * a.kv_heads:
            return
        task = longs(a.tasks + 8 * abi.TASK_FIELDS * (ticket // a.kv_heads))
        if task[abi.COUNT] == 1:
            _attend_token(a, task, ticket % a.kv_heads, scratch, tag)
        else:
            _attend_tokens(a, task, ticket % a.kv_heads, scratch, tag)


@_inlined
def _merge(call: Any) -> None:
    """Combine each output row's partial results and its sink. A row that has none is padding."""
    a = _attend_record(call)
    heads, v_dim, order, places = a.kv_heads * a.group, _round_up(a.v_dim, CHUNK), longs(a.order), longs(a.v_order)
    sums = floats(a.scratch + take_ticket(call, abi.NEXT_WORKER) * a.scratch_bytes)
    while True:
        ticket = take_ticket(call, abi.NEXT_TASK)
        if ticket >= a.num_merges:
            return
        merge = longs(a.merges + 8 * abi.MERGE_FIELDS * ticket)
        row, begin, end = merge[abi.TARGET], merge[abi.BEGIN], merge[abi.END]
        for head in range(heads):
            sink = np.float32(floats(a.sinks)[head] * LOG2E if a.sinks and begin < end else -np.inf)
            top = max(sink, np.float32(_FLOOR))
            for n in range(begin, end):
                top = max(top, _partial(a, order[n], head)[v_dim])
            weight = largest(exp2(splat(sink - top)))
            for i in range(0, v_dim, LANES):
                store(sums, i, splat(0))
            for n in range(begin, end):
                partial = _partial(a, order[n], head)
                decay = exp2(splat(partial[v_dim] - top))
                weight += largest(decay) * partial[v_dim + 1]
                for i in range(0, v_dim, LANES):
                    store(sums, i, fma(decay, load(partial, i), load(sums, i)))
            out = floats(a.out + row * a.out_token + head * a.out_head)
            factor = np.float32(a.v_scale / weight if begin < end else 0.0)
            for i in range(v_dim):
                if places[i] >= 0:
                    out[places[i]] = sums[i] * factor
            if a.lse:
                floats(a.lse)[row * heads + head] = top / LOG2E + math.log(weight)


@_inlined
def _write(call: Any) -> None:
    a = _write_record(call)
    while True:
        first = TILE * take_ticket(call, abi.NEXT_TASK)
        if first >= a.tokens:
            return
        for token in range(first, min(first + TILE, a.tokens)):
            slot = longs(a.slots)[token]
            block, offset = slot // a.block_size, slot % a.block_size
            for head in range(a.kv_heads if slot >= 0 else 0):
                k = a.k + block * a.k_block + offset * a.k_token + head * a.k_head
                v = a.v + block * a.v_block + offset * a.v_token + head * a.v_head
                copy_bytes(k, a.new_k + token * a.new_k_token + head * a.new_k_head, a.k_bytes)
                copy_bytes(v, a.new_v + token * a.new_v_token + head * a.new_v_head, a.v_bytes)


def _compile(entry: Callable[[Any], None], name: str) -> Any:
    # Numba's disk cache goes by name and notices changes to this file only, so the name covers all else.
    here = Path(__file__).parent
    sources = b"".join((here / file).read_bytes() for file in ("abi.py", "simd.py", "tiles.py"))
    entry.__qualname__ = f"{name}_{LANES}_{hashlib.sha256(sources).hexdigest()[:12]}"
    try:
        return numba.cfunc(types.void(types.voidptr), cache=True, error_model="numpy")(entry)
    except (RuntimeError, OSError):  # nowhere to keep the cache
        return numba.cfunc(types.void(types.voidptr), error_model="numpy")(entry)


@cache
def attend_kernel(dtype: torch.dtype) -> Any:
    """Runs the tasks of an `abi.ATTEND` record over a cache of `dtype`."""
    tag = _TAGS[dtype]
    return _compile(lambda call: _attend(call, tag), f"attend_{tag.dtype}")


@cache
def merge_kernel() -> Any:
    """Runs the merges of an `abi.ATTEND` record."""
    return _compile(lambda call: _merge(call), "merge")


@cache
def write_kernel() -> Any:
    """Runs an `abi.WRITE` record."""
    return _compile(lambda call: _write(call), "write")
