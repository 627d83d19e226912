"""The engine beside `model.generate`: a shared prefix, plain decoding, and speculative decoding."""

import statistics
import time
from functools import partial
from itertools import pairwise

import torch

from benchmarks.engine.common import (
    generate,
    prefix,
    questions,
    report,
    report_agreement,
    run,
    text_model,
    timed,
    tokenizer,
)
from benchmarks.timing import take_turns
from prefixkv.hf import Engine, Request


def batch(scale):
    model, shared, new_tokens = text_model(), prefix(scale.size(1500, 32)), scale.size(32, 2)
    prompts = [shared + question for question in questions()]
    requests = [Request(prompt, max_new_tokens=new_tokens, ignore_eos=True) for prompt in prompts]
    engine, outputs = Engine(model), []
    generate(model, [shared[:16]], 2)

    def by_hand():
        with torch.inference_mode():
            cache = model(torch.tensor([shared]), use_cache=True, logits_to_keep=1).cache
            cache.batch_repeat_interleave(len(prompts))
        return generate(model, prompts, new_tokens, cache=cache)

    def from_prefix(length):
        """A warm batch has the shared prefix cached, and none of its questions."""
        engine.manager.clear()
        if length:
            run(engine, [Request([*shared[:length], 0], max_new_tokens=1)])
        return timed(lambda: run(engine, requests), outputs)()

    stock = {
        "model.generate, one batch": timed(lambda: generate(model, prompts, new_tokens), outputs),
        "model.generate, one at a time": timed(lambda: [generate(model, [p], new_tokens)[0] for p in prompts], outputs),
    }
    figures = take_turns(stock, 1)  # These are slow, so only the faster of the two runs again.
    best = min(figures, key=figures.get)
    others = {
        "model.generate, prefix cache copied by hand": timed(by_hand, outputs),
        "Engine, cold": partial(from_prefix, 0),
        "Engine, warm": partial(from_prefix, len(shared)),
    }
    figures |= take_turns(others, 1)
    for name, values in take_turns({best: stock[best], **others}, scale.rounds(2) - 1).items():
        figures[name] += values
    report(f"{len(prompts)} prompts that share {len(shared)} tokens and generate {new_tokens}, seconds", figures, best)
    report_agreement(outputs)


def decode(scale):
    model, context, new_tokens = text_model(), scale.size(192, 8), scale.size(12, 4)
    engine = Engine(model)

    def step_time(work, outputs):
        """From the start of one decoding forward pass to the next, so the host's own work counts."""
        starts = []
        with model.register_forward_pre_hook(lambda *_: starts.append(time.perf_counter())):
            outputs.append(work())
        return 1e3 * statistics.median(after - before for before, after in pairwise(starts[1:]))

    for size in (1, 16):
        prompts, outputs = [prefix(context, 61 * row) for row in range(size)], []
        requests = [Request(prompt, max_new_tokens=new_tokens, ignore_eos=True) for prompt in prompts]
        run(engine, [Request(prompt, max_new_tokens=1) for prompt in prompts])  # Then one step finishes all prompts.
        contestants = {
            "model.generate": partial(step_time, partial(generate, model, prompts, new_tokens), outputs),
            "Engine": partial(step_time, partial(run, engine, requests), outputs),
        }
        figures = take_turns(contestants, scale.rounds(15 if size == 1 else 3))
        report(f"Batch {size}, {context} tokens of context each, none shared, ms per step", figures, "model.generate")
        report_agreement(outputs)


def speculative(scale):
    model, new_tokens = text_model(), scale.size(48, 6)
    passage = tokenizer().decode(prefix(scale.size(120, 16)))
    tasks = {
        "Copying a passage": f"{passage}\n\nThe same text again:\n\n{passage[:40]}",
        "Free writing": "The old fisherman looked at the sky and",
    }
    engines = {"Engine": Engine(model, prefix_cache=False)}
    engines["Engine, draft_tokens=8"] = Engine(model, prefix_cache=False, draft_tokens=8)
    for title, text in tasks.items():
        requests, outputs = [Request(tokenizer().encode(text), max_new_tokens=new_tokens, ignore_eos=True)], []
        contestants = {name: timed(partial(run, engine, requests), outputs) for name, engine in engines.items()}
        report(f"{title}, {new_tokens} new tokens, seconds", take_turns(contestants, scale.rounds(3)), "Engine")
        report_agreement(outputs)
