"""Which keys a row sees: `window`, `chunk` and `visible_until`, against float64 on every back end."""

import pytest
import torch

from tests.attention.cases import Case, two_way, visible

ENDS = {
    "image": two_way(100, 140),
    "encoder": lambda at, keys: torch.full_like(at, keys),
    "block-diffusion": lambda at, keys: (at // 8 * 8 + 8).clamp(max=keys),
    "behind": lambda at, keys: (at - 40).clamp(min=0),
    "unordered": lambda at, keys: at * 37 % (keys + 1),
}


@pytest.mark.parametrize(
    ("mask", "rows"),
    [
        ({}, ["xxx...", "xxxx..", "xxxxx.", "xxxxxx"]),
        ({"window": 2}, [".xx...", "..xx..", "...xx.", "....xx"]),
        ({"chunk": 4}, ["xxx...", "xxxx..", "....x.", "....xx"]),
        ({"visible_until": torch.tensor([5, 5, 5, 0])}, ["xxxxx.", "xxxxx.", "xxxxx.", "......"]),
        ({"visible_until": torch.tensor([5, 5, 5, 6]), "window": 2}, [".xxxx.", "..xxx.", "...xx.", "....xx"]),
    ],
)
def test_the_masks_that_the_back_ends_are_held_to(mask, rows):
    assert ["".join(".x"[seen] for seen in row) for row in visible(6, 4, **mask).tolist()] == rows


@pytest.mark.parametrize("window", [1, 5, 16, 67, 10**9])
def test_window_reads_nothing_behind_it(target, window):
    Case([(200, 1), (150, 80), (3, 3)], 2, 1, window=window).check(target)


@pytest.mark.parametrize("chunk", [1, 7, 64, 199, 2**31 - 1])
def test_chunk_reads_nothing_before_it(target, chunk):
    Case([(200, 1), (150, 80), (128, 1), (129, 1), (3, 3)], 2, 1, chunk=chunk).check(target)


def test_a_long_chunk_is_split_and_merged(target):
    Case([(1900, 1), (1003, 6)], 2, 1, chunk=1000).check(target)


@pytest.mark.parametrize("ends", ENDS)
def test_visible_until_replaces_the_causal_bound(target, ends):
    Case([(150, 70), (600, 1), (20, 20), (0, 1), (300, 3)], 2, 1, ends=ENDS[ends], extra_rows=1).check(target)


@pytest.mark.parametrize(
    "options",
    [
        {"window": 20},
        {"chunk": 48},
        {"window": 30, "chunk": 48, "dtype": torch.bfloat16},
        {"alibi": True, "sinks": True, "softcap": 3.0},
        {"layout": "latent", "dim": 48, "v_dim": 32, "batch_invariant": True},
        {"dtype": torch.float16, "kv_dtype": torch.float8_e4m3fn, "k_scale": 0.5},
    ],
    ids="+".join,
)
@pytest.mark.parametrize("ends", ["image", "unordered"])
def test_visible_until_with_the_other_options(target, ends, options):
    Case([(150, 60), (130, 1)], 2, 1, ends=ENDS[ends], **options).check(target)


@pytest.mark.parametrize(
    "options",
    [
        {"window": 30},
        {"chunk": 50},
        {"ends": lambda at, keys: at if keys == 70 else at // 3},
        {"batch_invariant": True},
    ],
    ids="+".join,
)
def test_shared_prefixes_change_no_mask(target, options):
    Case([(70, 1), (75, 1), (140, 1)], 4, 1, prefixes={1: (0, 4), 2: (0, 4)}, **options).check(target)
