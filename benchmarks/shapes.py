"""The manager alone: its features, its tail, its memory, and the shapes that hurt a radix tree.

python -m benchmarks.shapes conversation_trace.jsonl [--soak 1000000]
"""

import argparse
import gc
import resource
import tracemalloc
from functools import partial

import numpy as np

from benchmarks.drivers import POOL_TOKENS, PrefixKV
from benchmarks.timing import ratio, summary, take_turns
from benchmarks.workloads import filled, random_tokens, time_decode, time_each, trace_prompts
from prefixkv import COMPILED, Adapter, Media

ROUNDS = 9
HYBRID = {"windows": (None, 1024, 1024, 1024)}


def compare(title, cases):
    """Print each case, with its ratio to the first."""
    figures = take_turns(cases, ROUNDS)
    print(f"\n{title}")
    for name, values in figures.items():
        print(f"  {name:44} {summary(values):32} {ratio(values, next(iter(figures.values()))):5.2f}x", flush=True)


def features(prompts):
    def images(prompt):
        return [Media(at, 256, prompt[at : at + 8].tobytes()) for at in range(100, len(prompt) - 256, 4096)]

    def measure(fields=lambda prompt: {}, **options):
        driver = filled(PrefixKV(**options))
        seconds, _ = time_each(lambda prompt: driver.serve(prompt, **fields(prompt)), prompts)
        return seconds.sum() / sum(map(len, prompts)) * 1e9

    cases = {
        "plain": measure,
        "64 adapters": partial(measure, lambda prompt: {"adapter": Adapter(int(prompt[-1]) % 64, 1)}),
        "an image in every 4,096 tokens": partial(measure, lambda prompt: {"media": images(prompt)}),
        "partial hits": partial(measure, partial_hits=True),
        "adaptive eviction": partial(measure, eviction="adaptive"),
        "hybrid: 1 full and 3 window groups": partial(measure, **HYBRID),
    }
    compare("Trace requests as arrays: ns per token", cases)


def per_request(driver, prompts, **fields):
    return time_each(partial(driver.serve, **fields), prompts)[0].mean() * 1e6


def pool_size():
    def measure(blocks):
        driver = filled(PrefixKV(pool_tokens=blocks * 16), blocks * 16, length=2048)
        return per_request(driver, (random_tokens((5, number), 2048) for number in range(2000)))

    compare("Requests of 2,048 tokens: us each", {f"{n:,} blocks": partial(measure, n) for n in (10_000, 1_000_000)})


def long_prompts():
    def measure(length, count):
        prompts = (random_tokens((6, number), length) for number in range(count))
        return per_request(filled(PrefixKV()), prompts) * 1e3 / length

    def chat(branching):
        driver, history = PrefixKV(), random_tokens(7, 100_000)
        for end in range(100, len(history), 100) if branching else ():
            driver.serve(np.append(history[:end], random_tokens((8, end), 32)))
        turns = [history[:end] for end in range(100, len(history) + 1, 100)]
        return time_each(driver.serve, turns)[0].sum() / sum(map(len, turns)) * 1e9

    cases = {
        "prompts of 10,000 tokens": partial(measure, 10_000, 300),
        "prompts of 1,000,000 tokens": partial(measure, 1_000_000, 6),
        "a chat of 1,000 turns": partial(chat, False),
        "the same with a branch at every turn": partial(chat, True),
    }
    compare("Long prompts and deep chains: ns per token", cases)


def wide_trees():
    system = random_tokens(9, 256)

    def questions(seed, count):
        return (np.append(system, random_tokens((seed, number), 17)) for number in range(count))

    def siblings(count):
        driver, seeds = PrefixKV(pool_tokens=count * 16 + 272), iter(range(100, 200))
        time_each(driver.serve, questions(10, count))
        return lambda: per_request(driver, questions(next(seeds), 2000))

    def tenants():
        driver = filled(PrefixKV())
        prompts = enumerate(questions(10, 10_000))
        seconds, _ = time_each(lambda item: driver.serve(item[1], adapter=Adapter(item[0], 1), salt="s"), prompts)
        return seconds.mean() * 1e6

    cases = {f"{count:,} children of a system prompt": siblings(count) for count in (100, 100_000)}
    compare("Wide trees: us per request", {**cases, "10,000 adapters that come and go": tenants})


def decode():
    def measure(batch, context, **options):
        pool = max(POOL_TOKENS, batch * (context + 2048))
        return time_decode(filled(PrefixKV(pool_tokens=pool, **options), pool), batch, 1024, context).mean() * 1e6

    compare("Decode of 32: us per step", {f"context {n:,}": partial(measure, 32, n) for n in (1024, 2**17)})
    cases = {"plain": partial(measure, 256, 1024), "hybrid": partial(measure, 256, 1024, **HYBRID)}
    compare("Decode of 256: us per step", cases)


def tails(prompts):
    driver = filled(PrefixKV())
    work = {
        "trace request": np.concatenate([time_each(driver.serve, prompts)[0] for _ in range(10)]),
        "prompt of 100 tokens": time_each(driver.serve, (random_tokens((4, n), 100) for n in range(50_000)))[0],
        "decode of 256": np.concatenate([time_decode(filled(PrefixKV()), 256, 2500) for _ in range(4)]),
    }
    print("\nOne request or step: us at the 50th, 99th and 99.9th percentile")
    for name, seconds in work.items():
        print(f"  {name:44}", *(f"{value:8.0f}" for value in np.percentile(seconds * 1e6, [50, 99, 99.9])))


def bookkeeping(prompts):
    print("\nBytes of bookkeeping per cached token, in a full pool")
    short = [random_tokens((4, number), 100) for number in range(40_000)]
    for name, work in {"trace requests": prompts, "prompts of 100 tokens": short}.items():
        gc.collect()
        tracemalloc.start()
        driver = PrefixKV()
        for prompt in work:
            driver.serve(driver.native(prompt))  # A copy, since numpy keeps some bytes on each array that is read.
        print(f"  {name:44} {tracemalloc.get_traced_memory()[0] / (driver.manager.stats().cached_blocks * 16):.1f}")
        tracemalloc.stop()


def soak(requests):
    """Short conversations under ever new adapters and salts."""
    driver, rng = PrefixKV(pool_tokens=2**19), np.random.default_rng(0)
    print("\nSoak: peak resident MiB after each tenth of the requests")
    for number in range(1, requests + 1):
        tokens = np.append(np.arange(64), rng.integers(4, size=rng.integers(1, 200)))
        driver.serve(tokens, adapter=Adapter(number // 100, 1), salt=str(number // 10))
        if number % (requests // 10) == 0:
            print(f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:8.1f}", end="", flush=True)
    print()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", nargs="?", help="a Mooncake trace, such as conversation_trace.jsonl")
    parser.add_argument("--soak", type=int, metavar="REQUESTS", help="run only a soak of so many requests")
    arguments = parser.parse_args()
    print("Compiled" if COMPILED else "Uncompiled")
    if arguments.soak:
        soak(arguments.soak)
        return
    if arguments.trace:
        prompts = trace_prompts(arguments.trace, 1000)
        for section in (features, tails, bookkeeping):
            section(prompts)
    for section in (pool_size, long_prompts, wide_trees, decode):
        section()


if __name__ == "__main__":
    main()
