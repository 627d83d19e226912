"""Registers `torch.ops.prefixkv.*`, which `torch.compile` treats as opaque. Callers check the arguments first.

`torch.library.custom_op` would do the same, but its first call imports the compiler, which takes seconds.
"""

from __future__ import annotations

from collections import deque

import torch
from torch import Tensor

from prefixkv.attention.backend import Attender, Cache, Scoring, Tables, choose, load

# The last few CPU schedules, by everything that they depend on. Every layer of a step passes the same tables.
_recent: deque[tuple[object, Attender]] = deque(maxlen=8)


def _attender(backend: str, tables: Tables, cache: Cache, tokens: int, window: int | None) -> Attender:
    if backend != "cpu":
        return load(backend).Attend(tables, cache, tokens, window)
    values = [None if table is None else (table.dtype, table.shape, table.numpy().tobytes()) for table in tables]
    key = tokens, window, cache.k.shape, cache.v_dim, cache.dtype, torch.get_num_threads(), values
    for known, attend in tuple(_recent):
        if known == key:
            return attend
    attend = load(backend).Attend(tables, cache, tokens, window)
    _recent.appendleft((key, attend))
    return attend


def _write_kv(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, k_scale: float, v_scale: float, backend: str
) -> None:
    cache = Cache(k_cache, v_cache, k_scale, v_scale)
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
) -> None:
    cache = Cache(k_cache, v_cache, k_scale, v_scale)
    tables = Tables(block_tables, query_start, seq_lens, shared)
    attend = _attender(choose(backend, q.device), tables, cache, q.shape[0], window)
    attend(q, cache, Scoring(scale, softcap, sinks, alibi_slopes), out, lse)


for _name, _op, _mutated in (
    ("prefixkv::write_kv", _write_kv, ("k_cache", "v_cache")),
    ("prefixkv::paged_attention", _paged_attention, ("out", "lse")),
):
    torch.library.define(_name, torch.library.infer_schema(_op, mutates_args=_mutated))
    torch.library.impl(_name, "default", _op)
    torch.library.register_fake(_name, lambda *args: None)
