"""The scheduling loop in a pool too small for its requests.

python -m benchmarks.load

The counts of passes, tokens and preemptions have no noise: no model runs, and the requests are seeded.
"""

import numpy as np

from benchmarks.workloads import random_tokens
from prefixkv import BlockManager

BLOCK_SIZE = 16
LOADS = {
    "256 of 100 in and 500 to 2,000 out, pool of 40,000": (256, (100, 100), (500, 2000), 40_000),
    "256 of 200 to 4,000 in and 50 to 500 out, pool of 40,000": (256, (200, 4000), (50, 500), 40_000),
    "1,024 of 20 to 60 in and 20 to 200 out, pool of 4,000": (1024, (20, 60), (20, 200), 4_000),
}


def preempt_last(running):
    next(sequence for sequence in reversed(running) if sequence.num_blocks).preempt()


def when_nothing_runs(manager, running, max_tokens):
    step = manager.plan(running, max_tokens=max_tokens)
    if step.starved and not step.sequences:
        preempt_last(running)
    return step


def when_one_lacks_blocks(manager, running, max_tokens):
    """A host that plans again after each preemption, and so loses no pass to it."""
    while True:
        step = manager.plan(running, max_tokens=max_tokens)
        if not any(sequence.num_blocks for sequence in step.starved):
            return step
        step.abort()
        preempt_last(running)


def after_the_step(manager, running, max_tokens):
    step = manager.plan(running, max_tokens=max_tokens)
    if any(sequence.num_blocks for sequence in step.starved):
        preempt_last(running)
    return step


def in_plan(manager, running, max_tokens):
    return manager.plan(running, max_tokens=max_tokens, preempt=True)


HOSTS = {
    "plan(preempt=True)": in_plan,
    "preempts once a running sequence is starved": after_the_step,
    "the same, and plans that step again": when_one_lacks_blocks,
    "preempts only when nothing runs": when_nothing_runs,
}


def serve(host, count, prompt_range, output_range, pool_tokens, max_tokens=8192, **options):
    """The forward passes, the tokens computed and the preemptions that it takes to finish all the requests."""
    manager, rng = BlockManager(pool_tokens // BLOCK_SIZE, BLOCK_SIZE, **options), np.random.default_rng(0)
    prompts, outputs = (rng.integers(low, high + 1, count).tolist() for low, high in (prompt_range, output_range))
    ends = {manager.open(random_tokens(n, prompts[n])): prompts[n] + outputs[n] for n in range(count)}
    passes = tokens = 0
    while ends:
        with host(manager, list(ends), max_tokens) as step:
            step.append([7] * len(step.ready))
        passes += bool(step.sequences)
        tokens += len(step.token_ids)
        for sequence in step.ready:
            if len(sequence) == ends[sequence]:
                del ends[sequence]
                sequence.close()
    return passes, tokens, manager.stats().preemptions


def main():
    for title, load in LOADS.items():
        print(f"\n{title:58} {'passes':>8} {'tokens':>9} {'preemptions':>12}")
        for name, host in HOSTS.items():
            print("  {:56} {:8,} {:9,} {:12,}".format(name, *serve(host, *load)), flush=True)


if __name__ == "__main__":
    main()
