"""Turns a growing list of tokens into text that never has to be taken back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any


class Text:
    """The text of one sample, cut before the first of the strings `stops`."""

    def __init__(self, tokenizer: Any, stops: Sequence[str]) -> None:
        self.value = ""
        self.stopped = False
        self._tokenizer, self._stops = tokenizer, stops
        self._context = self._read = self._taken = 0

    def update(self, tokens: list[int], *, final: bool) -> None:
        """Decode what is new in `tokens`, unless it ends inside a character and more will come."""
        if self._tokenizer is None or self.stopped or self._read == len(tokens):
            return
        # How a token is spaced depends on the one before it, so the previous piece is decoded again as context.
        known = self._decode(tokens[self._context : self._read]) if self._read else ""
        piece = self._decode(tokens[self._context :])[len(known) :]
        searched = len(self.value)
        value = self.value + piece
        found = [at for stop in self._stops if (at := value.find(stop, max(0, searched - len(stop)))) >= 0]
        if found:
            self.value, self.stopped = value[: min(found)], True
        elif final or (piece and not piece.endswith("\N{REPLACEMENT CHARACTER}")):
            self.value, self._context, self._read = value, self._read, len(tokens)

    def take(self, *, final: bool) -> str:
        """The text since the last call, less an ending that may turn out to start a stop string."""
        held = 0 if final else max((_overlap(self.value, stop) for stop in self._stops), default=0)
        start, self._taken = self._taken, len(self.value) - held
        return self.value[start : self._taken]

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))


def _overlap(text: str, stop: str) -> int:
    return next((size for size in range(min(len(stop) - 1, len(text)), 0, -1) if text.endswith(stop[:size])), 0)
