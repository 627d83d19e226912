"""The Triton kernels against copy bandwidth, SDPA, FlexAttention and FlashInfer. `gpu.py` runs this.

SDPA and FlexAttention get contiguous KV; prefixkv and FlashInfer get shuffled pages. Times are the device's own,
with a cold L2 cache. Rows are printed as they are measured, and the rivals that are slow to compile come last.
"""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec

import torch
import triton
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from prefixkv.attention import paged_attention
from prefixkv.core.scheduling.sharing import find_shared_prefixes
from prefixkv.pool import KVPool

TOY = "--toy" in sys.argv
DEVICE, DTYPE, BLOCK = "cpu" if TOY else "cuda", torch.bfloat16, 16
HEADS, KV_HEADS, DIM = (4, 1, 32) if TOY else (32, 8, 128)
# Name, sequences, keys, queries, share of the keys in common.
CASES = [
    ("decode", 64, 4096, 1, 0.0),
    ("decode", 16, 2048, 1, 0.0),
    ("decode", 1, 65536, 1, 0.0),
    ("decode, 90% shared", 16, 16384, 1, 0.9),
    ("prefill", 1, 8192, 8192, 0.0),
    ("prefill after a hit", 1, 8192, 512, 0.0),
]
if TOY:
    CASES = [("decode", 2, 64, 1, 0.0), ("decode, 90% shared", 3, 64, 1, 0.9)]
    CASES += [("prefill", 1, 32, 32, 0.0), ("prefill after a hit", 1, 64, 16, 0.0)]

Method = Callable[[], Tensor]  # gives [sequences, queries, heads, dim], or a view of that size


@cache
def _larger_than_l2() -> Tensor:
    return torch.zeros(2**26, device=DEVICE)


def milliseconds(method: Method) -> float:
    if TOY:
        start = time.perf_counter()
        method()
        return 1e3 * (time.perf_counter() - start)
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(25)]
    for start, end in events:
        torch.cuda._sleep(2_000_000)  # lets Python run ahead, so that launching is not timed
        _larger_than_l2().sum()
        start.record()
        method()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in events[5:])


def copy_bandwidth() -> float:
    """Bytes read and written per second."""
    source, target = torch.ones(2, 2**18 if TOY else 2**28, device=DEVICE)
    return 2 * source.nbytes / milliseconds(lambda: target.copy_(source)) * 1e3


class Case:
    def __init__(self, name: str, batch: int, keys: int, queries: int, shared: float) -> None:
        self.name, self.batch, self.keys, self.queries = f"{name}: {batch} x {queries} on {keys}", batch, keys, queries
        width = keys // BLOCK
        sizes = {"num_layers": 1, "num_kv_heads": KV_HEADS, "head_dim": DIM, "num_query_heads": HEADS}
        self.pool = KVPool(**sizes, num_blocks=batch * width, dtype=DTYPE, device=DEVICE, backend="triton")
        self.caches = [pages.normal_() for pages in self.pool.caches(0)]
        tables = torch.randperm(batch * width, dtype=torch.int32).view(batch, width)
        tables[1:, : int(shared * width)] = tables[0, : int(shared * width)]
        arrays = tables, torch.arange(batch + 1, dtype=torch.int32) * queries, torch.full((batch,), keys).int()
        self.shared = torch.tensor(find_shared_prefixes(*(x.numpy() for x in arrays), BLOCK).table, device=DEVICE)
        self.arrays, self.sharing = [x.to(DEVICE) for x in arrays], shared > 0
        self.q = 3 * torch.randn(batch * queries, HEADS, DIM, dtype=DTYPE, device=DEVICE)  # peaked, so errors show
        self.bytes = len(tables.unique()) * self.pool.bytes_per_block
        self.flops = 4 * batch * HEADS * DIM * queries * (keys - (queries - 1) / 2)

    def contiguous(self) -> tuple[Tensor, Tensor, Tensor]:
        """q, k and v as `[sequences, heads, tokens, dim]`."""
        k, v = (pages[self.arrays[0]].flatten(1, 2).transpose(1, 2).contiguous() for pages in self.caches)
        return self.q.view(self.batch, self.queries, HEADS, DIM).transpose(1, 2), k, v

    def prefixkv(self, share: bool = False) -> Method:
        shared = self.shared if share else None
        return lambda: paged_attention(self.q, *self.caches, *self.arrays, shared_prefixes=shared, backend="triton")

    def sdpa(self) -> Method:
        q, k, v = self.contiguous()
        if self.queries == 1:  # a group's query heads as rows, so that KV is read once
            return lambda: scaled_dot_product_attention(q.reshape(self.batch, KV_HEADS, -1, DIM), k, v)
        k, v = (x.repeat_interleave(HEADS // KV_HEADS, dim=1) for x in (k, v))  # which every fused kernel takes
        mask = None if self.queries == self.keys else causal_lower_right(self.queries, self.keys)
        return lambda: scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None).transpose(1, 2)

    def flex(self) -> Method:
        (q, k, v), cached, mask = self.contiguous(), self.keys - self.queries, None
        if self.queries > 1:
            mask = create_block_mask(lambda b, h, i, j: i + cached >= j, None, None, self.queries, self.keys, DEVICE)
        run = flex_attention if TOY else torch.compile(flex_attention, dynamic=False)
        return lambda: run(q, k, v, block_mask=mask, enable_gqa=True).transpose(1, 2)

    def flashinfer(self) -> Method:
        import flashinfer

        tables, query_start, _ = self.arrays
        indptr = torch.arange(self.batch + 1, dtype=torch.int32, device=DEVICE) * tables.shape[1]
        plan = indptr, tables.flatten(), torch.full_like(indptr[1:], BLOCK), HEADS, KV_HEADS, DIM, BLOCK
        workspace = torch.zeros(2**28, dtype=torch.uint8, device=DEVICE)
        if self.queries == 1:
            wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, "HND", use_tensor_cores=True)
            wrapper.plan(*plan, q_data_type=DTYPE, kv_data_type=DTYPE)
        else:
            wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "HND")
            wrapper.plan(query_start, *plan, causal=True, q_data_type=DTYPE, kv_data_type=DTYPE)
        pages = tuple(x.transpose(1, 2).contiguous() for x in self.caches)
        return lambda: wrapper.run(self.q, pages)


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    chip = "Triton's interpreter, so the times mean nothing" if TOY else torch.cuda.get_device_name()
    bandwidth = copy_bandwidth()
    print(f"{chip}; torch {torch.__version__}, Triton {triton.__version__}; copy bandwidth {bandwidth / 1e9:.0f} GB/s")
    print(f"{DTYPE}, {HEADS}/{KV_HEADS} heads of {DIM}, blocks of {BLOCK}")
    print("Aims on an H100: decode at 85% of copy bandwidth, prefill at 80% of SDPA's speed.\n")
    print("| Case | Method | ms | Rate | Speed against SDPA |\n|---|---|---|---|---|")
    cases, baselines = [Case(*case) for case in CASES], {}
    cases[0].pool.warmup()

    def measure(case: Case, name: str, method: Method) -> None:
        result, ms = method().reshape(case.q.shape), milliseconds(method)
        expected, baseline = baselines.setdefault(case.name, (result, ms))
        torch.testing.assert_close(result, expected, atol=0.06, rtol=0.03)
        rate = f"{case.flops / ms / 1e9:.0f} TFLOP/s"
        if case.queries == 1:  # of the distinct bytes, so that reading a shared block again earns nothing
            rate = f"{case.bytes / ms * 1e3 / bandwidth:.0%} of copy bandwidth"
        print(f"| {case.name} | {name} | {ms:.3f} | {rate} | {baseline / ms:.0%} |")

    for case in cases:
        measure(case, "SDPA", case.sdpa())
        measure(case, "prefixkv", case.prefixkv())
        if case.sharing:
            measure(case, "prefixkv, shared_prefixes", case.prefixkv(share=True))
    rivals = {"FlexAttention": Case.flex}
    if not TOY and find_spec("flashinfer"):
        rivals["FlashInfer"] = Case.flashinfer
    for name, build in rivals.items():
        for case in cases:
            try:
                measure(case, name, build(case))
            except Exception as error:  # another library's failure is a result, not a reason to lose the rest
                print(f"| {case.name} | {name} | failed: {type(error).__name__}: {str(error)[:100]!r} | | |")


if __name__ == "__main__":
    main()
