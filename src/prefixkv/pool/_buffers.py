"""Moves a step's arrays to the device in one transfer, into new memory or into buffers that never move."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from prefixkv._checks import check_int
from prefixkv.attention.backend import Tables
from prefixkv.errors import InvalidValueError

if TYPE_CHECKING:
    from prefixkv.core.scheduling.layout import Layout


class Sizes(NamedTuple):
    tokens: int
    sequences: int
    width: int


class Uploaded(NamedTuple):
    """Views of one device buffer. `slots` and `tables` have an item per layer group."""

    token_ids: Tensor
    positions: Tensor
    query_start: Tensor
    seq_lens: Tensor
    slots: list[Tensor]
    tables: list[Tables]
    seq_indices: Tensor | None


def _shapes(sizes: Sizes, groups: int) -> list[tuple[tuple[int, ...], int]]:
    """The shape and item size of each array, in the order of the buffer."""
    tokens, sequences, width = sizes
    per_group = [((tokens,), 8), ((sequences, width), 4), ((sequences, 4), 4)]
    per_sequence = (sequences,), 4
    return [((tokens,), 8), ((tokens,), 8), ((sequences + 1,), 4), per_sequence, *per_group * groups, per_sequence]


def _extents(sizes: Sizes, groups: int) -> tuple[list[tuple[slice, tuple[int, ...], int]], int]:
    extents, at = [], 0
    for shape, item in _shapes(sizes, groups):
        size = item * shape[0] * (shape[1] if len(shape) == 2 else 1)
        extents.append((slice(at, at + size), shape, item))
        at += -(-size // 16) * 16
    return extents, at


class FixedBuffers:
    """Device memory that holds the arrays of one step at a time, at fixed addresses, for CUDA graphs.

    `KVPool.fixed_buffers` makes one. A step prepared into it is padded to exactly `max_tokens` rows.
    """

    def __init__(self, max_tokens: int, max_sequences: int, max_blocks: int, groups: int, device: torch.device) -> None:
        self._sizes = Sizes(
            check_int("max_tokens", max_tokens, 1),
            check_int("max_sequences", max_sequences, 1),
            check_int("max_blocks", max_blocks, 1),
        )
        self._groups = groups
        with torch.inference_mode(False):
            self._memory = torch.zeros(_extents(self._sizes, groups)[1], dtype=torch.uint8, device=device)

    def _admit(self, needed: Sizes, groups: int, device: torch.device) -> None:
        if groups != self._groups or device != self._memory.device:
            raise InvalidValueError("these buffers were made by a pool with other layer groups or another device")
        for name, need, room in zip(("max_tokens", "max_sequences", "max_blocks"), needed, self._sizes):
            if need > room:
                raise InvalidValueError(f"the step needs {name}={need}, but its buffers have {name}={room}")


def upload(
    layout: Layout, shared: list[bool], block_size: int, device: torch.device, buffers: FixedBuffers | None
) -> Uploaded:
    """Copy the layout's arrays to `device`, with the shared prefixes of the groups for which `shared` says so."""
    groups = len(shared)
    width = -(-int(layout.seq_lens.max(initial=0)) // block_size) if groups else 0
    sizes = Sizes(len(layout.token_ids), len(layout.seq_lens), width)
    if buffers is not None:
        buffers._admit(sizes, groups, device)
        sizes = buffers._sizes

    # Each array, with what pads it.
    arrays: list[tuple[NDArray[Any] | None, int]] = [(layout.token_ids, 0), (layout.positions, 0)]
    arrays += [(layout.query_start, len(layout.token_ids)), (layout.seq_lens, 0)]
    for group, wanted in enumerate(shared):
        prefixes = layout.shared_prefixes(group).table if wanted else None
        # A captured graph must launch the same kernels whether or not this step shares anything.
        if buffers is None and prefixes is not None and not prefixes.any():
            prefixes = None
        arrays += [(layout.slots(group), -1), (layout.block_tables(group)[:, :width], 0), (prefixes, 0)]
    if layout.seq_indices is not None:
        arrays.append((layout.seq_indices, -1))

    extents, size = _extents(sizes, groups)
    # torch keeps pinned memory from being reused until the transfer is over.
    staged = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")
    host = staged.numpy()
    for (array, padding), (extent, shape, item) in zip(arrays, extents):
        target = host[extent].view(np.int64 if item == 8 else np.int32).reshape(shape)
        if array is None or array.shape != shape:
            target[...] = padding
        if array is not None:
            target[tuple(map(slice, array.shape))] = array
    memory = staged.to(device, non_blocking=True) if buffers is None else buffers._memory.copy_(staged, True)

    typed = {8: memory.view(torch.int64), 4: memory.view(torch.int32)}
    token_ids, positions, query_start, seq_lens, *rest = (
        typed[item].as_strided(shape, (shape[1], 1) if len(shape) == 2 else (1,), extent.start // item)
        for extent, shape, item in extents[: len(arrays)]
    )
    seq_indices = None if layout.seq_indices is None else rest.pop()
    tables = [
        Tables(blocks, query_start, seq_lens, None if array is None else prefixes)
        for blocks, prefixes, (array, _) in zip(rest[1::3], rest[2::3], arrays[6::3])
    ]
    return Uploaded(token_ids, positions, query_start, seq_lens, rest[::3], tables, seq_indices)
