"""Cuts a processor's output into tiles: the parts that the model's encoder can take alone.

For most models that is all of it, and only the processor or the encoder knows how many rows it fills. The families
named here can be told from their tensors, so a bare image processor's mismatch is found before the request runs.
"""

from __future__ import annotations

from typing import Any

Inputs = dict[str, Any]
"""Keyword arguments of the model's `forward`."""

_SQUARES = ("idefics3", "smolvlm")  # An image is squares of a fixed length, then a small copy of the whole.
_GRIDS = ("qwen2_vl", "qwen2_5_vl")


def split_image(config: Any, inputs: Inputs) -> list[Inputs]:
    if config.model_type not in _SQUARES:
        return [inputs]
    tensors = {"pixel_values": inputs["pixel_values"]}
    if "pixel_attention_mask" in inputs:
        tensors["pixel_attention_mask"] = inputs["pixel_attention_mask"].bool()
    count = inputs["pixel_values"].shape[1]
    return [{name: tensor[:, i : i + 1] for name, tensor in tensors.items()} for i in range(count)]


def image_length(config: Any, tile: Inputs) -> int | None:
    """The number of placeholders that a tile of one image fills, if its tensors tell."""
    if config.model_type in _SQUARES:
        return _square_length(config, *tile["pixel_values"].shape[-2:])
    if config.model_type in _GRIDS and len(tile["image_grid_thw"]) == 1:
        return int(tile["image_grid_thw"].prod() // config.vision_config.spatial_merge_size**2)
    return None


def usual_image_length(config: Any) -> int | None:
    """That of a tile of the size in the config, if tiles have one size."""
    if config.model_type not in _SQUARES:
        return None
    return _square_length(config, config.vision_config.image_size, config.vision_config.image_size)


def _square_length(config: Any, height: int, width: int) -> int:
    patch = config.vision_config.patch_size
    return int((height // patch) * (width // patch) // config.scale_factor**2)
