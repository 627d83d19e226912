"""A model is named by its weights and config, in this process and in the next."""

import json

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from prefixkv import InvalidValueError, digest
from prefixkv.hf import Request
from tests.hf.helpers import assert_idle, expected, python, run, small_engine, tiny, tokens
from tests.hf.lora import adapted, lora, shake

PROMPT = tokens(21)


def identity(model):
    return small_engine(model).manager.model


def test_the_identity_follows_what_the_kv_depends_on(tmp_path):
    model = tiny(tie_word_embeddings=True)
    model.save_pretrained(tmp_path)
    assert identity(AutoModelForCausalLM.from_pretrained(tmp_path)) == identity(model)
    assert identity(adapted()) == identity(tiny())
    nudged = tiny()
    nudged.model.layers[0].input_layernorm.weight.data[5] += 1e-6
    others = [tiny(), tiny(seed=1), nudged, tiny(rms_norm_eps=0.1), tiny().bfloat16(), tiny("mistral")]
    # The weights of these two are equal, but only the first has rounded RoPE frequencies.
    others += [model.bfloat16(), AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)]
    assert len({identity(other) for other in others}) == len(others)


def test_an_unchanged_model_has_the_name_that_stored_entries_carry():
    model = adapted(names="A")
    engine, base = small_engine(model), model.get_base_model()
    incidental = ("_name_or_path", "transformers_version", "architectures", "dtype", "use_cache")
    config = {key: value for key, value in base.config.to_dict().items() if key not in incidental}
    config["id2label"] = {str(key): label for key, label in config["id2label"].items()}
    tensors = (*base.named_parameters(), *base.named_buffers())
    weights = {"." + name.replace(".base_layer", ""): digest(tensor) for name, tensor in tensors if "lora_" not in name}
    assert (
        engine.manager.model == f"llama@{digest('LlamaForCausalLM', json.dumps(config, sort_keys=True), weights).hex()}"
    )


def test_refresh_weights_drops_the_cache_only_if_they_changed(model):
    engine = small_engine(model)
    old = run(engine, PROMPT)
    engine.refresh_weights()
    assert run(engine, PROMPT).num_cached == 20
    model.model.layers[0].self_attn.v_proj.weight.data.neg_()
    engine.refresh_weights()
    new = run(engine, PROMPT)
    assert new.num_cached == 0 and new.token_ids == expected(model, PROMPT) != old.token_ids


def test_changes_that_torch_records_need_no_call_even_under_a_stream(model):
    engine = small_engine(model)
    stream = engine.stream([Request(PROMPT, max_new_tokens=8)])
    said = next(stream).token_ids
    model.load_state_dict(tiny(seed=1).state_dict())
    prompt = PROMPT + said + [delta.token_ids[0] for delta in stream]
    after = run(engine, prompt)
    assert (after.num_cached, after.token_ids) == (0, expected(model, prompt))
    assert run(engine, prompt).num_cached == 28


def merge_an_adapter(model):
    wrapped = peft.get_peft_model(model, lora(), "A")
    shake(wrapped, "A", 1)
    wrapped.merge_and_unload()


def take_a_fused_step(model):
    model(torch.tensor([PROMPT]), labels=torch.tensor([PROMPT])).loss.backward()
    torch.optim.AdamW(model.parameters(), lr=0.05, fused=True).step()


def swap_two_layers(model):
    first, second = model.model.layers
    first.mlp, second.mlp = second.mlp, first.mlp


def load_other_weights(model):
    model.load_state_dict(tiny(seed=1).state_dict())


@pytest.mark.parametrize("change", [merge_an_adapter, take_a_fused_step, swap_two_layers, load_other_weights])
def test_changes_that_torch_does_not_record_need_no_call_either(change):
    with torch.inference_mode(change is load_other_weights):
        model = tiny()
        engine = small_engine(model)
        old = run(engine, PROMPT)
        change(model)
    new = run(engine, PROMPT)
    assert new.num_cached == 0 and new.token_ids == expected(model, PROMPT) != old.token_ids
    assert run(engine, PROMPT).num_cached == 20


@pytest.mark.parametrize("what", ["an embedding", "RoPE's frequencies"])
def test_refresh_weights_finds_what_a_quick_look_misses(model, what):
    engine = small_engine(model)
    old = run(engine, PROMPT)
    values = (
        model.model.embed_tokens.weight.data[PROMPT[-2]] if what == "an embedding" else model.model.rotary_emb.inv_freq
    )
    values.neg_()
    engine.refresh_weights()
    new = run(engine, PROMPT)
    assert new.num_cached == 0 and new.token_ids == expected(model, PROMPT) != old.token_ids


def test_the_vocabulary_can_be_resized(model):
    engine = small_engine(model)
    model.resize_token_embeddings(300, mean_resizing=False)
    assert run(engine, [1, 290]).token_ids == expected(model, [1, 290])
    model.resize_token_embeddings(200)
    with pytest.raises(InvalidValueError, match="vocabulary of 200"):
        run(engine, [1, 250])


def test_evicted_blocks_come_back_from_host_memory(model):
    for host_blocks, hit in ((0, 0), (64, 20)):
        with small_engine(model, num_blocks=8, host_blocks=host_blocks) as engine:
            run(engine, PROMPT)
            run(engine, tokens(25, 1))
            again = run(engine, PROMPT)
            assert (again.num_cached, again.token_ids) == (hit, expected(model, PROMPT))
            assert_idle(engine)


def test_a_second_process_reuses_the_store_unless_its_weights_differ(tmp_path):
    script = """
import sys
from tests.hf.helpers import *
from tests.hf.lora import adapted
with small_engine(adapted(), store=sys.argv[1]) as engine:
    print([run(engine, tokens(21), adapter=name).token_ids for name in (None, "A")])
"""
    first = python(script, tmp_path).strip()
    with small_engine(adapted(), store=tmp_path) as engine:
        results = [run(engine, PROMPT, adapter=name) for name in (None, "A", "B")]
        assert engine.tiers.stats().store_loaded_blocks == 10
    assert [result.num_cached for result in results] == [20, 20, 0]
    assert str([result.token_ids for result in results[:2]]) == first
    with small_engine(adapted(seed=9), store=tmp_path) as engine:
        assert [run(engine, PROMPT, adapter=name).num_cached for name in (None, "A")] == [20, 0]
    with small_engine(tiny(seed=1), store=tmp_path) as engine:
        assert run(engine, PROMPT).num_cached == 0


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_a_store_serves_a_crowded_pool_and_damage_is_a_miss(tmp_path, kind):
    model = tiny(kind, **({"sliding_window": 6} if kind == "gemma2" else {}))
    requests = [Request(tokens(21, seed), max_new_tokens=8) for seed in range(4)]
    answers = [expected(model, request.prompt) for request in requests]

    def hits():
        with small_engine(model, num_blocks=14, store=tmp_path) as engine:
            results = engine.generate(requests)
            assert_idle(engine)
        assert [result.token_ids for result in results] == answers
        return [result.num_cached for result in results]

    assert hits() == [0] * 4
    assert hits()[0] == 20
    for path in tmp_path.rglob("*"):
        if path.is_file() and path.stat().st_size > 1000:
            path.write_bytes(path.read_bytes()[:-500])
    assert hits() == [0] * 4
