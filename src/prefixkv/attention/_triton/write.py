"""The kernel that stores K and V."""

import triton
import triton.language as tl

from prefixkv.attention._triton import fp8
from prefixkv.attention._triton.arguments import Form, Head, Rows, Slots
from prefixkv.attention._triton.common import columns, find_rows, find_slots


@triton.jit
def _copy(source: tl.tensor, target: tl.tensor, kept: tl.tensor, scale: float, head: Head, form: Form) -> None:
    for piece in tl.static_range(len(head.widths)):
        at = columns(head, piece)
        mask = kept[:, None] & (at < head.dim)
        x = tl.math.div_rn(tl.load(source + at, mask, 0.0).to(tl.float32), scale)
        if form.format != fp8.PLAIN:
            x = fp8.encode(x, form.format)
        tl.store(target + at, x.to(target.dtype.element_ty), mask)


@triton.jit
def write(
    k: Rows, v: Rows, k_cache: tl.tensor, v_cache: tl.tensor, slots: Slots, k_scale: float, v_scale: float,
    form: Form, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Each program stores ROWS (token, head) pairs."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    token, head = rows // form.kv_heads, rows % form.kv_heads
    slot = tl.load(slots.of_tokens + token, token < slots.tokens, -1)
    block, offset = slot // form.block_size, slot % form.block_size
    kept = (slot >= 0) & (block < slots.num_blocks)
    target = find_slots(k_cache, form.k, block, offset, head)
    _copy(find_rows(k, form.k, token, head), target, kept, k_scale, form.k, form)
    if not form.is_latent:
        target = find_slots(v_cache, form.v, block, offset, head)
        _copy(find_rows(v, form.v, token, head), target, kept, v_scale, form.v, form)
