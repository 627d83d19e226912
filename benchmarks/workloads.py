"""The work that the manager benchmarks give every contestant, and how it is timed."""

import json
import time
from itertools import islice

import numpy as np

from benchmarks.drivers import POOL_TOKENS

TRACE_BLOCK = 512
VOCABULARY = 150_000


def random_tokens(seed, count):
    return np.random.default_rng(seed).integers(VOCABULARY, size=count, dtype=np.int32)


def trace_prompts(path, count):
    """The first prompts of a Mooncake trace. Each hash id stands for its own random tokens."""
    with open(path) as file:
        rows = map(json.loads, islice(file, count))
        return [
            np.concatenate([random_tokens(name, TRACE_BLOCK) for name in row["hash_ids"]])[: row["input_length"]]
            for row in rows
        ]


def filled(driver, pool_tokens=POOL_TOKENS, length=8192):
    """`driver` with a full pool, so that every new block means an eviction."""
    for number in range(pool_tokens // length + 1):
        driver.serve(random_tokens((1, number), length).tolist())
    return driver


def time_each(call, inputs):
    """The seconds and the result of each call. Making the inputs is not timed."""
    seconds, results = [], []
    for value in inputs:
        start = time.perf_counter()
        result = call(value)
        seconds.append(time.perf_counter() - start)
        results.append(result)
    return np.array(seconds), results


def staggered(batch, context=1000):
    """Prompts whose lengths differ, so that their sequences cross blocks in turn."""
    return [random_tokens((2, number), context + number).tolist() for number in range(batch)]


def time_steps(driver, prompts, step, inputs):
    """The seconds of each call of `step`, with `prompts` running."""
    driver.begin(prompts)
    seconds, _ = time_each(lambda arguments: step(*arguments), inputs)
    driver.end()
    return seconds


def time_decode(driver, batch, steps, context=1000):
    inputs = [[tokens] for tokens in random_tokens(3, (steps, batch)).tolist()]
    return time_steps(driver, staggered(batch, context), driver.decode, inputs)


def time_churn(driver, batch, steps, longest=None):
    """A random sequence leaves in each step. One of `longest` tokens starts last in the list, and stays."""
    prompts, rng = staggered(batch), np.random.default_rng(13)
    if longest:
        prompts[-1] = random_tokens(14, longest)

    def inputs():
        at_longest = batch - 1
        for step in range(steps):
            at = int(rng.integers(batch - 1))
            at += bool(longest) and at >= at_longest
            at_longest -= at < at_longest
            prompt = random_tokens((13, step), 1000 + step % 200).tolist()
            yield at, prompt, random_tokens((3, step), batch).tolist()

    return time_steps(driver, prompts, driver.churn, list(inputs()))


def time_drafts(driver, batch, steps, num_drafts=3):
    """Each sequence keeps a random number of its drafts. The first step, which has none, is left out."""
    rng = np.random.default_rng(15)

    def inputs():
        for step in range(steps + 1):
            tokens = rng.integers(VOCABULARY, size=(batch, 1 + num_drafts))
            counts = rng.integers(1 + num_drafts if step else 1, size=batch)
            yield counts.tolist(), tokens[:, 0].tolist(), tokens[:, 1:].tolist()

    return time_steps(driver, staggered(batch), driver.speculate, list(inputs()))[1:]
