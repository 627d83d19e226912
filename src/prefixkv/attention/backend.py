"""What a back end provides, and which one a call gets.

A back end is two classes. Each is built once per step from the step's arrays and then called once per layer, with
arguments that the caller has already checked.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from prefixkv.attention.mask import Mask
from prefixkv.errors import InvalidValueError, MissingExtraError

BACKENDS = ("auto", "triton", "cpu", "reference")
QUERY_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)


class Cache:
    """One layer's K and V pages, which hold `k / k_scale` and `v / v_scale`.

    A *latent* cache has no V of its own: `v` is a view of the first columns of `k`.

    What kernels need is read from the tensors once, because each such read costs as much as a line of Python.
    """

    def __init__(self, k: Tensor, v: Tensor, k_scale: float, v_scale: float) -> None:
        self.k, self.v, self.k_scale, self.v_scale = k, v, k_scale, v_scale
        self.num_blocks, self.block_size, self.kv_heads, self.dim = k.shape
        self.v_dim = v.shape[3]
        self.dtype = k.dtype
        self.scaled = k_scale != 1.0 or v_scale != 1.0
        self.strides = (*k.stride()[:3], *v.stride()[:3])
        self.byte_strides = tuple(stride * k.element_size() for stride in self.strides)
        self.is_latent = (
            k.data_ptr() == v.data_ptr() and self.strides[:3] == self.strides[3:] and self.v_dim <= self.dim
        )
        alignments = k.data_ptr() % 16, v.data_ptr() % 16
        self.form = k.shape[1:], self.v_dim, self.dtype, self.strides, alignments, self.is_latent
        """Equal for the caches that the same compiled kernels can serve."""

    @cached_property
    def as_bytes(self) -> tuple[Tensor, Tensor]:
        return self.k.view(torch.uint8), self.v.view(torch.uint8)


class Tables(NamedTuple):
    """Where a step's sequences are. `shared` is `SharedPrefixes.table`, if the caller opted in."""

    block_tables: Tensor
    query_start: Tensor
    seq_lens: Tensor
    shared: Tensor | None = None


class Queries(NamedTuple):
    """A step's query rows: how many there are, where their keys lie, and which of those they see."""

    tokens: int
    tables: Tables
    mask: Mask = Mask()
    batch_invariant: bool = False

    @property
    def shared(self) -> Tensor | None:
        """The shared prefixes, unless rows may not see all of theirs, or their bits may not depend on sharing."""
        return None if self.mask.is_local or self.batch_invariant else self.tables.shared


class Scoring(NamedTuple):
    """How a layer turns dot products into weights."""

    scale: float
    softcap: float | None = None
    sinks: Tensor | None = None
    alibi_slopes: Tensor | None = None


class Writer(Protocol):
    """Stores `k` and `v` in the slots it was built with. A latent cache takes only `k`."""

    def __call__(self, k: Tensor, v: Tensor, cache: Cache) -> None: ...


class Attender(Protocol):
    """Fills every row of `out`, and of the contiguous `lse` if given, from the tables it was built with."""

    def __call__(self, q: Tensor, cache: Cache, scoring: Scoring, out: Tensor, lse: Tensor | None) -> None: ...


class Backend(Protocol):
    """A back end's module. The `Cache` given here stands for all those of its `form` and size."""

    Write: Callable[[Tensor, Cache], Writer]
    Attend: Callable[[Queries, Cache], Attender]


def choose(name: str, device: torch.device) -> str:
    """The back end that `name` means on `device`."""
    if name == "auto":
        if device.type == "cpu":
            return "cpu"
        return "triton" if device.type == "cuda" and find_spec("triton") else "reference"
    if name == "cpu" and device.type != "cpu":
        raise InvalidValueError(f"backend='cpu' needs CPU tensors, but these are on {device}: use backend='auto'")
    if name == "triton" and find_spec("triton") is None:
        raise MissingExtraError("backend='triton' needs the triton package, which exists for Linux only")
    return name


def load(name: str) -> Backend:
    """Import a back end on first use, since Triton and Numba are each slow to import."""
    return import_module(f"prefixkv.attention._{name}")


# The last few CPU schedules, by everything that they depend on. Every layer of a step passes the same tables.
_recent: deque[tuple[object, Attender]] = deque(maxlen=8)


def attender(backend: str, queries: Queries, cache: Cache) -> Attender:
    """The back end's `Attend` for what the tensors of `queries` hold now."""
    if backend != "cpu":
        return load(backend).Attend(queries, cache)
    tokens, tables, mask, batch_invariant = queries
    values = [(x.dtype, x.shape, x.numpy().tobytes()) if isinstance(x, Tensor) else x for x in (*tables, *mask)]
    key = tokens, batch_invariant, cache.form, cache.num_blocks, torch.get_num_threads(), values
    for known, attend in tuple(_recent):
        if known == key:
            return attend
    attend = load(backend).Attend(queries, cache)
    _recent.appendleft((key, attend))
    return attend
