"""The cases that make people turn prefix caching off: images, adapters, windows, and prompts that share nothing."""

import random
import statistics
import tempfile
import time
from functools import partial

import peft
import torch
import transformers
from PIL import Image, ImageDraw

from benchmarks.engine.common import (
    first_token,
    load_text_model,
    prefix,
    report,
    report_agreement,
    run,
    text_model,
    timed,
)
from benchmarks.timing import take_turns
from prefixkv.hf import Engine, Request

IMAGE_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def random_tokens(rng, length):
    return [rng.randrange(100, 1000) for _ in range(length)]


def images(scale):
    model = transformers.AutoModelForImageTextToText.from_pretrained(IMAGE_MODEL, dtype=torch.float32)
    engine = Engine(model, transformers.AutoProcessor.from_pretrained(IMAGE_MODEL, do_image_splitting=False))
    figures, outputs = {}, []

    def circle(colour):
        image = Image.new("RGB", (512, 512), "white")
        ImageDraw.Draw(image).ellipse((96, 96, 416, 416), colour)
        return image

    def ask(name, image, question="What colour is the circle?"):
        messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
        seconds, cached, tokens = first_token(engine, Request(messages, [image], max_new_tokens=5))
        figures.setdefault(f"{name} ({cached} reused)", []).append(seconds)
        return tokens

    with tempfile.NamedTemporaryFile(suffix=".jpg") as photo:
        grain = Image.effect_noise((4000, 3000), 40).convert("RGB")
        Image.blend(circle("green").resize(grain.size), grain, 0.2).save(photo.name, quality=90)
        for _ in range(scale.rounds(2)):
            engine.manager.clear()
            outputs.append(ask("A", circle("red")))
            ask("B", circle("blue"))
            outputs.append(ask("A again", circle("red")))
            ask("A, another question", circle("red"), "Is there a square in this picture?")
            ask("a JPEG of 12 megapixels", photo.name)
            ask("that file again", photo.name)
    report("SmolVLM, one tile an image, seconds to the first token", figures, next(iter(figures)))
    report_agreement(outputs)


def adapters(scale):
    def config():
        return peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)

    torch.manual_seed(0)
    model = peft.get_peft_model(load_text_model(), config(), "A")
    model.add_adapter("B", config())
    engine, rng, calls = Engine(model.eval()), random.Random(0), scale.size(100, 4)
    system = {name: prefix(scale.size(256, 16), start) for name, start in (("A", 0), ("B", 500))}
    orders = {"in two blocks": sorted("AB" * (calls // 2)), "in turn": "AB" * (calls // 2)}
    engines = {title: Engine(model) for title in orders}
    figures, rates = {title: [] for title in orders}, {}

    def serve(title, name):
        request = Request(system[name] + random_tokens(rng, 8), adapter=name, max_new_tokens=1)
        return timed(lambda: engines[title].generate([request]))()

    engine.generate([Request(system["A"], adapter="A", max_new_tokens=1)])
    for _ in range(scale.rounds(2)):
        # An engine for each order, and they alternate call by call, so that both see the same noise.
        seconds = [[serve(title, name) for title, name in zip(orders, names)] for names in zip(*orders.values())]
        for title, each in zip(orders, zip(*seconds)):
            figures[title].append(sum(each))
            rates[title] = engines[title].manager.stats().hit_rate
            engines[title].manager.clear()
    report(f"{calls} calls to two adapters, each with its own system prompt, seconds", figures, "in two blocks")
    print("  hit rate:", ", ".join(f"{rate:.2%} {name}" for name, rate in rates.items()))

    def admit(name):
        return 1e3 * timed(lambda: engine.stream([Request([1], adapter=name)]))()  # It checks, and runs nothing.

    checks = {"base model": partial(admit, None), "rank 8 on every linear layer": partial(admit, "A")}
    report("Checking a call's model and adapter for changes, ms", take_turns(checks, scale.size(9, 1)))


def windows(scale):
    """Memory depends on the pattern of layers and not on their width, so these are narrow and random."""
    length = scale.size(8192, 600)
    sizes = {"vocab_size": 1000, "hidden_size": 64, "intermediate_size": 64, "head_dim": 32, "eos_token_id": None}
    sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1, "max_position_embeddings": 2 * length}
    patterns = {
        "Mistral, all layers with a window of 4096": ("mistral", 4, 4096),
        "Gemma 2, 13 of 26 with a window of 4096": ("gemma2", 26, 4096),
        "Gemma 3, 22 of 26 with a window of 512": ("gemma3_text", 26, 512),
    }
    prompt = random_tokens(random.Random(0), length)
    print(f"KV held while decoding after {length} tokens, against full attention in every layer")
    for title, (kind, layers, window) in patterns.items():
        config = transformers.AutoConfig.for_model(kind, num_hidden_layers=layers, sliding_window=window, **sizes)
        engine = Engine(transformers.AutoModelForCausalLM.from_config(config), num_blocks=8192)
        pool, stream = engine.pool, engine.stream([Request(prompt, max_new_tokens=2)])
        next(stream)
        held = engine.manager.stats().held_blocks * pool.bytes_per_block
        stream.close()
        full = -(-length // pool.block_size) * layers * sum(cache[0].nbytes for cache in pool.caches(0))
        [result] = engine.generate([Request([*prompt, 1, 2, 3], max_new_tokens=1)])
        print(f"  {title:<46}{held / full:.1%} ({full / held:.2f}x less); a continuation reuses {result.num_cached}")


def overhead(scale):
    model, rng, blocks = text_model(), random.Random(0), scale.size(64, 8)
    engines = {"off": Engine(model, num_blocks=blocks, prefix_cache=False), "on": Engine(model, num_blocks=blocks)}
    for engine in engines.values():
        run(engine, [Request(random_tokens(rng, blocks * 16), max_new_tokens=1)])  # The pool is now full.
    total, outside, inside = {name: [] for name in engines}, {name: [] for name in engines}, []
    with (
        model.register_forward_pre_hook(lambda *_: inside.append(-time.perf_counter())),
        model.register_forward_hook(lambda *_: inside.append(time.perf_counter())),
    ):
        for pair in range(scale.size(20, 1) * scale.rounds(2)):
            requests = [Request(random_tokens(rng, 64), max_new_tokens=4, ignore_eos=True)]
            for name in sorted(engines, reverse=pair % 2 == 1):
                inside.clear()
                total[name].append(1e3 * timed(partial(run, engines[name], requests))())
                outside[name].append(total[name][-1] - 1e3 * sum(inside))
    report("64 new prompt tokens and 4 generated, in a full pool, ms per request", total)
    report("The part of that outside the model's forward pass, ms", outside)
    changes = [on / off - 1 for on, off in zip(total["on"], total["off"])]
    error = 1.25 * statistics.pstdev(changes) / len(changes) ** 0.5  # The standard error of a median.
    added = statistics.median(outside["on"]) - statistics.median(outside["off"])
    print(f"  the cache costs {statistics.median(changes):+.2%} ± {error:.2%} end to end, over {len(changes)} pairs")
    print(f"  and {added / statistics.median(total['off']):+.2%} by the time outside the model, which is less noisy")
    stats = engines["on"].manager.stats()
    print(f"  {stats.cached_tokens} tokens reused, {stats.evicted_blocks} blocks evicted")
