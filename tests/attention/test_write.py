"""`write_kv`, byte for byte, on every back end."""

import pytest
import torch

from prefixkv.attention import write_kv
from tests.attention.cases import nan_caches


def all_bytes(cache):
    """The whole allocation, gaps included."""
    return cache.new_empty(0, dtype=torch.uint8).set_(cache.untyped_storage()).cpu()


@pytest.mark.parametrize("layout", ["NHD", "HND", "ragged"])
@pytest.mark.parametrize(
    ("dtype", "kv_dtype", "k_scale", "v_scale"),
    [
        (torch.float32, torch.float32, 1.0, 1.0),
        (torch.bfloat16, torch.bfloat16, 1.0, 1.0),
        (torch.float16, torch.float16, 0.5, 2.0),
        (torch.float32, torch.float16, 1.0, 1.0),
        (torch.bfloat16, torch.float8_e4m3fn, 0.5, 2.0),
        (torch.float32, torch.float8_e5m2, 0.3, 1.7),
    ],
)
def test_writes_its_slots_and_nothing_else(target, layout, dtype, kv_dtype, k_scale, v_scale):
    got = nan_caches(5, 3, 3, 40, 24, kv_dtype, layout, target.device)
    expected = nan_caches(5, 3, 3, 40, 24, kv_dtype, layout)
    fused = torch.randn(3, 7, 65, generator=torch.Generator().manual_seed(0)).to(dtype).transpose(0, 1)
    slots = [14, -1, 0, 7, -5, 8, 3]
    for token, slot in enumerate(slots):
        if slot >= 0:
            expected[0][slot // 3, slot % 3] = (fused[token, :, 1:41].float() / k_scale).to(kv_dtype)
            expected[1][slot // 3, slot % 3] = (fused[token, :, 41:].float() / v_scale).to(kv_dtype)
    fused, slots = fused.to(target.device), torch.tensor(slots, device=target.device)
    write_kv(fused[..., 1:41], fused[..., 41:], *got, slots, k_scale=k_scale, v_scale=v_scale, backend=target.backend)
    for ours, theirs in zip(got, expected):
        assert torch.equal(all_bytes(ours), all_bytes(theirs))


def test_a_latent_cache_takes_only_k(target):
    caches = nan_caches(2, 4, 1, 72, 40, torch.float32, "latent", target.device)
    k = torch.randn(8, 1, 72, device=target.device)
    write_kv(k, -k[..., :40], *caches, torch.arange(8, device=target.device), backend=target.backend)
    assert torch.equal(caches[0].flatten(0, 1), k)


@pytest.mark.parametrize("slots", [[], [-1, -1]])
def test_nothing_to_write_changes_no_byte(target, slots):
    caches = nan_caches(2, 4, 1, 32, 32, torch.float32, device=target.device)
    k = torch.ones(len(slots), 1, 32, device=target.device)
    write_kv(k, k, *caches, torch.tensor(slots, dtype=torch.int32, device=target.device), backend=target.backend)
    assert all(cache.isnan().all() for cache in caches)


@pytest.mark.parametrize("kv_dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_fp8_rounds_to_nearest_even_and_clamps(target, kv_dtype):
    every_half = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16).view(256, 1, 256).to(target.device)
    caches = nan_caches(16, 16, 1, 256, 256, kv_dtype, device=target.device)
    write_kv(every_half, every_half, *caches, torch.arange(256, device=target.device), backend=target.backend)
    largest = torch.finfo(kv_dtype).max
    expected = every_half.cpu().float().clamp(-largest, largest).to(kv_dtype).float()
    torch.testing.assert_close(caches[0].cpu().float().view(256, 1, 256), expected, atol=0, rtol=0, equal_nan=True)


def test_a_large_write_is_shared_among_threads(target):
    caches = nan_caches(8, 16, 2, 256, 256, torch.float32, device=target.device)
    (k, v), slots = torch.randn(2, 128, 2, 256, device=target.device), torch.randperm(128, device=target.device)
    write_kv(k, v, *caches, slots, backend=target.backend)
    assert torch.equal(caches[0].flatten(0, 1)[slots], k) and torch.equal(caches[1].flatten(0, 1)[slots], v)
