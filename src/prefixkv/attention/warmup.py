"""Compiles a back end's kernels for one kind of cache, and checks them against the reference."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from prefixkv.attention import _reference
from prefixkv.attention.backend import Backend, Cache, Queries, Scoring, Tables, load
from prefixkv.attention.mask import Mask
from prefixkv.core.scheduling.sharing import find_shared_prefixes
from prefixkv.errors import InvariantError

_TOLERANCE = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_PREFIX = 260  # tokens that the test's sequences share: enough for the keys to be split


def warm_up(name: str, cache: Cache, dtype: torch.dtype, heads: int) -> None:
    """After this, no call with queries of `dtype` and a cache of this `form` compiles. `cache` is not written.

    Raises:
        InvariantError: if the back end disagrees with the reference.
    """
    backend = load(name)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        if hasattr(backend, "precompile"):
            backend.precompile(cache, dtype)
        for queries in ([1, 1, 1], [1, 70, 1, 3]):
            _compare(name, backend, cache, dtype, heads, queries)


def _like(cache: Cache, blocks: int, device: torch.device) -> Cache:
    """A few empty blocks of the same `form`, so that the kernels that are checked are those that will run."""

    def empty(pages: Tensor) -> Tensor:
        offset = pages.data_ptr() % 16 // pages.element_size()
        memory = torch.empty(offset + blocks * pages.stride(0), dtype=pages.dtype, device=device).zero_()
        return memory.as_strided((blocks, *pages.shape[1:]), pages.stride(), offset)

    k = empty(cache.k)
    return Cache(k, k[..., : cache.v_dim] if cache.is_latent else empty(cache.v), 0.5, 2.0)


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
    ours, theirs = (_like(cache, num_blocks, where) for where in (device, torch.device("cpu")))
    slots = torch.randperm(num_blocks * size, generator=generator, device="cpu")
    k, v = random(len(slots), cache.kv_heads, cache.dim), random(len(slots), cache.kv_heads, cache.v_dim)
    backend.Write(slots.to(device), ours)(k.to(device), v.to(device), ours)
    _reference.Write(slots, theirs)(k, v, theirs)
    expect("write_kv", ours.k, theirs.k)
    expect("write_kv", ours.v, theirs.v)

    q, scale = random(sum(queries), heads, cache.dim), cache.dim**-0.5
    plain, biased = Scoring(scale), Scoring(scale, 5.0, random(heads), random(heads) / 64)
    two_way = Mask(100, 150, torch.from_numpy(seq_lens.repeat(queries)).int())
    for mask, scoring, batch_invariant in ((Mask(), plain, False), (two_way, biased, False), (Mask(), plain, True)):
        expected = q.new_empty((len(q), heads, cache.v_dim))
        got = torch.full_like(expected, torch.nan, device=device)
        attend = backend.Attend(Queries(len(q), Tables(*moved(*arrays)), Mask(*moved(*mask)), batch_invariant), ours)
        attend(q.to(device), ours, Scoring(*moved(*scoring)), got, None)
        _reference.Attend(Queries(len(q), Tables(*arrays), mask), theirs)(q, theirs, scoring, expected, None)
        expect("paged_attention", got, expected)
