"""Sampling, `n`, stop conditions and speculative decoding."""

import warnings
from collections import Counter

import numpy as np
import pytest
import torch
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    NoRepeatNGramLogitsProcessor,
    PrefixConstrainedLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from prefixkv import InvalidTypeError, InvalidValueError, Prompt
from prefixkv.hf import Request
from prefixkv.hf._sampling import Sampler, choose
from prefixkv.hf._speculation import propose
from tests.hf.helpers import assert_idle, expected, record_steps, run, run_all, small_engine, tiny, tokens


@pytest.mark.parametrize(
    ("options", "warpers"),
    [
        ({}, []),
        ({"top_k": 3}, [TopKLogitsWarper(3)]),
        ({"top_p": 0.6}, [TopPLogitsWarper(0.6)]),
        ({"top_p": 0.9999}, [TopPLogitsWarper(0.9999)]),
        ({"min_p": 0.2}, [MinPLogitsWarper(0.2)]),
        ({"top_k": 6, "top_p": 0.8}, [TopKLogitsWarper(6), TopPLogitsWarper(0.8)]),
    ],
)
def test_samples_follow_the_distribution_of_transformers(options, warpers):
    logits = torch.randn(600, generator=torch.Generator().manual_seed(0)) * 1.5
    scores = logits[None]
    for warper in [TemperatureLogitsWarper(0.7), *warpers]:
        scores = warper(None, scores)
    probabilities = scores[0].softmax(0)
    sampler = Sampler(Request([1], temperature=0.7, **options), Prompt([1]), 1.0, 0, 0)
    counts = Counter(choose([sampler] * 3000, logits[None], [0] * 3000))
    assert all(probabilities[token] > 0 for token in counts)
    assert max(abs(counts[token] / 3000 - p) for token, p in enumerate(probabilities.tolist())) < 0.03


@pytest.mark.parametrize("options", [{"temperature": 1e-300}, {"top_k": 1}, {"top_p": 1e-9}, {"min_p": 1}])
def test_the_narrowest_sampling_is_greedy(model, options):
    assert run(small_engine(model), tokens(9), **{"temperature": 2, **options}).token_ids == expected(model, tokens(9))


def test_a_seed_fixes_a_sample_whatever_else_runs(model):
    engine = small_engine(model)
    alone = run(engine, tokens(9), 20, temperature=1, seed=5).token_ids
    requests = [Request(tokens(9), max_new_tokens=20, temperature=1, seed=seed) for seed in (-5, 5, 6)]
    crowded = small_engine(model, num_blocks=9, max_step_tokens=5, draft_tokens=2)
    assert [result.token_ids == alone for result in crowded.generate(requests)] == [False, True, False]
    assert crowded.manager.stats().preemptions


def test_without_a_seed_samples_follow_torch(model):
    engine, samples = small_engine(model), []
    for _ in range(2):
        torch.manual_seed(1)
        samples.append([run(engine, tokens(9), temperature=1).token_ids for _ in range(2)])
    assert samples[0] == samples[1] and samples[0][0] != samples[0][1]


def test_logits_that_are_not_numbers_are_not_sampled(model):
    engine = small_engine(model)
    model.lm_head.register_forward_hook(lambda module, args, output: output * torch.nan)
    with pytest.raises(InvalidValueError, match="hold nan"):
        run(engine, tokens(9), temperature=1)
    assert_idle(engine)


def test_the_repetition_penalty_is_that_of_generate(model):
    engine, prompt = small_engine(model, draft_tokens=3), tokens(150)
    plain = expected(model, prompt, 20)
    model.generation_config.repetition_penalty = 1.5
    assert run(engine, prompt, 20).token_ids == expected(model, prompt, 20) != plain
    assert run(engine, prompt, 20, repetition_penalty=1).token_ids == plain


@pytest.mark.parametrize(
    ("name", "neutral", "value"),
    [
        ("no_repeat_ngram_size", 0, 2),
        ("num_beams", 1, 2),
        ("suppress_tokens", [], [3]),
        ("forced_eos_token_id", None, 0),
    ],
)
def test_a_generation_setting_that_is_ignored_is_named(model, name, neutral, value):
    engine = small_engine(model)
    model.generation_config.update(do_sample=True, top_k=5, **{name: neutral})
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        plain = run(engine, tokens(9))
    setattr(model.generation_config, name, value)
    with pytest.warns(RuntimeWarning, match=f"ignores {name} in") as caught:
        [result] = engine.generate([Request(tokens(9), max_new_tokens=8)])
    assert (result.token_ids, caught[0].filename) == (plain.token_ids, __file__)


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_n_samples_compute_the_prompt_once(model, prefix_cache):
    engine, prompt = small_engine(model, prefix_cache=prefix_cache), tokens(22)
    # With two choices a token, each must be one of the two that the model ranks first after that sample's own past.
    steps = record_steps(model)
    result = run(engine, prompt, 10, n=4, temperature=5, top_k=2, seed=0)
    assert steps == [22] + [4] * 9
    assert len({tuple(sample.token_ids) for sample in result.samples}) == 4
    for sample in result.samples:
        ids = torch.tensor([prompt + sample.token_ids[:-1]])
        best = model(ids, position_ids=torch.arange(31)[None]).logits[0, 21:].topk(2).indices.tolist()
        assert all(token in pair for token, pair in zip(sample.token_ids, best))
    assert result.token_ids == run(engine, prompt, 10, temperature=5, top_k=2, seed=0).token_ids
    assert_idle(engine)


def test_samples_go_on_when_the_first_ends_at_once(model):
    engine, options = small_engine(model), {"n": 3, "temperature": 5, "seed": 0}
    free = run(engine, tokens(9), **options)
    cut = run(engine, tokens(9), stop_token_ids=free.token_ids[:1], **options)
    assert (cut.token_ids, cut.samples[1:]) == (free.token_ids[:1], free.samples[1:])
    assert_idle(engine)


def test_stop_tokens_come_from_the_generation_config_and_the_request(model):
    engine, free = small_engine(model), expected(model, tokens(9))
    model.generation_config.eos_token_id = [271, free[4]]
    stopped = run(engine, tokens(9))
    assert (stopped.token_ids, stopped.finish_reason) == (free[:5], "stop")
    assert run(engine, tokens(9), ignore_eos=True).token_ids == free
    assert run(engine, tokens(9), stop_token_ids=[free[2]], ignore_eos=True).token_ids == free[:3]


def test_drafts_follow_the_longest_and_then_the_latest_match():
    def drafts(ids, limit=4):
        return propose(np.array(ids, np.int32), limit)

    assert drafts([1, 2, 3, 4, 5, 6, 9, 2, 3, 7, 1, 2, 3]) == [4, 5, 6]
    assert drafts([2, 3, 4, 5, 2, 3, 6, 7, 2, 3]) == [6, 7]
    assert drafts([5, 6] * 8) == [5, 6, 5, 6]
    assert drafts([1]) == drafts([1, 1]) == drafts([1, 2, 3, 2]) == drafts([5, 6] * 8, 0) == []


@pytest.fixture(params=[{}, {"kind": "mistral", "sliding_window": 6}], ids=["full", "window"])
def looping(request):
    """Few tokens, so that it repeats itself often but not always."""
    return tiny(vocab_size=6, initializer_range=0.05, **request.param)


def test_drafts_save_steps_and_change_nothing(looping):
    prompts = [[token % 6 for token in tokens(30, seed)] for seed in range(4)]
    answers = [expected(looping, prompt, 40) for prompt in prompts]
    engine = small_engine(looping, draft_tokens=5)
    steps = record_steps(looping)
    assert [run(engine, prompt, 40).token_ids for prompt in prompts] == answers
    assert len(steps) < 4 * 40 and sum(steps) > 4 * (30 + 39)  # Some were accepted, and some were rejected.
    # Whatever was published is the accepted tokens' KV.
    longer = [prompt + answer for prompt, answer in zip(prompts, answers)]
    results = engine.generate([Request(prompt, max_new_tokens=8) for prompt in longer])
    assert [(r.num_cached, r.token_ids) for r in results] == [(68, expected(looping, prompt)) for prompt in longer]


def test_drafts_change_no_sample_and_pass_no_stop(looping):
    plain, drafting = small_engine(looping), small_engine(looping, draft_tokens=5)
    prompt = [token % 6 for token in tokens(60)]
    for options in ({}, {"temperature": 0.2, "seed": 1, "n": 2}):
        for stop in range(6):
            request = Request(prompt, max_new_tokens=25, stop_token_ids=[stop], **options)
            assert drafting.generate([request])[0].samples == plain.generate([request])[0].samples
    assert_idle(drafting)


def test_drafts_that_do_not_fit_are_given_up():
    model = tiny("mistral", vocab_size=6, sliding_window=6)
    engine = small_engine(model, draft_tokens=16, num_blocks=3)
    assert run_all(engine, [[1] * 20], 40) == [expected(model, [1] * 20, 40)]


def test_seeds_give_the_samples_of_the_first_release_in_one_mixed_batch(model):
    everything = {"top_k": 40, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.3}
    cases = [
        ({}, [67, 106, 32, 191, 226, 75, 173, 239]),
        ({"top_k": 5}, [49, 22, 6, 237, 219, 90, 171, 235]),
        ({"top_p": 0.7}, [63, 150, 44, 163, 189, 83, 141, 234]),
        ({"temperature": 0}, expected(model, tokens(9))),
        ({"min_p": 0.1}, [55, 226, 40, 226, 191, 131, 173, 226]),
        (everything, [55, 185, 52, 184, 254, 91, 163, 240]),
    ]
    requests = [Request(tokens(9), max_new_tokens=8, seed=7, **{"temperature": 0.8, **each}) for each, _ in cases]
    assert [result.token_ids for result in small_engine(model).generate(requests)] == [ids for _, ids in cases]


def test_logits_processors_act_as_in_generate_and_on_their_own_request_only(model):
    prompt, calls = tokens(5) * 4, []

    def note(ids, scores):
        calls.append(ids[0].tolist())
        return scores

    def constraints():
        return [
            PrefixConstrainedLogitsProcessor(lambda _, ids: list(range(len(ids) % 3, 272, 3)), 1),
            NoRepeatNGramLogitsProcessor(1),
        ]

    answer = expected(model, prompt, 12, logits_processor=LogitsProcessorList(constraints()), repetition_penalty=1.2)
    engine = small_engine(model, draft_tokens=3)
    bound = Request(prompt, max_new_tokens=12, repetition_penalty=1.2, logits_processors=[*constraints(), note])
    results = engine.generate([bound, Request(prompt, max_new_tokens=12)])
    assert [result.token_ids for result in results] == [answer, expected(model, prompt, 12)]
    assert calls == [prompt + answer[:count] for count in range(12)]
    sampled = run(engine, prompt, 12, temperature=5, logits_processors=constraints())
    assert [token % 3 for token in sampled.token_ids] == [length % 3 for length in range(20, 32)]


@pytest.mark.parametrize(
    ("processor", "error", "message"),
    [
        (lambda ids, scores: 1 / 0, ZeroDivisionError, "division"),
        (lambda ids, scores: None, InvalidTypeError, r"return scores of \[1, 272\]"),
        (lambda ids, scores: scores - torch.inf, InvalidValueError, "ruled out every token"),
        (lambda ids, scores: scores * torch.nan, InvalidValueError, "left nan"),
    ],
)
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_logits_processor_that_fails_fails_only_its_request(model, processor, error, message, temperature):
    engine = small_engine(model)
    alone = run(engine, tokens(9), temperature=1, seed=0).token_ids
    engine.submit(Request(tokens(9), temperature=temperature, logits_processors=[processor]))
    assert run(engine, tokens(9), temperature=1, seed=0).token_ids == alone
    with pytest.raises(error, match=message):
        engine.step()
    assert_idle(engine)
