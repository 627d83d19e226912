"""The Triton kernels against copy bandwidth, SDPA, FlexAttention and FlashInfer. `gpu.py` runs this.

SDPA and FlexAttention get contiguous bf16 KV, and one call for each shape of sequence. prefixkv and FlashInfer get
shuffled pages. Rows are printed as they are measured, and the rivals that are slow to compile come last.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import torch
import triton
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.gpu_cases import (
    BLOCK,
    DEVICE,
    DTYPE,
    TOY,
    Case,
    Run,
    Shape,
    describe,
    milliseconds,
    on_every_core,
    seconds_left,
)

DECODE, PREFILL, FP8 = [Run(64, 4096)], [Run(1, 8192, 8192)], torch.float8_e4m3fn
SHAPES = [
    Shape("decode", DECODE),
    Shape("decode", [Run(16, 2048)]),
    Shape("decode", [Run(1, 65536)]),
    Shape("uneven decode", [Run(1, 131072), Run(127, 512)]),
    Shape("decode, 90% shared", [Run(16, 16384)], shared=0.9),
    Shape("decode, fp8", DECODE, kv_dtype=FP8),
    Shape("decode, window", [Run(64, 8192)], window=4096),
    Shape("decode, heads of 256", [Run(64, 8192)], head="256"),
    Shape("decode, latent", [Run(64, 8192)], head="latent"),
    Shape("mixed", [Run(1, 4096, 1024), Run(32, 4096)]),
    Shape("prefill", PREFILL),
    Shape("prefill after a hit", [Run(1, 8192, 512)]),
    Shape("prefill, fp8", PREFILL, kv_dtype=FP8),
    Shape("prefill, window", PREFILL, window=1024),
    Shape("prefill, heads of 256", PREFILL, head="256"),
]

Method = Callable[[], list[Tensor]]  # gives the step's rows in pieces, each of which reshapes to [tokens, heads, v_dim]


def ours(case: Case, **options: object) -> Method:
    return lambda: [case.attend(**options)]


def _for_each_run(attention: Callable[..., Callable[[], Tensor]], case: Case) -> Method:
    calls = [attention(*inputs, case.window) for inputs in case.contiguous()]
    return lambda: [call() for call in calls]


def _mask(q: Tensor, k: Tensor, window: int | None) -> Callable[..., Tensor]:
    cached = k.shape[2] - q.shape[2]
    if window is None:
        return lambda batch, head, query, key: query + cached >= key
    return lambda batch, head, query, key: (query + cached >= key) & (query + cached < key + window)


def sdpa(q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Callable[[], Tensor]:
    (batch, kv_heads, keys, dim), queries = k.shape, q.shape[2]
    if queries == 1:  # a group's query heads as rows, so that KV is read once
        return lambda: scaled_dot_product_attention(q.view(batch, kv_heads, -1, dim), k, v)
    k, v = (x.repeat_interleave(q.shape[1] // kv_heads, dim=1) for x in (k, v))  # which every fused kernel takes
    mask = None if queries == keys else causal_lower_right(queries, keys)
    if window:
        mask = _mask(q, k, window)(0, 0, torch.arange(queries)[:, None], torch.arange(keys)).to(DEVICE)
    return lambda: scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None).transpose(1, 2)


def flex(q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Callable[[], Tensor]:
    torch._dynamo.config.recompile_limit = 64  # or later cases would run uncompiled
    mask = create_block_mask(_mask(q, k, window), None, None, q.shape[2], k.shape[2], DEVICE)
    run = flex_attention if TOY else torch.compile(flex_attention, dynamic=False)
    return lambda: run(q, k, v, block_mask=mask if q.shape[2] > 1 else None, enable_gqa=True).transpose(1, 2)


def flashinfer(case: Case) -> Method:
    import flashinfer

    (tables, query_start, seq_lens), (_, heads, dim), k_cache = case.arrays, case.q.shape, case.caches[0]
    indptr = torch.nn.functional.pad((seq_lens // BLOCK).cumsum(0), (1, 0)).int()
    pages = tables[torch.arange(tables.shape[1], device=DEVICE) < seq_lens[:, None] // BLOCK]
    plan = indptr, pages, torch.full_like(seq_lens, BLOCK), heads, k_cache.shape[2], dim, BLOCK
    options = {"q_data_type": DTYPE, "kv_data_type": k_cache.dtype, "window_left": (case.window or 0) - 1}
    workspace = torch.zeros(2**28, dtype=torch.uint8, device=DEVICE)
    if case.is_decode:
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, "HND", use_tensor_cores=True)
        wrapper.plan(*plan, **options)
    else:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "HND")
        wrapper.plan(query_start, *plan, causal=True, **options)
    caches = tuple(x.transpose(1, 2).contiguous() for x in case.caches)
    return lambda: [wrapper.run(case.q, caches)]


def rows(case: Case, method: Method) -> Tensor:
    return torch.cat([piece.reshape(-1, case.q.shape[1], piece.shape[-1]) for piece in method()])


@torch.no_grad()
def compile_for(shape: Shape) -> None:
    case = Case(shape)
    case.pool.warmup()
    _for_each_run(flex, case)()


def copy_bandwidth() -> float:
    """Bytes read and written per second."""
    source, target = torch.ones(2, 2**18 if TOY else 2**28, device=DEVICE)
    return 2 * source.nbytes / milliseconds(lambda: target.copy_(source)) * 1e3


@torch.no_grad()
def main() -> None:
    on_every_core(compile_for, SHAPES[:1] if TOY else SHAPES, seconds_left() / 2)
    torch.manual_seed(0)
    chip = "Triton's interpreter, so the times mean nothing" if TOY else torch.cuda.get_device_name()
    bandwidth = copy_bandwidth()
    print(f"{chip}; torch {torch.__version__}, Triton {triton.__version__}; copy bandwidth {bandwidth / 1e9:.0f} GB/s")
    print("Aims on an H100: decode at 90% of copy bandwidth, and no case slower than FlexAttention.\n")
    print("| Case | Method | ms | Rate | Speed of prefixkv over it |\n|---|---|---|---|---|")
    cases, first = [Case(shape) for shape in SHAPES], {}

    def measure(case: Case, name: str, method: Method) -> None:
        result, ms = rows(case, method), milliseconds(method)
        expected, our_ms = first.setdefault(case.name, (result, ms))
        torch.testing.assert_close(result, expected, atol=0.06, rtol=0.03)
        rate = f"{case.flops / ms / 1e9:.0f} TFLOP/s"
        if case.is_decode:
            rate = f"{case.bytes / ms * 1e3 / bandwidth:.0%} of copy bandwidth"
        print(f"| {case.name} | {name} | {ms:.3f} | {rate} | {ms / our_ms:.2f}x |")

    for case in cases:
        measure(case, "prefixkv", ours(case, shared_prefixes=case.shared))
        if case.shared is not None:
            measure(case, "without shared_prefixes", ours(case))
        measure(case, "with batch_invariant", ours(case, batch_invariant=True))
        measure(case, "SDPA", _for_each_run(sdpa, case))
    rivals = {"FlexAttention": partial(_for_each_run, flex)}
    if not TOY and find_spec("flashinfer"):
        rivals["FlashInfer"] = flashinfer
    for name, build in rivals.items():
        for case in cases:
            try:
                if seconds_left() < 15:
                    raise TimeoutError("out of time")
                measure(case, name, build(case))
            except Exception as error:  # another library's failure is a result, not a reason to lose the rest
                print(f"| {case.name} | {name} | failed: {describe(error)} | | |")


if __name__ == "__main__":
    main()
