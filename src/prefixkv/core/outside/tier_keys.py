"""Names for blocks that leave the process, where a hit cannot be confirmed by comparing tokens."""

from __future__ import annotations

from hashlib import sha256
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from prefixkv.core.cache.geometry import HOLE, Geometry
from prefixkv.core.cache.run import Run
from prefixkv.core.scheduling.state import SequenceState
from prefixkv.core.values.digest import encode_scalar
from prefixkv.core.values.hashing import block_keys
from prefixkv.core.values.tokens import Ints, as_numpy

Tags = list[tuple[bytes, ...]]


def name_entries(model: str, geometry: Geometry, state: SequenceState, entries: list[int]) -> tuple[list[bytes], Tags]:
    """The keys and tags of the ascending table `entries`."""
    return _keys(model, geometry, state, entries), _tags(model, geometry, state, entries)


def _keys(model: str, geometry: Geometry, state: SequenceState, entries: list[int]) -> list[bytes]:
    """The SHA-256 of each of the ascending table `entries`: a chain over the columns, then the group."""
    size, groups, known = geometry.block_size, geometry.groups, state.tier_keys
    if known:
        parent = known[-1]
    else:
        fields = ("prefixkv block", model, size, groups, *geometry.windows)
        parent = sha256(b"".join(map(encode_scalar, fields)) + state.scope.key).digest()
    for key in block_keys(state, len(known) * size, (entries[-1] // groups + 1) * size, size):
        known.append(parent := sha256(parent + b"c" + key).digest())
    return [sha256(known[entry // groups] + b"g%d" % (entry % groups)).digest() for entry in entries]


def tag(model: str, kind: str, name: str | bytes | int | None) -> bytes:
    return sha256(b"".join(map(encode_scalar, ("prefixkv tag", model, kind, name)))).digest()[:16]


def _tags(model: str, geometry: Geometry, state: SequenceState, entries: list[int]) -> Tags:
    """What each of the ascending `entries` depends on that the host can name: model, adapter, salt and media."""
    named = (("adapter", state.scope.adapter), ("salt", state.scope.salt))
    tags = (tag(model, "model", None), *(tag(model, kind, name) for kind, name in named if name is not None))
    result, ahead = [], list(reversed(state.spans))
    for entry in entries:
        while ahead and ahead[-1].start < (entry // geometry.groups + 1) * geometry.block_size:
            media = tag(model, "media", ahead.pop().digest)
            tags = tags if media in tags else (*tags, media)
        result.append(tags)
    return result


class Named(NamedTuple):
    """Published blocks with their names, parents first."""

    blocks: NDArray[np.int32]
    keys: list[bytes]
    tags: Tags
    reused: list[bool]


class BlockNames:
    """The key and tags of each published block, by block id, so that a touch or an eviction hashes nothing.

    It observes the index. A stub has no name, nor has a block that was published before tiers were attached.
    """

    def __init__(self, num_blocks: int) -> None:
        self._keys = np.zeros(num_blocks, "V32")
        self._tags = np.empty(num_blocks, object)  # A few tuples, shared by many blocks.
        self._is_named = np.zeros(num_blocks, bool)
        self._is_reused = np.zeros(num_blocks, bool)
        self.departed: list[Named] | None = None  # While it is a list, what leaves the index is added to it.

    def assign(self, blocks: Ints, keys: list[bytes], tags: Tags) -> None:
        ids = as_numpy(blocks)
        self._keys[ids], self._tags[ids] = np.frombuffer(b"".join(keys), "V32"), np.fromiter(tags, object, len(tags))
        self._is_named[ids], self._is_reused[ids] = True, False

    def of(self, table: Ints) -> Named:
        ids = as_numpy(table)
        ids = ids[(ids != HOLE) & self._is_named[ids]]
        return Named(ids, self._keys[ids].tolist(), self._tags[ids].tolist(), self._is_reused[ids].tolist())

    def reuse(self, table: Ints) -> Named:
        named = self.of(table)
        self._is_reused[named.blocks] = True
        return named

    def stored(self, run: Run, column: int, entries: Ints) -> None:
        """Names come from `assign`, which has the sequence that they are computed from."""

    def removed(self, run: Run, column: int, entries: Ints) -> None:
        named = self.of(entries)
        self._is_named[named.blocks] = False
        if named.keys and self.departed is not None:
            self.departed.append(named)
