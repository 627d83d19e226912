"""The hash chain: a name for each full block that covers the model, the scope and all that precedes it."""

from __future__ import annotations

from collections.abc import Iterable

import xxhash

from prefixkv.core.values.content import Content, Scope
from prefixkv.core.values.digest import encode_scalar

_63_BITS = 2**63 - 1  # Routers disagree on whether hashes are signed; these suit both.


def hash_block(key: bytes, parent: int) -> int:
    return xxhash.xxh3_64_intdigest(key, parent) & _63_BITS


def root_hash(model: str, scope: Scope) -> int:
    """The parent of a scope's first block."""
    return hash_block(encode_scalar(model) + scope.key, 0)


def block_keys(content: Content, start: int, end: int, size: int) -> Iterable[bytes]:
    """`content.key` of each full piece of `size` tokens in [start, end)."""
    if not content.is_plain:
        return (content.key(at, at + size) for at in range(start, end - size + 1, size))
    data = content.tokens[start - content.offset : end - content.offset].tobytes()
    width = size * content.tokens.itemsize
    return [data[at : at + width] for at in range(0, len(data) - width + 1, width)]


def chain(content: Content, start: int, end: int, size: int, parent: int) -> list[int]:
    """One hash for each full piece of `size` tokens in [start, end), each seeded by the one before."""
    return [parent := hash_block(key, parent) for key in block_keys(content, start, end, size)]
