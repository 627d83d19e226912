"""A node of the radix tree."""

from __future__ import annotations

from collections.abc import Iterator
from types import MappingProxyType
from typing import Any, cast

from prefixkv.core.cache.table import BlockTable
from prefixkv.core.values.arrays import Ints
from prefixkv.core.values.content import Content, Scope, Spans

_NO_CHILDREN = cast("dict[bytes, Node]", MappingProxyType({}))  # Most nodes are leaves, so they share this one.


class Node(Content):
    """The published columns [start_column, end_column), with their tokens. A root is empty, and has no parent.

    With `partial_hits`, a leaf can be a *partial node*: one column, which its tokens do not fill.
    """

    __slots__ = (
        "child_key", "children", "end_column", "hashes", "hole_ends", "is_evictable", "is_resume_point", "last_used",
        "lock_count", "note", "parent", "sorted_child_keys", "start_column", "table",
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
        self.sorted_child_keys: list[bytes] | None = None  # Kept only for partial hits.
        self.lock_count = 0  # The locks that end here, plus the children that are locked.
        self.is_evictable = False
        self.is_resume_point = False  # Whether a request wanted to resume at its end, so the blocks for that are kept.
        self.hole_ends: list[int] | None = None  # For each group, a column before which eviction has left only holes.
        self.last_used = 0
        self.hashes: list[int] | None = None  # Kept only while events are recorded.
        self.note: Any = None

    @property
    def num_tokens(self) -> int:
        return len(self.tokens)

    @property
    def is_leaf(self) -> bool:
        return not self.children

    def columns(self, first: int, end: int) -> BlockTable:
        """Copy the columns [first, end), counted from the start of the prompt."""
        return self.table.columns(first - self.start_column, end - self.start_column)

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
        """Return the content from position 0 to the end of this node, or its first `max_tokens` tokens."""
        tokens, spans = self.tokens[:0], []
        for node in reversed(list(self.path_after(0))):
            if node.offset >= max_tokens:
                break
            tokens += node.tokens[: max_tokens - node.offset]
            spans += [span for span in node.spans if span.start >= node.offset]
        return Content(self.scope, tokens, tuple(spans))

    def __repr__(self) -> str:
        return f"<Node: positions [{self.offset}, {self.offset + len(self.tokens)})>"
