"""Runs the Triton kernels under the interpreter, in a process of their own."""

import re

import numpy as np
import pytest

from tests.attention.cases import python

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(
    triton.__version__.startswith("3.6") and np.lib.NumpyVersion(np.__version__) >= "2.4.0",
    reason="Triton 3.6's interpreter cannot loop to a loaded bound with numpy 2.4",
)


@pytest.mark.parametrize(
    ("files", "selection"),
    [
        (["test_attention.py"], "any or random or size or scoring"),
        (["test_attention.py"], "not (any or random or size or scoring)"),
        (["test_write.py", "test_triton.py", "../pool/test_steps.py"], "triton"),
    ],
    ids=["shapes", "features", "writes-loads-and-pool"],
)
def test_under_the_interpreter(files, selection):
    paths = [f"tests/attention/{file}" for file in files]
    options = ["-q", "-x", "-p", "no:cacheprovider", "-k", selection]
    summary = python("-m", "pytest", *options, *paths, TRITON_INTERPRET="1", OMP_NUM_THREADS="1").splitlines()[-1]
    assert re.search(r"\d\d passed", summary) and "skipped" not in summary
