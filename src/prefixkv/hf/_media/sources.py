"""Takes a request's media as the engine's own, so that the caller may reuse or overwrite theirs."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from prefixkv.errors import InvalidValueError
from prefixkv.hf._media.clips import copy_audio, copy_video
from prefixkv.hf._media.images import copy_image
from prefixkv.hf._media.modalities import AUDIO, IMAGE, VIDEO, Modality

_COPIERS = {IMAGE: copy_image, VIDEO: copy_video, AUDIO: copy_audio}


@dataclass(frozen=True)
class Source:
    name: str
    """How errors refer to it."""
    content: Any = field(repr=False)
    """Pixels or samples, or a file's bytes. Those tell whether it was seen before, with no need to decode it."""


def read_source(modality: Modality, index: int, given: Any) -> Source:
    is_path = isinstance(given, str | os.PathLike)
    path = given if is_path else getattr(given, "filename", None)
    name = f"{modality.name} {index}" + (f" ({os.fspath(path)!r:.200})" if path else "")
    if not is_path:
        return Source(name, _COPIERS[modality](given, name))
    if isinstance(given, str) and given.startswith(("http://", "https://", "data:")):
        raise InvalidValueError(f"{name} is a URL, and the engine fetches nothing: pass its contents or a path to it")
    try:
        return Source(name, Path(os.path.expanduser(given)).read_bytes())
    except (OSError, ValueError) as error:
        raise InvalidValueError(f"{name} cannot be read: {error}") from error


def name_all(sources: list[Source]) -> str:
    return " and ".join(source.name for source in sources)
