import os
import subprocess
import sys
from pathlib import Path


def test_two_ranks_equal_one_process_and_load_only_what_both_have():
    script = Path(__file__).parents[2] / "examples" / "tensor_parallel.py"
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=600, env=environment)
    assert done.returncode == 0, done.stderr
    assert [line for line in done.stdout.splitlines() if "hits" in line] == [
        "cold start: hits [0, 96, 96, 96], equal to one process: True",
        "restart: hits [112, 112, 112, 112], equal to one process: True",
        "restart with rank 1's store lost: hits [0, 96, 96, 96], equal to one process: True",
    ]
