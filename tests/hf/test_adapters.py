"""PEFT adapters: each gets its own output and its own KV, and a change under one name is noticed."""

from contextlib import nullcontext

import peft
import pytest
from peft.helpers import rescale_adapter_scale
from peft.utils.hotswap import hotswap_adapter, prepare_model_for_compiled_hotswap

from prefixkv import InvalidValueError, StateError
from prefixkv.hf import Request
from tests.hf.helpers import assert_idle, expected, run, small_engine, tiny, tokens
from tests.hf.lora import TARGETS, adapted, lora

PROMPT = tokens(21)


def by_peft(model, name, prompt=PROMPT):
    if name:
        model.set_adapter(name)
    with nullcontext() if name else model.disable_adapter():
        return expected(model, prompt)


@pytest.fixture
def saved(tmp_path):
    """Two folders that hold different weights for an adapter."""
    for seed in (1, 7):
        adapted(names="A", seed=seed).save_pretrained(tmp_path / str(seed))
    return str(tmp_path / "1" / "A"), str(tmp_path / "7" / "A")


CONFIGS = {
    "lora": lora,
    "dora": lambda: lora(use_dora=True),
    "embedding": lambda: lora(target_modules=["embed_tokens", "lm_head"]),
    "saved modules": lambda: lora(modules_to_save=["input_layernorm", "lm_head"]),
    "trainable tokens": lambda: lora(trainable_token_indices=PROMPT[-3:]),
    "ia3": lambda: peft.IA3Config(target_modules=TARGETS, feedforward_modules=["down_proj"]),
    "loha": lambda: peft.LoHaConfig(target_modules=TARGETS),
    "lokr": lambda: peft.LoKrConfig(target_modules=TARGETS),
}


@pytest.mark.parametrize("kind", CONFIGS)
def test_base_and_adapters_equal_peft_in_one_batch_and_in_turn(kind):
    model = adapted(CONFIGS[kind])
    answers = {name: by_peft(model, name) for name in (None, "A", "B")}
    assert len({tuple(answer) for answer in answers.values()}) == 3
    engine = small_engine(model, max_step_tokens=9)
    names = ["A", None, "B", "A"]
    results = engine.generate([Request(PROMPT, adapter=name, max_new_tokens=8) for name in names])
    assert [result.token_ids for result in results] == [answers[name] for name in names]
    assert [result.num_cached for result in results] == [0, 0, 0, 20]
    for name in ("B", None, "A"):
        result = run(engine, PROMPT, adapter=name)
        assert (result.num_cached, result.token_ids) == (20, answers[name])
    # Every tensor of the adapter is in its version, and in no other's.
    for path, weight in model.named_parameters():
        if "A" in path.split(".") and "layers.1" not in path:
            weight.data.view(-1)[-1] += 1
            assert [run(engine, PROMPT, 1, adapter=name).num_cached for name in ("A", "B", None)] == [0, 20, 20], path


def test_adapters_in_turn_hit_as_often_as_in_two_blocks():
    model, rates = adapted(), []
    for order in ("AB" * 50, "A" * 50 + "B" * 50):
        engine = small_engine(model, num_blocks=24)
        for index, name in enumerate(order):
            run(engine, tokens(32, ord(name)) + tokens(5, 1000 + index), 1, adapter=name)
        rates.append(engine.manager.stats().cached_tokens)
    assert rates == [98 * 32] * 2


def test_adapters_compete_for_a_small_pool():
    model = adapted()
    engine = small_engine(model, num_blocks=9)
    cases = [(name, tokens(9, seed)) for seed, name in enumerate(["A", "B", None] * 2)]
    results = engine.generate([Request(prompt, adapter=name, max_new_tokens=8) for name, prompt in cases])
    assert [result.token_ids for result in results] == [by_peft(model, *case) for case in cases]
    assert engine.manager.stats().preemptions
    assert_idle(engine)


def reload(model, path):
    model.delete_adapter("A")
    model.load_adapter(path, "A")


def swap(model, path):
    hotswap_adapter(model, path, "A")


@pytest.mark.filterwarnings("ignore:.*was active")
@pytest.mark.parametrize("change", [reload, swap])
def test_other_weights_under_the_old_name_miss_and_the_same_weights_hit(saved, change):
    model = adapted()
    engine = small_engine(model)
    old = run(engine, PROMPT, adapter="A")
    change(model, saved[1])
    new = run(engine, PROMPT, adapter="A")
    assert new.num_cached == 0 and new.token_ids == by_peft(model, "A") != old.token_ids
    change(model, saved[0])
    back = run(engine, PROMPT, adapter="A")
    assert (back.num_cached, back.token_ids) == (20, old.token_ids)


@pytest.mark.parametrize("scalings_are_tensors", [False, True])
def test_rescaling_is_noticed(scalings_are_tensors):
    model = adapted(names="A")
    if scalings_are_tensors:
        prepare_model_for_compiled_hotswap(model)
    engine = small_engine(model)
    old = run(engine, PROMPT, adapter="A")
    with rescale_adapter_scale(model, 0.25):
        new = run(engine, PROMPT, adapter="A")
        assert new.num_cached == 0 and new.token_ids == by_peft(model, "A") != old.token_ids
    assert run(engine, PROMPT, adapter="A").num_cached == 20


def test_an_adapter_that_changes_during_a_stream_ends_it(saved):
    model = adapted()
    engine, answer = small_engine(model), by_peft(model, "A", PROMPT)
    stream = engine.stream([Request(PROMPT, adapter="A")])
    next(stream)
    swap(model, saved[1])
    with pytest.raises(StateError, match="'A' changed"):
        list(stream)
    assert_idle(engine)
    swap(model, saved[0])
    assert run(engine, PROMPT + answer, adapter="A").num_cached == 20


def test_deleting_an_adapter_ends_only_a_stream_that_still_needs_it():
    model = adapted(names="BA")
    engine, answer = small_engine(model), by_peft(model, "B", PROMPT)
    needs = engine.stream([Request(PROMPT, adapter="A")])
    done = engine.stream(
        [Request(PROMPT, adapter="A", max_new_tokens=1), Request(PROMPT, adapter="B", max_new_tokens=8)]
    )
    next(needs)
    assert next(done).finish_reason == "length"
    model.delete_adapter("A")
    with pytest.raises(StateError, match="'A' changed"):
        next(needs)
    assert [token for delta in done for token in delta.token_ids] == answer
    assert_idle(engine)


def test_an_adapter_loaded_by_transformers_after_the_engine_keeps_the_base_cache(saved):
    model = tiny()
    engine = small_engine(model)
    base = run(engine, PROMPT)
    model.load_adapter(saved[0], "A")
    assert run(engine, PROMPT, adapter="A").token_ids == expected(model, PROMPT) != base.token_ids
    again = run(engine, PROMPT)
    assert (again.num_cached, again.token_ids) == (20, base.token_ids)


def test_training_goes_on_as_it_was_and_its_dropout_is_not_used():
    def state():
        flags = [weight.requires_grad for weight in model.parameters()]
        return flags, [(m.training, getattr(m, "_active_adapter", 0), list(vars(m))) for m in model.modules()]

    model = adapted(lambda: lora(lora_dropout=0.5))
    answer = by_peft(model, "A")
    model.set_adapter("B")
    model.train()
    before = state()
    assert run(small_engine(model), PROMPT, adapter="A").token_ids == answer
    assert state() == before


def test_merged_adapters_are_refused_until_they_are_the_base():
    model = adapted(names="A")
    engine, answer = small_engine(model), by_peft(model, "A")
    run(engine, PROMPT)
    model.merge_adapter()
    with pytest.raises(StateError, match="'A' is merged"):
        run(engine, PROMPT)
    model.merge_and_unload()
    merged = run(engine, PROMPT)
    assert (merged.num_cached, merged.token_ids) == (0, answer)
    with pytest.raises(InvalidValueError, match="adapter 'A'"):
        run(engine, PROMPT, adapter="A")


@pytest.mark.parametrize(("public", "stuck_at"), [("active_adapter", "A"), ("disable_adapters", True)])
def test_a_peft_that_keeps_its_state_under_another_name_is_an_error(monkeypatch, public, stuck_at):
    engine = small_engine(adapted())
    with monkeypatch.context() as patched:
        patched.setattr(peft.tuners.tuners_utils.BaseTunerLayer, public, property(lambda layer: stuck_at))
        with pytest.raises(StateError, match="did not switch to adapter 'B'"):
            run(engine, PROMPT, adapter="B")
    assert engine.manager.stats().cached_blocks == 0


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(InvalidValueError, match="unknown adapter 'C': the model has 'A', 'B'"):
        run(small_engine(adapted()), PROMPT, adapter="C")


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "prompt tuning"),
        (peft.VeraConfig(target_modules=["k_proj"], r=4), "VERA"),
    ],
)
def test_other_methods_are_refused_by_name(config, reason):
    with pytest.raises(InvalidValueError, match=reason):
        small_engine(peft.get_peft_model(tiny(), config))
