"""Drops what has gone stale, while sequences that use it run on."""

from __future__ import annotations

from collections.abc import Callable

from prefixkv.core.cache.run import Run
from prefixkv.core.parts import Parts
from prefixkv.core.values.content import Content


def invalidate(parts: Parts, adapter: str | int | None, salt: str | bytes | None, media: str | bytes | None) -> None:
    """Drop what depends on any of the three that is not `None`."""

    def is_stale(content: Content) -> bool:
        return (
            (adapter is not None and content.scope.adapter == adapter)
            or (salt is not None and content.scope.salt == salt)
            or content.has_media(media)
        )

    def drop() -> None:
        index = parts.index
        for owner in (("adapter", adapter), ("salt", salt)):
            for root in list(index.roots_by_owner.get(owner, ())):
                parts.evictor.invalidate(root, 0)
        if media is not None:
            for run in index.runs():
                if run.parent is not None and run.has_media(media):
                    parts.evictor.invalidate(run, _first_column_with(run, media, parts.geometry.block_size))

    _unpinned(parts, is_stale, drop)
    named = (("adapter", adapter), ("salt", salt), ("media", media))
    for extension in parts.extensions:
        extension.invalidated([(kind, name) for kind, name in named if name is not None])


def clear(parts: Parts, model: str) -> None:
    """Drop everything, and call the model `model` from now on."""

    def drop() -> None:
        for root in list(parts.index.roots.values()):
            parts.evictor.invalidate(root, 0)

    for extension in parts.extensions:
        extension.check_model(model)
    _unpinned(parts, lambda content: True, drop)
    for extension in parts.extensions:
        extension.cleared(renamed=model != parts.model)
    parts.model = model


def _unpinned(parts: Parts, is_stale: Callable[[Content], bool], drop: Callable[[], None]) -> None:
    for state in parts.rows.states.values():
        if state.admitted and is_stale(state):
            parts.holdings.detach(state)
    parts.evictor.queue.unpin_all()
    leases = parts.leases.suspend_where(is_stale)
    drop()
    for lease in leases:
        parts.leases.resume(lease)


def _first_column_with(run: Run, media: str | bytes, block_size: int) -> int:
    return max(run.start, min(span.start for span in run.spans if span.digest == media) // block_size)
