"""Tests on a few tokens that our prefill, hit and decode give the logits of the model's own cached decoding."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from prefixkv import Layout, Prompt, Sequence
from prefixkv.hf._attention import PAGED, custom_attention, implemented_by
from prefixkv.hf._shape import Shape
from prefixkv.hf._support import context_length, refuse
from prefixkv.hf._survey import attributes_restored
from prefixkv.hf._tracing import recorded, sample_tokens
from prefixkv.pool import KVPool

Forward = Callable[[KVPool, Layout], Tensor]
"""Runs a step, and gives the logits of its `logit_rows`."""

_PROMPT, _DECODES, _BLOCK_SIZE, _ATTEMPTS = 7, 3, 4, 4
_STAGES = ["a prefill", "a prefill in a batch", "a cache hit", *["decoding"] * _DECODES]
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 3e-2, torch.bfloat16: 0.1}


def check_agreement(model: Any, configs: list[Any], shape: Shape, forward: Forward) -> None:
    """Raises `InvalidValueError` with the reason on a difference.

    Rounding can send a token to another expert, or tip a sharp attention head. So a difference counts only if several
    prompts show it and, below float32, only if every decoded token does.
    """
    tolerance = max(_TOLERANCES[model.dtype], _TOLERANCES[shape.dtype])
    if torch.get_float32_matmul_precision() != "highest":
        tolerance = _TOLERANCES[torch.bfloat16]
    length = min(_PROMPT, context_length(model, shape.has_windows) - _DECODES)
    _check_layers_read_their_own_kv(model, configs, len(shape.attention), sample_tokens(model, length))
    for attempt, prompt in enumerate(sample_tokens(model, _ATTEMPTS * length).view(_ATTEMPTS, length)):
        # Eager attention rounds its scores coarsely, and the faster kinds lack soft caps and sinks. Either will do.
        with implemented_by([] if attempt % 2 or custom_attention(configs) else configs, "eager"):
            generated, theirs = _decode_on_its_own(model, prompt)
        ours = torch.cat(list(_decode_on_a_pool(shape, prompt, generated[:-1], forward)))
        # A row that the model itself gives as NaN has no error.
        ours, theirs = (
            ours.float().nan_to_num(0, 0, 0),
            theirs[[0, 0, *range(_DECODES + 1)]].nan_to_num(torch.nan, 0, 0),
        )
        errors = (ours - theirs).norm(dim=1) / (theirs - theirs.mean(1, keepdim=True)).norm(dim=1).clamp(min=1e-6)
        differs = (errors > tolerance).tolist()
        if not (any(differs) if tolerance == _TOLERANCES[torch.float32] else all(differs[-_DECODES:])):
            return
    at = differs.index(True)
    refuse(
        model,
        f"its logits for {_STAGES[at]} differ by {errors[at]:.1%} from those of its own cached decoding, so it uses "
        "its positions or its KV cache in a way of its own",
    )


def _check_layers_read_their_own_kv(model: Any, configs: list[Any], num_layers: int, prompt: Tensor) -> None:
    """Rounding cannot hide this difference, as it can one in the logits."""
    with recorded(configs, PAGED) as calls:
        _decode_on_its_own(model, prompt)
    prefill, decode = calls[:num_layers], calls[num_layers : 2 * num_layers]
    if len(decode) < num_layers or any(call.q.shape[2] != 1 or call.k.shape[2] < 2 for call in decode):
        return  # It does not decode from a cache.
    written = [call.k[0, :, -1].flatten().float() for call in prefill]
    for layer, call in enumerate(decode):
        read = call.k[0, :, -2].flatten()
        distances = [float((each - read).norm()) if len(each) == len(read) else torch.inf for each in written]
        writer = distances.index(min(distances))
        if distances[writer] < distances[layer] / 2:
            refuse(
                model,
                f"in its own cached decoding, attention layer {layer} reads the KV that layer {writer} wrote, "
                "so its logits for decoding differ from those of a prefill",
            )


def _decode_on_its_own(model: Any, prompt: Tensor) -> tuple[list[int], Tensor]:
    """The tokens and logits of `generate`, which gives some models other inputs than a bare forward pass gets."""
    options = {"max_new_tokens": _DECODES + 1, "output_logits": True, "return_dict_in_generate": True}
    with attributes_restored(model.modules()):
        model.generation_config = GenerationConfig(**options)  # type: ignore[no-untyped-call]
        try:
            output = type(model).generate(model, input_ids=prompt[None], attention_mask=torch.ones_like(prompt[None]))
            return output.sequences[0, len(prompt) :].tolist(), torch.cat(output.logits)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # It has no cached decoding of its own, so its forward pass is all that it defines.
            tokens = sample_tokens(model, len(prompt) + _DECODES + 1)
            logits = model(input_ids=tokens[None, :-1], use_cache=False, return_dict=True).logits
            return tokens[len(prompt) :].tolist(), logits[0, len(prompt) - 1 :].float()


def _decode_on_a_pool(shape: Shape, prompt: Tensor, generated: list[int], forward: Forward) -> Iterator[Tensor]:
    """The logits of a prefill, of another beside a hit, and of decoding after that hit."""
    sizes = {"block_size": _BLOCK_SIZE, "num_blocks": 8 * len(shape.attention) + 1, "max_running": 3, "checkpoints": 3}
    pool = shape.new_pool(**sizes, device=prompt.device, backend="reference")
    manager, tokens = pool.new_manager(), prompt.tolist()

    def run(*sequences: Sequence) -> Tensor:
        logits: dict[Sequence, Tensor] = {}
        while len(logits) < len(sequences):  # With recurrent state, a step ends at each checkpoint.
            with manager.plan(sequences) as step:
                logits.update(zip(step.ready, forward(pool, step.layout)))
        return torch.stack([logits[sequence] for sequence in sequences])

    first = manager.open(tokens, resume_at=[min(_BLOCK_SIZE, len(tokens))])
    with first, manager.open(Prompt(tokens, salt="cold")) as cold, manager.open(tokens) as hit:
        yield run(first)
        yield run(cold, hit)
        for token in generated:
            hit.append(token)
            yield run(hit)
