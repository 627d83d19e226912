import os
import subprocess
import sys
from pathlib import Path


def output_of(name):
    script = Path(__file__).parents[2] / "examples" / name
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=600, env=environment)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_two_ranks_equal_one_process_and_load_only_what_both_have():
    assert [line for line in output_of("tensor_parallel.py") if "hits" in line] == [
        "cold start: hits [0, 96, 96, 96], equal to one process: True",
        "restart: hits [112, 112, 112, 112], equal to one process: True",
        "restart with rank 1's store lost: hits [0, 96, 96, 96], equal to one process: True",
    ]


def test_split_prefill_and_decode_equal_one_process_whatever_arrives():
    assert [line for line in output_of("split.py") if line.startswith(("request", "equal"))] == [
        "request 0: hit 0, received 159, left to compute 1",
        "request 1: hit 96, received 32, left to compute 33",
        "request 2: hit 96, received 0, left to compute 66",
        "request 3: hit 96, received 66, left to compute 1",
        "equal to one process: True",
    ]
