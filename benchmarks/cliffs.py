"""Steps beside something large that has not changed: a long request, a queue, leases or siblings. For both builds.

make peers
.venv-peers/bin/python -m benchmarks.cliffs
"""

import argparse
import statistics
from functools import partial

import numpy as np

from benchmarks.drivers import PrefixKV, both_builds, import_copy
from benchmarks.timing import take_turns
from benchmarks.workloads import filled, random_tokens, time_churn, time_decode, time_each

SIX_GROUPS = (None, *[1024] * 5)
SYSTEM_PROMPT = random_tokens(9, 256)


def churn(batch, package, longest):
    pool_tokens = 2**22
    driver = filled(PrefixKV(pool_tokens=pool_tokens, package=package, windows=SIX_GROUPS), pool_tokens)
    return time_churn(driver, batch, 128, longest)


def queue(changes, package, num_waiting):
    """64 sequences decode in a full pool. The oldest cached prompts are those that the queue would hit."""
    driver = PrefixKV(pool_tokens=2**18, package=package)
    for number in range(2100):
        driver.serve(random_tokens((1, number), 129))
    driver.begin([random_tokens((2, number), 100 + number) for number in range(64)])
    prompts = [random_tokens((1, 500 + number), 200) for number in range(1000)]
    driver.batch.append(driver.manager.open(random_tokens(3, 2**18)))  # It holds the others up.
    driver.batch += [driver.manager.open(prompts[number % 1000]) for number in range(num_waiting)]

    def step(prompt):
        if changes:
            driver.batch.pop(65).close()
            driver.batch.append(driver.manager.open(prompt))
        driver.decode([7] * 64)

    seconds, _ = time_each(step, prompts[:400])
    driver.end()
    return seconds[10:]  # The first eviction sorts the queue.


def leases(num_prompts, package, count):
    """64 sequences decode in a pool that is all leased, so that each step evicts from a lease."""
    length = 16 * 2 * 10_000 // min(count, num_prompts)
    driver = PrefixKV(pool_tokens=16 * 10_000, package=package)
    for number in range(count):
        prompt = np.append(SYSTEM_PROMPT, random_tokens((5, number % num_prompts), length))
        driver.manager.retain(prompt)
        if number < num_prompts:
            driver.serve(prompt)
    return time_decode(driver, 64, 400, context=100)


def explain(package, count):
    driver = PrefixKV(pool_tokens=count * 16 + 512, package=package)
    questions = [np.append(SYSTEM_PROMPT, random_tokens((10, number), 17)) for number in range(count + 200)]
    time_each(driver.serve, questions[:count])
    return time_each(driver.manager.explain, questions[count:])[0]


CLIFFS = {
    "Churn of 256 with six groups, by the longest request": (partial(churn, 256), (None, 2**17)),
    "Churn of 1,024 with six groups, by the longest request": (partial(churn, 1024), (None, 2**17)),
    "Decode of 64, by the waiting sequences": (partial(queue, False), (10, 1000, 10_000)),
    "The same, as one leaves the queue and one joins": (partial(queue, True), (10, 1000, 10_000)),
    "Decode of 64, by the leases, each on a prompt of its own": (partial(leases, 10_000), (100, 10_000)),
    "The same, with all leases on 100 prompts": (partial(leases, 100), (100, 10_000)),
    "`explain`, by the siblings": (explain, (100, 100_000)),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", metavar="WORD", help="run the cases whose title has this word")
    parser.add_argument("--other", metavar="SRC", help="the src directory of another commit, to run as well")
    arguments = parser.parse_args()
    packages = both_builds() | ({"other": import_copy(arguments.other)} if arguments.other else {})
    for title, (measure, sizes) in CLIFFS.items():
        if arguments.only not in title:
            continue
        cases = {(name, size): partial(measure, package, size) for name, package in packages.items() for size in sizes}
        print(f"\n{title}: µs, as the mean, the median and the most")
        for (name, size), rounds in take_turns(cases, arguments.rounds).items():
            figures = [statistics.median(map(each, rounds)) * 1e6 for each in (np.mean, np.median, np.max)]
            print(f"  {name:12} {size or '-':>8}", *(f"{figure:10,.0f}" for figure in figures), flush=True)


if __name__ == "__main__":
    main()
