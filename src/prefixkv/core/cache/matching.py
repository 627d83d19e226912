"""Finds how much of some content can be reused. Nothing here changes the index."""

from __future__ import annotations

from array import array
from typing import NamedTuple

import numpy as np

from prefixkv.core.cache.geometry import HOLE, Geometry
from prefixkv.core.cache.index import Index
from prefixkv.core.cache.run import Run
from prefixkv.core.values.content import Content, spans_within
from prefixkv.core.values.tokens import Ints, as_numpy


class Hit(NamedTuple):
    length: int
    """The tokens that need not be computed."""
    table: Ints
    """Their blocks, with holes behind the windows."""
    run: Run | None
    """Where the match ends; `None` if nothing is published in the scope."""
    matched: int
    """The columns that match. The hit is shorter if a window is gone there, or an atomic span would be cut."""


def find_hit(index: Index, content: Content, limit: int, partial: bool) -> Hit:
    """The longest hit of at most `limit` tokens. With `partial` it may end inside a block."""
    root = index.roots.get(content.scope.key)
    if root is None:
        return Hit(0, array("i"), None, 0)
    geometry = index.geometry
    run, matched, table = index.walk(root, content, limit // geometry.block_size)
    length = 0
    if partial:
        end, candidate = closest_continuation(index, run, matched, content, limit)
        if candidate is not None:
            at = (matched - candidate.start) * geometry.groups
            length, table = end, table + candidate.blocks[at : at + geometry.groups]
        elif content.spans:  # If the match ends inside an atomic span, the hit can still run to its start.
            length = _outside_atomic(content, matched * geometry.block_size)
    if not length or not _can_resume(geometry, content, table, length):
        length = resume_column(geometry, content, table, matched) * geometry.block_size
    del table[geometry.columns(length) * geometry.groups :]
    for group, window in geometry.windowed:
        geometry.punch(table, group, 0, geometry.first_column(window, length))
    return Hit(length, table, run, matched)


def resume_column(geometry: Geometry, content: Content, table: Ints, columns: int) -> int:
    """The last column, up to `columns`, at whose start a sequence with the blocks in `table` can resume."""
    size = geometry.block_size
    if _can_resume(geometry, content, table, columns * size):
        return columns
    possible = np.ones(columns + 1, bool)
    for span in content.spans:
        if span.atomic:
            possible[span.start // size + 1 : geometry.columns(span.end)] = False
    counts = np.arange(1, columns + 1)
    for group, window in geometry.windowed:
        gone = as_numpy(table)[group :: geometry.groups][:columns] == HOLE
        whole_from = np.maximum.accumulate(np.where(gone, counts, 0))
        possible[1:] &= whole_from <= np.maximum(0, counts - geometry.columns(window - 1))
    return int(possible.nonzero()[0][-1])


def _can_resume(geometry: Geometry, content: Content, table: Ints, position: int) -> bool:
    if content.spans and _outside_atomic(content, position) != position:
        return False
    groups = geometry.groups
    for group, window in geometry.windowed:
        first, last = geometry.first_column(window, position), geometry.columns(position)
        if HOLE in table[first * groups + group : last * groups : groups]:
            return False
    return True


def _outside_atomic(content: Content, position: int) -> int:
    """`position`, or the start of the atomic span that it would cut."""
    for span in spans_within(content.spans, position, position):
        if span.atomic:
            return span.start
    return position


def closest_continuation(index: Index, run: Run, column: int, content: Content, limit: int) -> tuple[int, Run | None]:
    """The published version of `column` that agrees longest with `content`, and up to where; `None` if none does."""
    size = index.geometry.block_size
    start = column * size
    candidates = [run] if column < run.end else index.nearest_children(run, content.key(start, start + size))
    best: tuple[int, Run | None] = start, None
    for candidate in candidates:
        end = _outside_atomic(content, candidate.agrees_until(content, min(limit, start + size - 1)))
        if end > best[0]:
            best = end, candidate
    return best
