"""The log-probabilities of given tokens."""

from __future__ import annotations

import torch
from torch import Tensor

from prefixkv.hf._result import Logprob
from prefixkv.hf._sampling import rows_at_a_time


def find_logprobs(logits: Tensor, rows: list[int], tokens: list[int], num_top: list[int]) -> list[Logprob]:
    """For each of `rows` of the logits, its token's log-probability and those of its `num_top` likeliest."""
    found = []
    for start in range(0, len(rows), size := rows_at_a_time(logits)):
        part = slice(start, start + size)
        logprobs = logits[rows[part]].float().log_softmax(1)
        wanted, last = torch.tensor(tokens[part], device=logits.device)[:, None], logits.shape[1] - 1
        own = logprobs.gather(1, wanted.clamp(max=last)).masked_fill_(
            wanted > last, -torch.inf
        )  # As some placeholders.
        ranks = logits.shape[1] + 1 - (logprobs <= own).sum(1)  # So that NaN ranks last.
        top = logprobs.topk(min(max(num_top[part]), logits.shape[1]))
        columns = own[:, 0], ranks, top.indices, top.values
        for token, count, logprob, rank, ids, values in zip(
            tokens[part], num_top[part], *(x.tolist() for x in columns)
        ):
            found.append(Logprob(token_id=token, logprob=logprob, rank=rank, top=dict(zip(ids[:count], values))))
    return found
