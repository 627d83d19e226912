"""Compiles the Triton kernels for GPUs that are not here, and reads the machine code.

This can reject a bad setting. It cannot rank good ones. `PREFIXKV_COMPILE_ALL=1` covers every row of the settings
table with 16-bit, fp8 and fp32 caches, which takes a quarter of an hour.
"""

import json
import os

import pytest

from tests.attention.cases import python

pytest.importorskip("triton")

# A processor's KiB of shared memory and its registers, the threads of a warp, and the matrix instruction for 64 rows.
CHIPS = {
    "sm_80": (163, 2**16, 32, "HMMA"),
    "sm_86": (99, 2**16, 32, "HMMA"),
    "sm_90": (227, 2**16, 32, "HGMMA"),
    "sm_100": (227, 2**16, 32, "UTCHMMA"),
    "gfx942": (64, 2**17, 64, "MFMA"),
}
POOLS = [(chip, "bfloat16", "bfloat16", "128 576 latent") for chip in ("sm_80", "sm_90", "sm_100", "gfx942")]
POOLS += [("sm_90", "bfloat16", "float8_e4m3fn", "256")]
if os.environ.get("PREFIXKV_COMPILE_ALL") == "1":
    _DTYPES = [("bfloat16", "bfloat16"), ("bfloat16", "float8_e4m3fn"), ("float32", "float32")]
    POOLS = [(chip, *dtypes, "128 256 512 576 latent") for chip in CHIPS for dtypes in _DTYPES]


def absent_gpu(*arguments):
    return json.loads(python("-m", "tests.attention.absent_gpu", *map(str, arguments)))


def faults(chip, dtype, facts):
    shared_kib, registers, warp_size, large_matrix = CHIPS[chip]
    programs = facts.get("occupancy", 1)
    checks = {
        "spills": facts["spills"],
        "narrow loads": facts["narrow_loads"] or not facts["wide_loads"],
        "shared memory": programs * facts["shared_memory"] > shared_kib * 1024,
        "registers": programs * facts["warps"] * warp_size * facts["registers"] > registers,
    }
    if "rows" in facts and dtype != "float32":
        checks["matrix units"] = not facts["matrix"] or (facts["rows"] >= 64 and facts["matrix"] != [large_matrix])
    return [name for name, is_wrong in checks.items() if is_wrong]


@pytest.mark.parametrize(("chip", "dtype", "kv_dtype", "heads"), POOLS)
def test_machine_code(chip, dtype, kv_dtype, heads):
    report = absent_gpu("inspect", chip, dtype, kv_dtype, *heads.split())
    assert list(report) == heads.split()
    assert all(sorted(kernels) == ["decode", "merge", "prefill", "shared", "write"] for kernels in report.values())
    found = [
        f"{head} {name}: {wrong} in {facts}"
        for head, kernels in report.items()
        for name, facts in kernels.items()
        if (wrong := faults(chip, dtype, facts))
    ]
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    "pool", [("sm_100", "bfloat16", "bfloat16", "latent"), ("gfx942", "float16", "float8_e4m3fn", "36")], ids="-".join
)
def test_a_thousand_shapes_need_only_the_variants_of_warmup(pool):
    assert absent_gpu("variants", *pool) == {pool[3]: {"warmed": 5, "used": 5, "new": 0, "compiles": []}}
