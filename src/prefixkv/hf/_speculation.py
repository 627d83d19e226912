"""Prompt-lookup drafts: guess that the text goes on as it did the last time that it ended this way."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

# A single token matches nearly everywhere, and every wrong draft costs a row of the forward pass.
_SHORTEST_MATCH, _LONGEST_MATCH = 2, 8


def propose(tokens: NDArray[np.int32], limit: int) -> list[int]:
    """Up to `limit` tokens that followed the longest earlier match of the end of `tokens`; the latest of equals."""
    ends = np.flatnonzero(tokens[:-1] == tokens[-1])
    matched = 1
    while matched < min(_LONGEST_MATCH, len(tokens)):
        longer = ends[(ends >= matched) & (tokens[ends - matched] == tokens[-1 - matched])]
        if not len(longer):
            break
        ends, matched = longer, matched + 1
    if matched < _SHORTEST_MATCH:
        return []
    # A short match earns a short draft. One that runs into the end is a loop, so it repeats.
    count = limit if matched == _LONGEST_MATCH else min(limit, matched)
    following = tokens[ends[-1] + 1 :][:count]
    drafts: list[int] = np.resize(following, count).tolist()
    return drafts
