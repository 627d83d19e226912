"""Compiles a kernel once for each set of constants, and launches it without Triton's dispatch.

Triton would compile again for a number that is 1 or divisible by 16, and for a tensor with another alignment or, on
AMD, size. It also spends more time on finding that out than on the launch. So a variant is compiled from stand-ins
about which nothing can be assumed, which makes it right for all values.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from prefixkv.attention._triton.settings import INTERPRETED


class _StandIn:
    """What Triton asks of a tensor when it compiles."""

    def __init__(self, dtype: torch.dtype, address: int) -> None:
        self.dtype, self._address = dtype, address

    def data_ptr(self) -> int:
        return self._address

    def ptr_range(self) -> int:
        return 2**62


def _stand_in(value: Any, keeps_alignment: bool) -> Any:
    if isinstance(value, Tensor):
        return _StandIn(value.dtype, value.data_ptr() % 16 if keeps_alignment else 4)
    if hasattr(value, "_asdict"):
        return type(value)(*(_stand_in(item, name == "data") for name, item in value._asdict().items()))
    if isinstance(value, tuple):
        return tuple(_stand_in(item, False) for item in value)
    return 3 if isinstance(value, int) else value


class Variant:
    """All calls must have the same constants and dtypes, and the same alignment of tensors that are not in a group."""

    def __init__(self, kernel: Any, **options: int) -> None:
        self._kernel, self._options = kernel, options
        self._compiled: Any = kernel if INTERPRETED else None

    def __call__(self, grid: tuple[int, int, int], *arguments: Any) -> None:
        if self._compiled is None:
            stand_ins = (_stand_in(argument, True) for argument in arguments)
            self._compiled = self._kernel.warmup(*stand_ins, grid=grid, enable_fp_fusion=True, **self._options)
        self._compiled[grid](*arguments)
