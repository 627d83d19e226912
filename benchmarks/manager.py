"""prefixkv's manager, compiled and not, beside vLLM's and SGLang's, in one process and on the same work.

make peers
.venv-peers/bin/python -m benchmarks.manager conversation_trace.jsonl
"""

import argparse
import gc
import logging
import statistics
from functools import partial

import torch

from benchmarks.drivers import PrefixKV, both_builds, import_copy
from benchmarks.peers.vllm_driver import Vllm
from benchmarks.timing import ratio, summary, take_turns
from benchmarks.workloads import filled, random_tokens, time_churn, time_decode, time_drafts, time_each, trace_prompts

COLOURS = {"compiled": "#0b6fb8", "uncompiled": "#7fb6de"}
STEPS = {
    "Decode of 1": partial(time_decode, batch=1, steps=3200),
    "Decode of 256": partial(time_decode, batch=256, steps=320),
    "Churn of 256": partial(time_churn, batch=256, steps=320),
    "Drafts of 256": partial(time_drafts, batch=256, steps=120),
}


def peers():
    from benchmarks.peers.sglang_driver import Sglang  # After vLLM, which must not see its stand-in for torchvision.

    return {"vLLM": Vllm, "SGLang Rust": Sglang, "SGLang Python": partial(Sglang, rust=False)}


def compare(title, measure, makers, rounds):
    figures = take_turns({name: partial(measure, name, make) for name, make in makers.items()}, rounds)
    print(f"\n{title:50}", *(f"{'over ' + build:>16}" for build in COLOURS))
    for name, values in figures.items():
        ratios = [f"{ratio(values, figures[build]):15.2f}x" for build in COLOURS]
        print(f"  {name:15} {summary(values):32}", *ratios, flush=True)
    return {title: {name: statistics.median(values) for name, values in figures.items()}}


def trace_requests(makers, prompts, block_size, as_list, rounds):
    total, hit_rates = sum(map(len, prompts)), {}

    def measure(name, make):
        driver = filled(make(block_size))
        seconds, hits = time_each(driver.serve, (p.tolist() if as_list else driver.native(p) for p in prompts))
        hit_rates[name] = sum(hits) / total
        return seconds.sum() / total * 1e9

    title = f"Trace as {'lists' if as_list else 'arrays'}, block {block_size}: ns per token"
    panel = compare(title, measure, makers, rounds)
    print("  hit rates:", ", ".join(f"{name} {rate:.2%}" for name, rate in hit_rates.items()))
    return panel


def short_prompts(makers, rounds):
    def measure(name, make):
        return time_each(filled(make()).serve, random_tokens(4, (3000, 100)).tolist())[0].mean() * 1e6

    return compare("Prompts of 100 tokens: µs each", measure, makers, rounds)


def steps(makers, title, rounds):
    makers = {name: make for name, make in makers.items() if not name.startswith("SGLang")}
    return compare(f"{title}: µs per step", lambda _, make: STEPS[title](filled(make())).mean() * 1e6, makers, rounds)


def plot(panels, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 4.4), layout="constrained")
    rows = figure.subfigures(2, 1, height_ratios=(3, 2))
    for axes, (title, medians) in zip([*rows[0].subplots(1, 3), *rows[1].subplots(1, 4)], panels.items()):
        shown = {name: value for name, value in medians.items() if name != "other"}
        names = [f"prefixkv, {name}" if name in COLOURS else name for name in shown]
        bars = axes.barh(names, list(shown.values()), color=[COLOURS.get(name, "#a9b1ba") for name in shown])
        axes.bar_label(bars, fmt=lambda value: f"{value:,.{value < 10:d}f}", padding=3)
        axes.set(xticks=[], xlim=(0, max(shown.values()) * 1.3))
        axes.set_title(title, fontsize=11, loc="right")
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", help="a Mooncake trace, such as conversation_trace.jsonl")
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--block-sizes", type=int, nargs="+", default=[16, 64, 256])
    parser.add_argument("--other", metavar="SRC", help="the src directory of another commit, to run as well")
    parser.add_argument("--plot", metavar="PNG", help="draw the first block size's figures")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)  # vLLM warns of its hash seed for each new manager.
    packages = both_builds() | ({"other": import_copy(arguments.other)} if arguments.other else {})
    makers = {name: partial(PrefixKV, package=package) for name, package in packages.items()} | peers()
    prompts, rounds = trace_prompts(arguments.trace, arguments.requests), arguments.rounds
    gc.freeze()  # As vLLM does at start-up: no contestant should pay for scanning the imported modules.
    sizes = arguments.block_sizes
    traces = [trace_requests(makers, prompts, size, form, rounds) for size in sizes for form in (True, False)]
    panels = traces[0] | traces[1] | short_prompts(makers, rounds)
    for title in STEPS:
        panels |= steps(makers, title, rounds)
    gc.unfreeze()
    if arguments.plot:
        plot(panels, arguments.plot)


if __name__ == "__main__":
    main()
