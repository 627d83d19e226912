"""Compiles a back end's kernels for one kind of cache, and checks them against the reference."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from prefixkv.attention import _reference
from prefixkv.attention.backend import Backend, Cache, Scoring, Tables, load
from prefixkv.core.scheduling.sharing import find_shared_prefixes
from prefixkv.errors import InvariantError

_TOLERANCE = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_PREFIX = 130  # tokens that the test's sequences share: a few tiles of keys


def warm_up(name: str, caches: list[Cache], dtype: torch.dtype, heads: int) -> None:
    """After this, no call with queries of `dtype` and one of a pool's `caches` compiles. They are not written.

    Raises:
        InvariantError: if the back end disagrees with the reference.
    """
    backend = load(name)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        if hasattr(backend, "precompile"):
            # With odd sizes the layers' addresses can differ in alignment, which kernels are compiled for.
            for cache in {(cache.k.data_ptr() % 16, cache.v.data_ptr() % 16): cache for cache in caches}.values():
                backend.precompile(cache, dtype)
        for queries in ([1, 1, 1], [1, 70, 1, 3]):
            _compare(name, backend, caches[0], dtype, heads, queries)


def _like(pages: Tensor, blocks: int, device: torch.device) -> Tensor:
    """A few empty blocks with the strides of `pages`, since kernels are compiled for their strides."""
    memory = torch.empty(blocks * pages.stride(0), dtype=pages.dtype, device=device).zero_()
    return memory.as_strided((blocks, *pages.shape[1:]), pages.stride())


def _compare(name: str, backend: Backend, cache: Cache, dtype: torch.dtype, heads: int, queries: list[int]) -> None:
    """The reference runs on the host, where no setting of the GPU's precision can touch it."""
    size, device = cache.block_size, cache.k.device
    generator = torch.Generator().manual_seed(0)  # the global one belongs to the host's sampler

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(dtype)

    def moved(*values: Any) -> list[Any]:
        return [value.to(device) if isinstance(value, Tensor) else value for value in values]

    def expect(call: str, got: Tensor, expected: Tensor) -> None:
        got, expected = got.cpu().float(), expected.float()
        if not torch.allclose(got, expected, rtol=_TOLERANCE[dtype], atol=_TOLERANCE[dtype]):
            raise InvariantError(
                f"the {name} back end's {call} differs from the reference by up to {(got - expected).abs().max():.3g} "
                f"on {device} with a {cache.dtype} cache: use backend='reference', and report this with your "
                f"versions of torch and of Triton or Numba"
            )

    common, own = -(-_PREFIX // size), -(-(max(queries) + len(queries)) // size)
    blocks = np.array([[*range(common), *range(common + i * own, common + (i + 1) * own)] for i in range(len(queries))])
    query_start, seq_lens = np.cumsum([0, *queries]), common * size + np.array(queries) + np.arange(len(queries))
    shared = find_shared_prefixes(blocks, query_start, seq_lens, size).table
    arrays = [torch.from_numpy(array).int() for array in (blocks, query_start, seq_lens, shared)]

    num_blocks = common + len(queries) * own
    ours, theirs = (
        Cache(_like(cache.k, num_blocks, where), _like(cache.v, num_blocks, where), 0.5, 2.0)
        for where in (device, torch.device("cpu"))
    )
    slots = torch.randperm(num_blocks * size, generator=generator, device="cpu")
    k, v = random(len(slots), cache.kv_heads, cache.dim), random(len(slots), cache.kv_heads, cache.v_dim)
    backend.Write(slots.to(device), ours)(k.to(device), v.to(device), ours)
    _reference.Write(slots, theirs)(k, v, theirs)
    expect("write_kv", ours.k, theirs.k)
    expect("write_kv", ours.v, theirs.v)

    q, scale = random(sum(queries), heads, cache.dim), cache.dim**-0.5
    for window, scoring in ((None, Scoring(scale)), (100, Scoring(scale, 5.0, random(heads), random(heads) / 64))):
        expected = q.new_empty((len(q), heads, cache.v_dim))
        got = torch.full_like(expected, torch.nan, device=device)
        attend = backend.Attend(Tables(*moved(*arrays)), ours, len(q), window)
        attend(q.to(device), ours, Scoring(*moved(*scoring)), got, None)
        _reference.Attend(Tables(*arrays), theirs, len(q), window)(q, theirs, scoring, expected, None)
        expect("paged_attention", got, expected)
