"""Packs a model's layers into groups that each fill a block, so that all groups can draw on one set of blocks."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from prefixkv._checks import check_int
from prefixkv.core.cache.kinds import Full, GroupKind, Kinds, as_windows, kind_of
from prefixkv.errors import InvalidTypeError, InvalidValueError

# Each group costs the manager a block table per step, so a little padding is worth fewer groups.
_MOST_PADDING = 0.1


class Grouping(NamedTuple):
    kinds: Kinds  # of each group
    unused: tuple[int, ...]  # bytes in a block of each group
    places: dict[int, tuple[int, int]]  # each layer's group, and the offset of its page in a block
    block_bytes: int


def _fill(page_sizes: Counter[int], block_bytes: int) -> Iterator[dict[int, int]]:
    """Fill one block after another, larger pages first. Gives the number of pages of each size in each."""
    left = dict(sorted(page_sizes.items(), reverse=True))
    while any(left.values()):
        room, taken = block_bytes, {}
        for size in left:
            taken[size] = min(left[size], room // size)
            left[size] -= taken[size]
            room -= taken[size] * size
        yield taken


def _choose_block_bytes(by_kind: Mapping[GroupKind, Counter[int]]) -> int:
    needed = {kind: sum(sizes.elements()) for kind, sizes in by_kind.items()}

    def cost(block_bytes: int) -> tuple[float, int, int]:
        unused = {
            kind: block_bytes * len(list(_fill(sizes, block_bytes))) - needed[kind] for kind, sizes in by_kind.items()
        }
        # Padding in a full-attention group is paid for every token of context.
        return max(sum(unused.values()), _MOST_PADDING * sum(needed.values())), unused.get(Full(), 0), -block_bytes

    candidates: set[int] = set()
    for kind, sizes in by_kind.items():
        candidates.update(accumulate(sorted(sizes.elements(), reverse=True)))
        candidates.update(multiple for size in sizes for multiple in range(size, needed[kind] + 1, size))
    largest_page = max(max(sizes) for sizes in by_kind.values())
    return min((size for size in candidates if size >= largest_page), key=cost)


def group_layers(pages: Mapping[int, tuple[GroupKind, int]]) -> Grouping:
    """`pages` has the kind of each layer that has one, and its size in bytes."""
    layers: dict[GroupKind, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for layer, (kind, size) in pages.items():
        layers[kind][size].append(layer)
    order = sorted(layers, key=lambda kind: (kind != Full(), -getattr(kind, "size", 0), kind.name))
    by_kind = {kind: Counter({size: len(some) for size, some in layers[kind].items()}) for kind in order}
    block_bytes = _choose_block_bytes(by_kind) if pages else 0
    kinds: list[GroupKind] = []
    unused, places = [], {}
    for kind, sizes in by_kind.items():
        for taken in _fill(sizes, block_bytes):
            offset = 0
            for size in Counter(taken).elements():
                places[layers[kind][size].pop(0)] = len(kinds), offset
                offset += size
            kinds.append(kind)
            unused.append(block_bytes - offset)
    return Grouping(tuple(kinds), tuple(unused), places, block_bytes)


def read_windows(layer_windows: Sequence[int | None]) -> list[int | None]:
    if not isinstance(layer_windows, Iterable) or isinstance(layer_windows, str | bytes):
        raise InvalidTypeError(f"layer_windows must list a window or None for each layer, not {layer_windows!r}")
    windows = [None if w is None else check_int(f"layer_windows[{i}]", w, 1) for i, w in enumerate(layer_windows)]
    if not windows:
        raise InvalidValueError("layer_windows is empty: it needs a window or None for each layer")
    return windows


def layer_groups(layer_windows: Sequence[int | None]) -> tuple[int | None, ...]:
    """The `windows=` of a `BlockManager` for a model with one window, or `None` for full attention, per layer.

    Every group has room for the same number of layers: the largest that pads no full-attention group and pads the
    model by at most a tenth. Full-attention groups come first, then windows from the longest down. So 22 layers
    with a window of 512 and 4 full ones give `(None, 512, 512, 512, 512, 512, 512)`, with 4 layers a group.

    Raises:
        InvalidTypeError, InvalidValueError: if there are no layers, or a window is not a positive int or `None`.
    """
    pages = {layer: (kind_of(window), 1) for layer, window in enumerate(read_windows(layer_windows))}
    return as_windows(group_layers(pages).kinds)
