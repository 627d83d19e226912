"""What a manager's events say."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from prefixkv.core.arrays.ints import Ints

Tier = Literal["pool", "host"]


@dataclass(frozen=True, slots=True)
class BlocksStored:
    """Consecutive blocks of one layer group were published. In the pool, parents are reported before children."""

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
    """The adapter's name, if the blocks depend on one. An event ends where an adapter or a salt starts."""
    salt_digest: bytes | None
    """`digest(salt)`."""
    media: tuple[tuple[int, int, str | bytes], ...]
    """The start, end and digest of each span that overlaps the blocks."""
    adapter_start: int = 0
    """The position from which the adapter counts."""
    salt_start: int = 0
    """The position from which the salt counts."""
    adapter_version: str | bytes | int | None = None
    """The version of `adapter`."""
    salt: str | bytes | None = field(default=None, repr=False)
    """`None`, except in the events that go to an `EventPublisher` with `clear_salts=True`."""
    tier: Tier = "pool"
    """Where the blocks are."""


@dataclass(frozen=True, slots=True)
class BlocksRemoved:
    """Blocks of one layer group were evicted or invalidated. Children are listed before parents."""

    block_hashes: list[int]
    """As `BlockManager.block_hashes` gives them."""
    group: int
    """The layer group."""
    tier: Tier = "pool"
    """Where the blocks were."""


@dataclass(frozen=True, slots=True)
class AllCleared:
    """Forget every block reported so far."""


Event = BlocksStored | BlocksRemoved | AllCleared
