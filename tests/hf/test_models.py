"""Which architectures run, which are refused, and that a model is left as it was found."""

import copy
import json
from functools import cached_property

import pytest
import torch
import transformers

from prefixkv import InvalidTypeError, InvalidValueError, StateError
from prefixkv.hf import Engine
from tests.hf.helpers import SIZES, expected, run, run_all, small_engine, tiny, tokens

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_nope_head_dim": 16, "qk_rope_head_dim": 32, "v_head_dim": 32}


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("qwen2", {}),
        ("qwen3", {}),
        ("phi3", {}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("mixtral", EXPERTS),
        ("gpt_oss", {**EXPERTS, "sliding_window": 6}),  # attention sinks
        ("deepseek_v3", {**LATENT, "num_key_value_heads": 4}),  # V is narrower than K
    ],
)
def test_architectures_equal_transformers(kind, changes):
    model = tiny(kind, **changes)
    prompts = [tokens(25), tokens(14) + tokens(5, 1)]
    assert run_all(small_engine(model, max_step_tokens=11), prompts) == [expected(model, prompt) for prompt in prompts]


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("rwkv", {}, "AttentionInterface"),
        ("deepseek_v32", {**LATENT, "num_key_value_heads": 4}, "sparse attention"),
        ("gpt2", {"add_cross_attention": True}, "cross-attention"),
        ("bloom", {}, "AttentionInterface"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "neither causal"),
        ("bert", {}, "neither causal"),
        ("marian", {"decoder_layers": 1, "decoder_attention_heads": 2, "pad_token_id": 0}, "ignores position_ids"),
        ("doge", {}, "without its own attention"),
    ],
)
def test_what_cannot_run_is_refused_with_the_reason(kind, changes, reason):
    model = tiny(kind, **changes)
    with pytest.raises(InvalidValueError, match=f"cannot run {type(model).__name__}: .*({reason})"):
        small_engine(model)
    assert model.config._attn_implementation == "eager"


def test_a_vision_model_runs_on_text_without_a_processor():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(text_config={**SIZES, "sliding_window": 6}, vision_config=vision)
    torch.manual_seed(0)
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    engine = small_engine(model)
    assert run(engine, tokens(25)).token_ids == expected(model, tokens(25))
    with pytest.raises(InvalidValueError, match="AutoProcessor"):
        run(engine, tokens(25), images=["cat.png"])


def test_a_model_that_scales_by_position_is_refused_if_the_cache_does_not_reach_it(monkeypatch):
    monkeypatch.setattr("prefixkv.hf._cache_users._find_cache_parameter", lambda cls: None)
    with pytest.raises(InvalidValueError, match="scales queries by their row"):
        small_engine(tiny("llama4_text", **EXPERTS, intermediate_size_mlp=32, no_rope_layers=[1, 0]))


def test_a_cached_property_is_no_change_to_the_model(model, monkeypatch):
    monkeypatch.setattr(type(model.model.norm), "twice", lazy := cached_property(lambda self: 2), raising=False)
    lazy.__set_name__(None, "twice")
    name = small_engine(model).manager.model
    assert model.model.norm.twice == 2 and small_engine(model).manager.model == name


@pytest.mark.parametrize("part", ["mlp", "self_attn.q_proj"])
def test_tokens_that_mix_outside_attention_are_found_by_running_the_model(model, part):
    model.model.layers[1].get_submodule(part).register_forward_hook(lambda module, args, output: output.cumsum(1))
    with pytest.raises(InvalidValueError, match="mixes tokens outside attention"):
        small_engine(model)


def dory(mode):
    layers = {"num_hidden_layers": 4, "n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1}
    model = tiny("dory", **layers, layer_types=["full_attention"] * 4, **mode)
    for weight in model.parameters():  # Its own initial weights leave attention almost no effect.
        if weight.ndim > 1:
            weight.data.normal_(0, 0.15)
    return model


def kosmos():
    text = {"vocab_size": 272, "embed_dim": 64, "ffn_dim": 48, "attention_heads": 4, "layers": 2}
    sizes = dict.fromkeys(("hidden_size", "patch_embed_hidden_size", "intermediate_size"), 16)
    vision = {**sizes, "head_dim": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = transformers.Kosmos2_5Config(text_config=text, vision_config=vision)
    return transformers.Kosmos2_5ForConditionalGeneration(config).eval()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_with_positions_of_its_own_is_refused(dtype):
    with pytest.raises(InvalidValueError, match=r"logits for a prefill differ.*own cached decoding"):
        small_engine(kosmos().to(dtype))


@pytest.mark.skipif("dory" not in transformers.CONFIG_MAPPING, reason="this release of transformers has no Dory")
def test_a_model_that_decodes_from_other_kv_than_it_prefills_with_is_refused():
    plain = dory({})
    assert run(small_engine(plain), tokens(21)).token_ids == expected(plain, tokens(21))
    for dtype in (torch.float32, torch.bfloat16):
        with pytest.raises(InvalidValueError, match=r"own cached decoding.*layer 1 reads the KV that layer 3 wrote"):
            small_engine(dory({"recurrent_kv_cache_mode": "last_loop"}).to(dtype))


def test_a_model_whose_cache_changes_what_it_holds_is_refused(model, monkeypatch):
    update = transformers.DynamicCache.update
    monkeypatch.setattr(transformers.DynamicCache, "update", lambda *args, **named: fading(*update(*args, **named)))
    with pytest.raises(InvalidValueError, match=r"logits for decoding differ.*own cached decoding"):
        small_engine(model)


def fading(keys, values):
    return keys, values if values.shape[2] < 8 else values / 2


def test_a_soft_cap_that_the_models_faster_attention_lacks_is_no_reason_to_refuse(monkeypatch):
    model = tiny("gemma2", attn_logit_softcapping=0.1)
    answer = expected(model, tokens(9))
    monkeypatch.setattr(type(model), "_supports_sdpa", True)  # As it was in earlier releases of transformers.
    monkeypatch.setattr(type(model.model), "_supports_sdpa", True)
    model.set_attn_implementation("sdpa")
    assert run(small_engine(model), tokens(9)).token_ids == answer


def test_a_model_whose_generate_fails_is_compared_with_its_forward_pass(model, monkeypatch):
    answer = expected(model, tokens(9))
    monkeypatch.setattr(transformers.GenerationMixin, "generate", None)
    assert run(small_engine(model), tokens(9)).token_ids == answer


def test_other_things_are_refused(model):
    t5 = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=9, d_model=8, num_layers=1))
    refused = {
        "encoder-decoder": t5,
        "language-model head": model.model,
        "float64": tiny().double(),
        "on meta": tiny().to("meta"),
    }
    for reason, other in refused.items():
        with pytest.raises(InvalidValueError, match=reason):
            Engine(other)
    with pytest.raises(InvalidTypeError, match="from_pretrained"):
        Engine("distilgpt2")
    with pytest.raises(InvalidTypeError, match="processor must be"):
        Engine(model, "distilgpt2")


@pytest.mark.parametrize(
    ("changes", "length"),
    [
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}, 63),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 64}}, 128),
        (
            {
                "rope_parameters": {
                    "rope_type": "longrope",
                    "factor": 2.0,
                    "short_factor": [1.0] * 16,
                    "long_factor": [4.0] * 16,
                    "original_max_position_embeddings": 32,
                }
            },
            32,
        ),
        ({"sliding_window": 24}, 24),  # Llama's masks ignore it, and its cache does not.
    ],
)
def test_the_context_ends_where_kv_would_depend_on_length(changes, length):
    model = tiny(max_position_embeddings=64, **changes)
    engine = small_engine(model)
    identity, prompt = engine.manager.model, tokens(length - 4)
    expected(model, tokens(70))  # This leaves the long frequencies in the model.
    result = run(engine, prompt, 100)
    assert (engine.max_length, result.token_ids) == (length, expected(model, prompt, 5))
    assert small_engine(model).manager.model == identity


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_close_to_the_model_itself(dtype):
    model = tiny(tie_word_embeddings=True).to(dtype)
    engine = small_engine(model)
    run(engine, tokens(21))
    result = run(engine, tokens(21))
    logits = model(torch.tensor([tokens(21) + result.token_ids[:-1]])).logits[0, 20:].float()
    assert (engine.pool.dtype, result.num_cached) == (dtype, 20)
    assert (logits.max(1).values - logits[range(8), result.token_ids]).max() < 0.15


def test_fp8_kv_gives_the_same_answer_cold_and_warm(model):
    engine = small_engine(model, kv_dtype=torch.float8_e4m3fn)
    cold, warm = run(engine, tokens(21)), run(engine, tokens(21))
    assert (engine.pool.kv_dtype, warm.num_cached, warm.token_ids) == (torch.float8_e4m3fn, 20, cold.token_ids)


@pytest.mark.filterwarnings("error")
def test_fp8_scales_are_1_unless_values_would_clamp(model):
    def scales_and_logits(**options):
        engine, logits = small_engine(model, **options), []
        with model.lm_head.register_forward_hook(lambda module, args, output: logits.append(output)):
            run(engine, tokens(21), 1)
        return json.loads(engine.pool.fingerprint)["scales"], logits[0]

    assert scales_and_logits(kv_dtype=torch.float8_e4m3fn)[0] == [[1, 1], [1, 1]]
    attention = model.model.layers[1].self_attn
    attention.v_proj.weight.data *= 1000
    attention.o_proj.weight.data /= 1000
    (scales, narrow), (_, exact) = scales_and_logits(kv_dtype=torch.float8_e4m3fn), scales_and_logits()
    assert scales[0] == [1, 1] and scales[1][0] == 1 and scales[1][1] in (16, 32)
    assert (narrow - exact).norm() < 0.15 * exact.norm()


def test_values_that_clamp_later_are_warned_of(model):
    engine = small_engine(model, kv_dtype=torch.float8_e4m3fn)
    model.model.layers[1].self_attn.k_proj.weight.data *= 1000
    with pytest.warns(RuntimeWarning, match=r"layer 1's K reached \d{4}.*up to 448"):
        run(engine, tokens(21))


def test_dropout_and_autocast_do_not_reach_the_cache():
    model = tiny("gpt2", resid_pdrop=0.5, embd_pdrop=0.5)
    answer = expected(model, tokens(20))
    engine = small_engine(model.train())
    with torch.autocast("cpu", torch.bfloat16):
        assert run(engine, tokens(20)).token_ids == answer


def test_the_model_is_left_as_it_was(model):
    def state():
        modes = [(module.training, sorted(vars(module)), len(module._forward_hooks)) for module in model.modules()]
        return copy.deepcopy((vars(model.config), vars(model.generation_config), modes, torch.get_rng_state().tolist()))

    model.set_attn_implementation("sdpa")
    model.model.layers[1].train()
    before = state()
    run(small_engine(model), tokens(9))
    assert state() == before
    model(torch.tensor([tokens(5)]), labels=torch.tensor([tokens(5)])).loss.backward()


def test_a_compiled_model_is_run_through_its_original(model):
    assert run(small_engine(torch.compile(model)), tokens(9)).token_ids == expected(model, tokens(9))


@pytest.mark.parametrize("how", ["in place", "forward", "a part"])
def test_a_model_compiled_in_another_way_is_run_uncompiled_and_stays_compiled(model, how):
    answer, graphs = expected(model, tokens(9)), []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    if how == "in place":
        model.compile(backend=backend)
    elif how == "forward":
        model.forward = torch.compile(model.forward, backend=backend, fullgraph=True)
    else:
        model.model.layers[0] = torch.compile(model.model.layers[0], backend=backend)
    assert run(small_engine(model), tokens(9)).token_ids == answer
    assert not graphs
    model(torch.tensor([tokens(9)]))
    assert graphs


def test_a_model_converted_or_cut_afterwards_is_refused(model):
    engine = small_engine(model)
    del model.model.layers[1]
    with pytest.raises(StateError, match="1 of the model's 2 attention layers"):
        run(engine, tokens(9))
    assert engine.manager.stats().cached_blocks == 0
    model.bfloat16()
    with pytest.raises(StateError, match="bfloat16"):
        run(engine, tokens(9))
