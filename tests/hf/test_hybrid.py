"""Models with recurrent layers: a state is reused exactly when KV would be, and survives all that KV survives."""

import peft
import pytest
import torch

from prefixkv import InvalidValueError, StateError
from prefixkv.hf import Engine, Request
from tests.hf.helpers import assert_idle, expected, record_steps, run, run_all, small_engine, tokens
from tests.hf.lora import lora, shake
from tests.hf.sweep import checks
from tests.hf.sweep.tiny import tiny_model


@pytest.fixture
def model():
    return tiny_model("qwen3_next")


def engine_of(model, **options):
    return small_engine(model, **{"num_blocks": 1024, **options})


def test_a_second_turn_hits_and_another_start_or_salt_misses(model):
    engine = engine_of(model)
    turn = tokens(60) + run(engine, tokens(60)).token_ids + tokens(9, 1)
    for prompt, salt, hit in ((turn, None, 44), ([5, *turn[1:]], None, 0), (turn, "other", 0)):
        result = run(engine, prompt, salt=salt)
        assert (result.num_cached, result.token_ids) == (hit, expected(model, prompt))


def test_adapters_on_the_mixers_keep_their_states_apart_in_one_batch(model):
    base = expected(model, tokens(40))
    model = peft.get_peft_model(model, lora(target_modules=["in_proj_qkvz"]), "A").eval()
    shake(model, "A", 0)
    engine, answers = engine_of(model), [base, expected(model, tokens(40))]
    requests = [Request(tokens(40), adapter=adapter, max_new_tokens=8) for adapter in (None, "A")]
    assert answers[0] != answers[1]
    for hit in (0, 24):
        assert [(each.num_cached, each.token_ids) for each in engine.generate(requests)] == [(hit, x) for x in answers]


@pytest.mark.parametrize("options", [{"max_running": 2}, {"num_blocks": 22, "max_step_tokens": 9}])
def test_more_requests_than_states_or_blocks(model, options):
    prompts = [tokens(20 + 3 * seed, seed) for seed in range(5)]
    engine = engine_of(model, **options)
    assert run_all(engine, prompts, 20) == [expected(model, prompt, 20) for prompt in prompts]
    assert bool(engine.manager.stats().preemptions) == ("num_blocks" in options)
    assert_idle(engine)


def test_sequences_that_decode_share_a_call_of_each_mixer(model):
    engine, shapes = engine_of(model), []
    model.model.layers[0].linear_attn.out_proj.register_forward_hook(lambda _, args, out: shapes.append(out.shape[:2]))
    run(engine, tokens(3))  # The engine takes note of the hook.
    shapes.clear()
    run_all(engine, [tokens(5, seed) for seed in range(3)], 3)
    assert shapes == [(1, 5)] * 3 + [(3, 1)] * 2


@pytest.mark.parametrize("max_running", [1, 8])
def test_each_of_n_samples_goes_on_from_the_prompts_state(model, max_running):
    engine, steps = engine_of(model, max_running=max_running), record_steps(model)
    result = run(engine, tokens(42), 6, n=4, temperature=2, seed=0, logprobs=0)
    assert sum(steps) < 2 * 42 and len({tuple(sample.token_ids) for sample in result.samples}) == 4
    for sample in result.samples:
        logits = model(torch.tensor([tokens(42) + sample.token_ids]), position_ids=torch.arange(48)[None]).logits
        theirs = logits[0, 41:-1].log_softmax(1)[range(6), sample.token_ids]
        assert [each.logprob for each in sample.logprobs] == pytest.approx(theirs.tolist(), abs=1e-3)


def test_a_step_that_fails_after_some_states_have_moved_on_is_run_again_from_before(model):
    prompts, calls = [tokens(30), tokens(21, 1)], []
    answers = [expected(model, prompt) for prompt in prompts]

    def fail_once(*_):
        calls.append(1)
        if len(calls) == 6:
            raise OSError("once")

    engine = engine_of(model)
    model.lm_head.register_forward_hook(fail_once)
    got = {engine.submit(Request(prompt, max_new_tokens=8)): [] for prompt in prompts}
    while engine.num_unfinished:
        try:
            for delta in engine.step():
                got[delta.request] += delta.token_ids
        except OSError:
            calls.append("raised")
    assert list(got.values()) == answers and "raised" in calls


@pytest.mark.parametrize(
    ("kind", "saved"),
    [("qwen3_next", "layers.0"), ("jamba", "mamba"), ("llama4_text", "self_attn"), ("deepseek_v3", "layers.3")],
)
def test_an_adapters_own_copy_of_a_layer_runs_as_the_original_does(kind, saved):
    config = lora(target_modules=["embed_tokens"], modules_to_save=[saved])
    model, prompts = peft.get_peft_model(tiny_model(kind), config, "A").eval(), [tokens(40), tokens(30, 1)]
    shake(model, "A", 0)
    results = engine_of(model).generate([checks.ask(prompt, adapter="A") for prompt in prompts])
    for prompt, result in zip(prompts, results):
        checks.compare(kind, result, checks.reference(model, prompt))


def test_a_mixer_that_runs_apart_from_the_pool_fails_the_step(model, monkeypatch):
    model = peft.get_peft_model(model, lora(modules_to_save=["linear_attn"]), "A").eval()
    engine = engine_of(model)
    monkeypatch.setattr("prefixkv.hf._runner.originals_of_copies", lambda survey: {})
    with pytest.raises(StateError, match="3 of the model's recurrent layers did not use the pool"):
        run(engine, tokens(40), adapter="A")
    assert engine.manager.stats().cached_blocks == 0


@pytest.mark.parametrize("kind", ["mamba2", "qwen3_next"])
def test_a_state_from_old_weights_is_computed_again(kind):
    model = tiny_model(kind)
    engine = engine_of(model, max_step_tokens=16)
    engine.submit(checks.ask(tokens(80)))
    assert not engine.step() + engine.step() + engine.step()
    with torch.no_grad():
        model.get_input_embeddings().weight.neg_()
    first = next(delta for _ in range(20) for delta in engine.step())
    theirs = checks.reference(model, tokens(80))[1][0]
    assert first.logprobs[0].top == pytest.approx(dict(enumerate(theirs.tolist())), abs=1e-3)


def test_a_mixer_of_another_size_is_refused_until_the_old_one_is_back(model):
    engine, layer = engine_of(model), model.model.layers[0]
    own, layer.linear_attn = (
        layer.linear_attn,
        tiny_model("qwen3_next", linear_conv_kernel_dim=2).model.layers[0].linear_attn,
    )
    with pytest.raises(StateError, match="or its states"):
        run(engine, tokens(9))
    layer.linear_attn = own
    assert run(engine, tokens(9)).token_ids == expected(model, tokens(9))


def test_a_checkpoint_reaches_another_engine_through_the_store(model, tmp_path):
    with engine_of(model, store=tmp_path) as engine:
        run(engine, tokens(60))
    with engine_of(model, store=tmp_path) as engine:
        result = run(engine, tokens(60) + tokens(5, 1))
    assert (result.num_cached, result.token_ids) == (44, expected(model, tokens(60) + tokens(5, 1)))


def test_the_default_pool_has_room_for_checkpoints(model):
    engine = Engine(model, block_size=4)
    assert (engine.pool.num_blocks, engine.manager.max_running) == (1024 + 16 * engine.pool.recurrent.blocks, 16)


@pytest.mark.parametrize("kind", ["qwen3_next", "jamba"])
def test_bfloat16_is_close_to_the_model_itself(kind):
    model = tiny_model(kind).bfloat16()
    engine = engine_of(model)
    run(engine, tokens(40))
    result = run(engine, tokens(40), 1, logprobs=384)
    ours = torch.tensor([result.logprobs[0].top[token] for token in range(384)])
    theirs = model(torch.tensor([tokens(40)])).logits[0, -1].float().log_softmax(0)
    assert result.num_cached == 24 and (ours - theirs).std() < 0.1 * theirs.std()


def test_drafts_and_a_state_of_the_models_own_are_refused(model):
    with pytest.raises(InvalidValueError, match="drop draft_tokens"):
        engine_of(model, draft_tokens=2)
    with pytest.raises(InvalidValueError, match="do not keep their state through"):
        engine_of(tiny_model("minimax"))
