"""The stored form of one block. docs/tiers.md specifies it, and every later release must read it."""

from __future__ import annotations

import struct
from hashlib import sha256
from typing import BinaryIO, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from prefixkv.core.values.digest import encode_scalar

Row = NDArray[np.uint8]
"""One block's bytes in host memory."""
Tags = tuple[bytes, ...]

_MAGIC, _VERSION = b"PREFIXKV", 1
_FIELDS = struct.Struct("<8sIIQ")  # Magic, version, number of tags, payload bytes.
_TAG_BYTES = 16
_TAGS_AT = _FIELDS.size + 16  # The checksum lies between.


class Entry(NamedTuple):
    key: bytes
    tags: Tags
    stamp: int = 0
    """When it was last used, in nanoseconds since the epoch."""
    data: Row | None = None

    def with_data(self, data: Row | None) -> Entry:
        return Entry(self.key, self.tags, self.stamp, data)


class UnknownVersionError(Exception):
    pass


class CorruptError(Exception):
    pass


def key_prefix(fingerprint: str, shard: tuple[int, int]) -> bytes:
    """What a block's bytes depend on that the manager does not know."""
    fields: tuple[str | int, ...] = ("prefixkv pool", fingerprint, *shard)
    return sha256(b"".join(map(encode_scalar, fields))).digest()


def stored_key(prefix: bytes, key: bytes) -> bytes:
    return sha256(prefix + key).digest()


def stored_size(tags: Tags, payload_bytes: int) -> int:
    return _TAGS_AT + _TAG_BYTES * len(tags) + payload_bytes


def header(entry: Entry, payload: memoryview) -> bytes:
    """All that precedes the payload. The checksum covers the key, so an entry is invalid under any other name."""
    fields, tags = _FIELDS.pack(_MAGIC, _VERSION, len(entry.tags), len(payload)), b"".join(entry.tags)
    checksum = xxhash.xxh3_128(entry.key + fields + tags)
    checksum.update(payload)
    return fields + checksum.digest() + tags


def decode(entry: Entry, stored: bytes, payload_bytes: int) -> Row:
    """A view of the payload, if `stored` is just what would have been written for `entry`."""
    _count_tags(stored)
    if len(stored) != (size := stored_size(entry.tags, payload_bytes)):
        raise CorruptError(f"an entry is not {size} bytes long")
    payload = memoryview(stored)[size - payload_bytes :]
    if not stored.startswith(header(entry, payload)):
        raise CorruptError("an entry fails its checksum")
    return np.frombuffer(payload, np.uint8)


def read_tags(file: BinaryIO, file_bytes: int) -> Tags:
    """The tags in a file's header, unverified."""
    size = _count_tags(file.read(_TAGS_AT)) * _TAG_BYTES
    if not 0 < size <= file_bytes - _TAGS_AT:
        raise CorruptError("an entry ends inside its header")
    tags = file.read(size)
    return tuple(tags[at : at + _TAG_BYTES] for at in range(0, size, _TAG_BYTES))


def _count_tags(stored: bytes) -> int:
    if len(stored) < _FIELDS.size or not stored.startswith(_MAGIC):
        raise CorruptError("an entry has no header")
    _, version, count, _ = _FIELDS.unpack_from(stored)
    if version != _VERSION:
        raise UnknownVersionError(f"an entry has format version {version}, and this release reads {_VERSION}")
    return int(count)
