"""The CPU back end against vLLM's C++ kernel and the best that torch can do, side by side.

    make peers
    .venv-peers/bin/python -m benchmarks.attention_cpu [--threads 1 2] [--repeats 15] [--toy]

Pages are shuffled and the methods take turns, so that they see the same machine. Times are medians. Every method's
output is compared with the others' before it is timed. Outside the peers' environment, vLLM is left out.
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

from benchmarks.peers import vllm_attention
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

    def paged(self, share: bool = False, **options: bool) -> Callable[[], Tensor]:
        arrays = self.tables, self.query_start, self.seq_lens
        shared = find_shared_prefixes(*(array.numpy() for array in arrays), BLOCK) if share else None
        return lambda: paged_attention(self.q, self.k, self.v, *arrays, shared_prefixes=shared, **options)

    def contestants(self) -> dict[str, Callable[[], Tensor]]:
        methods = {"ours": self.paged(), "invariant": self.paged(batch_invariant=True)}
        if vllm_attention.LIBRARIES.exists():
            keys, values = (cache[self.tables].flatten(1, 2) for cache in (self.k, self.v))
            methods["vllm"] = vllm_attention.attention(self.q, keys, values, self.query_start)
        if len(self.q) == len(self.tables):
            return methods | {"torch": self.gathered()}
        return methods | self.contiguous()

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
        k, v = (cache[self.tables].flatten(1, 2).transpose(1, 2).contiguous() for cache in (self.k, self.v))
        q = self.q.unflatten(0, (len(k), -1)).transpose(1, 2).contiguous()
        queries, keys = q.shape[2], k.shape[2]
        mask = torch.full((queries, keys), -torch.inf, dtype=q.dtype).triu(keys - queries + 1)
        folded, masks = q.view(len(q), KV_HEADS, -1, DIM), mask.repeat(HEADS // KV_HEADS, 1)
        causal = {"is_causal": True} if queries == keys else {"attn_mask": mask}
        return {
            "torch": lambda: sdpa(q, k, v, **causal, enable_gqa=True).transpose(1, 2).flatten(0, 1),
            "torch, folded": lambda: sdpa(folded, k, v, masks).reshape(q.shape).transpose(1, 2).flatten(0, 1),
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


def report(case: str, dtype: str, times: dict[str, float], note: str = "") -> None:
    def ratio(method: str) -> str:
        variants = [ms for name, ms in times.items() if name.startswith(method)]
        return f"{min(variants) / times['ours']:.2f}x" if variants else ""

    cells = torch.get_num_threads(), case, dtype, f"{times['ours']:.2f}", *map(ratio, ("vllm", "torch", "invariant"))
    print("|", " | ".join(map(str, cells)), "|", note, "|", flush=True)


def compare(name: str, context: int, bandwidth: float, repeats: int) -> None:
    dtype = DTYPES[name]
    shapes = [("decode", 16, context, 1), ("decode", 1, 16 * context, 1), ("drafts", 16, context, 5)]
    shapes += [("after a hit", 1, context, context // 16), ("prefill", 1, context // 2, context // 2)]
    for work, batch, length, queries in shapes:
        case = Case.make(dtype, batch, length, queries)
        times = race(case.contestants(), repeats)
        share = 2 * case.k.nbytes / times["ours"] / 1e6 / bandwidth
        note = f"{share:.0%} of a read bandwidth of {bandwidth:.0f} GB/s" if queries == 1 else ""
        report(f"{work}, {batch} x {queries:,} on {length:,}", name, times, note)
    for length in (context, 8 * context):  # the shorter prefix fits in a last-level cache
        case = Case.make(dtype, 16, length, shared=0.9)
        times = race({"ours": case.paged(share=True), "plain": case.paged()}, repeats)
        note = f"{times['plain'] / times['ours']:.2f}x our plain decode"
        report(f"decode, 16 x 1 on {length:,}, 90% shared", name, times, note)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, nargs="+", default=sorted({1, torch.get_num_threads()}))
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--toy", action="store_true", help="tiny sizes, to check that the script runs")
    args = parser.parse_args()
    context, repeats = (256, 1) if args.toy else (2048, args.repeats)
    torch.manual_seed(0)
    print(f"{processor()}; torch {torch.__version__}; {HEADS}/{KV_HEADS} heads of {DIM}, blocks of {BLOCK}\n")
    print("| Threads | Case | dtype | ms | Speed over vLLM | Over torch | Time with batch_invariant | Note |")
    print("|---|---|---|---|---|---|---|---|")
    for threads in args.threads:
        torch.set_num_threads(threads)
        for name in DTYPES:
            compare(name, context, read_bandwidth(2**22 if args.toy else 2**29, repeats), repeats)
        for batch, length in ((1, context // 32), (1, context), (16, context // 4)):
            report(f"30 layers with matmuls, {batch} x {length:,}", "fp32", inside_a_forward(batch, length, repeats))


if __name__ == "__main__":
    main()
