"""The demo's comparison on a random model, which needs no download. `gpu.py` runs this.

Several questions about one document go through `Engine` with the cache on and off, and through `model.generate`.
Then the document is evicted to the host tier and loaded again. In fp32 all tokens must be equal. In bf16 rounding may
change a near tie, so each token must be one of the model's own near best.
"""

from __future__ import annotations

import sys
import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from prefixkv.hf import Engine, Request


def agrees(model: LlamaForCausalLM, prompt: list[int], answer: list[int]) -> bool:
    ids = torch.tensor([prompt + answer], device=model.device)
    if model.dtype is torch.float32:
        start = ids[:, : len(prompt)]
        options = {"attention_mask": torch.ones_like(start), "max_new_tokens": len(answer), "do_sample": False}
        return torch.equal(model.generate(start, **options), ids)
    logits = model(ids[:, :-1]).logits[0, len(prompt) - 1 :].float()
    chosen = logits.gather(1, ids[0, len(prompt) :, None])[:, 0]
    return bool((logits.amax(1) - chosen <= 0.5 * logits.std(1)).all())  # a random token is three deviations behind


@torch.no_grad()
def compare(dtype: torch.dtype, toy: bool) -> bool:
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
        model = LlamaForCausalLM(config).eval().to(dtype)
    document = torch.randint(1000, (length,)).tolist()
    prompts = [document + torch.randint(1000, (12,)).tolist() for _ in range(4)]
    blocks = length // 16 + 4  # one document
    engines = [
        Engine(model, num_blocks=blocks, **cache) for cache in ({"host_blocks": 4 * blocks}, {"prefix_cache": False})
    ]
    for engine in engines:  # so that neither pays for torch's own first call
        engine.generate([Request(document[::-1], max_new_tokens=2)])

    good = True
    for number, prompt in enumerate(prompts, start=1):
        firsts, times, answers, is_last = [], [], [], number == len(prompts)
        if is_last:
            engines[0].generate([Request([1, *prompt], max_new_tokens=new_tokens)])
        for engine in engines:
            start = time.perf_counter()
            firsts += engine.generate([Request(prompt, max_new_tokens=1)])
            times.append(1e3 * (time.perf_counter() - start))
            answers += engine.generate([Request(prompt, max_new_tokens=new_tokens)])
        equal = all(agrees(model, prompt, list(answer.token_ids)) for answer in answers)
        loaded = engines[0].manager.stats().loaded_blocks
        good &= equal and [first.num_cached for first in firsts] == [length * (number > 1), 0]
        good &= (loaded > 0) == is_last
        cells = dtype, number, firsts[0].num_cached, loaded, f"{times[0]:.1f} ms", f"{times[1]:.1f} ms", equal
        print("|", " | ".join(map(str, cells)), "|")
    for engine in engines:
        engine.close()
    return good


def main(toy: bool) -> None:
    print("| dtype | Question | Tokens reused | Blocks from the tier | First token | Cache off | Both right |")
    print("|---|---|---|---|---|---|---|")
    results = [compare(dtype, toy) for dtype in (torch.float32, torch.bfloat16)]
    sys.exit(0 if all(results) else "the outputs or the tokens reused are not what they should be")


if __name__ == "__main__":
    main("--toy" in sys.argv)
