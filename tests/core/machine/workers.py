"""The two kinds of worker that keep their own block tables, and learn only of changes."""

import numpy as np

from tests.core.machine.oracle import first_read

UNSET = -7


class PatchedTables:
    """A row for each index, written only by `table_changes`."""

    def __init__(self, groups, block_size):
        self.groups, self.size = groups, block_size
        self.entries = {}

    def apply(self, layout):
        for group in range(len(self.groups)):
            changes = {(group, index, column): block for index, column, block in layout.table_changes(group).tolist()}
            assert len(changes) == len(layout.table_changes(group)), "an entry is changed twice"
            self.entries |= changes

    def check(self, layout):
        for group, kind in enumerate(self.groups):
            for at, index in enumerate(layout.seq_indices.tolist()):
                first = first_read(kind, layout.positions[layout.query_start[at]]) // self.size
                columns = range(first, -(-(layout.seq_lens[at] + layout.lookahead) // self.size))
                own = [self.entries.get((group, index, column), UNSET) for column in columns]
                assert own == layout.block_tables(group)[at, columns].tolist(), "a worker's table is wrong"


class AppendedTables:
    """With `stable_ids`, the ids that each sequence has shown, as `[groups, columns]`, and that must stay."""

    def __init__(self, num_groups):
        self.num_groups = num_groups
        self.shown = {}

    def ids_of(self, seq):
        return np.array([seq.block_ids(group) for group in range(self.num_groups)])

    def show(self, seq):
        """Return how many columns it had shown before."""
        before = self.shown[seq].shape[1] if seq in self.shown else 0
        self.check_one(seq)
        self.shown[seq] = self.ids_of(seq)
        return before

    def allow_change(self, seq, column):
        if seq in self.shown:
            self.shown[seq] = self.shown[seq][:, :column]

    def check_one(self, seq):
        if seq in self.shown:
            shown = self.shown[seq]
            now = self.ids_of(seq)[:, : shown.shape[1]]
            assert now.shape == shown.shape and ((now == shown) | (now == -1)).all(), "a stable id has changed"

    def check(self):
        self.shown = {seq: ids for seq, ids in self.shown.items() if not seq.closed and seq._state.is_admitted}
        for seq in self.shown:
            self.check_one(seq)
