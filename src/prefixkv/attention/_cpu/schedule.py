"""Cuts a step into tasks for the Numba kernels, once for all its layers."""

from __future__ import annotations

from functools import cache

import numpy as np
from numpy.typing import NDArray

from prefixkv.attention._cpu.abi import CHUNK, COUNT, ENTRY_FIELDS, HIGH, LOW, ROW, SPLIT, TASK_FIELDS, WIDE_TILE
from prefixkv.attention._spans import Span

_FEWEST_ROWS = 10  # below this, most of a panel's lanes would be idle and tokens are better taken one by one
_MOST_ROWS = 192  # keeps a task's queries and sums in the second-level cache

_Token = tuple[int, int]  # row of q, position


@cache
def packing(dim: int, interleaved: bool) -> NDArray[np.int64]:
    """Which element of a row each place of its packed form holds; -1 where the last chunk repeats an element."""
    lanes: NDArray[np.int64] = np.arange(CHUNK, dtype=np.int64)
    if interleaved:
        lanes = np.concatenate([lanes[::2], lanes[1::2]])
    starts = np.arange(0, dim, CHUNK)[:, None]
    elements = np.minimum(starts, dim - CHUNK) + lanes
    return np.where(elements >= starts, elements, -1).ravel()


class Schedule:
    """The task, entry and merge tables that `abi` describes.

    Args:
        spans: the sequences to attend for.
        groups: those of them that share a prefix, with its length.
        padding: rows of the output that get zeros.
        group: query heads per KV head.
        pieces: the number of tasks per KV head that would keep every thread busy.
    """

    def __init__(
        self,
        spans: list[Span],
        groups: list[tuple[list[Span], int]],
        padding: list[int],
        window: int,
        group: int,
        pieces: int,
    ) -> None:
        self._tasks: list[tuple[int, int, int, int, int]] = []
        self._entries: list[_Token] = []
        self._window = window
        runs: list[tuple[int, list[_Token], int, int]] = []  # sequence, tokens, first key, end of keys
        covered: dict[int, int] = {}
        for members, length in groups:
            if len(members) * group >= _FEWEST_ROWS:
                runs.append((members[0].sequence, [(span.row, span.length - 1) for span in members], 0, length))
                covered.update((span.sequence, length) for span in members)
        for span in spans:
            tokens = list(enumerate(range(span.length - span.queries, span.length), span.row))
            runs.append((span.sequence, tokens, covered.get(span.sequence, 0), span.length))

        most = max(1, _MOST_ROWS // group)
        for sequence, tokens, low, high in runs:
            step = 1 if len(tokens) * group < _FEWEST_ROWS else most
            for first in range(0, len(tokens), step):
                self._add(sequence, tokens[first : first + step], low, high, -(-pieces * step // len(tokens)))

        tasks = np.array(self._tasks, np.int64).reshape(-1, TASK_FIELDS)
        cost = (tasks[:, HIGH] - tasks[:, LOW]) * tasks[:, COUNT]
        self.tasks = tasks[np.argsort(-cost, kind="stable")]  # small tasks last, to even out the threads
        self.pairs = int(cost.sum())
        self.most_tokens = int(tasks[:, COUNT].max(initial=1))
        self.entries = np.array(self._entries, np.int64).reshape(-1, ENTRY_FIELDS)
        self.order = np.argsort(self.entries[:, ROW], kind="stable").astype(np.int64)
        rows = self.entries[self.order, ROW]
        targets = np.array([row for span in spans for row in range(span.row, span.row + span.queries)] + padding)
        bounds = rows.searchsorted(targets), rows.searchsorted(targets, side="right")
        self.merges = np.stack([targets, *bounds], axis=1).astype(np.int64)

    def _add(self, sequence: int, tokens: list[_Token], low: int, high: int, pieces: int) -> None:
        """Add tasks for those of keys `[low, high)` that `tokens` can see."""
        positions = [position for _, position in tokens]
        low, high = max(low, min(positions) + 1 - self._window), min(high, max(positions) + 1)
        step = SPLIT if len(tokens) == 1 else max(4, -(-(high - low) // (pieces * WIDE_TILE))) * WIDE_TILE
        for start in range(low, high, step):
            self._tasks.append((sequence, start, min(start + step, high), len(self._entries), len(tokens)))
            self._entries += tokens
