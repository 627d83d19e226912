"""Mistral's tokenizers have no chat template. They turn messages straight into tokens, and audio with them."""

from __future__ import annotations

import base64
import io
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prefixkv._extras import require
from prefixkv.errors import InvalidValueError


def writes_chats(tokenizer: Any) -> bool:
    return any(cls.__name__ == "MistralCommonBackend" for cls in type(tokenizer).__mro__)  # Importing it needs more.


def process_audio(processor: Any, clips: list[NDArray[np.float32]], rate: int) -> Any:
    """The processor's output for a chat that holds only these clips."""
    return processor.apply_chat_template([{"role": "user", "content": [_audio_part(clip, rate) for clip in clips]}])


def encode_chat(tokenizer: Any, messages: list[Mapping[str, Any]], options: dict[str, Any]) -> list[int]:
    """The chat's tokens. A moment of silence stands in for each clip, so its run of placeholders is yet to be sized."""

    def replaced(part: Mapping[str, Any]) -> Any:
        if part["type"] not in ("text", "audio"):
            raise InvalidValueError(
                f"a chat with {part['type']} parts needs a chat template: load the processor with mistral_format=False"
            )
        return _audio_part(np.zeros(1600, np.float32), 16000) if part["type"] == "audio" else dict(part)

    chat = [dict(message) for message in messages]
    for message in chat:
        if isinstance(message.get("content"), list | tuple):
            message["content"] = list(map(replaced, message["content"]))
    try:
        return list(tokenizer.apply_chat_template(chat, tokenize=True, return_dict=False, **options))
    except Exception as error:  # mistral-common has exceptions of its own.
        raise InvalidValueError(f"the tokenizer refused the messages: {error}") from error


def _audio_part(samples: NDArray[np.float32], rate: int) -> dict[str, str]:
    require("media", "audio for Mistral's models", "soundfile")
    import soundfile

    soundfile.write(file := io.BytesIO(), samples, rate, "FLOAT", format="WAV")
    return {"type": "audio", "base64": base64.b64encode(file.getvalue()).decode()}
