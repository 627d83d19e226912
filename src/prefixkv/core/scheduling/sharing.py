"""Finds the decoding sequences of a step that start with the same blocks, so that attention reads those once."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

# The columns of `SharedPrefixes.table`.
LENGTH, MEMBER, RANK, SIZE = range(4)

_Group = tuple[int, int, int]  # first and end index in sorted order, blocks shared


@dataclass(frozen=True, eq=False)
class SharedPrefixes:
    """Disjoint groups of decoding sequences, each with the number of leading tokens whose blocks it shares.

    `table` is int32 `[S, 4]`, so that it fits a fixed device buffer; a row of zeros says nothing. Column 0 of
    row i is the number of tokens that sequence i shares. The other columns list the groups' members, one group
    after another from row 0: the sequence's index, its rank in its group, and the group's size.
    """

    table: NDArray[np.int32]

    def groups(self) -> list[tuple[list[int], int]]:
        """For each group, the indices of its sequences and the number of tokens that they share."""
        table = self.table
        firsts = np.flatnonzero((table[:, RANK] == 0) & (table[:, SIZE] > 0)).tolist()
        members = [table[first : first + table[first, SIZE], MEMBER].tolist() for first in firsts]
        return [(group, int(table[group[0], LENGTH])) for group in members]

    @property
    def saved_tokens(self) -> int:
        """How many fewer tokens attention reads if it reads each group's prefix once."""
        return sum((len(members) - 1) * length for members, length in self.groups())


def find_shared_prefixes(
    block_tables: NDArray[np.integer[Any]],
    query_start: NDArray[np.integer[Any]],
    seq_lens: NDArray[np.integer[Any]],
    block_size: int,
) -> SharedPrefixes:
    """Group the sequences that have one query token by their leading blocks, to save the most reads.

    The arguments are a step's arrays: `[S, width]`, `[S + 1]` and `[S]`. Only full blocks before a sequence's
    last token count. A sequence joins at most one group, so of nested prefixes the more profitable is taken.
    """
    table = np.zeros((len(seq_lens), 4), np.int32)
    num_full = (seq_lens - 1) // block_size
    rows = np.flatnonzero((np.diff(query_start) == 1) & (num_full > 0))
    if len(rows) < 2:
        return SharedPrefixes(table)

    # Any lexicographic order puts rows with a common prefix side by side, and that of bytes is the cheapest.
    order = np.array(sorted(rows.tolist(), key=lambda row: block_tables[row, : num_full[row]].tobytes()))
    ordered, limit = block_tables[order], num_full[order]
    differs = ordered[1:] != ordered[:-1]
    common = np.where(differs.any(axis=1), differs.argmax(axis=1), differs.shape[1])
    common = np.minimum(common, np.minimum(limit[1:], limit[:-1]))

    at = 0
    for first, end, blocks in sorted(_best_groups(common.tolist())):
        members, size = np.sort(order[first:end]), end - first
        table[members, LENGTH] = blocks * block_size
        table[at : at + size, MEMBER] = members
        table[at : at + size, RANK] = np.arange(size)
        table[at : at + size, SIZE] = size
        at += size
    return SharedPrefixes(table)


def _best_groups(common: list[int]) -> list[_Group]:
    """Choose the disjoint ranges of rows that save the most blocks, given how many each row shares with the next.

    The ranges nest as a tree. It is walked bottom-up, keeping either a range or the best choice within it.
    """
    chosen: list[_Group] = []
    stack = [[0, 0, 0, 0]]  # depth, first row, blocks saved within, where its choices start in `chosen`
    for end, depth in enumerate([*common, 0], start=1):
        first, saved, mark = end - 1, 0, len(chosen)
        while stack[-1][0] > depth:
            blocks, first, within, mark = stack.pop()
            saved += within
            if (as_one := (end - first - 1) * blocks) >= saved:
                saved, chosen[mark:] = as_one, [(first, end, blocks)]
        if stack[-1][0] == depth:
            stack[-1][2] += saved
        else:
            stack.append([depth, first, saved, mark])
    return chosen
