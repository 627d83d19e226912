"""Chooses a token from a row of logits."""

from __future__ import annotations

import random

import torch
from torch import Tensor

from prefixkv import Prompt, digest
from prefixkv.errors import InvalidValueError
from prefixkv.hf._request import Request

_SHORTLIST = 256


class Sampler:
    """One sample's options and random numbers. It draws one number per token, so batching and drafts change nothing."""

    def __init__(self, request: Request, prompt: Prompt, penalty: float, seed: int, sample: int) -> None:
        self._request, self._penalty = request, penalty
        self._random = random.Random(digest(seed, sample)) if request.temperature else None
        self._seen = set(prompt.tokens.tolist()) if penalty != 1 else None
        self.is_argmax = self._random is None and self._seen is None

    def choose(self, logits: Tensor) -> int:
        """`logits` is `[vocabulary]`, and is left as it is."""
        scores = logits.to("cpu", torch.float32, copy=True)
        if self._seen is not None:
            seen = torch.tensor(list(self._seen), device="cpu")
            before = scores[seen]
            scores[seen] = torch.where(before < 0, before * self._penalty, before / self._penalty)
        token = int(scores.argmax()) if self._random is None else self._draw(scores, self._random.random())
        if self._seen is not None:
            self._seen.add(token)
        return token

    def _draw(self, scores: Tensor, uniform: float) -> int:
        request, best = self._request, scores.max()
        if not best.isfinite():
            raise InvalidValueError(f"cannot sample from logits that hold {best.item()}: try the model in float32")
        # Relative to the likeliest token, which has weight 1, so that no temperature overflows.
        weights = (scores - best).double().div_(request.temperature).exp_()
        if 0 < request.top_k < len(weights):
            weights[weights < weights.topk(request.top_k).values[-1]] = 0
        floor = max(request.min_p, _nucleus_floor(weights, request.top_p) if request.top_p < 1 else 0)
        if floor:
            weights[weights < floor] = 0
        totals = weights.cumsum_(0)
        return int(torch.searchsorted(totals, totals[-1] * uniform, right=True))


def _nucleus_floor(weights: Tensor, top_p: float) -> float:
    """The least weight among the fewest tokens that hold `top_p` of the total."""
    needed = weights.sum() * top_p
    ranked = weights.topk(min(_SHORTLIST, len(weights))).values
    if ranked.sum() < needed:  # Seldom, and a full sort costs as much as a small model's layer.
        ranked = weights.sort(descending=True).values
    return float(ranked[min(int(torch.searchsorted(ranked.cumsum(0), needed)), len(ranked) - 1)])
