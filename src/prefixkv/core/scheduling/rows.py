"""The numbers that every decode step touches. Each is an array with a row per sequence, so one loop serves a step."""

from __future__ import annotations

from array import array

from prefixkv.core.arrays.ints import Longs


class Rows:
    def __init__(self) -> None:
        self.unused: list[int] = []
        self._fields: list[tuple[Longs, int]] = []  # With the value that each has in an unused row.
        self.length, self.last_token = self._new_field(), self._new_field()
        self.num_planned, self.num_computed = self._new_field(0), self._new_field(0)
        self.writable_end = self._new_field()
        """The position up to which it can decode in blocks that are its own to write, or -1 if `plan` must find out."""
        self.next_update_position = self._new_field()
        """The value of `num_computed` from which a commit has something to publish or release."""
        self.index = self._new_field()
        """With `max_running`, its index. Otherwise -1."""
        self.num_sent = self._new_field()
        """With `max_running`, the positions whose blocks the `table_changes` of earlier steps have given."""
        self.released_position = self._new_field()
        """With local groups, a copy of its sequence's, so that a step can tell the holes in its tables."""
        self.draft_start, self.draft_end = self._new_field(), self._new_field()
        """The last of `SequenceState.drafts`. Where there is none, the end is -1."""
        self.earlier_draft_start, self.earlier_draft_end = self._new_field(), self._new_field()
        """The one before: `accept` adds new drafts while those that it keeps are still being computed."""

    def add(self) -> int:
        if not self.unused:
            count = len(self.length)
            for field, unused in self._fields:
                field.extend(array("q", (unused,)) * (count or 64))
            self.unused += reversed(range(count, len(self.length)))
        return self.unused.pop()

    def _new_field(self, unused: int = -1) -> Longs:
        field = array("q")
        self._fields.append((field, unused))
        return field
