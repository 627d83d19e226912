"""Bad arguments get an error that names them."""

import pytest
import torch

from prefixkv.attention import paged_attention, write_kv
from prefixkv.errors import InvalidTypeError, InvalidValueError
from tests.attention.cases import Case

NAMES = ["q", "k_cache", "v_cache", "block_tables", "query_start", "seq_lens"]


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def good():
    """Two sequences in a cache of 4 blocks of 16, with 4/2 heads of 32."""
    return dict(zip(NAMES, Case([(20, 3), (9, 1)]).build()[0]))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": [[1.0]]}, InvalidTypeError, "q must be a torch.Tensor, not list"),
        ({"q": torch.zeros(1, 4, 4, 32)}, InvalidValueError, r"q must have shape \[tokens, heads, 32\]"),
        ({"q": torch.zeros(4, 4, 64)}, InvalidValueError, r"not \[4, 4, 64\]"),
        ({"q": torch.zeros(4, 3, 32)}, InvalidValueError, "3 query heads are not a positive multiple of 2"),
        ({"q": torch.zeros(4, 0, 32)}, InvalidValueError, "0 query heads"),
        ({"q": torch.zeros(4, 4, 32).double()}, InvalidTypeError, "q must have dtype .* not torch.float64"),
        ({"q": torch.zeros(4, 4, 32).half()}, InvalidTypeError, "cannot use a torch.float32 cache"),
        ({"q": torch.zeros(4, 4, 32, device="meta")}, InvalidValueError, "q is on meta, but the cache is on cpu"),
        ({"v_cache": torch.zeros(3, 16, 2, 32)}, InvalidValueError, r"v_cache must have shape \[4, 16, 2, v_dim\]"),
        ({"v_cache": torch.zeros(4, 16, 2, 32).half()}, InvalidTypeError, "v_cache must have dtype torch.float32"),
        ({"v_cache": torch.zeros(4, 16, 2, 577)}, InvalidValueError, "head size 577, and the limit is 576"),
        ({"v_cache": torch.zeros(4, 16, 2, 0)}, InvalidValueError, "v_cache is empty"),
        ({"k_cache": torch.zeros(4, 16, 2, 64)[..., ::2]}, InvalidValueError, "last axis of k_cache"),
        ({"block_tables": torch.zeros(2, 3)}, InvalidTypeError, "block_tables must have dtype torch.int32"),
        ({"block_tables": ints([[0, 1]])}, InvalidValueError, r"block_tables must have shape \[2, width\]"),
        ({"query_start": ints([0, 3])}, InvalidValueError, r"query_start must have shape \[3\]"),
        ({"seq_lens": ints([20, 9]).numpy()}, InvalidTypeError, "seq_lens must be a torch.Tensor, not ndarray"),
        ({"window": 0}, InvalidValueError, "window must be from 1"),
        ({"window": 4.0}, InvalidTypeError, "window must be an int"),
        ({"chunk": 0}, InvalidValueError, "chunk must be from 1"),
        ({"visible_until": ints([20, 9])}, InvalidValueError, r"visible_until must have shape \[4\]"),
        ({"visible_until": torch.ones(4)}, InvalidTypeError, "visible_until must have dtype torch.int32"),
        ({"batch_invariant": "no"}, InvalidTypeError, "batch_invariant must be"),
        ({"softcap": -1.0}, InvalidValueError, "softcap must be finite and above zero"),
        ({"scale": float("nan")}, InvalidValueError, "scale must be finite"),
        ({"k_scale": torch.ones(())}, InvalidTypeError, "k_scale must be a number"),
        ({"sinks": torch.zeros(2)}, InvalidValueError, r"sinks must have shape \[4\]"),
        ({"alibi_slopes": [0.5] * 4}, InvalidTypeError, "alibi_slopes must be a torch.Tensor"),
        ({"out": torch.zeros(3, 4, 32)}, InvalidValueError, r"out must have shape \[4, 4, 32\]"),
        ({"out": torch.zeros(4, 4, 1).expand(4, 4, 32)}, InvalidValueError, "last axis of out"),
        ({"shared_prefixes": True}, InvalidTypeError, "shared_prefixes must be"),
        ({"backend": "cuda"}, InvalidValueError, "backend must be one of 'auto', 'triton', 'cpu', 'reference'"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        paged_attention(**good() | change)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"block_tables": ints([[0, 4], [1, 0]])}, r"block_tables\[0\] holds block 4, but the cache has 4"),
        ({"block_tables": ints([[0, 1], [-1, 0]])}, r"block_tables\[1\] holds block -1"),
        ({"block_tables": torch.tensor([[0, 1], [2**32, 0]])}, "holds block 4294967296"),
        ({"block_tables": ints([[0], [1]])}, r"seq_lens\[0\] is 20, but block_tables has room for 1 blocks"),
        ({"seq_lens": ints([2, 9])}, "must count the sequence's 3 queries"),
        ({"seq_lens": ints([20, -9])}, r"seq_lens\[1\] is -9"),
        ({"visible_until": ints([20, 20, 20, 10])}, r"visible_until\[3\] is 10"),
        ({"visible_until": ints([20, -1, 20, 9])}, r"visible_until\[1\] is -1"),
        ({"query_start": ints([0, 3, 5])}, "at most the 4 rows of q"),
        ({"query_start": ints([0, 4, 3])}, "query_start must rise"),
        ({"query_start": ints([-1, 3, 4])}, "query_start must rise"),
    ],
)
def test_tables_that_point_outside(backend, change, message):
    out = torch.full((4, 4, 32), 7.0)
    with pytest.raises(InvalidValueError, match=message):
        paged_attention(**good() | change, out=out, backend=backend)
    assert (out == 7).all()


def test_shared_prefixes_of_another_step():
    arguments, options, _, _ = Case([(40, 1), (41, 1)], prefixes={1: (0, 2)}).build()
    arguments[3][1, 0] = arguments[3][1, 1]
    with pytest.raises(InvalidValueError, match="take it from the same step"):
        paged_attention(*arguments, **options)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"slots": ints([0, 8])}, InvalidValueError, "slot 8 is outside a cache of 2 blocks of 4"),
        ({"slots": ints([0])}, InvalidValueError, r"slots must have shape \[2\]"),
        ({"slots": torch.zeros(2)}, InvalidTypeError, "slots must have dtype"),
        ({"k": torch.ones(2, 2, 32)}, InvalidValueError, r"k must have shape \[tokens, 1, 32\]"),
        ({"v": torch.ones(3, 1, 32)}, InvalidValueError, r"v must have shape \[2, 1, 32\]"),
        ({"v": torch.ones(2, 1, 32).half()}, InvalidTypeError, "v must have dtype torch.float32"),
        ({"v_scale": 0}, InvalidValueError, "v_scale must be finite and above zero"),
    ],
)
def test_a_refused_write_changes_nothing(backend, change, error, message):
    caches, ones = torch.zeros(2, 2, 4, 1, 32), torch.ones(2, 1, 32)
    arguments = {"k": ones, "v": ones, "k_cache": caches[0], "v_cache": caches[1], "slots": ints([0, 1])}
    with pytest.raises(error, match=message):
        write_kv(**arguments | change, backend=backend)
    assert not caches.any()


def test_a_latent_cache_has_one_scale():
    k_cache, k = torch.zeros(1, 4, 1, 48), torch.ones(1, 1, 48)
    with pytest.raises(InvalidValueError, match=r"v_scale must equal k_scale=0\.25, not be 1\.0"):
        write_kv(k, k[..., :32], k_cache, k_cache[..., :32], ints([0]), k_scale=0.25)
    assert not k_cache.any()


def test_triton_on_cpu_tensors_names_the_interpreter():
    with pytest.raises(InvalidValueError, match="TRITON_INTERPRET=1"):
        paged_attention(**good(), backend="triton")
