"""What each kind of layer keeps in a pool."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from prefixkv._checks import check_int, check_number, check_type, describe, is_ordered
from prefixkv.attention.backend import Cache
from prefixkv.attention.tensors import MAX_HEAD_DIM, check_heads
from prefixkv.core.cache.kinds import Chunked, GroupKind, kind_of
from prefixkv.errors import InvalidTypeError, InvalidValueError


@dataclass(frozen=True)
class Paged(ABC):
    """A layer that has a page in each block of its group."""

    _: KW_ONLY
    window: int | None = None
    """A query sees this many keys, its own included."""
    chunk: int | None = None
    """A query sees only the keys of its own chunk of this size."""
    num_query_heads: int | None = None
    """If given, `attend` insists on it and `warmup` tests that ratio of heads."""

    def __post_init__(self) -> None:
        for name in ("window", "chunk", "num_query_heads"):
            if getattr(self, name) is not None:
                self._check_size(name)
        if self.window and self.chunk:
            raise InvalidValueError("a layer in a pool has a window or a chunk, not both")

    def _check_size(self, name: str, *limit: int) -> None:
        object.__setattr__(self, name, check_int(name, getattr(self, name), 1, *limit))

    def _check_scale(self, name: str) -> None:
        object.__setattr__(self, name, check_number(name, getattr(self, name)))

    @property
    def _kind(self) -> GroupKind:
        """The kind of its group."""
        return Chunked(self.chunk) if self.chunk else kind_of(self.window)

    @property
    @abstractmethod
    def _values_per_token(self) -> int:
        """How many elements one token takes."""

    @abstractmethod
    def _view(self, pages: Tensor, block_size: int, page_layout: str) -> Cache:
        """Its K and V in `pages`, which is `[num_blocks, block_size * _values_per_token]`."""


@dataclass(frozen=True)
class KV(Paged):
    """An attention layer that stores K and V. `v_head_dim` is `head_dim` unless given.

    The pool stores `k / k_scale` and `v / v_scale`.
    """

    num_kv_heads: int
    head_dim: int
    v_head_dim: int | None = None
    _: KW_ONLY
    k_scale: float = 1.0
    v_scale: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_size("num_kv_heads")
        self._check_size("head_dim", MAX_HEAD_DIM)
        if self.v_head_dim is None:
            object.__setattr__(self, "v_head_dim", self.head_dim)
        self._check_size("v_head_dim", MAX_HEAD_DIM)
        self._check_scale("k_scale")
        self._check_scale("v_scale")
        check_heads(self.num_query_heads or self.num_kv_heads, self.num_kv_heads)

    @property
    def _values_per_token(self) -> int:
        """K and V of each head."""
        return self.num_kv_heads * (self.head_dim + (self.v_head_dim or self.head_dim))

    def _view(self, pages: Tensor, block_size: int, page_layout: str) -> Cache:
        """A page is K, then V."""
        heads = self.num_kv_heads
        halves = pages.tensor_split([block_size * heads * self.head_dim], dim=1)
        if page_layout == "HND":
            k, v = (torch.unflatten(half, 1, (heads, block_size, -1)).transpose(1, 2) for half in halves)
        else:
            k, v = (torch.unflatten(half, 1, (block_size, heads, -1)) for half in halves)
        return Cache(k.detach(), v.detach(), self.k_scale, self.v_scale)


@dataclass(frozen=True)
class Latent(Paged):
    """Latent attention: one KV head of `head_dim`, whose first `v_head_dim` columns are also V.

    DeepSeek-V3's is `Latent(576, 512)`. The pool stores `k / k_scale`.
    """

    head_dim: int
    v_head_dim: int
    _: KW_ONLY
    k_scale: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_size("head_dim", MAX_HEAD_DIM)
        self._check_size("v_head_dim", self.head_dim)
        self._check_scale("k_scale")

    @property
    def _values_per_token(self) -> int:
        """K alone."""
        return self.head_dim

    def _view(self, pages: Tensor, block_size: int, page_layout: str) -> Cache:
        """With one head, the two layouts are the same."""
        k = torch.unflatten(pages, 1, (block_size, 1, -1))
        return Cache(k.detach(), k[..., : self.v_head_dim].detach(), self.k_scale, self.k_scale)


@dataclass(frozen=True)
class SharedKV:
    """An attention layer that stores nothing. It reads the KV of the earlier layer `source`, with that one's mask."""

    source: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "source", check_int("source", self.source, 0))


@dataclass(frozen=True)
class State:
    """A recurrent layer, which keeps tensors of these `shapes` for each sequence.

    `dtypes` has one for each shape. By default all have the pool's `dtype`.
    """

    shapes: Sequence[Sequence[int]]
    dtypes: Sequence[torch.dtype] | None = None

    def __post_init__(self) -> None:
        if not is_ordered(self.shapes) or not all(map(is_ordered, given := tuple(self.shapes))):
            raise InvalidTypeError(f"shapes must list shapes, as in [(8192, 3)], not {describe(self.shapes)}")
        if not given:
            raise InvalidValueError("shapes is empty: a layer that keeps nothing has None for its spec")
        shapes = tuple(tuple(check_int("a state's size", size, 1) for size in shape) for shape in given)
        object.__setattr__(self, "shapes", shapes)
        if self.dtypes is not None:
            if not is_ordered(self.dtypes) or len(dtypes := tuple(self.dtypes)) != len(shapes):
                raise InvalidValueError(f"dtypes must list one for each of {len(shapes)} shapes, not {self.dtypes}")
            for dtype in dtypes:
                check_type("each of dtypes", dtype, torch.dtype)
            object.__setattr__(self, "dtypes", dtypes)

    def _tensors(self, default: torch.dtype) -> list[tuple[Sequence[int], torch.dtype, int]]:
        """The shape, dtype and bytes of each tensor."""
        dtypes = self.dtypes or [default] * len(self.shapes)
        return [(shape, dtype, math.prod(shape) * dtype.itemsize) for shape, dtype in zip(self.shapes, dtypes)]


Spec = KV | Latent | SharedKV | State | None
MAX_LAYERS = 2**12


def read_specs(given: Sequence[Spec]) -> tuple[Spec, ...]:
    if not is_ordered(given):
        raise InvalidTypeError(f"specs must list a KV, Latent, SharedKV or State for each layer, not {describe(given)}")
    specs = tuple(given)
    check_int("the number of layers", len(specs), 1, MAX_LAYERS)
    for layer, spec in enumerate(specs):
        check_type(f"specs[{layer}]", spec, KV, Latent, SharedKV, State, type(None))
        if isinstance(spec, SharedKV) and not (spec.source < layer and isinstance(specs[spec.source], Paged)):
            raise InvalidValueError(f"the source of specs[{layer}] must be an earlier KV or Latent, not {spec.source}")
    if not any(specs):
        raise InvalidValueError("no layer keeps anything: specs needs a KV, a Latent or a State")
    return specs
