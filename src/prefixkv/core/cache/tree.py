"""The radix tree of published blocks, with a root for each scope.

A child is listed under the content of its first column and then compared token by token, so no hash decides a hit.
Sequences and leases *lock* the path to the node at which they end. A node that is not locked is *evictable*.
"""

from __future__ import annotations

from array import array
from bisect import bisect_left, insort
from collections import OrderedDict
from operator import attrgetter

import numpy as np

from prefixkv.core.arrays.ints import NO_IDS, Ints, as_ints, as_numpy
from prefixkv.core.arrays.loops import without
from prefixkv.core.arrays.table_loops import find_with_count, take_out_at
from prefixkv.core.cache.allocator import PUBLISHED, Allocator
from prefixkv.core.cache.groups import Groups
from prefixkv.core.cache.listener import CacheListener
from prefixkv.core.cache.node import Node, ResumePoint
from prefixkv.core.cache.policy import EvictionPolicy, ServedRequest
from prefixkv.core.cache.table import HOLE, BlockTable
from prefixkv.core.values.content import Content, Dependency, Scope, spans_within


class RadixTree:
    def __init__(self, groups: Groups, num_blocks: int, policy: EvictionPolicy, partial_hits: bool) -> None:
        self.groups = groups
        self.allocator = Allocator(num_blocks)
        self.policy = policy
        self.partial_hits = partial_hits
        self.roots: dict[bytes, Node] = {}
        # The roots whose scope has a dependency, and the other nodes whose scope has a mark for it.
        self.nodes_by_dependency: dict[Dependency, dict[Node, None]] = {}
        self.listeners: list[CacheListener] = []
        self.point_listeners: list[CacheListener] = []  # Those that need not hear of blocks.
        self.num_evictable = self.num_checkpoints = 0
        # Eviction looks at these before it asks the policy. Both are oldest first.
        self.short_prompts: OrderedDict[Node, None] = OrderedDict()  # Evictable partial nodes at position 0.
        self.loose_ends: OrderedDict[Node, None] = OrderedDict()  # Nodes that may end in blocks which no hit can use.
        self._needs_points = groups.needs_points
        self._clock = 0

    def root(self, scope: Scope) -> Node:
        """Return the root of `scope`, which is made if need be. It lasts while it is locked or has children."""
        root = self.roots.get(scope.key)
        if root is None:
            table = BlockTable(self.groups, NO_IDS[:])
            root = self.roots[scope.key] = Node(scope.before(0), array("I"), (), table, 0, 0)
            self._list_dependencies(root)
        return root

    def nodes(self) -> list[Node]:
        """List every node, parents before children. This is for the rare calls that concern the whole cache."""
        return [node for root in self.roots.values() for node in root.subtree()]

    def walk(self, node: Node, content: Content, end_column: int) -> tuple[Node, int, BlockTable]:
        """Follow `content` from the end of `node` for as long as it is published, up to `end_column`.

        Returns the node in which the match ends, the column at which it does, and the blocks on the way.
        """
        size = self.groups.block_size
        column, ids = node.end_column, NO_IDS[:]
        while column < end_column and node.children:
            child = node.children.get(content.key(column * size, (column + 1) * size))
            if child is None:
                break
            node = child
            column = node.agrees_until(content, end_column * size) // size
            if column < node.end_column:
                ids += node.table.ids_of(0, column - node.start_column)
                break
            ids += node.table.ids
        return node, column, BlockTable(self.groups, ids)

    def nearest_children(self, node: Node, key: bytes, count: int = 1) -> list[Node]:
        """Return so many children on either side of `key` in sorted order. One of the nearest shares most with it."""
        if node.sorted_child_keys is None:
            node.sorted_child_keys = sorted(node.children)
        at = bisect_left(node.sorted_child_keys, key)
        return [node.children[near] for near in node.sorted_child_keys[max(0, at - count) : at + count]]

    def lock(self, node: Node, column: int) -> Node:
        """Lock the path to `node` up to `column`, and return the node that now ends there."""
        while node.parent is not None and column <= node.start_column:
            node = node.parent
        last = self._split(node, column) if column < node.end_column else node
        each: Node | None = last
        while each is not None:
            each.lock_count += 1
            if each.lock_count > 1:
                break
            if each.is_evictable:
                self._withdraw_from_eviction(each)
            each = each.parent
        return last

    def unlock(self, node: Node, request: ServedRequest | None) -> None:
        """Undo a `lock`. It counts as a use of the path if there is a `request`."""
        if request is not None:
            node.last_used = self._clock = self._clock + 1
        if self._needs_points:
            self._note_loose_end(node)
        while True:
            node.lock_count -= 1
            if node.lock_count:
                return
            parent = node.parent
            if parent is None:
                self._drop_root_if_unused(node)
                return
            node.is_evictable = True
            self.num_evictable += 1
            self.policy.add(node, request)
            if self.partial_hits and node.end_position < self.groups.block_size:
                self.short_prompts[node] = None
            if parent.last_used < node.last_used:
                parent.last_used = node.last_used
            node = parent

    def compact(self, last: Node, column: int) -> None:
        """Join the nodes on the locked path to `last`, from `column` on, that nothing keeps apart any more."""
        path = list(last.path_after(column))
        for at in range(len(path) - 1, 0, -1):
            upper = path[at]
            if upper.lock_count == 1 and len(upper.children) == 1:
                self._join(upper, path[at - 1])

    def insert(self, last: Node, content: Content, end: int, ids: Ints) -> Node:
        """Publish `content` from the end of `last` to position `end`, and move the caller's lock to the new end.

        `ids` are its columns. They may become part of the tree, so the caller must not use them again.
        """
        groups, column, scope = self.groups, last.end_column, content.scope
        size, lookahead = groups.block_size, scope.lookahead
        start, stop = column * size, end + lookahead
        spans = content.spans and spans_within(content.spans, start, stop)
        is_own_leaf = last.lock_count == 1 and column and not last.children
        if is_own_leaf and not end % size and (last.scope is scope or last.scope == scope):
            node = last
            node.tokens += content.tokens[start + lookahead : stop]
            node.table.ids += ids
            node.end_column = end // size
            if spans:
                node.spans = spans_within(content.spans, node.offset, stop)
        else:
            node = Node(scope, content.tokens[start:stop], spans, BlockTable(groups, ids), column, -(-end // size))
            node.lock_count = 1  # The caller's lock on `last` now stands for this child.
            self._link(last, node, content.key(start, min(end, start + size)))
            if scope.marks:
                self._list_dependencies(node)
        self.allocator.publish(without(ids, HOLE) if groups.local else ids)
        if self.listeners:
            table = BlockTable(groups, ids)
            for listener in self.listeners:
                listener.published(node, column, table, content)
        return node

    def fill_holes(self, node: Node, content: Content, column: int, table: BlockTable) -> None:
        """Publish the blocks of `table` into holes that `node` has from `column` on."""
        filled = np.maximum(node.columns(column, column + table.num_columns).matrix(), table.matrix())
        node.table.replace(column - node.start_column, BlockTable(self.groups, as_ints(filled)))
        self.allocator.publish(table.blocks())
        for listener in self.listeners:
            listener.published(node, column, table, content)

    def trim(self, node: Node, column: int) -> int:
        """Unpublish an evictable leaf from `column` on, and return how many blocks that was."""
        size, num_kept = self.groups.block_size, column - node.start_column
        table = node.table.columns(num_kept, node.end_column - node.start_column) if num_kept else node.table
        num_blocks = len(blocks := table.blocks())
        if self._needs_points:
            num_blocks += sum([self.remove_point(point) for point in node.points[::-1] if point.column > column])
            self._note_loose_end(node if num_kept else node.parent or node)
        for listener in self.listeners:
            listener.evicted(node, column, table)
        self.allocator.unpublish(blocks)
        if not num_kept:
            self._withdraw_from_eviction(node)
            self._unlink(node)
        node.table.truncate(num_kept)
        del node.tokens[num_kept and num_kept * size + node.scope.lookahead :]
        if node.hashes:
            del node.hashes[num_kept:]
        node.end_column = column
        node.spans = node.spans and spans_within(node.spans, node.offset, node.offset + len(node.tokens))
        return num_blocks

    def punch_unheld(self, node: Node, groups: list[int], first: int, end: int, max_blocks: int) -> tuple[int, int]:
        """Unpublish up to `max_blocks` unheld blocks of `groups` in the columns [first, end), from the front.

        Returns how many, and the first column that may have more.
        """
        ids, count, start = node.table.ids, self.groups.count, node.start_column
        ref_counts = self.allocator.ref_counts
        cells = find_with_count(ids, count, groups, first - start, end - start, ref_counts, PUBLISHED, max_blocks + 1)
        rest = start + cells.pop() // count if len(cells) > max_blocks else end
        if cells:
            self.allocator.unpublish(blocks := take_out_at(ids, cells))
            if self.listeners:
                table = BlockTable.of_holes(self.groups, end - first)
                as_numpy(table.ids)[as_numpy(cells) - (first - start) * count] = blocks
                for listener in self.listeners:
                    listener.evicted(node, first, table)
        return len(cells), rest

    def add_point(self, last: Node, column: int, checkpoint: Ints | None = None) -> ResumePoint:
        """Return the resume point at `column` of the path to `last`, which is made if need be.

        `checkpoint` is published as its own, unless it has one.
        """
        if (point := last.point_at(column)) is None:
            point = ResumePoint(node := last.ancestor_with(column - 1), column)
            node.points = tuple(sorted([*node.points, point], key=attrgetter("column")))
        if checkpoint is not None and point.checkpoint is None:
            self.allocator.publish(checkpoint)
            point.checkpoint = checkpoint
            self.num_checkpoints += 1
        return point

    def remove_point(self, point: ResumePoint) -> int:
        """Take `point` out of the tree, and return how many blocks its checkpoint had."""
        node = point.node
        assert node is not None
        for listener in self.listeners + self.point_listeners:
            listener.point_removed(point)
        node.points = tuple([each for each in node.points if each is not point])
        self._note_loose_end(node)
        point.node, checkpoint, point.checkpoint = None, point.checkpoint, None
        if checkpoint is None:
            return 0
        self.allocator.unpublish(checkpoint)
        self.num_checkpoints -= 1
        return len(checkpoint)

    def _split(self, node: Node, column: int) -> Node:
        """Cut a new parent off the front of `node`, so that whatever ends at `node` still does."""
        size, count = self.groups.block_size, column - node.start_column
        cut, table = column * size, node.table.columns(0, count)
        tokens = node.tokens[: count * size + node.scope.lookahead]
        spans = spans_within(node.spans, node.offset, node.offset + len(tokens))
        upper = Node(node.scope, tokens, spans, table, node.start_column, column)
        upper.parent, upper.child_key, upper.last_used = node.parent, node.child_key, node.last_used
        upper.lock_count = min(node.lock_count, 1)
        if node.hashes:
            upper.hashes, node.hashes = node.hashes[:count], node.hashes[count:]
        assert node.parent is not None
        node.parent.children[node.child_key] = upper
        del node.tokens[: count * size]
        node.table = node.columns(column, node.end_column)
        node.start_column, node.offset = column, cut
        node.spans = spans_within(node.spans, cut, cut + len(node.tokens))
        self._link(upper, node, node.key(cut, cut + size))
        if node.scope.marks:
            self._list_dependencies(upper)
        if points := node.points:
            _set_points(upper, [point for point in points if point.column <= column])
            node.points = points[len(upper.points) :]
        return upper

    def _join(self, upper: Node, lower: Node) -> None:
        """Undo `_split`. The long arrays of `upper` grow in place, and pass to `lower`."""
        lookahead = lower.scope.lookahead
        upper.tokens += lower.tokens[lookahead:]
        upper.table.extend(lower.table.ids)
        if upper.hashes and lower.hashes:
            upper.hashes += lower.hashes
        lower.tokens, lower.table, lower.hashes = upper.tokens, upper.table, upper.hashes
        lower.spans = upper.spans + tuple(span for span in lower.spans if span.start >= lower.offset + lookahead)
        lower.start_column, lower.offset = upper.start_column, upper.offset
        lower.parent, lower.child_key = upper.parent, upper.child_key
        assert upper.parent is not None
        upper.parent.children[upper.child_key] = lower
        upper.children.clear()
        if upper.scope.marks:
            self._unlist_dependencies(upper)
        if self._needs_points:
            _set_points(lower, [*upper.points, *lower.points])
            # What still refers to it needs only to find its place, and should not keep its arrays alive.
            upper.replaced_by, upper.tokens, upper.table = lower, array("I"), upper.table.columns(0, 0)
            self.loose_ends.pop(upper, None)

    def _link(self, parent: Node, child: Node, key: bytes) -> None:
        child.parent, child.child_key = parent, key
        if not parent.children:
            parent.children = {}
        parent.children[key] = child
        if parent.sorted_child_keys is not None:
            insort(parent.sorted_child_keys, key)

    def _unlink(self, node: Node) -> None:
        if node.scope.marks:
            self._unlist_dependencies(node)
        parent, node.parent = node.parent, None
        assert parent is not None
        del parent.children[node.child_key]
        if self._needs_points:
            node.replaced_by = parent
            self.loose_ends.pop(node, None)
        if parent.sorted_child_keys is not None:
            del parent.sorted_child_keys[bisect_left(parent.sorted_child_keys, node.child_key)]
        if parent.parent is None:
            self._drop_root_if_unused(parent)

    def _withdraw_from_eviction(self, node: Node) -> None:
        node.is_evictable = False
        self.num_evictable -= 1
        self.policy.remove(node)
        if self.short_prompts:
            self.short_prompts.pop(node, None)

    def _note_loose_end(self, node: Node) -> None:
        if node.parent is not None:
            self.loose_ends[node] = None

    def _drop_root_if_unused(self, root: Node) -> None:
        if root.lock_count or root.children:
            return
        del self.roots[root.scope.key]
        self._unlist_dependencies(root)

    def _list_dependencies(self, node: Node) -> None:
        for dependency in _listed_under(node):
            self.nodes_by_dependency.setdefault(dependency, {})[node] = None

    def _unlist_dependencies(self, node: Node) -> None:
        for dependency in _listed_under(node):
            del self.nodes_by_dependency[dependency][node]
            if not self.nodes_by_dependency[dependency]:
                del self.nodes_by_dependency[dependency]


def _listed_under(node: Node) -> list[Dependency]:
    return [mark.dependency for mark in node.scope.marks] or node.scope.dependencies()


def _set_points(node: Node, points: list[ResumePoint]) -> None:
    node.points = tuple(points)
    for point in points:
        point.node = node
