"""What only Triton's interpreter can show. `test_interpreter.py` runs this file."""

import collections

import numpy as np
import pytest
import torch

from prefixkv.attention import paged_attention, write_kv
from prefixkv.attention._triton import launch, settings
from prefixkv.attention.backend import Cache, Scoring, Tables
from tests.attention.cases import Case, Target, assert_close, nan_caches

TRITON = Target("triton")


@pytest.fixture
def count_reads(monkeypatch):
    """Runs a case, and gives the number of times that each element of K and of V was loaded."""
    from triton.runtime.interpreter import InterpreterBuilder

    addresses, load = [], InterpreterBuilder.create_masked_load

    def counting(self, pointers, mask, *rest, **options):
        addresses.append(pointers.data[np.broadcast_to(mask.data, pointers.data.shape)].astype(np.int64))
        return load(self, pointers, mask, *rest, **options)

    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", counting)

    def run(case, **changes):
        arguments, options, expected, _ = case.build()
        addresses.clear()
        assert_close(paged_attention(*arguments, **options | changes, backend="triton"), expected)
        read, counts = np.concatenate(addresses), []
        for cache in arguments[1:3]:
            elements = (read - cache.data_ptr()) // cache.element_size()
            counts.append(np.bincount(elements[(elements >= 0) & (elements < cache.numel())], minlength=cache.numel()))
        return np.stack(counts), torch.stack(arguments[1:3]).isfinite().flatten(1).numpy()

    return run


def test_eight_sequences_read_their_shared_prefix_once(count_reads):
    sequences = [(256 + 3 * i + 1, 1) for i in range(8)]
    case = Case(sequences, 8, 2, dtype=torch.float16, prefixes=dict.fromkeys(range(1, 8), (0, 16)))
    counts, written = count_reads(case)
    assert (counts == written).all()
    counts, _ = count_reads(case, shared_prefixes=None)
    assert (counts == 8).sum() == 2 * 256 * 2 * 32


@pytest.mark.parametrize("window", [None, 70])
def test_decode_reads_each_visible_element_once_for_all_query_heads(count_reads, window):
    counts, written = count_reads(Case([(600, 1)], 8, 1, window=window))
    assert (counts == written).all()


def test_prefill_reads_each_key_once_per_128_rows(count_reads):
    counts, _ = count_reads(Case([(100, 64)], 4, 1, dtype=torch.float16))
    assert counts.max() == 2


def test_a_long_context_at_batch_one_occupies_every_processor(monkeypatch):
    monkeypatch.setattr(settings, "chip", lambda device: settings.Chip("sm_90", 132, False))
    cache = Cache(*nan_caches(1, 16, 8, 128, 128, torch.float16), 1.0, 1.0)
    for tokens in (1, 20):
        tables = Tables(torch.zeros(1, 2048), torch.zeros(2), torch.zeros(1))
        passes = launch.Attend(tables, cache, tokens, None)._passes(
            settings.chip(None).tiles(torch.float16, 128), 4, cache
        )
        assert passes[-1].splits * 8 >= 132


@pytest.mark.parametrize("architecture", ["sm_80", "sm_86", "sm_100", "gfx942"])
def test_the_settings_of_other_chips(monkeypatch, architecture):
    monkeypatch.setattr(settings, "chip", lambda device: settings.Chip(architecture, 1, False))
    Case([(70, 1), (80, 1), (90, 40)], 4, 1, prefixes={1: (0, 4)}).check(TRITON)


@pytest.mark.parametrize("kv_dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_the_arithmetic_that_a_gpu_runs(monkeypatch, kv_dtype):
    """bf16 products and the hardware's fp8, which the back end avoids here, on an interpreter mended to do them."""
    import triton.language as tl
    from triton.runtime import interpreter

    dtypes = {tl.float32: torch.float32, tl.float16: torch.float16, tl.bfloat16: torch.bfloat16}
    dtypes[tl.float8e4nv] = torch.float8_e4m3fn
    dot, seen = interpreter.InterpreterBuilder.create_dot, collections.Counter()

    def convert(data, source, target, rounding):
        seen[source] += 1
        converted = torch.from_numpy(data.copy()).view(dtypes[source]).to(dtypes[target])
        return converted.view({8: torch.uint8, 16: torch.int16, 32: torch.int32}[target.primitive_bitwidth]).numpy()

    def widening_dot(self, a, b, *rest):
        assert a.dtype == b.dtype == tl.bfloat16
        return dot(self, self.cast_impl(a, tl.float32), self.cast_impl(b, tl.float32), *rest)

    monkeypatch.setattr(interpreter, "_convert_float", convert)
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", widening_dot)
    monkeypatch.setitem(launch._DTYPES, torch.bfloat16, tl.bfloat16)
    monkeypatch.setattr(settings, "chip", lambda device: settings.Chip("sm_90", 2, True))
    Case([(300, 1), (50, 20)], 4, 1, dtype=torch.bfloat16, kv_dtype=kv_dtype, k_scale=0.5).check(TRITON)
    assert bool(seen[tl.float8e4nv]) == (kv_dtype == torch.float8_e4m3fn)


def test_a_slot_past_the_cache_is_skipped():
    memory, ones = torch.zeros(2, 3, 4, 1, 32), torch.ones(2, 1, 32)
    write_kv(ones, ones, memory[0, :2], memory[1, :2], torch.tensor([7, 8]), backend="triton")
    assert memory.sum() == 2 * 32 and memory[:, 1, 3].all()


def test_the_host_never_reads_a_tensor(monkeypatch):
    """Meta tensors have no values, so anything that would make a GPU's host wait raises here."""
    launched = []

    class Recorder:
        def __getitem__(self, grid):
            return lambda *arguments, **options: launched.append(grid)

    for name in ("write", "attend", "merge"):
        monkeypatch.setattr(launch.kernels, name, Recorder())
    monkeypatch.setattr(launch, "_current", lambda device: launch.nullcontext())
    arguments, options, _, _ = Case([(600, 1), (610, 1), (40, 20)], sinks=True, prefixes={1: (0, 30)}).build()
    shared = torch.tensor(options["shared_prefixes"].table)
    q, k, v, *tables, sinks = (x.to("meta") for x in (*arguments, shared, options["sinks"]))
    cache = Cache(k, v, 1.0, 1.0)
    launch.Write(tables[0][:, 0], cache)(q[:3, :2], q[:3, :2], cache)
    launch.Attend(Tables(*tables), cache, len(q), None)(q, cache, Scoring(1.0, None, sinks), torch.empty_like(q), None)
    assert len(launched) == 5
