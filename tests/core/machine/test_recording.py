"""Compares every decision on seeded runs with a recording, so that code can be moved without changing any.

Run this file as a module to record afresh.
"""

import hashlib
from dataclasses import astuple
from pathlib import Path
from unittest.mock import patch

import pytest

from prefixkv import BlockManager, Events, Transfers
from tests.core.machine.long_run import run_episode

RECORDING = Path(__file__).with_name("recording.txt")


def of_step(manager, step):
    lists = step.sequences, step.ready, step.starved, step.waiting, step.preempted
    tables = [step.block_tables(group).tolist() for group in range(step.layout.num_groups)]
    return [list(map(repr, each)) for each in lists], step.positions.tolist(), step.copies.tolist(), tables


SPIED = {
    (BlockManager, "plan"): of_step,
    (BlockManager, "stats"): lambda manager, stats: astuple(stats),
    (BlockManager, "probe"): lambda manager, probe: probe,
    (BlockManager, "explain"): lambda manager, explanation: explanation,
    (Events, "take"): lambda events, taken: taken,
    (Transfers, "take"): lambda _, taken: [(t.id, t.kind, t.keys, t.blocks.tolist(), t.tags, t.reused) for t in taken],
}


def decisions(seed):
    log = []

    def spy(method, describe):
        def call(self, *arguments, **options):
            result = method(self, *arguments, **options)
            log.append(repr(describe(self, result)))
            return result

        return call

    patches = [patch.object(*key, spy(getattr(*key), describe)) for key, describe in SPIED.items()]
    for each in patches:
        each.start()
    try:
        run_episode(seed)
    finally:
        patch.stopall()
    return log


def record(seed):
    return hashlib.sha256("".join(decisions(seed)).encode()).hexdigest()[:12]


@pytest.mark.parametrize("first", range(0, 600, 100))
def test_decisions_are_as_recorded(first):
    recorded = RECORDING.read_text().split()
    assert [seed for seed in range(first, first + 100) if record(seed) != recorded[seed]] == []


if __name__ == "__main__":
    RECORDING.write_text("".join(record(seed) + "\n" for seed in range(600)))
