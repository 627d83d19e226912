"""The time that Python spends on one layer's `attend` with the Triton back end, outside a CUDA graph.

    python -m benchmarks.layer_cost

Without a GPU, the kernels are compiled for an H100 and everything runs but the driver's own launch.
"""

import time

import torch

from benchmarks.timing import summary, take_turns
from prefixkv import BlockManager
from prefixkv.pool import KVPool
from tests.attention.absent_gpu import pretend

LAYERS = 32
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def measure(counts, context):
    sizes = {"num_layers": LAYERS, "num_kv_heads": 8, "head_dim": 128, "num_blocks": len(counts) * context // 16}
    pool = KVPool(**sizes, dtype=torch.bfloat16, device=DEVICE, backend="triton")
    manager = BlockManager(pool.num_blocks, prefix_cache=False)
    sequences = [manager.open(range(context)) for _ in counts]
    manager.plan(sequences, counts=[context - count for count in counts]).commit()
    layout = manager.plan(sequences).layout
    inputs = torch.zeros(sum(counts), 48, 128, dtype=pool.dtype, device=DEVICE).split([32, 8, 8], dim=1)

    def microseconds():
        batch, start = pool.prepare(layout), time.perf_counter()
        for layer in range(LAYERS):
            batch.attend(layer, *inputs)
        elapsed = time.perf_counter() - start
        inputs[0].cpu()  # waits for a GPU, so that its queue never fills
        return 1e6 * elapsed / LAYERS

    microseconds()
    return microseconds


@torch.no_grad()
def main():
    if DEVICE == "cpu":
        pretend("sm_90")
    steps = {"decode, 8 on 2,048": measure([1] * 8, 2048), "the same with a prefill": measure([1] * 8 + [64], 2048)}
    for name, figures in take_turns(steps, 25).items():
        print(f"{name}: {summary(figures)} µs a layer")


if __name__ == "__main__":
    main()
