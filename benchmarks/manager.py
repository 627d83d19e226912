"""prefixkv's manager beside vLLM's and SGLang's, in one process and on the same work.

make peers
.venv-peers/bin/python -m benchmarks.manager conversation_trace.jsonl
"""

import argparse
import gc
import logging
import statistics
from functools import partial

import torch

from benchmarks.drivers import PrefixKV
from benchmarks.peers.vllm_driver import Vllm
from benchmarks.timing import ratio, summary, take_turns
from benchmarks.workloads import filled, random_tokens, time_decode, time_each, trace_prompts

OURS = "prefixkv"


def contestants():
    from benchmarks.peers.sglang_driver import Sglang  # After vLLM, which must not see its stand-in for torchvision.

    return {OURS: PrefixKV, "vLLM xxhash": Vllm, "SGLang Rust": Sglang, "SGLang Python": partial(Sglang, rust=False)}


def compare(title, measure, makers, rounds):
    figures = take_turns({name: partial(measure, name, make) for name, make in makers.items()}, rounds)
    print(f"\n{title}")
    for name, values in figures.items():
        verdict = "" if name == OURS else f"{ratio(values, figures[OURS]):5.2f}x our time"
        print(f"  {name:14} {summary(values):32} {verdict}", flush=True)
    return {name: statistics.median(values) for name, values in figures.items()}


def trace_requests(prompts, block_size, as_list, rounds):
    total, hit_rates = sum(map(len, prompts)), {}

    def measure(name, make):
        driver = filled(make(block_size))
        seconds, hits = time_each(driver.serve, (p.tolist() if as_list else driver.native(p) for p in prompts))
        hit_rates[name] = sum(hits) / total
        return seconds.sum() / total * 1e9

    title = f"Trace requests as {'lists' if as_list else 'arrays'}, block {block_size}: ns per token"
    medians = compare(title, measure, contestants(), rounds)
    print("  hit rates:", ", ".join(f"{name} {rate:.2%}" for name, rate in hit_rates.items()))
    return medians


def short_prompts(rounds):
    def measure(name, make):
        prompts = (random_tokens((4, number), 100).tolist() for number in range(3000))
        return time_each(filled(make()).serve, prompts)[0].mean() * 1e6

    return compare("Prompts of 100 tokens: us per request", measure, contestants(), rounds)


def decode(batch, steps, rounds):
    def measure(name, make):
        return time_decode(filled(make()), batch, steps).mean() * 1e6

    return compare(f"Decode, batch {batch}: us per step", measure, {OURS: PrefixKV, "vLLM xxhash": Vllm}, rounds)


def plot(panels, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 2.4), layout="constrained")
    for axes, (title, medians) in zip(figure.subplots(1, len(panels)), panels.items()):
        colours = ["#0b6fb8" if name == OURS else "#a9b1ba" for name in medians]
        axes.bar_label(axes.barh(list(medians), list(medians.values()), color=colours), fmt="%.0f", padding=3)
        axes.set(title=title, xticks=[], xlim=(0, max(medians.values()) * 1.2), ylim=(3.6, -0.6))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", help="a Mooncake trace, such as conversation_trace.jsonl")
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--block-sizes", type=int, nargs="+", default=[16, 64, 256])
    parser.add_argument("--plot", metavar="PNG", help="draw the first block size's figures")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)  # vLLM warns of its hash seed for each new manager.
    prompts, rounds = trace_prompts(arguments.trace, arguments.requests), arguments.rounds
    contestants()
    gc.freeze()  # As vLLM does at start-up: no contestant should pay for scanning the imported modules.
    traces = [trace_requests(prompts, size, form, rounds) for size in arguments.block_sizes for form in (True, False)]
    panels = {"Requests as lists, ns per token": traces[0], "Requests as arrays, ns per token": traces[1]}
    panels["Decode of 256, µs per step"] = decode(256, 320, rounds)
    decode(1, 3200, rounds)
    short_prompts(rounds)
    gc.unfreeze()
    if arguments.plot:
        plot(panels, arguments.plot)


if __name__ == "__main__":
    main()
