"""The kernel that combines partial results."""

import triton
import triton.language as tl

from prefixkv.attention._triton.arguments import Head, Partials, Results, Scoring
from prefixkv.attention._triton.common import FLOOR, columns, find_places, finish, loop


@triton.jit
def merge(
    results: Results, partials: Partials, scoring: Scoring, heads: int, form: Head, HEADS: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (token, share of its heads). A program takes HEADS heads and PARTS partials at a time."""
    token = tl.program_id(0)
    places = find_places(partials, token)
    own_first, own_count = tl.load(places), tl.load(places + 1)
    if own_count == 0:  # `attend` has finished it
        return
    count = own_count + tl.load(places + 3)
    prefix_first = tl.load(places + 2, count > own_count, 0)
    for first_head in loop(tl.program_id(1) * HEADS, heads, tl.num_programs(1) * HEADS):
        head = first_head + tl.arange(0, HEADS)
        row_max, row_sum = tl.full([HEADS], FLOOR, tl.float32), tl.zeros([HEADS], tl.float32)
        sums: tl.tuple = ()
        for piece in tl.static_range(len(form.widths)):
            sums += (tl.zeros([HEADS, form.widths[piece]], tl.float32),)
        for done in loop(0, count, PARTS):
            some = done + tl.arange(0, PARTS)[None, :]
            live = (head < heads)[:, None] & (some < count)
            partial = tl.where(some < own_count, own_first + some, prefix_first + some - own_count)
            at = partial.to(tl.int64) * heads + head[:, None]
            lse = tl.load(partials.data + partials.lse_at + at, live, -float("inf"))
            new_max = tl.maximum(row_max, tl.max(lse, 1))
            weights, decay = tl.exp2(lse - new_max[:, None]), tl.exp2(row_max - new_max)
            row_max, row_sum = new_max, row_sum * decay + tl.sum(weights, 1)
            new_sums: tl.tuple = ()
            for piece in tl.static_range(len(form.widths)):
                elements = columns(form, piece)[None, :, :]
                source = partials.data + at[:, :, None] * form.dim + elements
                outputs = tl.load(source, live[:, :, None] & (elements < form.dim), 0.0)
                new_sums += (sums[piece] * decay[:, None] + tl.sum(weights[:, :, None] * outputs, 1),)
            sums = new_sums
        finish(results, scoring, form, heads, token + 0 * head, head, head < heads, sums, row_max, row_sum)
