"""With `max_running`, each running sequence has an *index*: its row in the host's own arrays."""

from __future__ import annotations

from collections import OrderedDict

from prefixkv.core.scheduling.state import SequenceState


class Indices:
    def __init__(self, count: int) -> None:
        self.count = count
        self.free = OrderedDict.fromkeys(range(count))  # The longest unused first: a fork may want what one holds.

    def give(self, state: SequenceState, index: int | None = None) -> int:
        """Give `state` this free index, or any."""
        index = next(iter(self.free)) if index is None else index
        del self.free[index]
        state.rows.index[state.row] = index
        return index

    def take_back(self, state: SequenceState) -> None:
        if (index := state.index) is not None:
            self.free[index] = None
            state.rows.index[state.row] = -1
