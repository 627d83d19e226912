"""The entry points of the Numba kernels. They trust every address and index, which `_spans` has checked.

Each takes the address of one record (see `abi`) and may run on many threads at once, which draw tasks from it.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from numba import types

from prefixkv.attention._cpu.abi import LANES, NEXT_TASK, NEXT_WORKER
from prefixkv.attention._cpu.decode import attend_token
from prefixkv.attention._cpu.prefill import attend_rows
from prefixkv.attention._cpu.records import attend_call, merge_at, task_at, write_call
from prefixkv.attention._cpu.simd import copy_bytes, inlined, longs, take_ticket
from prefixkv.attention._cpu.softmax import find_partial, merge_partials

# See `formats`.
_TAGS: dict[torch.dtype, np.generic] = {
    torch.float32: np.float32(0),
    torch.float16: np.int16(0),
    torch.bfloat16: np.uint16(0),
    torch.float8_e4m3fn: np.int8(0),
    torch.float8_e5m2: np.uint8(0),
}
_PAIRS_TAG = np.int32(0)
_WRITE_TOKENS = 16  # in a task


@inlined
def _attend(address: int, tag: Any) -> None:
    call = attend_call(address, 0)
    scratch = call.memory.scratch + take_ticket(address, NEXT_WORKER) * call.memory.scratch_bytes
    while True:
        number, kv_head = divmod(take_ticket(address, NEXT_TASK), call.shape.kv_heads)
        if number >= call.schedule.num_tasks:
            return
        task = task_at(call.schedule.tasks, number)
        if task.is_decode:
            attend_token(call, tag, task, kv_head, scratch)
        else:
            attend_rows(call, tag, task, kv_head, scratch)


@inlined
def _merge(address: int) -> None:
    call = attend_call(address, 0)
    while True:
        number = take_ticket(address, NEXT_TASK)
        if number >= call.schedule.num_merges:
            return
        merge = merge_at(call.schedule.merges, number)
        for head in range(call.shape.kv_heads * call.shape.group):
            merge_partials(call, merge.row, head, find_partial(call, merge.first_partial, head), merge.num_partials)


@inlined
def _write(address: int) -> None:
    call = write_call(address, 0)
    step = call.step
    while True:
        first = _WRITE_TOKENS * take_ticket(address, NEXT_TASK)
        if first >= step.tokens:
            return
        for token in range(first, min(first + _WRITE_TOKENS, step.tokens)):
            slot = longs(step.slots)[token]
            block, offset = divmod(slot, step.block_size)
            for head in range(step.kv_heads if slot >= 0 else 0):
                for pages, rows, size in ((call.k_cache, call.k, step.k_bytes), (call.v_cache, call.v, step.v_bytes)):
                    page = pages.address + block * pages.stride_block + head * pages.stride_head
                    source = rows.address + token * rows.stride_token + head * rows.stride_head
                    copy_bytes(page + offset * pages.stride_token, source, size)


def _compile(entry: Callable[[int], None], name: str) -> Any:
    # Numba's disk cache goes by name and notices changes to this file only, so the name covers all else.
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    entry.__qualname__ = f"{name}_{LANES}_{hashlib.sha256(sources).hexdigest()[:12]}"
    try:
        return numba.cfunc(types.void(types.intp), cache=True, error_model="numpy")(entry)
    except (RuntimeError, OSError):  # nowhere to keep the cache
        return numba.cfunc(types.void(types.intp), error_model="numpy")(entry)


@cache
def attend_kernel(dtype: torch.dtype, in_pairs: bool = False) -> Any:
    """Runs the tasks of an `abi.ATTEND` record over a cache of `dtype`. `in_pairs` is for bf16 queries and keys."""
    tag = _PAIRS_TAG if in_pairs else _TAGS[dtype]
    return _compile(lambda address: _attend(address, tag), f"attend_{tag.dtype}")


@cache
def merge_kernel() -> Any:
    """Runs the merges of an `abi.ATTEND` record."""
    return _compile(lambda address: _merge(address), "merge")


@cache
def write_kernel() -> Any:
    """Runs an `abi.WRITE` record."""
    return _compile(lambda address: _write(address), "write")
