"""`Request`: what to generate, and how."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from prefixkv._checks import check_int, check_number, check_type, describe
from prefixkv.errors import InvalidTypeError, InvalidValueError

_MAX_FACTOR = 1e30  # Logits are divided by these in fp32.
_MAX_SAMPLES = 4096
_LISTS = ("images", "videos", "audio", "tools", "logits_processors")
_NOT_FOR_TEMPLATES = ("tools", "continue_final_message", "tokenize", "return_dict", "return_tensors", "conversation")


@dataclass(frozen=True, eq=False)
class Request:
    """One prompt and its options. Decoding is greedy unless `temperature` is above 0.

    A bad option raises `InvalidTypeError` or `InvalidValueError` here. The prompt, media and adapter are checked
    against the model when the request is given to an `Engine`.
    """

    prompt: Any
    """Text, token ids (a list, 1-D array or 1-D tensor), or chat messages for the processor's chat template."""
    images: Sequence[Any] = ()
    """PIL images, `[height, width, 3]` arrays or file paths, in the order of the prompt's placeholders."""
    adapter: str | None = None
    """The name of a PEFT adapter of the model. `None` is the base model, whichever adapter is active."""
    salt: str | bytes | None = field(default=None, repr=False)
    """Requests with different salts share nothing but the tokens before `salt_start`."""
    max_new_tokens: int = 32
    """The most tokens that each sample may have; at least 1."""
    _: KW_ONLY
    temperature: float = 0.0
    """Above 0, tokens are sampled from `softmax(logits / temperature)`."""
    top_k: int = 0
    """Sample from this many of the likeliest tokens. 0 is no limit."""
    top_p: float = 1.0
    """Sample from the fewest likeliest tokens whose probabilities reach this sum."""
    min_p: float = 0.0
    """Sample from the tokens with at least this share of the highest probability."""
    repetition_penalty: float | None = None
    """As in `model.generate`; it applies to greedy decoding too. `None` takes the model's `generation_config`."""
    seed: int | None = None
    """Fixes the samples, whatever else is in the batch. `None` draws a seed from torch's global generator."""
    n: int = 1
    """The number of samples. The prompt is computed once."""
    stop: str | Sequence[str] = ()
    """Strings that end a sample. Its text ends before the first of them."""
    stop_token_ids: Sequence[int] = ()
    """Tokens that end a sample, besides the model's end-of-sequence tokens."""
    ignore_eos: bool = False
    """Go on past the model's end-of-sequence tokens."""
    continue_final_message: bool | None = None
    """For a chat that ends with an assistant message: go on from it, or close it and start another. `None` does the
    second, with a `RuntimeWarning`."""
    videos: Sequence[Any] = ()
    """File paths, lists or 4-D arrays of frames, or `(frames, frames a second)`, in the order of their placeholders."""
    audio: Sequence[Any] = ()
    """File paths, 1-D float arrays at the processor's sampling rate, or `(array, sampling rate)`, in order."""
    tools: Sequence[Any] = ()
    """JSON schemas or documented functions, for the chat template to show."""
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    """More arguments of `apply_chat_template`, such as `enable_thinking`, `documents` or `chat_template`."""
    logprobs: int | None = None
    """Give each new token's log-probability, with those of this many of the likeliest tokens, which may be 0."""
    prompt_logprobs: int | None = None
    """The same for the prompt's tokens. They need all of the prompt's logits, so nothing is reused."""
    logits_processors: Sequence[Callable[[Any, Any], Any]] = ()
    """Called as in `model.generate`, with `[1, length]` token ids and `[1, vocabulary]` scores, once for each token of
    each sample. They come after the repetition penalty and before the temperature."""
    salt_start: int = 0
    """How many of the encoded prompt's first tokens are public, and shared between salts. They count as in
    `Result.prompt_token_ids`: with the chat template's tokens, and each placeholder of the media."""

    def __post_init__(self) -> None:
        if self.adapter is not None:
            check_type("adapter", self.adapter, str)
        if self.salt is not None:
            check_type("salt", self.salt, str, bytes)
        check_type("ignore_eos", self.ignore_eos, bool)
        if self.continue_final_message is not None:
            check_type("continue_final_message", self.continue_final_message, bool)
        checked: dict[str, Any] = {
            **{name: _listed(name, getattr(self, name)) for name in _LISTS},
            "chat_template_kwargs": _checked_template_options(self.chat_template_kwargs),
            "max_new_tokens": check_int("max_new_tokens", self.max_new_tokens, 1, 2**63),
            "temperature": check_number("temperature", self.temperature, zero=True, high=_MAX_FACTOR),
            "salt_start": check_int("salt_start", self.salt_start, 0),
            "top_k": check_int("top_k", self.top_k, 0),
            "top_p": check_number("top_p", self.top_p, high=1),
            "min_p": check_number("min_p", self.min_p, zero=True, high=1),
            "n": check_int("n", self.n, 1, _MAX_SAMPLES),
            "stop": (self.stop,) if isinstance(self.stop, str) else _listed("stop", self.stop),
            "stop_token_ids": tuple(
                check_int("each of stop_token_ids", token, 0)
                for token in _listed("stop_token_ids", self.stop_token_ids)
            ),
        }
        if checked["salt_start"] and self.salt is None:
            raise InvalidValueError("salt_start says where the salt starts to count, so it needs a salt")
        if self.repetition_penalty is not None:
            checked["repetition_penalty"] = check_number(
                "repetition_penalty", self.repetition_penalty, high=_MAX_FACTOR
            )
        for name in ("logprobs", "prompt_logprobs"):
            if getattr(self, name) is not None:
                checked[name] = check_int(name, getattr(self, name), 0)
        for processor in checked["logits_processors"]:
            if not callable(processor):
                raise InvalidTypeError(f"each of logits_processors must be callable, not {describe(processor)}")
        if self.seed is not None:
            checked["seed"] = check_int("seed", self.seed, -(2**63), 2**64 - 1)
        for text in checked["stop"]:
            check_type("each of stop", text, str)
            if not text:
                raise InvalidValueError("stop holds an empty string, which would end every sample before it starts")
        for name, value in checked.items():
            object.__setattr__(self, name, value)


def _listed(name: str, values: object) -> tuple[Any, ...]:
    if not isinstance(values, list | tuple | range):
        raise InvalidTypeError(f"{name} must be a list, not {describe(values)}: write {name}=[...]")
    return tuple(values)


def _checked_template_options(given: object) -> dict[str, Any]:
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise InvalidTypeError(f"chat_template_kwargs must be a dict with names as its keys, not {describe(given)}")
    for name in filter(given.__contains__, _NOT_FOR_TEMPLATES):
        remedy = "give it to Request itself" if name in Request.__annotations__ else "the engine tokenizes the chat"
        raise InvalidValueError(f"chat_template_kwargs cannot hold {name}: {remedy}")
    return dict(given)
