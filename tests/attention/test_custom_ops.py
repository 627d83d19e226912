"""The calls as torch custom ops."""

import pytest
import torch

from prefixkv.attention import paged_attention, write_kv
from tests.attention.cases import Case, assert_close, dense, nan_caches


@pytest.mark.parametrize("layout", ["NHD", "paired"])
@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_graph_serves_every_step(layout):
    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def layer(q, k, v, caches, slots, tables, sinks):
        write_kv(k, v, *caches, slots)
        return paged_attention(2 * q, *caches, *tables, window=9, softcap=5.0, sinks=sinks, return_lse=True)

    torch._dynamo.reset()
    caches, sinks = nan_caches(5, 7, 2, 32, 32, torch.float32, layout), torch.randn(4)
    q, (k, v) = torch.randn(20, 4, 32), torch.randn(2, 20, 2, 32)
    expected = dense(2 * q, k, v, window=9, softcap=5.0, sinks=sinks)
    for start, end in ((0, 11), (11, 14), (14, 20)):
        tables = [torch.tensor(x) for x in ([[1, 2, 3]], [0, end - start], [end])]
        got = layer(*(x[start:end].clone() for x in (q, k, v)), caches, torch.arange(start, end) + 7, tables, sinks)
        for ours, theirs in zip(got, expected):
            assert_close(ours, theirs[start:end])
    assert torch.equal(caches[0].flatten(0, 1)[7:27], k)


def test_the_schemas_tell_the_truth_about_mutation():
    (q, k_cache, v_cache, *tables), _, _, _ = Case([(20, 3)]).build()
    caches, (k, v) = (k_cache.nan_to_num(), v_cache.nan_to_num()), torch.randn(2, 3, 2, 32)
    checks = "test_schema", "test_faketensor"
    torch.library.opcheck(
        torch.ops.prefixkv.write_kv, (k, v, *caches, torch.arange(3), 1.0, 1.0, "cpu"), test_utils=checks
    )
    outputs = torch.zeros_like(q), torch.zeros(3, 4)
    arguments = q, *caches, *tables, None, None, None, *outputs, 0.2, None, None, 1.0, 1.0, "cpu"
    torch.library.opcheck(torch.ops.prefixkv.paged_attention, arguments, test_utils=checks)
