"""Proves the kernels on a real GPU, in at most 8 minutes and with no network.

    python benchmarks/gpu.py                  # the tests, `Engine`, the benchmarks, then a search for tile settings
    python benchmarks/gpu.py --only kernels
    python benchmarks/gpu.py --toy            # the same code on the CPU, to check that it runs

Each stage has its own process and its own time limit, so one that hangs or crashes does not cost the others. The
exit status is 0 only if all of them pass.
"""

from __future__ import annotations

import argparse
import atexit
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LIMITS = {"tests": 160, "demo": 70, "cost": 20, "kernels": 130, "tune": 85}  # seconds
MODULES = {"demo": "gpu_demo", "cost": "layer_cost", "kernels": "gpu_kernels", "tune": "gpu_tune"}


def environment(interpret: bool) -> dict[str, str]:
    paths = [str(ROOT / "src"), *filter(None, [os.environ.get("PYTHONPATH")])]
    settings = {"PYTHONPATH": os.pathsep.join(paths), "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    return os.environ | settings | {"TRITON_INTERPRET": str(int(interpret))}


def start(command: list[str], **options: object) -> subprocess.Popen[bytes]:
    """In a process group of its own, so that its workers end with it."""
    process = subprocess.Popen(command, start_new_session=True, **options)
    atexit.register(stop, process)
    return process


def stop(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def finish(process: subprocess.Popen[bytes], deadline: float) -> bool:
    try:
        return process.wait(max(0.0, deadline - time.monotonic())) == 0
    except subprocess.TimeoutExpired:
        stop(process)
        print("stopped at the time limit")
        return False


def tests(toy: bool, deadline: float) -> bool:
    """Most of the time goes to compiling a kernel for each odd shape, so the tests are dealt to every core."""
    pytest = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short"]
    paths = (
        ["tests/attention/test_write.py", "-k", "fp8"]
        if toy
        else ["tests/attention", "tests/pool", "tests/tiers/test_streams.py", "-k", "gpu or cuda"]
    )
    options = {"cwd": ROOT, "env": environment(toy) | {"OMP_NUM_THREADS": "1"}}
    listing = subprocess.run([*pytest, "--collect-only", *paths], capture_output=True, text=True, **options)
    names = [line for line in listing.stdout.splitlines() if "::" in line]
    if listing.returncode or not names:
        print(listing.stdout[-4000:], listing.stderr[-4000:])
        return False
    cores = len(os.sched_getaffinity(0))
    workers, shards = min(cores, 16, len(names)), []
    for i in range(workers):
        log = tempfile.TemporaryFile("w+")  # noqa: SIM115  (closed below)
        shards.append((start([*pytest, *names[i::workers]], stdout=log, stderr=log, **options), log))
    results = []
    for process, log in shards:
        results.append(finish(process, deadline))
        with log:
            log.seek(0)
            print(*log.read().splitlines()[-1 if results[-1] else -60 :], sep="\n")
    return all(results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=list(LIMITS), default=list(LIMITS))
    parser.add_argument("--toy", action="store_true", help="tiny sizes on the CPU, with Triton's interpreter")
    args = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    if not args.toy:
        import torch

        if not torch.cuda.is_available():
            sys.exit("torch sees no GPU. To check this script on the CPU, pass --toy.")

    failed, deadline = [], time.monotonic()
    for stage in args.only:
        print(f"\n## {stage}\n")
        began, deadline = time.monotonic(), deadline + LIMITS[stage]  # what a stage leaves goes to the next
        if stage == "tests":
            passed = tests(args.toy, deadline)
        else:
            command = [sys.executable, "-m", f"benchmarks.{MODULES[stage]}", *["--toy"] * args.toy]
            variables = environment(args.toy and stage != "cost")
            variables["STAGE_DEADLINE"] = str(time.time() + deadline - began)
            passed = finish(start(command, cwd=ROOT, env=variables), deadline)
        print(f"\n{stage} {'passed' if passed else 'FAILED'} in {time.monotonic() - began:.0f} s")
        failed += [] if passed else [stage]
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
