"""What only Triton's interpreter can show. `test_interpreter.py` runs this file."""

import collections

import numpy as np
import pytest
import torch

from prefixkv.attention import paged_attention, write_kv
from prefixkv.attention._triton import arguments, launch, settings, variants
from prefixkv.attention.backend import Cache, Queries, Scoring, Tables
from prefixkv.attention.mask import Mask
from tests.attention.cases import Case, Target, assert_close

TRITON = Target("triton")


@pytest.fixture
def loads(monkeypatch):
    """Runs a case. Gives its caches, and for each program of each launch the addresses that it loaded."""
    from triton.runtime.interpreter import InterpreterBuilder

    programs, load, start = [], InterpreterBuilder.create_masked_load, InterpreterBuilder.set_grid_idx

    def counting(self, pointers, mask, *rest, **options):
        programs[-1].append(pointers.data[np.broadcast_to(mask.data, pointers.data.shape)].astype(np.int64))
        return load(self, pointers, mask, *rest, **options)

    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", counting)
    monkeypatch.setattr(InterpreterBuilder, "set_grid_idx", lambda *call: (programs.append([]), start(*call)))

    def run(case, **changes):
        inputs, options, expected, _ = case.build()
        programs.clear()
        assert_close(paged_attention(*inputs, **options | changes, backend="triton"), expected)
        return inputs[1:3], [np.concatenate(addresses) for addresses in programs]

    return run


def elements_of(cache, addresses):
    elements = (addresses - cache.data_ptr()) // cache.element_size()
    return elements[(elements >= 0) & (elements < cache.numel())]


@pytest.fixture
def count_reads(loads):
    """Gives the number of times that each element of the caches was loaded, and whether it holds a value."""

    def run(case, **changes):
        caches, programs = loads(case, **changes)
        caches = caches[:1] if case.layout == "latent" else caches
        counts = [np.bincount(elements_of(x, np.concatenate(programs)), minlength=x.numel()) for x in caches]
        return np.stack(counts), torch.stack(caches).isfinite().flatten(1).numpy()

    return run


def test_eight_sequences_read_their_shared_prefix_once(count_reads):
    sequences = [(256 + 3 * i + 1, 1) for i in range(8)]
    case = Case(sequences, 8, 2, dtype=torch.float16, prefixes=dict.fromkeys(range(1, 8), (0, 16)))
    counts, written = count_reads(case)
    assert (counts == written).all()
    counts, _ = count_reads(case, shared_prefixes=None)
    assert (counts == 8).sum() == 2 * 256 * 2 * 32


@pytest.mark.parametrize("mask", [{}, {"window": 70}, {"chunk": 250}, {"ends": lambda at, keys: at - 99}])
def test_decode_reads_each_visible_element_once_for_all_query_heads(count_reads, mask):
    counts, written = count_reads(Case([(600, 1)], 8, 1, **mask))
    assert (counts == written).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_latent_attention_reads_each_byte_once(count_reads, dtype):
    counts, written = count_reads(Case([(300, 1), (9, 1)], 16, 1, 576, 512, layout="latent", dtype=dtype))
    assert written.sum() == 309 * 576 and (counts == written).all()


def test_prefill_reads_each_key_once_per_tile_of_at_least_64_rows(count_reads):
    counts, _ = count_reads(Case([(100, 64)], 4, 1, dtype=torch.float16))
    assert counts.max() == 4 * 64 // settings.TABLE["sm_90", "128"][2][0] <= 4


@pytest.mark.parametrize(
    "sequences",
    [[(12000, 1)], [*[(20, 1)] * 40, (12000, 1), *[(33, 1)] * 30], [(6000, 1), (30, 30), (6000, 2), (9, 1)]],
    ids=["alone", "among-70-short", "with-a-prefill"],
)
def test_long_requests_fill_the_chip_and_short_ones_are_not_split(monkeypatch, loads, sequences):
    processors = 12
    monkeypatch.setattr(settings, "chip", lambda device: settings.Chip("sm_90", processors, False))
    (k_cache, _), programs = loads(Case(sequences, 2, 1, 16, dtype=torch.float16))
    keys = [count for addresses in programs if (count := len(elements_of(k_cache, addresses)) // 16)]
    slots = processors * settings.TABLE["sm_90", "128"][0][4]
    assert sum(keys) == sum(length for length, _ in sequences)
    assert max(keys) <= 1.25 * sum(keys) / slots, "the chip waits for one program"
    assert len(keys) <= slots + len(sequences)


@pytest.mark.parametrize("architecture", ["sm_80", "sm_86", "sm_100", "gfx942"])
def test_the_settings_of_other_chips(monkeypatch, architecture):
    monkeypatch.setattr(settings, "chip", lambda device: settings.Chip(architecture, 1, False))
    Case([(70, 1), (80, 1), (90, 40)], 4, 1, dtype=torch.float16, prefixes={1: (0, 4)}).check(TRITON)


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
        assert a.dtype == b.dtype == (tl.bfloat16 if kv_dtype == torch.bfloat16 else tl.float16)
        return dot(self, self.cast_impl(a, tl.float32), self.cast_impl(b, tl.float32), *rest)

    monkeypatch.setattr(interpreter, "_convert_float", convert)
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", widening_dot)
    monkeypatch.setitem(launch._PRODUCTS, torch.bfloat16, arguments.BF16)
    monkeypatch.setattr(launch, "_known_kernels", lambda *chip: {})
    monkeypatch.setattr(settings, "chip", lambda device: settings.Chip("sm_90", 2, True))
    Case([(300, 1), (50, 20)], 4, 1, dtype=torch.bfloat16, kv_dtype=kv_dtype, k_scale=0.5).check(TRITON)
    assert bool(seen[tl.float8e4nv]) == (kv_dtype == torch.float8_e4m3fn)


@pytest.mark.parametrize("size", [2.0**-40, 2.0**40])
def test_bf16_queries_keep_their_range_over_an_fp8_cache(size):
    """Their products are taken in fp16."""
    case = Case([(40, 1), (30, 9)], dtype=torch.bfloat16, kv_dtype=torch.float8_e4m3fn)
    (q, *rest), _, expected, _ = case.build()
    assert_close(paged_attention(q * size, *rest, scale=32**-0.5 / size, backend="triton"), expected)


def test_a_slot_past_the_cache_is_skipped():
    memory, ones = torch.zeros(2, 3, 4, 1, 32), torch.ones(2, 1, 32)
    write_kv(ones, ones, memory[0, :2], memory[1, :2], torch.tensor([7, 8]), backend="triton")
    assert memory.sum() == 2 * 32 and memory[:, 1, 3].all()


def test_the_host_never_reads_a_tensor(monkeypatch):
    """Meta tensors have no values, so anything that would make a GPU's host wait raises here."""
    launched = []
    monkeypatch.setattr(variants.Variant, "__call__", lambda variant, grid, *rest: launched.append(grid))
    monkeypatch.setattr(launch, "_current", lambda device: launch.nullcontext())
    inputs, options, _, _ = Case([(600, 1), (610, 1), (40, 20)], sinks=True, prefixes={1: (0, 30)}).build()
    shared = torch.tensor(options["shared_prefixes"].table)
    q, k, v, *tables, sinks = (x.to("meta") for x in (*inputs, shared, options["sinks"]))
    cache, mask = Cache(k, v, 1.0, 1.0), Mask(visible_until=tables[2].new_empty(len(q)))
    launch.Write(tables[0][:, 0], cache)(q[:3, :2], q[:3, :2], cache)
    attend = launch.Attend(Queries(len(q), Tables(*tables), mask), cache)
    attend(q, cache, Scoring(1.0, None, sinks), torch.empty_like(q), None)
    assert len(launched) == 5
