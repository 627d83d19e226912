"""Latent attention stores the latent, unless it is asked for the expanded form or cannot be absorbed."""

import json

import peft
import pytest
import torch

from prefixkv import StateError
from tests.hf.helpers import expected, run, small_engine, tiny, tokens
from tests.hf.lora import lora, shake

SMALL = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_nope_head_dim": 16, "qk_rope_head_dim": 32, "v_head_dim": 32}
DEEPSEEK = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "head_dim": 64}


def latent(**changes):
    return tiny("deepseek_v3", **{**SMALL, "num_key_value_heads": 4, **changes})


def values_per_token_and_layer(engine):
    return engine.pool.bytes_per_block // (4 * 4 * 2)


def test_deepseeks_sizes_take_576_values():
    model = latent(**DEEPSEEK)
    for options, size in (({}, 576), ({"expand_latent": True}, 4 * (192 + 128))):
        engine = small_engine(model, **options)
        results = [run(engine, tokens(21)) for _ in range(2)]
        assert [(each.num_cached, each.token_ids) for each in results] == [
            (n, expected(model, tokens(21))) for n in (0, 20)
        ]
        assert values_per_token_and_layer(engine) == size


def test_the_expanded_form_has_the_fingerprint_of_stored_format_1_and_the_two_never_mix(tmp_path):
    model = latent()
    with small_engine(model, store=tmp_path, expand_latent=True) as engine:
        run(engine, tokens(21))
    assert engine.pool.fingerprint == (
        '{"format":1,"byteorder":"little","dtype":"torch.float32","kv_dtype":"torch.float32","page":["HND",4,4,48,32],'
        '"windows":[null],"layers":[[0,0],[0,1]],"scales":[[1.0,1.0],[1.0,1.0]]}'
    )
    for expand, hit in ((False, 0), (True, 20), (False, 20)):
        with small_engine(model, store=tmp_path, expand_latent=expand) as engine:
            result = run(engine, tokens(21))
        assert (result.num_cached, result.token_ids) == (hit, expected(model, tokens(21)))


@pytest.mark.filterwarnings("ignore:.*lora_bias")
@pytest.mark.parametrize("options", [{}, {"lora_bias": True}])
def test_an_adapter_on_the_projection_that_is_absorbed(options):
    model = latent()
    base = expected(model, tokens(21))
    model = peft.get_peft_model(model, lora(target_modules=["kv_b_proj"], **options), "A").eval()
    shake(model, "A", 0)
    engine = small_engine(model)
    assert values_per_token_and_layer(engine) == 48
    assert run(engine, tokens(21), adapter="A").token_ids == expected(model, tokens(21)) != base
    assert run(engine, tokens(21)).token_ids == base


def test_a_hook_on_that_projection_is_absorbed_only_if_it_is_linear():
    model = latent()
    engine, plain = small_engine(model), expected(model, tokens(21))
    projections = [layer.self_attn.kv_b_proj for layer in model.model.layers]
    projections[0].register_forward_hook(lambda module, args, output: output * -2 + 0.5)
    assert run(engine, tokens(21)).token_ids == expected(model, tokens(21)) != plain
    for projection in projections:
        projection.register_forward_hook(lambda module, args, output: output.relu())
    with pytest.raises(StateError, match="expand_latent=True"):
        run(engine, tokens(21))
    engine = small_engine(model)
    assert values_per_token_and_layer(engine) == 4 * (48 + 32)
    assert run(engine, tokens(21)).token_ids == expected(model, tokens(21))


def test_one_row_for_which_the_projection_is_not_linear_is_noticed():
    model = latent()
    engine = small_engine(model)

    def clamp_one(module, args, output):
        output[0, 0, -2].clamp_(max=0)

    model.model.layers[0].self_attn.kv_b_proj.register_forward_hook(clamp_one)
    with pytest.raises(StateError, match="expand_latent=True"):
        run(engine, tokens(200), 1)


@pytest.mark.parametrize("on_class", [False, True])
def test_a_patch_to_the_expansion_is_never_ignored(on_class, monkeypatch):
    model = latent()
    engine, attention = small_engine(model), model.model.layers[0].self_attn
    owner = type(attention) if on_class else attention
    own = owner.expand_kv
    monkeypatch.setattr(owner, "expand_kv", lambda *given: (own(*given)[0], -own(*given)[1]))
    with pytest.raises(StateError, match="build a new Engine"):
        run(engine, tokens(21))
    assert run(small_engine(model), tokens(21)).token_ids == expected(model, tokens(21))


def test_a_latent_too_wide_for_the_kernels_is_stored_expanded():
    model = latent(kv_lora_rank=640)
    engine = small_engine(model)
    assert run(engine, tokens(9)).token_ids == expected(model, tokens(9))
    assert values_per_token_and_layer(engine) == 4 * (48 + 32)


def test_an_fp8_latent_that_would_clamp_is_scaled():
    model = latent()
    attention = model.model.layers[0].self_attn
    attention.kv_a_layernorm.weight.data *= 1000
    attention.kv_b_proj.weight.data /= 1000
    narrow, exact = small_engine(model, kv_dtype=torch.float8_e4m3fn), small_engine(model)
    scales = [fields["k_scale"] for _, fields in json.loads(narrow.pool.fingerprint)["specs"]]
    ours, theirs = (run(engine, tokens(21), 1, logprobs=272).logprobs[0].top for engine in (narrow, exact))
    assert scales[0] > 1 == scales[1] and max(abs(ours[token] - theirs[token]) for token in theirs) < 1
