"""Launches the Numba kernels. Whatever is the same for every layer of a step is packed once."""

from __future__ import annotations

import struct
import threading

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from prefixkv.attention._cpu import abi, kernels
from prefixkv.attention._cpu.schedule import Schedule, packing
from prefixkv.attention._cpu.simd import LOG2E
from prefixkv.attention._cpu.threads import run
from prefixkv.attention._reference import quantise
from prefixkv.attention._spans import Span, read_slots
from prefixkv.attention.backend import Cache, Scoring

_WRITE = struct.Struct(f"{abi.WRITE.itemsize // 8}q")
_ATTEND = struct.Struct(f"{abi.ATTEND.itemsize // 8 - 3}q3d")
_NO_WINDOW = 2**40
_KEPT_BYTES = 2**26  # of workspace; what one long prefill took beyond this is given back
# Below these sizes, waking a second thread costs more than it saves.
_PARALLEL_PRODUCTS = 100_000
_PARALLEL_ELEMENTS = 50_000


class _Workspace(threading.local):
    """Each calling thread's temporary memory. It is kept, since new pages can cost as much as the attention."""

    size = address = 0

    def reserve(self, size: int) -> int:
        """The address of at least `size` bytes, on a cache line's boundary."""
        if size > self.size or self.size > max(4 * size, _KEPT_BYTES):
            self._memory = np.empty(size + size // 4 + 64, np.uint8)
            self.size, self.address = size + size // 4, -(-self._memory.ctypes.data // 64) * 64
        return self.address


_workspace = _Workspace()


def _rows(x: Tensor) -> Tensor:
    return x if x.stride(2) == 1 else x.contiguous()


def _floats(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.float().contiguous()


class NativeWrite:
    def __init__(self, slots: Tensor, cache: Cache) -> None:
        self._slots = read_slots(slots, cache)
        self._kernel = kernels.write_kernel()
        self._size = size = cache.k.element_size()
        self._fixed = (
            *(self._slots.ctypes.data, len(slots), cache.kv_heads, cache.block_size),
            *(cache.dim * size, cache.v_dim * size),
        )
        large = len(slots) * cache.kv_heads * cache.dim >= _PARALLEL_ELEMENTS
        self._threads = torch.get_num_threads() if large else 1

    def __call__(self, k: Tensor, v: Tensor, cache: Cache) -> None:
        if cache.scaled or k.dtype is not cache.dtype:
            k, v = quantise(k, cache.k_scale, cache.dtype), quantise(v, cache.v_scale, cache.dtype)
        k, v, size = _rows(k), _rows(v), self._size
        (k_token, k_head, _), (v_token, v_head, _) = k.stride(), v.stride()
        record = _WRITE.pack(
            0, 0, cache.k.data_ptr(), cache.v.data_ptr(), *cache.byte_strides,
            k.data_ptr(), v.data_ptr(), k_token * size, k_head * size, v_token * size, v_head * size, *self._fixed,
        )  # fmt: skip
        run(self._kernel, record, self._threads)


class NativeAttend:
    """Fills the rows of `spans` and of `padding`, in fp32."""

    def __init__(
        self,
        blocks: NDArray[np.int64],
        spans: list[Span],
        groups: list[tuple[list[Span], int]],
        padding: list[int],
        window: int | None,
        heads: int,
        cache: Cache,
    ) -> None:
        threads, group, window = torch.get_num_threads(), heads // cache.kv_heads, window or _NO_WINDOW
        pieces = 1 if threads == 1 else -(-4 * threads // cache.kv_heads)
        plan = Schedule(spans, groups, padding, window, group, pieces)
        k_order, v_order = (packing(dim, cache.dtype is torch.bfloat16) for dim in (cache.dim, cache.v_dim))
        partials = len(plan.entries) * heads * (len(v_order) + abi.LANES)
        scratch_bytes = kernels.scratch_bytes(group, plan.most_tokens, cache.dim, cache.v_dim)
        self._partials_at, self._bytes = threads * scratch_bytes, threads * scratch_bytes + 4 * partials
        self._alive = blocks, plan  # the record holds only their addresses
        self._fixed = (
            *(plan.tasks.ctypes.data, len(plan.tasks), plan.entries.ctypes.data),
            *(plan.merges.ctypes.data, len(plan.merges), plan.order.ctypes.data),
            *(blocks.ctypes.data, blocks.shape[1], cache.block_size, window),
            *(cache.kv_heads, group, cache.dim, cache.v_dim, k_order.ctypes.data, v_order.ctypes.data),
            scratch_bytes,
        )
        self._attend, self._merge = kernels.attend_kernel(cache.dtype), kernels.merge_kernel()
        self._threads = threads if plan.pairs * heads * cache.dim >= _PARALLEL_PRODUCTS else 1
        self._merge_threads = threads if partials >= _PARALLEL_ELEMENTS else 1
        self._unit = 256.0 if cache.dtype is torch.float8_e4m3fn else 1.0  # see `tiles._load_chunk`

    def __call__(self, q: Tensor, cache: Cache, scoring: Scoring, out: Tensor, lse: Tensor | None) -> None:
        q, result = _rows(q), out
        if q.dtype is not torch.float32:
            q, result = q.float(), out.new_empty(out.shape, dtype=torch.float32)
        scale, softcap, sinks, slopes = scoring
        sinks, slopes = _floats(sinks), _floats(slopes)
        (q_token, q_head, _), (out_token, out_head, _) = q.stride(), result.stride()
        scratch = _workspace.reserve(self._bytes)
        record = _ATTEND.pack(
            0, 0, cache.k.data_ptr(), cache.v.data_ptr(), *cache.byte_strides,
            q.data_ptr(), 4 * q_token, 4 * q_head, result.data_ptr(), 4 * out_token, 4 * out_head,
            0 if lse is None else lse.data_ptr(),
            0 if sinks is None else sinks.data_ptr(),
            0 if slopes is None else slopes.data_ptr(),
            *self._fixed, scratch, scratch + self._partials_at,
            scale * cache.k_scale * self._unit * (1 / softcap if softcap else LOG2E),
            softcap * LOG2E if softcap else 0.0,
            cache.v_scale * self._unit,
        )  # fmt: skip
        run(self._attend, record, self._threads)
        run(self._merge, record, self._merge_threads)
        if result is not out:
            out.copy_(result)
