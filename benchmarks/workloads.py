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


def time_decode(driver, batch, steps, context=1000):
    """The seconds of each decode step. Lengths are staggered, so that sequences cross blocks in turn."""
    driver.begin([random_tokens((2, number), context + number).tolist() for number in range(batch)])
    seconds, _ = time_each(driver.decode, (random_tokens((3, step), batch).tolist() for step in range(steps)))
    driver.end()
    return seconds
