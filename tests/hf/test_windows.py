"""Sliding windows: the same tokens as transformers, with reuse, in less memory."""

import pytest

from prefixkv import CapacityError
from prefixkv.hf import Request
from tests.hf.helpers import assert_idle, expected, run, run_all, small_engine, tiny, tokens

MODELS = {
    "mistral": ({}, (10,)),
    "gemma2": ({"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 8}, (None, 10)),
    "gemma3_text": ({"num_hidden_layers": 6, "query_pre_attn_scalar": 8}, (None, 10, 10, 10, 10, 10)),
    "qwen2": ({"use_sliding_window": True, "max_window_layers": 1}, (None, 10)),
    "phimoe": ({"num_local_experts": 2}, (10,)),
}


@pytest.mark.parametrize("kind", MODELS)
def test_output_equals_transformers_far_past_the_window(kind):
    changes, windows = MODELS[kind]
    model = tiny(kind, sliding_window=10, **changes)
    engine = small_engine(model, max_step_tokens=23, num_blocks=512)
    assert engine.manager.windows == windows
    assert run(engine, tokens(90), 30).token_ids == expected(model, tokens(90), 30)
    prompts = [tokens(90), tokens(88) + tokens(9, 1), tokens(41) + tokens(30, 2)]  # The last leaves the window behind.
    results = engine.generate([Request(prompt, max_new_tokens=12) for prompt in prompts])
    assert [result.token_ids for result in results] == [expected(model, prompt, 12) for prompt in prompts]
    assert [result.num_cached for result in results] == [88, 88, 40]
    assert_idle(engine)


def test_a_pure_window_model_runs_in_a_pool_the_size_of_its_window():
    model = tiny("mistral", sliding_window=10)
    engine = small_engine(model, num_blocks=5)
    assert run(engine, tokens(200), 40).token_ids == expected(model, tokens(200), 40)
    # Its early blocks have been overwritten, so a prompt that branches off there must not use them.
    branch = run(engine, [*tokens(40), 7])
    assert (branch.num_cached, branch.token_ids) == (0, expected(model, [*tokens(40), 7]))


def test_a_hybrid_model_fits_where_full_layers_would_not():
    hybrid = tiny("gemma3_text", num_hidden_layers=6, sliding_window=10)
    full = tiny("gemma3_text", num_hidden_layers=6, layer_types=["full_attention"] * 6)
    memory = 3 * 200 * 2 * 2 * 32 * 4  # The KV of 200 tokens in three of the six layers.
    engine = small_engine(hybrid, num_blocks=None, memory_bytes=memory)
    assert run_all(engine, [tokens(200)]) == [expected(hybrid, tokens(200))]
    with pytest.raises(CapacityError):
        run(small_engine(full, num_blocks=None, memory_bytes=memory), tokens(200))
