"""A pool's attention layers, as a step needs them."""

from __future__ import annotations

import operator
from typing import NamedTuple

import torch
from torch import Tensor

from prefixkv.attention.backend import Cache
from prefixkv.errors import InvalidTypeError, InvalidValueError
from prefixkv.pool._plan import Plan
from prefixkv.pool._specs import Paged, SharedKV


class Layer(NamedTuple):
    number: Tensor  # 0-d, for compiled graphs
    group: int
    cache: Cache
    spec: Paged  # its own, or that of the layer whose KV it shares
    inputs: tuple[str, ...]  # those of "k" and "v" that `attend` takes
    likeness: int  # equal for layers that differ only in their pages and scales


class Layers:
    def __init__(self, plan: Plan, caches: dict[int, Cache], backend: str) -> None:
        self.dtype, self.backend, self._specs = plan.dtype, backend, plan.specs
        self.attention: dict[int, Layer] = {}
        # For a compiled graph that does not know its layer: the sizes of V, by the size of K and the number of inputs.
        self.v_dims: dict[tuple[int, int], list[int]] = {}
        likenesses: dict[object, int] = {}
        for index, spec in enumerate(plan.specs):
            owner = spec.source if isinstance(spec, SharedKV) else index
            if owner in caches:
                group, cache, paged = plan.grouping.places[owner][0], caches[owner], plan.paged[owner]
                inputs = () if owner != index else ("k",) if cache.is_latent else ("k", "v")
                likeness = likenesses.setdefault((group, cache.form, paged.num_query_heads, inputs), len(likenesses))
                number = torch.tensor(index, device="cpu")
                self.attention[index] = Layer(number, group, cache, paged, inputs, likeness)
                if cache.v_dim not in (v_dims := self.v_dims.setdefault((cache.dim, len(inputs)), [])):
                    v_dims.append(cache.v_dim)

    def index(self, layer: object) -> int:
        """The number of the layer that a caller names."""
        try:
            index: int = layer if type(layer) is int else operator.index(layer)  # type: ignore[arg-type]
        except TypeError:
            raise InvalidTypeError(f"layer must be an int, not {type(layer).__name__}") from None
        if not 0 <= index < len(self._specs):
            raise InvalidValueError(f"layer must be from 0 to {len(self._specs) - 1}, not {index}")
        return index

    def find(self, layer: object) -> Layer:
        if (index := self.index(layer)) not in self.attention:
            raise InvalidValueError(f"layer {index} has no KV: its spec is {self._specs[index]}")
        return self.attention[index]
