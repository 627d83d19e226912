"""Activated LoRA: PEFT's output, with the base model's KV before the invocation and nobody else's after it."""

from contextlib import nullcontext

import peft
import pytest
import torch
from PIL import Image

from prefixkv import InvalidValueError, StateError
from prefixkv.hf import Request
from tests.hf.helpers import assert_idle, expected, record_steps, run, small_engine, tiny, tokens
from tests.hf.lora import TARGETS, adapted, lora, shake
from tests.hf.sweep.tiny import tiny_model
from tests.hf.test_adapters import by_peft
from tests.hf.test_latent import latent
from tests.hf.vlm import Idefics

CALL = [265, 266]  # `tokens` never gives these.


def activated(**changes):
    return lora(**{"task_type": "CAUSAL_LM", "alora_invocation_tokens": CALL, **changes})


def with_adapter(model, **changes):
    model = peft.get_peft_model(model, activated(**changes), "A").eval()
    shake(model, "A", 0)
    return model


def called_at(start, seed=0):
    return tokens(start, seed) + CALL + tokens(9, 100 + seed)


@pytest.fixture
def model():
    return adapted(activated)


def assert_batch_equals_peft(model, engine, cases):
    results = engine.generate([Request(prompt, adapter=name, max_new_tokens=8) for name, prompt in cases])
    assert [result.token_ids for result in results] == [by_peft(model, *case) for case in cases]
    assert_idle(engine)
    return [result.num_cached for result in results]


@pytest.mark.parametrize("order", [(None, "A", "B"), ("A", "B", None)])
@pytest.mark.parametrize(("start", "partial_hits", "shared"), [(0, False, 0), (15, False, 12), (15, True, 15)])
def test_all_share_what_is_before_the_invocation_and_nothing_after(model, order, start, partial_hits, shared):
    prompt, engine = called_at(start), small_engine(model, partial_hits=partial_hits)
    answers = {name: by_peft(model, name, prompt) for name in order}
    assert len({tuple(answer) for answer in answers.values()}) == 3
    own = len(prompt) - 1 if partial_hits else (len(prompt) - 1) // 4 * 4
    for name, hit in zip(order * 2, [0, shared, shared, own, own, own]):
        result = run(engine, prompt, adapter=name)
        assert (result.num_cached, result.token_ids) == (hit, answers[name])


def test_a_plain_lora_beside_it_shares_nothing(model):
    model.add_adapter("C", lora())
    shake(model, "C", 5)
    engine = small_engine(model.eval())
    hits = [assert_batch_equals_peft(model, engine, [(name, called_at(16))]) for name in ("C", "A", None, "C")]
    assert hits == [[0], [0], [16], [24]]


def test_the_last_invocation_counts_so_a_second_turn_misses_what_the_first_adapted(model):
    engine, first = small_engine(model), called_at(8)
    turn = first + run(engine, first, adapter="A").token_ids
    cases = [("A", turn + CALL), ("A", [*turn, CALL[0]]), (None, turn + CALL)]
    assert [assert_batch_equals_peft(model, engine, [case]) for case in cases] == [[8], [24], [24]]


def test_without_an_invocation_it_is_the_base_model_even_if_it_writes_one(model):
    def write_it(ids, scores):
        if (count := ids.shape[1] - 21) < len(CALL):
            scores[0, CALL[count]] = 1e4
        return scores

    engine, options = small_engine(model), {"logits_processors": [write_it]}
    answer = expected(model, tokens(21), logits_processor=[write_it])
    results = [run(engine, tokens(21), adapter=name, **options) for name in ("A", None)]
    assert [(result.num_cached, result.token_ids) for result in results] == [(0, answer), (20, answer)]
    assert assert_batch_equals_peft(model, engine, [("A", tokens(21) + answer), ("A", CALL[:1])]) == [20, 0]


@pytest.mark.parametrize("options", [{"max_step_tokens": 5}, {"num_blocks": 12}, {"draft_tokens": 3}])
def test_chunks_preemption_and_drafts(options):
    model = adapted(lambda: activated(target_modules=[*TARGETS, "lm_head"]))
    cases = [(name, called_at(start) + tokens(4)) for name, start in zip(["A", "B", None, "A", "A"], [7, 9, 7, 0, 13])]
    engine = small_engine(model, **options)
    assert_batch_equals_peft(model, engine, cases)
    assert bool(engine.manager.stats().preemptions) == ("num_blocks" in options)


def test_accepted_drafts(model, monkeypatch):
    prompt = called_at(9)
    whole = prompt + by_peft(model, "A", prompt)
    monkeypatch.setattr("prefixkv.hf._loop.propose", lambda ids, limit: whole[len(ids) :][:limit])
    assert_batch_equals_peft(model, small_engine(model, draft_tokens=3), [("A", prompt)])


def test_a_step_takes_one_pass_for_all_starts(model):
    sizes, prompts = record_steps(model.get_base_model()), [called_at(start, start) for start in (0, 3, 10)]
    engine, answers = small_engine(model), [by_peft(model, "A", prompt)[:2] for prompt in prompts]
    run(engine, CALL, adapter="A")
    sizes.clear()
    results = engine.generate([Request(prompt, adapter="A", max_new_tokens=2) for prompt in prompts])
    assert ([result.token_ids for result in results], sizes) == (answers, [46, 3])


def test_samples_scores_and_the_prompts_logprobs():
    model, prompt = adapted(lambda: activated(target_modules=[*TARGETS, "lm_head"])), called_at(10)
    engine, given = small_engine(model, max_step_tokens=7), [4, *CALL, 5]  # An invocation here does not count.
    ids = torch.tensor([prompt + given])
    with torch.no_grad():
        logits = model(ids, alora_offsets=[ids.shape[1] - 10]).logits[0, :-1]
    logprobs = logits.log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].tolist()
    result = run(engine, prompt, adapter="A", n=3, prompt_logprobs=0)
    assert [sample.token_ids for sample in result.samples] == [by_peft(model, "A", prompt)] * 3
    for score in engine.score(Request(prompt, adapter="A"), [given, given]):
        found = [each.logprob for each in result.prompt_logprobs[1:] + score.logprobs]
        assert (score.num_cached, found) == (20, pytest.approx(logprobs, abs=1e-3))


@pytest.mark.parametrize("tier", ["host_blocks", "store"])
def test_tiers(model, tier, tmp_path):
    with small_engine(model, num_blocks=10, **{tier: tmp_path if tier == "store" else 64}) as engine:
        for name, hit in (("A", 0), (None, 12), ("B", 12), ("A", 24)):
            assert assert_batch_equals_peft(model, engine, [(name, called_at(15))]) == [hit]
            run(engine, tokens(39, 9), 1)  # It takes the whole pool.


def test_new_weights_or_invocation_tokens_miss_from_the_start_on_and_end_a_stream(model):
    engine, prompt = small_engine(model), called_at(12)
    run(engine, prompt, adapter="A")
    shake(model, "A", 9)
    assert assert_batch_equals_peft(model, engine, [("A", prompt)]) == [12]
    stream = engine.stream([Request(prompt, adapter="A")])
    assert next(stream).num_cached == 20
    model.peft_config["A"].alora_invocation_tokens = prompt[5:7]
    with pytest.raises(StateError, match="'A' changed"):
        list(stream)
    assert assert_batch_equals_peft(model, engine, [("A", prompt)]) == [4]


def test_salts_share_only_what_is_before_salt_start(model):
    engine, prompt = small_engine(model), called_at(16)
    cases = [(None, "a", 8, 0), ("A", "a", 8, 16), ("A", "b", 8, 8), ("A", "b", 8, 24), (None, None, 0, 8)]
    for name, salt, salt_start, hit in [*cases, ("A", "c", 0, 0), ("A", "d", 20, 16), ("A", "e", 20, 20)]:
        result = run(engine, prompt, adapter=name, salt=salt, salt_start=salt_start)
        assert (result.num_cached, result.token_ids) == (hit, by_peft(model, name, prompt))


def test_recurrent_layers():
    model = with_adapter(tiny_model("qwen3_next"), target_modules=["in_proj_qkvz", "out_proj", "v_proj"])
    cases = [("A", called_at(0, 1)), ("A", called_at(3, 2)), ("A", called_at(40)), (None, called_at(40))]
    assert by_peft(model, *cases[2]) != by_peft(model, *cases[3])
    engine = small_engine(model, num_blocks=1024, max_step_tokens=29)
    assert_batch_equals_peft(model, engine, cases)
    assert all(assert_batch_equals_peft(model, engine, cases[2:]))


def test_images_before_and_after_the_invocation_are_encoded_once_for_all():
    vlm, text = Idefics(), "Look at<image>and! at<image>too."
    images = [Image.new("RGB", (32, 32), color) for color in ("red", "blue")]
    call = vlm.processor.tokenizer.encode("!")  # At 29.
    vlm.model = with_adapter(vlm.model, target_modules=r".*text_model.*v_proj", alora_invocation_tokens=call)
    answers = {}
    for name in ("A", None):
        with nullcontext() if name else vlm.model.disable_adapter():
            answers[name] = vlm.expected(text, images)
    assert answers["A"] != answers[None]
    engine = vlm.engine(max_step_tokens=11)
    for name, seen, hit, runs in (("A", images, 0, 2), (None, images, 28, 0), ("A", images, 52, 0)):
        vlm.tower.clear()
        result = run(engine, text, images=seen, adapter=name)
        assert (result.num_cached, result.token_ids, len(vlm.tower)) == (hit, answers[name], runs)
    assert run(engine, text, images=images[::-1], adapter="A").num_cached == 8


@pytest.mark.parametrize(
    ("make", "changes", "cause"),
    [
        (tiny, {"modules_to_save": ["input_layernorm"]}, "input_layernorm acts before the invocation"),
        (tiny, {"trainable_token_indices": CALL}, "embed_tokens acts before the invocation"),
        (lambda: Idefics().model, {}, "vision_model.* does not take the prompt's tokens"),
        (latent, {"target_modules": ["kv_b_proj"]}, "kv_b_proj does not take the prompt's tokens"),
    ],
)
def test_one_that_cannot_start_at_a_position_is_refused_and_the_others_still_run(make, changes, cause):
    model = with_adapter(make(), **changes)
    engine = small_engine(model)
    for _ in range(2):
        with pytest.raises(InvalidValueError, match=cause):
            run(engine, called_at(8), adapter="A")
    assert assert_batch_equals_peft(model, engine, [(None, called_at(8))]) == [0]


def test_another_adapters_saved_modules_are_no_obstacle(model):
    model.add_adapter("C", lora(modules_to_save=["input_layernorm"]))
    shake(model, "C", 5)
    assert_batch_equals_peft(model, small_engine(model.eval()), [("A", called_at(8)), ("C", called_at(8))])


@pytest.mark.filterwarnings("ignore:aLoRA is currently only")
def test_one_that_peft_would_never_invoke_is_refused():
    with pytest.raises(InvalidValueError, match="only with task_type"):
        small_engine(with_adapter(tiny(), task_type=None))
