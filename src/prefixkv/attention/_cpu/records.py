"""Lets the kernels read the records of `abi` where they lie."""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
from numba import types
from numba.core.registry import cpu_target

from prefixkv.attention._cpu import abi
from prefixkv.attention._cpu.simd import I64, jit, primitive


def _reader(record: np.dtype[np.void]) -> Any:
    """Makes a function of the address of an array of `record`, and of an index."""
    kind = numba.from_dtype(record)
    pointer = cpu_target.target_context.get_value_type(kind)
    return primitive(kind, types.int64, types.int64)(
        lambda b, address, index: b.inttoptr(b.add(address, b.mul(index, I64(record.itemsize))), pointer)
    )


attend_call, write_call, task_at, merge_at, _entry = map(
    _reader, (abi.ATTEND, abi.WRITE, abi.TASK, abi.MERGE, abi.ENTRY)
)


@jit
def entry_at(call: Any, index: int) -> Any:
    return _entry(call.schedule.entries, index)
