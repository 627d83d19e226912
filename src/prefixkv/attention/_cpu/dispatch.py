"""Sends each sequence of a step to the Numba kernels or to torch."""

from __future__ import annotations

import math
import warnings
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from prefixkv.attention import _reference
from prefixkv.attention._cpu import fused
from prefixkv.attention._cpu.abi import CHUNK
from prefixkv.attention._cpu.schedule import Work
from prefixkv.attention._spans import Span, read_shared_prefixes, read_tables
from prefixkv.attention.backend import Attender, Cache, Queries, Scoring, Writer

# From this many queries on, gathering a sequence's pages is a small part of the work, and torch can gain from matrix
# units. On x86 without them it measures slower than our kernel at any length.
_FEATURES = torch.cpu.get_capabilities()
LONG_PREFILL = math.inf if _FEATURES.get("avx2") and not _FEATURES.get("amx_tile") else 256


@cache
def _native() -> ModuleType | None:
    """The Numba kernels' launchers. If there are none, this says so, once."""
    try:
        import_module("numba")
    except ImportError as error:
        warnings.warn(
            f"prefixkv's CPU attention falls back to torch, which decodes more slowly, because Numba cannot be "
            f"imported ({error}). The 'cpu' extra installs it.",
            RuntimeWarning,
            stacklevel=2,
        )
        return None
    return import_module("prefixkv.attention._cpu.native")


class Write:
    def __init__(self, slots: Tensor, cache: Cache) -> None:
        native = _native()
        self._write: Writer = (native.NativeWrite if native else _reference.Write)(slots, cache)

    def __call__(self, k: Tensor, v: Tensor, cache: Cache) -> None:
        self._write(k, v, cache)


class _Route(NamedTuple):
    """Who takes which of a step's sequences. The kernels, if they take any, also fill the padding."""

    kernels: Attender | None
    fused: list[Span]
    reference: list[Span]


class Attend:
    def __init__(self, queries: Queries, cache: Cache) -> None:
        self._tables = tables = read_tables(queries, cache)
        self._batch_invariant, shared = queries.batch_invariant, queries.shared
        self._prefixes = [] if shared is None else read_shared_prefixes(shared, tables, cache.block_size)
        self._padding: list[int] = np.flatnonzero(tables.positions < 0).tolist()
        self._routes: dict[tuple[int, bool], _Route] = {}

    def _route(self, heads: int, can_fuse: bool, cache: Cache) -> _Route:
        native, tables = _native(), self._tables
        has_kernels = native is not None and min(cache.dim, cache.v_dim) >= CHUNK
        fewest_to_fuse = LONG_PREFILL if has_kernels else 1
        to_fuse: list[Span] = []
        rest: list[Span] = []
        for span in tables.spans:
            fuses = can_fuse and span.queries >= fewest_to_fuse and fused.fits(span, tables, cache)
            (to_fuse if fuses else rest).append(span)
        if not (native and has_kernels and rest):
            return _Route(None, to_fuse, rest)
        work = Work(tables, rest, self._prefixes, self._padding, self._batch_invariant)
        return _Route(native.NativeAttend(work, heads, cache), to_fuse, [])

    def __call__(self, q: Tensor, cache: Cache, scoring: Scoring, out: Tensor, lse: Tensor | None) -> None:
        key = q.shape[1], scoring.softcap is None and scoring.alibi_slopes is None and not self._batch_invariant
        if key not in self._routes:
            self._routes[key] = self._route(*key, cache)
        kernels, to_fuse, rest = self._routes[key]
        if kernels is not None:
            kernels(q, cache, scoring, out, lse)
        elif self._padding:
            out[self._padding] = 0
            if lse is not None:
                lse[self._padding] = -torch.inf
        for span in to_fuse:
            fused.attend_span(span, self._tables, q, cache, scoring, out, lse)
        for span in rest:
            _reference.attend_span(span, self._tables, self._batch_invariant, q, cache, scoring, out, lse)
