"""`KVPool.from_layers`: what the specs of a model make of one budget."""

import hashlib

import pytest
import torch

from prefixkv import Chunked, Full, Recurrent, Window
from prefixkv.attention import write_kv
from prefixkv.errors import InvalidTypeError, InvalidValueError
from prefixkv.pool import KV, KVPool, Latent, SharedKV, State
from tests.pool.host import make_pool

BF16, FP32 = torch.bfloat16, torch.float32
_E2B = [*[KV(1, 256, window=512)] * 4, KV(1, 512)] * 3 + [*[SharedKV(13)] * 4, SharedKV(14)] * 4
_MAMBA = State([(10240, 3), (128, 64, 128)], [BF16, FP32])
# The sizes are those of each model's config.json.
MODELS = {
    "Gemma 4 31B": [*[KV(16, 256, window=1024)] * 5, KV(4, 512)] * 10,
    "Gemma 4 26B-A4B": [*[KV(8, 256, window=1024)] * 5, KV(2, 512)] * 5,
    "Gemma 4 E2B": _E2B,
    "gpt-oss-120b": [KV(8, 64, window=128), KV(8, 64)] * 18,
    "DeepSeek-V3": [Latent(576, 512)] * 61,
    "Qwen3-Next": [*[State([(8192, 3), (32, 128, 128)], [BF16, FP32])] * 3, KV(2, 256)] * 12,
    "Nemotron-H 8B": [
        {"M": _MAMBA, "*": KV(8, 128), "-": None}[kind]
        for kind in "M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M-"
    ],
}
HYBRID = [KV(2, 32), State([(5, 3), (7,)], [BF16, FP32]), Latent(48, 32, chunk=8), SharedKV(0), None]


def small(specs=HYBRID, **options):
    return KVPool.from_layers(specs, **{"block_size": 4, "num_blocks": 32, "max_running": 2} | options)


def layers_of(specs, *kinds):
    return [layer for layer, spec in enumerate(specs) if isinstance(spec, kinds)]


@pytest.mark.parametrize("model", MODELS)
def test_real_models_lose_under_a_tenth_and_the_report_is_true(model):
    """Marks every byte that a layer can reach in one block of each group, and counts the rest."""
    specs = MODELS[model]
    pool = KVPool.from_layers(specs, num_blocks=64, max_running=1, dtype=BF16)
    claimed = 0
    for layer in layers_of(specs, KV, Latent):
        for pages in pool.caches(layer)[: 1 if isinstance(specs[layer], Latent) else 2]:
            claimed += pages[pool.group_of(layer)].view(torch.int16).fill_(-1).nbytes
    unused = (pool.read_blocks(range(len(pool.groups))) == 0).sum(1)
    assert pool.padding.groups == tuple(unused.tolist())
    assert claimed + unused.sum() == len(pool.groups) * pool.bytes_per_block, "two layers overlap"
    losses = [unused.sum() / (claimed + unused.sum())]
    if pool.recurrent:
        checkpoint = pool.recurrent.blocks * pool.bytes_per_block
        state = sum(x[0].nbytes for layer in layers_of(specs, State) for x in pool.states(layer))
        assert pool.padding.checkpoint == checkpoint - state
        losses.append(1 - state / checkpoint)
    assert pool.padding.fraction == pytest.approx(max(losses)) and pool.padding.fraction < 0.1


def test_a_latent_layer_stores_its_values_once():
    pool = KVPool.from_layers(MODELS["DeepSeek-V3"], num_blocks=1, dtype=BF16)
    assert pool.bytes_per_block == 61 * 16 * 576 * 2


def test_blocks_and_working_states_share_the_budget():
    budget, specs = 2**29, MODELS["Qwen3-Next"]
    few, more = (KVPool.from_layers(specs, memory_bytes=budget, max_running=n, dtype=BF16) for n in (1, 3))
    assert all(budget - pool.bytes_per_block < pool.nbytes <= budget for pool in (few, more))
    assert few.num_blocks - more.num_blocks == 2 * few.recurrent.blocks
    with pytest.raises(InvalidValueError, match="for the states of max_running=7"):
        KVPool.from_layers(specs, memory_bytes=budget, max_running=7, dtype=BF16)


def test_states_have_their_shapes_and_dtypes_and_do_not_overlap():
    pool = small([State([(5, 3), (7,)], [BF16, FP32]), KV(1, 8), State([(1,), (3, 2)])], dtype=torch.float16)
    tensors = [*pool.states(0), *pool.states(2)]
    assert [(x.shape, x.dtype) for x in tensors] == [
        ((3, 5, 3), BF16),
        ((3, 7), FP32),
        ((3, 1), torch.float16),
        ((3, 3, 2), torch.float16),
    ]
    rows = [row for x in tensors for row in x]
    for number, row in enumerate(rows):
        row.fill_(number)
    assert all((row == number).all() and row.is_contiguous() for number, row in enumerate(rows))


def test_new_manager_fits_the_pool_and_takes_the_other_options():
    pool = small([*HYBRID, KV(2, 32, window=6)])
    manager = pool.new_manager(draft_states=True, prefix_cache=False)
    assert pool.groups == manager.groups == (Full(), Chunked(8), Window(6))
    assert (manager.num_blocks, manager.block_size, manager.max_running) == (32, 4, 2)
    assert manager.recurrent == Recurrent(pool.recurrent.blocks, draft_states=True)
    for _ in range(2):
        with manager.open(range(40, 49)) as seq:
            manager.plan([seq]).commit()
            assert seq.num_cached == 0
    assert make_pool(layer_windows=[None, 8]).new_manager().windows == (None, 8)


@pytest.mark.parametrize(
    "other",
    [
        [KV(2, 32, k_scale=0.5), *HYBRID[1:]],
        [KV(1, 64), *HYBRID[1:]],
        [HYBRID[0], State([(3, 5), (7,)], [BF16, FP32]), *HYBRID[2:]],
        [HYBRID[0], State([(5, 3), (7,)], [torch.float16, FP32]), *HYBRID[2:]],
        [*HYBRID[:2], Latent(48, 40, chunk=8), *HYBRID[3:]],
        [*HYBRID[:2], Latent(48, 32, window=8), *HYBRID[3:]],
        [*HYBRID[:2], KV(1, 24, chunk=8), *HYBRID[3:]],
        [*HYBRID[:3], SharedKV(2), None],
    ],
)
def test_the_fingerprint_tells_specs_apart_but_not_sizes(other):
    same = small([KV(2, 32, num_query_heads=4), *HYBRID[1:]], num_blocks=9, max_running=5, backend="reference")
    assert small().fingerprint == same.fingerprint != small(other).fingerprint


def test_specs_of_one_shape_make_the_constructors_pool():
    specs = [KV(2, 32, window=window) for window in (6, None, 6)]
    assert small(specs).fingerprint == make_pool(num_layers=3, layer_windows=[6, None, 6]).fingerprint


def digest(pool, layers):
    """Of the fingerprint, and of the bytes that the same writes leave in the blocks."""
    for layer in range(layers):
        caches = pool.caches(layer)
        k, v = ((torch.arange(x[0].numel()) % 13 + layer).view(x.shape[1:]).to(pool.dtype) for x in caches)
        write_kv(k, -v, *caches, torch.arange(4) + 4 * pool.group_of(layer))
    return hashlib.sha256(pool.fingerprint.encode() + pool.read_blocks(range(8)).numpy().tobytes()).hexdigest()[:16]


RELEASED = [
    ({"num_layers": 3}, "f190aaf51855efe3"),
    ({"num_layers": 2, "page_layout": "NHD", "v_head_dim": 24, "dtype": BF16}, "e6498e12a00f0a5d"),
    ({"num_layers": 2, "dtype": BF16, "kv_dtype": torch.float8_e4m3fn, "k_scale": [0.5, 2.0]}, "c181c851fdbffc1c"),
    ({"num_layers": 26, "layer_windows": ([512] * 5 + [None]) * 4 + [512] * 2}, "7906e5d96c0cb0ea"),
    ({"num_layers": 7, "layer_windows": [4, 9, 4, None, 9, 4, 4]}, "8b083551dec7140c"),
]


@pytest.mark.parametrize(("options", "expected"), RELEASED)
def test_the_constructor_keeps_the_bytes_and_fingerprint_of_format_1(options, expected):
    assert digest(make_pool(**options), options["num_layers"]) == expected


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: KV(0, 32), InvalidValueError, "num_kv_heads must be from 1"),
        (lambda: KV(1, 577), InvalidValueError, "head_dim must be from 1 to 576"),
        (lambda: KV(1, 32, window=4, chunk=4), InvalidValueError, "a window or a chunk, not both"),
        (lambda: KV(2, 32, num_query_heads=3), InvalidValueError, "3 query heads"),
        (lambda: Latent(64, 65), InvalidValueError, "v_head_dim must be from 1 to 64"),
        (lambda: State((4, 3)), InvalidTypeError, "shapes must list shapes"),
        (lambda: State([]), InvalidValueError, "shapes is empty"),
        (lambda: State([(4, 0)]), InvalidValueError, "a state's size must be from 1"),
        (lambda: State([(4,)], [FP32, FP32]), InvalidValueError, "one for each of 1 shapes"),
        (lambda: State([(4,)], ["float32"]), InvalidTypeError, "each of dtypes"),
        (lambda: small(KV(1, 8)), InvalidTypeError, "specs must list"),
        (lambda: small([KV(1, 8), (1, 8)]), InvalidTypeError, r"specs\[1\]"),
        (lambda: small([None]), InvalidValueError, "no layer keeps anything"),
        (lambda: small([SharedKV(1), KV(1, 8)]), InvalidValueError, "an earlier KV or Latent, not 1"),
        (lambda: small([*HYBRID, SharedKV(1)]), InvalidValueError, "an earlier KV or Latent, not 1"),
        (lambda: small(max_running=None), InvalidValueError, "State layers need max_running"),
        (lambda: small().caches(1), InvalidValueError, "layer 1 has no KV"),
        (lambda: small().states(0), InvalidValueError, "layer 0 has no state"),
        (lambda: small().new_manager(max_running=9), InvalidValueError, "decides its manager's max_running"),
        (lambda: small().new_manager(windows=[None]), InvalidValueError, "decides its manager's windows"),
        (lambda: make_pool().new_manager(draft_states=True), InvalidValueError, "with State layers"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
