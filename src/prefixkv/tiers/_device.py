"""Copies blocks between the pool and rows of host memory, once, in the byte order of `KVPool.read_blocks`."""

from __future__ import annotations

import mmap
import weakref
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from prefixkv.errors import InvalidValueError
from prefixkv.pool import KVPool, call_before_steps, view_blocks
from prefixkv.tiers._format import Row
from prefixkv.tiers._lanes import Lane

Pairs = Iterable[tuple[int, Row]]

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device


def _pinned(size: int, device: torch.device) -> Row:
    """`size` bytes that stay pinned until their last view goes.

    torch's `pin_memory=True` would round the size up to a power of two, and keep the memory after it is freed.
    """
    cuda: Any = torch.cuda
    runtime, page = cuda.cudart(), mmap.PAGESIZE
    memory = np.empty(size + 2 * page, np.uint8)  # so that no pinned page holds anything else
    start = -memory.ctypes.data % page
    address = memory.ctypes.data + start
    if error := int(runtime.cudaHostRegister(address, size, _PORTABLE)):
        # CUDA keeps the error until it is read, and torch reads it after each launch. Let that be a launch of ours.
        with suppress(RuntimeError):
            torch.ones(1, device=device)
        raise RuntimeError(f"cudaHostRegister failed with error {error}")
    weakref.finalize(memory, runtime.cudaHostUnregister, address).atexit = False
    return memory[start : start + size]


class Device:
    """On a GPU, a copy is only launched, on the current stream: see `Lane`."""

    def __init__(self, pool: KVPool) -> None:
        self.location, self.num_blocks, self.block_bytes = pool.device, pool.num_blocks, pool.bytes_per_block
        # `read_blocks` and `write_blocks` would copy twice, and through memory that is not pinned.
        self._blocks = view_blocks(pool)
        self._page_shape = tuple(self._blocks.shape[1:])
        with torch.inference_mode(False):  # Or it could not be written outside that mode.
            self._aside = torch.empty(self._page_shape, dtype=torch.uint8, device=pool.device)
        # numpy copies on the calling thread alone, and leaves torch's threads to the model.
        self._array = self._blocks.numpy() if pool.device.type == "cpu" else None
        self._is_cuda = pool.device.type == "cuda"
        self.spill_lane = Lane(pool.device)
        if self._is_cuda:
            call_before_steps(pool, self.spill_lane.hold_up_caller)

    def allocate(self, count: int) -> Row:
        """`[count, block_bytes]` of host memory, pinned if the pool is on a GPU."""
        shape = count, self.block_bytes
        try:
            if not self._is_cuda or not count:
                return np.empty(shape, np.uint8)
            with torch.cuda.device(self._blocks.device):
                return _pinned(count * self.block_bytes, self._blocks.device).reshape(shape)
        except (MemoryError, ValueError, RuntimeError) as error:
            size = count * self.block_bytes / 2**30
            raise InvalidValueError(
                f"{size:.1f} GiB of host memory cannot be had: lower host_blocks or queue_bytes"
            ) from error

    def read(self, pairs: Pairs) -> None:
        for block, row in pairs:
            if self._array is not None:
                row.reshape(self._page_shape)[:] = self._array[block]
            else:
                self._tensor(row).copy_(self._blocks[block], non_blocking=self._is_cuda)

    def write(self, pairs: Pairs) -> None:
        for block, row in pairs:
            if self._array is not None:
                self._array[block] = row.reshape(self._page_shape)
            else:
                self._blocks[block].copy_(self._tensor(row), non_blocking=self._is_cuda)

    def set_aside(self, block: int) -> None:
        """Keep one block's bytes on the device."""
        self._aside.copy_(self._blocks[block])

    def read_set_aside(self, row: Row) -> None:
        self._tensor(row).copy_(self._aside, non_blocking=self._is_cuda)

    def _tensor(self, row: Row) -> torch.Tensor:
        return torch.from_numpy(row if row.flags.writeable else row.copy()).view(self._page_shape)
