"""Where each layer's bytes lie in a block or in a working state. It follows from the specs, and takes no memory."""

from __future__ import annotations

import json
import sys
from dataclasses import asdict, dataclass
from typing import Any

import torch

from prefixkv._checks import check_int
from prefixkv.attention.backend import FP8_DTYPES, QUERY_DTYPES
from prefixkv.attention.tensors import check_dtype_pair
from prefixkv.core.cache.kinds import as_windows
from prefixkv.errors import InvalidTypeError, InvalidValueError
from prefixkv.pool._groups import group_layers
from prefixkv.pool._specs import KV, Paged, Spec, State

_STATE_ALIGNMENT = 16  # bytes, as vector loads want
# Without attention any size of block would do. This many to a checkpoint are usual in hybrid models.
_BLOCKS_WITHOUT_ATTENTION = 128


@dataclass(frozen=True)
class Padding:
    """The bytes of a pool's blocks that hold nothing."""

    groups: tuple[int, ...]
    """In one block of each group."""
    checkpoint: int
    """In all the blocks of one checkpoint."""
    fraction: float
    """Their share of one block of every group, or of a checkpoint if that is more."""


def _round_up(size: int, step: int) -> int:
    return -(-size // step) * step


class Plan:
    def __init__(
        self,
        specs: tuple[Spec, ...],
        block_size: int,
        dtype: torch.dtype,
        kv_dtype: torch.dtype | None,
        page_layout: str,
    ) -> None:
        self.specs, self.block_size = specs, check_int("block_size", block_size, 1)
        self.dtype, self.kv_dtype, self.page_layout = dtype, dtype if kv_dtype is None else kv_dtype, page_layout
        for name, allowed in (("dtype", QUERY_DTYPES), ("kv_dtype", QUERY_DTYPES + FP8_DTYPES)):
            if (given := getattr(self, name)) not in allowed:
                raise InvalidTypeError(f"{name} must be one of {', '.join(map(str, allowed))}, not {given!r}")
        check_dtype_pair(dtype, self.kv_dtype)
        if page_layout not in ("HND", "NHD"):
            raise InvalidValueError(f"page_layout must be 'HND' or 'NHD', not {page_layout!r}")

        self.paged = {layer: spec for layer, spec in enumerate(specs) if isinstance(spec, Paged)}
        self.grouping = group_layers({layer: (spec._kind, self.page_bytes(spec)) for layer, spec in self.paged.items()})
        self.states: dict[int, list[tuple[tuple[int, ...], torch.dtype, slice]]] = {}  # each tensor's shape and bytes
        end = self._state_bytes = 0
        for layer, spec in enumerate(specs):
            for shape, kind, size in spec._tensors(dtype) if isinstance(spec, State) else ():
                self.states.setdefault(layer, []).append((tuple(shape), kind, slice(end, end + size)))
                end, self._state_bytes = _round_up(end + size, _STATE_ALIGNMENT), self._state_bytes + size

        self.block_bytes = self.grouping.block_bytes or _round_up(
            -(-end // _BLOCKS_WITHOUT_ATTENTION), _STATE_ALIGNMENT
        )
        self.checkpoint_blocks = -(-end // self.block_bytes)
        self.working_state_bytes = _round_up(self.checkpoint_blocks * self.block_bytes, _STATE_ALIGNMENT)
        # Memory is `[slots, num_blocks, slot_bytes]`. With pages of one size, each layer's lie side by side.
        sizes = {self.page_bytes(spec) for spec in self.paged.values()}
        self.slot_bytes = sizes.pop() if len(sizes) == 1 else self.block_bytes

    def page_bytes(self, spec: Paged) -> int:
        return self.block_size * spec._values_per_token * self.kv_dtype.itemsize

    def padding(self) -> Padding:
        unused, checkpoint = self.grouping.unused, self.checkpoint_blocks * self.block_bytes - self._state_bytes
        per_block = sum(unused) / max(1, len(unused)), checkpoint / max(1, self.checkpoint_blocks)
        return Padding(unused, checkpoint, max(per_block) / self.block_bytes)

    def fingerprint(self) -> str:
        common = {"format": 1, "byteorder": sys.byteorder, "dtype": str(self.dtype), "kv_dtype": str(self.kv_dtype)}
        return json.dumps(common | (self._describe_uniform() or self._describe()), separators=(",", ":"), default=str)

    def _describe_uniform(self) -> dict[str, Any] | None:
        """The description of layers of one shape, with or without windows. Stored entries are keyed by this text."""
        specs = [spec for spec in self.specs if isinstance(spec, KV) and spec.chunk is None]
        shapes = {(spec.num_kv_heads, spec.head_dim, spec.v_head_dim) for spec in specs}
        if len(specs) < len(self.specs) or len(shapes) > 1:
            return None
        places = (self.grouping.places[layer] for layer in range(len(specs)))
        return {
            "page": [self.page_layout, self.block_size, *shapes.pop()],
            "windows": as_windows(self.grouping.kinds),
            "layers": [(group, offset // self.slot_bytes) for group, offset in places],
            "scales": [[spec.k_scale for spec in specs], [spec.v_scale for spec in specs]],
        }

    def _describe(self) -> dict[str, Any]:
        def fields(spec: Spec) -> dict[str, Any]:
            return {name: value for name, value in asdict(spec).items() if name != "num_query_heads"} if spec else {}

        return {
            "page": [self.page_layout, self.block_size],
            "block_bytes": self.block_bytes,
            "specs": [(type(spec).__name__, fields(spec)) for spec in self.specs],
            "layers": [self.grouping.places.get(layer) for layer in range(len(self.specs))],
        }
