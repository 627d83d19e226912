"""`Placement`: where one sequence leaves resume points.

    system prompt | document ....................... question |16| reply ...............
                  ^ BRANCH     ^       ^     ^  ^ GUESS       ^ PROMPT             ^ REPLY

Local blocks stay in the tree as the sequence passes them, so a point is kept once its column is published. A recurrent
state exists only where a step ends, so `plan` ends one at each point, and `working_states.py` saves it in the next.
"""

from __future__ import annotations

from copy import copy
from itertools import islice, takewhile

from prefixkv.core.arrays.ints import Ints
from prefixkv.core.cache.kinds import NEVER
from prefixkv.core.cache.matching import PrefixMatch
from prefixkv.core.cache.node import Node, Reason, ResumePoint
from prefixkv.core.cache.table import BlockTable
from prefixkv.core.eviction import margin
from prefixkv.core.eviction.points import ResumePoints
from prefixkv.core.scheduling.holder import BlockHolder
from prefixkv.core.values.compiling import mypyc_attr

_REPLY_TOKENS = 192  # Between a reply's checkpoints. It is under 256, since drafts can jump over a boundary.
_GUESS_GAP = 128  # The fewest tokens between two guesses.
_MIN_TIER_GAP = 256  # A request that a tier matches for fewer tokens past a long hit is taken for a next turn.
_TURN_ENDS = (Reason.PROMPT, Reason.REPLY)


@mypyc_attr(serializable=True)
class Placement:
    """It lasts from an admission to the release. Making one changes nothing."""

    def __init__(self, points: ResumePoints, holder: BlockHolder, match: PrefixMatch) -> None:
        self._points, self._holder = points, holder
        self._groups = groups = points.tree.groups
        size, length = groups.block_size, holder.prompt_length
        self.wanted: dict[int, Reason] = {}  # By column, the points that it has yet to keep.
        self._hit_column = match.num_tokens // size
        self.last_published = self.last_saved = self._hit_column  # The columns of its latest checkpoints.
        self._prompt_column = self._column_before(length - points.margin.tokens)
        own = self._own_points(match)
        self._prompt_points = [point for point in own if point.reason == Reason.PROMPT]
        self._reply_point = next((point for point in own if point.reason == Reason.REPLY), None)
        self._unlikely_point: ResumePoint | None = None  # Its own, though kept only as that of an earlier turn.
        self._earlier = [point for point in _turn_ends_before(match) if point not in own]
        self._turn = own[0].turn if own else self._earlier[0].turn + 1 if self._earlier else 0
        self._left_behind: list[ResumePoint] = []  # The last turn's points in what this one does not repeat.
        self._rewrite: tuple[int, int] | None = None  # Of the last turn's prompt, the tokens that it lacks and has.
        self._has_ended = False
        self.needed_until_column = self._prompt_column if groups.recurrent else NEVER
        """Up to this column, a point that settles is sure to follow."""

        if groups.recurrent:
            if match.num_tokens <= length:
                self.want(max(self._prompt_column, self._hit_column), Reason.PROMPT)
            if (late := self._column_before(length - margin.TEMPLATE_TOKENS)) > self._hit_column:
                self.want(late, Reason.EARLIER_TURN if points.margin.is_mostly_wide else Reason.PROMPT)
        else:  # A few more blocks let a request resume anywhere up to the prompt's end.
            is_partial = points.tree.partial_hits
            self.want(groups.count_columns(length) if is_partial else self._column_before(length), Reason.PROMPT)
        if match.num_equal_columns * size <= length:  # Or else it has come back to its own reply.
            self._want_branch(match)
        num_in_tiers, num_equal = holder.request.num_in_tiers, match.num_equal_columns * size
        if num_in_tiers > num_equal + min(_MIN_TIER_GAP, num_equal // 4):
            self.want(self._column_before(min(num_in_tiers, self._prompt_column * size)), Reason.BRANCH)
        for position in holder.request.resume_at:
            self.want(self._column_before(min(position, length)), Reason.BRANCH)
        for column in points.leases.ends_within(holder, match):
            if self._hit_column < column <= self._prompt_column:
                self.want(self._column_before(column * size), Reason.BRANCH)
        if groups.recurrent and not self._turn:
            self._want_guesses(max(self._hit_column, match.num_equal_columns) * size)

    def want(self, column: int, reason: Reason) -> None:
        if column:
            self.wanted[column] = max(reason, self.wanted.get(column, reason))

    def for_fork(self, child: BlockHolder) -> Placement:
        placement = copy(self)
        placement._holder, placement.wanted = child, dict(self.wanted)
        placement._prompt_points, placement._rewrite = self._prompt_points[:], None
        return placement

    def truncate(self, length: int) -> None:
        num_columns = self._groups.count_columns(length)
        self.wanted = {column: reason for column, reason in self.wanted.items() if column <= num_columns}
        self._prompt_column = min(self._prompt_column, num_columns)

    def keep_possible(self, table: BlockTable) -> None:
        """Give up the wanted points for which `table` lacks blocks, as it does where a transfer skipped them."""
        size = self._groups.block_size
        self.wanted = {column: reason for column, reason in self.wanted.items() if table.has_blocks_for(column * size)}

    def next_column(self, position: int, num_spare_blocks: int) -> int | None:
        """Find the first column after `position` at which to end a step, for a checkpoint."""
        groups, length = self._groups, len(self._holder.tokens)
        # A guess must leave room for the rest of the prompt and its checkpoint, or they would evict it.
        num_needed = groups.count_blocks(length) - groups.count_blocks(position) + 2 * groups.checkpoint_blocks
        least = Reason.GUESS if num_spare_blocks >= num_needed else Reason.EARLIER_TURN
        columns = [column for column, reason in self.wanted.items() if reason >= least]
        if length > self._holder.prompt_length:
            last_saved = position // groups.block_size if self.reason_at(position) is not None else self.last_saved
            first_due = max(last_saved + self._reply_columns, self._holder.prompt_length // groups.block_size + 1)
            columns.append(max(first_due, self._column_before(length - margin.TEMPLATE_TOKENS)))
        return min((column for column in columns if position < column * groups.block_size <= length), default=None)

    def reason_at(self, position: int) -> Reason | None:
        """Say why a state at `position` should be saved, if it should."""
        column, offset = divmod(position, self._groups.block_size)
        if offset or column <= self.last_saved or not self._holder.publishes:
            return None
        is_due = position > self._holder.prompt_length and column >= self.last_saved + self._reply_columns
        return self.wanted.get(column, Reason.REPLY if is_due else None)

    def keep(self, last: Node, column: int, reason: Reason, checkpoint: Ints | None = None) -> None:
        """Keep a point at `column` of the path to `last`, and demote those that it stands in for."""
        points = self._points
        point = points.keep(self._holder, last, column, reason, checkpoint)
        self.last_published = max(self.last_published, column)
        if reason != Reason.REPLY or self._has_ended:
            points.settle(point)
        if column >= self._prompt_column:
            point.prompt_length, point.turn = self._holder.prompt_length, self._turn
        if reason == Reason.EARLIER_TURN:
            self._unlikely_point = point
        elif reason == Reason.REPLY:
            if self._reply_point is not None and self._reply_point is not point:
                points.demote(self._reply_point, Reason.GUESS)
            self._reply_point = point
        elif column >= self._prompt_column and reason >= Reason.PROMPT:
            if not self._groups.recurrent:
                point.first_column = min(point.first_column, self._prompt_column)
            self._prompt_points.append(point)
            self._demote_earlier_turn()

    def keep_reached(self, last: Node) -> None:
        """Keep the wanted points on the path to `last` that need no checkpoint to be saved."""
        end = self._hit_column if self._groups.recurrent else last.end_column
        for column in sorted([column for column in self.wanted if column <= min(end, last.end_column)]):
            reason, point = self.wanted.pop(column), last.point_at(column)
            if self._groups.recurrent:
                is_usable = point is not None and point.checkpoint is not None
            else:  # The blocks before its hit are not its own, and can be gone.
                is_usable = column >= self._hit_column or last.path_table().has_blocks_for(
                    column * self._groups.block_size
                )
            if is_usable:
                self.keep(last, column, reason)

    def end(self, last: Node) -> None:
        """Its sequence is about to release the path to `last`."""
        points, end_column, self._has_ended = self._points, last.end_column, True
        if not self._groups.recurrent and end_column > self._hit_column:
            self.keep_reached(last)
            is_in_prompt = not self._prompt_points and end_column >= self._prompt_column
            self.keep(last, end_column, Reason.PROMPT if is_in_prompt else Reason.REPLY)
        own = [point for point in (*self._prompt_points, self._reply_point) if point and point.node]
        if own:
            points.count_request(own[0], max(0, end_column - self._hit_column))
        for point in own:
            point.is_warm_up = not self._turn and len(self._holder.tokens) <= self._holder.prompt_length + 1
            points.use(point)
            points.settle(point)

    @property
    def _reply_columns(self) -> int:
        return max(1, _REPLY_TOKENS // self._groups.block_size)

    def _column_before(self, position: int) -> int:
        return self._holder.boundary_before(position, self._groups.block_size) // self._groups.block_size

    def _own_points(self, match: PrefixMatch) -> list[ResumePoint]:
        """List those that it left before a preemption, or that an equal request did, the last first."""
        points = match.node.points_until(self._hit_column) if match.node else ()
        late = takewhile(lambda point: point.column >= self._prompt_column, points)
        return [point for point in late if point.prompt_length == self._holder.prompt_length]

    def _want_branch(self, match: PrefixMatch) -> None:
        """Where it leaves what is cached, others may too. But a chat does so at every turn, and never comes back."""
        node, column, size = match.node, match.num_equal_columns, self._groups.block_size
        if node is None or not column:
            return
        others = [node] if column < node.end_column else list(islice(node.children.values(), 2))
        beyond = [p for p in others[0].points if p.first_column > column] if len(others) == 1 else []
        if last_turn := next((p for p in (*self._earlier, *beyond) if p.prompt_length), None):
            limit = margin.MAX_TOKENS if len(others) == 1 else margin.TEMPLATE_TOKENS
            self._rewrite = self._points.margin.measure(last_turn.prompt_length, column, limit)
            is_repeated = self._rewrite is not None and not self._rewrite[0]
            if last_turn.is_warm_up and is_repeated and self._turn == 1:  # That was a document, not a turn.
                self._earlier = []
        if self._earlier and len(others) == 1:
            self._left_behind = [] if others[0].children else beyond
            if self._turn == 1:  # It may yet be a second short question on a document.
                self.want(self._column_before(column * size), Reason.EARLIER_TURN)
        elif others:
            self.want(self._column_before(column * size), Reason.BRANCH)

    def _want_guesses(self, start: int) -> None:
        """Space guesses by doubling from both ends, since prompts share a preamble, or all but a question."""
        end = self._prompt_column * self._groups.block_size
        half = (end - start) // 2
        steps = [_GUESS_GAP << n for n in range(max(0, half // _GUESS_GAP - 1).bit_length())]
        for position in (*(start + step for step in steps[2::2]), *(end - step for step in steps), start + half):
            if half >= _GUESS_GAP and (column := self._column_before(position)) > self._hit_column:
                self.want(column, Reason.GUESS)

    def _demote_earlier_turn(self) -> None:
        superseded = [p for p in self._earlier if p.column <= self._prompt_column and p not in self._prompt_points]
        for point in (*self._left_behind, *reversed(superseded)) if superseded else ():
            self._points.demote(point, Reason.EARLIER_TURN)
        if self._unlikely_point is not None:
            self._points.use(self._unlikely_point)  # It is the likeliest of them to be hit.
        if self._rewrite is not None:
            self._points.margin.observe(*self._rewrite)
        self._earlier, self._left_behind, self._rewrite = [], [], None


def _turn_ends_before(match: PrefixMatch) -> list[ResumePoint]:
    """List the points of the last turn, the last first, if the request of `match` is the next of a conversation."""
    points = match.node.points_until(match.num_equal_columns) if match.node else ()
    return list(takewhile(lambda p: p.reason in _TURN_ENDS, filter(lambda p: p.reason != Reason.GUESS, points)))
