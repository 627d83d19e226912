"""Turns a request's text, messages or ids, with its media, into a `Prompt`."""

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
from prefixkv.hf import _mistral
from prefixkv.hf._activation import invoked
from prefixkv.hf._chat import inline_media, render, template_options
from prefixkv.hf._media.items import Item, Tile
from prefixkv.hf._media.library import Library
from prefixkv.hf._media.modalities import AUDIO, IMAGE, MODALITIES
from prefixkv.hf._media.placing import find_runs
from prefixkv.hf._media.processing import bare_modality
from prefixkv.hf._request import Request

_CONTEXT_TOKENS = 4  # Of a prompt, before a continuation's text.


@dataclass(frozen=True)
class Encoded:
    """A request's input, as the manager and the model take it."""

    prompt: Prompt
    tiles: list[Tile]
    positions: NDArray[np.int64] | None  # See `Library.positions`.


def find_tokenizer(processor: Any) -> Any:
    """The tokenizer in `processor`, which is `None` for no processor or one bare part of it."""
    tokenizer = getattr(processor, "tokenizer", processor)
    if isinstance(tokenizer, PreTrainedTokenizerBase):
        return tokenizer
    if processor is None or bare_modality(processor):
        return None
    raise InvalidTypeError(f"processor must be a tokenizer, a processor or None, not {describe(processor)}")


class Encoder:
    def __init__(self, processor: Any, library: Library, config: Any, max_length: int) -> None:
        find_tokenizer(processor)
        self._processor, self._library = processor, library
        self._config, self._max_length = config, max_length

    @property
    def tokenizer(self) -> Any:
        """Looked up each time, since the processor's owner can replace it."""
        return find_tokenizer(self._processor)

    def encode(self, request: Request, adapter: Adapter | None, invocation: list[int]) -> Encoded:
        given = request.prompt
        if isinstance(given, Mapping) and "role" in given:
            raise InvalidTypeError("the prompt is one message, and must be a list of them: write Request([message])")
        is_chat = isinstance(given, list | tuple) and len(given) > 0 and isinstance(given[0], Mapping)
        if is_chat or isinstance(given, str) or request.stop:
            self._require_tokenizer("stop strings need" if request.stop else "text needs")
        for option in ("continue_final_message", "tools", "chat_template_kwargs"):
            if getattr(request, option) and not is_chat:
                raise InvalidValueError(f"{option} needs chat messages: text and ids go to the model as they are")
        items = self._read_media(request, is_chat, nested=is_chat)
        if is_chat:
            given = self._encode_chat(request, items)
        elif isinstance(given, str):
            given = self._encode_text(given, items, [], add_special_tokens=True)
        tokens = _as_tokens(given)
        try:
            tiles = self._library.place(tokens, items)
        except InvalidValueError:
            if len(request.images) < 2 or is_chat or isinstance(request.prompt, str):
                raise
            # The ids may have come from a chat, in which some processors treat images in another way.
            tiles = self._library.place(tokens, self._read_media(request, is_chat, nested=True))
        spans = sorted((span for tile in tiles for span in tile.spans), key=lambda span: span.start)
        if len(tokens) > self._max_length:
            raise InvalidValueError(
                f"the prompt has {len(tokens)} tokens, and the model's context is {self._max_length}: shorten it"
            )
        text = tokens.copy() if spans else tokens
        for span in spans:  # A placeholder may lie outside the vocabulary.
            text[span.start : span.start + span.length] = 0
        self._check_vocabulary(text)
        adapter = invoked(adapter, invocation, tokens)
        prompt = Prompt(tokens, adapter=adapter, media=spans, salt=request.salt, salt_start=request.salt_start)
        return Encoded(prompt, tiles, self._library.positions(tokens, tiles))

    def encode_continuations(self, prompt: Prompt, continuations: list[Any]) -> list[list[int]]:
        encoded = []
        for index, given in enumerate(continuations):
            try:
                encoded.append(self._encode_continuation(prompt, given))
            except (InvalidTypeError, InvalidValueError) as error:
                raise type(error)(f"continuation {index}: {error}") from None
        return encoded

    def _encode_continuation(self, prompt: Prompt, given: Any) -> list[int]:
        if isinstance(given, str):
            self._require_tokenizer("text needs")
            given = self._tokenize_behind(self.tokenizer.decode(prompt.tokens[-_CONTEXT_TOKENS:].tolist()), given)
        if isinstance(given, list | tuple) and not given:
            raise InvalidValueError("it has no tokens")
        tokens = _as_tokens(given)
        self._check_vocabulary(tokens)
        if len(prompt) + len(tokens) > self._max_length + 1:  # The last token is scored but never computed.
            raise InvalidValueError(f"its {len(tokens)} tokens go past the model's context of {self._max_length}")
        ids: list[int] = tokens.tolist()
        return ids

    def _read_media(self, request: Request, is_chat: bool, nested: bool) -> list[Item]:
        inline, items = inline_media(request.prompt) if is_chat else {}, []
        for modality in MODALITIES:
            given = getattr(request, modality.argument)
            if given and inline.get(modality):
                argument = modality.argument
                raise InvalidValueError(
                    f"{argument} are given both in the messages and as {argument}=: use one of the two"
                )
            if modality in inline and not given and not inline[modality]:  # A template may drop such a part.
                raise InvalidValueError(
                    f"the messages have {modality.name} placeholders and nothing to fill them: add {modality.argument}="
                )
            items += self._library.read(modality, given or inline.get(modality, []), request.salt, nested)
            if given or modality in inline:
                self._library.processor.check_chat_options(modality, request.chat_template_kwargs)
        return items

    def _encode_chat(self, request: Request, items: list[Item]) -> list[int]:
        messages, options = list(request.prompt), template_options(request)
        if _mistral.writes_chats(self.tokenizer):
            return self._size_runs(_mistral.encode_chat(self.tokenizer, messages, options), items)
        owner = self._processor if getattr(self._processor, "chat_template", None) else self.tokenizer
        replies = [message.get("content") for message in messages if message["role"] == "assistant"]
        text, bos = render(owner, messages, options), self.tokenizer.bos_token
        # A tokenizer's template writes the special tokens itself. A processor's may leave them to the tokenizer.
        lacks_them = owner is not self.tokenizer and not (bos and text.startswith(bos))
        return self._encode_text(text, items, replies, add_special_tokens=lacks_them and self._adds_special_tokens())

    def _encode_text(self, text: str, items: list[Item], replies: list[Any], add_special_tokens: bool) -> list[int]:
        """`replies` are the model's own in it. Where no media are given, their markers are text."""
        processor, replacements = self._library.processor, {}
        for modality in MODALITIES:
            own = [item for item in items if item.modality is modality]
            marker, count = processor.marker(modality), sum(len(item.sources) for item in own)
            if marker is None and modality is IMAGE and (token := IMAGE.placeholder(self._config)) is not None:
                marker = self.tokenizer.decode([token]) if 0 <= token < len(self.tokenizer) else None
            found = text.count(marker) if marker else 0
            if own:
                replacements[modality] = [each for item in own for each in item.outline.replacements]
                if len(replacements[modality]) != count:
                    raise InvalidValueError(
                        f"this processor does not tell how it expands {modality.name} placeholders: pass its input_ids"
                    )
            elif not marker or found <= sum(reply.count(marker) for reply in replies if isinstance(reply, str)):
                continue
            if found != count:
                raise InvalidValueError(
                    f"the prompt has {found} {modality.name} placeholders for {count} {modality.argument}"
                )
        if replacements:
            text = processor.expand(text, replacements)
            add_special_tokens &= self._adds_special_tokens()
        return self._tokenize(text, add_special_tokens)

    def _adds_special_tokens(self) -> bool:
        return bool(getattr(self._processor, "text_kwargs", {}).get("add_special_tokens", True))

    def _size_runs(self, tokens: list[int], items: list[Item]) -> list[int]:
        runs = find_runs(np.array(tokens), AUDIO.placeholder(self._config))
        lengths = [length for item in items for tile in item.outline.runs or () for length in tile]
        if len(runs) != len(lengths):
            raise InvalidValueError(f"the prompt has {len(runs)} audio placeholders for {len(lengths)} clips")
        for (start, old), new in reversed(list(zip(runs, lengths))):
            tokens[start : start + old] = [tokens[start]] * new
        return tokens

    def _check_vocabulary(self, tokens: NDArray[np.int32]) -> None:
        # Read each time, since `resize_token_embeddings` changes it.
        vocab_size = self._config.get_text_config(decoder=True).vocab_size
        if tokens[worst := tokens.argmax()] >= vocab_size:
            raise InvalidValueError(
                f"token id {tokens[worst]} at position {worst} is outside the model's vocabulary of {vocab_size}"
            )

    def _require_tokenizer(self, what_needs: str) -> None:
        if self.tokenizer is None:
            raise InvalidValueError(f"{what_needs} a tokenizer: give Engine one as its processor, or use token ids")

    def _tokenize_behind(self, context: str, text: str) -> list[int]:
        """Some tokenizers put a space before a text of its own. So it goes behind a context that it does not join."""
        for start in (context, "\n", "0"):
            before, whole = self._tokenize(start, False), self._tokenize(start + text, False)
            if whole[: len(before)] == before:
                return whole[len(before) :]
        raise InvalidValueError("it cannot be tokenized apart from what comes before it: pass token ids")

    def _tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidValueError(f"the prompt has a lone surrogate at character {error.start}") from None
        ids: list[int] = self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        return ids


def _as_tokens(given: Any) -> NDArray[np.int32]:
    return Prompt(given.cpu() if isinstance(given, torch.Tensor) else given).tokens
