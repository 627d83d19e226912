"""Builds hostile inputs for attention, and computes in float64 what they should give.

Every slot that need not be read holds NaN, and every such table entry points far outside the cache.
"""

import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch

from prefixkv.attention import paged_attention
from prefixkv.core.scheduling.sharing import find_shared_prefixes

ROOT = Path(__file__).parents[2]
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
WILD = 2**31 - 1


def python(*arguments, **environment):
    """Run Python in the repository's root, with Triton's interpreter off unless asked for. Returns its output."""
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=inherited | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-6000:]
    return done.stdout


@dataclass(frozen=True)
class Target:
    backend: str
    device: str = "cpu"


def visible(keys, queries, window=None, chunk=None, visible_until=None):
    """`[queries, keys]`: which keys each of a sequence's last tokens sees."""
    key, chunk = torch.arange(keys), chunk or WILD
    query = key[keys - queries :, None]
    ahead = key > query if visible_until is None else key >= visible_until.cpu()[:, None]
    return ~ahead & (key > query - (window or WILD)) & (key // chunk >= query // chunk)


def dense(q, k, v, *, scale=None, softcap=None, sinks=None, alibi_slopes=None, **mask):
    """One sequence's attention and log-sum-exp in float64. `q` is its last tokens."""
    seen = visible(len(k), len(q), **mask)
    q, k, v = (x.cpu().double().transpose(0, 1) for x in (q, k, v))
    k, v = (x.repeat_interleave(len(q) // len(x), dim=0) for x in (k, v))
    scores = q @ k.transpose(1, 2) * (scale or q.shape[2] ** -0.5)
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    key = torch.arange(k.shape[1])
    query = key[-q.shape[1] :, None]
    if alibi_slopes is not None:
        scores = scores - alibi_slopes.cpu().double().view(-1, 1, 1) * (key - query).abs()
    scores = scores.where(seen, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.cpu().double().view(-1, 1, 1).expand(-1, q.shape[1], 1)], dim=2)
    out, lse = (scores.softmax(2)[..., : len(key)] @ v).transpose(0, 1), scores.logsumexp(2).T
    out[~seen.any(1)], lse[~seen.any(1)] = 0, -torch.inf
    return out, lse


def two_way(start, end):
    """`Case.ends` for a span, such as an image's, whose tokens all see each other."""
    return lambda at, keys: torch.where((at >= start) & (at < end), min(end, keys), at + 1)


def nan_caches(blocks, block_size, kv_heads, dim, v_dim, dtype, layout="NHD", device="cpu"):
    def full(*shape):
        return torch.full(shape, torch.nan).to(dtype).to(device)  # devices differ in which NaN a cast gives

    if layout == "NHD":
        return full(blocks, block_size, kv_heads, dim), full(blocks, block_size, kv_heads, v_dim)
    if layout == "HND":
        return tuple(full(blocks, kv_heads, block_size, d).transpose(1, 2) for d in (dim, v_dim))
    if layout == "latent":
        return (k := full(blocks, block_size, kv_heads, dim)), k[..., :v_dim]
    if layout == "paired":  # K and V of a block side by side
        return full(blocks, 2, block_size, kv_heads, dim).unbind(1)
    assert layout == "ragged"  # heads outermost, K and V in one row, and nothing aligned
    both = full(kv_heads, blocks, block_size, dim + v_dim + 3).permute(1, 2, 0, 3)
    return both[..., 1 : dim + 1], both[..., dim + 2 : -1]


@dataclass
class Case:
    sequences: list  # of (keys, queries); no keys makes it padding
    heads: int = 4
    kv_heads: int = 2
    dim: int = 32
    v_dim: int = 0
    block_size: int = 16
    dtype: torch.dtype = torch.float32
    kv_dtype: torch.dtype | None = None
    layout: str = "NHD"
    scale: float | None = None
    window: int | None = None
    chunk: int | None = None
    ends: Callable | None = None  # gives `visible_until` from a sequence's query positions and its length
    batch_invariant: bool = False
    softcap: float | None = None
    sinks: bool = False
    alibi: bool = False
    k_scale: float = 1.0
    v_scale: float = 1.0
    extra_rows: int = 0
    prefixes: dict = field(default_factory=dict)  # sequence: (earlier sequence, blocks taken from it)

    def build(self, device="cpu"):
        """`paged_attention`'s arguments and options, and the output and log-sum-exp that they must give."""
        generator = torch.Generator().manual_seed(0)

        def random(*shape):
            return torch.randn(shape, generator=generator)

        size, v_dim, kv_dtype = self.block_size, self.v_dim or self.dim, self.kv_dtype or self.dtype
        needs = [-(-keys // size) for keys, _ in self.sequences]
        free = torch.randperm(sum(needs) + 1, generator=generator)
        caches = nan_caches(len(free), size, self.kv_heads, self.dim, v_dim, kv_dtype, self.layout, device)
        tables = torch.full((len(needs), max(needs, default=0) + 1), WILD, dtype=torch.int32)
        starts = torch.tensor([0] + [queries for _, queries in self.sequences]).cumsum(0).int()
        q = random(int(starts[-1]) + self.extra_rows, self.heads, self.dim).to(self.dtype)
        scoring = {
            "scale": self.scale,
            "softcap": self.softcap,
            "sinks": (2 + random(self.heads)).to(device) if self.sinks else None,
            "alibi_slopes": (0.5 ** torch.linspace(1, 8, self.heads)).to(device) if self.alibi else None,
        }
        out = torch.zeros(len(q), self.heads, v_dim, dtype=torch.float64)
        lse = torch.full((len(q), self.heads), -torch.inf, dtype=torch.float64)
        stored, mask, until = {}, {"window": self.window, "chunk": self.chunk}, torch.full((len(q),), WILD).int()
        for i, (keys, queries) in enumerate(self.sequences):
            if not keys or not queries:
                continue
            k, v = (random(keys, self.kv_heads, d).to(kv_dtype) for d in (self.dim, v_dim))
            v = k[..., :v_dim] if self.layout == "latent" else v
            tables[i, : needs[i]], free = free[: needs[i]], free[needs[i] :]
            if i in self.prefixes:
                other, blocks = self.prefixes[i]
                tables[i, :blocks] = tables[other, :blocks]
                k[: blocks * size], v[: blocks * size] = (x[: blocks * size] for x in stored[other])
            stored[i] = k, v
            rows, own_mask = slice(starts[i], starts[i + 1]), dict(mask)
            if self.ends:
                until[rows] = own_mask["visible_until"] = self.ends(torch.arange(keys - queries, keys), keys)
            first = int(visible(keys, queries, **mask)[0].nonzero()[0])
            end = max(first, int(until[rows].max())) if self.ends else keys
            seen = torch.arange(first, end)
            for cache, x in zip(caches, (k, v)):
                cache[tables[i, seen // size].to(device), (seen % size).to(device)] = x[first:end].to(device)
            tables[i, : first // size], tables[i, -(-end // size) :] = -WILD, WILD
            k, v = k.double() * self.k_scale, v.double() * self.v_scale
            out[rows], lse[rows] = dense(q[rows], k, v, **scoring, **own_mask)
        q[lse[:, 0] == -torch.inf] = torch.nan
        lengths = torch.tensor([keys for keys, _ in self.sequences], dtype=torch.int32)
        options = scoring | mask | {"k_scale": self.k_scale, "v_scale": self.v_scale}
        options |= {"visible_until": until.to(device) if self.ends else None, "batch_invariant": self.batch_invariant}
        if self.prefixes:
            options["shared_prefixes"] = find_shared_prefixes(tables.numpy(), starts.numpy(), lengths.numpy(), size)
            assert options["shared_prefixes"].saved_tokens
        return [q.to(device), *caches, *(x.to(device) for x in (tables, starts, lengths))], options, out, lse

    def check(self, target):
        arguments, options, out, lse = self.build(target.device)
        got = torch.full(out.shape, torch.nan, dtype=self.dtype, device=target.device)
        _, got_lse = paged_attention(*arguments, **options, out=got, return_lse=True, backend=target.backend)
        assert_close(got, out, self.v_scale)
        assert got_lse.dtype == torch.float32
        tolerance = TOLERANCE[self.dtype]
        torch.testing.assert_close(got_lse.cpu().double(), lse, atol=tolerance, rtol=tolerance)


def assert_close(got, expected, magnitude=1.0):
    tolerance = TOLERANCE[got.dtype]
    torch.testing.assert_close(got.cpu().double(), expected.cpu().double(), atol=tolerance * magnitude, rtol=tolerance)
