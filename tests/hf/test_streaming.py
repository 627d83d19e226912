"""Text as it comes, stop strings, and streams that are paused or dropped."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from prefixkv import InvalidValueError, StateError
from prefixkv.hf import Request
from prefixkv.hf._text import Text
from tests.hf.helpers import assert_idle, expected, run, small_engine, tokens


def dictate(model, ids):
    """Make the model say these tokens."""
    remaining = iter(ids)
    return model.lm_head.register_forward_hook(
        lambda module, args, output: torch.eye(output.shape[-1])[next(remaining)].expand_as(output)
    )


@pytest.mark.parametrize(
    ("said", "stop", "text", "reason", "unsaid"),
    [
        ("naïve 🦉 日本<end>語", (), "naïve 🦉 日本語", "length", 0),
        ("one, two. END three", "END", "one, two. ", "stop", 6),
        ("an ENemy ENEND!", ["END"], "an ENemy EN", "stop", 1),
        ("abcde", ["d", "bcd"], "a", "stop", 1),
        ("to the EN", ["END"], "to the EN", "length", 0),
        ("🦉🦊 and", ["🦊"], "🦉", "stop", 4),
    ],
)
def test_text_and_stop_strings(model, tokenizer, said, stop, text, reason, unsaid):
    engine, ids = small_engine(model, tokenizer), tokenizer.encode(said)
    request = Request("Say:", max_new_tokens=len(ids), stop=stop)
    with dictate(model, ids):
        [result] = engine.generate([request])
    assert (result.text, result.finish_reason, result.token_ids) == (text, reason, ids[: len(ids) - unsaid])
    with dictate(model, ids):
        assert "".join(delta.text for delta in engine.stream([request])) == text


def test_spaces_survive_in_tokenizers_that_strip_the_first():
    core = Tokenizer(models.BPE({"▁a": 0, "▁b": 1, "c": 2}, []))
    core.decoder = decoders.Metaspace()
    core.add_special_tokens(["<s>"])
    text, ids = Text(PreTrainedTokenizerFast(tokenizer_object=core), ()), [0, 1, 3, 3, 0, 2, 1]
    for length in range(1, len(ids) + 1):
        text.update(ids[:length], final=False)
    assert text.value == "a b ac b"


def test_deltas_join_to_the_results(model, tokenizer):
    engine = small_engine(model, tokenizer, draft_tokens=3)
    requests = [Request("ab" * 9, max_new_tokens=30), Request("Hello", temperature=1, seed=0, n=2)]
    results, deltas = engine.generate(requests), list(engine.stream(requests))
    assert [(delta.request, delta.sample) for delta in deltas[:3]] == [(0, 0), (1, 0), (1, 1)]
    assert (deltas[0].num_cached, deltas[0].num_prompt_tokens) == (16, 18)
    for index, result in enumerate(results):
        for number, sample in enumerate(result.samples):
            own = [delta for delta in deltas if (delta.request, delta.sample) == (index, number)]
            assert [token for delta in own for token in delta.token_ids] == sample.token_ids
            assert "".join(delta.text for delta in own) == sample.text
            assert sample.text == tokenizer.decode(sample.token_ids, skip_special_tokens=True)
            assert [delta.finish_reason for delta in own] == [None] * (len(own) - 1) + ["length"]


def test_a_stream_is_checked_before_it_is_read(model):
    with pytest.raises(InvalidValueError, match="request 0"):
        small_engine(model).stream([Request([])])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("deltas", [0, 1, 5])
def test_a_dropped_stream_leaks_nothing(model, deltas):
    engine = small_engine(model)
    stream = engine.stream([Request(tokens(9), n=2), Request(tokens(9, 1))])
    for _ in range(deltas):
        next(stream)
    assert bool(engine.manager.stats().held_blocks) == bool(deltas)
    del stream
    assert_idle(engine)


def test_a_stream_collected_in_the_middle_of_another_call(model):
    engine, answer = small_engine(model), expected(model, tokens(9, 1))
    cycle = [engine.stream([Request(tokens(9))])]
    cycle.append(cycle)
    next(cycle[0])
    keeper = [cycle]
    del cycle

    def collect(*_):
        keeper.clear()
        gc.collect()

    with model.register_forward_pre_hook(collect):
        assert run(engine, tokens(9, 1), 1).token_ids == answer[:1]
    assert_idle(engine)


def test_a_paused_stream_gives_way_and_goes_on(model):
    engine = small_engine(model, num_blocks=6)
    stream = engine.stream([Request(tokens(14), max_new_tokens=8)])
    first = next(stream)
    assert torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    assert run(engine, tokens(15, 1)).token_ids == expected(model, tokens(15, 1))
    assert [delta.token_ids[0] for delta in (first, *stream)] == expected(model, tokens(14))
    assert engine.manager.stats().preemptions == 1


def test_closing_ends_paused_streams_and_later_calls(model):
    with small_engine(model) as engine:
        stream = engine.stream([Request(tokens(9))])
        next(stream)
    engine.close()
    assert_idle(engine)
    for call in (lambda: next(stream), lambda: run(engine, [1]), engine.refresh_weights):
        with pytest.raises(StateError, match="closed"):
            call()


def test_threads_share_engines_that_share_a_model(model):
    engines = [small_engine(model, num_blocks=8) for _ in range(2)]
    answers = [expected(model, tokens(12, seed)) for seed in range(12)]

    def ask(seed):
        if seed % 3:
            return [d.token_ids[0] for d in engines[seed % 2].stream([Request(tokens(12, seed), max_new_tokens=8)])]
        return run(engines[seed % 2], tokens(12, seed)).token_ids

    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(ask, range(12))) == answers
    assert model.config._attn_implementation == "eager"
    for engine in engines:
        assert_idle(engine)
