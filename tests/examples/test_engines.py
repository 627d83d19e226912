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
