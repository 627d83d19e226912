"""What it costs, in blocks, to let a sequence in."""

from __future__ import annotations

from typing import NamedTuple

from prefixkv.core.cache.geometry import Range
from prefixkv.core.cache.index import Index
from prefixkv.core.cache.matching import Hit, find_hit
from prefixkv.core.values.content import Content


class Quote(NamedTuple):
    hit: Hit
    newly_held: int
    """The blocks of the hit that nothing holds yet."""
    at_once: int
    """How much more would be held with all the rest computed in one chunk."""
    peak: int
    """The same with the smallest chunks, which is less only where windows slide."""


def quote(index: Index, content: Content, limit: int, whole: list[Range], available: int) -> Quote:
    """The best hit, and its cost or a bound on it that fits in `available`."""
    hit, geometry = find_hit(index, content, limit, index.partial_hits), index.geometry
    most = (geometry.columns(len(content.tokens)) + 1) * geometry.groups
    if most <= available and not geometry.windowed:
        return Quote(hit, len(hit.table), most, most)  # No need to count who holds what.
    return _exact_quote(index, content, hit, limit, whole, available)


def quote_prompt(index: Index, prompt: Content) -> Quote:
    """What a new request for `prompt` would be offered now."""
    limit = len(prompt.tokens) - 1
    hit = find_hit(index, prompt, limit, index.partial_hits)
    return _exact_quote(index, prompt, hit, limit, prompt.atomic_ranges(), index.allocator.num_available)


def _exact_quote(index: Index, content: Content, hit: Hit, limit: int, whole: list[Range], available: int) -> Quote:
    """A partial hit needs a block more, so it is given up if only that does not fit."""
    best = _price(index, content, hit, whole)
    if best.peak > available and hit.length % index.geometry.block_size:
        aligned = _price(index, content, find_hit(index, content, limit, False), whole)
        if aligned.peak <= available:
            return aligned
    return best


def _price(index: Index, content: Content, hit: Hit, whole: list[Range]) -> Quote:
    geometry, allocator, length = index.geometry, index.allocator, len(content.tokens)
    groups = geometry.groups
    newly_held = allocator.count_unheld(geometry.present(hit.table)) if hit.length else 0
    at_once = newly_held + (geometry.columns(length) - hit.length // geometry.block_size) * groups
    if not geometry.windowed:
        return Quote(hit, newly_held, at_once, at_once)
    # Window blocks that others hold may not come back when the window slides, so only full groups get a discount.
    peak = geometry.peak(length, whole) + (groups if hit.length % geometry.block_size else 0)
    for group, window in enumerate(geometry.windows):
        if window is None:
            blocks = hit.table[group::groups]
            peak -= len(blocks) - allocator.count_unheld(blocks)
    return Quote(hit, newly_held, at_once, min(at_once, peak))
