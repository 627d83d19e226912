"""The engine's block manager."""

from __future__ import annotations

from prefixkv import BlockManager
from prefixkv.hf._media.library import Library


class EngineManager(BlockManager):
    """Makes `invalidate` and `clear` cover what is remembered of media."""

    library: Library

    def invalidate(
        self, *, adapter: str | int | None = None, salt: str | bytes | None = None, media: bytes | str | None = None
    ) -> None:
        super().invalidate(adapter=adapter, salt=salt, media=media)
        self.library.forget()

    def clear(self, *, model: str | None = None) -> None:
        super().clear(model=model)
        self.library.forget()

    def _rename(self, model: str) -> None:
        """The engine's own `clear`. Nobody has asked it to forget the media of queued requests."""
        super().clear(model=model)
