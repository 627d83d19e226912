"""Latent attention (MLA) that stores the latent, and never expands it to each head's K and V.

K = [latent @ W_k, rope]    so   q . K = (q_nope @ W_k.T) . latent + q_rope . rope
V = latent @ W_v            so   weights @ V = (weights @ latent) @ W_v
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from prefixkv.errors import StateError
from prefixkv.hf._patches import find_global_hooks, find_hooks, own_methods
from prefixkv.hf._survey import overriding, wrapping

_MAX_WIDTH = 576  # The kernels' largest head.


@contextmanager
def watching_latents(model: Any) -> Iterator[dict[Any, tuple[Tensor, Tensor]]]:
    """Gives the last latent and RoPE part of K that each attention module has expanded."""
    seen: dict[Any, tuple[Tensor, Tensor]] = {}

    def expand_kv(module: Any, own: Any, latent: Tensor, rope: Tensor) -> Any:
        seen[module] = latent, rope
        return own(latent, rope)

    modules = (module for module in model.modules() if hasattr(module, "expand_kv") and hasattr(module, "kv_b_proj"))
    with wrapping(modules, expand_kv, "expand_kv"):
        yield seen


def can_absorb(module: Any, latent: Tensor, rope: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether the K and V that reached attention are those of the formulas above. The names used are private."""
    if latent.shape[:-1] != rope.shape[:-1] or latent.shape[1] != 1 or latent.shape[3] + rope.shape[3] > _MAX_WIDTH:
        return False
    try:
        w_k, w_v = up_projections(module, latent, k.shape[1], k.shape[3] - rope.shape[3])
        expected_k = torch.cat([latent @ w_k.mT, rope.expand(-1, k.shape[1], -1, -1)], -1)
        return _is_close(expected_k, k) and _is_close(latent @ w_v.mT, v)
    except (StateError, RuntimeError):
        return False


def unexpanded(modules: Iterable[Any]) -> AbstractContextManager[None]:
    """Make these modules hand `[latent, rope]` to attention as K, and the latent as V."""
    return overriding(modules, expand_kv=lambda latent, rope: (torch.cat([latent, rope], -1), latent))


def up_projections(module: Any, latent: Tensor, heads: int, nope_dim: int) -> tuple[Tensor, Tensor]:
    """`[heads, nope_dim, rank]` and `[heads, v_head_dim, rank]`, as the module's projection computes now."""
    projection, rank = module.kv_b_proj, latent.shape[-1]
    is_plain = type(projection) is nn.Linear and type(projection.weight) is nn.Parameter and projection.bias is None
    if is_plain and not (find_hooks([projection]) or find_global_hooks() or own_methods(projection)):
        weight = projection.weight
    else:  # An adapter, a hook or quantization has a part in it, so ask it for its matrix.
        rows = latent.reshape(-1, rank)
        rows = rows[:: max(1, len(rows) // 8)]
        outputs = projection(torch.cat([torch.eye(rank, dtype=rows.dtype, device=rows.device), rows])[None, None])[0, 0]
        weight = outputs[:rank].T
        if not _is_close(rows @ weight.T, outputs[rank:]):
            raise StateError("kv_b_proj is no longer linear, so build a new Engine with expand_latent=True")
    per_head = weight.unflatten(0, (heads, -1))
    return per_head[:, :nope_dim], per_head[:, nope_dim:]


def _is_close(ours: Tensor, theirs: Tensor) -> bool:
    tolerance = 1e-3 if theirs.dtype == torch.float32 else 2e-2
    return ours.shape == theirs.shape and not (ours.float() - theirs).norm() > tolerance * theirs.float().norm()
