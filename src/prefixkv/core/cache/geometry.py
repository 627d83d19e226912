"""Block arithmetic for one block size and one set of layer groups.

A *column* is `block_size` consecutive positions. It takes one block in each group, and every table in the core
lists them column by column, so that group g of column c is entry `c * groups + g`:

    positions   0..15     16..31    32..47
    full        7         3         9            table: [7, HOLE, 3, 4, 9, 5]
    window      HOLE      4         5
"""

from __future__ import annotations

from array import array
from collections.abc import Iterable

from prefixkv.core.values.tokens import Ints, as_ints, as_numpy

HOLE = -1
"""In a table, a window group's block that is gone."""

Range = tuple[int, int]

_FEW = 48  # Up to here a Python loop beats the fixed cost of numpy.


def holes(count: int) -> Ints:
    return array("i", (HOLE,)) * count


def without_holes(table: Ints) -> Ints:
    if len(table) <= _FEW:
        return array("i", [block for block in table if block != HOLE]) if HOLE in table else table
    entries = as_numpy(table)
    return as_ints(entries[entries != HOLE])


class Geometry:
    __slots__ = ("block_size", "groups", "windowed", "windows")

    def __init__(self, block_size: int, windows: tuple[int | None, ...]) -> None:
        self.block_size = block_size
        self.windows = windows
        self.groups = len(windows)
        self.windowed = [(group, window) for group, window in enumerate(windows) if window is not None]

    def columns(self, length: int) -> int:
        """The columns that `length` tokens touch."""
        return -(-length // self.block_size)

    def first_column(self, window: int, position: int) -> int:
        """The first column that the token at `position` attends to."""
        return (position - window + 1) // self.block_size if position >= window else 0

    def blocks_behind(self, position: int) -> int:
        """How many blocks, over all groups, the token at `position` no longer attends to."""
        return sum([self.first_column(window, position) for _, window in self.windowed])

    def next_slide(self, position: int) -> int:
        """The next position at which some window leaves a column behind."""
        size = self.block_size
        return min([(self.first_column(window, position) + 1) * size + window - 1 for _, window in self.windowed])

    def peak(self, length: int, whole: Iterable[Range]) -> int:
        """The most blocks that a sequence needs at once, in its smallest chunks: tokens, and the ranges `whole`."""
        if not self.windowed:
            return self.columns(length) * self.groups
        last = (length - 1) // self.block_size * self.block_size  # A window straddles most at a column's start.
        return max(
            self.columns(end) * self.groups - self.blocks_behind(start) for start, end in ((last, last + 1), *whole)
        )

    def present(self, table: Ints) -> Ints:
        """The blocks of a sequence's or run's `table`, which has holes only if there are windows."""
        return without_holes(table) if self.windowed else table

    def punch(self, table: Ints, group: int, first: int, last: int) -> Ints:
        """Make holes of one group's columns [first, last), and return the entries that were there."""
        entries = slice(first * self.groups + group, last * self.groups, self.groups)
        taken = table[entries]
        if taken:
            table[entries] = holes(len(taken))
        return taken
