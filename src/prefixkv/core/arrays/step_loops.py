"""What a step does to all of its sequences at once. It is compiled, or else leaves work to numpy, like `loops.py`.

`rows` is the manager's `Rows`. The sequence at list index i has the row `row_numbers[i]` and the array `tokens[i]`.
"""

from __future__ import annotations

import sys
from array import array
from typing import Any

from prefixkv.core.arrays import vectorized, views
from prefixkv.core.arrays.ints import INT32, INT64, Ints, Longs

views.start()
_FEW_ROWS = sys.maxsize if views.is_compiled() else 8
_LONG = array("q", (0,))


def find_decodes(rows: Any, row_numbers: Longs, caps: Longs | None) -> tuple[Longs, Longs, Longs, Longs, int]:
    """Find who only decodes, with drafts or without, into blocks that are its own to write, and within its cap.

    Returns where each starts and ends; a running total of their tokens, from 0; the list indices of the others, whose
    ranges are empty and whose part in that total means nothing; and the greatest length.
    """
    count = len(row_numbers)
    if count > _FEW_ROWS:
        return vectorized.find_decodes(rows, row_numbers, caps)
    starts, ends = views.zeros(_LONG, count), views.zeros(_LONG, count)
    bounds, undecided = views.zeros(_LONG, count + 1), views.zeros(_LONG, count)
    start_of, end_of, bound_of = views.int64s(starts), views.int64s(ends), views.int64s(bounds)
    row_of, undecided_at, num_undecided, longest = views.int64s(row_numbers), views.int64s(undecided), 0, 0
    length, num_planned = views.int64s(rows.length), views.int64s(rows.num_planned)
    writable_end = views.int64s(rows.writable_end)
    draft_start, draft_end = views.int64s(rows.draft_start), views.int64s(rows.draft_end)
    for at in range(count):
        row = row_of[at]
        start, end = num_planned[row], length[row]
        if end > longest:
            longest = end
        bound_of[at + 1] = bound_of[at] + end - start
        is_decode = start + 1 == end or (start == draft_start[row] and end == draft_end[row])
        if not is_decode or end > writable_end[row] or (caps is not None and caps[at] < end - start):
            end, undecided_at[num_undecided] = start, at
            num_undecided += 1
        start_of[at], end_of[at] = start, end
    return starts, ends, bounds, undecided if num_undecided == count else undecided[:num_undecided], longest


def lay_out(rows: Any, row_numbers: Longs, tokens: list[Ints], starts: Longs, ends: Longs) -> tuple[Any, ...]:
    """Plan each up to its end. Return the layout's arrays from `token_ids` to `logit_rows`, and the greatest end."""
    count = len(row_numbers)
    if count > _FEW_ROWS:
        return vectorized.lay_out(rows, row_numbers, tokens, starts, ends)
    row_of, start_of, end_of = views.int64s(row_numbers), views.int64s(starts), views.int64s(ends)
    length, last_token = views.int64s(rows.length), views.int64s(rows.last_token)
    num_planned = views.int64s(rows.num_planned)
    total = num_ready = longest = 0
    for at in range(count):
        num_planned[row_of[at]] = end = end_of[at]
        total += end - start_of[at]
        num_ready += end == length[row_of[at]]
        if end > longest:
            longest = end
    token_ids, positions = views.empty(total, INT64), views.empty(total, INT64)
    logit_rows = views.empty(num_ready, INT64)
    query_start, seq_lens = views.empty(count + 1, INT32), views.empty(count, INT32)
    id_of, position_of, logit_row_of = views.int64s(token_ids), views.int64s(positions), views.int64s(logit_rows)
    bound_of, length_of = views.int32s(query_start), views.int32s(seq_lens)
    bound_of[0] = total = num_ready = 0
    for at in range(count):
        row, start, end = row_of[at], start_of[at], end_of[at]
        if start + 1 == length[row]:  # The row is nearer in memory than the sequence's own array.
            id_of[total], position_of[total] = last_token[row], start
        else:
            views.widen(id_of, total, tokens[at], start, end - start)
            views.count_up(position_of, total, start, end - start)
        total += end - start
        bound_of[at + 1], length_of[at] = total, end
        if end == length[row]:
            logit_row_of[num_ready] = total - 1
            num_ready += 1
    return token_ids, positions, query_start, seq_lens, logit_rows, longest


def find_slots(tables: Any, group: int, positions: Any, query_start: Any, size: int) -> Any:
    """Return the slot of each of `positions`. The arrays are a layout's, whose host may have replaced them."""
    if not views.is_compiled():  # Reading numpy's items one by one is slow in Python.
        return vectorized.find_slots(tables[group], positions, query_start, size)
    dense, positions = views.contiguous(tables, INT32), views.contiguous(positions, INT64)
    query_start, slots = views.contiguous(query_start, INT32), views.empty(len(positions), INT64)
    if dense.ndim != 3:
        raise IndexError("the block tables must be [groups, sequences, width]")
    count, width = dense.shape[1], dense.shape[2]
    if count > 1 and not _are_consecutive(positions, query_start, count):
        return vectorized.find_slots(dense[group], positions, query_start, size)
    block_of, position_of, bound_of = views.flat_int32s(dense), views.int64s(positions), views.int32s(query_start)
    slot_of, at = views.int64s(slots), 0
    for row in range(count):
        end = bound_of[row + 1] if row + 1 < count else len(slot_of)
        if at < end:
            column, offset = position_of[at] // size, position_of[at] % size
        while at < end:
            if not 0 <= column < width:
                raise IndexError(f"position {position_of[at]} is outside its block table")
            first = block_of[(group * count + row) * width + column] * size + offset
            num_slots = min(size - offset, end - at)
            views.count_up(slot_of, at, first, num_slots)
            at, column, offset = at + num_slots, column + 1, 0
    return slots


def _are_consecutive(positions: Any, query_start: Any, count: int) -> bool:
    """Whether `positions` are those of `count` sequences and no more, and rise by one within each."""
    position_of, bound_of = views.int64s(positions), views.int32s(query_start)
    for row in range(count):
        for at in range(bound_of[row] + 1, bound_of[row + 1]):
            if position_of[at] != position_of[at - 1] + 1:
                return False
    return bool(bound_of[count] == len(position_of))


def mark_computed(rows: Any, row_numbers: Longs, ends: Longs) -> list[int]:
    """Set each `num_computed`, and list those who have something to publish or release."""
    if len(row_numbers) > _FEW_ROWS:
        return vectorized.mark_computed(rows, row_numbers, ends)
    row_of, end_of, due = views.int64s(row_numbers), views.int64s(ends), []
    num_computed, next_update_position = views.int64s(rows.num_computed), views.int64s(rows.next_update_position)
    for at in range(len(row_of)):
        row = row_of[at]
        num_computed[row] = end_of[at]
        if end_of[at] >= next_update_position[row]:
            due.append(at)
    return due


def append_to_each(rows: Any, row_numbers: Longs, tokens: list[Ints], ids: Ints) -> Longs:
    """Append one of `ids` to each sequence, and return their lengths before."""
    if len(row_numbers) > _FEW_ROWS:
        return vectorized.append_to_each(rows, row_numbers, tokens, ids)
    before = views.zeros(_LONG, len(ids))
    row_of, id_of, length_before = views.int64s(row_numbers), views.int32s(ids), views.int64s(before)
    length, last_token = views.int64s(rows.length), views.int64s(rows.last_token)
    for at in range(len(row_of)):
        row = row_of[at]
        tokens[at].append(id_of[at])
        length_before[at], last_token[row] = length[row], id_of[at]
        length[row] += 1
    return before


# Drafts. Each of these takes the sequences whose rows say all that it needs, and lists the others. None uses numpy.


def find_accepted_lengths(rows: Any, row_numbers: Longs, counts: Ints) -> tuple[Longs, list[int]]:
    """Find how long each is if it keeps so many of the drafts that its only open step computes."""
    lengths, others = views.zeros(_LONG, len(counts)), []
    row_of, count_of, length_of = views.int64s(row_numbers), views.int32s(counts), views.int64s(lengths)
    length, num_planned = views.int64s(rows.length), views.int64s(rows.num_planned)
    num_computed, earlier_end = views.int64s(rows.num_computed), views.int64s(rows.earlier_draft_end)
    draft_start, draft_end = views.int64s(rows.draft_start), views.int64s(rows.draft_end)
    for at in range(len(row_of)):
        row = row_of[at]
        start, end = draft_start[row], draft_end[row]
        length_of[at] = start + 1 + count_of[at]
        is_whole = earlier_end[row] <= num_computed[row] <= start and end == length[row] == num_planned[row]
        if not is_whole or length_of[at] > end:
            others.append(at)
    return lengths, others


def drop_drafts(
    rows: Any, row_numbers: Longs, tokens: list[Ints], lengths: Longs, lookahead: int, size: int
) -> tuple[list[int], list[int]]:
    """Cut each to its length. Before the others, it lists those who now have a column that they do not need."""
    row_of, length_of, with_spare, others = views.int64s(row_numbers), views.int64s(lengths), [], []
    length, num_planned = views.int64s(rows.length), views.int64s(rows.num_planned)
    num_computed, writable_end = views.int64s(rows.num_computed), views.int64s(rows.writable_end)
    draft_start, draft_end = views.int64s(rows.draft_start), views.int64s(rows.draft_end)
    last_token = views.int64s(rows.last_token)
    for at in range(len(row_of)):
        row, end = row_of[at], length_of[at]
        if end == length[row]:
            continue
        if num_computed[row] <= draft_start[row] < end < draft_end[row] == length[row] <= writable_end[row]:
            own = tokens[at]
            del own[end:]
            length[row] = num_planned[row] = draft_end[row] = end
            last_token[row] = views.int32s(own)[end - 1]
            if (writable_end[row] + lookahead - 1) // size > (end - 1) // size:
                with_spare.append(at)
        else:
            others.append(at)
    return with_spare, others


def clip_to_planned(rows: Any, row_numbers: Longs, ends: Longs) -> None:
    """Take the dropped drafts out of a step's `ends`, or its commit would count them as computed."""
    row_of, end_of, num_planned = views.int64s(row_numbers), views.int64s(ends), views.int64s(rows.num_planned)
    for at in range(len(row_of)):
        if num_planned[row_of[at]] < end_of[at]:
            end_of[at] = num_planned[row_of[at]]


def append_drafts(rows: Any, row_numbers: Longs, tokens: list[Ints], ids: Ints, bounds: Ints) -> list[int]:
    """Give the sequence at list index i the drafts `ids[bounds[i] : bounds[i + 1]]`."""
    row_of, id_of, bound_of, others = views.int64s(row_numbers), views.int32s(ids), views.int32s(bounds), []
    length, last_token = views.int64s(rows.length), views.int64s(rows.last_token)
    draft_start, draft_end = views.int64s(rows.draft_start), views.int64s(rows.draft_end)
    earlier_start, earlier_end = views.int64s(rows.earlier_draft_start), views.int64s(rows.earlier_draft_end)
    num_computed = views.int64s(rows.num_computed)
    for at in range(len(row_of)):
        row, first, end = row_of[at], bound_of[at], bound_of[at + 1]
        if first == end:
            continue
        if draft_end[row] < 0 or earlier_end[row] > num_computed[row]:
            others.append(at)
            continue
        own = tokens[at]
        own += ids[first:end]
        earlier_start[row], earlier_end[row] = draft_start[row], draft_end[row]
        draft_start[row], last_token[row] = length[row] - 1, id_of[end - 1]
        length[row] = draft_end[row] = length[row] + end - first
    return others
