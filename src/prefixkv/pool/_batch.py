"""A step that is ready to run, one layer at a time."""

from __future__ import annotations

import torch
from torch import Tensor

from prefixkv._checks import check_number
from prefixkv.attention import paged_attention, write_kv
from prefixkv.attention.backend import Scoring, load
from prefixkv.attention.tensors import check_heads, check_per_head, check_tensor
from prefixkv.pool._buffers import Uploaded
from prefixkv.pool._layers import Layers


class Batch:
    """One step's arrays on the pool's device. `KVPool.prepare` makes it; one thread at a time may use it.

    Attributes:
        token_ids, positions: int64 `[T]`, the model's inputs. With fixed buffers they are padded with 0.
        query_start, seq_lens: int32 `[S + 1]` and `[S]`.
        seq_indices: int32 `[S]`, or `None` without `max_running`. With fixed buffers it is padded with -1.
    """

    def __init__(self, layers: Layers, arrays: Uploaded) -> None:
        self.token_ids, self.positions = arrays.token_ids, arrays.positions
        self.query_start, self.seq_lens = arrays.tables[0].query_start, arrays.tables[0].seq_lens
        self.seq_indices = arrays.seq_indices
        self._layers, self._arrays = layers, arrays
        backend, cache, tokens = load(layers.backend), layers.caches[0][1], len(arrays.token_ids)
        self._calls = [
            (backend.Write(slots, cache), backend.Attend(tables, cache, tokens, window))
            for slots, tables, window in zip(arrays.slots, arrays.tables, layers.windows)
        ]
        self._kv_shapes = (tokens, cache.kv_heads, cache.dim), (tokens, cache.kv_heads, cache.v_dim)
        self._q_shape: tuple[int, ...] | None = None
        self._dtype, self._device = layers.dtype, cache.k.device

    def slots(self, layer: int) -> Tensor:
        """int64 `[T]`: where `layer` writes, for hosts that run other kernels on `KVPool.caches`."""
        return self._arrays.slots[self._layers.find(layer)[0]]

    def block_tables(self, layer: int) -> Tensor:
        """int32 `[S, width]`: the blocks that `layer` reads."""
        return self._arrays.tables[self._layers.find(layer)[0]].block_tables

    def attend(
        self,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        scale: float | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
    ) -> Tensor:
        """Write the step's `k` and `v` to `layer`, then attend with that layer's window and scales.

        `q` is `[T, heads, head_dim]`, `k` is `[T, kv_heads, head_dim]` and `v` is `[T, kv_heads, v_head_dim]`, with
        any strides and the pool's `dtype` and `device`. The result is a contiguous `[T, heads, v_head_dim]`. The
        options are those of `paged_attention`.

        Raises:
            InvalidTypeError, InvalidValueError: for a wrong layer, option, dtype, shape or device. Nothing is written.
        """
        group, cache = self._layers.find(layer)
        # This runs in every layer, so the checks that can explain a mistake run only if a quick comparison fails.
        if not (
            type(q) is type(k) is type(v) is Tensor
            and q.shape == self._q_shape
            and (k.shape, v.shape) == self._kv_shapes
            and q.dtype is k.dtype is v.dtype is self._dtype
            and q.device == k.device == v.device == self._device
        ):
            self._check(q, k, v)
        tokens, heads, dim = q.shape
        if type(scale) is not float or not 0.0 < scale < 1e38:
            scale = dim**-0.5 if scale is None else check_number("scale", scale)
        if softcap is not None:
            softcap = check_number("softcap", softcap)
        if sinks is not None or alibi_slopes is not None:
            check_per_head("sinks", sinks, heads, self._device)
            check_per_head("alibi_slopes", alibi_slopes, heads, self._device)

        if torch.compiler.is_compiling():  # the compiler can trace the custom ops, but not a back end
            tables, backend = self._arrays.tables[group], self._layers.backend
            k_scale, v_scale, window = cache.k_scale, cache.v_scale, self._layers.windows[group]
            write_kv(k, v, cache.k, cache.v, self.slots(layer), k_scale=k_scale, v_scale=v_scale, backend=backend)
            return paged_attention(
                q, cache.k, cache.v, tables.block_tables, tables.query_start, tables.seq_lens,
                scale=scale, window=window, softcap=softcap, sinks=sinks, alibi_slopes=alibi_slopes,
                k_scale=k_scale, v_scale=v_scale, shared_prefixes=tables.shared, backend=backend,
            )  # fmt: skip

        if torch.is_grad_enabled():  # or the pool would keep every step's graph alive
            with torch.no_grad():
                return self.attend(layer, q, k, v, scale=scale, softcap=softcap, sinks=sinks, alibi_slopes=alibi_slopes)
        write, attend = self._calls[group]
        out = q.new_empty((tokens, heads, cache.v_dim))
        write(k, v, cache)
        attend(q, cache, Scoring(scale, softcap, sinks, alibi_slopes), out, None)
        return out

    def _check(self, q: Tensor, k: Tensor, v: Tensor) -> None:
        tokens, kv_heads, dim = self._kv_shapes[0]
        check_tensor("q", q, (tokens, self._layers.num_query_heads or "heads", dim), (self._dtype,), self._device)
        check_tensor("k", k, self._kv_shapes[0], (self._dtype,), self._device)
        check_tensor("v", v, self._kv_shapes[1], (self._dtype,), self._device)
        check_heads(q.shape[1], kv_heads)
        if not torch.compiler.is_compiling():
            self._q_shape = q.shape
