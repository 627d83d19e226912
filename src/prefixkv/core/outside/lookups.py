"""The arithmetic of a hit that is partly in the pool and partly in a tier. Nothing here changes the tree."""

from __future__ import annotations

from collections.abc import Container
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from prefixkv.core.cache.kinds import NEVER
from prefixkv.core.cache.matching import last_resumable_column
from prefixkv.core.cache.table import HOLE, BlockTable
from prefixkv.core.cache.tree import RadixTree
from prefixkv.core.outside.tier_keys import Cells, Chain, checkpoint_cells
from prefixkv.core.values.content import Content


class Found(NamedTuple):
    """What the tiers have."""

    blocks: Cells
    checkpoints: list[int]
    """The columns at whose start they have one."""


def published_table(tree: RadixTree, content: Content, max_tokens: int) -> BlockTable:
    """Return the tree's blocks for all the columns that `content` may hit, with holes where it has none."""
    num_columns = max_tokens // tree.groups.block_size
    table = BlockTable.of_holes(tree.groups, num_columns)
    if root := tree.roots.get(content.scope.key):
        table.replace(0, tree.walk(root, content, num_columns)[2])
    return table


def cells_to_look_up(published: BlockTable, hit_length: int, max_tokens: int) -> Cells:
    """List what the pool lacks past its hit. Of each checkpoint that is the block which a tier evicts first."""
    groups, first = published.groups, hit_length // published.groups.block_size
    is_missing = np.ones((max(0, max_tokens // groups.block_size - first), groups.count + bool(groups.recurrent)))
    if groups.count:
        is_missing[:, : groups.count] = published.matrix()[first:] == HOLE
    columns, places = is_missing.nonzero()
    places[places == groups.count] += groups.checkpoint_blocks - 1
    return columns + first, places


def found_among(tree: RadixTree, cells: Cells, is_found: NDArray[np.bool_]) -> Found:
    (columns, places), is_block = cells, cells[1] < tree.groups.count
    blocks = columns[is_found & is_block], places[is_found & is_block]
    return Found(blocks, (columns[is_found & ~is_block] + 1).tolist())


def obtainable_table(published: BlockTable, found: Found) -> BlockTable:
    """Copy `published`, with 0 in each hole that a tier can fill."""
    table = published.columns(0, published.num_columns)
    table.matrix()[tuple(each[found.blocks[0] < table.num_columns] for each in found.blocks)] = 0
    return table


def longest_hit(content: Content, published: BlockTable, found: Found, max_tokens: int) -> int:
    groups, obtainable = published.groups, obtainable_table(published, found)
    length = longest_resumable(content, obtainable) if groups.count else NEVER
    if not groups.recurrent:
        return length
    positions = (column * groups.block_size for column in reversed(found.checkpoints))
    return next((each for each in positions if each <= min(length, max_tokens) and obtainable.has_blocks_for(each)), 0)


def longest_resumable(content: Content, table: BlockTable) -> int:
    """Find the last position at which a sequence can resume. Unlike the tree, `table` has holes in full groups too."""
    return last_resumable_column(content, table, count_unbroken_columns(table)) * table.groups.block_size


def count_unbroken_columns(table: BlockTable) -> int:
    """Count the columns up to the first hole in a full group, or to the last block."""
    first_holes = [ids.index(HOLE) for ids in map(table.group, table.groups.full) if HOLE in ids]
    return min([int((table.matrix() != HOLE).nonzero()[0].max(initial=-1)) + 1, *first_holes])


def hit_with(held: Container[bytes], chain: Chain, tree: RadixTree, hit_length: int, max_tokens: int) -> int:
    """Find the hit of the chain's content once a tier that holds these keys has added to the pool's."""
    published = published_table(tree, chain.content, max_tokens)
    cells = cells_to_look_up(published, hit_length, max_tokens)
    if not len(cells[0]):
        return hit_length
    found = found_among(tree, cells, np.array([key in held for key in chain.keys(cells)]))
    whole = [c for c in found.checkpoints if all(key in held for key in chain.keys(checkpoint_cells(tree.groups, c)))]
    return max(hit_length, longest_hit(chain.content, published, Found(found.blocks, whole), max_tokens))
