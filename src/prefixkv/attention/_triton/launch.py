"""Launches the Triton kernels. Grids follow from the tensors' shapes, never from their values.

Whatever is the same for every layer of a step is worked out once.
"""

from __future__ import annotations

import math
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from prefixkv.attention._triton import arguments, fp8, settings
from prefixkv.attention._triton.arguments import Form, Head, Mask, Partials, Pass, Results, Rows, Slots, Step, Tile
from prefixkv.attention._triton.attend import attend
from prefixkv.attention._triton.merge import merge
from prefixkv.attention._triton.settings import Chip, Setting
from prefixkv.attention._triton.variants import Variant
from prefixkv.attention._triton.write import write
from prefixkv.attention.backend import FP8_DTYPES, Cache, Queries, Scoring, Tables
from prefixkv.errors import InvalidValueError

_PRODUCTS = {torch.float32: arguments.FP32, torch.float16: arguments.FP16, torch.bfloat16: arguments.BF16}
if settings.INTERPRETED:
    _PRODUCTS[torch.bfloat16] = arguments.FP32  # the interpreter multiplies bf16's bits as if they were integers

_LOG2E = math.log2(math.e)
_ENDLESS = 2**30  # more keys or queries than any sequence has
_WRITE_THREADS = 128  # each stores 8 elements at once, and at least 2 of a head's narrowest piece
_MERGE_HEADS, _MERGE_ELEMENTS = 2, 4096  # at a time, in one program
_SMALLEST_SPLIT = 128  # keys
_STAY: AbstractContextManager[object] = nullcontext()


def _ceil(n: int, step: int) -> int:
    return -(-n // step)


def _current(device: torch.device) -> AbstractContextManager[object]:
    """Triton launches on the current device, wherever the tensors are."""
    if device.type == "cuda":
        return _STAY if torch.cuda.current_device() == device.index else torch.cuda.device(device)
    if device.type == "cpu" and settings.INTERPRETED:
        return _STAY
    raise InvalidValueError(
        f"backend='triton' needs GPU tensors, but these are on {device}: use backend='auto', or set "
        f"TRITON_INTERPRET=1 before Triton is imported to run CPU tensors under its interpreter"
    )


def _widths(dim: int, most: int) -> list[int]:
    """Cut a head into pieces of at most `most`. One piece will do if it wastes less than a quarter."""

    def padded(size: int) -> int:
        return max(16, 1 << (size - 1).bit_length())

    width = min(most, padded(dim) if 4 * dim > 3 * padded(dim) else max(16, padded(dim) // 2))
    return [min(width, padded(dim - start)) for start in range(0, dim, width)]


def _constants(*values: Any) -> list[Any]:
    return [tuple(_constants(*value)) if isinstance(value, list) else tl.constexpr(value) for value in values]


def _rows(x: Tensor, align: int) -> Rows | None:
    """`None` unless `x` is laid out as the variants assume."""
    token, head, element = x.stride()
    if (element != 1 and x.shape[2] > 1) or (token | head) % align or x.data_ptr() % 16 or token | head >= 2**31:
        return None
    return Rows(x, token // align, head // align)


def _input_rows(x: Tensor, align: int) -> Rows:
    return _rows(x, align) or _new_rows(x.new_empty(x.shape).copy_(x), align)


def _new_rows(x: Tensor, align: int) -> Rows:
    _, heads, dim = x.shape
    return Rows(x, heads * dim // align, dim // align)


class _Kernels:
    """The variants for one form of cache and one dtype of queries."""

    def __init__(self, chip: Chip, cache: Cache, dtype: torch.dtype) -> None:
        self.chip, self.settings = chip, chip.settings(dtype, cache)
        self.k_align, self.v_align = math.gcd(cache.dim, 8), math.gcd(cache.v_dim, 8)
        most = chip.warp_size if dtype is torch.float32 else _ENDLESS  # wider products of fp32 spill
        k_widths, out_widths = _widths(cache.dim, most), _widths(cache.v_dim, _ENDLESS)
        v_widths = k_widths[: _ceil(cache.v_dim, k_widths[0])] if cache.is_latent else out_widths
        k = Head(*_constants(*cache.strides[:3], cache.dim, self.k_align, k_widths))
        v = Head(*_constants(*cache.strides[3:], cache.v_dim, self.v_align, v_widths))
        e4m3 = fp8.E4M3_IN_HARDWARE if chip.converts_e4m3 else fp8.E4M3
        stored = {torch.float8_e4m3fn: e4m3, torch.float8_e5m2: fp8.E5M2}.get(cache.dtype, fp8.PLAIN)
        self.form = Form(k, v, *_constants(cache.kv_heads, cache.block_size, stored.value, cache.is_latent))

        is_half = dtype is torch.bfloat16 and cache.dtype in FP8_DTYPES  # see `attend._load_queries`
        products = _PRODUCTS[torch.float16 if is_half else dtype]
        self.attend = {
            role: (
                Variant(attend, **chip.options(setting.warps, setting.stages)),
                Tile(*_constants(setting.rows, setting.keys, role == "shared", products.value)),
            )
            for role, setting in self.settings._asdict().items()
        }
        self.write = Variant(write, **chip.options(_WRITE_THREADS // chip.warp_size))
        widths = k_widths + v_widths
        self.write_rows = tl.constexpr(max(8 * _WRITE_THREADS // max(widths), 2 * _WRITE_THREADS // min(widths)))
        self.merge = Variant(merge, **chip.options(warps=4))
        parts = min(16, _MERGE_ELEMENTS // _MERGE_HEADS >> (cache.v_dim - 1).bit_length())
        self.merge_constants = Head(*v[:-1], *_constants(out_widths)), *_constants(_MERGE_HEADS, parts)


@cache
def _known_kernels(chip: Chip, device: torch.device) -> dict[object, _Kernels]:
    return {}


def _find_kernels(cache: Cache, dtype: torch.dtype) -> _Kernels:
    with _current(device := cache.k.device):
        known = _known_kernels(chip := settings.chip(device), device)
    if (key := (cache.form, dtype)) not in known:
        known[key] = _Kernels(chip, cache, dtype)
    return known[key]


def _pages(cache: Cache) -> tuple[Tensor, Tensor]:
    return cache.as_bytes if cache.dtype in FP8_DTYPES else (cache.k, cache.v)


class Write:
    def __init__(self, slots: Tensor, cache: Cache) -> None:
        self._tokens, self._device = slots.shape[0], cache.k.device
        self._slots = Slots(slots.long().contiguous(), self._tokens, cache.num_blocks)
        self._kernels: dict[torch.dtype, _Kernels] = {}

    def __call__(self, k: Tensor, v: Tensor, cache: Cache) -> None:
        if (kernels := self._kernels.get(k.dtype)) is None:
            kernels = self._kernels[k.dtype] = _find_kernels(cache, k.dtype)
        if self._tokens:
            k_rows = _input_rows(k, kernels.k_align)
            v_rows = k_rows if cache.is_latent else _input_rows(v, kernels.v_align)
            grid = _ceil(self._tokens * cache.kv_heads, kernels.write_rows.value), 1, 1
            layer = k_rows, v_rows, *_pages(cache), self._slots, cache.k_scale, cache.v_scale
            with _current(self._device):
                kernels.write(grid, *layer, kernels.form, kernels.write_rows)


class _Launches(NamedTuple):
    """All that attention launches for one number of query heads."""

    kernels: _Kernels
    passes: list[tuple[Variant, tuple[int, int, int], tuple[Step, Mask, Pass, Form, Tile]]]
    partial_floats: int  # 0 if nothing is merged
    partial_offsets: tuple[int, int]
    merge_grid: tuple[int, int, int]


class Attend:
    def __init__(self, queries: Queries, cache: Cache) -> None:
        self._queries, self._device = queries, cache.k.device
        self._tables = Tables(*(table.int().contiguous() for table in queries.tables[:3]))
        window, chunk, until = queries.mask
        reach = min(window or _ENDLESS, _ENDLESS), chunk or _ENDLESS
        self._mask = Mask(*reach, self._ints(until), int(until is not None))
        self._most_keys = min(queries.tables.block_tables.shape[1] * cache.block_size, *reach)
        self._unused = torch.empty(4, dtype=torch.float32, device=self._device)
        self._launches: dict[tuple[int, torch.dtype], _Launches] = {}

    def _ints(self, x: Tensor | None) -> Tensor:
        return self._tables.query_start if x is None else x.int().contiguous()

    def _roles(self, decode: Setting, group: int, has_shared: bool) -> list[tuple[str, int, int]]:
        """The variant of each pass, and the fewest and most queries of the sequences that it takes."""
        if self._queries.batch_invariant:
            return [("prefill", 1, _ENDLESS)]
        roles = [("decode", 1, _ENDLESS)]  # almost certainly all it is, and small tiles are right for anything else
        if self._queries.tokens > len(self._tables.seq_lens):
            short = max(1, decode.rows // group)
            roles = [("decode", 1, short), ("prefill", short + 1, _ENDLESS)]
        return roles + [("shared", 1, _ENDLESS)] * has_shared

    def _plan(self, heads: int, dtype: torch.dtype, cache: Cache) -> _Launches:
        kernels, group, tokens = _find_kernels(cache, dtype), heads // cache.kv_heads, self._queries.tokens
        sequences, width = self._tables.block_tables.shape
        shared = self._queries.shared if sequences > 1 else None
        has_shared = shared is not None
        step = Step(*self._tables[:3], self._ints(shared), int(has_shared), width, tokens, sequences, group)
        can_split = self._most_keys >= 2 * _SMALLEST_SPLIT and not self._queries.batch_invariant

        passes, num_partials = [], 0
        for role, fewest, most in self._roles(kernels.settings.decode, group, has_shared):
            setting, (variant, tile) = getattr(kernels.settings, role), kernels.attend[role]
            wanted = max(1, setting.occupancy * kernels.chip.processors // cache.kv_heads)
            plan = Pass(fewest, most, wanted, _SMALLEST_SPLIT if can_split else _ENDLESS, num_partials)
            # Each item that has rows may leave one tile partly empty.
            queries = sequences if role == "shared" else min(tokens, most * (sequences + 1))
            tiles = queries * group // setting.rows + min(sequences + 1, queries // fewest)
            extra = min(wanted, tiles * (self._most_keys // _SMALLEST_SPLIT)) * can_split
            grid = max(1, tiles + extra) * cache.kv_heads, 1, 1
            passes.append((variant, grid, (step, self._mask, plan, kernels.form, tile)))
            num_partials += extra * setting.rows // group + sequences * has_shared

        lse_at = num_partials * heads * cache.v_dim
        places_at = lse_at + num_partials * heads
        merge_grid = tokens, min(_ceil(heads, _MERGE_HEADS), _ceil(8 * kernels.chip.processors, tokens)), 1
        return _Launches(kernels, passes, num_partials and places_at + 4 * tokens, (lse_at, places_at), merge_grid)

    def _optional(self, x: Tensor | None) -> tuple[Tensor, int]:
        return (self._unused, 0) if x is None else (x.float().contiguous(), 1)

    def __call__(self, q: Tensor, cache: Cache, scoring: Scoring, out: Tensor, lse: Tensor | None) -> None:
        if not self._queries.tokens:
            return
        if (launches := self._launches.get(key := (q.shape[1], q.dtype))) is None:
            launches = self._launches[key] = self._plan(*key, cache)
        kernels, passes, floats, offsets, merge_grid = launches
        scale, cap, sinks, slopes = scoring
        factors = scale * cache.k_scale * (1 / cap if cap else _LOG2E), (cap or 0.0) * _LOG2E, cache.v_scale
        weighting = arguments.Scoring(*factors, *self._optional(sinks), *self._optional(slopes))
        out_rows = _rows(out, kernels.v_align) or _new_rows(out.new_empty(out.shape), kernels.v_align)
        results = Results(out_rows, *self._optional(lse))
        # Not kept between calls: a CUDA graph must own the memory that it writes.
        partials = Partials(self._unused.new_empty(floats) if floats else self._unused, int(floats > 0), *offsets)
        layer = _input_rows(q, kernels.k_align), *_pages(cache), results, partials, weighting
        with _current(self._device):
            for variant, grid, fixed in passes:
                variant(grid, *layer, *fixed)
            if floats:
                kernels.merge(merge_grid, results, partials, weighting, key[0], *kernels.merge_constants)
        if out_rows.data is not out:
            out.copy_(out_rows.data)


def precompile(cache: Cache, dtype: torch.dtype) -> None:
    """Launch every variant once, on a step that is all padding and so neither reads nor writes the cache."""
    tokens, sequences, device = 3, 2, cache.k.device
    k = torch.zeros((tokens, cache.kv_heads, cache.dim), dtype=dtype, device=device)
    v = k.new_zeros((tokens, cache.kv_heads, cache.v_dim))
    Write(torch.full((tokens,), -1, device=device), cache)(k, v, cache)
    shapes = (sequences, 1), (sequences + 1,), (sequences,), (sequences, 4)
    tables = Tables(*(torch.zeros(shape, dtype=torch.int32, device=device) for shape in shapes))
    Attend(Queries(tokens, tables), cache)(k, cache, Scoring(1.0), v, None)
