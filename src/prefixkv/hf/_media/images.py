"""Reads the forms in which images come."""

from __future__ import annotations

import io
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError

from prefixkv._checks import describe
from prefixkv.errors import InvalidTypeError, InvalidValueError


def copy_image(given: Any, name: str) -> Image.Image:
    if isinstance(given, torch.Tensor):
        given = given.detach().cpu()
        given = (given.float() if given.is_floating_point() else given).numpy()
    if isinstance(given, np.ndarray):
        return _read_array(given, name)
    if not isinstance(given, Image.Image):
        raise InvalidTypeError(f"{name} must be a PIL image, an array or a path, not {describe(given)}")
    return _upright(given, name)


def decode_image(content: bytes | Image.Image, name: str) -> Image.Image:
    return _upright(content, name) if isinstance(content, bytes) else content


def _upright(given: bytes | Image.Image, name: str) -> Image.Image:
    """A copy. Cameras store photographs on their side, with a tag that says so."""
    try:
        image = ImageOps.exif_transpose(Image.open(io.BytesIO(given)) if isinstance(given, bytes) else given)
    except UnidentifiedImageError:
        raise InvalidValueError(f"{name} cannot be read: it is in no format of images that Pillow knows") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:  # PIL raises all of these.
        raise InvalidValueError(f"{name} cannot be read: {error}") from error
    if 0 in image.size:
        raise InvalidValueError(f"{name} has no pixels")
    if image.mode.startswith(("I", "F")):  # Processors would clip these to 8 bits.
        return _read_array(np.asarray(image) / 65535 if image.mode.startswith("I;16") else np.asarray(image), name)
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
