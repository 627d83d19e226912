"""Runs `Engine` beside `model.generate` on a tiny random model of every type in transformers.

    python -m tests.hf.sweep [TYPE ...] [--table docs/models.md] [--trace]

It exits with 1 if a type is wrong or crashes or, in a whole sweep, if fewer are equal than the manual promises.
"""

import argparse
import multiprocessing
import os
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from tests.hf.sweep.table import write_table
from tests.hf.sweep.verdicts import list_checks, run_check

_LEAST_EQUAL = {"text": 143, "image": 35, "video": 1, "audio": 2}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", metavar="TYPE", help="by default, all")
    parser.add_argument("--table", type=Path, help="write the manual's table of models to this file")
    parser.add_argument("--trace", action="store_true", help="print where each check ended")
    arguments, every = parser.parse_args(), list_checks()
    if unknown := set(arguments.types) - {kind for kind, _, _ in every}:
        parser.error(f"transformers has no generating model of the type {', '.join(sorted(unknown))}")
    if arguments.types and arguments.table:
        parser.error("the table needs all types")
    chosen, verdicts = [check for check in every if check[0] in (arguments.types or check)], []
    with ProcessPoolExecutor(min(os.cpu_count(), 8), multiprocessing.get_context("spawn")) as pool:
        for verdict in pool.map(partial(run_check, arguments.trace), chosen):
            print(f"{verdict.kind:28}{verdict.given:7}{verdict.outcome:10}{verdict.detail[:200]}", flush=True)
            verdicts.append(verdict)
    failed = any(verdict.outcome.isupper() for verdict in verdicts)
    for given, least in _LEAST_EQUAL.items():
        counts = Counter(verdict.outcome for verdict in verdicts if verdict.given == given)
        print(f"{given}: {dict(counts)}")
        failed |= not arguments.types and counts["equal"] < least
    if arguments.table and not failed:
        write_table(arguments.table, verdicts)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
