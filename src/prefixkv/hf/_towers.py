"""What differs between families of vision models. A tile is what the tower takes for one run of placeholders."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from prefixkv import Media

Pixels = dict[str, Tensor]
"""One tile, as the keyword arguments of `get_image_features`."""


class Tower(ABC):
    def __init__(self, model: Any) -> None:
        self._model = model

    @abstractmethod
    def split(self, processed: Any) -> list[Pixels]:
        """The tiles in the processor's output for one image."""

    @abstractmethod
    def length(self, tile: Pixels) -> int:
        """The number of placeholders that the tile fills."""

    def usual_length(self) -> int | None:
        """That of a tile of the size in the config, if tiles have one size."""
        return None

    def positions(self, tokens: NDArray[np.int32], spans: list[Media], grids: list[Tensor]) -> NDArray[np.int64] | None:
        """The prompt's RoPE positions, `[3, len(tokens)]`, if they are not its KV positions."""
        return None

    def encode(self, tile: Pixels) -> Tensor:
        """`[length, hidden]`: the embeddings that replace the placeholders."""
        inputs = {name: tensor.to(self._model.device) for name, tensor in tile.items()}
        features: Tensor = self._model.get_image_features(**inputs, return_dict=True).pooler_output[0]
        return features


class _Idefics3(Tower):
    """An image is split into squares of a fixed length, followed by a small copy of the whole."""

    def split(self, processed: Any) -> list[Pixels]:
        tensors = {"pixel_values": processed["pixel_values"]}
        if "pixel_attention_mask" in processed:
            tensors["pixel_attention_mask"] = processed["pixel_attention_mask"].bool()
        count = processed["pixel_values"].shape[1]
        return [{name: tensor[:, i : i + 1] for name, tensor in tensors.items()} for i in range(count)]

    def length(self, tile: Pixels) -> int:
        return self._count_tokens(*tile["pixel_values"].shape[-2:])

    def usual_length(self) -> int:
        side = self._model.config.vision_config.image_size
        return self._count_tokens(side, side)

    def _count_tokens(self, height: int, width: int) -> int:
        config = self._model.config
        patch = config.vision_config.patch_size
        return int((height // patch) * (width // patch) // config.scale_factor**2)


class _Qwen2VL(Tower):
    """An image is one tile of any size, and its tokens have a time, a row and a column as their position."""

    def split(self, processed: Any) -> list[Pixels]:
        return [{name: processed[name] for name in ("pixel_values", "image_grid_thw")}]

    def length(self, tile: Pixels) -> int:
        return int(tile["image_grid_thw"].prod() // self._model.config.vision_config.spatial_merge_size**2)

    def positions(self, tokens: NDArray[np.int32], spans: list[Media], grids: list[Tensor]) -> NDArray[np.int64]:
        ids = torch.tensor(tokens, dtype=torch.int64, device="cpu")[None]
        kinds = torch.zeros_like(ids, dtype=torch.int32)
        for span in spans:
            kinds[0, span.start : span.start + span.length] = 1
        index, _ = self._model.model.get_rope_index(ids, mm_token_type_ids=kinds, image_grid_thw=torch.cat(grids))
        return np.asarray(index[:, 0], np.int64)


TOWERS: dict[str, type[Tower]] = {
    "idefics3": _Idefics3,
    "smolvlm": _Idefics3,
    "qwen2_vl": _Qwen2VL,
    "qwen2_5_vl": _Qwen2VL,
}
