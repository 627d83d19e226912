import json

import pytest

from prefixkv import InvalidValueError
from prefixkv.replay._sizes import read_bytes_per_token, read_capacity

LLAMA = {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8, "hidden_size": 4096}


@pytest.mark.parametrize(
    ("text", "tokens"),
    [("1000", 1000), ("1_000", 1000), ("500k", 500_000), ("4.1M", 4_100_000), ("20GiB", 163_840), ("1 gb", 7629)],
)
def test_capacities(text, tokens):
    assert read_capacity(text, 2**17) == tokens


@pytest.mark.parametrize("text", ["", "-1", "20G", "1e6", "nan", "1.2.3M", "9" * 5000], ids=range(7))
def test_bad_capacities(text):
    with pytest.raises(InvalidValueError, match="a capacity is tokens"):
        read_capacity(text, 1)


@pytest.mark.parametrize(
    ("config", "size"),
    [
        (LLAMA, 2**17),
        (LLAMA | {"num_key_value_heads": None, "torch_dtype": "float32"}, 2**20),
        ({"text_config": LLAMA | {"head_dim": 256}, "dtype": "float16"}, 2**18),
        (LLAMA | {"layer_types": ["linear_attention", "mamba", "full_attention", "sliding_attention"] * 8}, 2**16),
        (LLAMA | {"kv_lora_rank": 512, "qk_rope_head_dim": 64}, 32 * 576 * 2),
        (LLAMA | {"multi_query": True}, 2**14),
        ({"n_layer": 12, "n_head": 12, "n_embd": 768}, 12 * 2 * 768 * 2),
    ],
)
def test_bytes_for_a_token(tmp_path, config, size):
    (tmp_path / "config.json").write_text(json.dumps(config), "utf-8-sig")
    assert read_bytes_per_token(str(tmp_path)) == read_bytes_per_token(str(tmp_path / "config.json")) == size


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "not valid JSON"),
        ("[]", "JSON object"),
        ("{}", "no 'num_hidden_layers'"),
        (json.dumps(LLAMA | {"hidden_size": "big"}), "'hidden_size' must be an int"),
        (json.dumps(LLAMA | {"dtype": "int3"}), "int3"),
    ],
)
def test_bad_configs(tmp_path, text, cause):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(InvalidValueError, match=cause):
        read_bytes_per_token(str(tmp_path))
