"""A node of the radix index."""

from __future__ import annotations

from collections.abc import Iterator
from types import MappingProxyType
from typing import Any, cast

from prefixkv.core.values.content import Content, Scope, Spans
from prefixkv.core.values.tokens import Ints

_NO_CHILDREN = cast("dict[bytes, Run]", MappingProxyType({}))  # Most runs are leaves, so they share this one.


class Run(Content):
    """Published columns [start, end), with their tokens. A scope's root is an empty run with no parent.

    With `partial_hits`, a run can also be a *stub*: a leaf of one column that its tokens do not fill.
    """

    __slots__ = (
        "anchor", "blocks", "children", "end", "hashes", "idle", "label", "last_used", "note", "parent", "pins",
        "sorted_labels", "start",
    )  # fmt: skip

    def __init__(self, scope: Scope, tokens: Ints, spans: Spans, offset: int, blocks: Ints, start: int, end: int):
        self.scope = scope
        self.tokens = tokens
        self.spans = spans
        self.offset = offset
        self.blocks = blocks
        self.start = start
        self.end = end
        self.parent: Run | None = None
        self.label = b""  # The key of its first column, under which its parent lists it.
        self.children = _NO_CHILDREN
        self.sorted_labels: list[bytes] | None = None  # Of the children; kept only for partial hits.
        self.pins = 0  # Sequences and leases that end here, plus children that are pinned.
        self.idle = False  # Whether the policy has it.
        self.anchor = False  # Whether a request wanted to resume at its end, so that its last window is kept.
        self.last_used = 0
        self.hashes: list[int] | None = None  # Kept only while events are recorded.
        self.note: Any = None

    @property
    def num_tokens(self) -> int:
        return len(self.tokens)

    @property
    def is_leaf(self) -> bool:
        return not self.children

    def subtree(self) -> list[Run]:
        """This run and all below it, parents before children."""
        runs = [self]
        for run in runs:
            runs.extend(run.children.values())
        return runs

    def path_after(self, column: int) -> Iterator[Run]:
        """This run and its ancestors, upwards, as long as they reach past `column`."""
        run = self
        while run.parent is not None and run.end > column:
            yield run
            run = run.parent

    def path(self, limit: int) -> Content:
        """All from position 0 to the end of this run, or to position `limit` if that comes first."""
        tokens, spans = self.tokens[:0], []
        for run in reversed(list(self.path_after(0))):
            if run.offset >= limit:
                break
            tokens += run.tokens[: limit - run.offset]
            spans += [span for span in run.spans if span.start >= run.offset]
        return Content(self.scope, tokens, tuple(spans))

    def __repr__(self) -> str:
        return f"<Run: positions [{self.offset}, {self.offset + len(self.tokens)})>"
