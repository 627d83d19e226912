"""What it costs, in blocks, to admit a sequence."""

from __future__ import annotations

from typing import NamedTuple

from prefixkv.core.cache.groups import Range
from prefixkv.core.cache.matching import PrefixMatch, match_prefix
from prefixkv.core.cache.tree import RadixTree
from prefixkv.core.scheduling.chunks import least_end
from prefixkv.core.values.content import Content


class AdmissionCost(NamedTuple):
    match: PrefixMatch
    unheld_blocks: int
    """The blocks of the match, and of its checkpoint, that nothing holds yet."""
    blocks_at_once: int
    """How many more blocks would be held if all the rest were computed in one step."""
    peak_blocks: int
    """The same for the smallest steps. It is lower only if a checkpoint or local blocks are released on the way."""


def admission_cost(
    tree: RadixTree, content: Content, max_tokens: int, unsplittable: list[Range], available: int, exact: bool = False
) -> AdmissionCost:
    """Find the best match and its cost. If there is clearly room, that is only an upper bound, unless `exact`."""
    match, groups = match_prefix(tree, content, max_tokens, tree.partial_hits), tree.groups
    bound = groups.count_blocks(len(content.tokens)) + groups.count
    if bound <= available and not exact and not groups.needs_points:
        return AdmissionCost(match, len(match.table.ids), bound, bound)  # No need to count who holds what.
    best = _count(tree, content, match, unsplittable)
    if match.point is not None and match.point.checkpoint is not None:
        # The first step also holds the checkpoint. A hit is given up only if even an empty pool could not do that.
        start, unheld = match.num_tokens, tree.allocator.count_unheld(match.point.checkpoint)
        num_new = groups.count_blocks(least_end(start, unsplittable)) - groups.count_blocks(start)
        if len(match.table.blocks()) + groups.checkpoint_blocks + num_new > tree.allocator.num_blocks:
            return admission_cost(tree, content, start - 1, unsplittable, available, exact)
        peak = max(best.peak_blocks, best.unheld_blocks + unheld + num_new)
        return AdmissionCost(match, best.unheld_blocks + unheld, best.blocks_at_once + unheld, peak)
    if best.peak_blocks > available and match.num_tokens % groups.block_size:
        # A partial hit needs a column more, so it is given up if only that does not fit.
        aligned = _count(tree, content, match_prefix(tree, content, max_tokens, False), unsplittable)
        if aligned.peak_blocks <= available:
            return aligned
    return best


def prompt_cost(tree: RadixTree, prompt: Content) -> AdmissionCost:
    """Find what a new request for `prompt` would reuse and need now."""
    available = tree.allocator.num_available
    return admission_cost(tree, prompt, len(prompt.tokens) - 1, prompt.atomic_ranges(), available, exact=True)


def _count(tree: RadixTree, content: Content, match: PrefixMatch, unsplittable: list[Range]) -> AdmissionCost:
    groups, count_unheld, length = tree.groups, tree.allocator.count_unheld, len(content.tokens)
    num_full_columns, offset = divmod(match.num_tokens, groups.block_size)
    unheld = count_unheld(match.table.blocks()) if match.num_tokens else 0
    at_once = unheld + groups.count_blocks(length) - num_full_columns * groups.count
    if not groups.local:
        return AdmissionCost(match, unheld, at_once, at_once)
    # A local block that others hold may not come back when it is passed, so only full groups get a discount.
    discount = sum([len(blocks) - count_unheld(blocks) for blocks in map(match.table.group, groups.full)])
    peak = groups.peak_blocks(length, unsplittable) + (groups.count if offset else 0) - discount
    return AdmissionCost(match, unheld, at_once, min(at_once, peak))
