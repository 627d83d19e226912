"""Turns images into media spans, and into embeddings only for the tiles that a step computes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from prefixkv import Media, Prompt, digest
from prefixkv.errors import InvalidValueError, StateError
from prefixkv.hf._images import name_image, read_image
from prefixkv.hf._lru import Lru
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


@dataclass(frozen=True)
class Picture:
    name: str
    image: Image.Image
    key: bytes
    outline: Outline


@dataclass(frozen=True)
class Tile:
    """The `index`-th tile of a picture, at its place in a prompt."""

    span: Media
    picture: Picture
    index: int


class Vision:
    """Everything that it remembers is keyed by salt too, or timing would tell one tenant what another had sent."""

    def __init__(self, model: Any, processor: Any) -> None:
        self._model, self._processor = model, processor
        kind = TOWERS.get(model.config.model_type)
        self._tower = None if kind is None else kind(model)
        self._image_processor = getattr(processor, "image_processor", processor)
        self._placeholder: int | None = getattr(model.config, "image_token_id", None)
        self._video: int | None = getattr(model.config, "video_token_id", None)
        self._outlines: Lru[Outline] = Lru(_OUTLINES)
        self._pixels: Lru[list[Pixels]] = Lru(_PIXEL_BYTES)
        # A hit ends on a block boundary, often a few rows before an image does. Those rows must not cost a tower run.
        self._features: Lru[Tensor] = Lru(_FEATURE_BYTES)

    def forget(self) -> None:
        for cache in (self._outlines, self._pixels, self._features):
            cache.clear()

    def read(self, sources: list[Any], salt: str | bytes | None) -> list[Picture]:
        if not sources:
            return []
        if self._tower is None:
            raise InvalidValueError(
                f"images are handled for {', '.join(TOWERS)} models, and this is {self._model.config.model_type}"
            )
        if not hasattr(self._image_processor, "preprocess"):
            raise InvalidValueError("images need the model's processor: give Engine one from AutoProcessor")
        settings = self._image_processor.to_json_string(), getattr(self._processor, "image_seq_len", None)
        pictures = []
        for index, source in enumerate(sources):
            name = name_image(index, source)
            image = read_image(source, name)
            key = digest(image, settings, salt)
            pictures.append(Picture(name, image, key, self._outlines.get(key) or self._process(name, image, key)[0]))
        return pictures

    def expand(self, tokens: list[int], pictures: list[Picture]) -> list[int]:
        """Replace each picture's one placeholder in tokenized text, as the processor does."""
        if not pictures:
            return tokens
        if (found := tokens.count(self._placeholder)) != len(pictures):  # type: ignore[arg-type]
            raise InvalidValueError(f"the prompt has {found} image placeholders for {len(pictures)} images")
        remaining = iter(pictures)
        expanded = []
        for token in tokens:
            expanded += next(remaining).outline.tokens if token == self._placeholder else [token]
        return expanded

    def place(self, tokens: NDArray[np.int32], pictures: list[Picture]) -> list[Tile]:
        """Pair each run of placeholders with its tile. Raises `InvalidValueError` unless they match exactly."""
        if self._video is not None and (tokens == self._video).any():
            raise InvalidValueError("the prompt has video placeholders, and the engine handles only images")
        if self._placeholder is None:
            return []
        edges = np.flatnonzero(np.diff(tokens == self._placeholder, prepend=False, append=False))
        starts, lengths = edges[::2].tolist(), (edges[1::2] - edges[::2]).tolist()
        needed = [length for picture in pictures for length in picture.outline.lengths]
        if lengths != needed:
            raise InvalidValueError(
                f"the prompt's image placeholders (token {self._placeholder}) come in runs of {lengths}, "
                f"and the {len(pictures)} images given need runs of {needed}"
            )
        tiles = [(picture, index) for picture in pictures for index in range(len(picture.outline.lengths))]
        return [
            Tile(Media(start, length, picture.outline.digests[index]), picture, index)
            for start, length, (picture, index) in zip(starts, lengths, tiles)
        ]

    def positions(self, tokens: NDArray[np.int32], pictures: list[Picture]) -> NDArray[np.int64] | None:
        grids = [picture.outline.grid for picture in pictures if picture.outline.grid is not None]
        return self._tower.positions(tokens, grids) if self._tower and pictures else None

    def features(self, tile: Tile, prompt: Prompt) -> Tensor:
        """`[length, hidden]`. The prompt's adapter must be active, since it may adapt the tower."""
        assert self._tower is not None
        picture, key = tile.picture, (tile.span.digest, prompt.adapter, prompt.salt)
        features = self._features.get(key)
        if features is None:
            pixels = self._pixels.get(picture.key)
            if pixels is None:
                outline, pixels = self._process(picture.name, picture.image, picture.key)
                if outline.digests != picture.outline.digests:
                    self.forget()
                    raise StateError(f"the processor changed while {picture.name} was in use: send the request again")
            features = self._tower.encode(pixels[tile.index])
            if len(features) != tile.span.length:
                raise InvalidValueError(
                    f"{picture.name} gives {len(features)} embeddings for {tile.span.length} placeholders: "
                    "is the processor this model's?"
                )
            self._features.put(key, features, features.nbytes)
        return features

    def _process(self, name: str, image: Image.Image, key: bytes) -> tuple[Outline, list[Pixels]]:
        assert self._tower is not None
        try:
            if self._processor is self._image_processor:
                processed = self._processor(images=[image], return_tensors="pt")
            else:
                text = str(self._processor.image_token)
                processed = self._processor(text=text, images=[image], add_special_tokens=False, return_tensors="pt")
            tiles = self._tower.split(processed)
        except (ValueError, TypeError, KeyError, OSError) as error:
            raise InvalidValueError(f"{name} cannot be processed: {error}") from error
        outline = Outline(
            tokens=processed["input_ids"][0].tolist() if "input_ids" in processed else [],
            lengths=[self._tower.length(tile) for tile in tiles],
            digests=[digest(tile) for tile in tiles],
            grid=processed.get("image_grid_thw"),
        )
        self._outlines.put(key, outline, 1)
        self._pixels.put(key, tiles, sum(tensor.nbytes for tile in tiles for tensor in tile.values()))
        return outline, tiles
