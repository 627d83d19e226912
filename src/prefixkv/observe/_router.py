"""What the named routers have in common: each is sent the changes to a `View`, in vLLM's format."""

from __future__ import annotations

from abc import ABC, abstractmethod
from array import array
from typing import Any

from prefixkv.core.cache.kinds import Full
from prefixkv.core.outside.event_types import AllCleared, BlocksStored, Event
from prefixkv.core.values.digest import digest
from prefixkv.observe._view import Change, Owner, Removed, Stored, View
from prefixkv.observe._wire import Batch, media_of_tiers

_DIGEST_PREFIX = "prefixkv-digest-"


class Router(ABC):
    first_number = 0
    takes_trimmed_replay = True

    def __init__(self, topic: str, medium: str) -> None:
        self.topic = topic
        self._view = View(self, media_of_tiers(medium))

    @staticmethod
    @abstractmethod
    def media_key(media: str | bytes) -> str:
        """Return the identifier by which the router knows a span's digest."""

    @abstractmethod
    def key_fields(self, change: Stored) -> dict[str, Any]:
        """Return the fields that tell the router of the salt and the media."""

    def owner_of(self, event: BlocksStored) -> Owner:
        return Owner(
            None if event.adapter is None else adapter_key(event.adapter),
            None if event.salt_digest is None else salt_key(event.salt_digest, event.salt),
        )

    def block_media(self, keys: list[str]) -> tuple[str, ...]:
        """Return the identifiers of one block's media, in the order in which the router hashes them."""
        return tuple(keys)

    def spell(self, events: list[Event]) -> list[Batch]:
        changes = self._view.update(events)
        return [list(map(self._spell, changes))] if changes else []

    def _spell(self, change: Change) -> dict[str, Any]:
        if isinstance(change, AllCleared):
            return {"type": "AllBlocksCleared"}
        if isinstance(change, Removed):
            return {"type": "BlockRemoved", "block_hashes": change.hashes, "medium": change.medium, "group_idx": 0}
        tokens = array("I", b"".join(block.tokens for block in change.blocks))
        return {
            "type": "BlockStored",
            "block_hashes": [block.hash for block in change.blocks],
            "medium": change.medium,
            "group_idx": 0,
            "parent_block_hash": change.blocks[0].parent,
            "token_ids": tokens.tolist(),
            "block_size": len(tokens) // len(change.blocks),
            "lora_id": None,
            "lora_name": change.owner.adapter,
            "kv_cache_spec_kind": Full.name,  # Both routers skip every other kind of ours.
            **self.key_fields(change),
        }


def adapter_key(name: str | int) -> str:
    return text_or_digest(str(name))


def salt_key(salt_digest: bytes, salt: str | bytes | None) -> str:
    """`salt` is `None` if it must not be sent."""
    return text_or_digest(salt) if isinstance(salt, str) else digest_key(salt_digest)


def text_or_digest(text: str) -> str:
    """Return `text`, unless a router would take it for no text at all, or for another.

    Routers read an empty string as none, and msgpack cannot hold a lone surrogate.
    """
    is_safe = text and not text.startswith(_DIGEST_PREFIX) and text.encode(errors="replace").decode() == text
    return text if is_safe else digest_key(digest(text))


def digest_key(value_digest: bytes) -> str:
    return _DIGEST_PREFIX + value_digest.hex()
