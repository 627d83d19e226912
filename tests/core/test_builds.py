"""The compiled and the uncompiled build must be told apart by their speed alone."""

import copy
import inspect
import json
import os
import pickle
import subprocess
import sys
import weakref
import zipfile
from dataclasses import dataclass, replace
from fractions import Fraction
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

import prefixkv
from prefixkv import (
    COMPILED,
    Adapter,
    BlockManager,
    EvictionPolicy,
    GroupKind,
    InvalidTypeError,
    Media,
    Prompt,
    StateError,
    Step,
)
from prefixkv.core.arrays import loops
from prefixkv.core.cache import tree
from tests.core.helpers import hit, ids, make, press, run, start, warm
from tests.core.machine.decisions import SEEDS, decisions
from tests.core.machine.long_run import loops_up_to

ROOT = Path(__file__).parents[2]
PROMPT = Prompt([1, 2, 3], adapter=Adapter("a", 1), media=[Media(1, 1, "m")], salt="s")
PROMPT_AS_RELEASED = (
    "80049564010000000000008c1b7072656669786b762e636f72652e76616c7565732e70726f6d7074948c0650726f6d70749493942981944e"
    "7d948c085f636f6e74656e74948c1c7072656669786b762e636f72652e76616c7565732e636f6e74656e74948c07436f6e74656e74949394"
    "2981944e7d94288c066f6666736574944b008c0573636f70659468068c0553636f706594939428431e730100000000000000616901000000"
    "000000000173010000000000000073948c0161944b018c017394749481948c057370616e739468068c045370616e949394284b014b028c01"
    "6d94894324ffffffffd54681df218684c22c910d1efd4b0d61581da33ec2b307591a67cfc9f2874613947494819485948c06746f6b656e73"
    "948c056172726179948c145f61727261795f7265636f6e7374727563746f72949394288c056172726179948c0561727261799493948c0149"
    "944b06430c010000000200000003000000947494529475869462738694622e"
)


def uncompiled(*arguments, **options):
    environment = {**os.environ, "PYTHONPATH": str(ROOT / "src")}
    return subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=environment, stdout=subprocess.PIPE, **options)


def test_it_says_which_build_runs():
    assert {module.__file__.endswith(tuple(EXTENSION_SUFFIXES)) for module in (loops, tree)} == {COMPILED}


@pytest.mark.compiled
def test_both_builds_make_the_same_decisions():
    with uncompiled("-m", "tests.core.machine.decisions") as other:
        ours = list(map(decisions, SEEDS))
        assert json.load(other.stdout) == {"compiled": False, "decisions": ours}
    assert len(set(ours)) == len(SEEDS)


def test_the_loops_and_numpy_make_the_same_decisions():
    def decide(few):
        with loops_up_to(few):
            return [decisions(seed) for seed in SEEDS[:24] if seed % 3]  # The others set these limits themselves.

    assert decide(0) == decide(sys.maxsize)


@pytest.mark.compiled
@pytest.mark.parametrize(("script", "cause"), [("", "No such file"), ("echo 'fatal error: Python.h' >&2", "Python.h")])
def test_without_a_compiler_or_headers_the_wheel_is_plain_python_and_the_build_says_why(tmp_path, script, cause):
    compiler = tmp_path / "cc"
    if script:
        compiler.write_text(f"#!/bin/sh\n{script}\nexit 1\n")
        compiler.chmod(0o755)
    command = [sys.executable, "-m", "pip", "wheel", "--verbose", "--no-deps", "--wheel-dir", tmp_path, ROOT]
    environment = {**os.environ, "CC": str(compiler), "PREFIXKV_COMPILE": ""}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, start_new_session=True)
    [warning] = [line for line in (done.stdout + done.stderr).splitlines() if "installed as plain Python" in line]
    assert not done.returncode and cause in warning
    [wheel] = tmp_path.glob("prefixkv-*-py3-none-any.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert "prefixkv/core/cache/tree.py" in names and not [name for name in names if name.endswith(".so")]


def test_a_prompt_pickles_between_builds_and_releases():
    assert pickle.loads(bytes.fromhex(PROMPT_AS_RELEASED)) == copy.deepcopy(PROMPT) == PROMPT
    code = "import pickle, sys; sys.stdout.buffer.write(pickle.dumps(pickle.load(sys.stdin.buffer)))"
    with uncompiled("-c", code, stdin=subprocess.PIPE) as other:
        back = pickle.loads(other.communicate(pickle.dumps(PROMPT))[0])
    manager = make(partial_hits=True)
    warm(manager, PROMPT)
    assert (back, hit(manager, back), hit(manager, [1, 2, 3])) == (PROMPT, 2, 0)


@pytest.mark.parametrize("name", [name for name in prefixkv.__all__ if inspect.isclass(getattr(prefixkv, name))])
def test_a_public_class_can_be_subclassed_and_inspected(name):
    cls = getattr(prefixkv, name)
    assert type("Own", (cls,), {}).__mro__[1] is cls
    assert f"class {name}" in inspect.getsource(cls)


def test_a_subclass_and_a_patch_take_effect():
    class Counting(BlockManager):
        num_plans = 0

        def plan(self, sequences, **options):
            self.num_plans += 1
            return super().plan(sequences, **options)

    manager = Counting(8, 4)
    with patch.object(Step, "commit", autospec=True, side_effect=Step.commit) as commit:
        assert [warm(manager, ids(1, 9)), warm(manager, ids(1, 9))] == [0, 8]
    assert manager.num_plans == commit.call_count == 2 and weakref.ref(manager)() is manager


class Newest(EvictionPolicy):
    def __init__(self):
        self.runs, self.names = [], []

    def admit(self, request):
        self.names += request.hashes(np.array([4, 8]), np.int64(0), np.uint64(7))

    def add(self, run, request):
        run.note = {"offset": run.offset, "is_leaf": run.is_leaf}
        self.runs.append(run)

    def remove(self, run):
        self.runs.remove(run)

    def victim(self):
        return self.runs[-1]


def test_a_policy_of_the_hosts_own_is_pickled_and_obeyed(caplog):
    manager = make(6, eviction=(policy := pickle.loads(pickle.dumps(Newest()))))
    warm(manager, ids(1, 9)), warm(manager, ids(11, 19)), press(manager, 4)
    assert [manager.probe(each).num_cached for each in (ids(1, 9), ids(11, 19))] == [8, 0]
    assert len(set(policy.names)) == 4 and policy.runs[0].note == {"offset": 0, "is_leaf": True} and not caplog.records
    with pytest.raises(StateError, match="belongs to its manager"):
        pickle.dumps(policy.runs[0])


@dataclass(frozen=True)
class NumpyWindow(GroupKind):
    name, key_field = "numpy", 6

    def __eq__(self, other):
        return np.bool_(type(other) is type(self))

    def first_position(self, query):
        return np.maximum(query - 5, 0)

    def first_query_from(self, position):
        return np.int64(position + 5)


def test_a_kind_that_lists_its_peaks_in_no_range_is_refused_at_once():
    class Listing(NumpyWindow):
        def peak_queries(self, length):
            return []

    with pytest.raises(InvalidTypeError, match="peak_queries"):
        make(groups=[Listing()])


def test_numbers_that_are_not_pythons_own_are_taken():
    manager = BlockManager(np.int64(12), np.int32(4), groups=[NumpyWindow()], clock=lambda: Fraction(1, 2))
    lease = manager.retain(ids(1, 9), priority=np.int8(2), ttl=np.float32(3))
    with manager.open(np.arange(1, 18), max_cached=np.int64(9), resume_at=np.array([8])) as seq:
        for _ in range(20):
            with manager.plan([seq], max_tokens=2**62, counts=np.array([40]), lookahead=np.int64(1)) as step:
                step.accept(np.zeros(1, np.int8), [np.int64(7)], [[np.int32(8)]])
        assert seq.num_blocks <= 3
    press(manager, 6)
    assert lease.active and [hit(manager, ids(1, 9)), hit(manager, ids(2, 10))] == [8, 0]


def test_a_layout_whose_arrays_the_host_replaced_gives_its_slots_or_an_error():
    manager = make()
    with start(manager, ids(1, 3)) as first, manager.open(ids(11, 16)) as second:
        first.append(4)
        layout = run(manager, first, second).layout
    strided = np.repeat(layout.positions, 2).astype(np.int32)[::2]
    own = replace(layout, positions=strided, query_start=layout.query_start.astype(np.int64))
    assert own.slots().tolist() == layout.slots().tolist()
    tree_positions = np.array([3, 0, 1, 1, 4, 4, 5])
    assert replace(layout, positions=tree_positions).slots().tolist() == layout.slots()[[0, 1, 2, 2, 5, 5, 6]].tolist()
    with pytest.raises(ValueError, match="broadcast"):
        replace(layout, positions=np.append(layout.positions, 0)).slots()
    with pytest.raises(IndexError):
        replace(layout, positions=layout.positions + 100).slots()
