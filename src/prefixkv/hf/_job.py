"""A request while it runs, and each of its samples."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from prefixkv import Sequence
from prefixkv.hf._encoding import Encoded
from prefixkv.hf._request import Request
from prefixkv.hf._result import Delta, FinishReason, Result, Sample
from prefixkv.hf._sampling import Sampler
from prefixkv.hf._support import end_tokens
from prefixkv.hf._text import Text


class Task:
    """A checked request, with the model's defaults filled in."""

    def __init__(
        self, index: int, request: Request, encoded: Encoded, model: Any, tokenizer: Any, max_length: int
    ) -> None:
        self.index, self.request, self.encoded = index, request, encoded
        self.num_cached = 0
        self.stop_tokens = {*request.stop_token_ids, *(() if request.ignore_eos else end_tokens(model, tokenizer))}
        # The last token is sampled but never computed, so it needs no position.
        self.max_new_tokens = min(request.max_new_tokens, max_length + 1 - len(encoded.prompt))
        penalty = request.repetition_penalty or model.generation_config.repetition_penalty or 1.0
        seed = request.seed
        if seed is None:
            seed = int(torch.randint(2**62, (), device="cpu")) if request.temperature else 0
        self.jobs = [
            Job(self, sample, Sampler(request, encoded.prompt, penalty, seed, sample), Text(tokenizer, request.stop))
            for sample in range(request.n)
        ]

    def result(self) -> Result:
        samples = [job.sample() for job in self.jobs]
        return Result(samples=samples, num_cached=self.num_cached, prompt_token_ids=self.encoded.prompt.tokens.tolist())


class Job:
    """One sample. The first of a task opens a sequence, and the others fork it once the prompt is computed."""

    sequence: Sequence

    def __init__(self, task: Task, index: int, sampler: Sampler, text: Text) -> None:
        self.task, self.index, self.sampler = task, index, sampler
        self.tokens: list[int] = []
        self.drafts: list[int] = []  # The end of the sequence, not yet verified.
        self.may_draft = True
        self.finish_reason: FinishReason | None = None
        self._text = text
        self._reported = 0

    @property
    def length(self) -> int:
        """The prompt and the accepted tokens."""
        return len(self.task.encoded.prompt) + len(self.tokens)

    def accept(self, logits: Tensor, likeliest: list[int], row: int) -> None:
        """Take a token from `row`, and one from each further row while the drafts were what the model chose."""
        for place, draft in enumerate([*self.drafts, None], row):
            token = likeliest[place] if self.sampler.is_argmax else self.sampler.choose(logits[place])
            self._add(token)
            if token != draft or self.finish_reason:
                break
        self.drafts = []

    def finish(self, reason: FinishReason) -> None:
        self.finish_reason = reason
        self._text.update(self.tokens, final=True)

    def delta(self) -> Delta:
        """What is new since the last call."""
        task, final = self.task, self.finish_reason is not None
        self._text.update(self.tokens, final=final)
        start, self._reported = self._reported, len(self.tokens)
        return Delta(
            request=task.index,
            sample=self.index,
            token_ids=self.tokens[start:],
            text=self._text.take(final=final),
            finish_reason=self.finish_reason,
            num_cached=task.num_cached,
            num_prompt_tokens=len(task.encoded.prompt),
        )

    def sample(self) -> Sample:
        assert self.finish_reason is not None
        return Sample(token_ids=self.tokens, text=self._text.value, finish_reason=self.finish_reason)

    def _add(self, token: int) -> None:
        task = self.task
        self.tokens.append(token)
        if task.request.stop:
            self._text.update(self.tokens, final=False)
        if token in task.stop_tokens or self._text.stopped:
            self.finish("stop")
        elif len(self.tokens) == task.max_new_tokens:
            self.finish("length" if task.max_new_tokens == task.request.max_new_tokens else "context")
