"""`BlockTable`: the block of each column and group, for a sequence or a node of the tree.

column        0         1         2
Full()        7         3         9           ids: [7, HOLE, 3, 4, 9, 5]
Window(20)    HOLE      4         5
"""

from __future__ import annotations

from array import array
from typing import Final

import numpy as np
from numpy.typing import NDArray

from prefixkv.core.arrays.ints import Ints, as_numpy
from prefixkv.core.arrays.loops import without
from prefixkv.core.arrays.table_loops import take_out
from prefixkv.core.cache.groups import Groups, first_column

HOLE: Final = -1
"""Stands in a table for a block that is gone."""

Change = tuple["BlockTable", int, int]
"""The items [first, end) of this table's `ids` have changed."""


class BlockTable:
    """A table that is given a list of `changes` adds to it whatever its methods change."""

    __slots__ = ("changes", "groups", "ids")

    def __init__(self, groups: Groups, ids: Ints, changes: list[Change] | None = None) -> None:
        self.groups = groups
        self.ids = ids
        self.changes = changes

    @classmethod
    def of_holes(cls, groups: Groups, num_columns: int) -> BlockTable:
        return cls(groups, array("i", (HOLE,)) * (num_columns * groups.count))

    @property
    def num_columns(self) -> int:
        """With no groups, this is 0."""
        return len(self.ids) // (self.groups.count or 1)

    def blocks(self) -> Ints:
        """Return the ids without the holes of local groups. The result can be `ids` itself."""
        return without(self.ids, HOLE) if self.groups.local else self.ids

    def columns(self, first: int, end: int) -> BlockTable:
        """Copy the columns [first, end)."""
        count = self.groups.count
        return BlockTable(self.groups, self.ids[first * count : end * count])

    def ids_of(self, first: int, end: int) -> Ints:
        """Do as `columns` does, and return only the ids."""
        count = self.groups.count
        return self.ids[first * count : end * count]

    def group(self, group: int, first: int = 0, end: int | None = None) -> Ints:
        """Copy one group's ids in the columns [first, end)."""
        count = self.groups.count
        return self.ids[first * count + group : None if end is None else end * count : count]

    def matrix(self) -> NDArray[np.int32]:
        """Return a `[columns, groups]` view. Writes to it are not recorded, and the table cannot grow meanwhile."""
        return as_numpy(self.ids).reshape(self.num_columns, self.groups.count)

    def extend(self, ids: Ints) -> None:
        """Add whole columns."""
        if self.changes is not None:
            self.changes.append((self, len(self.ids), len(self.ids) + len(ids)))
        self.ids += ids

    def replace(self, column: int, new: BlockTable) -> BlockTable:
        """Overwrite the columns from `column` on with those of `new`, and return what was there."""
        first = column * self.groups.count
        end = first + len(new.ids)
        old, self.ids[first:end] = self.ids[first:end], new.ids
        if self.changes is not None:
            self.changes.append((self, first, end))
        return BlockTable(self.groups, old)

    def truncate(self, num_columns: int) -> None:
        first = num_columns * self.groups.count
        if first < len(self.ids):
            if self.changes is not None:
                self.changes.append((self, first, len(self.ids)))
            del self.ids[first:]

    def punch(self, groups: list[int], first: int, end: int) -> Ints:
        """Make holes of the columns [first, end) of `groups`, and return the blocks that were there."""
        count = self.groups.count
        blocks = take_out(self.ids, count, groups, first, end)
        if blocks and self.changes is not None:
            self.changes.append((self, first * count + groups[0], (end - 1) * count + groups[-1] + 1))
        return blocks

    def keep_for(self, query: int, keep_last: bool = False) -> None:
        """Keep only the blocks that a sequence needs to resume at position `query`, and perhaps the last column."""
        self.truncate(num_columns := self.groups.count_columns(query))
        if self.groups.local:
            for groups, first, end in self.groups.passed_between(0, query):
                self.punch(groups, first, min(end, num_columns - keep_last))

    def has_blocks_for(self, query: int) -> bool:
        """Whether the local groups have all the blocks that a sequence needs in order to resume at position `query`."""
        size = self.groups.block_size
        for kind, groups in self.groups.local_by_kind:
            first = first_column(kind, query, size)
            for group in groups:
                if HOLE in self.group(group, first, -(-query // size)):
                    return False
        return True
