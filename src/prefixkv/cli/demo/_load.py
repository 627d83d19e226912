"""Requests arrive over time, into a pool too small for them all. They join the batch, are preempted, and go on."""

from __future__ import annotations

import argparse
from collections import deque

import torch

from prefixkv.cli.demo._reading import Reading
from prefixkv.cli.demo._stage import TEXT_MODEL, Stage, generate, prompt_for
from prefixkv.hf import Engine, Request

_TOPICS = ["the island", "the lighthouse", "the keeper", "the ferry", "the weather", "the harbour"]
_TASKS = ["Describe {}.", "Why does {} matter?"]
_NEW_TOKENS, _SHARED_TOKENS, _BLOCK_SIZE = 40, 160, 8
_STEPS_BETWEEN_ARRIVALS, _STEPS_PER_LINE = 2, 4


def play(arguments: argparse.Namespace) -> bool:
    stage = Stage()
    model, tokenizer = stage.load(arguments.model or TEXT_MODEL)
    context = Reading(arguments).start(tokenizer, _SHARED_TOKENS)
    questions = [task.format(topic) for task in _TASKS for topic in _TOPICS]
    prompts = [prompt_for(tokenizer, context, question) for question in questions]
    shared = next(at for at, column in enumerate(zip(*prompts)) if len(set(column)) > 1)
    own = max(map(len, prompts)) - shared + _NEW_TOKENS
    # Room for the shared text and three whole answers. More start, and then outgrow it.
    engine = stage.engine(model, tokenizer, block_size=_BLOCK_SIZE, num_blocks=(shared + 3 * own) // _BLOCK_SIZE)
    stage.say(
        f"{len(prompts)} questions about one text arrive, one every {_STEPS_BETWEEN_ARRIVALS} steps. Apart they would "
        f"take up to {sum(map(len, prompts)) + len(prompts) * _NEW_TOKENS:,} tokens, and the pool holds "
        f"{engine.pool.num_blocks * _BLOCK_SIZE:,}.\n"
    )
    answers, batch_sizes = _serve(stage, engine, prompts)
    for number, (question, prompt, answer) in enumerate(zip(questions, prompts, answers), 1):
        with stage.working(f"model.generate, {number} of {len(prompts)}"):
            expected = generate(model, _NEW_TOKENS, input_ids=torch.tensor([prompt]))
        stage.show(f"{number}. {question}", tokenizer.decode(answer, skip_special_tokens=True))
        stage.compare(answer, expected, "model.generate")
    stats = engine.manager.stats()
    return stage.conclude(
        f"{len(batch_sizes)} steps with a batch size of {sum(batch_sizes) / len(batch_sizes):.1f} on average and "
        f"{max(batch_sizes)} at most, {stats.preemptions} preemptions, and a hit rate of {stats.hit_rate:.0%}."
    )


def _serve(stage: Stage, engine: Engine, prompts: list[list[int]]) -> tuple[list[list[int]], list[int]]:
    """Each prompt's answer, and how many requests gained a token in each step."""
    upcoming, answers, batch_sizes = deque(prompts), dict[int, list[int]](), list[int]()
    stage.say("step  arrived  waiting  preemptions  hit rate  batch size", "bold")
    while upcoming or engine.num_unfinished:
        if upcoming and not len(batch_sizes) % _STEPS_BETWEEN_ARRIVALS:
            answers[engine.submit(Request(upcoming.popleft(), max_new_tokens=_NEW_TOKENS))] = []
        unfinished, deltas = engine.num_unfinished, engine.step()
        for delta in deltas:
            answers[delta.request] += delta.token_ids
        batch_sizes.append(size := len(deltas))
        if not len(batch_sizes) % _STEPS_PER_LINE:
            stats = engine.manager.stats()
            stage.say(
                f"{len(batch_sizes):4}  {len(answers):7}  {unfinished - size:7}  {stats.preemptions:11}  "
                f"{stats.hit_rate:8.0%}  {size:2} {'#' * size}"
            )
    return list(answers.values()), batch_sizes
