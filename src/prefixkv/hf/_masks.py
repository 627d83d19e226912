"""Reads a layer's mask by evaluating the rule that the model gave for it."""

from __future__ import annotations

from typing import Any

import torch

from prefixkv.hf._support import refuse
from prefixkv.hf._tracing import AttentionCall, MaskRule

_HANDLED = {"scaling", "softcap", "s_aux", "sliding_window", "is_causal"}
_WITHOUT_EFFECT = {"dropout", "position_ids", "use_cache", "return_dict", "deterministic", "logits_to_keep"}


def read_mask(model: Any, call: AttentionCall) -> dict[str, Any]:
    """The `window` or `chunk` of the layer's spec, once it is certain that its mask and options say nothing else."""
    for option, value in call.options.items():
        if value is None or value is False or option in _HANDLED or option in _WITHOUT_EFFECT:
            continue
        if not option.startswith("output_"):
            refuse(model, f"its attention takes {option}, which paged attention does not apply")
    if not isinstance(call.mask, MaskRule):
        refuse(model, "it builds an attention mask of its own")
    size, num_tokens = call.mask.local_size, call.k.shape[2]
    keys = torch.arange((size or 0) + num_tokens, device=model.device)
    try:
        allowed = call.mask.allows(queries := keys[-num_tokens:], keys)
    except (IndexError, RuntimeError):  # The rule looks the tokens up in a table made for this input.
        queries = keys = keys[:num_tokens]
        allowed = call.mask.allows(queries, keys)
        if call.options.get("sliding_window") != size:  # Then nothing vouches for the keys that are further back.
            refuse(model, "its attention mask depends on the input")
    causal, back = keys <= queries[:, None], queries[:, None] - keys
    if torch.equal(allowed, causal & (back < size) if size else causal):
        return {"window": size}
    if not size or not torch.equal(allowed, causal & (back <= queries[:, None] % size)):
        refuse(model, "its attention mask is neither causal nor a causal sliding window or chunk")
    return {"chunk": size}
