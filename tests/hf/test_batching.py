"""Reuse, chunks, preemption and limits."""

import io
import random

import numpy as np
import pytest
import torch

from prefixkv import CapacityError
from prefixkv.hf import Engine, Request
from tests.hf.helpers import assert_idle, expected, python, record_steps, run, run_all, small_engine, tiny, tokens


def test_a_prefix_shared_in_one_batch_is_computed_once(model):
    prompts = [tokens(40) + tokens(3, seed) for seed in range(1, 6)]
    answers, engine = [expected(model, prompt, 1) for prompt in prompts], small_engine(model)
    steps = record_steps(model)
    results = engine.generate(Request(prompt, max_new_tokens=1) for prompt in prompts)
    assert [result.token_ids for result in results] == answers
    assert [result.num_cached for result in results] == [0, 40, 40, 40, 40]
    assert sum(steps) == 40 + 5 * 3


def test_the_next_turn_hits_the_previous_answer(model):
    engine = small_engine(model)
    first = run(engine, tokens(10), 11)
    prompt = first.prompt_token_ids + first.token_ids + tokens(5, 1)
    second = run(engine, prompt)
    assert (second.num_cached, second.token_ids) == (20, expected(model, prompt))


def test_salts_share_nothing(model):
    engine = small_engine(model)
    hits = [run(engine, tokens(9), salt=salt).num_cached for salt in ("a", "b", None, b"a", "a", None)]
    assert hits == [0, 0, 0, 0, 8, 8]
    assert "secret" not in repr(Request([1], salt="secret"))


@pytest.mark.parametrize(("options", "hit"), [({}, 8), ({"prefix_cache": False}, 0), ({"partial_hits": True}, 10)])
def test_how_far_a_repeat_hits(model, options, hit):
    engine = small_engine(model, **options)
    run(engine, tokens(11))
    again = run(engine, tokens(11))
    assert (again.num_cached, again.token_ids) == (hit, expected(model, tokens(11)))


def test_no_step_exceeds_the_budget(model):
    engine, answer = small_engine(model, max_step_tokens=7), expected(model, tokens(30))
    steps = record_steps(model)
    assert run(engine, tokens(30)).token_ids == answer
    assert steps[:5] == [7, 7, 7, 7, 2]


@pytest.mark.parametrize("seed", range(12))
def test_any_mix_of_options_gives_the_same_tokens(seed):
    rng = random.Random(seed)
    model = tiny("gemma2", sliding_window=9) if seed % 3 == 0 else tiny()
    size = rng.choice([1, 3, 16])
    engine = small_engine(
        model,
        block_size=size,
        num_blocks=(60 // size + 2) * (2 if seed % 3 == 0 else 1),
        max_step_tokens=rng.choice([1, 5, 64]),
        draft_tokens=rng.choice([0, 3]),
        partial_hits=rng.random() < 0.5,
        host_blocks=rng.choice([0, 40]),
    )
    prompts = [tokens(rng.randint(0, 30), rng.randrange(2)) + tokens(rng.randint(1, 5), n) * 2 for n in range(5)]
    answers = [expected(model, prompt, 14) for prompt in prompts]
    for _ in range(2):
        results = engine.generate([Request(prompt, max_new_tokens=14, n=rng.choice([1, 3])) for prompt in prompts])
        assert all(s.token_ids == answer for result, answer in zip(results, answers) for s in result.samples)
        assert_idle(engine)
    engine.close()


def test_a_queue_longer_than_a_step_takes(model):
    prompts = [tokens(3, seed % 5) for seed in range(300)]
    answers = [expected(model, prompt, 2) for prompt in prompts[:5]]
    assert run_all(small_engine(model, num_blocks=400), prompts, 2) == answers * 60


@pytest.mark.parametrize("form", [tuple, np.array, torch.tensor])
def test_token_ids_come_in_any_container(model, form):
    assert run(small_engine(model), form(tokens(6))).token_ids == expected(model, tokens(6))


def test_no_requests_give_no_results(model):
    engine = small_engine(model)
    assert engine.generate([]) == list(engine.stream([])) == []


def test_the_pool_can_be_sized_in_bytes(model):
    assert Engine(model, memory_bytes=2**20).pool.nbytes == 2**20


def test_a_sequence_that_outgrows_the_pool_ends_alone(model):
    engine = small_engine(model, num_blocks=4)
    with pytest.warns(RuntimeWarning, match="request 0 was cut short"):
        long, short = engine.generate([Request(tokens(10), max_new_tokens=50), Request(tokens(3, 1), max_new_tokens=8)])
    assert (long.finish_reason, long.token_ids) == ("capacity", expected(model, tokens(10), 7))
    assert (short.finish_reason, short.token_ids) == ("length", expected(model, tokens(3, 1)))
    assert_idle(engine)


def test_blocks_held_outside_the_engine_are_an_error_and_not_a_hang(model):
    engine = small_engine(model, num_blocks=4)
    with engine.manager.open(tokens(12, 1)) as outsider:
        with engine.manager.plan([outsider]):
            pass
        with pytest.raises(CapacityError, match="opened directly"):
            run(engine, tokens(3))
    assert run(engine, tokens(3)).token_ids == expected(model, tokens(3))


def test_generation_ends_with_the_context():
    model = tiny("gpt2", max_position_embeddings=12)
    engine = small_engine(model, draft_tokens=4)
    result = run(engine, [1, 2] * 4, 100)
    assert (result.finish_reason, result.token_ids) == ("context", expected(model, [1, 2] * 4, 5))
    assert run(engine, tokens(12), 1).finish_reason == "length"
    with pytest.raises(ValueError, match="13 tokens, and the model's context is 12"):
        run(engine, tokens(13))


def test_nothing_compiles_after_the_constructor():
    script = """
from numba.core import event
from tests.hf.helpers import *
engine = small_engine(tiny("gemma2", sliding_window=20), num_blocks=2048, max_step_tokens=90, draft_tokens=3)
with event.install_recorder("numba:compiler_lock") as recorder:  # Loading from the disk cache takes it too.
    for batch in (1, 1, 2, 16, 17):
        run_all(engine, [tokens(140) + tokens(n + 1, n) * 2 for n in range(batch)])
print(len(recorder.buffer), engine.manager.stats().cached_tokens > 0)
"""
    assert python(script).split() == ["0", "True"]


@pytest.mark.parametrize(
    ("is_terminal", "progress", "count", "delay", "shows"),
    [
        (True, None, 3, 0, True),
        (False, True, 3, 60, True),
        (False, None, 3, 0, False),
        (True, False, 3, 0, False),
        (True, None, 1, 0, False),
        (True, None, 3, 60, False),
    ],
)
def test_a_long_batch_shows_its_progress_on_a_terminal(model, monkeypatch, is_terminal, progress, count, delay, shows):
    engine, screen = small_engine(model), io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stderr", screen)
    monkeypatch.setattr("prefixkv.hf._progress._DELAY_SECONDS", delay)
    engine.generate([Request(tokens(9, seed), max_new_tokens=4) for seed in range(count)], progress=progress)
    assert ("/3 " in screen.getvalue()) == bool(screen.getvalue()) == shows
    assert not progress or ("3/3" in screen.getvalue() and "12 tokens" in screen.getvalue())
