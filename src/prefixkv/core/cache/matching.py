"""Finds how much of some content can be reused. Nothing here changes the tree."""

from __future__ import annotations

from array import array

import numpy as np

from prefixkv.core.cache.node import Node, ResumePoint
from prefixkv.core.cache.table import HOLE, BlockTable
from prefixkv.core.cache.tree import RadixTree
from prefixkv.core.values.content import Content, outside_atomic


class PrefixMatch:
    __slots__ = ("node", "num_equal_columns", "num_tokens", "point", "table")

    def __init__(
        self, num_tokens: int, table: BlockTable, node: Node | None, column: int, point: ResumePoint | None = None
    ) -> None:
        self.num_tokens = num_tokens
        """The hit: the tokens that need not be computed."""
        self.table = table
        """Their blocks, with holes for those that are passed."""
        self.node = node
        """The node in which the comparison ended, or `None` if nothing is published in the scope."""
        self.num_equal_columns = column
        """The hit is shorter than these if there is no resume point there, or an atomic span would be cut."""
        self.point = point
        """With recurrent state, the point at which the hit ends."""


def match_prefix(tree: RadixTree, content: Content, max_tokens: int, partial: bool) -> PrefixMatch:
    """Find the longest hit of at most `max_tokens` tokens. With `partial` it may end inside a block."""
    root, size = tree.roots.get(content.scope.key), tree.groups.block_size
    if root is None:
        return PrefixMatch(0, BlockTable(tree.groups, array("i")), None, 0)
    node, column, table = tree.walk(root, content, max_tokens // size)
    if tree.groups.recurrent:
        points = node.points_until(column)
        point = next((p for p in points if p.checkpoint and _can_resume(content, table, p.column * size)), None)
        table.keep_for(length := point.column * size if point else 0)
        return PrefixMatch(length, table, node, column, point)
    length = 0
    if partial:
        end, candidate = closest_continuation(tree, node, column, content, max_tokens)
        if candidate is not None:
            length = end
            table.extend(candidate.columns(column, column + 1).ids)
        elif content.spans:  # If the match ends inside an atomic span, the hit can still run to its start.
            length = outside_atomic(content.spans, column * size)
    if not length or not _can_resume(content, table, length):
        length = column and last_resumable_column(content, table, column) * size
    table.keep_for(length)
    return PrefixMatch(length, table, node, column)


def last_resumable_column(content: Content, table: BlockTable, end_column: int) -> int:
    """Find the last column, up to `end_column`, at whose start a sequence with the blocks of `table` can resume."""
    groups, size = table.groups, table.groups.block_size
    if _can_resume(content, table, end_column * size):
        return end_column
    is_possible = np.ones(end_column + 1, bool)
    for start, end in content.atomic_ranges():
        is_possible[start // size + 1 : groups.count_columns(end)] = False
    columns = np.arange(1, end_column + 1)
    for group, kind in groups.local:
        after_last_hole = np.maximum.accumulate(np.where(table.matrix()[:end_column, group] == HOLE, columns, 0))
        is_possible[1:] &= after_last_hole <= kind.first_position(columns * size) // size
    return int(is_possible.nonzero()[0][-1])


def closest_continuation(
    tree: RadixTree, node: Node, column: int, content: Content, max_tokens: int
) -> tuple[int, Node | None]:
    """Find the node whose `column` agrees longest with `content`. Return up to which position, and the node if any."""
    size = tree.groups.block_size
    start = column * size
    limit = max(start, min(max_tokens, start + size - 1))
    candidates = [node] if column < node.end_column else tree.nearest_children(node, content.key(start, limit))
    best: tuple[int, Node | None] = start, None
    for candidate in candidates:
        end = outside_atomic(content.spans, candidate.agrees_until(content, limit))
        if end > best[0] or (end == best[0] and best[1] and HOLE in best[1].columns(column, column + 1).ids):
            best = end, candidate
    return best


def _can_resume(content: Content, table: BlockTable, position: int) -> bool:
    is_cut = content.spans and outside_atomic(content.spans, position) != position
    return not is_cut and table.has_blocks_for(position)
