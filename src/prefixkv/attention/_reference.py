"""The `reference` back end: the definition of both calls in plain torch, on any device."""

from __future__ import annotations

import torch
from torch import Tensor

from prefixkv.attention._spans import Span, read_slots, read_spans
from prefixkv.attention.backend import FP8_DTYPES, Cache, Scoring, Tables

_CHUNK = 128  # queries scored at once, so that memory is not quadratic in the prompt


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
        cache.v[self._where] = quantise(v[self._rows], cache.v_scale, cache.dtype)


class Attend:
    def __init__(self, tables: Tables, cache: Cache, tokens: int, window: int | None) -> None:
        blocks, self._spans = read_spans(tables, cache, tokens, window)
        self._blocks, self._window = torch.from_numpy(blocks).to(cache.k.device), window

    def __call__(self, q: Tensor, cache: Cache, scoring: Scoring, out: Tensor, lse: Tensor | None) -> None:
        out.zero_()
        if lse is not None:
            lse.fill_(-torch.inf)
        for span in self._spans:
            attend_span(span, self._blocks[span.sequence], self._window, q, cache, scoring, out, lse)


def attend_span(
    span: Span,
    blocks: Tensor,
    window: int | None,
    q: Tensor,
    cache: Cache,
    scoring: Scoring,
    out: Tensor,
    lse: Tensor | None,
) -> None:
    """Fill one sequence's rows of `out` and `lse`, given its row of the block tables."""
    keys = torch.arange(span.first_key, span.length, device=q.device)
    where = blocks[keys // cache.block_size], keys % cache.block_size
    k, v = cache.k[where].float() * cache.k_scale, cache.v[where].float() * cache.v_scale
    for start in range(0, span.queries, _CHUNK):
        end = min(start + _CHUNK, span.queries)
        rows = slice(span.row + start, span.row + end)
        distance = keys[-span.queries :][start:end, None] - keys
        grouped = torch.unflatten(q[rows].float(), 1, (cache.kv_heads, -1))
        scores = _einsum("qhgd,khd->hgqk", grouped, k).flatten(0, 1) * scoring.scale
        if scoring.softcap is not None:
            scores = scoring.softcap * torch.tanh(scores / scoring.softcap)
        if scoring.alibi_slopes is not None:
            scores -= scoring.alibi_slopes.float()[:, None, None] * distance
        scores.masked_fill_((distance < 0) | (distance >= (window or span.length)), -torch.inf)
        total = scores.logsumexp(-1)
        if scoring.sinks is not None:
            total = torch.logaddexp(total, scoring.sinks.float()[:, None])
        weights = torch.unflatten((scores - total[..., None]).exp(), 0, (cache.kv_heads, -1))
        out[rows] = _einsum("hgqk,khd->qhgd", weights, v).flatten(1, 2)
        if lse is not None:
            lse[rows] = total.T


def _einsum(equation: str, a: Tensor, b: Tensor) -> Tensor:
    """In fp32 even under the caller's autocast, which the kernels do not follow either."""
    with torch.autocast(a.device.type, enabled=False):
        return torch.einsum(equation, a, b)
