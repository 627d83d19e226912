"""What the stages of `gpu.py` share: the steps that they time, the clock, and compiling on every core.

With `--toy` among the arguments, sizes are tiny and Triton's interpreter runs them, so the times mean nothing.
"""

from __future__ import annotations

import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from prefixkv.attention import paged_attention
from prefixkv.core.scheduling.sharing import find_shared_prefixes
from prefixkv.pool import KV, KVPool, Latent

TOY = "--toy" in sys.argv
DEVICE, DTYPE, BLOCK = "cpu" if TOY else "cuda", torch.bfloat16, 16
# By the settings table's kinds of head: those of Llama 3, Qwen3-Next, Gemma 4 and an eighth of DeepSeek-V3.
LAYERS = {
    "128": KV(8, 128, num_query_heads=32),
    "256": KV(2, 256, num_query_heads=16),
    "576": KV(4, 512, num_query_heads=32),
    "latent": Latent(576, 512, num_query_heads=16),
}
if TOY:
    LAYERS |= {kind: KV(1, LAYERS[kind].head_dim, num_query_heads=2) for kind in ("128", "256", "576")}


class Run(NamedTuple):
    """Sequences of one shape."""

    sequences: int
    keys: int
    queries: int = 1

    def shrunk(self) -> Run:
        keys = 32 if self.keys < 4096 else 64
        return Run(min(self.sequences, 2), keys, keys if self.queries == self.keys else min(self.queries, 5))


class Shape(NamedTuple):
    name: str
    runs: list[Run]
    head: str = "128"
    kv_dtype: torch.dtype = DTYPE
    window: int | None = None
    shared: float = 0.0  # of the keys, which all sequences have in common


class Case:
    """A step of that shape, on shuffled pages."""

    def __init__(self, shape: Shape) -> None:
        self.runs = [run.shrunk() for run in shape.runs] if TOY else shape.runs
        self.name = f"{shape.name}: " + " + ".join(f"{n} x {queries} on {keys}" for n, keys, queries in self.runs)
        self.window, spec = shape.window and (24 if TOY else shape.window), LAYERS[shape.head]
        keys, queries = torch.tensor([run[1:] for run in self.runs for _ in range(run.sequences)]).unbind(1)
        pages = torch.randperm(int(keys.sum()) // BLOCK).split((keys // BLOCK).tolist())
        tables = torch.nn.utils.rnn.pad_sequence(pages, batch_first=True)
        tables[1:, : int(shape.shared * len(pages[0]))] = tables[0, : int(shape.shared * len(pages[0]))]
        arrays = [x.int() for x in (tables, torch.nn.functional.pad(queries.cumsum(0), (1, 0)), keys)]
        prefixes = find_shared_prefixes(*(x.numpy() for x in arrays), BLOCK)
        self.shared = torch.tensor(prefixes.table, device=DEVICE) if shape.shared else None
        self.arrays = [x.to(DEVICE) for x in arrays]

        options = {"dtype": DTYPE, "kv_dtype": shape.kv_dtype, "device": DEVICE, "backend": "triton"}
        self.pool = KVPool.from_layers([spec], num_blocks=sum(map(len, pages)), **options)
        self.caches = [x.copy_(torch.randn_like(x, dtype=DTYPE)) for x in self.pool.caches(0)]
        size = int(queries.sum()), spec.num_query_heads, spec.head_dim
        self.q = 3 * torch.randn(size, dtype=DTYPE, device=DEVICE)  # peaked, so that errors show

        seen = torch.cat([torch.arange(n - new, n) + 1 for n, new in zip(keys, queries)]).clamp(
            max=self.window or 2**30
        )
        self.flops = 2 * int(seen.sum()) * spec.num_query_heads * (spec.head_dim + spec.v_head_dim)
        # Of a decode, and only the distinct ones, so that reading a shared block again earns nothing.
        self.bytes = (int(seen.sum()) - prefixes.saved_tokens) * self.pool.bytes_per_block // BLOCK
        self.is_decode = len(self.q) == len(keys)

    def attend(self, **options: Any) -> Tensor:
        return paged_attention(self.q, *self.caches, *self.arrays, window=self.window, backend="triton", **options)

    def contiguous(self) -> Iterator[list[Tensor]]:
        """Each run's q, k and v as `[sequences, heads, tokens, dim]` in bf16, from the first key that a query sees."""
        queries = self.q.split([run.sequences * run.queries for run in self.runs])
        for run, q, tables in zip(self.runs, queries, self.arrays[0].split([run.sequences for run in self.runs])):
            first = max(0, run.keys - run.queries + 1 - (self.window or run.keys))
            k, v = (x.to(DTYPE)[tables[:, : run.keys // BLOCK]].flatten(1, 2)[:, first:] for x in self.caches)
            yield [x.transpose(1, 2).contiguous() for x in (q.unflatten(0, (run.sequences, -1)), k, v)]


@cache
def _larger_than_l2() -> Tensor:
    return torch.zeros(2**26, device=DEVICE)


def milliseconds(method: Callable[[], object]) -> float:
    """The device's own time, with a cold L2 cache."""
    if TOY:
        start = time.perf_counter()
        method()
        return 1e3 * (time.perf_counter() - start)
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(15)]
    for start, end in events:
        torch.cuda._sleep(2_000_000)  # lets Python run ahead, so that launching is not timed
        _larger_than_l2().sum()
        start.record()
        method()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in events[3:])


def seconds_left() -> float:
    """Until `gpu.py` stops this stage."""
    return float(os.environ.get("STAGE_DEADLINE", time.time() + 3600)) - time.time()


def on_every_core(function: Callable[[Any], Any], items: Sequence[Any], seconds: float) -> list[Any]:
    """Each item's result, or its exception. What the workers compile, this process then finds in the disk caches."""
    deadline, results = time.monotonic() + seconds, []
    with multiprocessing.get_context("spawn").Pool(min(len(items), len(os.sched_getaffinity(0)), 16)) as workers:
        for pending in [workers.apply_async(_try, (function, item)) for item in items]:
            pending.wait(max(0.0, deadline - time.monotonic()))
            results.append(pending.get() if pending.ready() else TimeoutError("out of time"))
    return results


def _try(function: Callable[[Any], Any], item: Any) -> Any:
    torch.set_num_threads(1)
    try:
        return function(item)
    except Exception as error:  # not every library's exceptions can be pickled
        return RuntimeError(describe(error))


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error)[:100]!r}"
