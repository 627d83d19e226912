"""Compiles a back end's kernels for one kind of cache, and checks them against the reference."""

from __future__ import annotations

import itertools

import numpy as np
import torch
from torch import Tensor

from prefixkv.attention import _reference
from prefixkv.attention._backend import Backend, Cache, Scoring, Tables, load
from prefixkv.core.sharing import find_shared_prefixes
from prefixkv.errors import InvariantError

_TOLERANCE = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_PREFIX = 130  # tokens that the test's sequences share: a few tiles of keys


def warm_up(name: str, cache: Cache, dtype: torch.dtype, heads: int) -> None:
    """After this, no call with a cache like `cache` and queries of `dtype` compiles. `cache` is not written.

    Raises:
        InvariantError: if the back end disagrees with the reference.
    """
    backend = load(name)
    with torch.no_grad():
        if hasattr(backend, "precompile"):
            backend.precompile(cache, dtype)
        for queries in ([1, 1, 1], [1, 70, 1, 3]):
            _compare(name, backend, cache, dtype, heads, queries)


def _like(pages: Tensor, blocks: int) -> Tensor:
    """A few empty blocks with the strides of `pages`, since kernels are compiled for their strides."""
    return pages.new_empty(blocks * pages.stride(0)).zero_().as_strided((blocks, *pages.shape[1:]), pages.stride())


def _compare(name: str, backend: Backend, cache: Cache, dtype: torch.dtype, heads: int, queries: list[int]) -> None:
    size, device = cache.block_size, cache.k.device
    generator = torch.Generator().manual_seed(0)  # the global one belongs to the host's sampler

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device, dtype)

    common, own = -(-_PREFIX // size), -(-(max(queries) + len(queries)) // size)
    blocks = np.array([[*range(common), *range(common + i * own, common + (i + 1) * own)] for i in range(len(queries))])
    query_start, seq_lens = np.cumsum([0, *queries]), common * size + np.array(queries) + np.arange(len(queries))
    shared = find_shared_prefixes(blocks, query_start, seq_lens, size).table
    plain = [torch.tensor(array, dtype=torch.int32, device=device) for array in (blocks, query_start, seq_lens, shared)]

    num_blocks = common + len(queries) * own
    slots = torch.randperm(num_blocks * size, generator=generator, device="cpu").to(device)
    k, v = random(len(slots), cache.kv_heads, cache.dim), random(len(slots), cache.kv_heads, cache.v_dim)
    ours, theirs = (Cache(_like(cache.k, num_blocks), _like(cache.v, num_blocks), 0.5, 2.0) for _ in range(2))
    backend.Write(slots, ours)(k, v, ours)
    _reference.Write(slots, theirs)(k, v, theirs)
    results = [("write_kv", ours.k, theirs.k), ("write_kv", ours.v, theirs.v)]

    q, scale = random(sum(queries), heads, cache.dim), cache.dim**-0.5
    scorings = Scoring(scale), Scoring(scale, 5.0, random(heads), random(heads).abs() / 64)
    for (tables, window), scoring in itertools.product([(Tables(*plain), None), (Tables(*plain[:3]), 100)], scorings):
        got, expected = (q.new_empty((len(q), heads, cache.v_dim)) for _ in range(2))
        backend.Attend(tables, theirs, len(q), window)(q, theirs, scoring, got, None)
        _reference.Attend(tables, theirs, len(q), window)(q, theirs, scoring, expected, None)
        results.append(("paged_attention", got, expected))

    for call, got, expected in results:
        if not torch.allclose(got.float(), expected.float(), rtol=_TOLERANCE[dtype], atol=_TOLERANCE[dtype]):
            raise InvariantError(
                f"the {name} back end's {call} differs from the reference by up to "
                f"{(got.float() - expected.float()).abs().max():.3g} on {device} with a {cache.dtype} cache: "
                f"use backend='reference', and report this with your versions of torch and Triton or Numba"
            )
