"""The `target` fixture: every way in which this process can run attention.

Triton's interpreter is a switch for the whole process. So `test_interpreter.py` starts a second pytest with it on,
and in that one the only target is Triton.
"""

import math

import numpy as np
import pytest
import torch

from prefixkv.attention import backend
from prefixkv.attention._cpu import dispatch
from tests.attention.cases import INTERPRETED, Target

collect_ignore = [] if INTERPRETED else ["test_triton.py"]

_NAMES = ["triton"] if INTERPRETED else ["reference", "numba", "numba-pairs", "numba+torch", "torch"]
if torch.cuda.is_available() and not INTERPRETED:
    _NAMES.append("triton-gpu")


@pytest.fixture(autouse=True)
def _forget_schedules():
    """Tests change how the CPU back end routes a step, which a remembered schedule would hide."""
    backend._recent.clear()
    yield
    backend._recent.clear()


@pytest.fixture(autouse=INTERPRETED)
def _patch_triton_once(monkeypatch):
    """The interpreter patches all of Triton's language again at each call in a kernel, which takes most of its time."""
    from triton.runtime import interpreter

    patched, launch = set(), interpreter.GridExecutor.__call__

    def call(function, *arguments, **options):
        if function.fn.__module__ not in patched:
            patched.add(function.fn.__module__)
            interpreter._patch_lang(function.fn)
        return function.rewrite()(*arguments, **options)

    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", call)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", lambda *a, **k: (patched.clear(), launch(*a, **k))[1])


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(autouse=INTERPRETED)
def _multiply_all_rows_alike(monkeypatch):
    """As a GPU does. The interpreter's BLAS can give two equal rows of one product different bits."""
    monkeypatch.setattr(np, "matmul", lambda a, b, dtype: np.einsum("ik,kj->ij", a.astype(dtype), b.astype(dtype)))


@pytest.fixture(params=_NAMES)
def target(request, monkeypatch):
    name = request.param
    if name == "torch":
        monkeypatch.setattr(dispatch, "_native", lambda: None)
    if name in ("numba", "numba-pairs"):  # a processor without bf16 dot instructions imitates them
        monkeypatch.setattr(pytest.importorskip("prefixkv.attention._cpu.native"), "MULTIPLIES_PAIRS", name != "numba")
    monkeypatch.setattr(dispatch, "LONG_PREFILL", 2 if name == "numba+torch" else math.inf)
    if name == "triton-gpu":
        return Target("triton", "cuda")
    return Target(name if name in ("reference", "triton") else "cpu")
