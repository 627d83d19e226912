"""A real manager's steps through the pool."""

import pickle

import pytest
import torch

from prefixkv import BlockManager
from prefixkv.attention import paged_attention, write_kv
from prefixkv.errors import InvalidTypeError, InvalidValueError
from prefixkv.pool import KVPool
from tests.attention.cases import assert_close, dense
from tests.core.helpers import Stepped
from tests.pool.host import DIM, HEADS, KV_HEADS, WHERE, Host, make_pool

PROMPT = list(range(1, 23))
FP8 = {"dtype": torch.float16, "kv_dtype": torch.float8_e4m3fn, "k_scale": 0.5, "v_scale": [2.0, 0.25]}


@pytest.fixture(params=WHERE, ids=lambda where: "-".join(where.values()))
def where(request):
    return request.param


@pytest.mark.parametrize(
    "options",
    [{}, FP8, {"page_layout": "NHD", "v_head_dim": 24, "dtype": torch.bfloat16}],
    ids=["plain", "fp8", "NHD"],
)
def test_prefill_then_a_hit_then_decode(where, options):
    host = Host(**where, **options)
    first = host.manager.open(PROMPT)
    host.step([first], max_tokens=15)
    host.step([first])
    second = host.manager.open([*PROMPT[:17], 99, 98])
    host.step([first, second])
    assert second.num_cached == 16
    host.step([first, second])


def test_scoring_options_reach_the_kernels(where):
    host = Host(**where)
    sinks, slopes = torch.rand(2, HEADS, device=host.pool.device)
    scoring = {"scale": 0.3, "softcap": 2, "sinks": sinks, "alibi_slopes": slopes}
    host.step([host.manager.open(PROMPT)], scoring=scoring)


def test_each_layer_may_have_its_own_visible_until(where):
    pool = make_pool(**where)
    manager = pool.new_manager()
    batch = pool.prepare(manager.plan([manager.open(PROMPT)]).layout)
    q, k, v = torch.randn(3, len(PROMPT), KV_HEADS, DIM, device=pool.device)
    until = torch.full((len(PROMPT),), len(PROMPT), device=pool.device)
    for layer, mask in [(0, {"visible_until": until}), (1, {}), (1, {"visible_until": until.clamp(max=5)})]:
        assert_close(batch.attend(layer, q, k, v, **mask), dense(q, k, v, **mask)[0])


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_batch_invariant_gives_a_hit_the_bits_of_a_miss(backend):
    pool, rows = make_pool(backend=backend), []
    manager, (q, k, v) = pool.new_manager(), torch.randn(3, 141, KV_HEADS, DIM)
    for cached in (0, 140):
        with manager.open(range(141)) as seq, manager.plan([seq]) as step:
            rows.append(pool.prepare(step.layout).attend(0, q[cached:], k[cached:], v[cached:], batch_invariant=True))
    assert torch.equal(rows[0][-1], rows[1][0])


def test_layer_groups_share_memory_and_run_far_past_the_window():
    windows = [6, 6, None, 6, 6, None]
    host = Host(num_layers=6, layer_windows=windows, num_blocks=30)
    assert host.pool.windows == (None, 6, 6)
    assert len({host.pool.caches(layer)[0].data_ptr() for layer in range(6)}) == 2
    seq = host.manager.open(list(range(64)))  # with no windows, 48 of these blocks
    while len(seq) < 68:
        host.step([seq], max_tokens=9)
    tokens = [int(token) for token in seq.tokens]
    seq.close()
    again = host.manager.open([*tokens[:64], 150])
    host.step([again])
    assert again.num_cached == 64


def test_copies_run_before_the_writes(where):
    host = Host(**where, num_layers=4, layer_windows=[None, 8, None, 8])
    parent = host.manager.open(PROMPT)
    host.step([parent])
    child = parent.fork()
    _, layout = host.step([parent, child])
    assert len(layout.copies) == 2
    host.step([parent, child])


@pytest.mark.parametrize("fixed", [False, True])
def test_shared_prefix_decode(where, fixed):
    host = Host(**where, layer_windows=[None, 8])
    sequences = [host.manager.open([*PROMPT, 100 + i]) for i in range(4)]
    host.step(sequences[:1], shared_prefixes=True)
    host.step(sequences, shared_prefixes=True)
    buffers = host.pool.fixed_buffers(max_tokens=5, max_sequences=5, max_blocks=8) if fixed else None
    batch, layout = host.step(sequences, shared_prefixes=True, buffers=buffers)
    assert layout.shared_prefixes().groups() == [([0, 1, 2, 3], 20)]
    assert batch._arrays.tables[0].shared.any() and batch._arrays.tables[1].shared is None


def test_fixed_buffers_keep_their_addresses_and_forget_the_last_step(where):
    host = Host(**where)
    buffers = host.pool.fixed_buffers(max_tokens=30, max_sequences=3, max_blocks=9)
    sequences, seen = [host.manager.open(PROMPT), host.manager.open([50, 51, 52])], set()
    for running in (sequences, sequences[1:]):
        batch, layout = host.step(running, buffers=buffers)
        arrays = (
            batch.token_ids,
            batch.positions,
            batch.query_start,
            batch.seq_lens,
            batch.slots(0),
            batch.block_tables(0),
        )
        seen.add(tuple((array.data_ptr(), array.shape) for array in arrays))
    assert len(seen) == 1
    assert batch.token_ids.tolist() == [*layout.token_ids, *[0] * 29]
    assert batch.positions.tolist() == [3, *[0] * 29]
    assert batch.slots(0).tolist() == [*layout.slots(), *[-1] * 29]
    assert (batch.query_start.tolist(), batch.seq_lens.tolist()) == ([0, 1, 1, 1], [4, 0, 0])


def test_a_host_can_bring_its_own_kernels():
    host = Host(layer_windows=[None, 5])

    def attend(batch, layer, q, k, v):
        caches, tables = host.pool.caches(layer), (batch.block_tables(layer), batch.query_start, batch.seq_lens)
        write_kv(k, v, *caches, batch.slots(layer))
        return paged_attention(q, *caches, *tables, window=[None, 5][layer])

    host.step([host.manager.open(PROMPT)], attend=attend)


@pytest.mark.parametrize("options", [{}, FP8], ids=["plain", "fp8"])
def test_attend_compiles_as_one_graph(options):
    torch._dynamo.reset()
    host = Host(layer_windows=[None, 5], **options)
    attend = torch.compile(lambda batch, *rest: batch.attend(*rest), fullgraph=True, backend="aot_eager")
    seq = host.manager.open(PROMPT)
    host.step([seq], attend=attend)
    host.step([seq])


def test_blocks_restored_into_another_pool_give_the_same_attention(where):
    host = Host(**where, **FP8)
    seq = host.manager.open(PROMPT)
    _, layout = host.step([seq])
    blocks, saved = layout.block_tables()[0], host.pool
    host.pool = make_pool(**where, **FP8)
    assert host.pool.fingerprint == saved.fingerprint
    host.pool.write_blocks(blocks, saved.read_blocks(blocks))
    host.step([seq])


def test_attend_records_no_gradients():
    pool = make_pool()
    manager = BlockManager(64, 4)
    batch = pool.prepare(manager.plan([manager.open(PROMPT)]).layout)
    q, k, v = torch.randn(3, len(PROMPT), KV_HEADS, DIM, requires_grad=True)
    assert not batch.attend(0, q, k, v).requires_grad and not pool.caches(0)[0].requires_grad


def test_a_pickled_read_only_layout_and_an_empty_step(where, recwarn):
    pool, manager = make_pool(**where), BlockManager(64, 4)
    for sequences in ([], [manager.open(PROMPT)]):
        with manager.plan(sequences) as step:
            layout = pickle.loads(pickle.dumps(step.layout))
            for array in (layout.token_ids, layout.positions, layout.query_start, layout.seq_lens, layout.copies):
                array.flags.writeable = False
            x = torch.ones(len(layout.token_ids), KV_HEADS, DIM, device=pool.device)
            torch.testing.assert_close(pool.prepare(layout).attend(1, x, x, x), x)
    assert not [warning for warning in recwarn if "writable" in str(warning.message)]


@pytest.mark.parametrize(
    ("manager", "buffers", "message"),
    [
        ({"block_size": 8}, None, "this pool's block_size=4"),
        ({"windows": (None, 8)}, None, r"windows=\(None,\)"),
        ({"groups": [Stepped(4)]}, None, r"has block_size=4 and groups=\(Stepped\(size=4\),\): build"),
        ({"num_blocks": 500}, None, "this pool's num_blocks=5"),
        ({}, (16, 1, 5), "needs max_tokens=17, but its buffers have max_tokens=16"),
        ({}, (17, 1, 4), "needs max_blocks=5"),
    ],
)
def test_a_step_that_does_not_suit_the_pool(manager, buffers, message):
    pool = make_pool(num_blocks=5)
    prompt = PROMPT if "num_blocks" in manager else PROMPT[:17]
    manager = BlockManager(**{"num_blocks": 5 * len(manager.get("windows", [0])), "block_size": 4} | manager)
    step = manager.plan([manager.open(prompt)])
    if buffers:
        buffers = pool.fixed_buffers(**dict(zip(("max_tokens", "max_sequences", "max_blocks"), buffers)))
    with pytest.raises(InvalidValueError, match=message):
        pool.prepare(step.layout, buffers=buffers)
    with pytest.raises(InvalidTypeError, match=r"takes step\.layout, not Step"):
        pool.prepare(step)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"layer": 2}, InvalidValueError, "layer must be from 0 to 1"),
        ({"layer": -1}, InvalidValueError, "layer must be from 0 to 1"),
        ({"layer": None}, InvalidTypeError, "layer must be an int"),
        ({"q": torch.ones(4, HEADS, DIM)}, InvalidValueError, r"q must have shape \[3, 6, 32\]"),
        ({"q": torch.ones(3, 4, DIM)}, InvalidValueError, r"q must have shape \[3, 6, 32\]"),
        ({"k": torch.ones(1, KV_HEADS, 3, DIM)}, InvalidValueError, r"k must have shape \[3, 2, 32\]"),
        ({"v": torch.ones(3, KV_HEADS, DIM).half()}, InvalidTypeError, "v must have dtype torch.float32"),
        ({"v": torch.ones(3, KV_HEADS, DIM, device="meta")}, InvalidValueError, "v is on meta"),
        ({"k": None}, InvalidTypeError, "k must be a torch.Tensor"),
        ({"scale": float("nan")}, InvalidValueError, "scale must be finite"),
        ({"softcap": 0}, InvalidValueError, "softcap must be finite and above zero"),
        ({"visible_until": torch.ones(2).int()}, InvalidValueError, r"visible_until must have shape \[3\]"),
        ({"visible_until": torch.tensor([3, 3, 4])}, InvalidValueError, r"visible_until\[2\] is 4"),
        ({"batch_invariant": 1}, InvalidTypeError, "batch_invariant must be"),
        ({"sinks": torch.ones(2)}, InvalidValueError, r"sinks must have shape \[6\]"),
    ],
)
def test_a_refused_attend_writes_nothing_even_after_a_good_one(change, error, message):
    pool, manager = make_pool(num_query_heads=HEADS), BlockManager(64, 4)
    batch = pool.prepare(manager.plan([manager.open([1, 2, 3])]).layout)
    q, k = torch.ones(3, HEADS, DIM), torch.ones(3, KV_HEADS, DIM)
    batch.attend(0, q, k, k)
    with pytest.raises(error, match=message):
        batch.attend(**{"layer": 1, "q": q, "k": k, "v": k} | change)
    assert pool.caches(0)[0].any() and not pool.caches(1)[0].any()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_one_cuda_graph_serves_every_decode_step():
    """Capture fails if anything in `attend` waits for the GPU."""
    host = Host(device="cuda", dtype=torch.float16, layer_windows=[None, 8], num_blocks=128)
    host.pool.warmup()
    buffers = host.pool.fixed_buffers(max_tokens=4, max_sequences=4, max_blocks=80)
    sequences, graphs = [host.manager.open([*PROMPT, 100 + i]) for i in range(3)], {}

    def attend(batch, layer, *inputs):
        if layer not in graphs:
            graph, static = torch.cuda.CUDAGraph(), [x.clone() for x in inputs]
            with torch.cuda.graph(graph):
                graphs[layer] = graph, static, batch.attend(layer, *static)
        graph, static, out = graphs[layer]
        for buffer, x in zip(static, inputs):
            buffer.copy_(x)
        graph.replay()
        return out

    host.step(sequences[:1])
    host.step(sequences)
    for running in (sequences[:1], sequences, sequences[1:], sequences):
        host.step(running, attend=attend, buffers=buffers, shared_prefixes=True)


@pytest.mark.parametrize(("max_running", "exact", "padded"), [(4, [1, 0], [1, 0, -1]), (None, None, None)])
def test_indices_are_uploaded_and_padded_with_minus_one(max_running, exact, padded):
    pool = KVPool(num_layers=1, num_kv_heads=1, head_dim=8, num_blocks=8, block_size=4, backend="reference")
    manager = BlockManager(8, 4, max_running=max_running)
    buffers = pool.fixed_buffers(max_tokens=8, max_sequences=3, max_blocks=2)
    with manager.open([1]) as first, manager.open([2]) as second:
        with manager.plan([first, second]) as step:
            step.append([3, 4])
        with manager.plan([second, first]) as step:
            batches = [pool.prepare(step.layout, buffers=each) for each in (None, buffers)]
    assert [None if each.seq_indices is None else each.seq_indices.tolist() for each in batches] == [exact, padded]
