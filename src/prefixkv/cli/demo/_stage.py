"""What the scenes share: loading a model, timing a request, and printing."""

from __future__ import annotations

import io
import os
import sys
import textwrap
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from rich.console import Console
from rich.text import Text

from prefixkv.errors import InvalidValueError
from prefixkv.hf import Engine, Request

TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Answer:
    token_ids: list[int]
    text: str
    num_cached: int
    num_prompt_tokens: int
    first_token: float  # Seconds.

    @property
    def reuse(self) -> str:
        return f"reused {self.num_cached:,} of {self.num_prompt_tokens:,} tokens"

    @property
    def speed(self) -> str:
        return f"first token in {self.first_token:.3f} s"


def ask(engine: Engine, request: Request) -> Answer:
    start = time.perf_counter()
    stream = engine.stream([request])
    first = next(stream)
    seconds = time.perf_counter() - start
    deltas = [first, *stream]
    tokens, text = [token for delta in deltas for token in delta.token_ids], "".join(delta.text for delta in deltas)
    return Answer(tokens, text, first.num_cached, first.num_prompt_tokens, seconds)


def generate(model: Any, max_new_tokens: int, **inputs: Any) -> list[int]:
    """The new tokens that transformers gives on its own."""
    inputs = {name: value.to(model.device) for name, value in inputs.items()}
    inputs.setdefault("attention_mask", torch.ones_like(inputs["input_ids"]))
    output = model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False, num_beams=1)
    tokens: list[int] = output[0, inputs["input_ids"].shape[1] :].tolist()
    return tokens


def random_model(config_class: Any, **settings: Any) -> Any:
    """A small model with random weights, for a scene whose kind of model is a large download."""
    config = config_class(
        vocab_size=1000,
        hidden_size=256,
        intermediate_size=512,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
        eos_token_id=None,
        tie_word_embeddings=False,
        initializer_range=0.1,  # Sharp attention, so that wrong KV would change the output.
        **settings,
    )
    build: Any = transformers.AutoModelForCausalLM.from_config
    return build(config).eval()


def prompt_for(tokenizer: Any, context: str, question: str) -> list[int]:
    """The question comes last, so that all before it is shared."""
    if not tokenizer.chat_template:
        return list(tokenizer.encode(f"{context}\n\nQuestion: {question}\nAnswer:", verbose=False))
    messages = [{"role": "user", "content": f"{context}\n\nAnswer in one sentence. {question}"}]
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))


class Stage:
    """Results go to standard output and progress to standard error. `agree` says whether every check has passed."""

    def __init__(self) -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")  # A model can write characters that the terminal lacks.
        self._out, self._progress = Console(highlight=False), Console(stderr=True, highlight=False)
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.agree = True
        transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]

    @contextmanager
    def working(self, what: str) -> Iterator[None]:
        if self._progress.is_terminal:
            with self._progress.status(Text(what), refresh_per_second=4):
                yield
        else:
            print(f"{what}...", file=sys.stderr, flush=True)
            yield

    def load(self, name: str, *, images: bool = False) -> tuple[Any, Any]:
        """The model in float32, where a hit cannot change a token by rounding, and its tokenizer or processor."""
        path = os.path.expanduser(name)
        if not os.path.isdir(path) and (os.path.exists(path) or path.startswith((".", os.sep)) or not path):
            raise InvalidValueError(f"--model {name!r} is neither a folder nor a name such as {TEXT_MODEL}")
        loaders: tuple[Any, Any] = transformers.AutoModelForCausalLM, transformers.AutoTokenizer
        if images:
            loaders = transformers.AutoModelForImageTextToText, transformers.AutoProcessor
        # Not under a spinner, which would fight with the download's own progress bars.
        print(f"Loading {name}...", file=sys.stderr, flush=True)
        try:
            model = loaders[0].from_pretrained(path, dtype=torch.float32, trust_remote_code=False).to(self.device)
            processor = loaders[1].from_pretrained(path, trust_remote_code=False)
        except Exception as error:  # The hub, the file formats and each model have error types of their own.
            cause = str(error).strip().partition("\n")[0][:300]
            raise InvalidValueError(f"cannot load the model {name!r}: {cause}") from error
        if not getattr(processor, "tokenizer", processor).encode("a", add_special_tokens=False):
            raise InvalidValueError(f"the model {name!r} has no tokenizer files")
        # The engine applies only these, and any other would make `model.generate` differ through no fault of the cache.
        kept = {name: getattr(model.generation_config, name) for name in ("eos_token_id", "repetition_penalty")}
        model.generation_config = transformers.GenerationConfig(**kept)  # type: ignore[no-untyped-call]
        return model, processor

    def engine(self, model: Any, processor: Any, **options: Any) -> Engine:
        with self.working("Starting an engine (the first start compiles its kernels)"):
            return Engine(model, processor, **options)

    def say(self, text: str, style: str = "") -> None:
        self._out.print(Text(text, style))

    def show(self, title: str, answer: str, *facts: str) -> None:
        self._out.print()
        self.say(_printable(title), "bold")
        for line, style in ((_printable(answer) or "(no text)", "cyan"), *((fact, "") for fact in facts)):
            self._indented(line, style)

    def compare(self, ours: list[int], theirs: list[int], source: str) -> None:
        self.agree &= ours == theirs
        if ours == theirs:
            self._indented(f"output agrees with {source}", "green")
        else:
            self._indented(f"output DIFFERS from {source}, which gave {theirs} for our {ours}", "bold red")

    def conclude(self, summary: str) -> bool:
        self._out.print()
        self.say(summary)
        self.say(*(("All outputs agree.", "bold green") if self.agree else ("Some outputs differ.", "bold red")))
        return self.agree

    def _indented(self, text: str, style: str) -> None:
        self._out.print(Text(textwrap.fill(text, self._out.width, initial_indent="  ", subsequent_indent="  "), style))


def _printable(text: str) -> str:
    """One line, with no escape codes for the terminal to obey."""
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())
