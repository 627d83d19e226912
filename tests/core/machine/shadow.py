"""A stand-in for a device. Each slot holds a fingerprint of everything that its KV would depend on.

A recurrent state is the fingerprint of the last token that went into it.
"""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import numpy as np

from prefixkv import AllCleared, BlocksStored, Media
from prefixkv.core.values.hashing import chain, root_hash
from tests.core.machine.oracle import first_read
from tests.core.machine.workers import PatchedTables

JUNK, EMPTY, ABSENT = -1, -2, -3


@dataclass
class Truth:
    """What the host knows about one sequence, kept apart from the manager's own idea of it."""

    tokens: list
    adapter: object
    salt: object
    media: list
    store: bool
    max_cached: object
    most_computed: int = 0
    sure_limit: float = math.inf  # Drafts and a cut span can keep a hit from going further.
    unknown: list = field(default_factory=list)
    resume_at: tuple = ()
    drafts: frozenset = frozenset()  # The positions of those that are neither rejected nor committed.
    prints: list = field(default_factory=list)
    epochs: Counter = field(default_factory=Counter)
    salt_start: int = 0
    key_lookahead: int = 0
    starts: tuple = (0, 0)  # Where the adapter and the salt begin to count.
    family: object = field(default_factory=lambda: SimpleNamespace(has_forked=False))  # Forks have the same.

    def copy(self):
        return replace(self, tokens=self.tokens[:], media=self.media[:], unknown=self.unknown[:], prints=self.prints[:])

    def place_starts(self):
        starts = self.adapter.start if self.adapter else 0, self.salt_start
        self.starts = tuple(map(self.outside_atomic, starts))

    def outside_atomic(self, position):
        return next((start for start, end in self.atomic_spans() if start < position < end), position)

    def restart(self, epochs):
        """From now on it computes with today's weights and images."""
        self.epochs, self.prints = epochs.copy(), []

    def truncate(self, length):
        del self.tokens[length:], self.prints[length:]
        self.drafts = frozenset(position for position in self.drafts if position < length)
        self.unknown = [position for position in self.unknown if position < length]
        for span in self.media:
            if span.start < length < span.start + span.length:
                self.store, self.sure_limit = False, min(self.sure_limit, span.start)
        self.media = [
            Media(span.start, min(span.length, length - span.start), span.digest, span.atomic)
            for span in self.media
            if span.start < length
        ]

    def atomic_spans(self):
        return [(span.start, span.start + span.length) for span in self.media if span.atomic]

    def hit_limit(self):
        """How far a hit is certainly allowed to go."""
        cap = math.inf if self.max_cached is None else self.max_cached
        return max(0, min(min([len(self.tokens), *self.unknown]) - 1, cap, self.sure_limit))

    def fingerprints(self, end):
        epochs, name = self.epochs, self.adapter and self.adapter.name
        named = (self.adapter, epochs["adapter", name]), (self.salt, epochs["salt", self.salt])
        for position in range(len(self.prints), min(len(self.tokens), end + self.key_lookahead)):
            spans = [span for span in self.media if span.start <= position < span.start + span.length]
            media = [
                (span, epochs["media", span.digest], span.atomic and tuple(self.tokens[span.start :][: span.length]))
                for span in spans
            ]
            marks = [each if each[0] and start == position else None for each, start in zip(named, self.starts)]
            before = self.prints[-1] if position else epochs["all"]
            self.prints.append(hash((before, self.tokens[position], *marks, *media)))
        return np.array([*self.prints, ABSENT][self.key_lookahead :][:end], np.int64)


class Device:
    def __init__(self, num_blocks, block_size, groups, checkpoint_blocks, max_running):
        self.checkpoint_blocks = checkpoint_blocks
        self.states = np.full(max_running or 0, JUNK, np.int64)
        self.pieces = np.arange(1000, 1000 + checkpoint_blocks)[:, None]  # So that a checkpoint's blocks differ.
        self.pool = np.full((num_blocks, block_size), JUNK, np.int64)
        self.block_size = block_size
        self.groups = groups
        self.tier = {}
        self.worker = PatchedTables(groups, block_size) if max_running else None

    def run(self, layout, fingerprints, doomed=(), has_spare_blocks=False):
        """Do the host's duty, and then read every sequence's context back through its tables.

        The `doomed` may read what the host has changed since they were planned. What they write is then wrong too.
        """
        size, bounds, flat = self.block_size, layout.query_start, self.pool.reshape(-1)
        if self.checkpoint_blocks:
            self.run_states(layout, fingerprints, doomed)
        if self.worker:
            self.worker.apply(layout)
            self.worker.check(layout)
        sources, destinations = layout.copies.T
        assert not set(sources) & set(destinations)
        self.pool[destinations] = self.pool[sources]
        written = [slot for group in range(len(self.groups)) for slot in layout.slots(group).tolist()]
        drafted = [slot for group in range(len(self.groups)) for slot in layout.lookahead_slots(group).ravel().tolist()]
        flat[drafted] = JUNK
        written += drafted
        assert len(set(written)) == len(written), "two tokens share a slot"
        for group in range(len(self.groups)):
            for at, prints in enumerate(fingerprints):
                rows = slice(bounds[at], bounds[at + 1])
                flat[layout.slots(group)[rows]] = prints[layout.positions[rows]] ^ group
        for group, kind in enumerate(self.groups):
            tables, (indptr, indices, last_page_len) = layout.block_tables(group), layout.csr(group)
            assert tables.dtype == np.int32 and tables.min(initial=0) >= 0
            for at, prints in enumerate(fingerprints):
                first = first_read(kind, layout.positions[bounds[at]])
                context = self.pool[tables[at]].reshape(-1)[first : len(prints)]
                if not np.array_equal(context, prints[first:] ^ group):
                    assert at in doomed, "wrong KV was read"
                    flat[layout.slots(group)[bounds[at] : bounds[at + 1]]] = JUNK
                pages = indices[indptr[at] : indptr[at + 1]]
                assert (len(pages) - 1) * size + last_page_len[at] == len(prints) == layout.seq_lens[at]
                assert np.array_equal(pages, tables[at, : len(pages)])
                assert has_spare_blocks or not tables[at, len(pages) :].any()

    def run_states(self, layout, fingerprints, doomed):
        work, states = layout.states, self.states
        for index, *blocks in work.saves:
            self.pool[blocks] = states[index] ^ self.pieces
        sources, destinations = work.copies.T
        assert not set(sources) & set(destinations), "the order of two copies matters"
        states[destinations] = states[sources]
        states[work.zeros] = EMPTY
        for index, *blocks in work.loads:
            states[index] = self.read_checkpoint(blocks)
        for at, (index, first, prints) in enumerate(zip(layout.seq_indices, layout.query_start, fingerprints)):
            start = layout.positions[first]
            is_right = states[index] == (prints[start - 1] if start else EMPTY)
            assert is_right or at in doomed, "a wrong state was read"
            states[index] = prints[-1] if is_right else JUNK

    def read_checkpoint(self, blocks):
        pieces = np.unique(self.pool[blocks] ^ self.pieces)
        assert len(pieces) == 1, "a checkpoint is torn"
        return pieces.item()

    def crash(self, layout, has_reached_worker=True):
        """A forward that failed: all that it would have written holds anything."""
        if self.worker and has_reached_worker:
            self.worker.apply(layout)
        if self.checkpoint_blocks:
            self.states[layout.seq_indices] = self.pool[layout.states.saves[:, 1:]] = JUNK
        self.pool[layout.copies[:, 1]] = JUNK
        for group in range(len(self.groups)):
            self.pool.reshape(-1)[[*layout.slots(group), *layout.lookahead_slots(group).ravel()]] = JUNK

    def transfer(self, transfer, works):
        """Carry out a transfer. `works()` says, key by key, whether the tier answers."""
        if transfer.kind in ("drop", "forget"):
            self.tier = {key: entry for key, entry in self.tier.items() if not set(entry[1]) & set(transfer.tags[0])}
            return None
        if transfer.kind == "touch":
            return None
        if transfer.kind in ("save", "spill"):
            for key, block, tags in zip(transfer.keys, transfer.blocks, transfer.tags):
                if works():
                    self.tier[key] = self.pool[block].copy(), tags
            return [key in self.tier for key in transfer.keys]
        found = [key in self.tier and works() for key in transfer.keys]
        for key, block, arrived in zip(transfer.keys, transfer.blocks, found):
            self.pool[block] = self.tier[key][0] if arrived else JUNK
        return found


class Mirror:
    """A router's view, built from events alone. It counts, so that it stays exact even when hashes collide."""

    def __init__(self):
        self.blocks = Counter()

    def apply(self, events):
        for event in events:
            if isinstance(event, AllCleared):
                self.blocks.clear()
                continue
            named = Counter((each, event.group) for each in event.block_hashes)
            assert named, "an event is empty"
            if isinstance(event, BlocksStored):
                self.blocks += named
            else:
                assert named <= self.blocks, "a block was removed that was never stored"
                self.blocks -= named


def published(manager):
    """The hash and group of each full block in the tree, computed afresh from the tokens."""
    size, groups, blocks, last = manager.block_size, len(manager.groups), Counter(), {}
    for node in manager._parts.tree.nodes():
        parent = last[node.parent] if node.parent else root_hash(manager.model, node.scope)
        hashes = chain(node, node.offset, node.end_position, size, parent)
        last[node] = hashes[-1] if hashes else parent
        entries = enumerate(node.table.ids[: len(hashes) * groups])
        blocks.update((hashes[at // groups], at % groups) for at, block in entries if block >= 0)
    return blocks
