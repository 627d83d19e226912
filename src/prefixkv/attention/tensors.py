"""The shapes, dtypes and devices that the kernels take. No check reads a tensor's values, so none waits for a GPU."""

from __future__ import annotations

import torch
from torch import Tensor

from prefixkv.attention.backend import BACKENDS, FP8_DTYPES, QUERY_DTYPES
from prefixkv.errors import InvalidTypeError, InvalidValueError

INDEX_DTYPES = (torch.int32, torch.int64)
MAX_HEAD_DIM = 576


def check_tensor(
    name: str,
    value: object,
    shape: tuple[int | str, ...],
    dtypes: tuple[torch.dtype, ...],
    device: torch.device | None,
) -> None:
    """Check one tensor. A string in `shape` names an axis of any size."""
    if not isinstance(value, Tensor):
        raise InvalidTypeError(f"{name} must be a torch.Tensor, not {type(value).__name__}")
    if value.dim() != len(shape) or any(not isinstance(n, str) and n != got for n, got in zip(shape, value.shape)):
        raise InvalidValueError(f"{name} must have shape [{', '.join(map(str, shape))}], not {list(value.shape)}")
    if value.dtype not in dtypes:
        raise InvalidTypeError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, not {value.dtype}")
    if device is not None and value.device != device:
        raise InvalidValueError(f"{name} is on {value.device}, but the cache is on {device}")


def check_backend(name: object) -> None:
    if name not in BACKENDS:
        raise InvalidValueError(f"backend must be one of {', '.join(map(repr, BACKENDS))}, not {name!r}")


def check_dtype_pair(dtype: torch.dtype, kv_dtype: torch.dtype) -> None:
    """Kernels convert the cache to the queries' dtype, so that must lose nothing."""
    if dtype not in (kv_dtype, torch.float32) and kv_dtype not in FP8_DTYPES:
        raise InvalidTypeError(
            f"{dtype} tensors cannot use a {kv_dtype} cache: it must have their dtype or a narrower one"
        )


def check_caches(k_cache: Tensor, v_cache: Tensor) -> None:
    check_tensor("k_cache", k_cache, ("blocks", "block_size", "kv_heads", "dim"), QUERY_DTYPES + FP8_DTYPES, None)
    check_tensor("v_cache", v_cache, (*k_cache.shape[:3], "v_dim"), (k_cache.dtype,), k_cache.device)
    for name, cache in (("k_cache", k_cache), ("v_cache", v_cache)):
        if cache.numel() == 0:
            raise InvalidValueError(f"{name} is empty: its shape is {list(cache.shape)}")
        if cache.shape[3] > MAX_HEAD_DIM:
            raise InvalidValueError(f"{name} has head size {cache.shape[3]}, and the limit is {MAX_HEAD_DIM}")
        check_last_axis(name, cache)


def check_last_axis(name: str, value: Tensor) -> None:
    """Other inputs are copied if need be, but a tensor that is written in place cannot be."""
    if value.stride(-1) != 1 and value.shape[-1] > 1:
        raise InvalidValueError(f"the last axis of {name} must be contiguous, but its stride is {value.stride(-1)}")


def check_heads(num_heads: int, kv_heads: int) -> None:
    if num_heads == 0 or num_heads % kv_heads:
        raise InvalidValueError(f"{num_heads} query heads are not a positive multiple of {kv_heads} KV heads")


def check_per_head(name: str, value: Tensor | None, num_heads: int, device: torch.device) -> None:
    if value is not None:
        check_tensor(name, value, (num_heads,), QUERY_DTYPES, device)
