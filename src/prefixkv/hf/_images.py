"""Reads the forms in which images come."""

from __future__ import annotations

import os
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from prefixkv._checks import describe
from prefixkv.errors import InvalidTypeError, InvalidValueError


def name_image(index: int, source: Any) -> str:
    """How errors refer to it."""
    path = source if isinstance(source, str | os.PathLike) else getattr(source, "filename", None)
    return f"image {index} ({os.fspath(path)!r:.200})" if path else f"image {index}"


def read_image(source: Any, name: str) -> Image.Image:
    """A PIL image that is the engine's own, so that the caller may reuse or overwrite theirs."""
    if isinstance(source, torch.Tensor):
        source = source.detach().cpu()
        source = (source.float() if source.is_floating_point() else source).numpy()
    if isinstance(source, np.ndarray):
        return _read_array(source, name)
    if not isinstance(source, str | os.PathLike | Image.Image):
        raise InvalidTypeError(f"{name} must be a PIL image, an array or a path, not {describe(source)}")
    if isinstance(source, str) and source.startswith(("http://", "https://", "data:")):
        raise InvalidValueError(f"{name} is a URL, and the engine fetches nothing: pass the image or a path to it")
    try:
        with (
            nullcontext(source) if isinstance(source, Image.Image) else Image.open(os.path.expanduser(source)) as given
        ):
            image = ImageOps.exif_transpose(given)  # A copy, and upright: cameras store photographs on their side.
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:  # PIL raises all of these.
        raise InvalidValueError(f"{name} cannot be read: {error}") from error
    if 0 in image.size:
        raise InvalidValueError(f"{name} has no pixels")
    return image


def _read_array(array: Any, name: str) -> Image.Image:
    if array.dtype.kind not in "uif":
        raise InvalidTypeError(f"{name} must hold numbers, not {array.dtype}")
    if array.ndim == 3 and array.shape[2] not in (1, 3, 4) and array.shape[0] in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))):
        raise InvalidValueError(f"{name} must be [height, width] with 1, 3 or 4 channels, not {list(array.shape)}")
    if array.dtype != np.uint8:
        # Processors divide by 255 whatever they get, which turns an image in [0, 1] black.
        if array.dtype.kind == "f" and array.min() >= 0 and array.max() <= 1:
            array = array * 255.0
        if not (array.min() >= 0 and array.max() <= 255):
            raise InvalidValueError(f"{name} must hold values from 0 to 255, or floats from 0 to 1")
        array = np.rint(array)
    return Image.fromarray(np.array(array, np.uint8, order="C"))
