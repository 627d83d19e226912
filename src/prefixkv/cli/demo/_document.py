"""Several questions about one long document, with the cache off and on."""

from __future__ import annotations

import argparse
import statistics

from prefixkv.cli.demo._reading import Reading
from prefixkv.cli.demo._stage import TEXT_MODEL, Stage, ask, prompt_for
from prefixkv.errors import InvalidValueError
from prefixkv.hf import Request

_NEW_TOKENS = 32
_DOCUMENT_TOKENS = 2000  # What a small model on two cores reads five times in well under a minute.


def play(arguments: argparse.Namespace, reading: Reading) -> bool:
    stage = Stage()
    model, tokenizer = stage.load(arguments.model or TEXT_MODEL)
    off, on = stage.engine(model, tokenizer, prefix_cache=False), stage.engine(model, tokenizer)
    room = on.max_length - _NEW_TOKENS - max(len(prompt_for(tokenizer, "", q)) for q in reading.questions) - 8
    if room < 1:
        raise InvalidValueError(f"the questions leave no room for a document in a context of {on.max_length} tokens")
    document = reading.start(tokenizer, limit := min(room, _DOCUMENT_TOKENS))
    if document != reading.text:
        why = "the model's context holds no more" if limit == room else "the demo is kept short"
        reading.notes.append(f"Only the document's first {limit:,} tokens are used: {why}.")
    stage.say(f"Questions about a document of {len(document.split()):,} words, each with the cache off and then on.")
    for note in reading.notes:
        stage.say(note, "yellow")

    speedups = []
    for number, question in enumerate(reading.questions, 1):
        request = Request(prompt_for(tokenizer, document, question), max_new_tokens=_NEW_TOKENS)
        with stage.working(f"Question {number} of {len(reading.questions)}, cache off"):
            slow = ask(off, request)
        with stage.working(f"Question {number} of {len(reading.questions)}, cache on"):
            fast = ask(on, request)
        if fast.num_cached:
            speedups.append(slow.first_token / fast.first_token)
        gain = f" ({speedups[-1]:.1f}x)" if fast.num_cached else ""
        stage.show(
            f"{number}. {question}",
            fast.text,
            f"cache off: {slow.speed}",
            f"cache on:  {fast.speed}{gain}, {fast.reuse}",
        )
        stage.compare(fast.token_ids, slow.token_ids, "the cache off")
    if not speedups:
        return stage.conclude("Nothing was reused: that takes two questions, and a document of at least one block.")
    return stage.conclude(f"With the document cached, first tokens came {statistics.median(speedups):.1f}x as fast.")
