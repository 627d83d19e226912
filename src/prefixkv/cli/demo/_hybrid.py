"""A model with recurrent layers resumes each turn of a chat from a checkpoint of its state."""

from __future__ import annotations

import argparse
from typing import Any

import torch
import transformers

from prefixkv.cli.demo._stage import Stage, ask, generate, random_model
from prefixkv.errors import InvalidValueError
from prefixkv.hf import Request

_FIRST_TURN, _LATER_TURNS, _NEW_TOKENS = 2000, 24, 16


def play(arguments: argparse.Namespace) -> bool:
    stage = Stage()
    torch.manual_seed(0)
    if arguments.model:
        name, model = arguments.model, stage.load(arguments.model)[0]
    else:
        name, model = "Qwen3.5, three recurrent layers to a full one", _random_model().to(stage.device)
        stage.say("This model is small and random, so its tokens mean nothing, but they must be the same.")
    engine = stage.engine(model, None, max_running=1)
    if (recurrent := engine.pool.recurrent) is None:
        raise InvalidValueError(f"the model {name!r} has no recurrent layers: try this scene without --model")
    vocab_size, chat = model.config.get_text_config(decoder=True).vocab_size, []
    for turn, length in enumerate((min(_FIRST_TURN, engine.max_length // 2), _LATER_TURNS, _LATER_TURNS), 1):
        chat += torch.randint(vocab_size, (length,)).tolist()
        with stage.working(f"Turn {turn}"):
            answer = ask(engine, Request(chat, max_new_tokens=_NEW_TOKENS))
            expected = generate(model, _NEW_TOKENS, input_ids=torch.tensor([chat]))
        stage.show(f"{name}: turn {turn}", " ".join(map(str, answer.token_ids)), f"{answer.speed}, {answer.reuse}")
        stage.compare(answer.token_ids, expected, "model.generate")
        chat += answer.token_ids
    size, stats = recurrent.blocks * engine.pool.bytes_per_block / 2**20, engine.manager.stats()
    return stage.conclude(
        f"{stats.restored_checkpoints} turns resumed from a checkpoint of the state. "
        f"Each takes {size:.1f} MiB, in the same pool as the KV."
    )


def _random_model() -> Any:
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    model = random_model(transformers.Qwen3_5TextConfig, num_hidden_layers=4, **heads)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # A long memory, so that a wrong state would change the output.
            weight.data.fill_(-5)
    return model
