"""Launch settings by architecture, chosen to avoid spills and to fit shared memory. No GPU has ranked them."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import torch
import triton

INTERPRETED: bool = triton.knobs.runtime.interpret


class Tile(NamedTuple):
    rows: int  # query tokens x the query heads of one KV head
    keys: int
    warps: int
    stages: int  # the page look-up takes stages of its own, so K and V are double-buffered only from 5


class Tiles(NamedTuple):
    decode: Tile
    shared: Tile
    prefill: Tile


# For each architecture, with 16-bit queries: heads of up to 128, then of up to 256. Hopper's matrix instructions
# need 64 rows.
_TABLE = {
    "sm_80": [((16, 64, 4, 5), (64, 32, 8, 5), (128, 32, 8, 5)), ((16, 32, 4, 5), (32, 32, 8, 3), (64, 32, 8, 3))],
    "sm_90": [((16, 64, 4, 5), (64, 32, 4, 5), (128, 64, 8, 5)), ((16, 32, 4, 5), (64, 32, 8, 5), (64, 32, 8, 5))],
    "sm_100": [((16, 64, 4, 5), (64, 32, 4, 5), (128, 64, 8, 3)), ((16, 32, 4, 5), (64, 32, 8, 3), (64, 32, 8, 3))],
    "gfx942": [((16, 64, 4, 1), (64, 32, 4, 1), (128, 32, 4, 1)), ((16, 32, 4, 1), (64, 32, 4, 1), (64, 32, 4, 1))],
    # Any other NVIDIA chip, with as little as 99 KB of shared memory.
    "sm_86": [((16, 64, 4, 5), (64, 32, 8, 3), (128, 32, 8, 3)), ((16, 32, 4, 3), (32, 32, 8, 3), (64, 32, 8, 3))],
}
# fp32 is for checking results rather than for serving, so one modest setting does for every chip.
_FP32 = (16, 32, 8, 1), (32, 16, 8, 1), (32, 32, 8, 1)


class Chip(NamedTuple):
    architecture: str  # a key of the table
    processors: int
    converts_e4m3: bool

    def tiles(self, dtype: torch.dtype, head_size: int) -> Tiles:
        row = _FP32 if dtype is torch.float32 else _TABLE[self.architecture][head_size > 128]
        return Tiles(*(Tile(*tile) for tile in row))

    @property
    def warp_size(self) -> int:
        return 32 if self.architecture.startswith("sm") else 64

    @property
    def fp32_precision(self) -> str:
        """NVIDIA's matrix units round fp32 to 10 bits, unless three products are added up."""
        return "tf32x3" if self.architecture.startswith("sm") else "ieee"


@cache
def chip(device: torch.device) -> Chip:
    """The chip that `device` is, which must be the current one."""
    if INTERPRETED:
        return Chip("sm_90", 2, converts_e4m3=False)  # the interpreter's own conversion is wrong for small values
    target = triton.runtime.driver.active.get_current_target()
    properties = triton.runtime.driver.active.utils.get_device_properties(device.index)
    if target.backend == "hip":
        return Chip("gfx942", properties["multiprocessor_count"], converts_e4m3=False)
    name = f"sm_{target.arch}"
    return Chip(name if name in _TABLE else "sm_86", properties["multiprocessor_count"], target.arch >= 89)
