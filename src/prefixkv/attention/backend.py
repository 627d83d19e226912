"""What a back end provides, and which one a call gets.

A back end is two classes. Each is built once per step from the step's arrays and then called once per layer, with
arguments that the caller has already checked.
"""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from prefixkv.errors import InvalidValueError, MissingExtraError

BACKENDS = ("auto", "triton", "cpu", "reference")
QUERY_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)


class Cache:
    """One layer's K and V pages, which hold `k / k_scale` and `v / v_scale`.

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


class Tables(NamedTuple):
    """Where a step's sequences are. `shared` is `SharedPrefixes.table`, if the caller opted in."""

    block_tables: Tensor
    query_start: Tensor
    seq_lens: Tensor
    shared: Tensor | None = None


class Scoring(NamedTuple):
    """How a layer turns dot products into weights."""

    scale: float
    softcap: float | None = None
    sinks: Tensor | None = None
    alibi_slopes: Tensor | None = None


class Writer(Protocol):
    """Stores `k` and `v` in the slots it was built with."""

    def __call__(self, k: Tensor, v: Tensor, cache: Cache) -> None: ...


class Attender(Protocol):
    """Fills every row of `out`, and of the contiguous `lse` if given, from the tables it was built with."""

    def __call__(self, q: Tensor, cache: Cache, scoring: Scoring, out: Tensor, lse: Tensor | None) -> None: ...


class Backend(Protocol):
    """A back end's module. The `Cache` given here stands for all those of the same sizes and dtype."""

    Write: Callable[[Tensor, Cache], Writer]
    Attend: Callable[[Tables, Cache, int, int | None], Attender]  # the last two: query tokens, window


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
