"""Turns a request's text, messages or ids, with its images, into a `Prompt`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from prefixkv import Adapter, Prompt
from prefixkv._checks import describe
from prefixkv.errors import InvalidTypeError, InvalidValueError
from prefixkv.hf._chat import inline_images, render
from prefixkv.hf._request import Request
from prefixkv.hf._vision import Picture, Tile, Vision


@dataclass(frozen=True)
class Encoded:
    """A request's input, as the manager and the model take it."""

    prompt: Prompt
    tiles: list[Tile]
    positions: NDArray[np.int64] | None  # [3, len(prompt)], for a model whose RoPE positions are not KV positions.


def find_tokenizer(processor: Any) -> Any:
    """The tokenizer in `processor`, which is `None` for no processor or a bare image processor."""
    tokenizer = getattr(processor, "tokenizer", processor)
    if isinstance(tokenizer, PreTrainedTokenizerBase):
        return tokenizer
    if processor is None or hasattr(processor, "preprocess"):
        return None
    raise InvalidTypeError(f"processor must be a tokenizer, a processor or None, not {describe(processor)}")


class Encoder:
    def __init__(self, processor: Any, vision: Vision, config: Any, max_length: int) -> None:
        find_tokenizer(processor)
        self._processor, self._vision = processor, vision
        self._config, self._max_length = config.get_text_config(decoder=True), max_length

    @property
    def tokenizer(self) -> Any:
        """Looked up each time, since the processor's owner can replace it."""
        return find_tokenizer(self._processor)

    def encode(self, request: Request, adapter: Adapter | None) -> Encoded:
        given, images = request.prompt, list(request.images)
        if isinstance(given, Mapping) and "role" in given:
            raise InvalidTypeError("the prompt is one message, and must be a list of them: write Request([message])")
        is_chat = isinstance(given, list | tuple) and len(given) > 0 and isinstance(given[0], Mapping)
        if self.tokenizer is None and (is_chat or isinstance(given, str) or request.stop):
            what = "stop strings need" if request.stop else "text needs"
            raise InvalidValueError(f"{what} a tokenizer: give Engine one as its processor, or use token ids")
        if is_chat and (inline := inline_images(given)):
            if images:
                raise InvalidValueError("images are given both in the messages and as images=: use one of the two")
            images = inline
        if request.continue_final_message and not is_chat:
            raise InvalidValueError("continue_final_message needs chat messages: text and ids are always continued")
        pictures = self._vision.read(images, request.salt)
        if is_chat:
            given = self._encode_chat(request, pictures)
        elif isinstance(given, str):
            given = self._vision.expand(self._tokenize(given, add_special_tokens=True), pictures)
        tokens = Prompt(given.cpu() if isinstance(given, torch.Tensor) else given).tokens
        tiles = self._vision.place(tokens, pictures)
        if len(tokens) > self._max_length:
            raise InvalidValueError(
                f"the prompt has {len(tokens)} tokens, and the model's context is {self._max_length}: shorten it"
            )
        vocab_size = self._config.vocab_size  # Read each time, since `resize_token_embeddings` changes it.
        if tokens[worst := tokens.argmax()] >= vocab_size:
            raise InvalidValueError(
                f"token id {tokens[worst]} at position {worst} is outside the model's vocabulary of {vocab_size}"
            )
        prompt = Prompt(tokens, adapter=adapter, media=[tile.span for tile in tiles], salt=request.salt)
        return Encoded(prompt, tiles, self._vision.positions(tokens, tiles))

    def _encode_chat(self, request: Request, pictures: list[Picture]) -> list[int]:
        messages = list(request.prompt)
        owner = self._processor if getattr(self._processor, "chat_template", None) else self.tokenizer
        text = render(owner, messages, request.continue_final_message)
        tokens = self._tokenize(text, add_special_tokens=False)  # The template writes them itself.
        replies = [message.get("content") for message in messages if message["role"] == "assistant"]
        generated = (token for reply in replies if isinstance(reply, str) for token in self._tokenize(reply, False))
        return self._vision.expand(tokens, pictures, generated)

    def _tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidValueError(f"the prompt has a lone surrogate at character {error.start}") from None
        ids: list[int] = self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        return ids
