"""Events for the host tier. It knows a block only by its key, so each is described while it leaves the pool."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import groupby

from prefixkv.core.cache.node import Node
from prefixkv.core.outside.event_types import BlocksRemoved, BlocksStored

_Place = tuple[BlocksStored, int]  # An event, and the place of one block in it.


class HostRecorder:
    """A `HostListener`. It reports a column from when it has left the pool, for as long as the tier has it."""

    def __init__(
        self,
        held: Container[bytes],
        max_waiting: int,
        describe: Callable[[Node, int], Iterable[BlocksStored]],
        record: Callable[[list[BlocksStored] | list[BlocksRemoved]], None],
    ) -> None:
        self._held, self._max_waiting, self._describe, self._record = held, max_waiting, describe, record
        self._reported: dict[bytes, _Place] = {}
        self._waiting: OrderedDict[bytes, _Place] = OrderedDict()  # The tier may yet say that it has taken these.

    def left_pool(self, node: Node, column: int, keys: list[bytes | None]) -> None:
        places = ((event, at) for event in self._describe(node, column) for at in range(len(event.block_hashes)))
        new = {key: place for key, place in zip(keys, places) if key is not None and key not in self._reported}
        for key in new.keys() & self._waiting.keys():
            del self._waiting[key]
        self._waiting.update(new)
        self._report(filter(self._held.__contains__, new))
        while len(self._waiting) > self._max_waiting:
            self._waiting.popitem(last=False)

    def host_changed(self, changes: Mapping[bytes, bool]) -> None:
        gone = [self._reported.pop(key) for key, is_held in changes.items() if not is_held and key in self._reported]
        if gone:
            self._record([BlocksRemoved([event.block_hashes[at] for event, at in gone], gone[0][0].group, "host")])
        self._report([key for key, is_held in changes.items() if is_held and key in self._waiting])

    def snapshot(self) -> list[BlocksStored]:
        return sorted(_join(self._reported.values()), key=lambda event: event.start)

    def clear(self) -> None:
        self._reported.clear()
        self._waiting.clear()

    def _report(self, keys: Iterable[bytes]) -> None:
        if places := {key: self._waiting.pop(key) for key in keys}:
            self._reported |= places
            self._record(list(_join(places.values())))


def _join(places: Iterable[_Place]) -> Iterator[BlocksStored]:
    """Yield an event for each stretch of blocks that were neighbours in one."""
    for _, stretch in groupby(enumerate(places), key=lambda each: (id(each[1][0]), each[1][1] - each[0])):
        (_, (event, first)), *rest = stretch
        hashes, size = event.block_hashes, len(event.token_ids) // len(event.block_hashes)
        end = first + 1 + len(rest)
        start, stop = event.start + first * size, event.start + end * size
        yield replace(
            event,
            block_hashes=hashes[first:end],
            parent_hash=hashes[first - 1] if first else event.parent_hash,
            start=start,
            token_ids=event.token_ids[first * size : end * size],
            media=tuple(span for span in event.media if span[0] < stop and start < span[1]),
            tier="host",
        )
