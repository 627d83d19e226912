"""What it costs, in blocks, to admit a sequence, and to finish it."""

from __future__ import annotations

from array import array

from prefixkv.core.cache.groups import Range
from prefixkv.core.cache.matching import PrefixMatch, match_prefix
from prefixkv.core.cache.table import BlockTable
from prefixkv.core.cache.tree import RadixTree
from prefixkv.core.scheduling.state import SequenceState
from prefixkv.core.values.content import Content


class AdmissionCost:
    __slots__ = ("blocks_at_once", "match", "peak_blocks", "unheld_blocks")

    def __init__(self, match: PrefixMatch, unheld_blocks: int, blocks_at_once: int, peak_blocks: int) -> None:
        self.match = match
        self.unheld_blocks = unheld_blocks
        """The blocks of the match, and of its checkpoint, that nothing holds yet."""
        self.blocks_at_once = blocks_at_once
        """How many more blocks would be held if all the rest were computed in one step."""
        self.peak_blocks = peak_blocks
        """The same for the smallest steps. It is lower only if a checkpoint or local blocks are released on the way."""


def prompt_cost(tree: RadixTree, prompt: Content) -> AdmissionCost:
    """Find what a new request for `prompt` would reuse and need now."""
    available = tree.allocator.num_available
    return admission_cost(tree, prompt, len(prompt.tokens) - 1, prompt.atomic_ranges(), available, 0, exact=True)


def sequence_cost(state: SequenceState, available: int, lookahead: int, exact: bool = False) -> AdmissionCost:
    """Find its best match and the cost. If there is clearly room, that is only an upper bound, unless `exact`."""
    if state.num_to_receive:
        return _receiver_cost(state)
    tree, unsplittable = state.holders.tree, state.unsplittable_ranges()
    return admission_cost(tree, state, state.max_hit_length, unsplittable, available, lookahead, exact)


def admission_cost(
    tree: RadixTree,
    content: Content,
    max_tokens: int,
    unsplittable: list[Range],
    available: int,
    lookahead: int,
    exact: bool,
) -> AdmissionCost:
    match, groups = match_prefix(tree, content, max_tokens, tree.partial_hits), tree.groups
    bound = groups.count_blocks(len(content.tokens) + lookahead) + groups.count
    if bound <= available and not exact and not groups.needs_points:
        return AdmissionCost(match, len(match.table.ids), bound, bound)  # No need to count who holds what.
    best = _count(tree, content, match, unsplittable, lookahead)
    if match.point is not None and match.point.checkpoint is not None:
        # The first step also holds the checkpoint. A hit is given up only if even an empty pool could not do that.
        start, unheld = match.num_tokens, tree.allocator.count_unheld(match.point.checkpoint)
        num_new = groups.count_blocks(least_end(start, unsplittable) + lookahead) - groups.count_blocks(start)
        if len(match.table.blocks()) + groups.checkpoint_blocks + num_new > tree.allocator.num_blocks:
            return admission_cost(tree, content, start - 1, unsplittable, available, lookahead, exact)
        peak = max(best.peak_blocks, best.unheld_blocks + unheld + num_new)
        return AdmissionCost(match, best.unheld_blocks + unheld, best.blocks_at_once + unheld, peak)
    if best.peak_blocks > available and match.num_tokens % groups.block_size:
        # A partial hit needs a column more, so it is given up if only that does not fit.
        aligned = _count(tree, content, match_prefix(tree, content, max_tokens, False), unsplittable, lookahead)
        if aligned.peak_blocks <= available:
            return aligned
    return best


def count_still_needed(state: SequenceState, lookahead: int) -> int:
    """Count how many more blocks it will hold at once before its last token is computed."""
    groups, length = state.table.groups, len(state.tokens)
    num_taken = max(len(state.table.ids), groups.count_blocks(max(state.num_planned, state.num_to_receive)))
    num_needed = groups.count_blocks(length + lookahead) - num_taken
    if groups.local:
        num_held = num_taken - groups.count_passed(state.num_to_receive or state.released_position)
        num_needed = min(num_needed, groups.peak_blocks(length, state.unsplittable_ranges(), lookahead) - num_held)
    return max(0, num_needed)


def least_end(start: int, unsplittable: list[Range]) -> int:
    """Return where the shortest chunk from `start` ends."""
    return next((last for first, last in unsplittable if first <= start < last), start + 1)


def columns_to_receive(state: SequenceState, match: PrefixMatch) -> BlockTable:
    """Return its columns past `match`: 0 where a block is to arrive, and holes where it will read nothing."""
    groups, first = state.table.groups, match.table.num_columns
    num_columns = max(first, groups.count_columns(state.num_to_receive))
    table = BlockTable(groups, array("i", (0,)) * (num_columns * groups.count))
    _punch_passed(table, state)
    return table.columns(first, num_columns)


def _punch_passed(table: BlockTable, receiver: SequenceState) -> None:
    for passed in table.groups.passed_between(0, receiver.resume_position(receiver.num_to_receive)):
        table.punch(*passed)


def _receiver_cost(state: SequenceState) -> AdmissionCost:
    """Its hit is never partial, since no step would copy the last block before the transfer writes to it."""
    tree = state.holders.tree
    match = match_prefix(tree, state, state.max_hit_length, False)
    num_new = len(columns_to_receive(state, match).blocks())
    if len(match.table.blocks()) + num_new > tree.allocator.num_blocks:
        _punch_passed(match.table, state)  # The hit's own window only serves if the transfer fails.
    cost = _count(tree, state, match, state.unsplittable_ranges(), 0)
    peak = max(cost.peak_blocks, cost.unheld_blocks + num_new)
    return AdmissionCost(match, cost.unheld_blocks, peak, peak)


def _count(
    tree: RadixTree, content: Content, match: PrefixMatch, unsplittable: list[Range], lookahead: int
) -> AdmissionCost:
    groups, count_unheld, length = tree.groups, tree.allocator.count_unheld, len(content.tokens)
    num_full_columns, offset = divmod(match.num_tokens, groups.block_size)
    unheld = count_unheld(match.table.blocks()) if match.num_tokens else 0
    at_once = unheld + groups.count_blocks(length + lookahead) - num_full_columns * groups.count
    if not groups.local:
        return AdmissionCost(match, unheld, at_once, at_once)
    # A local block that others hold may not come back when it is passed, so only full groups get a discount.
    discount = sum([len(blocks) - count_unheld(blocks) for blocks in map(match.table.group, groups.full)])
    peak = groups.peak_blocks(length, unsplittable, lookahead) + (groups.count if offset else 0) - discount
    return AdmissionCost(match, unheld, at_once, min(at_once, peak))
