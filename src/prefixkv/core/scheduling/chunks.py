"""How far the next chunk of a sequence gets with so many blocks, and how many it needs."""

from __future__ import annotations

from prefixkv.core.cache.groups import Groups, Range
from prefixkv.core.scheduling.state import SequenceState


def least_end(start: int, unsplittable: list[Range]) -> int:
    """Return where the shortest chunk from `start` ends."""
    return next((last for first, last in unsplittable if first <= start < last), start + 1)


def end_within_blocks(groups: Groups, chunk: Range, must_copy: bool, unsplittable: list[Range], blocks: int) -> int:
    """Return the end of `chunk` if so many `blocks` reach it. Stopping short helps only where blocks come back."""
    start, end = chunk
    if not groups.count:
        return end
    reach = (groups.count_columns(start) + blocks // groups.count - must_copy) * groups.block_size
    if end <= reach:
        return end
    if not groups.needs_points:
        return start
    return max(start, next((first for first, last in unsplittable if first < reach < last), reach))


def count_least_needed(groups: Groups, chunk: Range, must_copy: bool, unsplittable: list[Range]) -> int:
    """Count the fewest blocks with which `end_within_blocks` gets past the start of `chunk`."""
    start, end = chunk
    if groups.needs_points:
        end = least_end(start, unsplittable)
    return groups.count_blocks(end) - groups.count_blocks(start) + must_copy * groups.count


def count_still_needed(state: SequenceState) -> int:
    """Count how many more blocks it will hold at once before its last token is computed."""
    groups, length = state.table.groups, len(state.tokens)
    num_taken = groups.count_blocks(state.num_planned)
    num_needed = groups.count_blocks(length) - num_taken
    if not groups.local:
        return num_needed
    num_held = num_taken - groups.count_passed(state.released_position)
    return min(num_needed, max(0, groups.peak_blocks(length, state.unsplittable_ranges()) - num_held))
