"""Sliding-window layers hold only their window, and their prefixes are still reused."""

from __future__ import annotations

import argparse
from typing import Any

import torch
import transformers

from prefixkv import Window
from prefixkv.cli.demo._stage import Stage, ask, generate, random_model
from prefixkv.errors import InvalidValueError
from prefixkv.hf import Engine, Request

_PREFIX, _NEW_TOKENS, _WINDOW = 2000, 16, 128


def play(arguments: argparse.Namespace) -> bool:
    stage = Stage()
    torch.manual_seed(0)
    if arguments.model:
        models = {arguments.model: stage.load(arguments.model)[0]}
    else:
        models = {name: model.to(stage.device) for name, model in _random_models().items()}
        stage.say("These two models are small and random, so their tokens mean nothing, but they must be the same.")
    for name, model in models.items():
        engine = stage.engine(model, None, num_blocks=4096)
        if not any(isinstance(kind, Window) for kind in engine.manager.groups):
            raise InvalidValueError(f"the model {name!r} has no sliding windows: try this scene without --model")
        config = model.config.get_text_config(decoder=True)
        prefix = torch.randint(config.vocab_size, (min(_PREFIX, engine.max_length // 2),)).tolist()
        for title in ("a long prompt", "the same with another ending"):
            prompt = prefix + torch.randint(config.vocab_size, (12,)).tolist()
            with stage.working(f"{name}: {title}"):
                answer = ask(engine, Request(prompt, max_new_tokens=_NEW_TOKENS))
                expected = generate(model, _NEW_TOKENS, input_ids=torch.tensor([prompt]))
            facts = f"{answer.speed}, {answer.reuse}", _memory(engine, prompt, config.num_hidden_layers)
            stage.show(f"{name}: {title}", " ".join(map(str, answer.token_ids)), *facts)
            stage.compare(answer.token_ids, expected, "model.generate")
    return stage.conclude("Blocks behind a window are released as a sequence runs, and can be hit until evicted.")


def _memory(engine: Engine, prompt: list[int], layers: int) -> str:
    stream = engine.stream([Request(prompt, max_new_tokens=2, ignore_eos=True)])
    next(stream)
    held = engine.manager.stats().held_blocks * engine.pool.bytes_per_block
    stream.close()
    full = -(-len(prompt) // engine.pool.block_size) * layers * sum(cache[0].nbytes for cache in engine.pool.caches(0))
    return f"decoding holds {held / 2**20:.1f} MiB of KV, {held / full:.0%} of what full attention would"


def _random_models() -> dict[str, Any]:
    sizes = {"num_hidden_layers": 6, "sliding_window": _WINDOW}
    return {
        f"Mistral, a window of {_WINDOW}": random_model(transformers.MistralConfig, **sizes),
        "Gemma 3, five window layers to a full one": random_model(transformers.Gemma3TextConfig, **sizes),
    }
