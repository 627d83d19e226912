"""Deals a model's layers into groups of equal size, so that one block id means the same bytes in every group."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from prefixkv._checks import check_int
from prefixkv.errors import InvalidTypeError, InvalidValueError

# Each group costs the manager a block table per step, so a little padding is worth fewer groups.
_MOST_PADDING = 0.1


class Grouping(NamedTuple):
    windows: tuple[int | None, ...]  # of each group
    places: tuple[tuple[int, int], ...]  # each layer's group, and its slot in that group
    slots: int  # layers per group


def group_layers(layer_windows: Sequence[int | None]) -> Grouping:
    if not isinstance(layer_windows, Iterable) or isinstance(layer_windows, str | bytes):
        raise InvalidTypeError(f"layer_windows must list a window or None for each layer, not {layer_windows!r}")
    layers = [None if w is None else check_int(f"layer_windows[{i}]", w, 1) for i, w in enumerate(layer_windows)]
    if not layers:
        raise InvalidValueError("layer_windows is empty: it needs a window or None for each layer")
    counts = Counter(layers)
    # Padding in a full-attention group would be paid for every token of context, so there is none.
    slots = max(
        size
        for size in range(1, max(counts.values()) + 1)
        if counts[None] % size == 0 and sum(-n % size for n in counts.values()) <= _MOST_PADDING * len(layers)
    )
    windows: list[int | None] = []
    places = [(0, 0)] * len(layers)
    for window in sorted(counts, key=lambda w: (w is not None, -(w or 0))):
        for rank, layer in enumerate(i for i, w in enumerate(layers) if w == window):
            places[layer] = len(windows) + rank // slots, rank % slots
        windows += [window] * -(-counts[window] // slots)
    return Grouping(tuple(windows), tuple(places), slots)


def layer_groups(layer_windows: Sequence[int | None]) -> tuple[int | None, ...]:
    """The `windows=` of a `BlockManager` for a model with one window, or `None` for full attention, per layer.

    Every group has room for the same number of layers: the largest that pads no full-attention group and pads the
    model by at most a tenth. Full-attention groups come first, then windows from the longest down. So 22 layers
    with a window of 512 and 4 full ones give `(None, 512, 512, 512, 512, 512, 512)`, with 4 layers a group.

    Raises:
        InvalidTypeError, InvalidValueError: if there are no layers, or a window is not a positive int or `None`.
    """
    return group_layers(layer_windows).windows
