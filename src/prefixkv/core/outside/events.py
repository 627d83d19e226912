"""Records what enters and leaves the index, so that a router can mirror it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from prefixkv.core.cache.geometry import HOLE
from prefixkv.core.cache.run import Run
from prefixkv.core.parts import Extension, Parts
from prefixkv.core.values.content import spans_within
from prefixkv.core.values.digest import digest
from prefixkv.core.values.hashing import chain, root_hash
from prefixkv.core.values.tokens import Ints


@dataclass(frozen=True, slots=True)
class BlocksStored:
    """Consecutive blocks of one layer group were published. Parents are reported before children."""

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
    """The adapter's name."""
    salt_digest: bytes | None
    """`digest(salt)`. No event holds the salt itself."""
    media: tuple[tuple[int, int, str | bytes], ...]
    """The start, end and digest of each span that overlaps the blocks."""


@dataclass(frozen=True, slots=True)
class BlocksRemoved:
    """Blocks of one layer group were evicted or invalidated. Children are listed before parents."""

    block_hashes: list[int]
    """As `BlockManager.block_hashes` gives them."""
    group: int
    """The layer group."""


@dataclass(frozen=True, slots=True)
class AllCleared:
    """Forget every block reported so far."""


Event = BlocksStored | BlocksRemoved | AllCleared


class Events:
    """The changes to a manager's cache, from `BlockManager.events()`. For the manager's thread, and one consumer."""

    def __init__(self, parts: Parts, max_blocks: int) -> None:
        self._recorder = Recorder(parts, max_blocks)
        parts.index.observers.append(self._recorder)
        parts.extensions.append(self._recorder)

    def take(self) -> list[Event]:
        """The events since the last call. If more arose than are kept, a `snapshot` stands in for them."""
        return self._recorder.take()

    def snapshot(self) -> list[Event]:
        """`AllCleared`, then all that is published now. It replaces the events not yet taken, and scans the cache."""
        self._recorder.fall_behind()
        return self._recorder.take()


class Recorder(Extension):
    """The index's observer. It keeps `Run.hashes`, which has a hash for each full column, and so none for a stub."""

    def __init__(self, parts: Parts, max_blocks: int) -> None:
        self._parts = parts
        self._size, self._groups = parts.geometry.block_size, parts.geometry.groups
        self.max_blocks = max_blocks
        self._events: list[Event] = []
        self._blocks = 0
        for run in parts.index.runs():
            self._extend_hashes(run)
        self._is_behind = any(root.children for root in parts.index.roots.values())

    def stored(self, run: Run, column: int, entries: Ints) -> None:
        self._extend_hashes(run)
        if not self._is_behind:
            self._record(list(self._describe(run, column, entries)))

    def removed(self, run: Run, column: int, entries: Ints) -> None:
        if self._is_behind or not run.hashes:
            return
        hashes = run.hashes[column - run.start : column - run.start + len(entries) // self._groups]
        gone = (
            [each for each, block in zip(hashes, entries[group :: self._groups]) if block != HOLE]
            for group in range(self._groups)
        )
        self._record([BlocksRemoved(each[::-1], group) for group, each in enumerate(gone) if each])

    def fall_behind(self) -> None:
        """Record nothing until the next `take`, which gives a snapshot."""
        self._events, self._blocks, self._is_behind = [], 0, True

    def cleared(self, renamed: bool) -> None:
        self._events, self._blocks, self._is_behind = [AllCleared()], 0, False

    def take(self) -> list[Event]:
        events = self._events
        if self._is_behind:
            events = [AllCleared()]
            for run in self._parts.index.runs():
                events += self._describe(run, run.start, run.blocks)
        self._events, self._blocks, self._is_behind = [], 0, False
        return events

    def _record(self, events: list[BlocksStored] | list[BlocksRemoved]) -> None:
        self._events += events
        self._blocks += sum([len(event.block_hashes) for event in events])
        if self._blocks > self.max_blocks:
            self.fall_behind()

    def _extend_hashes(self, run: Run) -> None:
        hashes = run.hashes = run.hashes or []
        start, end = run.offset + len(hashes) * self._size, run.offset + len(run.tokens)
        if end - start >= self._size:
            parent = _hash_before(run, len(hashes))
            seed = root_hash(self._parts.model, run.scope) if parent is None else parent
            hashes += chain(run, start, end, self._size, seed)

    def _describe(self, run: Run, column: int, entries: Ints) -> Iterator[BlocksStored]:
        """An event for each stretch of each group that has no hole."""
        if not run.hashes:
            return
        size, scope = self._size, run.scope
        salt = None if scope.salt is None else digest(scope.salt)
        for group in range(self._groups):
            last = column - run.start
            for is_hole, stretch in groupby(entries[group :: self._groups], HOLE.__eq__):
                first, last = last, last + len(list(stretch))
                if not is_hole:
                    start, tokens = run.offset + first * size, run.tokens[first * size : last * size]
                    spans = spans_within(run.spans, start, start + len(tokens))
                    media = tuple((span.start, span.end, span.digest) for span in spans)
                    hashes, parent = run.hashes[first:last], _hash_before(run, first)
                    yield BlocksStored(hashes, group, parent, start, tokens, scope.adapter, salt, media)


def _hash_before(run: Run, at: int) -> int | None:
    hashes = run.hashes if at else run.parent and run.parent.hashes
    return hashes[at - 1] if hashes else None
