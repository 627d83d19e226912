"""What is particular to the `cpu` back end: threads, memory safety, compiles and the fallback."""

import ctypes
import math
import mmap
import platform
import random
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from prefixkv.attention import paged_attention, write_kv
from prefixkv.attention._cpu import abi, dispatch, threads
from prefixkv.errors import InvalidValueError
from prefixkv.pool import KVPool
from tests.attention.cases import Case, Target, assert_close, python, two_way

event = pytest.importorskip("numba.core.event")
kernels = pytest.importorskip("prefixkv.attention._cpu.kernels")
native = pytest.importorskip("prefixkv.attention._cpu.native")

CPU = Target("cpu")


@pytest.mark.parametrize("openmp", [True, False])
def test_follows_torchs_thread_count_even_at_batch_one(set_threads, monkeypatch, openmp):
    used = []
    monkeypatch.setattr(native, "run", lambda *call: (used.append(call[2]), threads.run(*call)))
    if not openmp:
        monkeypatch.setattr(threads, "_openmp", lambda: None)
    arguments, _, expected, _ = Case([(3000, 1)], 4, 1, 64).build()
    results = []
    for count in (1, 2, 5):
        set_threads(count)
        used.clear()
        results.append(paged_attention(*arguments))
        assert used[0] == count
    assert_close(results[0], expected)
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.skipif(sys.platform != "linux", reason="lists the process's threads through /proc")
def test_runs_on_torchs_threads_and_starts_none():
    script = """
import os, torch
from tests.attention.cases import Case, Target
torch.set_num_threads(3)
Case([(5, 1)]).check(Target("cpu"))
torch.randn(10**6).exp()
before = set(os.listdir("/proc/self/task"))
Case([(3000, 1)], 8, 2, 64).check(Target("cpu"))
assert set(os.listdir("/proc/self/task")) == before
"""
    python("-c", script)


def test_a_decode_does_not_depend_on_its_batch():
    (q, k, v, tables, starts, lengths), _, _, _ = Case([(1300, 1), (700, 30), (90, 1)]).build()
    alone = paged_attention(q[:1], k, v, tables[:1], starts[:2], lengths[:1])
    assert torch.equal(alone, paged_attention(q, k, v, tables, starts, lengths)[:1])


def test_calls_from_several_threads_do_not_mix():
    (q, *rest), _, _, _ = Case([(900, 1), (300, 20)]).build()
    queries = [q * factor for factor in range(1, 5)] * 10
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda query: paged_attention(query, *rest), queries))
    for query, result in zip(queries, results):
        assert torch.equal(result, paged_attention(query, *rest))


def test_tables_changed_in_place_are_noticed():
    arguments, _, _, _ = Case([(40, 1)]).build()
    first = paged_attention(*arguments)
    arguments[5].numpy()[0] = 20
    second = paged_attention(*arguments)
    assert not torch.allclose(first, second)
    assert_close(second, paged_attention(*arguments, backend="reference"))


def fenced(size, at_end):
    """`size` bytes right beside a page that cannot be touched, so that a stray access ends the process."""
    page = mmap.PAGESIZE
    inner = -(-size // page) * page
    memory = torch.frombuffer(mmap.mmap(-1, inner + 2 * page), dtype=torch.uint8)
    for fence in (0, page + inner):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + fence), ctypes.c_size_t(page), 0) == 0
    return memory[page + at_end * (inner - size) :][:size]


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
def test_stays_inside_its_tensors_whatever_the_tables_hold(monkeypatch):
    rng, kept, outcomes = random.Random(0), [], []

    def tensor(*shape, dtype):
        return fenced(math.prod(shape) * dtype.itemsize, rng.random() < 0.7).view(dtype).view(shape).fill_(1)

    def reserve(size):
        kept[:] = [fenced(size, at_end=True)]
        return kept[0].data_ptr()

    def number(limit):
        return rng.choice([-1, limit, 2**31 - 1, -(2**31)]) if rng.random() < 0.02 else rng.randrange(limit)

    monkeypatch.setattr(native._workspace, "reserve", reserve)
    for _ in range(300):
        size, heads = rng.choice([1, 5, 60]), rng.randint(1, 9)
        dim, v_dim = (abi.CHUNK + rng.randint(0, 54) for _ in range(2))
        kv_dtype, tokens = rng.choice([torch.float32, torch.bfloat16]), rng.choice([2, 30])
        dtype = rng.choice([torch.float32, kv_dtype])
        caches = [tensor(2, size, 1, d, dtype=kv_dtype) for d in (dim, v_dim)]
        q, out = (tensor(tokens, heads, d, dtype=dtype) for d in (dim, v_dim))
        k, v = (tensor(tokens, 1, d, dtype=kv_dtype) for d in (dim, v_dim))
        tables = torch.tensor([[number(2) for _ in range(12)] for _ in range(2)])
        starts = torch.tensor([0, *sorted(number(tokens + 1) for _ in range(2))])
        lengths = torch.tensor([number(12 * size + 1) for _ in range(2)])
        shared = torch.tensor([[size * number(3) % 2**31, number(2), rank, number(3)] for rank in range(2)]).int()
        options = rng.choice([{}, {}, {"window": 7}, {"chunk": 50}, {"shared_prefixes": shared}])
        if rng.random() < 0.3:
            options["visible_until"] = torch.tensor([number(int(lengths.min().clamp(min=0)) + 1) for _ in q])
        options["batch_invariant"] = rng.random() < 0.2
        try:
            write_kv(k, v, *caches, torch.tensor([number(2 * size) if i < 4 else -1 for i in range(tokens)]))
            paged_attention(q, *caches, tables, starts, lengths, out=out, **options)
        except InvalidValueError:
            outcomes.append("refused")
        else:
            outcomes.append("ran")
            assert (((out - 1).abs() < 1e-5) | (out == 0)).all()
    assert outcomes.count("ran") > 60 and outcomes.count("refused") > 60


def test_nothing_compiles_after_warmup(monkeypatch):
    """Counts the entry points that are built, be it from the disk cache, and whatever else Numba compiles."""
    built, build = [], kernels._compile
    monkeypatch.setattr(kernels, "_compile", lambda entry, name: (built.append(name), build(entry, name))[1])
    for kernel in (kernels.attend_kernel, kernels.merge_kernel, kernels.write_kernel):
        monkeypatch.setattr(kernels, kernel.__name__, kernels.cache(kernel.__wrapped__))
    KVPool(num_layers=1, num_kv_heads=2, head_dim=32, num_blocks=1).warmup()
    assert sorted(built) == ["attend_float32", "merge", "write"]

    rng = random.Random(0)
    with event.install_recorder("numba:compiler_lock") as recorder:
        for batch in [1, 2, 16, 17] * 10:
            sequences = [(rng.randint(20, 80), rng.choice([1, 1, 2, 16, 20])) for _ in range(batch)]
            options = {"window": rng.choice([None, 9]), "softcap": rng.choice([None, 3.0]), "sinks": batch == 2}
            options |= {"chunk": rng.choice([None, 24]), "ends": rng.choice([None, two_way(10, 30)])}
            options["batch_invariant"] = rng.random() < 0.3
            (q, *caches, tables, starts, lengths), options, _, _ = Case(sequences, 2 * batch, **options).build()
            write_kv(q[:, :2], q[:, :2], *caches, torch.arange(len(q)))
            paged_attention(q, *caches, tables, starts, lengths, **options)
    assert len(built) == 3 and not recorder.buffer


def with_lanes(lanes):
    """A script's first lines. LLVM compiles vectors of any width for any processor."""
    return f"""
import sys, torch
torch.backends.cpu.get_cpu_capability = lambda: {"AVX512" if lanes == 16 else "AVX2"!r}
from {abi.__name__} import LANES
assert LANES == {lanes}
"""


def test_vectors_of_the_other_width_are_right_too():
    options = ["-q", "-x", "-p", "no:cacheprovider", "-k", "(numba and not torch) or stays_inside"]
    files = [f"tests/attention/test_{name}.py" for name in ("attention", "masks", "invariance", "cpu")]
    script = with_lanes(8 if abi.LANES == 16 else 16) + "import pytest; sys.exit(pytest.main(sys.argv[1:]))"
    python("-c", script, *options, *files)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for another x86 processor")
def test_the_bf16_dot_instruction_is_used_where_the_processor_has_it(tmp_path):
    script = """
from prefixkv.attention._cpu import kernels, native
print(kernels.attend_kernel(torch.bfloat16, native.MULTIPLIES_PAIRS)._library.get_asm_str().count("vdpbf16ps"))
"""
    features = "+avx512f,+avx512bw,+avx512vl,+avx512dq,+avx512bf16,+fma,+f16c"
    zen_4 = {"NUMBA_CPU_NAME": "znver4", "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": str(tmp_path)}
    assert int(python("-c", with_lanes(16) + script, **zen_4)) > 100


def test_a_second_process_loads_the_kernels_from_disk():
    Case([(5, 1)]).check(CPU)
    script = """
import torch
from prefixkv.attention._cpu import kernels
print(kernels.attend_kernel(torch.float32).cache_hits, kernels.merge_kernel().cache_hits)
"""
    assert python("-c", script).split() == ["1", "1"]


def test_without_numba_it_falls_back_and_says_so_once(monkeypatch):
    monkeypatch.setitem(sys.modules, "numba", None)
    monkeypatch.setattr(dispatch, "_native", dispatch.cache(dispatch._native.__wrapped__))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        Case([(40, 1), (30, 9)]).check(CPU)
        Case([(41, 1)]).check(CPU)
    assert [str(warning.message).count("'cpu' extra") for warning in caught] == [1]
