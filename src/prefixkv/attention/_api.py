"""The two public calls. They check their arguments and run as torch custom ops."""

from __future__ import annotations

from typing import Literal, overload

import torch
from torch import Tensor

from prefixkv._checks import check_int, check_number, check_type
from prefixkv.attention import _ops  # noqa: F401  (registers the ops)
from prefixkv.attention.backend import QUERY_DTYPES
from prefixkv.attention.tensors import (
    INDEX_DTYPES,
    check_backend,
    check_caches,
    check_dtype_pair,
    check_heads,
    check_last_axis,
    check_per_head,
    check_tensor,
)
from prefixkv.core.scheduling.sharing import SharedPrefixes


def write_kv(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    backend: str = "auto",
) -> None:
    """Store a step's keys and values in their slots.

    Args:
        k, v: `[T, kv_heads, dim]` and `[T, kv_heads, v_dim]`; fp32, fp16 or bf16.
        k_cache, v_cache: `[blocks, block_size, kv_heads, dim]` and `[..., v_dim]`, with any strides on the first
            three axes. Their dtype is that of `k` or a narrower one, such as `float8_e4m3fn` or `float8_e5m2`.
            For latent attention `v_cache` is `k_cache[..., :v_dim]`, and then only `k` is stored, so the two scales
            must be equal.
        slots: `[T]`, int64 or int32: `block * block_size + offset`. A negative slot writes nothing.
        k_scale, v_scale: the caches get `k / k_scale` and `v / v_scale`, clamped to the range of an fp8 cache.
        backend: `"auto"`, `"triton"`, `"cpu"` or `"reference"`.

    Raises:
        InvalidTypeError, InvalidValueError: for a wrong type, dtype, shape or device, or a slot past the end of
            the cache. Triton cannot report such a slot without waiting for the GPU, and skips it.
    """
    check_backend(backend)
    check_caches(k_cache, v_cache)
    device = k_cache.device
    check_tensor("k", k, ("tokens", *k_cache.shape[2:]), QUERY_DTYPES, device)
    check_tensor("v", v, (k.shape[0], *v_cache.shape[2:]), (k.dtype,), device)
    check_dtype_pair(k.dtype, k_cache.dtype)
    check_tensor("slots", slots, (k.shape[0],), INDEX_DTYPES, device)
    scales = check_number("k_scale", k_scale), check_number("v_scale", v_scale)
    torch.ops.prefixkv.write_kv(k.detach(), v.detach(), k_cache, v_cache, slots, *scales, backend)


@overload
def paged_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, block_tables: Tensor, query_start: Tensor, seq_lens: Tensor, *,
    scale: float | None = ..., window: int | None = ..., softcap: float | None = ..., sinks: Tensor | None = ...,
    alibi_slopes: Tensor | None = ..., k_scale: float = ..., v_scale: float = ...,
    shared_prefixes: SharedPrefixes | Tensor | None = ..., out: Tensor | None = ...,
    return_lse: Literal[False] = ..., backend: str = ...,
    chunk: int | None = ..., visible_until: Tensor | None = ..., batch_invariant: bool = ...,
) -> Tensor: ...  # fmt: skip


@overload
def paged_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, block_tables: Tensor, query_start: Tensor, seq_lens: Tensor, *,
    scale: float | None = ..., window: int | None = ..., softcap: float | None = ..., sinks: Tensor | None = ...,
    alibi_slopes: Tensor | None = ..., k_scale: float = ..., v_scale: float = ...,
    shared_prefixes: SharedPrefixes | Tensor | None = ..., out: Tensor | None = ...,
    return_lse: Literal[True], backend: str = ...,
    chunk: int | None = ..., visible_until: Tensor | None = ..., batch_invariant: bool = ...,
) -> tuple[Tensor, Tensor]: ...  # fmt: skip


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_tables: Tensor,
    query_start: Tensor,
    seq_lens: Tensor,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    shared_prefixes: SharedPrefixes | Tensor | None = None,
    out: Tensor | None = None,
    return_lse: bool = False,
    backend: str = "auto",
    chunk: int | None = None,
    visible_until: Tensor | None = None,
    batch_invariant: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Causal attention of packed queries over paged keys and values, which already include the queries' own.

    A sequence's queries are its last tokens. One call takes any mix of prefill, prefill after a hit, and decode.
    Rows of a sequence whose length is 0, and rows from `query_start[-1]` on, are padding and give zeros. There is
    no backward pass.

    Args:
        q: `[T, heads, dim]`; fp32, fp16 or bf16. `heads` is a multiple of `kv_heads`.
        k_cache, v_cache: as for `write_kv`. A sequence is read from where its first query's window or chunk starts
            to the last key that any query sees. All other slots may hold anything.
        block_tables: `[S, width]`, int32 or int64. Entries outside that range may hold anything.
        query_start: `[S + 1]`: sequence i has rows `query_start[i]:query_start[i + 1]` of `q`.
        seq_lens: `[S]`: each sequence's number of keys.
        scale: multiplies the dot products; by default `dim ** -0.5`.
        window: a query sees this many keys, its own included. Blocks behind the window are not read.
        softcap: scores become `softcap * tanh(score / softcap)`.
        sinks: `[heads]`: one more logit in each softmax, which takes weight and adds no value.
        alibi_slopes: `[heads]`: after the cap, a score falls by its slope times the distance to the key.
        k_scale, v_scale: the scales that `write_kv` was given.
        shared_prefixes: the step's `layout.shared_prefixes()`, to read blocks that decoding sequences share once.
            Under CUDA graphs or `torch.compile`, pass its `.table` as a tensor on the device. Unused with
            `window`, `chunk` or `batch_invariant`.
        out: `[T, heads, v_dim]` with the dtype of `q`, to fill and return.
        return_lse: also return the natural log of each softmax's denominator, sink included: fp32 `[T, heads]`,
            and `-inf` for padding.
        backend: `"auto"`, `"triton"`, `"cpu"` or `"reference"`.
        chunk: a query at position p sees no key before `p - p % chunk`. Blocks before that are not read.
        visible_until: `[T]`: row t sees the keys before this position, in place of those up to its own. It is at
            most the sequence's length. A row that is left with no key is padding.
        batch_invariant: a row's bits depend only on its query, its position and the keys that it sees, and not on
            the rest of the batch or on how its sequence was cut into steps.

    Returns:
        `[T, heads, v_dim]` with the dtype of `q`, or that and the log-sum-exp.

    Raises:
        InvalidTypeError, InvalidValueError: for a wrong type, dtype, shape or device, or tables that point outside
            the cache or `q`. Triton cannot report the tables' values without waiting for the GPU, and trusts them.
    """
    check_backend(backend)
    check_caches(k_cache, v_cache)
    device = k_cache.device
    check_tensor("q", q, ("tokens", "heads", k_cache.shape[3]), QUERY_DTYPES, device)
    check_dtype_pair(q.dtype, k_cache.dtype)
    tokens, heads, dim = q.shape
    check_heads(heads, k_cache.shape[2])
    check_tensor("seq_lens", seq_lens, ("sequences",), INDEX_DTYPES, device)
    sequences = seq_lens.shape[0]
    check_tensor("block_tables", block_tables, (sequences, "width"), INDEX_DTYPES, device)
    check_tensor("query_start", query_start, (sequences + 1,), INDEX_DTYPES, device)
    check_per_head("sinks", sinks, heads, device)
    check_per_head("alibi_slopes", alibi_slopes, heads, device)
    if visible_until is not None:
        check_tensor("visible_until", visible_until, (tokens,), INDEX_DTYPES, device)
    check_type("batch_invariant", batch_invariant, bool)
    if isinstance(shared_prefixes, SharedPrefixes):
        shared_prefixes = torch.tensor(shared_prefixes.table, device="cpu").to(device, non_blocking=True)
    if shared_prefixes is not None:
        check_tensor("shared_prefixes", shared_prefixes, (sequences, 4), (torch.int32,), device)
    if out is None:
        out = q.new_empty((tokens, heads, v_cache.shape[3]))
    else:
        check_tensor("out", out, (tokens, heads, v_cache.shape[3]), (q.dtype,), device)
        check_last_axis("out", out)
    lse = q.new_empty((tokens, heads), dtype=torch.float32) if return_lse else None
    torch.ops.prefixkv.paged_attention(
        q.detach(),
        k_cache,
        v_cache,
        block_tables,
        query_start,
        seq_lens,
        shared_prefixes,
        None if sinks is None else sinks.detach(),
        None if alibi_slopes is None else alibi_slopes.detach(),
        out,
        lse,
        dim**-0.5 if scale is None else check_number("scale", scale),
        None if window is None else check_int("window", window, 1),
        None if softcap is None else check_number("softcap", softcap),
        check_number("k_scale", k_scale),
        check_number("v_scale", v_scale),
        backend,
        None if chunk is None else check_int("chunk", chunk, 1),
        visible_until,
        batch_invariant,
    )
    return out if lse is None else (out, lse)
