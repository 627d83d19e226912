"""Tensors inside the lists, tuples and dicts that a model's modules hand to one another."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor


def map_tensors(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """Apply `function` to the tensors at the same place in values of one structure. All else is taken from `first`."""
    if isinstance(first, Tensor):
        return function(first, *others)
    if isinstance(first, list | tuple):
        return type(first)(map_tensors(function, *parts) for parts in zip(first, *others))
    if isinstance(first, dict):
        return {key: map_tensors(function, part, *(other[key] for other in others)) for key, part in first.items()}
    return first


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, value)
    return found
