"""What the kernels share."""

import builtins
from typing import Any

import triton
import triton.language as tl

from prefixkv.attention._triton.arguments import Head, Partials, Results, Rows, Scoring

LOG2E = tl.constexpr(1.4426950408889634)
FLOOR = tl.constexpr(-1e30)  # stands for minus infinity as a maximum, where the difference of two must not be NaN


def _interpreted_range(*bounds: Any) -> range:
    """Triton 3.6's interpreter cannot loop to a loaded bound with numpy 2.4 or later."""
    return builtins.range(*(x.handle.data.item() if isinstance(x, tl.tensor) else x for x in bounds))


loop: Any = _interpreted_range if triton.knobs.runtime.interpret else tl.range


@triton.jit
def only_if(flag: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """`mask & flag`, which the interpreter gets wrong for a scalar flag."""
    return mask.to(tl.int32) * flag != 0


@triton.jit
def columns(head: Head, piece: tl.constexpr) -> tl.tensor:
    """`[1, width]`: the elements of one piece of a head."""
    return tl.arange(0, head.widths[piece])[None, :] + piece * head.widths[0]


@triton.jit
def find_rows(rows: Rows, form: Head, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    """`[n, 1]`: pointers to these heads of these tokens."""
    offsets = token.to(tl.int64) * rows.stride_token + head.to(tl.int64) * rows.stride_head
    return (rows.data + offsets * form.align)[:, None]


@triton.jit
def find_slots(cache: tl.tensor, form: Head, block: tl.tensor, offset: tl.tensor, kv_head: tl.tensor) -> tl.tensor:
    """`[n, 1]`: pointers to one head in these slots."""
    in_page = offset.to(tl.int64) * form.stride_token + kv_head.to(tl.int64) * form.stride_head
    return (cache + (block.to(tl.int64) * form.stride_block + in_page))[:, None]


@triton.jit
def find_places(partials: Partials, token: tl.tensor) -> tl.tensor:
    places: tl.tensor = partials.data + partials.places_at
    return places.to(tl.pointer_type(tl.int32), bitcast=True) + 4 * token


@triton.jit
def normalise(row_max: tl.tensor, row_sum: tl.tensor, sink: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The factor that completes a softmax, and the log of its denominator. A row that saw no key has neither."""
    seen = row_sum != 0
    both = tl.maximum(row_max, sink)
    decay = tl.exp2(row_max - both)
    total = tl.where(seen, row_sum * decay + tl.exp2(sink - both), 1.0)
    return tl.where(seen, decay / total, 0.0), tl.where(seen, both + tl.log2(total), -float("inf"))


@triton.jit
def finish(
    results: Results, scoring: Scoring, form: Head, heads: tl.tensor, token: tl.tensor, head: tl.tensor,
    used: tl.tensor, sums: tl.tuple, row_max: tl.tensor, row_sum: tl.tensor,
) -> None:  # fmt: skip
    """Add the sinks to some rows' softmax, and store their results."""
    sink = tl.load(scoring.sinks + head, only_if(scoring.has_sinks, used), -float("inf")) * LOG2E
    factor, lse = normalise(row_max, row_sum, sink)
    out = find_rows(results.out, form, token, head)
    for piece in tl.static_range(len(form.widths)):
        at = columns(form, piece)
        result = sums[piece] * (factor * scoring.v_scale)[:, None]
        tl.store(out + at, result.to(out.dtype.element_ty), used[:, None] & (at < form.dim))
    tl.store(results.lse + token.to(tl.int64) * heads + head, lse / LOG2E, only_if(results.has_lse, used))
