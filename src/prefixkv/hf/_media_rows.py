"""What media change in one forward pass: some rows' features, their positions, and how far they see."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prefixkv import Layout
from prefixkv.hf._encoding import Encoded
from prefixkv.hf._media.features import Features
from prefixkv.hf._media.library import Library


class BadInputError(Exception):
    """One request's input has failed a forward pass, and the others could go on without it."""

    def __init__(self, encoded: Encoded, cause: Exception) -> None:
        self.encoded, self.cause = encoded, cause


class MediaRows:
    """`inputs` are those of the layout's sequences. It runs the encoder for tiles that the library does not know.

    Attributes:
        features: each with its first row, in order.
        positions: `[axes, rows]`, if any prompt has RoPE positions that are not its KV positions.
        visible_until: the bound of each row, if any lies in an atomic span.
    """

    def __init__(self, library: Library, layout: Layout, inputs: list[Encoded]) -> None:
        self.features: list[tuple[int, Features]] = []
        self.positions: NDArray[Any] | None = None
        self.visible_until: NDArray[np.int32] | None = None
        self._library, self._layout = library, layout
        for encoded, row, start, end in self._with_media(inputs):
            if start < len(encoded.prompt):
                self._add_features(encoded, row - start, start, end)
            if encoded.positions is not None:
                self._add_positions(encoded.positions, row, start, end)
        self.features.sort(key=lambda part: part[0])

    def _with_media(self, inputs: list[Encoded]) -> Iterator[tuple[Encoded, int, int, int]]:
        """Each with its first row, and the positions that it computes."""
        for place, encoded in enumerate(inputs):
            if encoded.tiles:
                (row, next_row), end = (
                    self._layout.query_start[place : place + 2].tolist(),
                    self._layout.seq_lens[place],
                )
                yield encoded, row, int(end) - (next_row - row), int(end)

    def _add_features(self, encoded: Encoded, shift: int, start: int, end: int) -> None:
        for tile in encoded.tiles:
            features = None  # From the next of the tile's placeholders on.
            for span in tile.spans:
                low, high = max(start, span.start), min(end, span.start + span.length)
                if low >= high:
                    continue
                if features is None:
                    first = sum(min(each.length, low - each.start) for each in tile.spans if each.start < low)
                    try:
                        features = self._library.features(tile, encoded.prompt, first)
                    except Exception as error:
                        raise BadInputError(encoded, error) from error
                self.features.append((shift + low, features[: high - low]))
                features = features[high - low :]
                if span.atomic:
                    if self.visible_until is None:
                        self.visible_until = self._layout.positions.astype(np.int32) + 1
                    self.visible_until[shift + low : shift + high] = high

    def _add_positions(self, known: NDArray[np.int64], row: int, start: int, end: int) -> None:
        if self.positions is None:
            self.positions = np.tile(self._layout.positions, (len(known), 1))
        at = np.arange(start, end)
        nearest = np.minimum(at, known.shape[1] - 1)
        self.positions[:, row : row + end - start] = known[:, nearest] + at - nearest
