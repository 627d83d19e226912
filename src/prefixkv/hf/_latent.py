"""Latent attention (MLA) that stores the latent, and never expands it to each head's K and V.

K = [latent @ W_k, rope]    so   q . K = (q_nope @ W_k.T) . latent + q_rope . rope
V = latent @ W_v            so   weights @ V = (weights @ latent) @ W_v
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from prefixkv.errors import InvalidValueError, StateError
from prefixkv.hf._patches import find_global_hooks, find_hooks, own_methods
from prefixkv.hf._survey import overriding, wrapping
from prefixkv.pool import Latent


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
    if latent.shape[:-1] != rope.shape[:-1] or latent.shape[1] != 1:
        return False
    try:
        Latent(latent.shape[3] + rope.shape[3], latent.shape[3])  # It refuses one too wide for the kernels.
        w_k, w_v, bias = up_projections(module, latent, k.shape[1], k.shape[3] - rope.shape[3])
        ours = latent @ torch.cat([w_k, w_v], 1).mT + (0 if bias is None else bias[:, None])
        k_nope, v_ours = ours.tensor_split([w_k.shape[1]], -1)
        return _is_close(torch.cat([k_nope, rope.expand(-1, k.shape[1], -1, -1)], -1), k) and _is_close(v_ours, v)
    except (InvalidValueError, StateError, RuntimeError):
        return False


def attend_to_latent(
    module: Any, q: Tensor, latent: Tensor, rope_dim: int, attend: Callable[[Tensor], Tensor]
) -> Tensor:
    """`q` is `[1, heads, T, dim]`. `attend` takes such queries, and both it and this give `[T, heads, dim]`."""
    nope_dim = q.shape[3] - rope_dim
    w_k, w_v, bias = up_projections(module, latent, q.shape[1], nope_dim)
    mixed = attend(torch.cat([q[..., :nope_dim] @ w_k, q[..., nope_dim:]], -1))
    out = (mixed.transpose(0, 1) @ w_v.mT).transpose(0, 1).contiguous()
    # K's bias adds the same to all of a row's scores, and V's comes through weights that sum to 1.
    return out if bias is None else out + bias[:, nope_dim:]


def unexpanded(modules: Iterable[Any]) -> AbstractContextManager[None]:
    """Make these modules hand `[latent, rope]` to attention as K, and the latent as V."""
    return overriding(modules, expand_kv=lambda latent, rope: (torch.cat([latent, rope], -1), latent))


def up_projections(module: Any, latent: Tensor, heads: int, nope_dim: int) -> tuple[Tensor, Tensor, Tensor | None]:
    """`[heads, nope_dim, rank]`, `[heads, v_head_dim, rank]` and any bias `[heads, both]`, as they are now."""
    projection, rank = module.kv_b_proj, latent.shape[-1]
    is_plain = type(projection) is nn.Linear and type(projection.weight) is nn.Parameter
    if is_plain and not (find_hooks([projection]) or find_global_hooks() or own_methods(projection)):
        weight, bias = projection.weight, projection.bias
    else:  # An adapter, a hook or quantization has a part in it. So ask it for its matrix, and test that on each row.
        rows = latent.reshape(-1, rank)
        basis = torch.eye(rank + 1, rank, dtype=rows.dtype, device=rows.device)  # Its last row is 0.
        outputs = projection(torch.cat([basis, rows])[None, None])[0, 0]
        weight, bias = (outputs[:rank] - outputs[rank]).T, outputs[rank]
        if not _is_close(rows @ weight.T + bias, outputs[rank + 1 :]):
            raise StateError("kv_b_proj is no longer linear, so build a new Engine with expand_latent=True")
    per_head = weight.unflatten(0, (heads, -1))
    return per_head[:, :nope_dim], per_head[:, nope_dim:], None if bias is None else bias.view(heads, -1)


def _is_close(ours: Tensor, theirs: Tensor) -> bool:
    """In every row."""
    tolerance = 1e-3 if theirs.dtype == torch.float32 else 5e-2
    if ours.shape != theirs.shape:
        return False
    return not ((ours.float() - theirs).norm(dim=-1) > tolerance * theirs.float().norm(dim=-1)).any()
