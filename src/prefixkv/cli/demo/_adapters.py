"""Adapters keep their own KV, side by side, and lose it when their weights change."""

from __future__ import annotations

import argparse
from contextlib import nullcontext
from typing import Any

import peft
import torch

from prefixkv.cli.demo._reading import Reading
from prefixkv.cli.demo._stage import TEXT_MODEL, Stage, ask, generate, prompt_for
from prefixkv.hf import Request

_NEW_TOKENS = 16
_QUESTION = "Describe the island."
_TURNS = [
    ("Base model", None),
    ("Adapter A", "A"),
    ("Adapter B", "B"),
    ("Adapter A again", "A"),
    ("Adapter B again", "B"),
]


def play(arguments: argparse.Namespace) -> bool:
    stage = Stage()
    base, tokenizer = stage.load(arguments.model or TEXT_MODEL)
    torch.manual_seed(0)
    model: Any = peft.get_peft_model(base, _config(), "A")
    model.add_adapter("B", _config())
    model.eval()
    _randomise(model, "A")
    _randomise(model, "B")
    engine = stage.engine(model, tokenizer)
    prompt = prompt_for(tokenizer, Reading(arguments).start(tokenizer, min(200, engine.max_length // 2)), _QUESTION)
    stage.say(f'"{_QUESTION}" after one shared text, under two LoRA adapters with random weights.')

    def turn(title: str, adapter: str | None) -> None:
        with stage.working(title):
            answer = ask(engine, Request(prompt, adapter=adapter, max_new_tokens=_NEW_TOKENS))
            model.set_adapter(adapter or "A", inference_mode=True)
            with nullcontext() if adapter else model.disable_adapter():
                expected = generate(model, _NEW_TOKENS, input_ids=torch.tensor([prompt]))
        stage.show(title, answer.text, f"{answer.speed}, {answer.reuse}")
        stage.compare(answer.token_ids, expected, "PEFT")

    for title, adapter in _TURNS:
        turn(title, adapter)
    _randomise(model, "A")
    turn("Adapter A, with new weights under its old name", "A")
    turn("Adapter B, untouched", "B")
    return stage.conclude(
        "The engine was not told that A had changed: an adapter's version is a digest of its weights."
    )


def _config() -> Any:
    return peft.LoraConfig(r=8, lora_alpha=8, target_modules="all-linear")


def _randomise(model: Any, adapter: str) -> None:
    """Enough to change the wording, and not so much that the model stops making sense."""
    for name, weight in model.named_parameters():
        if f".lora_B.{adapter}." in name:
            weight.data.normal_(std=0.15)
