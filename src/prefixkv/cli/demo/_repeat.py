"""The first request to hit is not the slowest, and a short prefix still gains."""

from __future__ import annotations

import argparse

from prefixkv.cli.demo._reading import Reading
from prefixkv.cli.demo._stage import TEXT_MODEL, Stage, ask, prompt_for
from prefixkv.hf import Request

_NEW_TOKENS = 16
_LONG, _SHORT = 600, 110


def play(arguments: argparse.Namespace, reading: Reading) -> bool:
    stage = Stage()
    model, tokenizer = stage.load(arguments.model or TEXT_MODEL)
    on = stage.engine(model, tokenizer)
    stage.say("The same request three times, in a process that has run no other.")
    for note in reading.notes:
        stage.say(note, "yellow")
    document = reading.start(tokenizer, min(_LONG, on.max_length // 2))
    request = Request(prompt_for(tokenizer, document, reading.questions[0]), max_new_tokens=_NEW_TOKENS)
    answers = []
    for title in ("First", "Second", "Third"):
        with stage.working(f"{title} time"):
            answers.append(answer := ask(on, request))
        stage.show(f"{title} time: {reading.questions[0]}", answer.text, f"{answer.speed}, {answer.reuse}")
        if len(answers) > 1:
            stage.compare(answer.token_ids, answers[0].token_ids, "the first time")

    on.manager.clear()
    off = stage.engine(model, tokenizer, prefix_cache=False)
    stage.say(f"\nShort questions after the document's first {_SHORT} tokens, starting from an empty cache.")
    for number, question in enumerate(reading.questions, 1):
        request = Request(prompt_for(tokenizer, reading.start(tokenizer, _SHORT), question), max_new_tokens=_NEW_TOKENS)
        with stage.working(f"Question {number} of {len(reading.questions)}"):
            slow, fast = ask(off, request), ask(on, request)
        facts = f"cache off: {slow.speed}", f"cache on:  {fast.speed}, {fast.reuse}"
        stage.show(f"{number}. {question}", fast.text, *facts)
        stage.compare(fast.token_ids, slow.token_ids, "the cache off")
    times = ", ".join(f"{answer.first_token:.3f} s" for answer in answers)
    return stage.conclude(f"The same request reached its first token in {times}.")
