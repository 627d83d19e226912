"""What a store adds to the time to the first token of a request that hits the pool.

    python -m benchmarks.store_hit [--url redis://127.0.0.1:6379]

The model is small and random, so that the cache's share of the time shows.
"""

import argparse
import statistics
import tempfile
import time
from contextlib import ExitStack

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from prefixkv.hf import Engine, Request

DOCUMENT, QUESTION, ROUNDS = 16_384, 24, 100


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--url", help="of a Valkey or Redis server, to which it adds 40 MiB")
    url = parser.parse_args().url
    torch.manual_seed(0)
    torch.set_num_threads(1)  # That leaves a core to the store's threads, and steadies the times.
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=1000, num_key_value_heads=2, max_position_embeddings=2 * DOCUMENT, **sizes)
    model, document = LlamaForCausalLM(config).eval(), torch.randint(1000, (DOCUMENT,)).tolist()
    with ExitStack() as stack:
        stores = {"no store": None, "a directory": stack.enter_context(tempfile.TemporaryDirectory())}
        stores |= {"a server": url} if url else {}
        engines = {name: stack.enter_context(Engine(model, num_blocks=2048, store=at)) for name, at in stores.items()}
        times = {name: [] for name in engines}
        for _ in range(1 + ROUNDS):
            request = Request(document + torch.randint(1000, (QUESTION,)).tolist(), max_new_tokens=1)
            for name, engine in engines.items():
                start = time.perf_counter()
                engine.generate([request])
                times[name].append(1e3 * (time.perf_counter() - start))
                if engine.tiers:  # So that no engine pays for another's threads.
                    engine.tiers.flush()
    for name, each in times.items():
        print(f"{name}: {statistics.median(each[1:]):.1f} ms")


if __name__ == "__main__":
    main()
