"""The tier in host memory: a fixed slab of rows, least recently used out first."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Set
from itertools import islice

from prefixkv.tiers._format import Row, Tags


class HostTier:
    """Lists of keys have parents first, and parents end up the more recent. Only one thread may change it."""

    def __init__(self, rows: Row) -> None:
        self.capacity = len(rows)
        self._rows = rows
        self._slots: OrderedDict[bytes, int] = OrderedDict()
        self._free = list(reversed(range(self.capacity)))
        self._tags: list[Tags] = [()] * self.capacity
        self._reserved_until = [0.0] * self.capacity

    def __len__(self) -> int:
        return len(self._slots)

    def __contains__(self, key: bytes) -> bool:
        return key in self._slots

    def get(self, key: bytes) -> Row | None:
        slot = self._slots.get(key)
        return None if slot is None else self._rows[slot]

    def touch(self, keys: list[bytes]) -> None:
        for key in reversed(keys):
            if key in self._slots:
                self._slots.move_to_end(key)

    def reserve(self, keys: list[bytes], until: float) -> None:
        """Making room in the pool for a load spills blocks, which must not push out what is about to be loaded."""
        for key in keys:
            if key in self._slots:
                self._reserved_until[self._slots[key]] = until

    def add(self, keys: list[bytes], tags: list[Tags], now: float) -> dict[int, Row]:
        """Make entries for as many of `keys` as fit. Returns the rows to fill, by their place in `keys`."""
        keys = keys[: self.capacity]
        self.touch(keys)
        own, new = set(keys), {key: at for at, key in enumerate(keys) if key not in self._slots}
        victims = (key for key, slot in self._slots.items() if self._reserved_until[slot] <= now and key not in own)
        self.remove(list(islice(victims, max(0, len(new) - len(self._free)))))
        rows = {}
        for key, at in islice(new.items(), len(self._free)):
            slot = self._slots[key] = self._free.pop()
            self._tags[slot], self._reserved_until[slot], rows[at] = tags[at], 0.0, self._rows[slot]
        self.touch(keys)
        return rows

    def remove(self, keys: list[bytes]) -> None:
        self._free += map(self._slots.pop, keys)

    def drop(self, tags: Set[bytes]) -> int:
        stale = [key for key, slot in self._slots.items() if not tags.isdisjoint(self._tags[slot])]
        self.remove(stale)
        return len(stale)

    def release(self) -> None:
        """Give the memory back. Only its counts may be read afterwards."""
        self._rows = self._rows[:0].copy()
