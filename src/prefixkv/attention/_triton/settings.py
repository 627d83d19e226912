"""Launch settings by architecture, chosen to avoid spills and to fit shared memory. No GPU has ranked them."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import torch
import triton

from prefixkv.attention.backend import Cache

INTERPRETED: bool = triton.knobs.runtime.interpret


class Setting(NamedTuple):
    rows: int  # query tokens x the query heads of one KV head
    keys: int
    warps: int
    stages: int  # the page look-up takes stages of its own, so K and V are double-buffered only from 5
    occupancy: int  # programs that one processor holds at once, by their registers and shared memory


class Settings(NamedTuple):
    decode: Setting
    shared: Setting
    prefill: Setting


# For 16-bit queries, by architecture and kind of head. Hopper's matrix instructions need 64 rows.
TABLE = {
    ("sm_80", "128"): ((16, 64, 4, 5, 2), (64, 32, 4, 5, 2), (128, 32, 8, 5, 1)),
    ("sm_80", "256"): ((16, 32, 4, 5, 2), (64, 32, 8, 3, 1), (64, 32, 8, 3, 1)),
    ("sm_80", "576"): ((16, 16, 8, 3, 1), (16, 16, 8, 3, 1), (16, 16, 8, 3, 1)),
    ("sm_80", "latent"): ((16, 32, 8, 3, 1), (16, 32, 8, 3, 1), (16, 32, 8, 3, 1)),
    ("sm_90", "128"): ((16, 64, 4, 5, 2), (64, 32, 4, 5, 2), (128, 64, 8, 5, 1)),
    ("sm_90", "256"): ((16, 32, 4, 5, 2), (64, 32, 8, 5, 1), (64, 32, 8, 5, 1)),
    ("sm_90", "576"): ((16, 32, 8, 3, 1), (32, 16, 8, 3, 1), (32, 16, 8, 3, 1)),
    ("sm_90", "latent"): ((16, 32, 8, 5, 1), (16, 32, 8, 5, 1), (16, 32, 8, 5, 1)),
    ("sm_100", "128"): ((16, 64, 4, 5, 2), (64, 32, 4, 5, 2), (128, 64, 8, 3, 1)),
    ("sm_100", "256"): ((16, 32, 4, 5, 2), (64, 32, 8, 3, 1), (64, 32, 8, 3, 1)),
    ("sm_100", "576"): ((16, 32, 8, 3, 1), (16, 32, 8, 3, 1), (16, 32, 8, 3, 1)),
    ("sm_100", "latent"): ((16, 32, 8, 5, 1), (16, 32, 8, 3, 1), (16, 32, 8, 3, 1)),
    ("gfx942", "128"): ((16, 64, 4, 1, 3), (64, 32, 4, 1, 2), (128, 32, 4, 1, 1)),
    ("gfx942", "256"): ((16, 32, 4, 1, 2), (64, 16, 4, 1, 1), (64, 16, 4, 1, 1)),
    ("gfx942", "576"): ((16, 16, 4, 1, 1), (16, 16, 4, 1, 1), (16, 16, 4, 1, 1)),
    ("gfx942", "latent"): ((16, 16, 4, 1, 1), (32, 16, 4, 1, 1), (32, 16, 4, 1, 1)),
    # Any other NVIDIA chip, with as little as 99 KB of shared memory.
    ("sm_86", "128"): ((16, 32, 4, 5, 2), (64, 32, 8, 3, 1), (128, 32, 8, 3, 1)),
    ("sm_86", "256"): ((16, 32, 4, 3, 2), (32, 32, 8, 3, 1), (64, 32, 8, 3, 1)),
    ("sm_86", "576"): ((16, 16, 8, 3, 1), (16, 16, 8, 3, 1), (16, 16, 8, 3, 1)),
    ("sm_86", "latent"): ((16, 32, 8, 3, 1), (16, 32, 8, 3, 1), (16, 32, 8, 3, 1)),
}


def head_kind(cache: Cache) -> str:
    """The largest head size of a row of the table. The largest heads need less memory if they are latent."""
    size = max(cache.dim, cache.v_dim)
    return "128" if size <= 128 else "256" if size <= 256 else "latent" if cache.is_latent else "576"


class Chip(NamedTuple):
    architecture: str  # as in the table
    processors: int
    converts_e4m3: bool

    def settings(self, dtype: torch.dtype, cache: Cache) -> Settings:
        if dtype is torch.float32:  # for checking results rather than for serving
            warps = 4 if cache.is_latent else 256 // self.warp_size  # more would load a latent's pieces narrowly
            return Settings(*[Setting(16, 16, warps, 1, 1)] * 3)
        return Settings(*(Setting(*setting) for setting in TABLE[self.architecture, head_kind(cache)]))

    @property
    def is_nvidia(self) -> bool:
        return self.architecture.startswith("sm")

    @property
    def warp_size(self) -> int:
        return 32 if self.is_nvidia else 64

    def options(self, warps: int, stages: int = 1) -> dict[str, int]:
        """For the compiler. Unless NVIDIA's is given a limit of registers, it spills a few to fit more programs."""
        limit = {"maxnreg": min(255, 2**16 // (32 * warps))} if self.is_nvidia else {}
        return {"num_warps": warps, "num_stages": stages, **limit}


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
    return Chip(name if (name, "128") in TABLE else "sm_86", properties["multiprocessor_count"], target.arch >= 89)
