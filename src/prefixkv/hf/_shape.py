"""What a model's layers keep, and the pool that holds it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch

from prefixkv.pool import KV, KVPool, Latent, SharedKV, State

AttentionSpec = KV | Latent | SharedKV


@dataclass(frozen=True)
class Shape:
    """The pool's layers are the attention calls of a forward pass, in order, and then the recurrent layers."""

    attention: tuple[AttentionSpec, ...]
    states: tuple[State, ...]
    dtype: torch.dtype

    @property
    def has_windows(self) -> bool:
        return any(getattr(spec, "window", None) for spec in self.attention)

    def scaled(self, k_scales: list[float], v_scales: list[float]) -> Shape:
        return replace(self, attention=tuple(map(_scaled, self.attention, k_scales, v_scales)))

    def new_pool(self, *, max_running: int | None, checkpoints: int = 0, **options: Any) -> KVPool:
        """`options` are those of `KVPool.from_layers`. `num_blocks` grows by the room for so many `checkpoints`."""
        specs, options = [*self.attention, *self.states], {**options, "dtype": self.dtype}
        if self.states and checkpoints:
            recurrent = KVPool.from_layers(specs, **{**options, "num_blocks": 1}, max_running=1).recurrent
            assert recurrent is not None
            options["num_blocks"] += checkpoints * recurrent.blocks
        return KVPool.from_layers(specs, max_running=max_running if self.states else None, **options)


def _scaled(spec: AttentionSpec, k_scale: float, v_scale: float) -> AttentionSpec:
    if isinstance(spec, KV):
        return replace(spec, k_scale=k_scale, v_scale=v_scale)
    return replace(spec, k_scale=k_scale) if isinstance(spec, Latent) else spec
