"""A node of the radix tree, and the resume points in it."""

from __future__ import annotations

from collections.abc import Iterator
from enum import IntEnum
from typing import Any, Final

from prefixkv.core.arrays.ints import Ints
from prefixkv.core.cache.table import BlockTable
from prefixkv.core.values.content import Content, Scope, Span, Spans

_NO_CHILDREN: Final[dict[bytes, Node]] = {}  # Most nodes are leaves, so they share this one, which stays empty.


class Reason(IntEnum):
    """Why a request may resume at a point, from the least likely up."""

    GUESS = 0
    EARLIER_TURN = 1  # Its conversation has gone on.
    REPLY = 2
    PROMPT = 3
    BRANCH = 4


class ResumePoint:
    """A place at which the cache keeps what a hit needs besides full-attention KV: local blocks, and a checkpoint.

    It lies at the start of `column`. Without recurrent state, it can also cover the starts from `first_column` on.
    """

    __slots__ = (
        "checkpoint", "column", "expires_at", "first_column", "is_warm_up", "node", "prompt_length", "rank", "reason",
        "turn", "used_at",
    )  # fmt: skip

    def __init__(self, node: Node, column: int) -> None:
        self.node: Node | None = node  # It has the column before. `None` once the point is gone.
        self.column = self.first_column = column
        self.checkpoint: Ints | None = None  # Published blocks, like those of a node.
        self.reason = Reason.GUESS
        self.prompt_length = 0  # Of the request at whose turn's end it is, if any,
        self.turn = 0  # and how many turns of its conversation came before that.
        self.is_warm_up = False  # Whether that was a first turn, and got no reply.
        self.used_at = self.expires_at = 0
        self.rank: tuple[int, int, ResumePoint] | None = None  # Its entry in the order of eviction.


class Node(Content):
    """The published columns [start_column, end_column), with their tokens. A root is empty, and has no parent.

    With `partial_hits`, a leaf can be a *partial node*: one column, which its tokens do not fill.
    """

    __slots__ = (
        "child_key", "children", "end_column", "hashes", "is_evictable", "last_used", "lock_count", "newer", "note",
        "older", "parent", "points", "replaced_by", "sorted_child_keys", "start_column", "table",
    )  # fmt: skip

    def __init__(self, scope: Scope, tokens: Ints, spans: Spans, table: BlockTable, start: int, end: int) -> None:
        self.scope = scope
        self.tokens = tokens
        self.spans = spans
        self.offset = start * table.groups.block_size
        self.table = table  # Its column 0 is `start_column`.
        self.start_column = start
        self.end_column = end
        self.parent: Node | None = None
        self.child_key = b""  # The content of its first column, under which its parent lists it.
        self.children = _NO_CHILDREN
        self.sorted_child_keys: list[bytes] | None = None  # Kept from when it is first asked for.
        self.lock_count = 0  # The locks that end here, plus the children that are locked.
        self.is_evictable = False
        self.points: tuple[ResumePoint, ...] = ()  # By column.
        self.replaced_by: Node | None = None  # Set when it leaves the tree.
        self.last_used = 0
        self.older: Node | None = None  # Its neighbours in the queue of `LRU`.
        self.newer: Node | None = None
        self.hashes: list[int] | None = None  # Kept only while events are recorded.
        self.note: Any = None

    @property
    def end_position(self) -> int:
        return self.offset + self.num_tokens

    @property
    def is_leaf(self) -> bool:
        return not self.children

    def columns(self, first: int, end: int) -> BlockTable:
        """Copy the columns [first, end), counted from the start of the prompt."""
        return self.table.columns(first - self.start_column, end - self.start_column)

    def path_table(self) -> BlockTable:
        """Copy the columns from position 0 to the end of this node."""
        table = self.table.columns(0, 0)
        for node in reversed(list(self.path_after(0))):
            table.extend(node.table.ids)
        return table

    def points_until(self, column: int) -> Iterator[ResumePoint]:
        """Yield the resume points on the path to this node that begin no later than `column`, the last first."""
        for node in self.path_after(0):
            for point in reversed(node.points):
                if point.first_column <= column:
                    yield point

    def point_at(self, column: int) -> ResumePoint | None:
        """Find the resume point at `column` of the path to this node."""
        return next((point for point in self.ancestor_with(column - 1).points if point.column == column), None)

    def ancestor_with(self, column: int) -> Node:
        """Return the node on the path to this one that has `column`."""
        node = self
        while node.start_column > column and node.parent is not None:
            node = node.parent
        return node

    def current(self) -> Node:
        """Return this node or, if it has left the tree, one whose path has what is left of its own."""
        node = self
        while node.replaced_by is not None:
            node = node.replaced_by
        return node

    def subtree(self) -> list[Node]:
        """List this node and all below it, parents before children."""
        nodes = [self]
        for node in nodes:
            nodes.extend(node.children.values())
        return nodes

    def path_after(self, column: int) -> Iterator[Node]:
        """Yield this node and its ancestors, upwards, for as long as they reach past `column`."""
        node = self
        while node.parent is not None and node.end_column > column:
            yield node
            node = node.parent

    def prefix(self, max_tokens: int) -> Content:
        """Return the content from position 0 to the end of this node, or of its first `max_tokens` positions."""
        tokens, spans = self.tokens[:0], list[Span]()
        for node in reversed(list(self.path_after(0))):
            if node.offset >= max_tokens:
                break
            spans += [span for span in node.spans if span.start >= len(tokens)]
            tokens += node.tokens[len(tokens) - node.offset : max_tokens + self.scope.lookahead - node.offset]
        return Content(self.scope, tokens, tuple(spans))

    def __repr__(self) -> str:
        return f"<Node: positions [{self.offset}, {self.end_position})>"
