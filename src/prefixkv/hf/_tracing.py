"""Runs a model on a few tokens, and lists what its layers hand to their attention function."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from prefixkv.hf._attention import dispatch, routed

WITH_MASKS = "prefixkv_probe"


@dataclass(frozen=True)
class MaskRule:
    """Stands in for a layer's mask: its rule, and the window or chunk that it claims."""

    function: Any
    local_size: int | None

    def allows(self, queries: Tensor, keys: Tensor) -> Tensor:
        """bool `[queries, keys]`."""
        zero = keys.new_zeros(())
        allowed: Tensor = self.function(zero, zero, queries[:, None], keys[None])
        return allowed.expand(len(queries), len(keys))


@dataclass(frozen=True)
class AttentionCall:
    module: Any
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Any
    options: dict[str, Any]


def _describe_mask(*, mask_function: Any, local_size: int | None = None, **_: Any) -> MaskRule:
    return MaskRule(mask_function, local_size)


AttentionInterface.register(WITH_MASKS, dispatch)
AttentionMaskInterface.register(WITH_MASKS, _describe_mask)


@contextmanager
def recorded(configs: list[Any], name: str = WITH_MASKS) -> Iterator[list[AttentionCall]]:
    """Lists the model's attention calls, and answers each without mixing tokens."""
    calls: list[AttentionCall] = []

    def attend(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]) -> Tensor:
        calls.append(AttentionCall(module, q, k, v, mask, options))
        return v[:, :, : q.shape[2]].repeat_interleave(q.shape[1] // v.shape[1], 1).transpose(1, 2).contiguous()

    with routed(configs, attend, name):
        yield calls


def sample_tokens(model: Any, count: int) -> Tensor:
    """From the middle of the vocabulary, away from the special tokens at its ends."""
    vocab_size: int = model.config.get_text_config(decoder=True).vocab_size
    return (torch.arange(count, device=model.device) + vocab_size // 2) % vocab_size


def run_row(model: Any, tokens: Tensor, positions: Tensor | None = None, **arguments: Any) -> Tensor:
    """The logits `[1, len(tokens), vocabulary]` of one row of tokens."""
    rows = torch.arange(len(tokens), device=tokens.device)
    if selects_rows(model):  # Given a number, Gemma 4 slices its masks.
        arguments["logits_to_keep"] = rows
    arguments = {"use_cache": False, "position_ids": (rows if positions is None else positions)[None], **arguments}
    logits: Tensor = model(input_ids=tokens[None], return_dict=True, **arguments).logits
    return logits


def selects_rows(model: Any) -> bool:
    return "logits_to_keep" in inspect.signature(model.forward).parameters
