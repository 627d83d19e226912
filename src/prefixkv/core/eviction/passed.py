"""Evicts single blocks of local groups, which can go while the rest of their node stays.

A passed block is kept if a request reads it on resuming at a resume point, at the end of a lock or at the end of a
leaf. Those of the latest prompts are also kept as *guesses*, since a second question may branch off anywhere.

    columns     0   1   2   3   4   5   6   7   8
    Window      .   .   g   g   #   #   .   #   #       # read at a point    g a guess    . goes first
                                       ^ point     ^ leaf's end
"""

from __future__ import annotations

from collections import OrderedDict, deque
from typing import NamedTuple

from prefixkv.core.cache.groups import first_column
from prefixkv.core.cache.kinds import NEVER
from prefixkv.core.cache.node import Node
from prefixkv.core.cache.tree import RadixTree
from prefixkv.core.eviction.queue import WaitQueue

_GUESS_SHARE = 0.1  # Of the pool.
_MAX_SEARCHED_CHILDREN = 4  # The end of a node with more is taken for a resume point.
_MIN_SCANNED_COLUMNS = 256
_FEW_UNCHECKED = 64


class _Guess(NamedTuple):
    """The blocks on the path to `last` that are passed at `end_query`, and not at `first_query`."""

    last: Node
    first_query: int
    end_query: int


class PassedBlocks:
    def __init__(self, tree: RadixTree, queue: WaitQueue) -> None:
        self._tree, self._groups, self._queue = tree, tree.groups, queue
        # The columns to look at, oldest first: from (a path's last node, a local kind, the end column) to the first.
        self.unchecked: OrderedDict[tuple[Node, int, int], int] = OrderedDict()
        self._max_unchecked = _FEW_UNCHECKED
        self._guesses: deque[_Guess] = deque()
        self._num_guessed = 0
        # With recurrent state, blocks are of no use without a checkpoint.
        self._max_guessed = 0 if tree.groups.recurrent else int(tree.allocator.num_blocks * _GUESS_SHARE)

    def note_passed(self, last: Node, first_query: int, end_query: int, prompt_length: int) -> None:
        """A sequence on the path to `last` has released what it passed between these two queries."""
        if first_query < prompt_length and self._max_guessed:
            guess = _Guess(last, first_query, min(end_query, prompt_length))
            first_query = guess.end_query
            if count := self._count(guess):
                self._guesses.append(guess)
                self._num_guessed += count
                while self._num_guessed > self._max_guessed:
                    self._give_up_oldest(self._num_guessed - self._max_guessed)
        self._check_later(last, first_query, end_query)

    def note_unwanted(self, last: Node, first: int, end: int) -> None:
        """A reason has ended to keep what is read on resuming at the columns from `first` to `end`."""
        self._check_later(last, first * self._groups.block_size, NEVER, end)

    def give_up_guess(self, within: Node | None = None) -> bool:
        """Give up the oldest guess, and say whether there was one. With `within`, only if it ends on that path."""
        if self._guesses and within is not None:
            last = self._guesses[0].last.current()
            if within.ancestor_with(last.start_column) is not last and last.parent is not None:
                return False
        if has_one := bool(self._guesses):
            self._give_up_oldest(NEVER)
        return has_one

    def evict(self, max_blocks: int) -> int:
        """Look at the oldest `unchecked` columns, and evict up to `max_blocks` blocks there. Return how many."""
        key, first = next(iter(self.unchecked.items()))
        last, (kind, groups), size = key[0].current(), self._groups.local_by_kind[key[1]], self._groups.block_size
        end, count = min(key[2], last.end_column), 0
        if first < end:
            if self._queue.has_waiters:
                for below in self._search_below(last.ancestor_with(first))[1]:
                    self._queue.lock_if_awaited(below, first)
            node = last.ancestor_with(first)
            stop = min(end, node.end_column, first + max(max_blocks, _MIN_SCANNED_COLUMNS))
            kept = [(point.first_column * size, point.column) for point in node.points if point.column > first]
            for query, end_column in sorted([*kept, (self._search_below(node)[0], node.end_column)]):
                # The last block stays even if none reads it: nothing would evict a leaf without blocks.
                first_read = max(0, min(first_column(kind, query, size), (query - 1) // size))
                if first_read <= first:
                    first = max(first, end_column)
                else:
                    stop = min(stop, first_read)
            if first < stop:
                count, first = self._tree.punch_unheld(node, groups, first, stop, max_blocks)
        if first < end:
            self.unchecked[key] = first
        else:
            del self.unchecked[key]
        return count

    def evict_any(self, nodes: list[Node], max_blocks: int) -> int:
        """Evict up to `max_blocks` unheld local blocks of `nodes`, whoever may want them."""
        groups, count = [group for group, _ in self._groups.local], 0
        for node in nodes:
            if groups and count < max_blocks:
                first, end = node.start_column, node.end_column
                count += self._tree.punch_unheld(node, groups, first, end, max_blocks - count)[0]
        return count

    def _search_below(self, top: Node) -> tuple[int, list[Node]]:
        """Find the first position, from the end of `top` on, at which a request may resume and read a block of `top`.

        Also returns the nodes at which the search ended.
        """
        groups, size = self._groups, self._groups.block_size
        position, unvisited, ends = NEVER, [top], []
        while unvisited:
            node = unvisited.pop()
            children, end = node.children.values(), node.end_position
            if node.points and node is not top:
                position = min(position, end, *(point.first_column * size for point in node.points))
            elif not 0 < len(children) <= _MAX_SEARCHED_CHILDREN or _ends_a_lock(node):
                position = min(position, end)
            elif groups.first_local_column(end) <= top.end_column:
                unvisited += children
                continue
            ends.append(node)
        return position, ends

    def _count(self, guess: _Guess) -> int:
        return self._groups.count_passed(guess.end_query) - self._groups.count_passed(guess.first_query)

    def _give_up_oldest(self, num_blocks: int) -> None:
        """Give up about so many blocks of the oldest guess, from its front: a question comes after its document."""
        last, first, end = self._guesses.popleft()
        groups = self._groups
        cut = min(end, groups.next_release_position(first) + (num_blocks - 1) // len(groups.local) * groups.block_size)
        self._num_guessed -= self._count(_Guess(last, first, cut))
        self._check_later(last, first, cut)
        if cut < end:
            self._guesses.appendleft(_Guess(last, cut, end))

    def _check_later(self, last: Node, first_query: int, end_query: int, end_column: int = NEVER) -> None:
        size, unchecked = self._groups.block_size, self.unchecked
        for at, (kind, _) in enumerate(self._groups.local_by_kind):
            first, end = first_column(kind, first_query, size), first_column(kind, end_query, size)
            if end_query == NEVER:
                first, end = min(first, end_column - 1), end_column
            if first < end:
                first = unchecked.pop((last, at, first), first)  # A decoding sequence extends its last entry.
                unchecked[last, at, end] = min(first, unchecked.get((last, at, end), first))
        if len(unchecked) > self._max_unchecked:
            self._merge_unchecked()

    def _merge_unchecked(self) -> None:
        """While nothing is evicted, hits list the same columns again and again, under nodes that have been joined."""
        entries, unchecked = list(self.unchecked.items()), self.unchecked
        unchecked.clear()
        for (last, kind, end), first in entries:
            last = last.current()
            if first < (end := min(end, last.end_column)):
                unchecked[last, kind, end] = min(first, unchecked.get((last, kind, end), first))
        self._max_unchecked = 2 * len(unchecked) + _FEW_UNCHECKED


def _ends_a_lock(node: Node) -> bool:
    return node.lock_count > sum([child.lock_count > 0 for child in node.children.values()])
