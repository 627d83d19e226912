"""Token hit rate against the size of the host tier, beside one pool as large as the two together.

    python -m benchmarks.tiers conversation_trace.jsonl --plot docs/images/host-tier.png

It runs real `Tiers` on a pool of one-byte KV, so the figures depend on neither the machine nor its load. It fails if
a curve falls anywhere.
"""

import argparse
from itertools import pairwise

import torch

from prefixkv import BlockManager, Full, Recurrent, Window
from prefixkv.pool import KVPool
from prefixkv.replay import read_trace
from prefixkv.tiers import Tiers

BLOCK = 256
POOL = 2048  # Blocks.
RATIOS = [0, 0.25, 0.5, 1, 1.5, 2, 3, 4, 8, 16]  # Of the host tier to the pool.
MODELS = {
    "full attention": {"groups": [Full()]},
    "1 full group, 5 windows of 512": {"groups": [Full()] + [Window(512)] * 5},
    "full and recurrent": {"groups": [Full()], "recurrent": Recurrent(blocks=8), "max_running": 1},
}


def hit_rate(trace, model, num_blocks, host_blocks=0):
    manager, tiers = BlockManager(num_blocks, BLOCK, **model), None
    if host_blocks:
        windows = list(manager.windows)
        shape = {"num_kv_heads": 1, "head_dim": 1, "kv_dtype": torch.float8_e4m3fn, "backend": "reference"}
        pool = KVPool(num_layers=len(windows), layer_windows=windows, num_blocks=num_blocks, block_size=BLOCK, **shape)
        tiers = Tiers(manager, pool, host_blocks=host_blocks)
    for request in trace._requests():
        with manager.open(request.prompt()) as sequence:
            while sequence.num_pending:
                with manager.plan([sequence], max_tokens=8192) as step:
                    pass
                if tiers:
                    tiers.pump(wait=not step.sequences)
    return manager.stats().cached_tokens / trace.prompt_tokens


def draw(curves, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, (tiered, pooled) in curves.items():
        [line] = axes.plot(RATIOS, [100 * rate for rate in tiered], marker="o", markersize=4, label=name)
        axes.plot(RATIOS, [100 * rate for rate in pooled], linestyle=":", color=line.get_color())
    axes.plot([], [], linestyle=":", color="grey", label="one pool of the same total size")
    axes.set(xlabel="Size of the host tier, in pools", ylabel="Token hit rate, %", xlim=0, ylim=0)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=130)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace")
    parser.add_argument("--plot", metavar="PATH")
    arguments, curves = parser.parse_args(), {}
    print("| Host tier, in pools | " + " | ".join(map(str, RATIOS)) + " |\n|---" + "|---" * len(RATIOS) + "|")
    with read_trace(arguments.trace) as trace:
        for name, model in MODELS.items():
            sizes = [int(ratio * POOL) for ratio in RATIOS]
            tiered = [hit_rate(trace, model, POOL, size) for size in sizes]
            curves[name] = tiered, [hit_rate(trace, model, POOL + size) for size in sizes]
            for label, rates in zip((name, "as one pool"), curves[name]):
                print(f"| {label} | " + " | ".join(f"{100 * rate:.1f}" for rate in rates) + " |", flush=True)
    if arguments.plot:
        draw(curves, arguments.plot)
    if falling := [name for name, (rates, _) in curves.items() if any(b < a for a, b in pairwise(rates))]:
        raise SystemExit(f"more host memory hit less with {' and '.join(falling)}")


if __name__ == "__main__":
    main()
