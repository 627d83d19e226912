"""A pool's bytes: its blocks and its working states, and the copies between them that a step asks for."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from prefixkv.attention.backend import Cache
from prefixkv.errors import InvalidValueError
from prefixkv.pool._plan import Plan

if TYPE_CHECKING:
    from prefixkv.core.scheduling.layout import StateWork

_ALIGNMENT = 4096


class Memory:
    def __init__(self, plan: Plan, num_blocks: int, num_states: int, device: torch.device) -> None:
        self._plan, self.device = plan, device
        shapes = (
            (plan.block_bytes // plan.slot_bytes, num_blocks, plan.slot_bytes),
            (num_states, plan.working_state_bytes),
        )
        # A tensor made in inference mode could not be written outside it, as a tier's thread does.
        with torch.inference_mode(False):
            try:
                self.blocks, self.working_states = (_allocate(shape, device) for shape in shapes)
            except (MemoryError, ValueError, torch.OutOfMemoryError) as error:
                raise InvalidValueError(
                    f"a pool of {sum(map(math.prod, shapes)) / 2**30:.1f} GiB does not fit on {device}: lower "
                    f"num_blocks or memory_bytes"
                ) from error
            self.caches = {layer: self._view_cache(layer) for layer in plan.paged}
            self.states = {
                layer: tuple(self._view_state(*tensor) for tensor in tensors) for layer, tensors in plan.states.items()
            }
            # torch indexes element by element, so copies use the widest integers that divide a slot.
            word = torch.int64 if plan.slot_bytes % 8 == 0 else torch.uint8
            self.words = self.blocks.view(word).transpose(0, 1)  # a row for each block
            if plan.states:
                as_blocks = self.working_states[:, : plan.checkpoint_blocks * plan.block_bytes].view(word)
                self._state_words = torch.unflatten(as_blocks, 1, (-1, *self.words.shape[1:]))

    def _view_cache(self, layer: int) -> Cache:
        plan, spec = self._plan, self._plan.paged[layer]
        slot, start = divmod(plan.grouping.places[layer][1], plan.slot_bytes)
        pages = self.blocks[slot, :, start : start + plan.page_bytes(spec)].view(plan.kv_dtype)
        return spec._view(pages, plan.block_size, plan.page_layout)

    def _view_state(self, shape: tuple[int, ...], dtype: torch.dtype, extent: slice) -> Tensor:
        """With a storage object of its own: `torch.compile` cannot update views of one that differ in dtype."""
        view = self.working_states[:, extent].view(dtype).view(-1, *shape)
        storage = view.untyped_storage()[view.storage_offset() * dtype.itemsize :]
        return view.new_empty(0).set_(storage, 0, view.shape, view.stride())

    def _upload(self, ids: NDArray[Any]) -> Tensor:
        return torch.tensor(ids, device="cpu").to(self.device, non_blocking=True)

    def copy_blocks(self, copies: NDArray[np.int64]) -> None:
        if len(copies):
            sources, destinations = self._upload(copies).unbind(1)
            self.words[destinations] = self.words[sources]

    def run_state_work(self, work: StateWork) -> None:
        """One state at a time, since each can be as large as thousands of tokens of KV."""
        for save in work.saves:
            self.words[self._upload(save[1:])] = self._state_words[save[0]]
        for source, destination in work.copies.tolist():
            self.working_states[destination] = self.working_states[source]
        for index in work.zeros.tolist():
            self.working_states[index].zero_()
        for load in work.loads:
            self._state_words[load[0]] = self.words[self._upload(load[1:])]


def _allocate(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Zeroed bytes, because other libraries' kernels may multiply an unused slot by zero.

    They never start their storage, whose size `torch.compile` would then take to be that of the first view.
    """
    size = math.prod(shape)
    if device.type != "cpu":
        return torch.zeros(_ALIGNMENT + size, dtype=torch.uint8, device=device)[_ALIGNMENT:].view(shape)
    # numpy asks for huge pages, which scattered blocks gain from, and commits memory only as it is touched.
    memory = np.zeros(size + 2 * _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return torch.from_numpy(memory[start : start + _ALIGNMENT + size])[_ALIGNMENT:].view(shape)
