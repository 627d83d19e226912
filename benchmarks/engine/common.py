"""The model, the prompts and the clocks that the sections share."""

import time
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

import torch
import transformers

from benchmarks.timing import ratio, summary

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DOCUMENT = files("prefixkv.cli.demo").joinpath("document.txt").read_text("utf-8")
QUESTIONS = [
    "Who founded the field station, and in which year?",
    "What is the name of the supply boat, and when does it sail?",
    "How many pairs of puffins nest on the island?",
    "Where does the fresh water come from, and how is it cleaned?",
    "Why must every window be covered after sunset?",
    "Which radio channel do the teams use on the cliffs?",
    "On which days of the week is bread baked?",
    "When is the first weather observation of the day made?",
]


@dataclass(frozen=True)
class Scale:
    quick: bool
    fixed_rounds: int | None

    def size(self, full, toy):
        return toy if self.quick else full

    def rounds(self, usual):
        return self.fixed_rounds or self.size(usual, 1)


def load_text_model():
    """Without a stop token, so that every contestant generates the same number of tokens."""
    model = transformers.AutoModelForCausalLM.from_pretrained(TEXT_MODEL, dtype=torch.float32)
    model.generation_config.eos_token_id = None
    return model


text_model = cache(load_text_model)


@cache
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(TEXT_MODEL)


def prefix(length, start=0):
    """Tokens of the demo's document, which repeats if it is too short."""
    tokens = tokenizer().encode(DOCUMENT)
    return [tokens[index % len(tokens)] for index in range(start, start + length)]


def questions():
    """Cut to one length, so that a batch of them needs no padding and `model.generate` no mask."""
    encoded = [tokenizer().encode(question) for question in QUESTIONS]
    return [tokenizer().encode("\n\nQuestion: ") + ids[: min(map(len, encoded))] for ids in encoded]


def generate(model, prompts, new_tokens, **options):
    ids = torch.tensor(prompts)
    with torch.inference_mode():
        output = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=new_tokens,
            do_sample=False,
            **options,
        )
    return output[:, ids.shape[1] :].tolist()


def run(engine, requests):
    return [result.token_ids for result in engine.generate(requests, progress=False)]


def timed(work, outputs=None):
    """A contestant that gives its seconds, and adds what `work` returned to `outputs`."""

    def measure():
        start = time.perf_counter()
        output = work()
        seconds = time.perf_counter() - start
        if outputs is not None:
            outputs.append(output)
        return seconds

    return measure


def first_token(engine, request):
    """The seconds until the first token, the tokens reused, and all the new tokens."""
    start = time.perf_counter()
    stream = engine.stream([request])
    first = next(stream)
    seconds = time.perf_counter() - start
    return seconds, first.num_cached, [token for delta in (first, *stream) for token in delta.token_ids]


def report(title, figures, baseline=None):
    print(title)
    for name, values in figures.items():
        gain = f"{ratio(figures[baseline], values):.2f}x" if baseline else ""
        print(f"  {name:<46}{summary(values):<32}{gain}".rstrip())


def report_agreement(outputs):
    print("  tokens agree" if all(output == outputs[0] for output in outputs) else "  TOKENS DIFFER")
