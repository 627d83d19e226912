"""What llm-d's router needs."""

from __future__ import annotations

from typing import Any

from prefixkv._checks import check_type
from prefixkv.core.outside.event_types import AllCleared, BlocksStored, Event
from prefixkv.core.values.digest import digest
from prefixkv.errors import InvalidValueError
from prefixkv.observe._router import Router, digest_key, text_or_digest
from prefixkv.observe._view import Owner, Stored
from prefixkv.observe._wire import Batch


class LlmD(Router):
    # After one, it drops all events for half a minute and asks again. It accepts an empty replay from 0.
    takes_trimmed_replay = False

    def __init__(self, topic: str, medium: str, pod: str | None, served_model: str | None) -> None:
        if topic:
            raise InvalidValueError("llm-d's topic is made of pod and served_model: pass those, and leave topic out")
        for name, value in (("pod", pod), ("served_model", served_model)):
            check_type(name, value, str, type(None))
            if not value or "@" in value:
                raise InvalidValueError(
                    f"llm-d reads the topic as kv@<pod>@<served_model>, so {name} must be a name without '@', "
                    f"not {value!r}"
                )
        super().__init__(f"kv@{pod}@{served_model}", medium)
        self._model = served_model

    @staticmethod
    def media_key(media: str | bytes) -> str:
        return media.hex() if isinstance(media, bytes) else text_or_digest(media)

    def owner_of(self, event: BlocksStored) -> Owner:
        adapter, salt, _ = super().owner_of(event)
        if adapter == self._model:  # An adapter's name stands in for the model's, so this would pass as the base model.
            adapter = digest_key(digest(adapter))
        # It has one table of hashes for all models.
        return Owner(adapter, salt, self._model)

    def key_fields(self, change: Stored) -> dict[str, Any]:
        """It hashes every string here, and expects a block's media and then, in a prompt's first block, the salt."""
        keys = [block.media or None for block in change.blocks]
        if change.owner.salt is not None and change.blocks[0].parent is None:
            keys[0] = (*change.blocks[0].media, change.owner.salt)
        return {"extra_keys": keys if any(keys) else None}

    def spell(self, events: list[Event]) -> list[Batch]:
        batches = super().spell(events)
        # It drops a batch with the number of the one before. After a restart, that must not be the snapshot.
        return [[], *batches] if isinstance(events[0], AllCleared) else batches
