"""The kinds of media, and the names that transformers has for each."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Modality:
    name: str
    """As in a message's part, and in `config.image_token_id`."""
    argument: str
    """That of a `Request`, and of a processor's call."""
    preprocessors: tuple[str, ...]
    """The attributes under which a processor may keep the part that reads it."""
    token_type: int
    """Its value in `mm_token_type_ids`."""

    def placeholder(self, config: Any) -> int | None:
        """The token whose rows the model fills with it."""
        token = getattr(config, f"{self.name}_token_id", None)
        return token if isinstance(token, int) else None


IMAGE = Modality("image", "images", ("image_processor",), 1)
VIDEO = Modality("video", "videos", ("video_processor",), 2)
AUDIO = Modality("audio", "audio", ("feature_extractor", "audio_processor"), 3)
MODALITIES = (IMAGE, VIDEO, AUDIO)

TOKEN_TYPE_ARGUMENTS = ("mm_token_type_ids", "token_type_ids")
