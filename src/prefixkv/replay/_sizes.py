"""Capacities as people write them: tokens, or bytes of a model's KV."""

from __future__ import annotations

import json
import re
from decimal import Decimal
from pathlib import Path
from typing import Any

from prefixkv._checks import check_int, describe
from prefixkv.errors import InvalidValueError, PrefixKVError

_SIZE = re.compile(r"(\d[\d_]{0,20}(?:\.\d{1,20})?|\.\d{1,20}) *([a-z]*)", re.ASCII)
_TOKENS = {"": 1, "k": 10**3, "m": 10**6}
_BYTES = {
    f"{letter}{unit}": base ** (power + 1)
    for power, letter in enumerate("kmgt")
    for unit, base in (("b", 1000), ("ib", 1024))
}
_WIDTHS = {"float32": 4, "float16": 2, "bfloat16": 2}
_MAX_CONFIG = 16 * 2**20


def read_capacity(text: str, bytes_per_token: int | None) -> int:
    """`text` in tokens."""
    match = _SIZE.fullmatch(text.lower())
    if match is None or match[2] not in _TOKENS | _BYTES:
        raise InvalidValueError(f"a capacity is tokens (500000, 500k, 2M) or bytes (20GiB, 80GB), not {text!r}")
    number, unit = Decimal(match[1].replace("_", "")), match[2]
    if unit in _TOKENS:
        return int(number * _TOKENS[unit])
    if bytes_per_token is None:
        raise InvalidValueError(f"a capacity in bytes ({text}) needs --model-config, for the size of a token's KV")
    return int(number * _BYTES[unit]) // bytes_per_token


def format_tokens(count: int) -> str:
    for unit, scale in (("M", 10**6), ("k", 10**3)):
        if count >= scale:
            return f"{count / scale:,.2f}".rstrip("0").rstrip(".") + unit
    return str(count)


def format_bytes(count: int) -> str:
    power = min(max((count.bit_length() - 1) // 10, 1), 4)
    return f"{count / 1024**power:,.1f} {'KMGT'[power - 1]}iB"


def read_bytes_per_token(path: str) -> int:
    """The KV bytes of one token over all attention layers, from a transformers `config.json` or its folder."""
    try:
        file = Path(path) / "config.json" if Path(path).is_dir() else Path(path)
        with file.open("rb") as stream:
            config = json.loads(stream.read(_MAX_CONFIG))
    except OSError as error:
        raise InvalidValueError(f"cannot read the model config {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidValueError(f"the model config {file} is not valid JSON: {error}") from None
    try:
        return _bytes_per_token(config)
    except PrefixKVError as error:
        raise InvalidValueError(f"the model config {file}: {error}") from None


def _bytes_per_token(config: Any) -> int:
    if not isinstance(config, dict):
        raise InvalidValueError(f"expected a JSON object, not {describe(config)}")
    text = config.get("text_config")
    fields = {key: value for key, value in (config | (text if isinstance(text, dict) else {})).items() if value}

    def number(*names: str) -> int:
        name = next((name for name in names if name in fields), None)
        if name is None:
            raise InvalidValueError(f"it has no '{names[0]}'")
        return check_int(f"'{name}'", fields[name], 1)

    dtype = str(fields.get("dtype") or fields.get("torch_dtype") or "bfloat16")
    if dtype not in _WIDTHS:
        raise InvalidValueError(f"its dtype is {dtype!r}, not one of {list(_WIDTHS)}")
    layers = number("num_hidden_layers", "n_layer")
    if isinstance(kinds := fields.get("layer_types"), list):
        layers = sum("attention" in str(kind) and "linear" not in str(kind) for kind in kinds)
        if not layers:
            raise InvalidValueError("none of its 'layer_types' keeps KV")
    if "kv_lora_rank" in fields:  # Latent attention keeps one compressed vector for both K and V.
        return layers * (number("kv_lora_rank") + number("qk_rope_head_dim")) * _WIDTHS[dtype]
    heads = number("num_attention_heads", "n_head")
    kv_heads = number("num_key_value_heads", "num_attention_heads", "n_head")
    if fields.get("new_decoder_architecture"):
        kv_heads = number("num_kv_heads", "num_attention_heads")
    elif fields.get("multi_query"):
        kv_heads = 1
    head_dim = number("head_dim") if "head_dim" in fields else max(number("hidden_size", "n_embd") // heads, 1)
    return layers * 2 * kv_heads * head_dim * _WIDTHS[dtype]
