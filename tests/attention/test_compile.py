"""Compiles the Triton kernels for GPUs that are not here, and reads the machine code.

This can reject a bad setting. It cannot rank good ones. `PREFIXKV_COMPILE_ALL=1` covers every row of the settings
table with 16-bit, fp8 and fp32 caches, which takes several minutes.
"""

import json
import os

import pytest

from tests.attention.cases import python

pytest.importorskip("triton")

# The most shared memory that one program may have, in KiB, and the matrix instructions of the large tiles.
CHIPS = {
    "sm_80": (163, "HMMA"),
    "sm_86": (99, "HMMA"),
    "sm_90": (227, "HGMMA"),
    "sm_100": (227, "UTCHMMA"),
    "gfx942": (64, "MFMA"),
}
POOLS = [(chip, "bfloat16", "bfloat16", 128) for chip in ("sm_80", "sm_90", "sm_100", "gfx942")]
POOLS += [("sm_90", "float16", "float8_e4m3fn", 256)]
if os.environ.get("PREFIXKV_COMPILE_ALL") == "1":
    _DTYPES = [("bfloat16", "bfloat16"), ("float16", "float8_e4m3fn"), ("float32", "float32")]
    POOLS = [(chip, *dtypes, dim) for chip in CHIPS for dtypes in _DTYPES for dim in (128, 256)]


def absent_gpu(*arguments):
    return json.loads(python("-m", "tests.attention.absent_gpu", *map(str, arguments)))


@pytest.mark.parametrize(("chip", "dtype", "kv_dtype", "dim"), POOLS)
def test_machine_code(chip, dtype, kv_dtype, dim):
    kernels = absent_gpu("inspect", chip, dtype, kv_dtype, dim)
    limit, matrix = CHIPS[chip]
    assert sorted(kernels) == ["decode", "merge", "prefill", "shared", "write"]
    for name, facts in kernels.items():
        assert facts["spills"] == 0, name
        assert facts["wide_loads"] and not facts["narrow_loads"], name
        assert facts["shared_memory"] <= limit * 1024, name
    assert kernels["decode"]["matrix"]
    for name in ("prefill", "shared"):
        assert kernels[name]["matrix"] == [matrix] or (dtype == "float32" and kernels[name]["matrix"]), name


@pytest.mark.parametrize(
    "pool",
    [
        ("sm_90", "bfloat16", "bfloat16", 128),
        ("gfx942", "float16", "float8_e4m3fn", 36, 3 * 2**30),  # over 2 GiB, which AMD compiles for separately
    ],
    ids=lambda pool: pool[0],
)
def test_a_thousand_shapes_need_only_the_variants_of_warmup(pool):
    assert absent_gpu("variants", *pool) == {"warmed": 5, "used": 5, "new": []}
