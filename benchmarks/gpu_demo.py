"""The demo's comparison on a random model, which needs no download. `gpu.py` runs this.

Several questions about one document go through `Engine` with the cache on and off, and through `model.generate`.
"""

from __future__ import annotations

import sys
import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from prefixkv.hf import Engine, Request


def main(toy: bool) -> None:
    device = "cpu" if toy else "cuda"
    layers, heads, dim, length, new_tokens = (2, 4, 32, 96, 4) if toy else (12, 16, 64, 4096, 16)
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=1000,
        hidden_size=heads * dim,
        intermediate_size=3 * heads * dim,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
        max_position_embeddings=2 * length,
        # Large enough for attention to decide the next token, and small enough that rounding does not.
        initializer_range=1.5 * (heads * dim) ** -0.5,
        eos_token_id=None,
    )
    with torch.device(device):
        model = LlamaForCausalLM(config).eval()  # fp32, in which the tokens must be equal
    document = torch.randint(1000, (length,)).tolist()
    prompts = [document + torch.randint(1000, (12,)).tolist() for _ in range(4)]
    engines = [Engine(model, None, num_blocks=length // 2, prefix_cache=on) for on in (True, False)]
    for engine in engines:  # so that neither pays for torch's own first call
        engine.generate([Request(document[::-1], max_new_tokens=2)])

    print("| Question | Tokens reused | First token, cache on | Cache off | Both equal model.generate |")
    print("|---|---|---|---|---|")
    good = True
    for number, prompt in enumerate(prompts, start=1):
        firsts, times, answers = [], [], []
        for engine in engines:
            start = time.perf_counter()
            firsts += engine.generate([Request(prompt, max_new_tokens=1)])
            times.append(1e3 * (time.perf_counter() - start))
            answers += engine.generate([Request(prompt, max_new_tokens=new_tokens)])
        ids = torch.tensor([prompt], device=device)
        output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new_tokens, do_sample=False)
        equal = all(list(answer.token_ids) == output[0, len(prompt) :].tolist() for answer in answers)
        good &= equal and [first.num_cached for first in firsts] == [length * (number > 1), 0]
        print(f"| {number} | {firsts[0].num_cached} | {times[0]:.1f} ms | {times[1]:.1f} ms | {equal} |")
    sys.exit(0 if good else "the outputs or the tokens reused are not what they should be")


if __name__ == "__main__":
    main("--toy" in sys.argv)
