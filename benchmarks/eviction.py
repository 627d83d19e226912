"""Token hit rates of LRU and the adaptive policy: on traces and made-up traffic, with plain and hybrid models.

    python -m benchmarks.eviction conversation_trace.jsonl synthetic_trace.jsonl

The figures depend on neither the machine nor its load.
"""

import argparse
import random
from itertools import count

import numpy as np

from prefixkv import Recurrent
from prefixkv.replay import Trace, read_trace, replay
from prefixkv.replay._bounds import Reuse
from prefixkv.replay._sizes import format_tokens
from prefixkv.replay._trace import Request

CAPACITIES = [500_000 << power for power in range(6)]
HYBRID = {"block_size": 64, "recurrent": Recurrent(blocks=32)}  # A checkpoint costs 2,048 tokens of KV.


class Maker:
    """Collects made-up requests. Text comes in pieces of `unit` tokens, and no two pieces are alike."""

    def __init__(self, seed, unit=64):
        self.rng, self.unit, self.requests, self._ids = random.Random(seed), unit, [], count()

    def text(self, tokens):
        return [next(self._ids) for _ in range(max(1, int(tokens) // self.unit))]

    def send(self, seconds, pieces, answer=()):
        output = np.array(answer, np.int32).repeat(self.unit)
        ids, length = np.array(pieces, np.int32), len(pieces) * self.unit
        self.requests.append(Request(ids, length, self.unit, 1000 * seconds, len(output), output))

    def trace(self, name):
        return Trace(name, sorted(self.requests, key=lambda request: request.timestamp))


def reversing(conversations=4000, phases=2, gap=60, seed=0):
    """Long turns are followed up and short ones are not; then the reverse; and so on. There is no other signal."""
    make = Maker(seed)
    for start in range(conversations):
        now, history, goes_on = start, [], True
        while goes_on:
            is_long = make.rng.random() < 0.5
            history = history + make.text(make.rng.uniform(2100, 4000) if is_long else make.rng.uniform(600, 1000))
            make.send(now, history)
            goes_on = make.rng.random() < (0.9 if is_long == (now * phases // conversations % 2 == 0) else 0.05)
            now += make.rng.expovariate(1 / gap)
    return make.trace(f"reversing, {phases} phases")


def reversing_turns(conversations=4000, phases=2, gap=60, seed=0):
    """Few conversations get a second turn, and those go on; then all get a second, and none a third."""
    make = Maker(seed)
    for start in range(conversations):
        loyal = start * phases // conversations % 2 == 0
        now, history = start, make.text(make.rng.uniform(1000, 4000))
        for _ in range((8 if make.rng.random() < 0.15 else 1) if loyal else 2):
            make.send(now, history)
            now, history = now + make.rng.expovariate(1 / gap), history + make.text(make.rng.uniform(100, 600))
    return make.trace(f"reversing turns, {phases} phases")


def patternless(conversations=3000, gap=60, seed=0):
    """Every request is as likely to be followed up as any other, and sooner rather than later: LRU's best case."""
    make = Maker(seed)
    for start in range(conversations):
        now, history = start, []
        while not history or make.rng.random() < 0.5:
            history = history + make.text(1000 * make.rng.lognormvariate(0, 0.8))
            make.send(now, history)
            now += make.rng.expovariate(1 / gap)
    return make.trace("patternless")


def uniform(requests=6000, documents=400, seed=0):
    """Questions about documents that are drawn at random: no policy can do better than another."""
    make = Maker(seed)
    texts = [make.text(make.rng.uniform(1000, 5000)) for _ in range(documents)]
    for now in range(requests):
        make.send(now, make.rng.choice(texts))
    return make.trace("uniform")


def agents(tasks=300, seed=0):
    """Tool loops over long shared instructions, with sub-agents, pauses for the user, and compaction."""
    make = Maker(seed)
    rng, systems = make.rng, [make.text(tokens) for tokens in (3000, 6000, 9000)]

    def loop(now, system, steps, is_main):
        history = system + make.text(rng.uniform(200, 2000))
        for _ in range(steps):
            answer = make.text(rng.uniform(64, 256))
            make.send(now, history, answer)
            history = history + answer + make.text(min(500 * rng.lognormvariate(0, 1), 8000))
            now += 8 + (rng.lognormvariate(5, 0.7) if is_main and rng.random() < 0.1 else rng.lognormvariate(1, 1))
            if is_main and rng.random() < 0.05:
                now = loop(now, systems[0], rng.randint(2, 8), False)
            if len(history) * make.unit > 48_000:
                history = system + make.text(2000)
        return now

    start = 0.0
    for _ in range(tasks):
        start += rng.expovariate(1 / 8)
        loop(start, rng.choice(systems), 1 + int(rng.expovariate(1 / 15)), True)
    return make.trace("agents")


def table(trace, capacities, bounds=True, **options):
    title = trace.name + (", overlapping and decoding" if options.get("concurrent") else "")
    title += ", with recurrent state" if options.get("recurrent") else ""
    size = options.get("block_size", trace._default_block_size)
    print(f"\n{title}: {len(trace):,} requests, blocks of {size}")
    print(f"  {'capacity':10}" + "".join(f"{format_tokens(capacity):>8}" for capacity in capacities))

    def row(name, rates, sign=""):
        print(f"  {name:10}" + "".join(f"{100 * rate:{sign}8.2f}" for rate in rates), flush=True)
        return np.array(rates)

    lru, adaptive = (
        row(name, [replay(trace, capacity, eviction=name, **options).hit_rate for capacity in capacities])
        for name in ("lru", "adaptive")
    )
    row("gain", adaptive - lru, "+")
    if bounds:
        reuse = Reuse(trace, size, False, lambda done: None)
        row("Belady", [reuse.belady(capacity) / trace.prompt_tokens for capacity in capacities])
        row("no limit", [reuse.unlimited() / trace.prompt_tokens] * len(capacities))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("traces", nargs="*", help="files in a form that `prefixkv replay` reads")
    traces = [read_trace(path) for path in parser.parse_args().traces]
    for trace in traces:
        table(trace, CAPACITIES)
    small = [62_500 << power for power in range(5)]
    for trace in (reversing(gap=200), reversing(phases=6, gap=200), reversing(phases=16, gap=100)):
        table(trace, [4 * capacity for capacity in small[:4]], bounds=False)
    for trace in (reversing_turns(), patternless(), uniform()):
        table(trace, small[1:], bounds=False)
    table(agents(), small[1:])
    table(agents(), small[2:], bounds=False, concurrent=True)
    table(agents(), small[2:], bounds=False, concurrent=True, **HYBRID)
    for trace in traces:
        table(trace, CAPACITIES[1:], bounds=False, **HYBRID)
        table(trace, CAPACITIES[1:4], bounds=False, concurrent=True)
        table(trace, CAPACITIES[1:3], bounds=False, block_size=16)


if __name__ == "__main__":
    main()
