"""Launches the Numba kernels. Whatever is the same for every layer of a step is packed once."""

from __future__ import annotations

import threading

import numpy as np
import torch
from torch import Tensor

from prefixkv.attention._cpu import abi, decode, kernels, prefill
from prefixkv.attention._cpu.formats import HAS_BF16_DOT
from prefixkv.attention._cpu.schedule import Schedule, Work
from prefixkv.attention._cpu.simd import CACHE_LINE, LOG2E
from prefixkv.attention._cpu.softmax import partial_size
from prefixkv.attention._cpu.threads import run
from prefixkv.attention._reference import quantise
from prefixkv.attention._spans import read_slots
from prefixkv.attention.backend import Cache, Scoring

MULTIPLIES_PAIRS = HAS_BF16_DOT
_WRITE, _ATTEND = abi.packer(abi.WRITE), abi.packer(abi.ATTEND)
_NO_TICKETS = 0, 0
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


def _dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(2) == 1 else x.contiguous()


def _rows(x: Tensor) -> tuple[int, int, int]:
    (stride_token, stride_head, _), size = x.stride(), x.element_size()
    return x.data_ptr(), stride_token * size, stride_head * size


def _pages(cache: Cache) -> tuple[int, ...]:
    return cache.k.data_ptr(), *cache.byte_strides[:3], cache.v.data_ptr(), *cache.byte_strides[3:]


def _floats(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.float().contiguous()


class NativeWrite:
    def __init__(self, slots: Tensor, cache: Cache) -> None:
        self._slots = read_slots(slots, cache)
        self._kernel = kernels.write_kernel()
        size = cache.k.element_size()
        row_bytes = cache.dim * size, 0 if cache.is_latent else cache.v_dim * size
        self._step = self._slots.ctypes.data, len(slots), cache.kv_heads, cache.block_size, *row_bytes
        large = len(slots) * cache.kv_heads * cache.dim >= _PARALLEL_ELEMENTS
        self._threads = torch.get_num_threads() if large else 1

    def __call__(self, k: Tensor, v: Tensor, cache: Cache) -> None:
        if cache.scaled or k.dtype is not cache.dtype:
            k, v = quantise(k, cache.k_scale, cache.dtype), quantise(v, cache.v_scale, cache.dtype)
        k, v = _dense_rows(k), _dense_rows(v)
        run(self._kernel, _WRITE.pack(*_NO_TICKETS, *_pages(cache), *_rows(k), *_rows(v), *self._step), self._threads)


class NativeAttend:
    """Fills the rows of the spans and of the padding of `work`."""

    def __init__(self, work: Work, heads: int, cache: Cache) -> None:
        threads, group, blocks = torch.get_num_threads(), heads // cache.kv_heads, work.tables.blocks
        plan, dims = Schedule(work, cache, group, threads), (cache.dim, cache.v_dim)
        partials = plan.num_partials * heads * partial_size.py_func(cache.v_dim)
        scratch_bytes = max(decode.scratch_bytes(group, *dims), prefill.scratch_bytes(plan.most_rows, *dims))
        self._scratch_bytes = -(-scratch_bytes // CACHE_LINE) * CACHE_LINE
        self._partials_at = threads * self._scratch_bytes
        self._bytes = self._partials_at + 4 * partials
        self._alive = blocks, plan  # the record holds only their addresses
        shape = cache.kv_heads, group, *dims, cache.is_latent
        tables = blocks.ctypes.data, blocks.shape[1], cache.block_size
        tasks = plan.tasks.ctypes.data, len(plan.tasks), plan.entries.ctypes.data
        self._step = *shape, *tables, *tasks, plan.merges.ctypes.data, len(plan.merges)
        self._threads = threads if plan.num_products * heads * cache.dim >= _PARALLEL_PRODUCTS else 1
        self._merge_threads = threads if partials >= _PARALLEL_ELEMENTS else min(1, len(plan.merges))
        self._unit = 256.0 if cache.dtype is torch.float8_e4m3fn else 1.0  # see `formats.load_chunk`

    def __call__(self, q: Tensor, cache: Cache, scoring: Scoring, out: Tensor, lse: Tensor | None) -> None:
        result = out
        if q.dtype is torch.float16:  # not every processor can round to it
            q, result = q.float(), out.new_empty(out.shape, dtype=torch.float32)
        q, is_bf16 = _dense_rows(q), q.dtype is torch.bfloat16
        scale, softcap, sinks, slopes = scoring
        optional = lse, _floats(sinks), _floats(slopes)
        scratch = _workspace.reserve(self._bytes)
        record = _ATTEND.pack(
            *_NO_TICKETS,
            *_pages(cache),
            *_rows(q),
            *_rows(result),
            *[0 if x is None else x.data_ptr() for x in optional],
            *(scratch, self._scratch_bytes, scratch + self._partials_at),
            is_bf16,
            *self._step,
            scale * cache.k_scale * self._unit * (1 / softcap if softcap else LOG2E),
            softcap * LOG2E if softcap else 0.0,
            cache.v_scale * self._unit,
        )
        in_pairs = MULTIPLIES_PAIRS and is_bf16 and cache.dtype is torch.bfloat16
        run(kernels.attend_kernel(cache.dtype, in_pairs), record, self._threads)
        if self._merge_threads:
            run(kernels.merge_kernel(), record, self._merge_threads)
        if result is not out:
            out.copy_(result)
