"""Log-probabilities of new tokens, of prompts and of given continuations."""

import pytest
import torch
import transformers

from prefixkv import CapacityError, InvalidTypeError, InvalidValueError, StateError
from prefixkv.hf import Request
from tests.hf.helpers import assert_idle, expected, record_steps, run, small_engine, tiny, tokens
from tests.hf.lora import adapted
from tests.hf.sweep.tiny import tiny_model
from tests.hf.vlm import Idefics


def check(logprobs, model, before, num_top=0, **inputs):
    """Compare with the model's own forward pass over `before` and the scored tokens."""
    ids = torch.tensor([before + [each.token_id for each in logprobs]])
    logits = model(ids, position_ids=torch.arange(ids.shape[1])[None], **inputs).logits[0, len(before) - 1 : -1]
    for ours, theirs in zip(logprobs, logits.detach().log_softmax(1), strict=True):
        top = theirs.topk(num_top)
        assert ours.logprob == pytest.approx(theirs[ours.token_id].item(), abs=1e-3)
        assert (theirs > ours.logprob + 1e-3).sum() < ours.rank <= (theirs > ours.logprob - 1e-3).sum()
        assert list(ours.top) == top.indices.tolist()
        assert list(ours.top.values()) == pytest.approx(top.values.tolist(), abs=1e-3)


@pytest.mark.parametrize("options", [{}, {"temperature": 3, "top_k": 9, "repetition_penalty": 2, "n": 2, "seed": 0}])
def test_new_tokens_have_the_models_own_logprobs_also_with_drafts_and_in_a_stream(model, options):
    engine, prompt = small_engine(model, draft_tokens=3), tokens(5) * 4
    requests = [Request(prompt, max_new_tokens=30, logprobs=count, **options) for count in (3, None, 0)]
    three, none, zero = engine.generate(requests)
    assert none.logprobs is None and none.prompt_logprobs is None and none.token_ids == three.token_ids
    for result, count in ((three, 3), (zero, 0)):
        for sample in result.samples:
            assert [each.token_id for each in sample.logprobs] == sample.token_ids
            check(sample.logprobs, model, prompt, count)
    check([x for delta in engine.stream(requests[:1]) if not delta.sample for x in delta.logprobs], model, prompt, 3)


@pytest.mark.parametrize("hybrid", [False, True])
def test_prompt_logprobs_are_whole_despite_a_cached_prompt_chunks_and_preemption(hybrid):
    model = tiny_model("lfm2") if hybrid else tiny()
    engine, prompts = (
        small_engine(model, num_blocks=20, max_step_tokens=7),
        [tokens(30), tokens(33), tokens(25, 1), [7]],
    )
    run(engine, tokens(33))
    results = engine.generate([Request(prompt, max_new_tokens=24, prompt_logprobs=2) for prompt in prompts])
    for prompt, result in zip(prompts, results):
        first, *others = result.prompt_logprobs
        assert (first, [each.token_id for each in others], result.num_cached) == (None, prompt[1:], 0)
        assert result.token_ids == expected(model, prompt, 24)
        check(others, model, prompt[:1], 2)
    assert engine.manager.stats().preemptions
    deltas = list(engine.stream([Request(tokens(9), max_new_tokens=2, n=2, prompt_logprobs=0)]))
    assert [len(delta.prompt_logprobs or ()) for delta in deltas] == [9, 0, 0, 0]


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_many_continuations_compute_their_prefix_once(model, prefix_cache):
    engine, prefix = small_engine(model, prefix_cache=prefix_cache), tokens(42)
    continuations = [tokens(6, 1), [9], tokens(6, 1), expected(model, prefix, 5), tokens(11, 2)]
    steps = record_steps(model)
    scores = engine.score(prefix, continuations)
    assert steps[0] == 42 and sum(steps) <= 42 + sum(len(each) - 1 for each in continuations)
    assert [score.token_ids for score in scores] == continuations
    assert [score.is_greedy for score in scores] == [False, False, False, True, False]
    for score in scores:
        check(score.logprobs, model, prefix)
        assert score.logprob == sum(each.logprob for each in score.logprobs) < 0
    [again] = engine.score(Request(prefix, logprobs=2), continuations[:1])  # All of it is cached by now.
    check(again.logprobs, model, prefix, 2)
    assert again.num_cached == 40 * prefix_cache and engine.score(prefix, []) == []
    assert_idle(engine)


@pytest.mark.parametrize("hybrid", [False, True])
def test_continuations_that_are_alike_in_a_pool_too_small_for_them_all(hybrid):
    model = tiny_model("lfm2") if hybrid else tiny()
    engine = small_engine(model, num_blocks=18, max_step_tokens=9, max_running=3)
    continuations = [tokens(17, 1) + tokens(seed % 3 + 1, seed) for seed in range(8)]
    for score, given in zip(engine.score(tokens(21), continuations), continuations, strict=True):
        assert score.token_ids == given
        check(score.logprobs, model, tokens(21))
    assert_idle(engine)


def test_continuations_as_text_with_an_adapter_or_an_image(tokenizer):
    model = adapted()
    model.set_adapter("B")
    [score] = small_engine(model, tokenizer).score(Request("It is", adapter="B"), [" né"])
    assert score.token_ids == tokenizer.encode(" né")
    check(score.logprobs, model, tokenizer.encode("It is"))
    vlm, image = Idefics(), torch.rand(32, 32, 3)
    inputs = vlm.processor(text="See<image>:", images=[(image * 255).round().byte().numpy()], return_tensors="pt")
    [score] = vlm.engine().score(Request("See<image>:", [image]), ["a cat"])
    check(score.logprobs, vlm.model, inputs["input_ids"][0].tolist(), pixel_values=inputs["pixel_values"])


def test_bad_continuations_are_named():
    engine = small_engine(tiny(max_position_embeddings=64), num_blocks=8)
    for given, error, message in [
        ("one text", InvalidTypeError, "must be a list"),
        ([[1], []], InvalidValueError, "continuation 1: it has no tokens"),
        ([[999]], InvalidValueError, "continuation 0: token id 999"),
        (["text"], InvalidValueError, "needs a tokenizer"),
        ([tokens(57)], InvalidValueError, "context of 64"),
        ([[1], tokens(40)], CapacityError, "continuation 1 does not fit"),
    ]:
        with pytest.raises(error, match=message):
            engine.score(tokens(9), given)
        assert_idle(engine)


def test_a_continuation_gets_no_space_that_it_did_not_bring(model):
    pieces = ["<unk>", "<s>", "</s>", "▁", "\n", "u", "n", "a", "na", "▁a"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = transformers.LlamaTokenizer(vocab=vocabulary, merges=[("n", "a"), ("▁", "a")])
    scores = small_engine(model, tokenizer).score("un", ["a", " a", "u"])
    assert [tokenizer.convert_ids_to_tokens(score.token_ids) for score in scores] == [["a"], ["▁a"], ["u"]]


def test_logprobs_of_given_tokens_never_come_from_two_models(model):
    engine = small_engine(model, max_step_tokens=8)
    engine.submit(Request(tokens(30), prompt_logprobs=0))
    engine.step()
    with torch.no_grad():
        model.lm_head.weight.neg_()
    with pytest.raises(StateError, match="changed while its tokens were being scored"):
        engine.step()
    assert_idle(engine)


def test_a_placeholder_without_a_logit_is_impossible_and_not_penalized():
    vlm = Idefics()
    vlm.model.lm_head = torch.nn.Linear(64, 257)
    result = run(vlm.engine(), "<image>", images=[torch.rand(32, 32, 3)], prompt_logprobs=0, repetition_penalty=2)
    assert {each.logprob for each in result.prompt_logprobs[1:]} == {-torch.inf} and len(result.token_ids) == 8
