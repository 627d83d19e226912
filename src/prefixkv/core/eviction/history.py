"""A bounded memory of where nodes were cut off, which lets `explain` tell "evicted" from "never seen"."""

from __future__ import annotations

from typing import Final, Literal

import numpy as np
import xxhash

from prefixkv.core.cache.node import Node
from prefixkv.core.values.content import Content

Cause = Literal["evicted", "invalidated"]

_BUCKETS: Final = 2**16


class History:
    """A table of fixed size, in which a new cut overwrites whichever older one had its bucket."""

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._buckets = np.zeros(_BUCKETS, np.int64).data  # A cut's name, negated if it was an invalidation.

    def record(self, node: Node, column: int, cause: Cause) -> None:
        """Make one entry for the cut, not one for each block: a later match stops at the first block that went."""
        name = self._name(node if column > node.start_column else node.parent or node, node, column)
        self._buckets[name % _BUCKETS] = name if cause == "evicted" else -name

    def recall(self, content: Content, column: int) -> Cause | None:
        name = self._name(content, content, column)
        found = self._buckets[name % _BUCKETS]
        return "evicted" if found == name else "invalidated" if found == -name else None

    def _name(self, before: Content, after: Content, column: int) -> int:
        """Hash the blocks on both sides of the cut. Hashing all that precedes it would slow eviction down."""
        size = self._block_size
        cut = column * size
        if before is after and cut and after.is_plain:
            key = after.key(cut - size, cut + size)
        elif not cut and isinstance(after, Node):
            key = after.child_key
        else:
            key = (before.key(cut - size, cut) if cut else b"") + after.key(cut, cut + size)
        return xxhash.xxh3_64_intdigest(after.scope.key + key, column) >> 3  # Compiled, larger ints are slow.
