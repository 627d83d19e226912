"""Says how long a hit would be, and why it ends where it does."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from prefixkv.core.cache.matching import PrefixMatch
from prefixkv.core.cache.node import Node
from prefixkv.core.cache.tree import RadixTree
from prefixkv.core.parts import Parts
from prefixkv.core.scheduling.admission import prompt_cost
from prefixkv.core.values.content import Content, Scope

Kind = Literal[
    "complete", "disabled", "in_flight", "window", "atomic", "evicted", "invalidated", "media", "adapter", "version",
    "salt", "tokens", "never_seen", "checkpoint",
]  # fmt: skip
_Finding = tuple[Kind, int, str]

_NUM_NEAREST = 8


@dataclass(frozen=True, slots=True)
class Probe:
    """What `BlockManager.probe` found."""

    num_cached: int
    """The tokens that a request would reuse now."""
    blocks_needed: int
    """How much `held_blocks` would grow. For a prompt that only fits as it releases blocks, its peak need."""
    num_loadable: int = 0
    """With `host=True`, the further tokens that it would reuse after a load from the host tier."""


@dataclass(frozen=True, slots=True)
class Explanation:
    """What `BlockManager.explain` found. Print it for a sentence."""

    num_tokens: int
    """The prompt's length."""
    num_cached: int
    """The tokens that a request would reuse now."""
    kind: Kind
    """The reason as a code, for programs."""
    position: int
    """The position that the reason concerns."""
    reason: str
    """Why the hit ends there, in words."""
    num_loadable: int = 0
    """The further tokens that a request would reuse after a load from the host tier."""

    def __str__(self) -> str:
        more = f"; the host tier has the next {self.num_loadable}" if self.num_loadable else ""
        return f"{self.num_cached} of {self.num_tokens} tokens are cached: {self.reason}{more}"


def explain(parts: Parts, content: Content) -> Explanation:
    match = prompt_cost(parts.tree, content).match
    return Explanation(len(content.tokens), match.num_tokens, *_find_reason(parts, content, match))


def _find_reason(parts: Parts, content: Content, match: PrefixMatch) -> _Finding:
    size = parts.tree.groups.block_size
    column, end = match.num_tokens // size, match.num_equal_columns * size
    if not parts.holders.use_cache:
        return "disabled", 0, "the prefix cache is disabled"
    if match.num_tokens == content.longest_possible_hit(1 if parts.tree.partial_hits else size):
        return "complete", match.num_tokens, "that is all that can be, since the end of a prompt is always computed"
    if any(holder.will_publish(content, (column + 1) * size) for holder in parts.holders.all):
        return "in_flight", match.num_tokens, f"the block at position {column * size} is still being computed or loaded"
    if match.num_tokens < end:
        for span in content.spans:
            if span.atomic and span.start < end < span.end:
                return "atomic", span.start, f"only a part of the atomic span at position {span.start} is cached"
        point = match.node and match.node.point_at(match.num_equal_columns)
        if parts.tree.groups.recurrent and not (point and point.checkpoint):
            return "checkpoint", end, f"the tokens match up to position {end}, but no checkpoint of the state is there"
        return "window", end, f"the tokens match up to position {end}, but the window or chunk before it is gone"
    if cause := parts.evictor.history.recall(content, match.num_equal_columns):
        return cause, end, f"the block at position {end} was {cause}"
    position, other = _divergence(parts.tree, match.node, match.num_equal_columns, content)
    # It has the same token there, so something else differs.
    if other is not None and position < other.tokens_agree_until(content, end + size + content.scope.lookahead):
        if differences := _differences(content.scope.before(position + 1), other.scope.before(position + 1)):
            reason = f"from position {position} on, these tokens are cached under a different {_spell(differences)}"
            return differences[0], position, reason
        return "media", position, f"what is cached has a different image or other media at position {position}"
    if finding := _in_another_scope(parts, content, match.num_equal_columns):
        return finding
    if other is not None and 0 < position < min(len(content.tokens), other.offset + len(other.tokens)):
        return "tokens", position, f"the tokens differ at position {position} from what is cached"
    return "never_seen", position, f"the tokens from position {position} on were never seen, or not lately"


def _divergence(tree: RadixTree, node: Node | None, column: int, content: Content) -> tuple[int, Node | None]:
    """Find the first token at which the closest cached continuation differs, and that continuation."""
    size = tree.groups.block_size
    end, lookahead = min(content.num_tokens, (column + 1) * size), content.scope.lookahead
    candidates = [] if node is None else [node] if column < node.end_column else _likely_children(tree, node, content)

    def closeness(other: Node) -> tuple[int, int, int]:
        num_equal_tokens = other.tokens_agree_until(content, end + lookahead)
        return min(other.agrees_until(content, end) + lookahead, num_equal_tokens), num_equal_tokens, other.end_position

    closest = max(candidates, key=closeness, default=None)
    return column * size if closest is None else closeness(closest)[0], closest


def _likely_children(tree: RadixTree, node: Node, content: Content) -> list[Node]:
    """Of many children, list those that agree longest with `content`, and a few that part from it at media."""
    if len(node.children) <= 2 * _NUM_NEAREST:
        return list(node.children.values())
    start, end = node.end_position, node.end_position + tree.groups.block_size
    nearest = tree.nearest_children(node, content.key(start, end))
    position = max(child.agrees_until(content, end) for child in nearest)
    for key in (content.key(start, end), *content.keys_that_part_at(start, position, end)):
        nearest += tree.nearest_children(node, key, _NUM_NEAREST)
    return list(dict.fromkeys(nearest))


def _in_another_scope(parts: Parts, content: Content, num_equal_columns: int) -> _Finding | None:
    size, best = parts.tree.groups.block_size, None
    unmarked = Content(content.scope.before(0), content.tokens, content.spans)
    candidates = [(each, each.key(0, size)) for each in ((content, unmarked) if content.scope.marks else (content,))]
    for root in parts.tree.roots.values():
        for candidate, first_key in candidates:
            if first_key not in root.children:
                continue
            node, column, _ = parts.tree.walk(root, candidate, (len(content.tokens) - 1) // size)
            differences = _differences(content.scope.before(column * size), node.scope.before(column * size))
            if column > num_equal_columns and differences and (best is None or (-len(differences), column) > best[0]):
                best = (-len(differences), column), differences
    if best is None:
        return None
    (_, column), differences = best
    reason = f"{column * size} of these tokens are cached under a different {_spell(differences)}"
    return differences[0], num_equal_columns * size, reason


def _differences(mine: Scope, theirs: Scope) -> list[Kind]:
    kinds: list[Kind] = []
    if mine.adapter != theirs.adapter:
        kinds.append("adapter")
    elif mine.version != theirs.version:
        kinds.append("version")
    elif mine.mark_of("adapter") != theirs.mark_of("adapter"):
        kinds.append("adapter")
    return kinds if (mine.salt, mine.mark_of("salt")) == (theirs.salt, theirs.mark_of("salt")) else [*kinds, "salt"]


def _spell(differences: list[Kind]) -> str:
    return " and ".join("version of the adapter" if kind == "version" else kind for kind in differences)
