"""Finds the modules that ask a transformers cache for more than KV, by watching who calls it."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from prefixkv.hf._survey import overriding, wrapping
from prefixkv.hf._tracing import recorded, run_row, sample_tokens

StateKey = tuple[int, str, int]
"""A layer, `"conv"` or `"recurrent"`, and which of the layer's states of that kind."""

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_CACHE_NAMES = ("cache", "cache_params", "past_key_values")  # The last two are its names in earlier releases.
_TOKENS = 3


@dataclass
class CacheUsers:
    mixers: dict[Any, Arguments] = field(default_factory=dict)
    """The modules that keep a state, each with the arguments that it was called with."""
    states: dict[StateKey, Tensor] = field(default_factory=dict)
    """One sequence's states, as `[1, *shape]`."""
    counters: list[Any] = field(default_factory=list)
    """The attention modules that take a token's position from the cache's length, as Llama 4's do."""


def find_cache_users(model: Any, configs: list[Any]) -> CacheUsers:
    """Finds none if the model cannot run on a `DynamicCache`. The later tests tell whether that matters."""
    users, keys, asked_length = CacheUsers(), set[StateKey](), set[Any]()
    running: list[tuple[Any, Arguments]] = []

    def forward(module: Any, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        running.append((module, (args, kwargs)))
        try:
            return own(*args, **kwargs)
        finally:
            running.pop()

    def update(
        kind: str, own: Callable[..., Any], /, value: Any, layer_idx: int, state_idx: int = 0, **options: Any
    ) -> Any:
        users.mixers.setdefault(*running[-1])
        keys.add((layer_idx, kind, state_idx))
        return own(value, layer_idx, state_idx, **options)

    def get_seq_length(own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        asked_length.add(running[-1][0])
        return own(*args, **kwargs)

    try:
        with torch.device(model.device):  # Its layers keep their lengths on the default device.
            states: Any = DynamicCache(config=model.config)
        watched = {
            "update_conv_state": partial(update, "conv", states.update_conv_state),
            "update_recurrent_state": partial(update, "recurrent", states.update_recurrent_state),
            "get_seq_length": partial(get_seq_length, states.get_seq_length),
        }
        takers = (module for module in model.modules() if _find_cache_parameter(module.__class__))
        with wrapping(takers, forward), overriding([states], **watched), recorded(configs) as calls:
            _, given = with_cache(model, ((), {}), states)
            run_row(model, sample_tokens(model, _TOKENS), use_cache=True, **given)
        for layer, kind, index in sorted(keys):
            users.states[layer, kind, index] = getattr(states, f"get_{kind}_state")(layer, index)
    except torch.OutOfMemoryError:
        raise
    except Exception:
        return CacheUsers()
    counters = dict.fromkeys(call.module for call in calls if call.module in asked_length)
    users.counters = [module for module in counters if users.mixers.keys().isdisjoint(module.modules())]
    return users


def with_cache(module: Any, arguments: Arguments, value: Any) -> Arguments:
    """The arguments of the module's `forward`, with another cache."""
    (args, kwargs), parameter = arguments, _find_cache_parameter(module.__class__)
    name, place = parameter or ("cache", len(args))
    if place < len(args):
        return (*args[:place], value, *args[place + 1 :]), kwargs
    return args, {**kwargs, name: value}


@cache
def _find_cache_parameter(cls: Any) -> tuple[str, int] | None:
    """Its name, and its place after `self`."""
    names = list(inspect.signature(cls.forward).parameters)[1:]
    return next(((name, names.index(name)) for name in _CACHE_NAMES if name in names), None)


class RowOffsets:
    """A cache that keeps nothing. Its length, added to a row's number, gives that row's position."""

    def __init__(self, positions: Tensor) -> None:
        self._offsets = positions - torch.arange(len(positions), device=positions.device)

    def get_seq_length(self, layer_idx: int = 0) -> Tensor:
        return self._offsets

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return key_states, value_states

    def forward(self, module: Any, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Stands in for the `forward` of one of `CacheUsers.counters`."""
        args, kwargs = with_cache(module, (args, kwargs), self)
        return own(*args, **kwargs)
