"""Finds the shape of a model's KV by running it, and tests that a packed batch will give the right answer.

Configs name these things in many ways, and miss some. What the layers pass to their attention function is the truth.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from prefixkv.errors import PrefixKVError
from prefixkv.hf._attention import PAGED, dispatch, routed
from prefixkv.hf._support import refuse
from prefixkv.pool import KVPool

_PROBE = "prefixkv_probe"
_TOKENS = 6
_HANDLED = {"scaling", "softcap", "s_aux", "sliding_window", "is_causal"}
_WITHOUT_EFFECT = {"dropout", "position_ids", "use_cache", "return_dict", "deterministic", "logits_to_keep"}


@dataclass(frozen=True)
class Shape:
    """What `KVPool` needs to know."""

    query_heads: int
    kv_heads: int
    head_dim: int
    v_head_dim: int
    dtype: torch.dtype
    windows: tuple[int | None, ...]

    def new_pool(self, **options: Any) -> KVPool:
        return KVPool(
            num_layers=len(self.windows),
            num_query_heads=self.query_heads,
            num_kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            v_head_dim=self.v_head_dim,
            layer_windows=self.windows,
            dtype=self.dtype,
            **options,
        )


@dataclass(frozen=True)
class _Mask:
    """Stands in for a layer's mask: its rule, and the window that it claims."""

    allows: Any
    window: int | None


@dataclass(frozen=True)
class _Call:
    module: Any
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Any
    options: dict[str, Any]


def _describe_mask(*, mask_function: Any, local_size: int | None = None, **_: Any) -> _Mask:
    return _Mask(mask_function, local_size)


AttentionInterface.register(_PROBE, dispatch)
AttentionMaskInterface.register(_PROBE, _describe_mask)


def probe(model: Any, configs: list[Any]) -> Shape:
    """Raises `InvalidValueError` with the reason if the model cannot be run. The caller has put it in eval mode."""
    tokens, positions = sample_tokens(model, _TOKENS), torch.arange(_TOKENS, device=model.device)
    calls, logits = _trace(model, configs, _PROBE, tokens, positions)
    if not calls:
        refuse(model, "none of its layers calls transformers' AttentionInterface")
    windows = tuple(_window(model, call) for call in calls)
    sizes = {(c.q.shape[1], c.k.shape[1], c.k.shape[3], c.v.shape[3], c.v.dtype) for c in calls}
    if len(sizes) > 1:
        refuse(model, "its layers differ in the number or size of their heads")
    if any(call.k.shape[2] != _TOKENS for call in calls):
        refuse(model, "it attends to keys that do not come from the prompt's tokens")

    # The traced attention keeps tokens apart. So if nothing else mixes them, and positions come from `position_ids`
    # alone, then reversing the input only reverses the output. Equal shapes keep rounding out of the comparison.
    calls_back, logits_back = _trace(model, configs, PAGED, tokens.flip(0), positions.flip(0))
    pairs = [(logits, logits_back), *(pair for a, b in zip(calls, calls_back) for pair in ((a.q, b.q), (a.k, b.k)))]
    tolerance = 1e-3 if model.dtype == torch.float32 else 5e-2
    if any((a.float() - b.flip(-2).float()).norm() > tolerance * a.float().norm() for a, b in pairs):
        refuse(model, "it ignores position_ids, or mixes tokens outside attention, so requests cannot share a batch")
    return Shape(*sizes.pop(), windows)


def sample_activations(model: Any, configs: list[Any]) -> list[Tensor]:
    """Each layer's queries and keys on a few tokens, and the last logits."""
    tokens, positions = sample_tokens(model, _TOKENS), torch.arange(_TOKENS, device=model.device)
    calls, logits = _trace(model, configs, PAGED, tokens, positions)
    return [each.to("cpu", copy=True) for each in (*(x for call in calls for x in (call.q, call.k)), logits[0, -1])]


def sample_tokens(model: Any, count: int) -> Tensor:
    """From the middle of the vocabulary, away from the special tokens at its ends."""
    vocab_size: int = model.config.get_text_config(decoder=True).vocab_size
    return (torch.arange(count, device=model.device) + vocab_size // 2) % vocab_size


@contextmanager
def recorded(configs: list[Any], name: str = _PROBE) -> Iterator[list[_Call]]:
    """Lists the model's attention calls, and answers each without mixing tokens."""
    calls: list[_Call] = []

    def attend(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]) -> Tensor:
        calls.append(_Call(module, q, k, v, mask, options))
        return v[:, :, : q.shape[2]].repeat_interleave(q.shape[1] // v.shape[1], 1).transpose(1, 2).contiguous()

    with routed(configs, attend, name):
        yield calls


def _trace(model: Any, configs: list[Any], name: str, tokens: Tensor, positions: Tensor) -> tuple[list[_Call], Tensor]:
    try:
        with recorded(configs, name) as calls:
            output = model(input_ids=tokens[None], position_ids=positions[None], use_cache=False, return_dict=True)
        return calls, output.logits
    except (PrefixKVError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        refuse(model, f"its forward pass fails without its own attention and masks ({type(error).__name__}: {error})")


def _window(model: Any, call: _Call) -> int | None:
    """The layer's window, once it is certain that the window is all that its mask and options say."""
    for option, value in call.options.items():
        if value is None or value is False or option in _HANDLED or option in _WITHOUT_EFFECT:
            continue
        if not option.startswith("output_"):
            refuse(model, f"its attention takes {option}, which paged attention does not apply")
    if not isinstance(call.mask, _Mask):
        refuse(model, "it builds an attention mask of its own")
    window = call.mask.window
    query = (window or 0) + _TOKENS
    keys = torch.arange(query + 2, device=model.device)
    expected = (keys <= query) & (keys > query - (window or query + 1))
    try:
        zero = keys.new_zeros(())
        is_causal = bool((call.mask.allows(zero, zero, zero + query, keys) == expected).all())
    except (IndexError, RuntimeError):  # The rule looks the tokens up in a table made for this input.
        is_causal = False
    if not is_causal:
        refuse(model, "its attention mask is neither causal nor a causal sliding window")
    return window
