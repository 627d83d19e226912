"""Chooses a token from each row of logits, for the whole batch at once and on the logits' device."""

from __future__ import annotations

import random
from itertools import chain

import torch
from torch import Tensor

from prefixkv import Prompt, digest
from prefixkv._checks import describe
from prefixkv.errors import InvalidTypeError, InvalidValueError
from prefixkv.hf._request import Request

_SHORTLIST = 256


class Sampler:
    """One sample's options and random numbers. It draws one number per token, so batching and drafts change nothing."""

    def __init__(self, request: Request, prompt: Prompt, penalty: float, seed: int, sample: int) -> None:
        self.request, self.penalty = request, penalty
        self.random = random.Random(digest(seed, sample)) if request.temperature else None
        self.history: list[int] = prompt.tokens.tolist() if penalty != 1 or request.logits_processors else []
        self.seen = set(self.history) if penalty != 1 else set()
        self.highest_seen = max(self.seen, default=0)
        self.is_argmax = self.random is None and not self.history

    def note(self, token: int) -> None:
        if self.history:
            self.history.append(token)
        if self.penalty != 1:
            self.seen.add(token)

    def process(self, scores: Tensor) -> None:
        """Apply the request's logits processors to `[1, vocabulary]`, in place."""
        ids, given = torch.tensor([self.history], device=scores.device), scores
        for processor in self.request.logits_processors:
            given = processor(ids, given)
            if not isinstance(given, Tensor) or given.shape != scores.shape:
                found = list(given.shape) if isinstance(given, Tensor) else describe(given)
                raise InvalidTypeError(f"a logits processor must return scores of {list(scores.shape)}, not {found}")
        scores.copy_(given)


def rows_at_a_time(logits: Tensor) -> int:
    """Copies of the logits should fit a CPU's cache, and take little of a GPU's memory."""
    return max(1, (2**18 if logits.device.type == "cpu" else 2**25) // logits.shape[1])


def choose(samplers: list[Sampler], logits: Tensor, rows: list[int]) -> list[int | Exception]:
    """For each sampler, a token from its row of `logits`, or why it can have none. `logits` is left as it is."""
    chosen: list[int | Exception] = []
    for start in range(0, len(rows), size := rows_at_a_time(logits)):
        chosen += _choose(samplers[start : start + size], logits[rows[start : start + size]].float())
    return chosen


def _choose(samplers: list[Sampler], scores: Tensor) -> list[int | Exception]:
    errors: dict[int, Exception] = {}
    _penalize(samplers, scores)
    for row, sampler in enumerate(samplers):
        if sampler.request.logits_processors:
            try:
                sampler.process(scores[row : row + 1])
            except Exception as error:  # Whatever it is, the other requests must not pay for it.
                errors[row] = error
    best, tokens = scores.max(1)
    if drawing := [row for row, sampler in enumerate(samplers) if sampler.random]:
        # Relative to the likeliest token, which gets weight 1, so that no temperature overflows.
        tokens[drawing] = _draw([samplers[row] for row in drawing], scores[drawing].sub_(best[drawing, None]))
    for row, (sampler, top) in enumerate(zip(samplers, best.tolist())):
        if sampler.request.logits_processors and not abs(top) < torch.inf:
            outcome = "ruled out every token" if top < 0 else f"left {top} among the scores"
            errors.setdefault(row, InvalidValueError(f"the logits processors have {outcome}"))
        elif sampler.random and not abs(top) < torch.inf:
            errors.setdefault(
                row, InvalidValueError(f"cannot sample from logits that hold {top}: try the model in float32")
            )
    return [errors.get(row, token) for row, token in enumerate(tokens.tolist())]


def _penalize(samplers: list[Sampler], scores: Tensor) -> None:
    for sampler in samplers:
        if sampler.highest_seen >= scores.shape[1]:  # Some placeholders have no logit.
            sampler.seen, sampler.highest_seen = {token for token in sampler.seen if token < scores.shape[1]}, 0
    counts = [len(sampler.seen) for sampler in samplers]
    if total := sum(counts):
        device, tokens = scores.device, list(chain.from_iterable(sampler.seen for sampler in samplers))
        rows = torch.repeat_interleave(torch.tensor(counts, device=device), output_size=total)
        at = rows, torch.tensor(tokens, device=device)
        before, penalties = scores[at], scores.new_tensor([sampler.penalty for sampler in samplers])[rows]
        scores[at] = torch.where(before < 0, before * penalties, before / penalties)


def _draw(samplers: list[Sampler], scores: Tensor) -> Tensor:
    """Invert each row's distribution at its sampler's next random number. Each row's best score is 0."""
    weights = scores.to(torch.float32 if scores.device.type == "mps" else torch.float64)  # MPS has no float64.
    requests, vocab_size = [sampler.request for sampler in samplers], scores.shape[1]
    uniforms = [sampler.random.random() for sampler in samplers if sampler.random]
    options = [(each.temperature, each.top_p, each.min_p, uniform) for each, uniform in zip(requests, uniforms)]
    temperature, top_p, floor, uniform = weights.new_tensor(options).T.contiguous()[:, :, None]
    weights.div_(temperature).exp_()
    limits = [each.top_k if each.top_k < vocab_size else 0 for each in requests]
    if any(limits):
        ranked = torch.nn.functional.pad(weights.topk(max(limits)).values, (1, 0))  # Column 0 is for no limit.
        weights.masked_fill_(weights < ranked.gather(1, torch.tensor(limits, device=scores.device)[:, None]), 0)
    if any(each.top_p < 1 for each in requests):
        floor = torch.maximum(floor, _nucleus_floors(weights, top_p))
    if any(each.top_p < 1 or each.min_p for each in requests):
        weights.masked_fill_(weights < floor, 0)
    totals = weights.cumsum_(1)
    return torch.searchsorted(totals, totals[:, -1:] * uniform, right=True)[:, 0]


def _nucleus_floors(weights: Tensor, top_p: Tensor) -> Tensor:
    """For each row, the least weight among the fewest tokens that hold `top_p` of the total; 0 where that is 1."""
    needed = weights.sum(1, keepdim=True) * top_p * (top_p < 1)
    ranked = weights.topk(min(_SHORTLIST, weights.shape[1])).values
    if (ranked.sum(1, keepdim=True) < needed).any():  # Seldom, and a full sort costs as much as a small model's layer.
        ranked = weights.sort(descending=True).values
    last = torch.searchsorted(ranked.cumsum(1), needed).clamp_(max=ranked.shape[1] - 1)
    return ranked.gather(1, last) * (top_p < 1)
