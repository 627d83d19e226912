"""`digest`: a content hash for images, tensors and adapter weights."""

from __future__ import annotations

import hashlib
import struct
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from prefixkv._checks import describe
from prefixkv.errors import InvalidTypeError, InvalidValueError

_MAX_DEPTH = 64
_EXIF_ORIENTATION = 0x0112


def digest(*parts: object) -> bytes:
    """Return the 32-byte SHA-256 of `parts`.

    Takes `None`, bytes, str, numbers, numpy arrays, tensors on any device, PIL images, and lists, tuples and
    dicts of these. Type, shape, dtype, image mode and palette count; memory layout, device and dict order do not.

    Raises `InvalidTypeError` for any other type, and `InvalidValueError` for nesting deeper than 64.
    """
    return _digest(parts, 0)


def encode_scalar(value: str | bytes | int | None) -> bytes:
    """Tagged and length-prefixed, so that no two lists of values join to the same bytes."""
    if value is None:
        return b"n"
    if isinstance(value, int):
        tag, data = b"i", value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
    elif isinstance(value, str):
        tag, data = b"s", value.encode("utf-8", "surrogatepass")
    else:
        tag, data = b"b", value
    return tag + len(data).to_bytes(8, "little") + data


def _digest(value: object, depth: int) -> bytes:
    sha = hashlib.sha256()
    for piece in _encode(value, depth):
        sha.update(piece)
    return sha.digest()


def _encode(value: Any, depth: int) -> Iterator[Any]:
    if depth > _MAX_DEPTH:
        raise InvalidValueError(f"digest takes at most {_MAX_DEPTH} levels of nesting; does a container hold itself?")
    # A value can only be a tensor or an image if its library is loaded already.
    torch, pil, masked = map(sys.modules.get, ("torch", "PIL.Image", "numpy.ma"))
    if isinstance(value, memoryview) and (value.ndim, value.format) != (1, "B"):
        value = np.asarray(value)  # It has a shape or a dtype, which its bytes alone would lose.
    if isinstance(value, (np.ndarray, np.generic)):
        if masked is not None and masked.isMaskedArray(value):
            raise InvalidTypeError("digest cannot read a masked array: pass its .data and its .mask")
        if value.dtype.hasobject or value.dtype.names:
            raise InvalidTypeError(f"digest cannot read an array of dtype {value.dtype}: pass its contents as a list")
        dtype = value.dtype.newbyteorder("<")
        yield b"A" + _digest((dtype.str, dtype.name, value.shape), 0)
        yield np.ascontiguousarray(value, dtype).reshape(-1).view(np.uint8)
    elif isinstance(value, bool):
        yield b"T" if value else b"F"
    elif value is None or isinstance(value, (str, bytes, int)):
        yield encode_scalar(value)
    elif isinstance(value, (bytearray, memoryview)):
        yield encode_scalar(bytes(value))
    elif isinstance(value, float):
        yield b"f" + struct.pack("<d", value)
    elif isinstance(value, complex):
        yield b"c" + struct.pack("<dd", value.real, value.imag)
    elif isinstance(value, (list, tuple)):
        yield (b"L" if isinstance(value, list) else b"U") + encode_scalar(len(value))
        for item in value:
            yield from _encode(item, depth + 1)
    elif isinstance(value, Mapping):
        yield b"D" + encode_scalar(len(value))
        yield from sorted(_digest(item, depth) for item in value.items())
    elif torch is not None and isinstance(value, torch.Tensor):
        if value.is_meta or value.is_quantized or value.layout != torch.strided:
            raise InvalidTypeError("digest needs a dense tensor with data, not a meta, sparse or quantized one")
        yield b"X" + _digest((str(value.dtype), tuple(value.shape)), 0)
        flat = value.detach().cpu().resolve_conj().resolve_neg().contiguous()
        # as_strided, because a contiguous tensor of one element may still report any stride.
        yield flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy()
    elif pil is not None and isinstance(value, pil.Image):
        pixels = value.tobytes()
        palette = value.palette and (value.palette.mode, value.getpalette(None))
        display = (value.info.get("transparency"), value.getexif().get(_EXIF_ORIENTATION))
        yield b"I" + _digest((value.mode, value.size, palette, display, pixels), 0)
    else:
        raise InvalidTypeError(
            f"digest takes bytes, str, numbers, arrays, tensors, PIL images, lists and dicts, not {describe(value)}"
        )
