"""Finds which placeholders of a prompt belong to which tile."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

Run = tuple[int, int]
"""A start and a length."""

_LONGER_THAN_ANY_GENERATED = 16


def find_runs(tokens: NDArray[Any], token: int | None) -> list[Run]:
    if token is None:
        return []
    edges = np.flatnonzero(np.diff(tokens == token, prepend=False, append=False))
    return list(zip(edges[::2].tolist(), (edges[1::2] - edges[::2]).tolist()))


def without_generated(
    tokens: NDArray[Any], runs: list[Run], usual_lengths: Collection[int | None], opener: int | None
) -> list[Run]:
    """A model can generate a placeholder. So a run that does not look like a tile's is ordinary text."""
    return [
        (start, length)
        for start, length in runs
        if length in usual_lengths or length >= _LONGER_THAN_ANY_GENERATED or (start and tokens[start - 1] == opener)
    ]


def share_out(runs: list[Run], needs: list[list[int] | int]) -> list[list[Run]] | None:
    """Each tile's runs, or `None` unless they use up `runs` exactly. Tiles that touch share one of `runs`.

    A tile needs runs of the listed lengths or, if only their sum is known, any that reach it.
    """
    shares, left = [], runs[::-1]
    for need in needs:
        share: list[Run] = []
        for missing in [need] if isinstance(need, int) else need:
            while missing:
                if not left or (left[-1][1] < missing and not isinstance(need, int)):
                    return None
                start, length = left.pop()
                share.append((start, taken := min(length, missing)))
                left += [(start + taken, length - taken)] if taken < length else []
                missing -= taken
        shares.append(share)
    return None if left else shares
