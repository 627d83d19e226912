import importlib
from pathlib import Path

import pytest
import torch

from prefixkv import CapacityError


@pytest.fixture(params=["engine.Engine", "overlapped.OverlappedEngine"])
def example(request, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    module, name = request.param.split(".")
    torch.manual_seed(1)
    return importlib.import_module("engine"), getattr(importlib.import_module(module), name)


def test_the_script_reuses_preempts_and_agrees(example, capsys):
    base, engine_class = example
    base.main(engine_class)
    reused, verdict = capsys.readouterr().out.splitlines()
    assert reused.startswith("1344 of 1708 prompt tokens") and not reused.endswith(" 0 preemptions")
    assert verdict.endswith("True")


def test_stop_tokens_and_a_job_that_outgrows_the_pool(example):
    base, engine_class = example
    model, prompt = base.Model(), list(range(10))
    expected = base.generate_without_cache(model, prompt, 23)
    assert expected != base.generate_without_cache(model, [99, *prompt[1:]], 23)
    engine = engine_class(model, num_blocks=8, block_size=4, max_tokens=7)
    stopped, exact, endless = (
        engine.submit(prompt, 20, expected[5]),
        engine.submit(prompt, 23),
        engine.submit(prompt, 99),
    )
    empty = engine.submit(prompt, 0)
    engine.run()
    assert (empty.output, empty.error) == ([], None)
    assert stopped.output == expected[: expected.index(expected[5]) + 1]
    assert (exact.output, exact.error) == (expected, None)
    assert endless.output == expected and isinstance(endless.error, CapacityError)
    assert engine.manager.stats().held_blocks == 0


@pytest.fixture
def hybrid(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module("recurrent")


def test_the_hybrid_script_resumes_second_turns_and_agrees(hybrid, capsys):
    hybrid.main()
    first, second, verdict = capsys.readouterr().out.splitlines()
    assert first.startswith("turn 1: 1344 of 2080") and second.startswith("turn 2: 1920 of 2656")
    assert verdict.endswith("True")


def chat(engine):
    """Three turns of three chats with one system prompt. Returns their tokens."""
    chats = [[*range(70), *[number] * 20] for number in range(3)]
    for turn in range(3):
        jobs = [engine.submit(tokens, max_new_tokens=10) for tokens in chats]
        engine.run()
        chats = [[*tokens, *job.output, *[turn] * 9] for tokens, job in zip(chats, jobs)]
    return chats


@pytest.mark.parametrize("options", [{}, {"num_blocks": 20, "max_running": 2, "max_tokens": 50}])
def test_a_recurrent_layer_gives_the_same_tokens_with_the_cache_on_and_off(hybrid, options):
    torch.manual_seed(1)
    model = hybrid.HybridModel()
    cached, uncached = hybrid.HybridEngine(model, **options), hybrid.HybridEngine(model, prefix_cache=False)
    assert chat(cached) == (expected := chat(uncached))
    assert cached.manager.stats().restored_checkpoints > 0 == uncached.manager.stats().cached_tokens

    class Forgetful(hybrid.HybridEngine):
        def run_model(self, step):
            for _, *blocks in step.states.loads.tolist():
                self.pool.write_blocks(blocks, torch.zeros_like(self.pool.read_blocks(blocks)))
            return super().run_model(step)

    assert chat(Forgetful(model, **options)) != expected
