"""Launches the Triton kernels. Grids and splits follow from the tensors' shapes, never from their values."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from prefixkv.attention._triton import fp8, kernels, settings
from prefixkv.attention._triton.settings import Tile
from prefixkv.attention.backend import Cache, Scoring, Tables
from prefixkv.errors import InvalidValueError

_DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}
if settings.INTERPRETED:
    _DTYPES[torch.bfloat16] = tl.float32  # the interpreter multiplies bf16's bits as if they were integers

_LOG2E = math.log2(math.e)
_NO_WINDOW = 2**30
_WRITE_THREADS = 128  # each stores 8 elements, which are 128 bits of a 16-bit dtype
_MERGE_HEADS = 4
_FP32_SLICE = 32  # elements of a head that are multiplied at once
_PROGRAMS_PER_PROCESSOR = 4  # enough loads in flight to fill the memory bus
_SMALLEST_SPLIT = 128  # keys


def _ceil(n: int, step: int) -> int:
    return -(-n // step)


def _current(device: torch.device) -> AbstractContextManager[object]:
    """Triton launches on the current device, wherever the tensors are."""
    if device.type == "cuda":
        return torch.cuda.device(device)
    if device.type == "cpu" and settings.INTERPRETED:
        return nullcontext()
    raise InvalidValueError(
        f"backend='triton' needs GPU tensors, but these are on {device}: use backend='auto', or set "
        f"TRITON_INTERPRET=1 before Triton is imported to run CPU tensors under its interpreter"
    )


class _Head(NamedTuple):
    """The kernels' DIM, PADDED and ALIGN for one head size."""

    dim: int
    padded: int
    align: int

    @classmethod
    def of(cls, dim: int) -> _Head:
        return cls(dim, max(16, 1 << (dim - 1).bit_length()), math.gcd(dim, 8))

    def suits(self, x: Tensor) -> bool:
        token, head, element = x.stride()
        return (element == 1 or self.dim == 1) and not (token % self.align or head % self.align or x.data_ptr() % 16)

    def aligned(self, x: Tensor) -> Tensor:
        """`x`, or a copy if it would need another variant of the kernel."""
        return x if self.suits(x) else x.new_empty(x.shape).copy_(x)

    def strides(self, x: Tensor) -> tuple[int, int]:
        return x.stride(0) // self.align, x.stride(1) // self.align


class _Launcher:
    def __init__(self, cache: Cache) -> None:
        self._device = cache.k.device
        with _current(self._device):
            self._chip = settings.chip(self._device)
        e4m3 = fp8.E4M3_IN_HARDWARE if self._chip.converts_e4m3 else fp8.E4M3
        self._format = {torch.float8_e4m3fn: e4m3, torch.float8_e5m2: fp8.E5M2}.get(cache.dtype, fp8.PLAIN).value
        self._k, self._v = _Head.of(cache.dim), _Head.of(cache.v_dim)

    def _pages(self, cache: Cache) -> tuple[Tensor, Tensor]:
        return (cache.k.view(torch.uint8), cache.v.view(torch.uint8)) if self._format else (cache.k, cache.v)

    def _constants(self, cache: Cache) -> tuple[int, ...]:
        return *cache.strides, cache.kv_heads, cache.block_size, self._format, *self._k, *self._v


class Write(_Launcher):
    def __init__(self, slots: Tensor, cache: Cache) -> None:
        super().__init__(cache)
        self._slots = slots.long().contiguous()

    def __call__(self, k: Tensor, v: Tensor, cache: Cache) -> None:
        if not (tokens := k.shape[0]):
            return
        k, v = self._k.aligned(k), self._v.aligned(v)
        rows = 8 * _WRITE_THREADS // max(self._k.padded, self._v.padded)
        with _current(self._device):
            kernels.write[(_ceil(tokens * cache.kv_heads, rows),)](
                k, v, *self._pages(cache), self._slots, *self._k.strides(k), *self._v.strides(v),
                tokens, cache.num_blocks * cache.block_size, cache.k_scale, cache.v_scale,
                *self._constants(cache), rows, num_warps=_WRITE_THREADS // self._chip.warp_size, enable_fp_fusion=True,
            )  # fmt: skip


class _Pass(NamedTuple):
    """The launches for the sequences of one kind. See `kernels.attend` for the two limits."""

    tile: Tile
    programs: int
    only_up_to: int
    skip_up_to: int
    part_tokens: int
    splits: int
    prefix_splits: int


class Attend(_Launcher):
    def __init__(self, tables: Tables, cache: Cache, tokens: int, window: int | None) -> None:
        super().__init__(cache)
        self._tables = [table.int().contiguous() for table in tables[:3]]
        self._sequences, self._width = tables.block_tables.shape
        self._tokens, self._window = tokens, min(window or _NO_WINDOW, _NO_WINDOW)
        self._sharing = tables.shared is not None and window is None and self._sequences > 1
        # An argument that a launch does not use still needs its usual type, or it would be another variant.
        self._shared = self._tables[1] if tables.shared is None else tables.shared.contiguous()
        self._unused = torch.empty(4, dtype=torch.float32, device=self._device)

    def _splits(self, programs: int, cache: Cache) -> int:
        """How many ways to split the keys when `programs` tiles a head would leave processors idle."""
        wanted = _ceil(_PROGRAMS_PER_PROCESSOR * self._chip.processors, max(1, programs) * cache.kv_heads)
        longest = min(self._width * cache.block_size, self._window)
        return max(1, min(wanted, longest // _SMALLEST_SPLIT, int(kernels.MAX_PARTS.value) // 2))

    def _passes(self, tiles: settings.Tiles, group: int, cache: Cache) -> list[_Pass]:
        tokens, sequences, small, large = self._tokens, self._sequences, tiles.decode, tiles.prefill
        per_token = _ceil(group, small.rows)
        splits = self._splits(sequences * per_token, cache)
        prefix_splits = self._splits(_ceil(sequences * group, tiles.shared.rows), cache) if self._sharing else 0
        if tokens <= sequences:  # decode, almost certainly, and small tiles are right for whatever else it is
            return [_Pass(small, tokens * group // small.rows + sequences + 1, 0, 0, tokens, splits, prefix_splits)]
        short, busy = max(1, small.rows // group), tokens * group // large.rows
        # Large tiles are bound by arithmetic, so one program to a processor is enough.
        large_splits = self._splits(_PROGRAMS_PER_PROCESSOR * (busy + 1), cache)
        return [
            _Pass(small, (sequences + 1) * per_token, short, 0, (sequences + 1) * short, splits, prefix_splits),
            _Pass(large, busy + sequences + 1, 0, short, tokens, large_splits, 0),
        ]

    def __call__(self, q: Tensor, cache: Cache, scoring: Scoring, out: Tensor, lse: Tensor | None) -> None:
        if self._tokens:
            result = out if self._v.suits(out) else out.new_empty(out.shape)
            with _current(self._device):
                self._launch(self._k.aligned(q), cache, scoring, result, lse)
            if result is not out:
                out.copy_(result)

    def _launch(self, q: Tensor, cache: Cache, scoring: Scoring, out: Tensor, lse: Tensor | None) -> None:
        heads, sizes = q.shape[1], (self._tokens, self._sequences)
        group, tiles = heads // cache.kv_heads, self._chip.tiles(q.dtype, max(self._k.padded, self._v.padded))
        optional = lse, scoring.sinks, scoring.alibi_slopes
        has_lse, has_sinks, has_slopes = (int(x is not None) for x in optional)
        lse, sinks, slopes = (self._unused if x is None else x.float().contiguous() for x in optional)
        cap = scoring.softcap
        factors = scoring.scale * cache.k_scale * (1 / cap if cap else _LOG2E), (cap or 0.0) * _LOG2E, cache.v_scale
        products: tuple[object, ...] = _DTYPES[q.dtype], None, self._k.padded
        if q.dtype is torch.float32:
            products = tl.float32, self._chip.fp32_precision, min(self._k.padded, _FP32_SLICE)
        pages, constants, out_strides = self._pages(cache), self._constants(cache), self._v.strides(out)

        for work in self._passes(tiles, group, cache):
            parts, limits = work.splits + work.prefix_splits, (work.only_up_to, work.skip_up_to)
            part_data = part_lse = self._unused
            if parts > 1:
                part_data = self._unused.new_empty((work.part_tokens, heads, parts, cache.v_dim))
                part_lse = self._unused.new_empty((work.part_tokens, heads, parts))
            launches = [(work.tile, work.programs, work.splits, 0)]
            if work.prefix_splits:
                programs = self._sequences * _ceil(group, tiles.shared.rows)
                launches.append((tiles.shared, programs, work.prefix_splits, work.splits))
            for tile, programs, splits, first_part in launches:
                kernels.attend[programs, cache.kv_heads, splits](
                    q, *pages, out, part_data, lse, part_lse, sinks, slopes, *self._tables, self._shared,
                    *self._k.strides(q), *out_strides, self._width, *sizes, group, self._window,
                    *limits, parts, first_part, has_lse, has_sinks, has_slopes, int(work.prefix_splits > 0), *factors,
                    *constants, *products, tile.rows, tile.keys, first_part > 0,
                    num_warps=tile.warps, num_stages=tile.stages, enable_fp_fusion=True,
                )  # fmt: skip
            if parts > 1:
                kernels.merge[work.part_tokens, _ceil(heads, _MERGE_HEADS)](
                    out, part_data, lse, part_lse, sinks, *self._tables[1:], self._shared, *out_strides, *sizes, heads,
                    *limits, parts, work.splits, has_lse, has_sinks, cache.v_scale, *self._v, _MERGE_HEADS,
                    enable_fp_fusion=True,
                )  # fmt: skip


def precompile(cache: Cache, dtype: torch.dtype) -> None:
    """Launch every variant once, on a step that is all padding and so neither reads nor writes the cache.

    It takes the real cache, because on AMD a tensor's size selects the variant too.
    """
    tokens, sequences, device = 3, 2, cache.k.device
    k = torch.zeros((tokens, cache.kv_heads, cache.dim), dtype=dtype, device=device)
    v = k.new_zeros((tokens, cache.kv_heads, cache.v_dim))
    Write(torch.full((tokens,), -1, device=device), cache)(k, v, cache)
    shapes = (sequences, 1), (sequences + 1,), (sequences,), (sequences, 4)
    tables = Tables(*(torch.zeros(shape, dtype=torch.int32, device=device) for shape in shapes))
    Attend(tables, cache, tokens, None)(k, cache, Scoring(1.0), v, None)
