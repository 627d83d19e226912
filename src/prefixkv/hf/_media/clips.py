"""Reads the forms in which video and audio come. PyAV decodes their files."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers.video_utils import VideoMetadata

from prefixkv._checks import check_int, check_number, describe
from prefixkv._extras import require
from prefixkv.errors import InvalidTypeError, InvalidValueError
from prefixkv.hf._media.images import copy_image

# A file may be a playlist, from which FFmpeg would go on to open other files and URLs.
_NO_PROTOCOLS = {"protocol_whitelist": "none"}


def copy_video(given: Any, name: str) -> tuple[NDArray[np.uint8], float | None]:
    """Its frames as `[frames, height, width, 3]`, and how many it has a second, if that was given."""
    frames, fps = _split_rate(given)
    if not isinstance(frames, list | tuple) and getattr(frames, "ndim", 0) != 4:
        raise InvalidTypeError(f"{name} must be a path, a list of images or a 4-D array, not {describe(frames)}")
    images = [copy_image(frame, f"frame {at} of {name}").convert("RGB") for at, frame in enumerate(frames)]
    if len({image.size for image in images}) != 1:
        raise InvalidValueError(f"{name} needs at least one frame, and all of one size")
    return np.stack(list(map(np.asarray, images))), None if fps is None else check_number(f"{name}'s frame rate", fps)


def copy_audio(given: Any, name: str) -> tuple[NDArray[np.float32], int | None]:
    """Its samples, and how many it has a second, if that was given."""
    samples, rate = _split_rate(given)
    if isinstance(samples, torch.Tensor):
        samples = (samples.float() if samples.is_floating_point() else samples).numpy(force=True)
    if not isinstance(samples, np.ndarray):
        raise InvalidTypeError(f"{name} must be a path, an array or (array, sampling rate), not {describe(given)}")
    if samples.dtype.kind != "f":
        raise InvalidTypeError(f"{name} must hold floats from -1 to 1, not {samples.dtype}: divide by its full scale")
    if samples.ndim != 1 or not samples.size:
        raise InvalidValueError(f"{name} must be one channel of samples, not {list(samples.shape)}: average them")
    if not np.isfinite(samples).all():
        raise InvalidValueError(f"{name} holds NaN or infinity")
    return samples.astype(np.float32), None if rate is None else check_int(f"{name}'s sampling rate", rate, 1)


def decode_video(content: Any, name: str, video_processor: Any) -> tuple[NDArray[np.uint8], VideoMetadata]:
    """The frames that the processor would sample, and where they come from."""
    if not isinstance(content, bytes):
        frames, fps = content
        metadata = _sampled(video_processor, len(frames), fps, *frames.shape[1:3])
        return frames[metadata.frames_indices], metadata
    with _opened(content, name, "video") as (container, stream):
        # Many files do not state how many frames they have.
        packets = [packet.is_discard for packet in container.demux(stream) if packet.size]
        if (count := packets.count(False)) == 0 or len(packets) < stream.frames - 1:
            raise ValueError(f"it is cut short, after {count} frames")
        fps, size = float(stream.average_rate or stream.guessed_rate), (stream.height, stream.width)
    metadata = _sampled(video_processor, count, fps, *size)
    kept: dict[int, Any] = dict.fromkeys(indices := metadata.frames_indices or [])
    with _opened(content, name, "video") as (container, stream):
        for index, frame in enumerate(container.decode(stream)):
            if index in kept:  # Phones store a film on its side, with a note to turn it.
                kept[index] = np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
        if any(frame is None for frame in kept.values()):
            raise ValueError(f"not all of its {count} frames can be decoded")
        frames = np.stack([kept[index] for index in indices])
    metadata.height, metadata.width = frames.shape[1:3]
    return frames, metadata


def decode_audio(content: Any, name: str, rate: int) -> NDArray[np.float32]:
    """One channel of samples at `rate`."""
    if isinstance(content, bytes):
        with _opened(content, name, "audio") as (container, stream):
            return _resample(container.decode(stream), rate)
    samples: NDArray[np.float32] = content[0]
    if content[1] in (None, rate):
        return samples
    frame = _import_av().AudioFrame.from_ndarray(samples[None], format="fltp", layout="mono")
    frame.sample_rate = content[1]
    return _resample([frame], rate)


def _resample(frames: Iterable[Any], rate: int) -> NDArray[np.float32]:
    resampler = _import_av().AudioResampler("fltp", rate=rate)
    pieces = [piece.to_ndarray().mean(0) for frame in chain(frames, [None]) for piece in resampler.resample(frame)]
    if not pieces:
        raise ValueError("it has no samples")
    return np.concatenate(pieces)


def _split_rate(given: Any) -> tuple[Any, Any]:
    has_rate = isinstance(given, tuple) and len(given) == 2 and isinstance(given[1], int | float | np.number)
    return given if has_rate else (given, None)


def _sampled(video_processor: Any, count: int, fps: float | None, height: int, width: int) -> VideoMetadata:
    metadata = VideoMetadata(count, fps, width, height, duration=fps and count / fps)
    indices = video_processor.sample_frames(metadata=metadata) if video_processor.do_sample_frames else range(count)
    metadata.frames_indices = list(map(int, indices))
    return metadata


@contextmanager
def _opened(data: bytes, name: str, kind: str) -> Iterator[tuple[Any, Any]]:
    """The file's container, and its main stream of that kind."""
    av = _import_av()
    try:
        with av.open(io.BytesIO(data), container_options=_NO_PROTOCOLS, metadata_errors="replace") as container:
            if (stream := container.streams.best(kind)) is None:
                raise ValueError(f"it has no {kind}")
            yield container, stream
    except (av.FFmpegError, ValueError) as error:
        raise InvalidValueError(f"{name} cannot be read: {getattr(error, 'strerror', error)}") from error


def _import_av() -> Any:
    require("media", "decoding video and audio", "av")
    import av

    return av
