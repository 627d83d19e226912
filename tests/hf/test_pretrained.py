"""Greedy float32 output equals `model.generate` on real text models."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from prefixkv.hf import Engine, Request
from tests.hf.helpers import assert_idle, expected, run, run_all

pytestmark = pytest.mark.model

STORY = "The lighthouse keeper kept a diary of every ship that passed, and of the weather on each day of the year. "
ENDINGS = ["One night he", "The ships were", "In winter, the lighthouse keeper kept a"]


@pytest.fixture(scope="module", params=["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def case(request):
    model = AutoModelForCausalLM.from_pretrained(request.param, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(request.param)
    prompts = [tokenizer.encode(STORY + ending) for ending in ENDINGS]
    return model, tokenizer, prompts, [expected(model, prompt) for prompt in prompts]


def test_cold_warm_and_batched(case):
    model, tokenizer, prompts, answers = case
    engine = Engine(model, tokenizer)
    cold = run(engine, STORY + ENDINGS[0])
    assert (cold.token_ids, cold.text, cold.num_cached) == (answers[0], tokenizer.decode(answers[0]), 0)
    warm = engine.generate([Request(STORY + ending, max_new_tokens=8) for ending in ENDINGS])
    assert [(result.token_ids, result.num_cached) for result in warm] == [(answer, 16) for answer in answers]
    assert expected(model, prompts[0]) == answers[0]

    if tokenizer.chat_template:
        messages = [{"role": "user", "content": "Say only the word yes."}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        chat = run(engine, messages, 30)
        assert (chat.prompt_token_ids, chat.token_ids) == (prompt, expected(model, prompt, 30))
        assert (chat.finish_reason, chat.token_ids[-1]) == ("stop", tokenizer.eos_token_id)
        assert tokenizer.eos_token not in chat.text


def test_chunked_in_a_pool_that_forces_eviction_and_preemption(case):
    model, _, prompts, answers = case
    engine = Engine(model, num_blocks=11, block_size=4, max_step_tokens=13)
    assert run_all(engine, prompts) == answers
    stats = engine.manager.stats()
    assert stats.preemptions and stats.evicted_blocks
    assert_idle(engine)


def test_speculative(case):
    model, _, prompts, answers = case
    assert run_all(Engine(model, draft_tokens=4), prompts) == answers
