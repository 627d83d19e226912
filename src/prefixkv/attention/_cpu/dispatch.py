"""Sends each sequence of a step to the Numba kernels or to torch."""

from __future__ import annotations

import math
import warnings
from functools import cache
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from prefixkv.attention import _reference
from prefixkv.attention._cpu import fused
from prefixkv.attention._cpu.abi import CHUNK
from prefixkv.attention._spans import Span, read_groups, read_spans
from prefixkv.attention.backend import Attender, Cache, Scoring, Tables, Writer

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


class Attend:
    def __init__(self, tables: Tables, cache: Cache, tokens: int, window: int | None) -> None:
        self._blocks, self._spans = read_spans(tables, cache, tokens, window)
        self._window = window
        self._groups = []
        if tables.shared is not None and window is None:
            self._groups = read_groups(tables.shared, self._blocks, self._spans, cache.block_size)
        self._padding: list[int] = []
        row = 0
        for span in self._spans:
            self._padding += range(row, span.row)
            row = span.row + span.queries
        self._padding += range(row, tokens)
        self._routes: dict[tuple[int, bool], tuple[Attender | None, list[Span]]] = {}

    def _route(self, heads: int, plain: bool, cache: Cache) -> tuple[Attender | None, list[Span]]:
        """The kernels' share of the step, and the sequences that are left to torch."""
        native = _native()
        if native is None or min(cache.dim, cache.v_dim) < CHUNK:
            return None, self._spans
        ours: list[Span] = []
        theirs: list[Span] = []
        for span in self._spans:
            long = plain and span.queries >= LONG_PREFILL and fused.fits(span, cache, self._window)
            (theirs if long else ours).append(span)
        if not ours:
            return None, theirs
        return native.NativeAttend(self._blocks, ours, self._groups, self._padding, self._window, heads, cache), theirs

    def __call__(self, q: Tensor, cache: Cache, scoring: Scoring, out: Tensor, lse: Tensor | None) -> None:
        plain = scoring.softcap is None and scoring.alibi_slopes is None
        key = q.shape[1], plain
        if key not in self._routes:
            self._routes[key] = self._route(*key, cache)
        kernels, rest = self._routes[key]
        if kernels is not None:
            kernels(q, cache, scoring, out, lse)
        elif self._padding:
            out[self._padding] = 0
            if lse is not None:
                lse[self._padding] = -torch.inf
        for span in rest:
            blocks = torch.from_numpy(self._blocks[span.sequence])
            if plain and fused.fits(span, cache, self._window):
                fused.attend_span(span, blocks, q, cache, scoring, out, lse)
            else:
                _reference.attend_span(span, blocks, self._window, q, cache, scoring, out, lse)
