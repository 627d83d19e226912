"""Records what enters and leaves the cache, so that a router can mirror it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import Literal

from prefixkv.core.cache.listener import EVERYTHING, CacheListener
from prefixkv.core.cache.node import Node
from prefixkv.core.cache.table import HOLE, BlockTable
from prefixkv.core.parts import Parts
from prefixkv.core.values.arrays import Ints
from prefixkv.core.values.content import Content, Dependency, spans_within
from prefixkv.core.values.digest import digest
from prefixkv.core.values.hashing import chain, root_hash

Tier = Literal["pool", "host"]


@dataclass(frozen=True, slots=True)
class BlocksStored:
    """Consecutive blocks of one layer group were published. In the pool, parents are reported before children."""

    block_hashes: list[int]
    """As `BlockManager.block_hashes` gives them."""
    group: int
    """The layer group."""
    parent_hash: int | None
    """The hash of the block before the first, or `None` at the start of a prompt."""
    start: int
    """The position of the first token."""
    token_ids: Ints
    """The tokens of all the blocks, as an `array` of 32-bit ints."""
    adapter: str | int | None
    """The adapter's name, if the blocks depend on one. An event ends where an adapter or a salt starts."""
    salt_digest: bytes | None
    """`digest(salt)`."""
    media: tuple[tuple[int, int, str | bytes], ...]
    """The start, end and digest of each span that overlaps the blocks."""
    adapter_start: int = 0
    """The position from which the adapter counts."""
    salt_start: int = 0
    """The position from which the salt counts."""
    adapter_version: str | bytes | int | None = None
    """The version of `adapter`."""
    salt: str | bytes | None = field(default=None, repr=False)
    """`None`, except in the events that go to an `EventPublisher` with `clear_salts=True`."""
    tier: Tier = "pool"
    """Where the blocks are."""


@dataclass(frozen=True, slots=True)
class BlocksRemoved:
    """Blocks of one layer group were evicted or invalidated. Children are listed before parents."""

    block_hashes: list[int]
    """As `BlockManager.block_hashes` gives them."""
    group: int
    """The layer group."""
    tier: Tier = "pool"
    """Where the blocks were."""


@dataclass(frozen=True, slots=True)
class AllCleared:
    """Forget every block reported so far."""


Event = BlocksStored | BlocksRemoved | AllCleared


class Events:
    """The changes to a manager's cache, from `BlockManager.events()`. For the manager's thread, and one consumer."""

    def __init__(self, parts: Parts, max_blocks: int) -> None:
        self._recorder = Recorder(parts, max_blocks)
        parts.tree.listeners.insert(0, self._recorder)

    def take(self) -> list[Event]:
        """The events since the last call. If more arose than are kept, a `snapshot` stands in for them."""
        return self._recorder.take()

    def snapshot(self) -> list[Event]:
        """`AllCleared`, then all that is published now. It replaces the events not yet taken, and scans the cache."""
        self._recorder.fall_behind()
        return self._recorder.take()


def set_detail(events: Events, *, by_column: bool, with_salts: bool) -> None:
    """Choose what a publisher gets. After a change, the next `take` gives a snapshot.

    With `by_column`, each full column of the tree is one block of group 0, whichever groups still have a block there.
    A router follows a prompt from its start, so the holes of a window group would hide all that comes after them.
    """
    recorder = events._recorder
    if (recorder.by_column, recorder.with_salts) != (by_column, with_salts):
        recorder.by_column, recorder.with_salts = by_column, with_salts
        recorder.fall_behind()


class Recorder(CacheListener):
    """Turns changes into events. It keeps `Node.hashes`, which has a hash for each full column."""

    def __init__(self, parts: Parts, max_blocks: int) -> None:
        self._parts = parts
        self._size, self._groups = parts.tree.groups.block_size, range(parts.tree.groups.count)
        self.max_blocks = max_blocks
        self.by_column = self.with_salts = False
        self._events: list[Event] = []
        self._num_blocks = 0
        for node in parts.tree.nodes():
            self._extend_hashes(node)
        self._is_behind = any(root.children for root in parts.tree.roots.values())

    def published(self, node: Node, column: int, table: BlockTable, publisher: Content) -> None:
        first_new = node.start_column + len(node.hashes or ())
        self._extend_hashes(node)
        if not self._is_behind:
            self._record(list(self._describe(node, first_new if self.by_column else column, table)))

    def evicted(self, node: Node, column: int, table: BlockTable) -> None:
        if self._is_behind or not node.hashes:
            return
        if self.by_column:
            # Blocks that only leave holes are out of the node already. Those of a trimmed end are still in it.
            is_trim = node.columns(column, column + table.num_columns).ids == table.ids
            if is_trim and (hashes := node.hashes[column - node.start_column :]):
                self._record([BlocksRemoved(hashes[::-1], 0)])
            return
        hashes = node.hashes[column - node.start_column : column - node.start_column + table.num_columns]
        gone = ([each for each, block in zip(hashes, table.group(group)) if block != HOLE] for group in self._groups)
        self._record([BlocksRemoved(each[::-1], group) for group, each in enumerate(gone) if each])

    def fall_behind(self) -> None:
        """Record nothing until the next `take`, which gives a snapshot."""
        self._events, self._num_blocks, self._is_behind = [], 0, True

    def dropped(self, stale: list[Dependency], renamed: bool) -> None:
        if stale == EVERYTHING:
            self._events, self._num_blocks, self._is_behind = [AllCleared()], 0, False

    def take(self) -> list[Event]:
        events = self._events
        if self._is_behind:
            events = [AllCleared()]
            for node in self._parts.tree.nodes():
                events += self._describe(node, node.start_column, node.table)
        self._events, self._num_blocks, self._is_behind = [], 0, False
        return events

    def _record(self, events: list[BlocksStored] | list[BlocksRemoved]) -> None:
        self._events += events
        self._num_blocks += sum([len(event.block_hashes) for event in events])
        if self._num_blocks > self.max_blocks:
            self.fall_behind()

    def _extend_hashes(self, node: Node) -> None:
        hashes = node.hashes = node.hashes or []
        start, end = node.offset + len(hashes) * self._size, node.end_position
        if end - start >= self._size:
            parent = _hash_before(node, len(hashes))
            seed = root_hash(self._parts.model, node.scope) if parent is None else parent
            hashes += chain(node, start, end, self._size, seed)

    def _describe(self, node: Node, column: int, table: BlockTable) -> Iterator[BlocksStored]:
        """Yield an event for each stretch of each group that has no hole, and no mark past its first block."""
        if not node.hashes:
            return
        skipped = column - node.start_column
        count = len(node.hashes) - skipped if self.by_column else table.num_columns
        marked = [(mark.position - node.scope.lookahead) // self._size - column for mark in node.scope.marks]
        cuts = sorted({0, count, *(at for at in marked if 0 < at < count)})
        if self.by_column:
            for first, last in pairwise(skipped + cut for cut in cuts):
                yield self._stored(node, node.hashes[first:last], 0, first)
            return
        for group in self._groups:
            last = skipped
            for part in pairwise(cuts):
                for is_hole, stretch in groupby(table.group(group, *part), HOLE.__eq__):
                    first, last = last, last + len(list(stretch))
                    if not is_hole:
                        yield self._stored(node, node.hashes[first:last], group, first)

    def _stored(self, node: Node, hashes: list[int], group: int, first: int) -> BlocksStored:
        tokens = node.tokens[first * self._size : (first + len(hashes)) * self._size]
        start = node.offset + first * self._size
        scope = node.scope.before(start + len(tokens) + node.scope.lookahead)
        media = tuple(
            (span.start, span.end, span.digest) for span in spans_within(node.spans, start, start + len(tokens))
        )
        return BlocksStored(
            hashes,
            group,
            _hash_before(node, first),
            start,
            tokens,
            scope.adapter,
            None if scope.salt is None else digest(scope.salt),
            media,
            scope.start_of("adapter"),
            scope.start_of("salt"),
            scope.version,
            scope.salt if self.with_salts else None,
        )


def _hash_before(node: Node, at: int) -> int | None:
    hashes = node.hashes if at else node.parent and node.parent.hashes
    return hashes[at - 1] if hashes else None
