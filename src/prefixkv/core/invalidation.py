"""Drops what has gone stale, while the sequences that use it run on."""

from __future__ import annotations

from prefixkv.core.cache.listener import EVERYTHING
from prefixkv.core.parts import Parts
from prefixkv.core.values.content import Content, Dependency


def drop(parts: Parts, stale: list[Dependency], model: str) -> None:
    """Drop what depends on any of `stale`, and call the model `model` from now on."""
    tree, media, is_all = parts.tree, dict(stale).get("media"), stale == EVERYTHING

    def is_stale(content: Content) -> bool:
        return is_all or any(map(stale.__contains__, content.scope.dependencies())) or content.has_media(media)

    for holder in filter(is_stale, parts.holders.all):
        holder.tier_keys.clear()  # They cover the model's name.
        if holder.is_admitted:
            holder.detach()
    parts.queue.unlock_all()
    leases = parts.leases.suspend_where(is_stale)
    named_roots = [root for each in stale for root in tree.roots_by_dependency.get(each, ())]
    for root in list(tree.roots.values()) if is_all else named_roots:
        parts.evictor.invalidate(root, 0)
    for node in () if media is None else tree.nodes():
        if node.parent is not None and node.has_media(media):
            start = min(span.start for span in node.spans if span.digest == media)
            parts.evictor.invalidate(node, max(node.start_column, start // tree.groups.block_size))
    for lease in leases:
        parts.leases.resume(lease)
    for listener in tree.listeners:
        listener.dropped(stale, renamed=model != parts.model)
    parts.model = model
