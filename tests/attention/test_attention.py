"""`paged_attention` against float64, on every back end."""

import random

import pytest
import torch

from prefixkv.attention import paged_attention, write_kv
from tests.attention.cases import INTERPRETED, Case, assert_close, dense, nan_caches, two_way

FP8 = [torch.float8_e4m3fn, torch.float8_e5m2]
# Prefill, decode, prefill after a hit, a first token, and a short run of drafts.
MIXED = [(37, 37), (70, 1), (90, 21), (1, 1), (35, 2)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_any_mix_of_prefill_and_decode(target, dtype):
    Case(MIXED, dtype=dtype).check(target)


@pytest.mark.parametrize("window", [None, 20])
def test_autocast_changes_nothing(target, window):
    arguments, options, out, _ = Case(MIXED, window=window).build(target.device)
    with torch.autocast(target.device):
        got = paged_attention(*arguments, **options, backend=target.backend)
    assert got.dtype == torch.float32
    assert_close(got, out)


@pytest.mark.parametrize(("heads", "kv_heads"), [(2, 2), (6, 2), (5, 1), (14, 2), (8, 1), (17, 1), (71, 1)])
def test_any_ratio_of_heads(target, heads, kv_heads):
    Case([(40, 1), (30, 11), (9, 2)], heads, kv_heads).check(target)


@pytest.mark.parametrize("dim", [8, 32, 33, 40, 64, 80, 96, 100, 128, 192, 256, 320, 512, 575, 576])
def test_odd_head_sizes(target, dim):
    Case([(11, 3), (20, 1)], 4, 1, dim, block_size=4, dtype=torch.bfloat16 if dim % 16 else torch.float32).check(target)


@pytest.mark.parametrize(("dim", "v_dim"), [(192, 128), (32, 72), (576, 512), (64, 576)])
def test_values_of_another_size(target, dim, v_dim):
    Case([(50, 9), (300, 1)], 2, 1, dim, v_dim, dtype=torch.float16).check(target)


@pytest.mark.parametrize(
    ("dim", "v_dim", "heads", "dtype", "kv_dtype"),
    [
        (576, 512, 16, torch.bfloat16, None),
        (576, 512, 3, torch.float32, None),
        (320, 256, 20, torch.bfloat16, FP8[0]),
        (72, 40, 2, torch.float16, None),
        (64, 64, 5, torch.float32, None),
    ],
)
def test_latent_attention(target, dim, v_dim, heads, dtype, kv_dtype):
    scales = {"k_scale": 0.5, "v_scale": 0.5, "dtype": dtype, "kv_dtype": kv_dtype}
    Case([(40, 7), (270, 1)], heads, 1, dim, v_dim, layout="latent", **scales).check(target)


@pytest.mark.parametrize("block_size", [1, 3, 48, 256])
def test_any_block_size(target, block_size):
    Case([(100, 1), (70, 12)], 2, 1, block_size=block_size).check(target)


@pytest.mark.parametrize("layout", ["HND", "paired", "ragged"])
def test_any_strides(target, layout):
    Case([(40, 1), (40, 12)], layout=layout, dtype=torch.float16).check(target)


@pytest.mark.parametrize(
    ("dtype", "kv_dtype"),
    [(torch.float16, FP8[0]), (torch.bfloat16, FP8[1]), (torch.float32, FP8[0]), (torch.float32, torch.bfloat16)],
)
def test_narrow_cache_with_scales(target, dtype, kv_dtype):
    Case([(20, 20), (50, 7), (300, 1)], 2, 1, dtype=dtype, kv_dtype=kv_dtype, k_scale=0.5, v_scale=2.0).check(target)


@pytest.mark.parametrize("kv_dtype", [*FP8, torch.float16])
def test_every_finite_value_is_read_exactly(target, kv_dtype):
    bits = torch.arange(256).to(torch.uint8) if kv_dtype in FP8 else (torch.arange(256) * 257).to(torch.int16)
    values = bits.view(kv_dtype).float().nan_to_num(0, 0, 0).to(target.device)
    v = values.to(kv_dtype).view(1, 1, 1, 256)
    q, k = values.new_zeros(1, 1, 16), values.new_zeros(1, 1, 1, 16).to(kv_dtype)
    tables = (torch.tensor(x, device=target.device) for x in ([[0]], [0, 1], [1]))
    got = paged_attention(q, k, v, *tables, backend=target.backend)
    torch.testing.assert_close(got.flatten(), values, atol=0, rtol=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"scale": 0.4},
        {"softcap": 1.5},
        {"sinks": True},
        {"alibi": True},
        {"scale": 0.3, "softcap": 4.0, "sinks": True, "alibi": True, "window": 280, "k_scale": 0.5, "v_scale": 2.0},
    ],
    ids=lambda options: "+".join(options),
)
def test_scoring(target, options):
    Case([(300, 1), (140, 9), (5, 5)], 3, 1, **options).check(target)


def test_huge_scores_do_not_overflow(target):
    arguments, _, _, _ = Case([(130, 1), (130, 8)], 2, 1).build(target.device)
    got = paged_attention(*arguments, scale=1e4, backend=target.backend)
    assert_close(got, paged_attention(*arguments, scale=1e4, backend="reference"))
    assert got.abs().max() > 1  # one value each, not an average


@pytest.mark.parametrize("sequences", [[(1100, 1)], [(1100, 6)], [(600, 1), (2, 1)], [(600, 1), (520, 20), (0, 2)]])
def test_long_contexts_are_split_and_merged(target, sequences):
    Case(sequences, 2, 1, sinks=True).check(target)


def test_prefill_of_many_tiles(target):
    Case([(330, 270)], 3, 1, dtype=torch.float16).check(target)


def test_more_sequences_than_one_search_covers(target):
    Case([(0, 0)] * 254 + [(9, 1), (5, 1), (0, 0), (7, 3), (20, 1)], 1, 1).check(target)


@pytest.mark.parametrize(
    "sequences",
    [
        [(20, 1), (0, 1), (9, 1), (0, 0)],
        [(0, 3), (20, 18), (0, 0), (7, 0), (300, 1)],
        [(300, 3), (0, 0), (0, 0), (0, 0), (0, 0)],
        [(0, 1), (0, 1)],
        [],
    ],
)
@pytest.mark.parametrize("extra_rows", [0, 1, 20])
def test_padding_gives_zeros(target, sequences, extra_rows):
    Case(sequences, 2, 1, sinks=True, extra_rows=extra_rows).check(target)


@pytest.mark.parametrize(
    "options",
    [{}, {"heads": 17, "dtype": torch.bfloat16}, {"softcap": 3.0, "alibi": True, "sinks": True, "extra_rows": 2}],
)
@pytest.mark.parametrize("prefill", [[], [(170, 12)]])
def test_shared_prefixes(target, options, prefill):
    sequences = [(161, 1), (40, 1), (175, 1), (33, 1), (190, 1), (200, 1), (50, 1), (35, 1), *prefill]
    prefixes = {2: (0, 10), 4: (0, 10), 5: (4, 11), 3: (1, 2), 7: (1, 2), 8: (0, 9)}
    Case(sequences, **{"heads": 4, "kv_heads": 1} | options, prefixes=prefixes).check(target)


@pytest.mark.parametrize("seed", range(4 if INTERPRETED else 40))
def test_random_combinations(target, seed):
    rng = random.Random(seed)
    lengths = [rng.choice([1, 17, 96, 97, 193, rng.randint(1, 700)]) for _ in range(rng.randint(1, 4))]
    kv_heads, dtype = rng.randint(1, 3), rng.choice([torch.float32, torch.float16, torch.bfloat16])
    dim, layout = rng.randint(16, 130), rng.choice(["NHD", "HND", "ragged", "latent"])
    Case(
        [(keys, min(keys, rng.choice([1, 1, 2, 7, 75]))) for keys in lengths],
        heads=kv_heads * rng.randint(1, 9),
        kv_heads=kv_heads,
        dim=dim,
        v_dim=rng.choice([0, 0, rng.randint(16, dim if layout == "latent" else 130)]),
        block_size=rng.randint(1, 40),
        dtype=dtype,
        kv_dtype=rng.choice([dtype, dtype, *FP8]),
        layout=layout,
        window=rng.choice([None, rng.randint(1, 600)]),
        chunk=rng.choice([None, None, rng.randint(1, 600)]),
        ends=rng.choice([None, None, two_way(lengths[0] - 40, lengths[0] - 3)]),
        batch_invariant=rng.random() < 0.3,
        softcap=rng.choice([None, None, 20.0]),
        sinks=rng.random() < 0.3,
        alibi=rng.random() < 0.3,
    ).check(target)


def test_inputs_and_out_may_be_any_views(target):
    (q, k, v, tables, starts, lengths), _, expected, _ = Case([(40, 1), (30, 9)]).build(target.device)
    wide = torch.full((4, 10, 35), 7.0, device=target.device)
    out = wide[:, :, 1:33].transpose(0, 1)
    views = [x.long().repeat_interleave(2, -1)[..., ::2] for x in (tables, starts, lengths)]
    q = q.permute(2, 1, 0).contiguous().permute(2, 1, 0).requires_grad_()
    assert paged_attention(q, k, v, *views, out=out, backend=target.backend) is out
    assert_close(out, expected)
    assert not out.requires_grad
    assert (wide[:, :, 0] == 7).all() and (wide[:, :, 33:] == 7).all()


def test_nan_in_unused_slots_after_a_real_write(target):
    device, backend = target.device, target.backend
    caches = nan_caches(3, 4, 2, 32, 32, torch.float32, device=device)
    q, k, v = torch.randn(3, 5, 2, 32, device=device)
    write_kv(k, v, *caches, torch.tensor([8, 9, 10, 11, 4], device=device), backend=backend)
    tables = (torch.tensor(x, device=device) for x in ([[2, 1, 0]], [0, 5], [5]))
    assert_close(paged_attention(q, *caches, *tables, backend=backend), dense(q, k, v)[0])


def test_offsets_past_two_to_the_31(target):
    device, backend, far = target.device, target.backend, 2**31 // (16 * 32) + 5
    # Memory that is never touched costs nothing on the host.
    pages = torch.empty(far + 2, 16, 1, 32, dtype=torch.float16, device=device)
    k_cache, v_cache = pages[:-1], pages[1:]
    q, (k, v) = torch.randn(12, 2, 32, device=device).half(), torch.randn(2, 12, 1, 32, device=device).half()
    results = []
    for block in (1, far):
        write_kv(k, v, k_cache, v_cache, block * 16 + torch.arange(12, device=device), backend=backend)
        assert torch.equal(k_cache[block, :12], k) and torch.equal(v_cache[block, :12], v)
        tables = (torch.tensor(x, dtype=torch.int32, device=device) for x in ([[block]] * 2, [0, 11, 12], [11, 12]))
        results.append(paged_attention(q, k_cache, v_cache, *tables, backend=backend))
    assert_close(results[0], dense(q, k, v)[0])
    assert torch.equal(*results)
