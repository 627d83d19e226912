"""What a model's class and config say about whether, and how far, the engine can run it."""

from __future__ import annotations

import warnings
from typing import Any, NoReturn

import torch
from transformers import PreTrainedModel

from prefixkv._checks import describe
from prefixkv.errors import InvalidTypeError, InvalidValueError

_LONGEST = 2**24 - 1  # The manager's limit, less the last sampled token.

_PLAIN_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "mlp", "moe"}
_RECURRENT_LAYERS = {"linear_attention", "conv", "hybrid", "hybrid_sliding"}
_REFUSED_SETTINGS = {
    "add_cross_attention": "it has cross-attention layers",
    "cross_attention_layers": "it has cross-attention layers",
    "alibi": "it adds ALiBi through the attention mask",
}

# What changes the tokens of `model.generate` without sampling, and is not applied here; each with its neutral value.
_IGNORED_SETTINGS = {
    **dict.fromkeys(("num_beams", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_length", "min_new_tokens"), 0),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias", "stop_strings")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty")),
    "watermarking_config": None,
}


def refuse(model: Any, reason: str) -> NoReturn:
    raise InvalidValueError(f"Engine cannot run {type(model).__name__}: {reason}")


def unwrap(model: Any) -> Any:
    """The transformers model inside the wrappers of `torch.compile` and PEFT. Adapter layers stay in it."""
    inner = getattr(model, "_orig_mod", model)
    if isinstance(inner, torch.nn.Module) and hasattr(inner, "get_base_model"):
        inner = inner.get_base_model()  # type: ignore[operator]
    if not isinstance(inner, PreTrainedModel):
        raise InvalidTypeError(
            f"model must be a transformers or PEFT model, not {describe(model)}: "
            "load one with AutoModelForCausalLM.from_pretrained"
        )
    return inner


def check_architecture(model: Any) -> None:
    """Refuse by name what is known not to work. `Probe` then tests the rest."""
    config = model.config.get_text_config(decoder=True)
    if model.config.is_encoder_decoder:
        refuse(model, "it is an encoder-decoder model")
    if not model.can_generate():
        refuse(model, "it has no causal language-model head; load it with AutoModelForCausalLM")
    if others := _layer_types(config) - _PLAIN_LAYERS - _RECURRENT_LAYERS:
        refuse(model, f"it has sparse attention or other layers that are not handled ({', '.join(sorted(others))})")
    for setting, reason in _REFUSED_SETTINGS.items():
        if getattr(config, setting, None):
            refuse(model, f"{reason} ({setting})")
    decoder = model.get_decoder()  # An encoder beside it may attend in its own way.
    if not (decoder if isinstance(decoder, PreTrainedModel) else model)._can_set_attn_implementation():
        refuse(model, "its attention does not go through transformers' AttentionInterface")
    devices = {str(parameter.device) for parameter in model.parameters()}
    if len(devices) != 1 or "meta" in devices:
        refuse(model, f"its weights are on {' and '.join(sorted(devices))}; put them all on one real device")
    if model.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        refuse(model, f"it is in {model.dtype}; convert it to float32, float16 or bfloat16")


def check_cache_users(model: Any, *, has_states: bool, has_counters: bool) -> None:
    """Refuse a model in which a trial run has not found what its config announces."""
    config = model.config.get_text_config(decoder=True)
    if not has_states and (_layer_types(config) & _RECURRENT_LAYERS or getattr(model, "_is_stateful", False)):
        refuse(model, "its recurrent layers do not keep their state through the Cache methods of transformers 5.27")
    scales_by_position = getattr(config, "attn_temperature_tuning", False) and not all(config.no_rope_layers)
    if scales_by_position and not has_counters:
        refuse(model, "it scales queries by their row in the batch, not by position_ids (attn_temperature_tuning)")


def shares_kv(model: Any) -> bool:
    """Whether its layers that reuse KV store none. Others keep their copy, since stored entries depend on that."""
    return bool(getattr(model.config.get_text_config(decoder=True), "num_kv_shared_layers", None))


def _layer_types(config: Any) -> set[str]:
    return set(getattr(config, "layer_types", None) or ())


def context_length(model: Any, has_windows: bool) -> int:
    """How many positions the model can compute, given whether any of its layers' masks has a window."""
    config = model.config.get_text_config(decoder=True)
    stated = getattr(config, "max_position_embeddings", None) or _LONGEST
    rope = getattr(config, "rope_parameters", None) or {}
    per_layer_type = [value for value in rope.values() if isinstance(value, dict)]
    limits = [_LONGEST, *(_rope_length(parameters, stated) for parameters in per_layer_type or [rope])]
    # With a window in the config and none in the masks, transformers applies it to decoding but not to prompts.
    sliding = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    if sliding and getattr(config, "sliding_window", None) and not has_windows:
        limits.append(config.sliding_window)
    return min(limits)


def _rope_length(rope: dict[str, Any], stated: int) -> int:
    kind, original = rope.get("rope_type"), rope.get("original_max_position_embeddings") or stated
    # Past their original context, these two rotate every key by the batch's length, so KV could not be shared.
    if kind == "longrope":
        return int(original)
    if kind == "dynamic":
        return stated - 1  # At exactly `stated`, transformers keeps the frequencies of an earlier, longer call.
    if kind in ("yarn", "linear"):
        return max(stated, int(original * (rope.get("factor") or 1)))
    return stated


def end_tokens(model: Any, tokenizer: Any) -> list[int]:
    """The tokens at which `model.generate` stops or, if it names none, the tokenizer's."""
    ids = model.generation_config.eos_token_id
    if ids is None:
        ids = getattr(tokenizer, "eos_token_id", None)
    return [] if ids is None else torch.as_tensor(ids, device="cpu").flatten().tolist()


def warn_of_ignored_settings(model: Any, stacklevel: int) -> None:
    config = model.generation_config
    if names := [name for name, off in _IGNORED_SETTINGS.items() if getattr(config, name, None) not in (None, off, [])]:
        warnings.warn(
            f"Engine ignores {', '.join(names)} in model.generation_config, so its output may differ from "
            "model.generate's: set each to None to accept that",
            RuntimeWarning,
            stacklevel=stacklevel + 1,
        )
