"""What an `Engine` gives back."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length", "context", "capacity"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Logprob:
    """How likely the model found one token, before any penalty, processor or temperature."""

    token_id: int
    logprob: float
    """The natural log of its probability."""
    rank: int
    """1 if no token was likelier."""
    top: dict[int, float]
    """The likeliest tokens and their log-probabilities, best first; as many as the request asked for."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Score:
    """How likely the model finds one continuation of a prompt."""

    logprobs: list[Logprob]
    """One for each of its tokens."""
    num_cached: int
    """The prompt tokens that were reused from earlier calls."""

    @property
    def token_ids(self) -> list[int]:
        """Its tokens."""
        return [each.token_id for each in self.logprobs]

    @property
    def logprob(self) -> float:
        """The natural log of the probability of the whole."""
        return sum(each.logprob for each in self.logprobs)

    @property
    def is_greedy(self) -> bool:
        """Whether each of its tokens was the likeliest."""
        return all(each.rank == 1 for each in self.logprobs)


@dataclass(frozen=True, slots=True, kw_only=True)
class Sample:
    """One continuation of a prompt."""

    token_ids: list[int]
    """The new tokens, with the stop token or the token that completed a stop string."""
    text: str
    """Their text, without special tokens, up to any stop string. Empty if the engine has no tokenizer."""
    finish_reason: FinishReason
    """`"stop"`: a stop token or string. `"length"`: `max_new_tokens`. `"context"`: the model has no more positions.
    `"capacity"`: the sequence outgrew the whole pool, which also raises a `RuntimeWarning`."""
    logprobs: list[Logprob] | None = field(default=None, repr=False)
    """One for each of `token_ids`, if the request asked for them."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Result:
    """The answer to one `Request`."""

    samples: list[Sample]
    """One for each of the request's `n`."""
    num_cached: int
    """The prompt tokens that were reused."""
    prompt_token_ids: list[int] = field(repr=False)
    """The prompt as the model saw it, with its chat template and media placeholders."""
    prompt_logprobs: list[Logprob | None] | None = field(default=None, repr=False)
    """One for each of `prompt_token_ids`, if the request asked for them. The first is `None`."""

    @property
    def token_ids(self) -> list[int]:
        """The first sample's new tokens, a stop token included."""
        return self.samples[0].token_ids

    @property
    def text(self) -> str:
        """The first sample's text."""
        return self.samples[0].text

    @property
    def finish_reason(self) -> FinishReason:
        """Why the first sample ended."""
        return self.samples[0].finish_reason

    @property
    def logprobs(self) -> list[Logprob] | None:
        """The first sample's log-probabilities."""
        return self.samples[0].logprobs


@dataclass(frozen=True, slots=True, kw_only=True)
class Delta:
    """What one step added to one sample. A sample's deltas join to the tokens and text that `generate` gives."""

    request: int
    """The id that `Engine.submit` gave, or the request's place in the list given to `Engine.stream`."""
    sample: int
    """Which of its `n` samples."""
    token_ids: list[int]
    """One token, or several after accepted drafts, or none when the pool is outgrown."""
    text: str
    """It lags behind the tokens while they end in part of a character or of a stop string."""
    finish_reason: FinishReason | None
    """Set in the sample's last delta."""
    num_cached: int
    """The prompt tokens that were reused."""
    num_prompt_tokens: int
    """The length of the prompt."""
    logprobs: list[Logprob] | None = field(default=None, repr=False)
    """One for each of `token_ids`, if the request asked for them."""
    prompt_logprobs: list[Logprob | None] | None = field(default=None, repr=False)
    """As in `Result`, in the request's first delta only."""
