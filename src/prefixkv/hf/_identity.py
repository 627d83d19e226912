"""Names a base model by its weights and config, so that KV is never shared between two that differ."""

from __future__ import annotations

import json
import secrets
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from prefixkv import digest
from prefixkv.hf._survey import Survey

# Where and when a model was saved does not change its KV. The weights carry the dtype.
_INCIDENTAL = {"_name_or_path", "_commit_hash", "transformers_version", "architectures", "dtype", "use_cache"}
_SAMPLED = 64
_SEED = secrets.randbits(64)  # So that nobody can craft weights with another load's checksum.


def identify(model: Any, survey: Survey) -> str:
    """`model_type@sha256`, equal in every process that loads the same model. It reads all the weights."""
    named = {f"{path}.{name}": value for path, module in survey.base for name, value in _own_state(module).items()}
    distinct = {id(value): value for value in named.values()}  # Tied weights are read once.
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        digests = dict(zip(distinct, threads.map(digest, distinct.values())))
    config = json.dumps(_essential(model.config.to_dict()), sort_keys=True, default=str)
    weights = {name: digests[id(value)] for name, value in named.items()}
    return f"{model.config.model_type}@{digest(type(model).__name__, config, weights).hex()}"


def stamp(survey: Survey) -> object:
    """Cheap, and changed by whatever torch records, and by any write to the whole of a weight.

    Fused optimizers, PEFT's merges, and writes through `.data` or in inference mode leave no record. So it also reads
    a few values from the middle of each weight.
    """
    marks, samples = [], []
    with torch.no_grad():
        for _, module in survey.base:
            for weight in module._parameters.values():
                if weight is None:
                    continue
                marks.append((weight.data_ptr(), 0 if weight.is_inference() else weight._version))
                if type(weight) is nn.Parameter and weight.is_contiguous():  # A subclass may pack its values.
                    size = weight.numel()
                    count = min(size, _SAMPLED)
                    samples.append(weight.as_strided((count,), (1,), weight.storage_offset() + (size - count) // 2))
    return len(survey.adapted), marks, checksum(samples)


def checksum(tensors: list[Tensor]) -> list[tuple[torch.dtype, int]]:
    """Much faster than `digest`, and good only in this process."""
    alike = defaultdict(list)
    for tensor in tensors:
        alike[tensor.dtype, tensor.device].append(tensor)
    with torch.no_grad():  # One copy to the host for all of them, not one each.
        joined = [torch._C._nn.flatten_dense_tensors(group).cpu().detach() for group in alike.values()]
    return [(x.dtype, xxhash.xxh3_128_intdigest(x.view(torch.uint8).numpy().data, _SEED)) for x in joined]


def _own_state(module: Any) -> dict[str, Any]:
    state: dict[str, Any] = {}
    module._save_to_state_dict(state, "", True)  # Quantized layers add their scales here.
    # Unsaved buffers count too: `to(bfloat16)` rounds RoPE's frequencies, and loading in bfloat16 does not.
    # Length-dependent RoPE rewrites its working copy of them, so that one is left out.
    rewrites = any(kind in str(vars(module).get("rope_type")) for kind in ("dynamic", "longrope"))
    for name, buffer in module._buffers.items():
        original = name.replace("inv_freq", "original_inv_freq")
        if not (rewrites and original != name and original in module._buffers):
            state[name] = buffer
    return state


def _essential(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {str(key): _essential(value) for key, value in config.items() if key not in _INCIDENTAL}
