"""Registers `torch.ops.prefixkv.*`, which `torch.compile` treats as opaque. Callers check the arguments first.

`torch.library.custom_op` would do the same, but its first call imports the compiler, which takes seconds.
"""

from __future__ import annotations

import torch
from torch import Tensor

from prefixkv.attention.backend import Cache, Queries, Scoring, Tables, attender, choose, load
from prefixkv.attention.mask import Mask
from prefixkv.errors import InvalidValueError


def _write_kv(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, k_scale: float, v_scale: float, backend: str
) -> None:
    cache = Cache(k_cache, v_cache, k_scale, v_scale)
    if cache.is_latent and v_scale != k_scale:
        raise InvalidValueError(
            f"v_cache is a view of k_cache, so v_scale must equal k_scale={k_scale}, not be {v_scale}"
        )
    load(choose(backend, k.device)).Write(slots, cache)(k, v, cache)


def _paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_tables: Tensor,
    query_start: Tensor,
    seq_lens: Tensor,
    shared: Tensor | None,
    sinks: Tensor | None,
    alibi_slopes: Tensor | None,
    out: Tensor,
    lse: Tensor | None,
    scale: float,
    window: int | None,
    softcap: float | None,
    k_scale: float,
    v_scale: float,
    backend: str,
    chunk: int | None = None,
    visible_until: Tensor | None = None,
    batch_invariant: bool = False,
) -> None:
    cache = Cache(k_cache, v_cache, k_scale, v_scale)
    tables, mask = Tables(block_tables, query_start, seq_lens, shared), Mask(window, chunk, visible_until)
    attend = attender(choose(backend, q.device), Queries(q.shape[0], tables, mask, batch_invariant), cache)
    attend(q, cache, Scoring(scale, softcap, sinks, alibi_slopes), out, lse)


for _name, _op, _mutated in (
    ("prefixkv::write_kv", _write_kv, ("k_cache", "v_cache")),
    ("prefixkv::paged_attention", _paged_attention, ("out", "lse")),
):
    torch.library.define(_name, torch.library.infer_schema(_op, mutates_args=_mutated))
    torch.library.impl(_name, "default", _op)
    torch.library.register_fake(_name, lambda *args, **options: None)
