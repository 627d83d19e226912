"""A request's media once they are read, and what is remembered of them between requests."""

from __future__ import annotations

from dataclasses import dataclass

from prefixkv import Media
from prefixkv.hf._media.features import Features
from prefixkv.hf._media.lru import Lru
from prefixkv.hf._media.modalities import Modality
from prefixkv.hf._media.processing import Outline
from prefixkv.hf._media.sources import Source, name_all
from prefixkv.hf._media.tiles import Inputs
from prefixkv.hf._nested import tensors_in

_OUTLINES = 1024
_INPUT_BYTES = _FEATURE_BYTES = 128 * 2**20
_TAIL_BYTES = 64 * 2**20


class Memory:
    """What is remembered of recent media. It is keyed by salt too, or timing would tell what another tenant sent."""

    def __init__(self) -> None:
        self.outlines: Lru[Outline] = Lru(_OUTLINES)
        self.inputs: Lru[list[Inputs]] = Lru(_INPUT_BYTES)
        self.lengths: Lru[int] = Lru(_OUTLINES)  # Of tiles that only their encoder could measure.
        self.features: Lru[Features] = Lru(_FEATURE_BYTES)
        # A hit often ends a few rows before a tile does. Those must not cost an encoder run, however large it is.
        self.tails: Lru[Features] = Lru(_TAIL_BYTES)

    def keep(self, key: bytes, outline: Outline, tiles: list[Inputs]) -> Outline:
        self.outlines.put(key, outline, 1)
        self.inputs.put(key, tiles, sum(tensor.nbytes for tensor in tensors_in(tiles)))
        return outline

    def clear(self) -> None:
        for cache in (self.outlines, self.inputs, self.lengths, self.features, self.tails):
            cache.clear()


@dataclass(frozen=True)
class Item:
    """What one call of the processor takes: a source or, if it treats them together, all of a prompt's."""

    modality: Modality
    sources: list[Source]
    nested: bool
    key: bytes
    outline: Outline
    memory: Memory  # As of its arrival, so that it cannot bring back what `Library.forget` has dropped since.

    @property
    def name(self) -> str:
        return name_all(self.sources)


@dataclass(frozen=True)
class Tile:
    """The `index`-th tile of an item, with a span for each of its runs of placeholders in a prompt."""

    item: Item
    index: int
    spans: list[Media]
