"""Building a pool, its layer groups, its warm-up, and moving whole blocks."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from prefixkv.attention import _cpu
from prefixkv.errors import InvalidTypeError, InvalidValueError, InvariantError
from prefixkv.pool import layer_groups
from tests.pool.host import make_pool

LAYER_BYTES = 4 * 2 * (32 + 32) * 4  # one layer's K and V in one block of `make_pool`


def randomise(pool, layers=2):
    for layer in range(layers):
        for cache in pool.caches(layer):
            cache.copy_(torch.randn(cache.shape))
    return pool


@pytest.mark.parametrize(
    ("layers", "groups"),
    [
        ([None] * 30, (None,)),
        ([4096] * 32, (4096,)),
        ([4096, None] * 13, (None, 4096)),
        (([512] * 5 + [None]) * 4 + [512] * 2, (None, *[512] * 6)),
        (([1024] * 5 + [None]) * 8, (None, *[1024] * 5)),
        ([8, 16, None, 8, 16, None], (None, 16, 8)),
        ([None, None, None, 8], (None, None, None, 8)),
    ],
)
def test_layer_groups(layers, groups):
    assert layer_groups(layers) == groups
    pool = make_pool(num_layers=len(layers), layer_windows=layers, num_blocks=2)
    assert pool.windows == groups
    assert [groups[pool.group_of(layer)] for layer in range(len(layers))] == layers
    places = {(pool.group_of(layer), pool.caches(layer)[0].data_ptr()) for layer in range(len(layers))}
    assert len(places) == len(layers)
    assert len(layers) <= pool.bytes_per_block / LAYER_BYTES * len(groups) <= 1.1 * len(layers)


def test_sizes_itself_from_a_budget():
    pool = make_pool(num_blocks=None, memory_bytes=11 * 2 * LAYER_BYTES - 1)
    assert (pool.num_blocks, pool.bytes_per_block, pool.nbytes) == (10, 2 * LAYER_BYTES, 20 * LAYER_BYTES)
    assert make_pool(num_blocks=None, memory_bytes=pool.nbytes, kv_dtype=torch.float8_e5m2).num_blocks == 40
    assert [cache.shape for cache in make_pool(v_head_dim=8).caches(1)] == [(64, 4, 2, 32), (64, 4, 2, 8)]


def test_page_layouts():
    assert make_pool(page_layout="NHD").caches(0)[0][3].is_contiguous()
    assert make_pool(page_layout="HND").caches(0)[0][3].transpose(0, 1).is_contiguous()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"num_blocks": None}, InvalidValueError, "exactly one of num_blocks and memory_bytes"),
        ({"memory_bytes": 2**20}, InvalidValueError, "exactly one of num_blocks and memory_bytes"),
        ({"num_blocks": None, "memory_bytes": 100}, InvalidValueError, "less than one block of 4096 bytes"),
        ({"num_blocks": 2**31 - 1, "block_size": 2**20}, InvalidValueError, "does not fit on cpu"),
        ({"num_blocks": 0}, InvalidValueError, "num_blocks must be from 1"),
        ({"block_size": 16.0}, InvalidTypeError, "block_size must be an int"),
        ({"num_layers": True}, InvalidTypeError, "num_layers must be an int"),
        ({"head_dim": 577}, InvalidValueError, "head_dim must be from 1 to 576"),
        ({"num_query_heads": 5}, InvalidValueError, "5 query heads are not a positive multiple of 2"),
        ({"layer_windows": [None]}, InvalidValueError, "1 entries for 2 layers"),
        ({"layer_windows": []}, InvalidValueError, "layer_windows is empty"),
        ({"layer_windows": [None, 0]}, InvalidValueError, r"layer_windows\[1\] must be from 1"),
        ({"layer_windows": 512}, InvalidTypeError, "a window or None for each layer"),
        ({"dtype": "float16"}, InvalidTypeError, "dtype must be one of"),
        ({"kv_dtype": torch.int8}, InvalidTypeError, "kv_dtype must be one of"),
        ({"dtype": torch.float16, "kv_dtype": torch.bfloat16}, InvalidTypeError, "cannot use a torch.bfloat16 cache"),
        ({"k_scale": [1.0]}, InvalidValueError, "k_scale has 1 entries for 2 layers"),
        ({"v_scale": [1.0, 0.0]}, InvalidValueError, r"v_scale\[1\] must be finite and above zero"),
        ({"page_layout": "DHN"}, InvalidValueError, "page_layout must be"),
        ({"device": "abacus"}, InvalidValueError, "device='abacus' cannot be used"),
        ({"device": "meta", "backend": "cpu"}, InvalidValueError, "backend='cpu' needs CPU tensors"),
        ({"backend": "fast"}, InvalidValueError, "backend must be one of"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        make_pool(**options)


def test_the_fingerprint_covers_what_the_bytes_mean_and_nothing_else():
    changes = [
        {},
        {"dtype": torch.float16},
        {"dtype": torch.bfloat16},
        {"kv_dtype": torch.float16},
        {"k_scale": 0.5},
        {"v_scale": 0.5},
        {"k_scale": [1.0, 0.5]},
        {"page_layout": "NHD"},
        {"num_kv_heads": 4, "head_dim": 16},
        {"v_head_dim": 16},
        {"block_size": 8},
        {"num_layers": 3},
        {"layer_windows": [None, 8]},
        {"layer_windows": [8, None]},
        {"layer_windows": [None, 9]},
    ]
    assert len({make_pool(**change).fingerprint for change in changes}) == len(changes)
    assert make_pool(num_blocks=3, backend="reference", k_scale=torch.ones(2)).fingerprint == make_pool().fingerprint


@pytest.mark.parametrize("options", [{}, {"kv_dtype": torch.float8_e5m2, "head_dim": 3, "block_size": 1}])
def test_blocks_move_whole_and_alone_also_on_another_thread(options):
    with torch.inference_mode():
        source, destination = randomise(make_pool(**options)), make_pool(**options)
    with ThreadPoolExecutor(1) as thread:
        data = thread.submit(source.read_blocks, np.array([9, 2, 63], np.int32)).result()
        assert (data.shape, data.dtype, data.is_contiguous()) == ((3, source.bytes_per_block), torch.uint8, True)
        thread.submit(destination.write_blocks, [0, 5, 1], data).result()
    for layer in range(2):
        for old, new in zip(source.caches(layer), destination.caches(layer)):
            assert torch.equal(new.float()[[0, 5, 1]], old.float()[[9, 2, 63]])
            assert not new.float()[[2, 3, 4, *range(6, 64)]].any()
    data.zero_()
    assert source.read_blocks([9]).any()
    destination.write_blocks([], source.read_blocks([]))


def test_moving_blocks_costs_nothing_per_block_of_the_pool():
    pool = make_pool(num_blocks=20_000)
    with torch.profiler.profile(profile_memory=True) as profile:
        pool.write_blocks([3, 4], pool.read_blocks([1, 2]))
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) <= 8 * pool.bytes_per_block


@pytest.mark.parametrize(
    ("ids", "rows", "error", "message"),
    [
        ([64], 1, InvalidValueError, "block 64 is outside a pool of 64"),
        ([-1], 1, InvalidValueError, "block -1 is outside"),
        ([1.0], 1, InvalidTypeError, "flat list of block ids"),
        ([[1], [2, 3]], 2, InvalidTypeError, "flat list of block ids"),
        ([1, 1], 2, InvalidValueError, "names a block twice"),
        ([1, 2], 1, InvalidValueError, r"data must have shape \[2, 4096\]"),
    ],
)
def test_bad_block_writes_change_nothing(ids, rows, error, message):
    pool = make_pool()
    with pytest.raises(error, match=message):
        pool.write_blocks(ids, torch.ones(rows, pool.bytes_per_block, dtype=torch.uint8))
    assert not pool.read_blocks(range(64)).any()


def test_warmup_leaves_the_pool_and_the_random_state_alone():
    pool = randomise(make_pool(num_blocks=1, num_query_heads=8))
    before, state = pool.read_blocks([0]), torch.get_rng_state()
    pool.warmup()
    assert torch.equal(pool.read_blocks([0]), before) and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(("kernel", "call"), [("Attend", "paged_attention"), ("Write", "write_kv")])
def test_warmup_notices_a_wrong_kernel(monkeypatch, kernel, call):
    right = getattr(_cpu, kernel).__call__
    monkeypatch.setattr(getattr(_cpu, kernel), "__call__", lambda self, x, *rest: right(self, 1.1 * x, *rest))
    with pytest.raises(InvariantError, match=f"{call} differs from the reference"):
        make_pool().warmup()
