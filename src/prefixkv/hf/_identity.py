"""Names a base model by its weights and config, so that KV is never shared between two that differ."""

from __future__ import annotations

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from prefixkv import digest
from prefixkv.hf._survey import Survey

# Where and when a model was saved does not change its KV. The weights carry the dtype.
_INCIDENTAL = {"_name_or_path", "_commit_hash", "transformers_version", "architectures", "dtype", "use_cache"}


def identify(model: Any, survey: Survey) -> str:
    """`model_type@sha256`, equal in every process that loads the same model. It reads all the weights."""
    named = {f"{path}.{name}": value for path, module in survey.base for name, value in _own_state(module).items()}
    distinct = {id(value): value for value in named.values()}  # Tied weights are read once.
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        digests = dict(zip(distinct, threads.map(digest, distinct.values())))
    config = json.dumps(_essential(model.config.to_dict()), sort_keys=True, default=str)
    weights = {name: digests[id(value)] for name, value in named.items()}
    return f"{model.config.model_type}@{digest(type(model).__name__, config, weights).hex()}"


def stamp(survey: Survey) -> tuple[int, set[tuple[int, int]]]:
    """Cheap, and changed by optimizer steps, `load_state_dict`, `to` and `merge_and_unload`; not by `.data` writes."""
    return len(survey.adapted), {
        (weight.data_ptr(), 0 if weight.is_inference() else weight._version)
        for _, module in survey.base
        for weight in module._parameters.values()
        if weight is not None
    }


def _own_state(module: Any) -> dict[str, Any]:
    state: dict[str, Any] = {}
    module._save_to_state_dict(state, "", True)  # Quantized layers add their scales here.
    for name, buffer in module._buffers.items():
        # Unsaved buffers count too: `to(bfloat16)` rounds RoPE's frequencies, and loading in bfloat16 does not.
        # Their working copy is left out, since length-dependent RoPE rewrites it.
        original = name.replace("inv_freq", "original_inv_freq")
        if original == name or original not in module._buffers:
            state[name] = buffer
    return state


def _essential(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {str(key): _essential(value) for key, value in config.items() if key not in _INCIDENTAL}
