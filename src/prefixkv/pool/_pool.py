"""The pool: one tensor that holds every block of every layer."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from prefixkv._checks import check_int, check_number
from prefixkv.attention.backend import FP8_DTYPES, QUERY_DTYPES, Cache, choose
from prefixkv.attention.tensors import MAX_HEAD_DIM, check_backend, check_dtype_pair, check_heads, check_tensor
from prefixkv.attention.warmup import warm_up
from prefixkv.errors import InvalidTypeError, InvalidValueError, StateError
from prefixkv.pool._batch import Batch
from prefixkv.pool._buffers import FixedBuffers, upload
from prefixkv.pool._groups import group_layers
from prefixkv.pool._layers import Layers

if TYPE_CHECKING:
    from prefixkv.core.scheduling.layout import Layout


class KVPool:
    """Owns the KV tensors of a model and runs a manager's steps on them.

    A block holds `block_size` tokens of the layers of one group. Give the manager this pool's `num_blocks`,
    `block_size` and `windows`.

    Args:
        num_layers, num_kv_heads, head_dim: the model's sizes, or this rank's share of them.
        block_size: tokens per block.
        num_blocks, memory_bytes: exactly one; the second makes as many blocks as fit.
        v_head_dim: if it differs from `head_dim`.
        num_query_heads: if given, `attend` insists on it and `warmup` tests that ratio of heads.
        layer_windows: a window, or `None` for full attention, per layer. See `layer_groups`.
        dtype: of `q`, `k` and `v`: fp32, fp16 or bf16.
        kv_dtype: what the pool stores, if narrower than `dtype`, such as `torch.float8_e4m3fn`.
        k_scale, v_scale: one float, or one per layer. The pool stores `k / k_scale` and `v / v_scale`.
        page_layout: the order of a page in memory: `"HND"` (head, token, dim), or `"NHD"` for kernels that need it.
        device, backend: where the pool lives, and which back end of `paged_attention` it uses.

    Raises:
        InvalidTypeError, InvalidValueError: for an argument that cannot be used, or a pool too large to allocate.
    """

    def __init__(
        self,
        *,
        num_layers: int,
        num_kv_heads: int,
        head_dim: int,
        block_size: int = 16,
        num_blocks: int | None = None,
        memory_bytes: int | None = None,
        v_head_dim: int | None = None,
        num_query_heads: int | None = None,
        layer_windows: Sequence[int | None] | None = None,
        dtype: torch.dtype = torch.float32,
        kv_dtype: torch.dtype | None = None,
        k_scale: float | Sequence[float] = 1.0,
        v_scale: float | Sequence[float] = 1.0,
        page_layout: str = "HND",
        device: torch.device | str = "cpu",
        backend: str = "auto",
    ) -> None:
        num_layers, heads = check_int("num_layers", num_layers, 1, 2**12), check_int("num_kv_heads", num_kv_heads, 1)
        block_size = check_int("block_size", block_size, 1)
        dim = check_int("head_dim", head_dim, 1, MAX_HEAD_DIM)
        v_dim = dim if v_head_dim is None else check_int("v_head_dim", v_head_dim, 1, MAX_HEAD_DIM)
        query_heads = None if num_query_heads is None else check_int("num_query_heads", num_query_heads, 1)
        check_heads(query_heads or heads, heads)
        grouping = group_layers([None] * num_layers if layer_windows is None else layer_windows)
        if len(grouping.places) != num_layers:
            raise InvalidValueError(f"layer_windows has {len(grouping.places)} entries for {num_layers} layers")
        kv_dtype = dtype if kv_dtype is None else kv_dtype
        for name, given, allowed in (("dtype", dtype, QUERY_DTYPES), ("kv_dtype", kv_dtype, QUERY_DTYPES + FP8_DTYPES)):
            if given not in allowed:
                raise InvalidTypeError(f"{name} must be one of {', '.join(map(str, allowed))}, not {given!r}")
        check_dtype_pair(dtype, kv_dtype)
        k_scales, v_scales = _per_layer("k_scale", k_scale, num_layers), _per_layer("v_scale", v_scale, num_layers)
        if page_layout not in ("HND", "NHD"):
            raise InvalidValueError(f"page_layout must be 'HND' or 'NHD', not {page_layout!r}")
        check_backend(backend)
        device = _usable(device)
        backend = choose(backend, device)

        page_bytes = block_size * heads * (dim + v_dim) * kv_dtype.itemsize
        num_blocks = _num_blocks(num_blocks, memory_bytes, grouping.slots * page_bytes)
        # A tensor made in inference mode could not be written outside it, as a tier's thread does.
        with torch.inference_mode(False):
            self._bytes = _allocate((grouping.slots, num_blocks, page_bytes), device)
            halves = self._bytes.view(kv_dtype).tensor_split([block_size * heads * dim], dim=2)
            if page_layout == "HND":
                k, v = (torch.unflatten(half, 2, (heads, block_size, -1)).transpose(2, 3) for half in halves)
            else:
                k, v = (torch.unflatten(half, 2, (block_size, heads, -1)) for half in halves)
            views = [(k[slot].detach(), v[slot].detach()) for slot in range(grouping.slots)]
        caches = [
            (group, Cache(*views[slot], *scales)) for (group, slot), *scales in zip(grouping.places, k_scales, v_scales)
        ]
        self._layers = Layers(caches, grouping.windows, query_heads, dtype, backend)
        described = {
            "format": 1,
            "byteorder": sys.byteorder,
            "dtype": str(dtype),
            "kv_dtype": str(kv_dtype),
            "page": [page_layout, block_size, heads, dim, v_dim],
            "windows": grouping.windows,
            "layers": grouping.places,
            "scales": [k_scales, v_scales],
        }
        self._fingerprint = json.dumps(described, separators=(",", ":"))

    def __repr__(self) -> str:
        return (
            f"<KVPool of {self.num_blocks} blocks of {self.block_size} tokens, {self.nbytes / 2**20:.1f} MiB of "
            f"{self.kv_dtype} on {self.device}, windows={self.windows}, backend={self.backend!r}>"
        )

    @property
    def num_blocks(self) -> int:
        """The number of blocks, which all groups draw on."""
        return self._bytes.shape[1]

    @property
    def block_size(self) -> int:
        """Tokens per block."""
        return self._layers.caches[0][1].block_size

    @property
    def windows(self) -> tuple[int | None, ...]:
        """Each layer group's window, as `BlockManager` takes them."""
        return self._layers.windows

    @property
    def bytes_per_block(self) -> int:
        """The size of one block: K and V of `block_size` tokens for the layers of one group."""
        return self._bytes.shape[0] * self._bytes.shape[2]

    @property
    def nbytes(self) -> int:
        """The size of the whole pool."""
        return self._bytes.numel()

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that `attend` takes and returns."""
        return self._layers.dtype

    @property
    def kv_dtype(self) -> torch.dtype:
        """The dtype that the pool stores."""
        return self._layers.caches[0][1].dtype

    @property
    def device(self) -> torch.device:
        """Where the pool lives."""
        return self._bytes.device

    @property
    def backend(self) -> str:
        """The back end in use; never `"auto"`."""
        return self._layers.backend

    @property
    def fingerprint(self) -> str:
        """Equal for two pools only if a block's bytes mean the same in both. It omits size, device and back end."""
        return self._fingerprint

    def caches(self, layer: int) -> tuple[Tensor, Tensor]:
        """Views of `layer`'s K and V, `[num_blocks, block_size, kv_heads, dim]`, for hosts that use other kernels.

        Layers of different groups may share these tensors; they never hold the same block at once.
        """
        cache = self._layers.find(layer)[1]
        return cache.k, cache.v

    def group_of(self, layer: int) -> int:
        """The group whose slots and block tables `layer` uses."""
        return self._layers.find(layer)[0]

    def warmup(self) -> None:
        """Compile every kernel that a step on this pool can need. The pool's contents are left as they are.

        Raises:
            InvariantError: if the kernels disagree with the reference on a small case.
        """
        caches = [cache for _, cache in self._layers.caches]
        warm_up(self.backend, caches, self.dtype, self._layers.num_query_heads or caches[0].kv_heads)

    def fixed_buffers(self, *, max_tokens: int, max_sequences: int, max_blocks: int) -> FixedBuffers:
        """Buffers for `prepare`, for steps of up to these sizes; `max_blocks` is that of the longest sequence."""
        return FixedBuffers(max_tokens, max_sequences, max_blocks, len(self.windows), self.device)

    def prepare(self, layout: Layout, *, buffers: FixedBuffers | None = None, shared_prefixes: bool = False) -> Batch:
        """Run a step's block copies and upload its arrays, once for all layers.

        Args:
            layout: `step.layout`, from a manager with this pool's `block_size` and `windows`.
            buffers: upload into these, which replaces the step they held. The batch then takes and returns exactly
                `max_tokens` rows; those past the step's own write nothing and give zeros.
            shared_prefixes: read the blocks that decoding sequences share once, in full-attention layers.

        Raises:
            InvalidTypeError, InvalidValueError: if the layout does not suit this pool or does not fit `buffers`.
        """
        if not hasattr(layout, "num_groups"):
            raise InvalidTypeError(f"prepare takes step.layout, not {type(layout).__name__}")
        if buffers is not None and not isinstance(buffers, FixedBuffers):
            raise InvalidTypeError(f"buffers must come from pool.fixed_buffers(), not be {type(buffers).__name__}")
        try:
            windows = layout.windows
        except StateError:
            raise InvalidValueError(f"KVPool runs only full attention and windows, not {layout.groups}") from None
        if (layout.block_size, windows) != (self.block_size, self.windows):
            raise InvalidValueError(
                f"the step has block_size={layout.block_size} and windows={windows}: build its "
                f"manager with this pool's block_size={self.block_size} and windows={self.windows}"
            )
        used: list[NDArray[Any]] = [layout.copies, *map(layout.block_tables, range(layout.num_groups))]
        for blocks in used:
            if blocks.size and blocks.max() >= self.num_blocks:
                raise InvalidValueError(
                    f"the step uses block {blocks.max()}: build its manager with this pool's "
                    f"num_blocks={self.num_blocks}"
                )
        shared = [shared_prefixes and window is None for window in self.windows]
        batch = Batch(self._layers, upload(layout, shared, self.block_size, self.device, buffers))
        if len(layout.copies):
            copies = torch.tensor(layout.copies, device="cpu")
            sources, destinations = copies.to(self.device, non_blocking=True).unbind(1)
            self._words()[:, destinations] = self._words()[:, sources]
        return batch

    def read_blocks(self, ids: ArrayLike) -> Tensor:
        """A copy of the blocks `ids` in host memory: uint8 `[n, bytes_per_block]`.

        Another thread may call this, and `write_blocks`, for blocks that no step is writing. On a GPU both use the
        calling thread's current stream and return when the copy is complete.

        Raises:
            InvalidTypeError, InvalidValueError: unless `ids` is a flat list of this pool's block ids.
        """
        index = self._index(ids)
        blocks = self._words().transpose(0, 1).index_select(0, torch.from_numpy(index).to(self.device))
        return blocks.contiguous().view(torch.uint8).view(len(index), self.bytes_per_block).cpu()

    def write_blocks(self, ids: ArrayLike, data: Tensor) -> None:
        """Fill the blocks `ids` with what `read_blocks` gave in a pool with the same `fingerprint`.

        Raises:
            InvalidTypeError, InvalidValueError: unless `ids` are distinct block ids and `data` is uint8
                `[n, bytes_per_block]`.
        """
        index = self._index(ids)
        check_tensor("data", data, (len(index), self.bytes_per_block), (torch.uint8,), None)
        if len(np.unique(index)) != len(index):
            raise InvalidValueError("ids names a block twice, so which data it would get is undefined")
        pages = torch.unflatten(data.to(self.device), 1, (self._bytes.shape[0], self._bytes.shape[2]))
        self._bytes.transpose(0, 1).index_copy_(0, torch.from_numpy(index).to(self.device), pages)
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    def _words(self) -> Tensor:
        """The pool as the widest integers that divide a page, since torch indexes element by element."""
        return self._bytes.view(torch.int64) if self._bytes.shape[2] % 8 == 0 else self._bytes

    def _index(self, ids: ArrayLike) -> NDArray[np.int64]:
        try:
            index = np.asarray(ids)
        except (TypeError, ValueError) as error:
            raise InvalidTypeError(f"ids must be a flat list of block ids: {error}") from None
        if index.ndim != 1 or (index.size and index.dtype.kind not in "iu"):
            raise InvalidTypeError(f"ids must be a flat list of block ids, not {index.dtype} {list(index.shape)}")
        if len(outside := index[(index < 0) | (index >= self.num_blocks)]):
            raise InvalidValueError(f"block {outside[0]} is outside a pool of {self.num_blocks} blocks")
        return index.astype(np.int64)


def view_blocks(pool: KVPool) -> Tensor:
    """The pool's own memory as uint8 `[num_blocks, layers, page bytes]`, for the tiers to copy from and to."""
    return pool._bytes.transpose(0, 1)


def _per_layer(name: str, scale: Any, num_layers: int) -> list[float]:
    if isinstance(scale, Tensor | np.ndarray):
        scale = scale.tolist()
    if not isinstance(scale, Iterable):
        return [check_number(name, scale)] * num_layers
    scales = [check_number(f"{name}[{i}]", value) for i, value in enumerate(scale)]
    if len(scales) != num_layers:
        raise InvalidValueError(f"{name} has {len(scales)} entries for {num_layers} layers")
    return scales


def _num_blocks(num_blocks: int | None, memory_bytes: int | None, bytes_per_block: int) -> int:
    if (num_blocks is None) == (memory_bytes is None):
        raise InvalidValueError("give exactly one of num_blocks and memory_bytes")
    if num_blocks is None:
        num_blocks = check_int("memory_bytes", memory_bytes, 1, 2**60) // bytes_per_block
        if num_blocks == 0:
            raise InvalidValueError(f"memory_bytes={memory_bytes} is less than one block of {bytes_per_block} bytes")
    return check_int("num_blocks", num_blocks, 1)


def _usable(device: torch.device | str) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, TypeError, AssertionError, ImportError) as error:  # torch raises all four
        raise InvalidValueError(f"device={device!r} cannot be used: {error}") from error


def _allocate(shape: tuple[int, int, int], device: torch.device) -> Tensor:
    """Zeroed bytes, because other libraries' kernels may multiply an unused slot by zero."""
    size = shape[0] * shape[1] * shape[2]
    try:
        if device.type != "cpu":
            return torch.zeros(shape, dtype=torch.uint8, device=device)
        # numpy asks for huge pages, which scattered blocks gain from, and commits memory only as it is touched.
        memory = np.zeros(size + 4096, np.uint8)
    except (MemoryError, ValueError, torch.OutOfMemoryError) as error:
        raise InvalidValueError(
            f"a pool of {size / 2**30:.1f} GiB does not fit on {device}: lower num_blocks or memory_bytes"
        ) from error
    start = -memory.ctypes.data % 4096
    return torch.from_numpy(memory[start : start + size]).view(shape)
