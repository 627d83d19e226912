"""Cuts a step into tasks for the Numba kernels, once for all its layers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from prefixkv.attention._cpu.abi import ENTRY, MERGE, PREFILL_TILE, SPLIT, TASK
from prefixkv.attention._spans import HostTables, Span
from prefixkv.attention.backend import Cache

_MOST_DECODE_HEADS = 8  # with more rows than this, or with a second token, packing the keys pays
_TASK_BYTES = 500_000  # keeps a task's queries, scores and sums in the second-level cache
_FEWEST_TILES = 3  # in a task that is split for the sake of threads


class Work(NamedTuple):
    """What the kernels are to compute."""

    tables: HostTables
    spans: list[Span]
    prefixes: list[tuple[list[Span], int]]  # spans that share their first keys, and how many
    padding: list[int]  # rows that get zeros
    batch_invariant: bool


class Schedule:
    """The tasks, entries and merges that `abi` describes. `group` is the number of query heads per KV head."""

    def __init__(self, work: Work, cache: Cache, group: int, threads: int) -> None:
        self._tasks: list[tuple[int, int, int, int, int, bool]] = []
        self._entries: list[tuple[int, int, int]] = []  # row, first key, end key
        self._first_keys, self._end_keys = work.tables.first_keys.tolist(), work.tables.end_keys.tolist()
        self._group, self._batch_invariant = group, work.batch_invariant
        self._most_tokens = max(1, _TASK_BYTES // (4 * (cache.dim + cache.v_dim + PREFILL_TILE) * group))
        self._tasks_wanted = 1 if threads == 1 else -(-4 * threads // cache.kv_heads)

        covered: dict[int, int] = {}
        for members, length in work.prefixes:
            self._add(members[0].sequence, [span.row for span in members], 0, length)
            covered.update((span.sequence, length) for span in members)
        for span in work.spans:
            rows = range(span.row, span.rows.stop)
            self._add(span.sequence, rows, covered.get(span.sequence, span.first_key), span.end_key)

        self._tasks.sort(key=lambda task: (task[1] - task[2]) * task[4])  # small ones last, to even out the threads
        self.tasks = np.array(self._tasks, TASK)
        self.num_products = sum((end - first) * count for _, first, end, _, count, _ in self._tasks)
        self.most_rows = max((count * group for *_, count, is_decode in self._tasks if not is_decode), default=0)
        self._assign_partials(work)

    def _add(self, sequence: int, rows: Sequence[int], first_key: int, end_key: int) -> None:
        """Add the tasks in which `rows` see those of their keys that lie in `[first_key, end_key)`."""
        is_decode = len(rows) == 1 and self._group <= _MOST_DECODE_HEADS and not self._batch_invariant
        pieces = -(-len(rows) // self._most_tokens)
        for piece in range(pieces):
            some = rows[len(rows) * piece // pieces : len(rows) * (piece + 1) // pieces]
            bounds = [(row, self._first_keys[row], self._end_keys[row]) for row in some]
            low = max(first_key, min(first for _, first, _ in bounds))
            high = min(end_key, max(end for _, _, end in bounds))
            if self._batch_invariant:
                step = max(high - low, 1)
            elif len(rows) == 1:
                step = SPLIT
            else:
                splits = -(-self._tasks_wanted // pieces)
                step = max(_FEWEST_TILES, -(-(high - low) // (splits * PREFILL_TILE))) * PREFILL_TILE
            for start in range(low, high, step):
                stop = min(start + step, high)
                self._tasks.append((sequence, start, stop, len(self._entries), len(some), is_decode))
                self._entries += [(row, max(first, start), min(end, stop)) for row, first, end in bounds]

    def _assign_partials(self, work: Work) -> None:
        """A row that is in exactly one task is finished there. Any other is merged from consecutive partials."""
        counts, merges = Counter(row for row, _, _ in self._entries), []
        next_partial: dict[int, int] = {}
        self.num_partials = 0
        for rows in (*(range(span.row, span.rows.stop) for span in work.spans), work.padding):
            for row in rows:
                if counts[row] != 1:
                    merges.append((row, self.num_partials, counts[row]))
                    next_partial[row] = self.num_partials
                    self.num_partials += counts[row]
        entries, positions = [], work.tables.positions.tolist()
        for row, first, end in self._entries:
            entries.append((row, positions[row], first, end, partial := next_partial.get(row, -1)))
            if partial >= 0:
                next_partial[row] += 1
        self.entries, self.merges = np.array(entries, ENTRY), np.array(merges, MERGE)
