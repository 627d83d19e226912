"""Small random models, and transformers' own answers to compare with."""

import random
import subprocess
import sys
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from prefixkv.hf import Engine, Request

SIZES = {
    "vocab_size": 272,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 2048,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
    "tie_word_embeddings": False,
    "initializer_range": 0.15,  # Sharp attention, so that wrong KV changes the output.
}
SPECIAL = ["<end>", "<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}{% endif %}"
    "<end>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def tiny(kind="llama", seed=0, **changes):
    """Eager attention, because transformers' SDPA path drops soft caps and sinks."""
    torch.manual_seed(seed)
    config = AutoConfig.for_model(kind, **{**SIZES, **changes})
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def byte_tokenizer():
    """A token per byte, and then `SPECIAL`."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(SPECIAL)
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=TEMPLATE)


def tokens(length, seed=0):
    rng = random.Random(seed)
    return [rng.randrange(256) for _ in range(length)]


def small_engine(model, processor=None, **options):
    return Engine(model, processor, **{"num_blocks": 256, "block_size": 4, **options})


def expected(model, prompt, max_new_tokens=8, **inputs):
    ids = torch.tensor([prompt])
    output = model.generate(
        input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_new_tokens, do_sample=False, **inputs
    )
    return output[0, len(prompt) :].tolist()


def run(engine, prompt, max_new_tokens=8, **options):
    [result] = engine.generate([Request(prompt, max_new_tokens=max_new_tokens, **options)])
    return result


def run_all(engine, prompts, max_new_tokens=8):
    return [r.token_ids for r in engine.generate([Request(p, max_new_tokens=max_new_tokens) for p in prompts])]


def assert_idle(engine):
    engine.manager.check()
    stats = engine.manager.stats()
    assert (stats.held_blocks, stats.open_sequences) == (0, 0)


def record_steps(model):
    """A list that gains the number of tokens in each forward pass."""
    sizes = []
    model.register_forward_pre_hook(
        lambda module, args, kwargs: sizes.append(kwargs["position_ids"].shape[-1]), with_kwargs=True
    )
    return sizes


def python(script, *arguments):
    """Run a script in a fresh process, and return what it prints."""
    command = [sys.executable, "-c", script, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stderr
    return done.stdout
