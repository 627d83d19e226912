"""Names for blocks that leave the process, where a hit cannot be confirmed by comparing tokens."""

from __future__ import annotations

from hashlib import sha256

from prefixkv.core.digest import encode_scalar
from prefixkv.core.geometry import Geometry
from prefixkv.core.hashing import block_keys
from prefixkv.core.state import SequenceState


def entry_keys(model: str, geometry: Geometry, state: SequenceState, entries: list[int]) -> list[bytes]:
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


def entry_tags(model: str, geometry: Geometry, state: SequenceState, entries: list[int]) -> list[tuple[bytes, ...]]:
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
