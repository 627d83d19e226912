"""Says why a hit ends where it does."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from prefixkv.core.cache.matching import Hit
from prefixkv.core.cache.run import Run
from prefixkv.core.parts import Parts
from prefixkv.core.scheduling.admission import quote_prompt
from prefixkv.core.values.content import Content, Scope

Kind = Literal[
    "complete", "disabled", "in_flight", "window", "atomic", "evicted", "invalidated", "media", "adapter", "version",
    "salt", "tokens", "never_seen",
]  # fmt: skip
_Finding = tuple[Kind, int, str]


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

    def __str__(self) -> str:
        return f"{self.num_cached} of {self.num_tokens} tokens are cached: {self.reason}"


def explain(parts: Parts, content: Content) -> Explanation:
    hit = quote_prompt(parts.index, content).hit
    return Explanation(len(content.tokens), hit.length, *_find_reason(parts, content, hit))


def _find_reason(parts: Parts, content: Content, hit: Hit) -> _Finding:
    size = parts.geometry.block_size
    column, end = hit.length // size, hit.matched * size
    if not parts.planner.use_cache:
        return "disabled", 0, "the prefix cache is disabled"
    if hit.length == _longest_possible(content, 1 if parts.index.partial_hits else size):
        return "complete", hit.length, "that is all that can be, since the end of a prompt is always computed"
    if _is_on_its_way(parts, content, column):
        return "in_flight", hit.length, f"the block at position {column * size} is still being computed or loaded"
    if hit.length < end:
        for span in content.spans:
            if span.atomic and span.start < end < span.end:
                return "atomic", span.start, f"only a part of the atomic span at position {span.start} is cached"
        return "window", end, f"the tokens match up to position {end}, but the window before it is gone"
    if cause := parts.evictor.history.recall(content, hit.matched):
        return cause, end, f"the block at position {end} was {cause}"
    position, tokens_position, continues = _divergence(hit.run, hit.matched, content, size)
    if position < tokens_position:
        return "media", position, f"what is cached has a different image or other media at position {position}"
    if finding := _in_another_scope(parts, content, hit.matched):
        return finding
    if continues and position:
        return "tokens", position, f"the tokens differ at position {position} from what is cached"
    return "never_seen", position, f"the tokens from position {position} on were never seen, or not lately"


def _longest_possible(content: Content, unit: int) -> int:
    """The hit if all of `content` were cached, in multiples of `unit` tokens."""
    length = (len(content.tokens) - 1) // unit * unit
    for start, end in reversed(content.atomic_ranges()):
        if start < length < end:
            length = start // unit * unit
    return length


def _is_on_its_way(parts: Parts, content: Content, column: int) -> bool:
    """Whether a running sequence, or a load, has this column still ahead of it."""
    end = (column + 1) * parts.geometry.block_size
    return any(
        state.admitted and state.store and state.computed < end <= state.final
        and state.scope == content.scope and state.agrees_until(content, end) == end
        for state in parts.rows.states.values()
    )  # fmt: skip


def _divergence(run: Run | None, column: int, content: Content, size: int) -> tuple[int, int, bool]:
    """Where the closest cached continuation differs, where its tokens do, and whether it goes on from there."""
    end = min(len(content.tokens), (column + 1) * size)
    candidates = [] if run is None else [run] if column < run.end else list(run.children.values())
    results = []
    for other in candidates:
        position = other.agrees_until(content, end)
        continues = position < min(end, other.offset + len(other.tokens))
        results.append((position, other.tokens_agree_until(content, end), continues))
    return max(results, default=(column * size, column * size, False))


def _in_another_scope(parts: Parts, content: Content, matched: int) -> _Finding | None:
    size, best = parts.geometry.block_size, None
    for root in parts.index.roots.values():
        column = parts.index.walk(root, content, (len(content.tokens) - 1) // size)[1]
        differences = _differences(content.scope, root.scope)
        if column > matched and differences and (best is None or (-len(differences), column) > best[0]):
            best = (-len(differences), column), differences
    if best is None:
        return None
    (_, column), differences = best
    what = " and ".join("version of the adapter" if kind == "version" else kind for kind in differences)
    return differences[0], matched * size, f"{column * size} of these tokens are cached under a different {what}"


def _differences(mine: Scope, theirs: Scope) -> list[Kind]:
    kinds: list[Kind] = []
    if mine.adapter != theirs.adapter:
        kinds.append("adapter")
    elif mine.version != theirs.version:
        kinds.append("version")
    return [*kinds, "salt"] if mine.salt != theirs.salt else kinds
