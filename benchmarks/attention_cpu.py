"""The CPU back end against the best that torch can do, side by side.

    python benchmarks/attention_cpu.py [--threads 1 2] [--repeats 15] [--toy]

Pages are shuffled and the methods take turns, so that they see the same machine. Times are medians. Every method's
output is compared with the others' before it is timed.
"""

from __future__ import annotations

import argparse
import platform
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa

from prefixkv import BlockManager
from prefixkv.attention import paged_attention
from prefixkv.core.scheduling.sharing import find_shared_prefixes
from prefixkv.pool import KVPool

HEADS, KV_HEADS, DIM, BLOCK = 32, 8, 128, 16
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


@dataclass
class Case:
    q: Tensor
    k: Tensor
    v: Tensor
    tables: Tensor
    query_start: Tensor
    seq_lens: Tensor

    @classmethod
    def make(cls, dtype: torch.dtype, batch: int, context: int, queries: int = 1, shared: float = 0.0) -> Case:
        width = context // BLOCK
        pool = KVPool(num_layers=1, num_kv_heads=KV_HEADS, head_dim=DIM, num_blocks=batch * width, dtype=dtype)
        pool.warmup()
        k, v = (cache.copy_(torch.randn(cache.shape)) for cache in pool.caches(0))
        tables = torch.randperm(batch * width, dtype=torch.int32).view(batch, width)
        tables[1:, : int(shared * width)] = tables[0, : int(shared * width)]
        q = torch.randn(batch * queries, HEADS, DIM).to(dtype)
        starts = torch.arange(batch + 1, dtype=torch.int32) * queries
        return cls(q, k, v, tables, starts, torch.full((batch,), context, dtype=torch.int32))

    def paged(self, share: bool = False) -> Callable[[], Tensor]:
        arrays = self.tables, self.query_start, self.seq_lens
        shared = find_shared_prefixes(*(array.numpy() for array in arrays), BLOCK) if share else None
        return lambda: paged_attention(self.q, self.k, self.v, *arrays, shared_prefixes=shared)

    def gathered(self) -> Callable[[], Tensor]:
        """Decode in torch: gather each sequence into a reused buffer, and pass a group's query heads as rows."""
        # torch gets its own copy of the pool, in which one head's page is one contiguous row.
        pages = [cache.transpose(1, 2).reshape(-1, BLOCK * DIM) for cache in (self.k, self.v)]
        buffers = [self.k.new_empty(KV_HEADS * self.tables.shape[1], BLOCK * DIM) for _ in pages]
        rows = (self.tables[:, None] * KV_HEADS + torch.arange(KV_HEADS)[:, None]).flatten(1)

        def run() -> Tensor:
            out = torch.empty_like(self.q)
            for i, index in enumerate(rows):
                k, v = (
                    torch.index_select(p, 0, index, out=b).view(1, KV_HEADS, -1, DIM) for p, b in zip(pages, buffers)
                )
                out[i] = sdpa(self.q[i].view(1, KV_HEADS, -1, DIM), k, v).reshape(HEADS, DIM)
            return out

        return run

    def contiguous(self) -> dict[str, Callable[[], Tensor]]:
        """Prefill in torch on KV that is already contiguous, with and without folding the query heads."""
        k, v = (cache[self.tables[0]].flatten(0, 1).transpose(0, 1)[None].contiguous() for cache in (self.k, self.v))
        q = self.q.transpose(0, 1)[None].contiguous()
        queries, keys = q.shape[2], k.shape[2]
        mask = torch.full((queries, keys), -torch.inf, dtype=q.dtype).triu(keys - queries + 1)
        folded, masks = q.view(1, KV_HEADS, -1, DIM), mask.repeat(HEADS // KV_HEADS, 1)
        return {
            "gqa": lambda: sdpa(q, k, v, mask, enable_gqa=True)[0].transpose(0, 1),
            "folded": lambda: sdpa(folded, k, v, masks).reshape(HEADS, queries, DIM).transpose(0, 1),
        }


def race(methods: dict[str, Callable[[], Tensor]], repeats: int) -> dict[str, float]:
    """Each method's median time in ms."""
    first, *others = (method() for method in methods.values())
    tolerance = 1e-4 if first.dtype == torch.float32 else 2e-2
    for other in others:
        torch.testing.assert_close(other, first, atol=tolerance, rtol=tolerance)
    times: dict[str, list[float]] = {name: [] for name in methods}
    for _ in range(repeats):
        for name, method in methods.items():
            start = time.perf_counter()
            method()
            times[name].append(1e3 * (time.perf_counter() - start))
    return {name: statistics.median(values) for name, values in times.items()}


def read_bandwidth(size: int, repeats: int) -> float:
    """GB/s of the faster of two reductions over `size` bytes of a pool's memory."""
    pool = KVPool(num_layers=1, num_kv_heads=KV_HEADS, head_dim=DIM, memory_bytes=size)
    k = pool.caches(0)[0]
    flat = k.as_strided((pool.nbytes // 4,), (1,)).fill_(1.0)
    times = [race({"read": read}, repeats)["read"] for read in (flat.sum, flat.amax)]
    return pool.nbytes / min(times) / 1e6


def inside_a_forward(batch: int, context: int, repeats: int) -> dict[str, float]:
    """One decode step of 30 small layers, in which matrix products keep torch's threads busy between the calls.

    `ours` is what `Engine` runs: `prepare`, then `attend`. `torch` is what transformers runs: append, then SDPA.
    """
    layers, heads, kv_heads, dim = 30, 9, 3, 64
    pool = KVPool(num_layers=layers, num_kv_heads=kv_heads, head_dim=dim, num_blocks=batch * (context // BLOCK + 1))
    pool.warmup()
    manager = BlockManager(pool.num_blocks, BLOCK, prefix_cache=False)
    sequences = [manager.open(tokens) for tokens in torch.arange(context).expand(batch, -1)]
    manager.plan(sequences, counts=[context - 1] * batch).commit()
    layout = manager.plan(sequences).layout
    for layer in range(layers):
        for cache in pool.caches(layer):
            cache.zero_()  # pages that were never written would all be one page of zeros, always in cache
    past = torch.zeros(layers, 2, batch, kv_heads, context - 1, dim)
    weights, x = torch.randn(layers, 6144, heads * dim) / 24, torch.randn(batch, heads * dim)

    def project(layer: int) -> tuple[Tensor, ...]:
        return (
            (x @ weights[layer].T)
            .view(batch, -1, dim)[:, : heads + 2 * kv_heads]
            .split([heads, kv_heads, kv_heads], dim=1)
        )

    def ours() -> Tensor:
        step = pool.prepare(layout)
        return [step.attend(layer, *project(layer)) for layer in range(layers)][-1]

    def theirs() -> Tensor:
        for layer in range(layers):
            q, *new = (t[:, :, None] for t in project(layer))
            out = sdpa(q, *(torch.cat(pair, dim=2) for pair in zip(past[layer], new)), enable_gqa=True)
        return out[:, :, 0]

    return race({"ours": ours, "torch": theirs}, repeats)


def processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.split(": ")[1] for line in lines if line.startswith("model name")), platform.processor())
    return f"{name}, {torch.backends.cpu.get_cpu_capability()}"


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, nargs="+", default=sorted({1, torch.get_num_threads()}))
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--toy", action="store_true", help="tiny sizes, to check that the script runs")
    args = parser.parse_args()
    context, repeats = (160, 1) if args.toy else (2048, args.repeats)
    torch.manual_seed(0)
    print(f"{processor()}; torch {torch.__version__}; {HEADS}/{KV_HEADS} heads of {DIM}, blocks of {BLOCK}\n")
    print("| Threads | Case | dtype | Baseline | Baseline ms | prefixkv ms | Speed-up | Share of read bandwidth |")
    print("|---|---|---|---|---|---|---|---|")
    for threads in args.threads:
        torch.set_num_threads(threads)
        bandwidth = read_bandwidth(2**22 if args.toy else 2**29, repeats)

        def report(case: str, dtype: str, baseline: str, times: dict[str, float], note: str = "", n=threads) -> None:
            ours = times.pop("ours")
            best = min(times.values())
            print(f"| {n} | {case} | {dtype} | {baseline} | {best:.2f} | {ours:.2f} | {best / ours:.2f}x | {note} |")

        for name, dtype in DTYPES.items():
            for batch, length in ((16, context), (1, 16 * context)):
                case = Case.make(dtype, batch, length)
                times = race({"ours": case.paged(), "torch": case.gathered()}, repeats)
                share = 2 * case.k.numel() * dtype.itemsize / times["ours"] / 1e6 / bandwidth
                note = f"{share:.0%} of {bandwidth:.0f} GB/s"
                report(f"decode, {batch} x {length:,}", name, "gather, folded SDPA", times, note)
            for length in (context, 8 * context):  # the shorter prefix fits in a last-level cache
                case = Case.make(dtype, 16, length, shared=0.9)
                times = race({"ours": case.paged(share=True), "plain": case.paged()}, repeats)
                report(f"decode, 16 x {length:,}, 90% shared", name, "our plain path", times)
            for queries in (context // 64, context // 16, context // 4):
                case = Case.make(dtype, 1, context, queries)
                times = race({"ours": case.paged(), **case.contiguous()}, max(1, repeats // 3))
                report(f"prefill {queries} after a hit of {context - queries:,}", name, "contiguous SDPA", times)
        for batch, length in ((1, context // 32), (1, context), (16, context // 4)):
            times = inside_a_forward(batch, length, repeats)
            report(f"30 layers with matmuls, {batch} x {length:,}", "fp32", "append, SDPA", times)


if __name__ == "__main__":
    main()
