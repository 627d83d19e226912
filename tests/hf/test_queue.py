"""`submit`, `step` and `cancel`, and the one queue that they share with `generate` and `stream`."""

import random
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from prefixkv import CapacityError, InvalidTypeError, InvalidValueError, StateError
from prefixkv.hf import Request
from tests.hf.helpers import assert_idle, expected, record_steps, run, small_engine, tokens
from tests.hf.lora import adapted, shake
from tests.hf.test_adapters import by_peft


def submit(engine, prompt, max_new_tokens=8, **options):
    return engine.submit(Request(prompt, max_new_tokens=max_new_tokens, **options))


def drain(engine, *earlier):
    deltas = list(earlier)
    while engine.num_unfinished:
        deltas += engine.step()
    return deltas


def outputs(deltas):
    found = defaultdict(list)
    for delta in deltas:
        found[delta.request] += delta.token_ids
    return found


def test_requests_join_and_leave_a_running_batch(model):
    engine, answers = small_engine(model), [expected(model, tokens(9), 4), expected(model, tokens(5, 1), 2)]
    passes = record_steps(model)
    first, deltas = submit(engine, tokens(9), 4), engine.step()
    second = submit(engine, tokens(5, 1), 2)
    assert outputs(drain(engine, *deltas)) == {first: answers[0], second: answers[1]}
    assert engine.step() == [] and passes == [9, 1 + 5, 2, 1]
    assert_idle(engine)


def test_a_step_is_one_pass_even_if_it_gives_nothing(model):
    engine = small_engine(model, max_step_tokens=4)
    submit(engine, tokens(9), 1)
    assert [len(engine.step()) for _ in range(4)] == [0, 0, 1, 0]


@pytest.mark.parametrize("steps", [0, 1, 3])
def test_cancel_gives_the_blocks_back_and_spares_the_others(model, steps):
    engine = small_engine(model, max_step_tokens=12)
    doomed, other = submit(engine, tokens(15), n=2), submit(engine, tokens(15))
    before = [delta for _ in range(steps) for delta in engine.step() if delta.request == other]
    engine.cancel(doomed)
    engine.cancel(doomed)
    assert outputs(drain(engine, *before)) == {other: expected(model, tokens(15))}
    engine.cancel(other)
    assert_idle(engine)


def test_a_refused_call_leaves_the_queue_as_it_was(model):
    engine = small_engine(model, num_blocks=8)
    good = submit(engine, tokens(9))
    with pytest.raises(CapacityError):
        submit(engine, tokens(99))
    with pytest.raises(InvalidTypeError, match="must be Request"):
        engine.submit([Request([1])])
    with pytest.raises(InvalidValueError, match="no request has the id 1"):
        engine.cancel(1)
    with pytest.raises(InvalidTypeError, match="id must be an int"):
        engine.cancel(None)
    assert outputs(drain(engine)) == {good: expected(model, tokens(9))}


def test_each_call_gets_its_own_deltas_from_the_one_batch(model):
    engine, answers = small_engine(model), [expected(model, tokens(9, seed)) for seed in range(3)]
    engine.cancel(submit(engine, [1]))
    passes, submitted = record_steps(model), submit(engine, tokens(9))
    stream = engine.stream([Request(tokens(9, 1), max_new_tokens=8)])
    first = next(stream)
    stepped = engine.step()
    assert run(engine, tokens(9, 2)).token_ids == answers[2]
    assert passes[:4] == [18, 2, 2 + 9, 3]
    assert engine.num_unfinished == 1
    assert outputs(drain(engine, *stepped)) == {submitted: answers[0]} and submitted == 1
    assert outputs([first, *stream]) == {0: answers[1]}


def test_cancel_drops_what_another_call_computed_for_it(model):
    engine = small_engine(model)
    submitted = submit(engine, tokens(9), 2)
    run(engine, tokens(9, 1))
    engine.cancel(submitted)
    assert (engine.num_unfinished, engine.step()) == (0, [])


def test_an_endless_stream_that_is_not_read_holds_nobody_up(model):
    engine = small_engine(model, num_blocks=8)
    stream = engine.stream([Request(tokens(20), max_new_tokens=10**6)])
    said = next(stream).token_ids
    submitted = submit(engine, tokens(20, 1))
    assert outputs(drain(engine)) == {submitted: expected(model, tokens(20, 1))}
    assert said + [next(stream).token_ids[0] for _ in range(7)] == expected(model, tokens(20))
    stream.close()
    assert_idle(engine)


@pytest.mark.parametrize("options", [{"num_blocks": 10}, {"max_step_tokens": 9}])
def test_the_order_of_arrival_holds_across_adapters(options):
    engine = small_engine(adapted(), **options)
    names = ["A", "B", *["A"] * 20, None, "A"]
    requests = [Request(tokens(9, seed), adapter=name, max_new_tokens=4) for seed, name in enumerate(names)]
    assert [delta.request for delta in engine.stream(requests) if delta.finish_reason] == list(range(len(names)))


@pytest.mark.parametrize("seed", range(6))
def test_random_arrivals_and_cancellations_in_a_small_pool(seed):
    rng, model = random.Random(seed), adapted()
    options = {"max_step_tokens": rng.choice([5, 64]), "draft_tokens": seed % 2 * 3, "host_blocks": seed % 3 * 9}
    cases = [(tokens(8) + tokens(rng.randint(1, 4), n) * 2, rng.choice([None, "A", "B"])) for n in range(10)]
    answers, deltas = {}, []
    with small_engine(model, num_blocks=12, partial_hits=seed > 2, **options) as engine:
        for prompt, name in cases:
            answers[submit(engine, prompt, adapter=name, n=2)] = by_peft(model, name, prompt)
            for _ in range(rng.randint(0, 3)):
                deltas += engine.step()
                engine.manager.check()
            if rng.random() < 0.2:
                engine.cancel(cancelled := rng.choice(list(answers)))
                del answers[cancelled]
        deltas = drain(engine, *deltas)
        for sample in range(2):
            assert outputs(d for d in deltas if d.sample == sample and d.request in answers) == answers
        assert engine.manager.stats().preemptions
        assert_idle(engine)


def test_a_request_that_fails_is_reported_once_and_the_others_go_on():
    model = adapted()
    engine, answer = small_engine(model), by_peft(model, "B", tokens(9))
    doomed, other = submit(engine, tokens(9), adapter="A"), submit(engine, tokens(9), adapter="B")
    before = [delta for delta in engine.step() if delta.request == other]
    shake(model, "A", 5)
    assert run(engine, tokens(9), 2, adapter="B").token_ids == answer[:2]
    with pytest.raises(StateError, match="request 0: adapter 'A' changed") as raised:
        engine.step()
    assert raised.value.request == doomed
    assert outputs(drain(engine, *before)) == {other: answer}


def test_logits_that_cannot_be_sampled_fail_only_their_request(model):
    model.model.embed_tokens.weight.data[270] = torch.nan
    engine = small_engine(model)
    submit(engine, [270], temperature=1, n=2)
    other = submit(engine, tokens(9))
    with pytest.raises(InvalidValueError, match="request 0: cannot sample"):
        engine.step()
    assert outputs(drain(engine)) == {other: expected(model, tokens(9))}
    assert_idle(engine)


def test_after_a_fault_in_the_model_the_queue_goes_on(model):
    engine, answer, calls = small_engine(model), expected(model, tokens(9)), iter(range(-2, 99))
    model.lm_head.register_forward_pre_hook(lambda module, args: args[0] * (1 / next(calls)) ** 0)
    submitted, deltas = submit(engine, tokens(9)), engine.step() + engine.step()
    with pytest.raises(ZeroDivisionError):
        engine.step()
    assert outputs(drain(engine, *deltas)) == {submitted: answer}


def test_another_thread_joins_the_batch_of_a_long_generate(model):
    engine, answer, is_running = small_engine(model, num_blocks=600), expected(model, tokens(9, 1)), threading.Event()
    passes = record_steps(model)
    model.register_forward_hook(lambda *_: is_running.set())
    with ThreadPoolExecutor(1) as thread:
        long = thread.submit(run, engine, tokens(9), 500)
        is_running.wait()
        assert run(engine, tokens(9, 1)).token_ids == answer
    assert len(long.result().token_ids) == len(passes) == 500


@pytest.mark.parametrize("host_blocks", [0, 4])
@pytest.mark.parametrize("prompt", [tokens(21), tokens(21, 1)])
def test_a_step_left_open_on_the_manager_is_an_error_and_not_a_hang(model, host_blocks, prompt):
    with small_engine(model, host_blocks=host_blocks) as engine:
        with engine.manager.open(tokens(21), max_cached=0) as outsider:
            step = engine.manager.plan([outsider])
            submitted = submit(engine, prompt)
            with pytest.raises(StateError, match="step"):
                engine.step()
            step.abort()
        assert outputs(drain(engine)) == {submitted: expected(model, prompt)}
        assert_idle(engine)


def test_closing_ends_submitted_requests(model):
    with small_engine(model) as engine:
        submitted = submit(engine, tokens(9))
        engine.step()
    engine.cancel(submitted)
    assert_idle(engine)
    assert engine.num_unfinished == 0
    for call in (engine.step, lambda: submit(engine, [1])):
        with pytest.raises(StateError, match="closed"):
            call()
