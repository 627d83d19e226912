"""The attention kernel: one tile of query rows against one split of its keys.

A row is one query head of one token, so a tile reads each key once for all the heads that use it. Steps over the keys
start at multiples of `tile.keys`, and a key that a row does not see adds an exact zero. So with one size of tile and
no splits, a row's bits do not depend on the other rows.
"""

import triton
import triton.language as tl

from prefixkv.attention._triton import fp8
from prefixkv.attention._triton.arguments import (
    BF16,
    FP16,
    FP32,
    Form,
    Head,
    Mask,
    Partials,
    Pass,
    Results,
    Rows,
    Scoring,
    Step,
    Tile,
)
from prefixkv.attention._triton.common import (
    FLOOR,
    LOG2E,
    columns,
    find_places,
    find_rows,
    find_slots,
    finish,
    loop,
    normalise,
    only_if,
)
from prefixkv.attention._triton.schedule import MEMBER, find_work, read_item, visible_keys


@triton.jit
def _as_operand(x: tl.tensor, tile: Tile) -> tl.tensor:
    dtype: tl.constexpr = tl.float16 if tile.products == FP16 else tl.bfloat16 if tile.products == BF16 else tl.float32
    return x.to(dtype)


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.dot(left, right, total, input_precision="ieee")  # by default, NVIDIA rounds fp32 to 10 bits


@triton.jit
def _load(rows: tl.tensor, used: tl.tensor, head: Head, FORMAT: tl.constexpr) -> tl.tuple:
    pieces: tl.tuple = ()
    for piece in tl.static_range(len(head.widths)):
        at = columns(head, piece)
        pieces += (fp8.decode(tl.load(rows + at, used[:, None] & (at < head.dim), 0), FORMAT),)
    return pieces


@triton.jit
def _load_queries(rows: tl.tensor, used: tl.tensor, head: Head, tile: Tile) -> tuple[tl.tuple, tl.tensor]:
    """The queries as operands, and a factor for each row's products.

    fp8 widens to fp16 in one instruction and to bf16 in four. So bf16 queries over fp8 keys become fp16, once, each
    row scaled by the power of two that brings its largest element just below fp16's limit.
    """
    pieces, factor = _load(rows, used, head, fp8.PLAIN), tl.full([tile.rows], 1.0, tl.float32)
    operands: tl.tuple = ()
    if tile.products == FP16 and rows.dtype.element_ty == tl.bfloat16:
        peak = tl.zeros([tile.rows], tl.float32)
        for piece in tl.static_range(len(pieces)):
            peak = tl.maximum(peak, tl.max(tl.abs(pieces[piece].to(tl.float32)), 1))
        exponent = tl.maximum(peak.to(tl.int32, bitcast=True) >> 23, 15)
        factor = ((exponent - 14) << 23).to(tl.float32, bitcast=True)
        inverse = ((268 - exponent) << 23).to(tl.float32, bitcast=True)
        for piece in tl.static_range(len(pieces)):
            operands += ((pieces[piece].to(tl.float32) * inverse[:, None]).to(tl.float16),)
    else:
        for piece in tl.static_range(len(pieces)):
            operands += (_as_operand(pieces[piece], tile),)
    return operands, factor


@triton.jit
def attend(
    q: Rows, k_cache: tl.tensor, v_cache: tl.tensor, results: Results, partials: Partials, scoring: Scoring,
    step: Step, mask: Mask, plan: Pass, form: Form, tile: Tile,
) -> None:  # fmt: skip
    """The grid has one axis, along which the KV head changes fastest."""
    kv_head = tl.program_id(0) % form.kv_heads
    work = find_work(step, mask, plan, tile, tl.program_id(0) // form.kv_heads)
    if work.tile < 0:
        return
    item = read_item(step, plan, tile, work.item)
    rows = work.tile * tile.rows + tl.arange(0, tile.rows)
    query, head = rows // step.group, kv_head * step.group + rows % step.group
    used = query < item.queries
    if tile.is_prefix:
        member = tl.load(step.shared + 4 * (work.item + query) + MEMBER, used, item.sequence)
        token, position = tl.load(step.query_start + member), tl.load(step.seq_lens + member) - 1
    else:
        token, position = item.first_token + query, item.end_key - item.queries + query
    first_key, end_key = visible_keys(mask, position, token, used)
    first_key, end_key = tl.maximum(first_key, item.first_key), tl.minimum(end_key, item.end_key)
    # Some row sees keys [low, high), and every row sees [all_from, all_to).
    low, all_from = tl.min(tl.where(used, first_key, 2**30)), tl.max(tl.where(used, first_key, 0))
    high, all_to = tl.max(tl.where(used, end_key, 0)), tl.min(tl.where(used, end_key, 2**30))

    q_rows = find_rows(q, form.k, token, head)
    queries, factor = _load_queries(q_rows, used, form.k, tile)
    scale = factor * scoring.scale
    slope = tl.load(scoring.slopes + head, only_if(scoring.has_slopes, used), 0.0) * LOG2E
    table = step.block_tables + item.sequence.to(tl.int64) * step.width
    row_max, row_sum = tl.full([tile.rows], FLOOR, tl.float32), tl.zeros([tile.rows], tl.float32)
    sums: tl.tuple = ()
    for piece in tl.static_range(len(form.v.widths)):
        sums += (tl.zeros([tile.rows, form.v.widths[piece]], tl.float32),)

    end_step = tl.cdiv(high, tile.keys)
    steps = tl.cdiv(tl.maximum(end_step - low // tile.keys, 0), work.splits)
    first_step = low // tile.keys + work.split * steps
    for number in loop(first_step, tl.minimum(first_step + steps, end_step)):
        keys = number * tile.keys + tl.arange(0, tile.keys)
        # Slots and table entries outside [low, high) may hold anything, so they are never read.
        live = (keys >= low) & (keys < high)
        block, offset = tl.load(table + keys // form.block_size, live, 0), keys % form.block_size
        if tile.products == FP32:  # too large to keep in registers
            queries, _ = _load_queries(q_rows, used, form.k, tile)
        k = _load(find_slots(k_cache, form.k, block, offset, kv_head), live, form.k, form.format)
        scores = tl.zeros([tile.rows, tile.keys], tl.float32)
        for piece in tl.static_range(len(k)):
            scores = _dot(queries[piece], tl.trans(_as_operand(k[piece], tile)), scores)
        if form.is_latent:
            v = k
        else:
            v = _load(find_slots(v_cache, form.v, block, offset, kv_head), live, form.v, form.format)

        scores *= scale[:, None]
        if scoring.softcap > 0:
            fall = tl.exp2(tl.abs(scores) * (-2 * LOG2E))  # tanh from exp2, which every target has
            scores = tl.where(scores < 0, -scoring.softcap, scoring.softcap) * (1 - fall) / (1 + fall)
        if (scoring.has_slopes != 0) | (number * tile.keys < all_from) | ((number + 1) * tile.keys > all_to):
            seen = (keys[None, :] >= first_key[:, None]) & (keys[None, :] < end_key[:, None])
            distance = tl.abs(position[:, None] - keys[None, :]).to(tl.float32)
            scores = tl.where(seen, scores - slope[:, None] * distance, -float("inf"))

        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        row_max, row_sum = new_max, row_sum * decay + tl.sum(weights, 1)
        new_sums: tl.tuple = ()
        for piece in tl.static_range(len(sums)):
            faded = sums[piece] * decay[:, None]
            new_sums += (_dot(_as_operand(weights, tile), _as_operand(v[piece], tile), faded),)
        sums = new_sums

    heads, has_partials = step.group * form.kv_heads, (work.splits > 1) | item.is_merged
    first_partial = work.first_partial + query * work.splits
    if (partials.is_used != 0) & (work.split == 0):
        places, count = find_places(partials, token), tl.where(has_partials, work.splits, 0)
        tl.store(places + 2 * tile.is_prefix, first_partial, used & (head == 0))
        tl.store(places + 2 * tile.is_prefix + 1, count, used & (head == 0))
        if not tile.is_prefix:  # that pass comes last
            tl.store(places + 3, 0, used & (head == 0))
    if has_partials:
        factor, lse = normalise(row_max, row_sum, tl.full([tile.rows], -float("inf"), tl.float32))
        at = (first_partial + work.split).to(tl.int64) * heads + head
        tl.store(partials.data + partials.lse_at + at, lse, used)
        for piece in tl.static_range(len(sums)):
            elements = columns(form.v, piece)
            target = partials.data + at[:, None] * form.v.dim + elements
            tl.store(target, sums[piece] * factor[:, None], used[:, None] & (elements < form.v.dim))
    elif not tile.is_prefix:
        finish(results, scoring, form.v, heads, token, head, used, sums, row_max, row_sum)
