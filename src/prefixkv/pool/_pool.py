"""The pool: one budget of memory that holds every block of every layer, and the working states."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from prefixkv._checks import check_int, check_number
from prefixkv.attention.backend import choose
from prefixkv.attention.tensors import check_backend, check_tensor
from prefixkv.attention.warmup import warm_up
from prefixkv.core.cache.kinds import Full, GroupKind, Recurrent, as_windows, kind_of
from prefixkv.core.manager import MAX_RUNNING, BlockManager
from prefixkv.errors import InvalidTypeError, InvalidValueError, StateError
from prefixkv.pool._batch import Batch
from prefixkv.pool._buffers import FixedBuffers, upload
from prefixkv.pool._groups import read_windows
from prefixkv.pool._layers import Layers
from prefixkv.pool._memory import Memory
from prefixkv.pool._plan import Padding, Plan
from prefixkv.pool._specs import KV, MAX_LAYERS, Spec, read_specs

if TYPE_CHECKING:
    from prefixkv.core.scheduling.layout import Layout


class KVPool:
    """Owns the KV tensors of a model and runs a manager's steps on them.

    A block holds `block_size` tokens of the layers of one group. `new_manager` makes the manager that fits. This
    constructor is for layers of one shape; `from_layers` takes any.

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
        num_layers = check_int("num_layers", num_layers, 1, MAX_LAYERS)
        windows = [None] * num_layers if layer_windows is None else read_windows(layer_windows)
        if len(windows) != num_layers:
            raise InvalidValueError(f"layer_windows has {len(windows)} entries for {num_layers} layers")
        scales = _per_layer("k_scale", k_scale, num_layers), _per_layer("v_scale", v_scale, num_layers)
        specs = tuple(
            KV(num_kv_heads, head_dim, v_head_dim, window=window, num_query_heads=num_query_heads, k_scale=k, v_scale=v)
            for window, k, v in zip(windows, *scales)
        )
        self._build(
            Plan(specs, block_size, dtype, kv_dtype, page_layout), num_blocks, memory_bytes, None, device, backend
        )

    @classmethod
    def from_layers(
        cls,
        specs: Sequence[Spec],
        *,
        block_size: int = 16,
        num_blocks: int | None = None,
        memory_bytes: int | None = None,
        max_running: int | None = None,
        dtype: torch.dtype = torch.float32,
        kv_dtype: torch.dtype | None = None,
        page_layout: str = "HND",
        device: torch.device | str = "cpu",
        backend: str = "auto",
    ) -> KVPool:
        """A pool for layers that differ. The arguments that the constructor has too mean the same.

        Args:
            specs: a `KV`, `Latent`, `SharedKV` or `State` for each layer, or `None` for one that keeps nothing.
            max_running: how many sequences can run at once. `State` layers need it, and keep one more working
                state than that. These count towards `memory_bytes`.

        Raises:
            InvalidTypeError, InvalidValueError: for an argument that cannot be used, or a pool too large to allocate.
        """
        pool, plan = cls.__new__(cls), Plan(read_specs(specs), block_size, dtype, kv_dtype, page_layout)
        pool._build(plan, num_blocks, memory_bytes, max_running, device, backend)
        return pool

    def _build(
        self,
        plan: Plan,
        num_blocks: int | None,
        memory_bytes: int | None,
        max_running: int | None,
        device: torch.device | str,
        backend: str,
    ) -> None:
        if max_running is not None:
            max_running = check_int("max_running", max_running, 1, MAX_RUNNING)
        elif plan.states:
            raise InvalidValueError("State layers need max_running: the number of working states to keep")
        check_backend(backend)
        device = _usable(device)
        backend = choose(backend, device)
        self._plan, self._max_running, self._fingerprint = plan, max_running, plan.fingerprint()
        num_states = max_running + 1 if max_running else 0  # see `states`
        self._memory = Memory(plan, _num_blocks(num_blocks, memory_bytes, plan, num_states), num_states, device)
        self._layers = Layers(plan, self._memory.caches, backend)
        self._await_spills: Callable[[], None] | None = None

    def __repr__(self) -> str:
        return (
            f"<KVPool of {self.num_blocks} blocks of {self.block_size} tokens, {self.nbytes / 2**20:.1f} MiB of "
            f"{self.kv_dtype} on {self.device}, {_spell(self.groups)}, backend={self.backend!r}>"
        )

    @property
    def num_blocks(self) -> int:
        """The number of blocks, which all groups and checkpoints draw on."""
        return self._memory.blocks.shape[1]

    @property
    def block_size(self) -> int:
        """Tokens per block."""
        return self._plan.block_size

    @property
    def groups(self) -> tuple[GroupKind, ...]:
        """Each layer group's kind, as `BlockManager` takes them."""
        return self._plan.grouping.kinds

    @property
    def windows(self) -> tuple[int | None, ...]:
        """Each layer group's window. Raises `StateError` if that cannot express `groups`."""
        return as_windows(self.groups)

    @property
    def recurrent(self) -> Recurrent | None:
        """The `State` layers, as `BlockManager` takes them, if there are any."""
        return Recurrent(self._plan.checkpoint_blocks) if self._plan.states else None

    @property
    def bytes_per_block(self) -> int:
        """The size of one block: K and V of `block_size` tokens for the layers of one group."""
        return self._plan.block_bytes

    @property
    def nbytes(self) -> int:
        """The size of the whole pool, working states included."""
        return self._memory.blocks.numel() + self._memory.working_states.numel()

    @property
    def padding(self) -> Padding:
        """What is lost because layers and checkpoints do not fill their blocks exactly."""
        return self._plan.padding()

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that `attend` takes and returns."""
        return self._plan.dtype

    @property
    def kv_dtype(self) -> torch.dtype:
        """The dtype in which the pool stores K and V."""
        return self._plan.kv_dtype

    @property
    def device(self) -> torch.device:
        """Where the pool lives."""
        return self._memory.device

    @property
    def backend(self) -> str:
        """The back end in use; never `"auto"`."""
        return self._layers.backend

    @property
    def fingerprint(self) -> str:
        """Equal for two pools only if a block's bytes mean the same in both. It omits size, device and back end."""
        return self._fingerprint

    def new_manager(self, *, draft_states: bool = False, **options: Any) -> BlockManager:
        """A manager that fits this pool. `draft_states` is as for `Recurrent`, and `options` as for `BlockManager`.

        Raises:
            InvalidTypeError, InvalidValueError: for a wrong option, or one that the pool decides.
        """
        own: dict[str, Any] = {"num_blocks": self.num_blocks, "block_size": self.block_size, "groups": self.groups}
        if self._max_running:
            own["max_running"] = self._max_running
        if self._plan.states:
            own["recurrent"] = Recurrent(self._plan.checkpoint_blocks, draft_states)
        elif draft_states:
            raise InvalidValueError("draft_states is for a pool with State layers, and this one has none")
        if decided := sorted(options.keys() & {*own, "windows"}):
            raise InvalidValueError(f"the pool decides its manager's {' and '.join(decided)}: leave that out")
        return BlockManager(**own, **options)

    def caches(self, layer: int) -> tuple[Tensor, Tensor]:
        """Views of `layer`'s K and V, `[num_blocks, block_size, kv_heads, dim]`, for hosts that use other kernels.

        Layers of different groups may share this memory; they never hold the same block at once.
        """
        cache = self._layers.find(layer).cache
        return cache.k, cache.v

    def states(self, layer: int) -> tuple[Tensor, ...]:
        """A `State` layer's working states: `[max_running + 1, *shape]` for each of its shapes.

        The host advances row `seq_indices[i]` of each, in place. The last row is no sequence's, so the -1 that pads
        `seq_indices` does no harm. A row is contiguous, but the rows lie apart.
        """
        if (index := self._layers.index(layer)) not in self._memory.states:
            raise InvalidValueError(f"layer {index} has no state: its spec is {self._plan.specs[index]}")
        return self._memory.states[index]

    def group_of(self, layer: int) -> int:
        """The group whose slots and block tables `layer` uses."""
        return self._layers.find(layer).group

    def warmup(self) -> None:
        """Compile every kernel that a step on this pool can need. The pool's contents are left as they are.

        Raises:
            InvariantError: if the kernels disagree with the reference on a small case.
        """
        for layer in {layer.cache.form: layer for layer in self._layers.attention.values()}.values():
            warm_up(self.backend, layer.cache, self.dtype, layer.spec.num_query_heads or layer.cache.kv_heads)

    def fixed_buffers(self, *, max_tokens: int, max_sequences: int, max_blocks: int) -> FixedBuffers:
        """Buffers for `prepare`, for steps of up to these sizes; `max_blocks` is that of the longest sequence."""
        return FixedBuffers(max_tokens, max_sequences, max_blocks, len(self.groups), self.device)

    def prepare(self, layout: Layout, *, buffers: FixedBuffers | None = None, shared_prefixes: bool = False) -> Batch:
        """Run a step's work on states and its block copies, and upload its arrays, once for all layers.

        Args:
            layout: `step.layout`, from a manager such as `new_manager` makes. A pool without `State` layers leaves
                `layout.states` to the host.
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
        self._check_layout(layout)
        if self._await_spills is not None:
            self._await_spills()
        shared = [shared_prefixes and kind == Full() for kind in self.groups]
        batch = Batch(self._layers, upload(layout, shared, self.block_size, self.device, buffers))
        if self._plan.states:
            self._memory.run_state_work(layout.states)
        self._memory.copy_blocks(layout.copies)
        return batch

    def _check_layout(self, layout: Layout) -> None:
        remedy = "build its manager with pool.new_manager(), or with this pool's"
        groups = layout.groups or tuple(map(kind_of, layout.windows))  # one that a host has built may lack `groups`
        if (layout.block_size, groups) != (self.block_size, self.groups):
            raise InvalidValueError(
                f"the step has block_size={layout.block_size} and {_spell(groups)}: {remedy} "
                f"block_size={self.block_size} and {_spell(self.groups)}"
            )
        used: list[NDArray[Any]] = [layout.copies, *map(layout.block_tables, range(layout.num_groups))]
        if self._plan.states:
            work, indices = layout.states, layout.seq_indices
            if indices is None or work.saves.shape[1] != 1 + self._plan.checkpoint_blocks:
                raise InvalidValueError(f"the step's states are not those of this pool: {remedy} {self.recurrent}")
            index = max(x.max(initial=0) for x in (indices, work.saves[:, 0], work.copies))
            if index >= len(self._memory.working_states) - 1:
                raise InvalidValueError(f"the step uses index {index}: {remedy} max_running={self._max_running}")
            used += [work.saves[:, 1:], work.loads[:, 1:]]
        for blocks in used:
            if blocks.size and blocks.max() >= self.num_blocks:
                raise InvalidValueError(f"the step uses block {blocks.max()}: {remedy} num_blocks={self.num_blocks}")

    def read_blocks(self, ids: ArrayLike) -> Tensor:
        """A copy of the blocks `ids` in host memory: uint8 `[n, bytes_per_block]`.

        Another thread may call this, and `write_blocks`, for blocks that no step is writing. On a GPU both use the
        calling thread's current stream and return when the copy is complete.

        Raises:
            InvalidTypeError, InvalidValueError: unless `ids` is a flat list of this pool's block ids.
        """
        index = self._index(ids)
        blocks = self._memory.words.index_select(0, torch.from_numpy(index).to(self.device))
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
        pages = torch.unflatten(data.to(self.device), 1, (self.bytes_per_block // self._plan.slot_bytes, -1))
        view_blocks(self).index_copy_(0, torch.from_numpy(index).to(self.device), pages)
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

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
    """The pool's own memory as uint8 `[num_blocks, slots, slot bytes]`, for the tiers to copy from and to."""
    return pool._memory.blocks.transpose(0, 1)


def call_before_steps(pool: KVPool, await_spills: Callable[[], None]) -> None:
    """Have `prepare` call this, so that a step follows the tiers' spills on whichever stream it runs."""
    pool._await_spills = await_spills


def _spell(groups: tuple[GroupKind, ...]) -> str:
    """As the shorter of the manager's two arguments."""
    try:
        return f"windows={as_windows(groups)}"
    except StateError:
        return f"groups={groups}"


def _per_layer(name: str, scale: Any, num_layers: int) -> list[float]:
    if isinstance(scale, Tensor | np.ndarray):
        scale = scale.tolist()
    if not isinstance(scale, Iterable):
        return [check_number(name, scale)] * num_layers
    scales = [check_number(f"{name}[{i}]", value) for i, value in enumerate(scale)]
    if len(scales) != num_layers:
        raise InvalidValueError(f"{name} has {len(scales)} entries for {num_layers} layers")
    return scales


def _num_blocks(num_blocks: int | None, memory_bytes: int | None, plan: Plan, num_states: int) -> int:
    if (num_blocks is None) == (memory_bytes is None):
        raise InvalidValueError("give exactly one of num_blocks and memory_bytes")
    if num_blocks is None:
        for_states = num_states * plan.working_state_bytes
        num_blocks = (check_int("memory_bytes", memory_bytes, 1, 2**60) - for_states) // plan.block_bytes
        if num_blocks <= 0:
            beside = f", beside {for_states} for the states of max_running={num_states - 1}" if for_states else ""
            raise InvalidValueError(
                f"memory_bytes={memory_bytes} is less than one block of {plan.block_bytes} bytes{beside}"
            )
    return check_int("num_blocks", num_blocks, 1)


def _usable(device: torch.device | str) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, TypeError, AssertionError, ImportError) as error:  # torch raises all four
        raise InvalidValueError(f"device={device!r} cannot be used: {error}") from error
