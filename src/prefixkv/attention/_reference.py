"""The `reference` back end: the definition of both calls in plain torch, on any device."""

from __future__ import annotations

import torch
from torch import Tensor

from prefixkv.attention._spans import HostTables, Span, read_slots, read_tables
from prefixkv.attention.backend import FP8_DTYPES, Cache, Queries, Scoring

_ROWS = 128  # queries scored at once, so that memory is not quadratic in the prompt


def quantise(x: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    """What a cache of `dtype` holds for `x`. A cast to fp8 would turn an overflow into NaN, so it is clamped."""
    if scale != 1.0:
        x = x.float() / scale
    if dtype in FP8_DTYPES:
        x = x.float().clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    return x.to(dtype)


class Write:
    def __init__(self, slots: Tensor, cache: Cache) -> None:
        kept = torch.from_numpy(read_slots(slots, cache)).to(cache.k.device)
        self._rows = (kept >= 0).nonzero()[:, 0]
        self._where = kept[self._rows] // cache.block_size, kept[self._rows] % cache.block_size

    def __call__(self, k: Tensor, v: Tensor, cache: Cache) -> None:
        cache.k[self._where] = quantise(k[self._rows], cache.k_scale, cache.dtype)
        if not cache.is_latent:
            cache.v[self._where] = quantise(v[self._rows], cache.v_scale, cache.dtype)


class Attend:
    def __init__(self, queries: Queries, cache: Cache) -> None:
        self._tables = read_tables(queries, cache)
        self._batch_invariant = queries.batch_invariant

    def __call__(self, q: Tensor, cache: Cache, scoring: Scoring, out: Tensor, lse: Tensor | None) -> None:
        out.zero_()
        if lse is not None:
            lse.fill_(-torch.inf)
        for span in self._tables.spans:
            attend_span(span, self._tables, self._batch_invariant, q, cache, scoring, out, lse)


def attend_span(
    span: Span,
    tables: HostTables,
    batch_invariant: bool,
    q: Tensor,
    cache: Cache,
    scoring: Scoring,
    out: Tensor,
    lse: Tensor | None,
) -> None:
    """Fill one sequence's rows of `out` and `lse`.

    torch picks its order of sums by the tensors' shapes and alignment. So for `batch_invariant` each row is scored
    alone, against a fresh copy of exactly the keys that it sees.
    """
    blocks = torch.from_numpy(tables.blocks[span.sequence]).to(q.device)
    step = 1 if batch_invariant else _ROWS
    for start in range(span.row, span.rows.stop, step):
        rows = slice(start, min(start + step, span.rows.stop))
        bounds = tables.positions[rows], tables.first_keys[rows], tables.end_keys[rows]
        keys = torch.arange(bounds[1][0], max(bounds[1][0], bounds[2].max()), device=q.device)
        position, first_key, end_key = (torch.from_numpy(x).to(q.device)[:, None] for x in bounds)
        where = blocks[keys // cache.block_size], keys % cache.block_size
        k, v = cache.k[where].float() * cache.k_scale, cache.v[where].float() * cache.v_scale
        grouped = torch.unflatten(q[rows].float().clone(memory_format=torch.contiguous_format), 1, (cache.kv_heads, -1))
        scores = _einsum("qhgd,khd->hgqk", grouped, k).flatten(0, 1) * scoring.scale
        if scoring.softcap is not None:
            scores = scoring.softcap * torch.tanh(scores / scoring.softcap)
        if scoring.alibi_slopes is not None:
            scores -= scoring.alibi_slopes.float()[:, None, None] * (position - keys).abs()
        scores.masked_fill_((keys < first_key) | (keys >= end_key), -torch.inf)
        total, is_blind = scores.logsumexp(-1), (end_key <= first_key).T
        if scoring.sinks is not None:
            total = torch.logaddexp(total, scoring.sinks.float()[:, None])
        weights = torch.unflatten((scores - total.masked_fill(is_blind, 0)[..., None]).exp(), 0, (cache.kv_heads, -1))
        out[rows] = _einsum("hgqk,khd->qhgd", weights, v).flatten(1, 2)
        if lse is not None:
            lse[rows] = total.masked_fill(is_blind, -torch.inf).T


def _einsum(equation: str, a: Tensor, b: Tensor) -> Tensor:
    """In fp32 even under the caller's autocast, which the kernels do not follow either."""
    with torch.autocast(a.device.type, enabled=False):
        return torch.einsum(equation, a, b)
