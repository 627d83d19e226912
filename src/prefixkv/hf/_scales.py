"""Keeps K and V within the range of a narrow `kv_dtype`, such as fp8's 448."""

from __future__ import annotations

import warnings

import torch
from torch import Tensor


class Scales:
    """Each layer's scales for K and V, from the largest values `peaks[layers, 2]` that a few tokens gave.

    A scale is 1 unless those would clamp. Otherwise it is a power of two, so that other processes arrive at the same
    one and can share a store, and it leaves room for values twice as large.
    """

    def __init__(self, peaks: Tensor, dtype: torch.dtype, kv_dtype: object) -> None:
        peaks, largest = peaks.float().nan_to_num(0, 0, 0), torch.inf
        if isinstance(kv_dtype, torch.dtype) and kv_dtype.is_floating_point and kv_dtype not in (dtype, torch.bfloat16):
            largest = torch.finfo(kv_dtype).max
        scales = torch.where(peaks > largest, (2 * peaks / largest).log2().ceil().exp2(), 1.0)
        self.k, self.v = scales.T.tolist()
        self.can_clamp = largest < torch.inf
        self._limits, self._kv_dtype = scales * largest, kv_dtype
        self._has_warned = False

    def warn_if_clamped(self, peaks: Tensor) -> None:
        if not self._has_warned and len(over := (peaks > self._limits).nonzero()):
            self._has_warned = True
            layer, part = over[0].tolist()
            warnings.warn(
                f"layer {layer}'s {'KV'[part]} reached {peaks[layer, part]:.0f}, and the pool's {self._kv_dtype} holds "
                f"up to {self._limits[layer, part]:.0f} there, so the output loses accuracy: use a wider kv_dtype",
                RuntimeWarning,
                stacklevel=2,
            )
