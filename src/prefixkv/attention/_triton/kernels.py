"""The Triton kernels.

Only what is fixed for a pool is a `constexpr` (in capitals). Whatever a request or a layer can change is a plain
argument that Triton is told not to specialise on, so that nothing compiles after warm-up. Strides of `q`, `k`, `v`
and `out` come in units of their `ALIGN`, which tells the compiler as much as specialising would.

Scores are kept in units of log 2. Offsets into the caches are 64-bit.
"""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from prefixkv.attention._triton import fp8
from prefixkv.core.scheduling import sharing

LOG2E = tl.constexpr(1.4426950408889634)
FLOOR = tl.constexpr(-1e30)  # stands for minus infinity as a maximum, where the difference of two must not be NaN
MAX_PARTS = tl.constexpr(128)
LENGTH, MEMBER, RANK, SIZE = (tl.constexpr(n) for n in (sharing.LENGTH, sharing.MEMBER, sharing.RANK, sharing.SIZE))


def _kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, specialised on no integer, and on no alignment but that of the pointers named `*_data`."""
    plain = {name: kind for name, kind in function.__annotations__.items() if kind is not tl.constexpr}
    return triton.jit(
        function,
        do_not_specialize=[name for name, kind in plain.items() if kind is tl.int32 or kind is tl.int64],
        do_not_specialize_on_alignment=[
            n for n, kind in plain.items() if kind is tl.tensor and not n.endswith("_data")
        ],
    )


@triton.jit
def _write_head(
    source: tl.tensor, target: tl.tensor, kept: tl.tensor, scale: tl.tensor,
    DIM: tl.constexpr, PADDED: tl.constexpr, FORMAT: tl.constexpr,
) -> None:  # fmt: skip
    elements = tl.arange(0, PADDED)[None, :]
    mask = kept[:, None] & (elements < DIM)
    x = tl.math.div_rn(tl.load(source[:, None] + elements, mask, 0.0).to(tl.float32), scale)
    if FORMAT != fp8.PLAIN:
        x = fp8.encode(x, FORMAT)
    tl.store(target[:, None] + elements, x.to(target.dtype.element_ty), mask)


@_kernel
def write(
    k_data: tl.tensor, v_data: tl.tensor, k_cache_data: tl.tensor, v_cache_data: tl.tensor, slots: tl.tensor,
    k_token: tl.int64, k_head: tl.int64, v_token: tl.int64, v_head: tl.int64,
    tokens: tl.int32, num_slots: tl.int64, k_scale: tl.float32, v_scale: tl.float32,
    K_BLOCK: tl.constexpr, K_TOKEN: tl.constexpr, K_HEAD: tl.constexpr,
    V_BLOCK: tl.constexpr, V_TOKEN: tl.constexpr, V_HEAD: tl.constexpr,
    KV_HEADS: tl.constexpr, BLOCK_SIZE: tl.constexpr, FORMAT: tl.constexpr,
    DIM: tl.constexpr, PADDED: tl.constexpr, ALIGN: tl.constexpr,
    V_DIM: tl.constexpr, V_PADDED: tl.constexpr, V_ALIGN: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Each program stores ROWS (token, head) pairs."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    token, head = rows // KV_HEADS, rows % KV_HEADS
    slot = tl.load(slots + token, token < tokens, -1)
    kept = (slot >= 0) & (slot < num_slots)
    block, offset = slot // BLOCK_SIZE, slot % BLOCK_SIZE
    k, v = k_data + (token * k_token + head * k_head) * ALIGN, v_data + (token * v_token + head * v_head) * V_ALIGN
    k_cache = k_cache_data + (block * K_BLOCK + offset * K_TOKEN + head * K_HEAD)
    v_cache = v_cache_data + (block * V_BLOCK + offset * V_TOKEN + head * V_HEAD)
    _write_head(k, k_cache, kept, k_scale, DIM, PADDED, FORMAT)
    _write_head(v, v_cache, kept, v_scale, V_DIM, V_PADDED, FORMAT)


@triton.jit
def _search(
    query_start: tl.tensor, sequences: tl.tensor, target: tl.tensor,
    group: tl.tensor, ROWS: tl.constexpr, SPARE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The last sequence s with `query_start[s] * group // ROWS + s * SPARE <= target`.

    It compares many at once: a binary search would wait for memory at each of its steps.
    """
    found = 0
    for first in range(1, sequences + 1, 256):
        s = first + tl.arange(0, 256)
        start = tl.load(query_start + s, s <= sequences, 0)
        found += tl.sum(((s <= sequences) & (start * group // ROWS + s * SPARE <= target)).to(tl.int32))
    return found


@triton.jit
def _extent(
    query_start: tl.tensor, seq_lens: tl.tensor, s: tl.tensor, sequences: tl.tensor, tokens: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A sequence's first row, queries and keys. The rows after the last sequence count as one more, with no keys."""
    start = tl.load(query_start + s)
    end = tl.minimum(tl.load(query_start + s + 1, s < sequences, tokens), tokens)
    return start, end - start, tl.load(seq_lens + s, s < sequences, 0)


@triton.jit
def _normalise(top: tl.tensor, weight: tl.tensor, sink: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The factor that completes a softmax, and the log of its denominator. A row that saw no key has neither."""
    seen = weight != 0
    both = tl.maximum(top, sink)
    decay = tl.exp2(top - both)
    total = tl.where(seen, weight * decay + tl.exp2(sink - both), 1.0)
    return tl.where(seen, decay / total, 0.0), tl.where(seen, both + tl.log2(total), -float("inf"))


@_kernel
def attend(
    q_data: tl.tensor, k_data: tl.tensor, v_data: tl.tensor, out_data: tl.tensor, part_data: tl.tensor,
    lse: tl.tensor, part_lse: tl.tensor, sinks: tl.tensor, slopes: tl.tensor,
    block_tables: tl.tensor, query_start: tl.tensor, seq_lens: tl.tensor, shared: tl.tensor,
    q_token: tl.int64, q_head: tl.int64, out_token: tl.int64, out_head: tl.int64, width: tl.int64,
    tokens: tl.int32, sequences: tl.int32, group: tl.int32, window: tl.int32,
    only_up_to: tl.int32, skip_up_to: tl.int32, parts: tl.int32, first_part: tl.int32,
    has_lse: tl.int32, has_sinks: tl.int32, has_slopes: tl.int32, has_shared: tl.int32,
    scale: tl.float32, softcap: tl.float32, v_scale: tl.float32,
    K_BLOCK: tl.constexpr, K_TOKEN: tl.constexpr, K_HEAD: tl.constexpr,
    V_BLOCK: tl.constexpr, V_TOKEN: tl.constexpr, V_HEAD: tl.constexpr,
    KV_HEADS: tl.constexpr, BLOCK_SIZE: tl.constexpr, FORMAT: tl.constexpr,
    DIM: tl.constexpr, PADDED: tl.constexpr, ALIGN: tl.constexpr,
    V_DIM: tl.constexpr, V_PADDED: tl.constexpr, V_ALIGN: tl.constexpr,
    DTYPE: tl.constexpr, PRECISION: tl.constexpr, SLICE: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, PREFIX: tl.constexpr,
) -> None:  # fmt: skip
    """One tile of query rows against one split of its keys. The grid is (tile, KV head, split).

    A row is one query head of one token, so a tile reads each key once for all the heads that use it. With PREFIX
    the tokens are those of a group of sequences and the keys are their shared prefix. Otherwise they belong to one
    sequence, which has at most `only_up_to` queries if that is set, and more than `skip_up_to`. With several
    `parts`, the result goes to `part_data` for `merge`.
    """
    # Later tiles see more keys, so they start first.
    tile, kv_head, split = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1), tl.program_id(2)
    per_token = tl.cdiv(group, ROWS)
    if PREFIX:
        entry = tile // per_token
        rank, size = tl.load(shared + 4 * entry + RANK), tl.load(shared + 4 * entry + SIZE)
        first = (rank * per_token + tile % per_token) * ROWS
        if first >= size * group:
            return
        rows, num_rows = first + tl.arange(0, ROWS), size * group
        s = tl.load(shared + 4 * entry + MEMBER)
        members = tl.load(shared + 4 * (entry - rank + rows // group) + MEMBER, rows < num_rows, s)
        token = tl.load(query_start + members)
        position = tl.load(seq_lens + members) - 1
        part_token = tl.where(only_up_to > 0, members * only_up_to, token)
        low, high = 0, tl.load(shared + 4 * s + LENGTH)
        whole_from, whole_to = low, high
    else:
        if only_up_to > 0:
            s = tile // per_token
            first = tile % per_token * ROWS
        else:
            # Allowing each sequence one spare tile gives its first tile without a cumulative sum.
            s = _search(query_start, sequences, tile, group, ROWS, 1)
            first = (tile - s - tl.load(query_start + s) * group // ROWS) * ROWS
        start, queries, length = _extent(query_start, seq_lens, s, sequences, tokens)
        if (first >= queries * group) | (queries <= skip_up_to) | ((only_up_to > 0) & (queries > only_up_to)):
            return
        rows, num_rows = first + tl.arange(0, ROWS), queries * group
        token = start + rows // group
        position = length - queries + rows // group
        part_token = tl.where(only_up_to > 0, s * only_up_to + rows // group, token)
        earliest = length - queries + first // group
        high = tl.minimum(length - queries + (first + ROWS - 1) // group + 1, length)
        covered = tl.load(shared + 4 * s + LENGTH, (has_shared != 0) & (s < sequences), 0)
        low = tl.maximum(earliest + 1 - window, covered)
        whole_from, whole_to = tl.maximum(high - window, low), earliest + 1  # the keys that every row sees

    head, used = kv_head * group + rows % group, rows < num_rows
    elements, v_elements = tl.arange(0, SLICE)[None, :], tl.arange(0, V_PADDED)[None, :]
    q_rows = q_data + (token.to(tl.int64) * q_token + head.to(tl.int64) * q_head) * ALIGN
    if SLICE == PADDED:
        q = tl.load(q_rows[:, None] + elements, used[:, None] & (elements < DIM), 0.0).to(DTYPE)
    slope = tl.load(slopes + head, rows < num_rows * has_slopes, 0.0) * LOG2E
    table = block_tables + s.to(tl.int64) * width
    k_pages, v_pages = k_data + kv_head.to(tl.int64) * K_HEAD, v_data + kv_head.to(tl.int64) * V_HEAD

    high = tl.maximum(high, low)
    steps = tl.cdiv(tl.cdiv(high, KEYS) - low // KEYS, tl.num_programs(2))
    begin = low // KEYS + split * steps
    top = tl.full([ROWS], FLOOR, tl.float32)
    weight = tl.zeros([ROWS], tl.float32)
    sums = tl.zeros([ROWS, V_PADDED], tl.float32)
    for step in range(begin, tl.minimum(begin + steps, tl.cdiv(high, KEYS))):
        keys = step * KEYS + tl.arange(0, KEYS)
        # Slots and table entries outside [low, high) may hold anything, so they are never read.
        live = (keys >= low) & (keys < high)
        block = tl.load(table + keys // BLOCK_SIZE, live, 0).to(tl.int64)
        offset = (keys % BLOCK_SIZE).to(tl.int64)
        k_rows, v_rows = k_pages + (block * K_BLOCK + offset * K_TOKEN), v_pages + (block * V_BLOCK + offset * V_TOKEN)
        scores = tl.zeros([ROWS, KEYS], tl.float32)
        if SLICE == PADDED:
            k = fp8.decode(tl.load(k_rows[:, None] + elements, live[:, None] & (elements < DIM), 0), FORMAT, DTYPE)
            scores = tl.dot(q, tl.trans(k), scores, input_precision=PRECISION)
        else:  # the queries are too large to stay in registers
            for done in range(0, DIM, SLICE):
                some = done + elements
                q_slice = tl.load(q_rows[:, None] + some, used[:, None] & (some < DIM), 0.0).to(DTYPE)
                k_slice = fp8.decode(tl.load(k_rows[:, None] + some, live[:, None] & (some < DIM), 0), FORMAT, DTYPE)
                scores = tl.dot(q_slice, tl.trans(k_slice), scores, input_precision=PRECISION)
        v = fp8.decode(tl.load(v_rows[:, None] + v_elements, live[:, None] & (v_elements < V_DIM), 0), FORMAT, DTYPE)

        scores *= scale
        if softcap > 0:
            fall = tl.exp2(tl.abs(scores) * (-2 * LOG2E))  # tanh from exp2, which every target has
            scores = tl.where(scores < 0, -softcap, softcap) * (1 - fall) / (1 + fall)
        if (has_slopes != 0) | (step * KEYS < whole_from) | (step * KEYS + KEYS > whole_to):
            distance = position[:, None] - keys[None, :]
            seen = live[None, :] & (distance >= 0) & (distance < window)
            scores = tl.where(seen, scores - slope[:, None] * distance.to(tl.float32), -float("inf"))

        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        top, weight = new_top, weight * decay + tl.sum(weights, 1)
        sums = tl.dot(weights.to(DTYPE), v, sums * decay[:, None], input_precision=PRECISION)

    sink = tl.load(sinks + head, rows < tl.where(parts > 1, 0, num_rows * has_sinks), -float("inf")) * LOG2E
    factor, total = _normalise(top, weight, sink)
    stored = used[:, None] & (v_elements < V_DIM)
    if parts > 1:
        part = (part_token.to(tl.int64) * KV_HEADS * group + head) * parts + first_part + split
        tl.store(part_lse + part, total, used)
        tl.store(part_data + part[:, None] * V_DIM + v_elements, sums * factor[:, None], stored)
    elif not PREFIX:
        out_rows = out_data + (token.to(tl.int64) * out_token + head.to(tl.int64) * out_head) * V_ALIGN
        result = sums * (factor * v_scale)[:, None]
        tl.store(out_rows[:, None] + v_elements, result.to(out_data.dtype.element_ty), stored)
        tl.store(lse + token.to(tl.int64) * KV_HEADS * group + head, total / LOG2E, rows < num_rows * has_lse)


@_kernel
def merge(
    out_data: tl.tensor, part_data: tl.tensor, lse: tl.tensor, part_lse: tl.tensor, sinks: tl.tensor,
    query_start: tl.tensor, seq_lens: tl.tensor, shared: tl.tensor,
    out_token: tl.int64, out_head: tl.int64, tokens: tl.int32, sequences: tl.int32, heads: tl.int32,
    only_up_to: tl.int32, skip_up_to: tl.int32, parts: tl.int32, splits: tl.int32,
    has_lse: tl.int32, has_sinks: tl.int32, v_scale: tl.float32,
    V_DIM: tl.constexpr, V_PADDED: tl.constexpr, V_ALIGN: tl.constexpr, HEADS: tl.constexpr,
) -> None:  # fmt: skip
    """Combines the parts of HEADS heads of one token: its own `splits`, then those of a shared prefix."""
    part_token, head = tl.program_id(0), tl.program_id(1) * HEADS + tl.arange(0, HEADS)
    s = part_token // only_up_to if only_up_to > 0 else _search(query_start, sequences, part_token, 1, 1, 0)
    start, queries, _ = _extent(query_start, seq_lens, s, sequences, tokens)
    token = tl.where(only_up_to > 0, start + part_token - s * only_up_to, part_token).to(tl.int64)
    if (token >= start + queries) | (queries <= skip_up_to) | ((only_up_to > 0) & (queries > only_up_to)):
        return
    count = tl.where(tl.load(shared + 4 * s + LENGTH, (parts > splits) & (s < sequences), 0) > 0, parts, splits)

    used, elements = head < heads, tl.arange(0, V_PADDED)
    first = (part_token.to(tl.int64) * heads + head)[:, None] * parts
    every = tl.arange(0, MAX_PARTS)[None, :]
    totals = tl.load(part_lse + first + every, used[:, None] & (every < count), -float("inf"))
    top = tl.maximum(tl.max(totals, 1), FLOOR)
    sums = tl.zeros([HEADS, 8, V_PADDED], tl.float32)
    for done in range(0, count, 8):
        some = done + tl.arange(0, 8)[None, :]
        live = used[:, None] & (some < count)
        weights = tl.exp2(tl.load(part_lse + first + some, live, -float("inf")) - top[:, None])
        rows = part_data + (first + some)[:, :, None] * V_DIM + elements[None, None, :]
        sums += weights[:, :, None] * tl.load(rows, live[:, :, None] & (elements < V_DIM)[None, None, :], 0.0)

    sink = tl.load(sinks + head, head < heads * has_sinks, -float("inf")) * LOG2E
    factor, total = _normalise(top, tl.sum(tl.exp2(totals - top[:, None]), 1), sink)
    result = (tl.sum(sums, 1) * (factor * v_scale)[:, None]).to(out_data.dtype.element_ty)
    out_rows = out_data + (token * out_token + head.to(tl.int64) * out_head) * V_ALIGN
    tl.store(out_rows[:, None] + elements[None, :], result, used[:, None] & (elements < V_DIM)[None, :])
    tl.store(lse + token * heads + head, total / LOG2E, head < heads * has_lse)
