"""Turns images into media spans, and into embeddings only for the tiles that a step computes."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from operator import countOf
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from prefixkv import Media, Prompt, digest
from prefixkv.errors import InvalidValueError, StateError
from prefixkv.hf._images import name_image, read_image
from prefixkv.hf._lru import Lru
from prefixkv.hf._patches import find_foreign_methods, same_objects
from prefixkv.hf._towers import TOWERS, Pixels

_OUTLINES = 1024
_PIXEL_BYTES = _FEATURE_BYTES = 128 * 2**20


@dataclass(frozen=True)
class Outline:
    """What a prompt needs to know of a processed image. With it, a hit skips the processor as well as the tower."""

    tokens: list[int]  # What the processor puts in place of the image's placeholder; empty without a tokenizer.
    lengths: list[int]
    digests: list[bytes]
    grid: Tensor | None


class Memory:
    """What is remembered of recent images. It is keyed by salt too, or timing would tell what another tenant sent."""

    def __init__(self) -> None:
        self.outlines: Lru[Outline] = Lru(_OUTLINES)
        self.pixels: Lru[list[Pixels]] = Lru(_PIXEL_BYTES)
        # A hit ends on a block boundary, often a few rows before an image does. Those rows must not cost a tower run.
        self.features: Lru[Tensor] = Lru(_FEATURE_BYTES)


@dataclass(frozen=True)
class Picture:
    name: str
    image: Image.Image
    key: bytes
    outline: Outline
    memory: Memory  # As of its arrival, so that it cannot bring back what `Vision.forget` has dropped since.


@dataclass(frozen=True)
class Tile:
    """The `index`-th tile of a picture, at its place in a prompt."""

    span: Media
    picture: Picture
    index: int


class Vision:
    def __init__(self, model: Any, processor: Any) -> None:
        self._model, self._processor = model, processor
        kind = TOWERS.get(model.config.model_type)
        self._tower = None if kind is None else kind(model)
        self._placeholder: int | None = getattr(model.config, "image_token_id", None)
        self._video: int | None = getattr(model.config, "video_token_id", None)
        self._start: int | None = getattr(model.config, "vision_start_token_id", None)
        self._memory = Memory()
        self._epoch = 0  # Counts `clear`s, after which the tower may be another.
        self._parts: list[Any] = []  # Of the processor that filled the memory.

    def clear(self) -> None:
        """Drop what is remembered, since the model has changed. Queued pictures are remembered again as they run."""
        self._epoch += 1
        for cache in (self._memory.outlines, self._memory.pixels, self._memory.features):
            cache.clear()

    def forget(self) -> None:
        """As `clear`, and nothing of the pictures that have arrived so far outlives their requests."""
        self.clear()
        self._memory = Memory()

    def read(self, sources: list[Any], salt: str | bytes | None) -> list[Picture]:
        if not sources:
            return []
        if self._tower is None:
            raise InvalidValueError(
                f"images are handled for {', '.join(TOWERS)} models, and this is {self._model.config.model_type}"
            )
        settings = self._look_at_processor()
        pictures, memory = [], self._memory
        for index, source in enumerate(sources):
            name = name_image(index, source)
            image = read_image(source, name)
            key = digest(image, settings, salt)
            outline = memory.outlines.get(key) or self._process(name, image, key, memory)[0]
            pictures.append(Picture(name, image, key, outline, memory))
        return pictures

    def expand(self, tokens: list[int], pictures: list[Picture], generated: Iterable[int] = ()) -> list[int]:
        """Replace each picture's one placeholder in tokenized text, as the processor does.

        `generated` are the tokens of the model's own replies in it. With no pictures, their placeholders are text.
        """
        found = countOf(tokens, self._placeholder)
        if not pictures and (not found or found <= countOf(generated, self._placeholder)):
            return tokens
        if found != len(pictures):
            raise InvalidValueError(f"the prompt has {found} image placeholders for {len(pictures)} images")
        remaining = iter(pictures)
        expanded = []
        for token in tokens:
            expanded += next(remaining).outline.tokens if token == self._placeholder else [token]
        return expanded

    def place(self, tokens: NDArray[np.int32], pictures: list[Picture]) -> list[Tile]:
        """Pair the tiles with their runs of placeholders. Raises `InvalidValueError` unless they match exactly.

        A model can generate a placeholder. So a run that does not look like a tile's is ordinary text.
        """
        if any(start == 0 or tokens[start - 1] == self._start for start, _ in _find_runs(tokens, self._video)):
            raise InvalidValueError("the prompt has video placeholders, and the engine handles only images")
        runs = _find_runs(tokens, self._placeholder)
        needed = [length for picture in pictures for length in picture.outline.lengths]
        usual = {*needed, getattr(self._processor, "image_seq_len", None), self._tower and self._tower.usual_length()}
        found = [(at, length) for at, length in runs if length in usual or (at and tokens[at - 1] == self._start)]
        if [length for _, length in found] != needed:
            raise InvalidValueError(
                f"the prompt's image placeholders (token {self._placeholder}) come in runs of "
                f"{[length for _, length in runs]}, and the {len(pictures)} images given need runs of {needed}"
            )
        tiles = [(picture, index) for picture in pictures for index in range(len(picture.outline.lengths))]
        return [
            Tile(Media(start, length, picture.outline.digests[index]), picture, index)
            for (start, length), (picture, index) in zip(found, tiles)
        ]

    def positions(self, tokens: NDArray[np.int32], tiles: list[Tile]) -> NDArray[np.int64] | None:
        grids = [tile.picture.outline.grid for tile in tiles if tile.picture.outline.grid is not None]
        return self._tower.positions(tokens, [tile.span for tile in tiles], grids) if self._tower and tiles else None

    def features(self, tile: Tile, prompt: Prompt) -> Tensor:
        """`[length, hidden]`. The prompt's adapter must be active, since it may adapt the tower."""
        assert self._tower is not None
        picture, memory = tile.picture, tile.picture.memory
        key = tile.span.digest, prompt.adapter, prompt.salt, self._epoch
        features = memory.features.get(key)
        if features is None:
            pixels = memory.pixels.get(picture.key)
            if pixels is None:
                outline, pixels = self._process(picture.name, picture.image, picture.key, memory)
                if outline.digests != picture.outline.digests:
                    self.forget()
                    raise StateError(f"the processor changed while {picture.name} was in use: send the request again")
            features = self._tower.encode(pixels[tile.index])
            if len(features) != tile.span.length:
                raise InvalidValueError(
                    f"{picture.name} gives {len(features)} embeddings for {tile.span.length} placeholders: "
                    "is the processor this model's?"
                )
            memory.features.put(key, features, features.nbytes)
        return features

    def _look_at_processor(self) -> object:
        """Forget what other parts or code have made, and return the processor's settings."""
        processor = self._processor
        image_processor = getattr(processor, "image_processor", processor)
        if not hasattr(image_processor, "preprocess"):
            raise InvalidValueError("images need the model's processor: give Engine one from AutoProcessor")
        parts = [getattr(processor, "tokenizer", None)]
        for part in (processor, image_processor):
            parts += [part, type(part), *filter(callable, vars(part).values()), *find_foreign_methods(type(part))]
        if not same_objects(parts, self._parts):
            self.forget()
            self._parts = parts
        # Not `to_json_string`, which fails on a method that has been replaced.
        return repr(
            [item for part in (processor, image_processor) for item in vars(part).items() if not callable(item[1])]
        )

    def _process(self, name: str, image: Image.Image, key: bytes, memory: Memory) -> tuple[Outline, list[Pixels]]:
        assert self._tower is not None
        try:
            if hasattr(self._processor, "image_processor"):
                text = str(self._processor.image_token)
                processed = self._processor(text=text, images=[image], add_special_tokens=False, return_tensors="pt")
            else:
                processed = self._processor(images=[image], return_tensors="pt")
            tiles = self._tower.split(processed)
        except (ValueError, TypeError, KeyError, OSError) as error:
            raise InvalidValueError(f"{name} cannot be processed: {error}") from error
        outline = Outline(
            tokens=processed["input_ids"][0].tolist() if "input_ids" in processed else [],
            lengths=[self._tower.length(tile) for tile in tiles],
            digests=[digest(tile) for tile in tiles],
            grid=processed.get("image_grid_thw"),
        )
        memory.outlines.put(key, outline, 1)
        memory.pixels.put(key, tiles, sum(tensor.nbytes for tile in tiles for tensor in tile.values()))
        return outline, tiles


def _find_runs(tokens: NDArray[np.int32], token: int | None) -> list[tuple[int, int]]:
    """The start and length of each run of `token`."""
    if token is None:
        return []
    edges = np.flatnonzero(np.diff(tokens == token, prepend=False, append=False))
    return list(zip(edges[::2].tolist(), (edges[1::2] - edges[::2]).tolist()))
