"""The radix index: a tree of runs for each scope.

A child is listed under the content of its first column and then compared token by token, so no hash decides a hit.
Sequences and leases *pin* the run at which they end. What is not pinned is idle, and the policy ranks it.
"""

from __future__ import annotations

from array import array
from bisect import bisect_left, insort
from collections import OrderedDict
from typing import Protocol

import numpy as np

from prefixkv.core.cache.allocator import Allocator
from prefixkv.core.cache.geometry import Geometry
from prefixkv.core.cache.policy import EvictionPolicy, ServedRequest
from prefixkv.core.cache.run import Run
from prefixkv.core.values.content import Content, Scope, spans_within
from prefixkv.core.values.tokens import Ints, as_ints, as_numpy


class IndexObserver(Protocol):
    """Told of each change to the set of published blocks. `entries` are whole columns of `run`, from `column` on."""

    def stored(self, run: Run, column: int, entries: Ints) -> None: ...

    def removed(self, run: Run, column: int, entries: Ints) -> None: ...


class ShapeObserver(Protocol):
    """Told when a run changes its extent. A run that is trimmed away whole has no parent."""

    def split(self, upper: Run, lower: Run) -> None: ...

    def joined(self, upper: Run, lower: Run) -> None: ...

    def trimmed(self, run: Run) -> None: ...


class Index:
    def __init__(self, geometry: Geometry, allocator: Allocator, policy: EvictionPolicy, partial_hits: bool) -> None:
        self.geometry = geometry
        self.allocator = allocator
        self.policy = policy
        self.partial_hits = partial_hits
        self.roots: dict[bytes, Run] = {}
        self.roots_by_owner: dict[tuple[str, object], dict[Run, None]] = {}
        self.num_idle = 0
        self.scraps: OrderedDict[Run, None] = OrderedDict()  # Idle stubs that are all there is of their prompt.
        self.observers: list[IndexObserver] = []
        self.shape_observer: ShapeObserver | None = None
        self._tick = 0

    def root(self, scope: Scope) -> Run:
        """The root of `scope`, made if need be. It lasts while it is pinned or has children."""
        root = self.roots.get(scope.key)
        if root is None:
            root = self.roots[scope.key] = Run(scope, array("I"), (), 0, array("i"), 0, 0)
            for owner in _owners(scope):
                self.roots_by_owner.setdefault(owner, {})[root] = None
        return root

    def runs(self) -> list[Run]:
        """Every run, parents before children. For the rare calls that concern the whole cache."""
        return [run for root in self.roots.values() for run in root.subtree()]

    def walk(self, run: Run, content: Content, columns: int) -> tuple[Run, int, Ints]:
        """Follow `content` from the end of `run` for as long as it is published, up to column `columns`.

        Returns the run in which the match ends, the column at which it does, and the table entries on the way.
        """
        size = self.geometry.block_size
        column, entries = run.end, array("i")
        while column < columns and run.children:
            child = run.children.get(content.key(column * size, (column + 1) * size))
            if child is None:
                break
            run = child
            column = run.agrees_until(content, columns * size) // size
            if column < run.end:
                entries += run.blocks[: (column - run.start) * self.geometry.groups]
                break
            entries += run.blocks
        return run, column, entries

    def nearest_children(self, run: Run, label: bytes) -> list[Run]:
        """The children on either side of `label` in sorted order: one of them shares most tokens with it."""
        labels = run.sorted_labels or []
        at = bisect_left(labels, label)
        return [run.children[near] for near in labels[max(0, at - 1) : at + 1]]

    def pin(self, run: Run, column: int) -> Run:
        """Pin the path to `run` up to `column`, and return the run that now ends there."""
        while run.parent is not None and column <= run.start:
            run = run.parent
        tip = self._split(run, column) if column < run.end else run
        step: Run | None = tip
        while step is not None:
            step.pins += 1
            if step.pins > 1:
                break
            if step.idle:
                self._wake(step)
            step = step.parent
        return tip

    def unpin(self, run: Run, request: ServedRequest | None) -> None:
        """Undo a `pin`. It counts as a use of the path if a request, not a lease, lets go."""
        if request is not None:
            run.last_used = self._tick = self._tick + 1
        while True:
            run.pins -= 1
            if run.pins:
                return
            parent = run.parent
            if parent is None:
                self._drop_if_unused(run)
                return
            run.idle = True
            self.num_idle += 1
            self.policy.add(run, request)
            if self.partial_hits and run.offset + len(run.tokens) < self.geometry.block_size:
                self.scraps[run] = None
            if parent.last_used < run.last_used:
                parent.last_used = run.last_used
            run = parent

    def anchor(self, run: Run, column: int) -> None:
        """Mark `column`, on the pinned path to `run`, as a place where requests resume."""
        if column:
            anchor = self.pin(run, column)
            anchor.anchor = True
            self.unpin(anchor, None)

    def compact(self, tip: Run, column: int) -> None:
        """Join the runs on the pinned path to `tip`, from `column` on, that nothing keeps apart any more."""
        path = list(tip.path_after(column))
        for at in range(len(path) - 1, 0, -1):
            upper = path[at]
            if upper.pins == 1 and len(upper.children) == 1 and not upper.anchor:
                self._join(upper, path[at - 1])

    def append(self, tip: Run, content: Content, end: int, entries: Ints) -> Run:
        """Publish `content` from the end of `tip` to position `end`, and move the caller's pin along.

        `entries` may become part of the index, so the caller must not use them again.
        """
        size = self.geometry.block_size
        column, start = tip.end, tip.end * size
        tokens, spans = content.tokens[start:end], content.spans and spans_within(content.spans, start, end)
        if tip.pins == 1 and column and not (tip.children or tip.anchor or end % size):
            run = tip
            run.tokens += tokens
            run.blocks += entries
            run.end = end // size
            if spans:
                run.spans = spans_within(content.spans, run.offset, end)
        else:
            run = Run(tip.scope, tokens, spans, start, entries, column, -(-end // size))
            run.pins = 1  # The caller's pin on `tip` now stands for this child.
            self._link(tip, run, content.key(start, min(end, start + size)))
        self.allocator.index(self.geometry.present(entries))
        for observer in self.observers:
            observer.stored(run, column, entries)
        return run

    def refill(self, run: Run, column: int, entries: Ints) -> None:
        """Publish the blocks among `entries` into holes that `run` has from `column` on."""
        first = (column - run.start) * self.geometry.groups
        place = slice(first, first + len(entries))
        run.blocks[place] = as_ints(np.maximum(as_numpy(run.blocks[place]), as_numpy(entries)))
        self.allocator.index(self.geometry.present(entries))
        for observer in self.observers:
            observer.stored(run, column, entries)

    def trim(self, run: Run, column: int) -> int:
        """Unpublish an idle leaf from `column` on, and return how many blocks that was."""
        keep = column - run.start
        entries = run.blocks[keep * self.geometry.groups :]
        for observer in self.observers:
            observer.removed(run, column, entries)
        blocks = self.geometry.present(entries)
        self.allocator.unindex(blocks)
        if not keep:
            self._wake(run)
            self._unlink(run)
        size = self.geometry.block_size
        del run.blocks[keep * self.geometry.groups :], run.tokens[keep * size :]
        if run.hashes:
            del run.hashes[keep:]
        run.end = column
        run.spans = spans_within(run.spans, run.offset, column * size)
        if self.shape_observer is not None:
            self.shape_observer.trimmed(run)
        return len(blocks)

    def _split(self, run: Run, column: int) -> Run:
        """Cut a new parent off the front of `run`. What ends at `run` still does."""
        size, count = self.geometry.block_size, column - run.start
        tokens, entries, cut = count * size, count * self.geometry.groups, column * size
        spans = spans_within(run.spans, run.offset, cut)
        upper = Run(run.scope, run.tokens[:tokens], spans, run.offset, run.blocks[:entries], run.start, column)
        upper.parent, upper.label, upper.last_used = run.parent, run.label, run.last_used
        upper.pins = min(run.pins, 1)
        if run.hashes:
            upper.hashes, run.hashes = run.hashes[:count], run.hashes[count:]
        assert run.parent is not None
        run.parent.children[run.label] = upper
        del run.tokens[:tokens], run.blocks[:entries]
        run.start, run.offset = column, cut
        run.spans = spans_within(run.spans, cut, run.end * size)
        self._link(upper, run, run.key(cut, cut + size))
        if self.shape_observer is not None:
            self.shape_observer.split(upper, run)
        return upper

    def _join(self, upper: Run, lower: Run) -> None:
        """The reverse of `_split`. The long arrays of `upper` grow in place, and pass to `lower`."""
        upper.tokens += lower.tokens
        upper.blocks += lower.blocks
        if upper.hashes and lower.hashes:
            upper.hashes += lower.hashes
        lower.tokens, lower.blocks, lower.hashes = upper.tokens, upper.blocks, upper.hashes
        lower.spans = upper.spans + tuple(span for span in lower.spans if span.start >= lower.offset)
        lower.start, lower.offset, lower.parent, lower.label = upper.start, upper.offset, upper.parent, upper.label
        assert upper.parent is not None
        upper.parent.children[upper.label] = lower
        upper.children.clear()
        if self.shape_observer is not None:
            self.shape_observer.joined(upper, lower)

    def _link(self, parent: Run, child: Run, label: bytes) -> None:
        child.parent, child.label = parent, label
        if not parent.children:
            parent.children = {}
        parent.children[label] = child
        if self.partial_hits:
            if parent.sorted_labels is None:
                parent.sorted_labels = []
            insort(parent.sorted_labels, label)

    def _unlink(self, run: Run) -> None:
        parent, run.parent = run.parent, None
        assert parent is not None
        del parent.children[run.label]
        if parent.sorted_labels is not None:
            del parent.sorted_labels[bisect_left(parent.sorted_labels, run.label)]
        if parent.parent is None:
            self._drop_if_unused(parent)

    def _wake(self, run: Run) -> None:
        run.idle = False
        self.num_idle -= 1
        self.policy.remove(run)
        if self.scraps:
            self.scraps.pop(run, None)

    def _drop_if_unused(self, root: Run) -> None:
        if root.pins or root.children:
            return
        del self.roots[root.scope.key]
        for owner in _owners(root.scope):
            del self.roots_by_owner[owner][root]
            if not self.roots_by_owner[owner]:
                del self.roots_by_owner[owner]


def _owners(scope: Scope) -> list[tuple[str, object]]:
    """What `invalidate` can name a scope by."""
    return [(kind, name) for kind, name in (("adapter", scope.adapter), ("salt", scope.salt)) if name is not None]
