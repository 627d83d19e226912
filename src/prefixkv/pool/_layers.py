"""A pool's layers, as a step needs them."""

from __future__ import annotations

import operator
from dataclasses import dataclass

import torch

from prefixkv.attention.backend import Cache
from prefixkv.errors import InvalidTypeError, InvalidValueError


@dataclass(frozen=True)
class Layers:
    caches: list[tuple[int, Cache]]  # each layer's group and pages
    windows: tuple[int | None, ...]  # of each group
    num_query_heads: int | None
    dtype: torch.dtype
    backend: str

    def find(self, layer: int) -> tuple[int, Cache]:
        """The group and the pages of the layer that a caller names."""
        if type(layer) is not int:
            try:
                layer = operator.index(layer)
            except TypeError:
                raise InvalidTypeError(f"layer must be an int, not {type(layer).__name__}") from None
        if not 0 <= layer < len(self.caches):
            raise InvalidValueError(f"layer must be from 0 to {len(self.caches) - 1}, not {layer}")
        return self.caches[layer]
