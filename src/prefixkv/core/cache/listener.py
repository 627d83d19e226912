"""How tiers, events, leases and resume points hear of changes to the cache."""

from __future__ import annotations

from prefixkv.core.cache.node import Node, ResumePoint
from prefixkv.core.cache.table import BlockTable
from prefixkv.core.values.content import Content, Dependency

EVERYTHING: list[Dependency] = [("model", None)]


class CacheListener:
    """An entry of `RadixTree.listeners`. Each `table` has columns of `node`, from `column` on."""

    def published(self, node: Node, column: int, table: BlockTable, publisher: Content) -> None:
        """The blocks of `table` have entered the tree."""

    def evicted(self, node: Node, column: int, table: BlockTable) -> None:
        """The blocks of `table` are leaving the tree, to make room or because they are stale."""

    def point_kept(self, point: ResumePoint, publisher: Content) -> None:
        """`point` is new, or is wanted once more."""

    def point_settled(self, point: ResumePoint) -> None:
        """The sequence that kept `point` will not put a later one in its place."""

    def point_removed(self, point: ResumePoint) -> None:
        """`point` is leaving the tree, with its checkpoint. The blocks before it are still there."""

    def dropped(self, stale: list[Dependency], renamed: bool) -> None:
        """The host has dropped all that depends on any of `stale`. If `renamed`, the model's name will change."""
