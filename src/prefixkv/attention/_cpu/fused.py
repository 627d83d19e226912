"""One sequence through torch's fused attention, after gathering its pages."""

from __future__ import annotations

import torch
from torch import Tensor

from prefixkv.attention._spans import HostTables, Span
from prefixkv.attention.backend import Cache, Scoring

# The kernel behind `scaled_dot_product_attention`, which unlike that function also returns the log-sum-exp.
_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


def fits(span: Span, tables: HostTables, cache: Cache) -> bool:
    """Whether the sequence needs no mask but the causal one, and has the single head size that torch takes."""
    rows = span.rows
    is_causal = (tables.end_keys[rows] == tables.positions[rows] + 1).all()
    return cache.dim == cache.v_dim and bool(is_causal and tables.first_keys[rows.stop - 1] == span.first_key)


def _gather(pages: Tensor, blocks: Tensor, span: Span, dtype: torch.dtype) -> Tensor:
    """`[1, kv_heads, keys, dim]`."""
    size = pages.shape[1]
    blocks = blocks[span.first_key // size : -(-span.end_key // size)]
    start = span.first_key % size
    gathered = pages.new_empty((pages.shape[2], len(blocks), size, pages.shape[3]))
    # Along any axis but the first, `index_select` would start by copying the whole pool.
    torch.index_select(pages, 0, blocks, out=gathered.permute(1, 2, 0, 3))
    return gathered.flatten(1, 2)[None, :, start : start + span.end_key - span.first_key].to(dtype)


def attend_span(
    span: Span, tables: HostTables, q: Tensor, cache: Cache, scoring: Scoring, out: Tensor, lse: Tensor | None
) -> None:
    """Fill the rows of a sequence that `fits`.

    torch aligns its causal mask to the first key, and an explicit mask is slow. So the cached keys, which every
    query sees, and the new ones are attended separately and then merged.
    """
    rows, heads, blocks = span.rows, q.shape[1], torch.from_numpy(tables.blocks[span.sequence])
    k, v = _gather(cache.k, blocks, span, q.dtype), _gather(cache.v, blocks, span, q.dtype)
    queries, scale = q[None, rows].transpose(1, 2), scoring.scale * cache.k_scale
    if queries.stride(3) != 1:
        queries = queries.contiguous()
    cached = k.shape[2] - (span.queries if span.queries > 1 else 0)
    parts = []
    if cached:
        # With no mask, the query heads of a group can be passed as more rows of one head.
        folded = queries.reshape(1, cache.kv_heads, -1, cache.dim)
        values, total = _flash(folded, k[:, :, :cached], v[:, :, :cached], scale=scale)
        parts.append((values.reshape(heads, span.queries, -1), total.reshape(heads, -1)))
    if span.queries > 1:
        values, total = _flash(queries, k[:, :, cached:], v[:, :, cached:], is_causal=True, scale=scale)
        parts.append((values[0], total[0]))

    values, total = parts[0]
    if len(parts) == 2:
        values = values.float().lerp_(parts[1][0].float(), torch.sigmoid(parts[1][1] - total)[..., None])
        total = torch.logaddexp(total, parts[1][1])
    if scoring.sinks is not None:
        sinks = scoring.sinks.float()[:, None]
        values, total = values * torch.sigmoid(total - sinks)[..., None], torch.logaddexp(total, sinks)
    out[rows] = (values if cache.v_scale == 1.0 else values * cache.v_scale).transpose(0, 1)
    if lse is not None:
        lse[rows] = total.T
