"""Runs the Triton kernels under the interpreter, in a process of their own."""

import re

import pytest

from tests.attention.cases import python

pytest.importorskip("triton")


@pytest.mark.parametrize(
    ("files", "selection"),
    [
        (["test_attention.py"], "any or random or size or scoring"),
        (["test_attention.py"], "not (any or random or size or scoring)"),
        (["test_masks.py", "test_invariance.py"], "triton"),
        (["test_write.py", "test_triton.py", "../pool/test_steps.py", "../pool/test_layers.py"], "triton"),
    ],
    ids=["shapes", "features", "masks-and-invariance", "writes-loads-and-pool"],
)
def test_under_the_interpreter(files, selection):
    paths = [f"tests/attention/{file}" for file in files]
    options = ["-q", "-x", "-p", "no:cacheprovider", "-k", selection]
    summary = python("-m", "pytest", *options, *paths, TRITON_INTERPRET="1", OMP_NUM_THREADS="1").splitlines()[-1]
    assert re.search(r"\d\d passed", summary) and "skipped" not in summary
