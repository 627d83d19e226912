"""What NVIDIA Dynamo's indexer needs."""

from __future__ import annotations

import re
import time
from typing import Any

from prefixkv.core.values.digest import digest
from prefixkv.observe._router import Router
from prefixkv.observe._view import Stored


class Dynamo(Router):
    def __init__(self, topic: str, medium: str) -> None:
        super().__init__(topic, medium)
        # It ignores a number that is not above the last that it saw, even if that came from an earlier process.
        self.first_number = time.time_ns()

    @staticmethod
    def media_key(media: str | bytes) -> str:
        """It reads 16 hex digits and 48 zeros as an image, and may take anything else for no image."""
        text = media.hex() if isinstance(media, bytes) else media
        if not re.fullmatch("[0-9a-fA-F]{64}", text):
            text = digest(media).hex()
        return text[:16].lower() + "0" * 48

    def block_media(self, keys: list[str]) -> tuple[str, ...]:
        return tuple(sorted(keys))

    def key_fields(self, change: Stored) -> dict[str, Any]:
        keys = [block.media or None for block in change.blocks]
        # The salt goes with every event. Without it, blocks whose parent Dynamo does not know would pass as unsalted.
        return {"cache_salt": change.owner.salt, "extra_keys": keys if any(keys) else None}
