"""Runs vLLM's own scheduler tests with its manager and with ours, and counts those that pass with both.

    python examples/vllm_scheduler/run_tests.py

They come from vLLM's source distribution, which is unpacked into the environment the first time.
"""

import contextlib
import hashlib
import io
import os
import sys
import tarfile
import urllib.request
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

RELEASE = "vllm-0.35.0"
FOLDER = "64/c3/9929190a0ccfb44c3f70183decc1d10a1189b0b9547aa347b6a79479a5c1"
URL = f"https://files.pythonhosted.org/packages/{FOLDER}/{RELEASE}.tar.gz"
SHA256 = "758a8282ddf63ef398bed8a94f4721f7030c97b87a9224ff3fae7039d83a538a"
SOURCE = Path(sys.prefix, RELEASE)
FILES, MUST_PASS = ("test_scheduler.py", "test_async_scheduler.py"), 255


def fetch():
    with urllib.request.urlopen(URL) as response:
        data = response.read()
    if hashlib.sha256(data).hexdigest() != SHA256:
        sys.exit(f"{URL} is not the file that was released")
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        tests = [member for member in archive if member.name.startswith(f"{RELEASE}/tests/")]
        archive.extractall(SOURCE.parent, tests, filter="data")


class Outcomes(dict):
    """A pytest plugin, which keeps the last line of each test's error, or `None`."""

    __hash__ = object.__hash__

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            crash = getattr(report.longrepr, "reprcrash", None)
            self[report.nodeid] = None if report.passed else crash.message.splitlines()[0] if crash else "not run"


def run(uses_ours):
    import offline
    import pytest

    if uses_ours:
        import manager

        manager.install()
    os.chdir(offline.DIRECTORY.name)  # Some tests write files.
    sys.path.insert(0, str(SOURCE))
    paths, outcomes = [str(SOURCE / "tests/v1/core" / name) for name in FILES], Outcomes()
    with contextlib.redirect_stdout(io.StringIO()):
        pytest.main(
            ["--noconftest", "-p", "no:cacheprovider", "--tb=line", "--rootdir", str(SOURCE), *paths], [outcomes]
        )
    return dict(outcomes)


def main():
    if not SOURCE.exists():
        fetch()
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        theirs, ours = [future.result() for future in [pool.submit(run, each) for each in (False, True)]]
    runnable = [name for name, error in theirs.items() if error is None]
    failed = [name for name in runnable if ours[name]]
    for name in failed:
        print(f"{name.partition('::')[2]}: {ours[name][:100]}")
    num_passed = len(runnable) - len(failed)
    print(
        f"Of {len(theirs)} tests, {len(runnable)} pass here with vLLM's manager, and {num_passed} of those with ours."
    )
    sys.exit(0 if num_passed >= MUST_PASS else f"FAILED: at least {MUST_PASS} must pass")


if __name__ == "__main__":
    main()
