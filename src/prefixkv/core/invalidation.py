"""Drops what has gone stale, while the sequences that use it run on."""

from __future__ import annotations

from collections.abc import Callable

from prefixkv.core.cache.listener import EVERYTHING, Dependency
from prefixkv.core.cache.node import Node
from prefixkv.core.parts import Parts
from prefixkv.core.values.content import Content


def invalidate(parts: Parts, adapter: str | int | None, salt: str | bytes | None, media: str | bytes | None) -> None:
    """Drop what depends on any of the three that is not `None`."""
    tree, named = parts.tree, (("adapter", adapter), ("salt", salt), ("media", media))
    stale: list[Dependency] = [(field, name) for field, name in named if name is not None]

    def is_stale(content: Content) -> bool:
        return any(each in stale for each in content.scope.dependencies()) or content.has_media(media)

    def drop() -> None:
        for dependency in stale:
            for root in list(tree.roots_by_dependency.get(dependency, ())):
                parts.evictor.invalidate(root, 0)
        for node in tree.nodes() if media is not None else ():
            if node.parent is not None and node.has_media(media):
                parts.evictor.invalidate(node, _first_column_with(node, media, tree.groups.block_size))

    _while_unlocked(parts, is_stale, drop)
    for listener in tree.listeners:
        listener.dropped(stale, renamed=False)


def clear(parts: Parts, model: str) -> None:
    """Drop everything, and call the model `model` from now on."""

    def drop() -> None:
        for root in list(parts.tree.roots.values()):
            parts.evictor.invalidate(root, 0)

    _while_unlocked(parts, lambda content: True, drop)
    for holder in parts.holders.all:
        holder.tier_keys.clear()
    for listener in parts.tree.listeners:
        listener.dropped(EVERYTHING, renamed=model != parts.model)
    parts.model = model


def _while_unlocked(parts: Parts, is_stale: Callable[[Content], bool], drop: Callable[[], None]) -> None:
    for holder in parts.holders.all:
        if holder.is_admitted and is_stale(holder):
            holder.detach()
    parts.queue.unlock_all()
    leases = parts.leases.suspend_where(is_stale)
    drop()
    for lease in leases:
        parts.leases.resume(lease)


def _first_column_with(node: Node, media: str | bytes | None, block_size: int) -> int:
    return max(node.start_column, min(span.start for span in node.spans if span.digest == media) // block_size)
