"""The document and questions of the scenes that read."""

from __future__ import annotations

import argparse
from importlib.resources import files
from typing import Any

from prefixkv.cli.demo._files import read_document
from prefixkv.errors import InvalidValueError

_ABOUT_OURS = [
    "Who founded the field station?",
    "What is the name of the supply boat?",
    "How many pairs of puffins nest on the island?",
    "Where does the electricity come from?",
]
_ABOUT_ANY = [
    "What is this text about?",
    "Who is this text written for?",
    "What is the most important fact in this text?",
    "Suggest a title for this text.",
]


class Reading:
    """Reads `--file` at once, so that a bad one is reported before a model loads."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.notes: list[str] = []
        if arguments.file is None:
            self.text = files("prefixkv.cli.demo").joinpath("document.txt").read_text("utf-8").strip()
        else:
            self.text, guess = read_document(arguments.file)
            if guess:
                self.notes.append(
                    f"The file is not UTF-8, and was read as {guess}. If that is wrong, save it as UTF-8."
                )
        self.questions: list[str] = arguments.question or (_ABOUT_OURS if arguments.file is None else _ABOUT_ANY)
        for question in self.questions:
            if not question.strip() or question != question.encode(errors="replace").decode():
                raise InvalidValueError(f"--question {question!r} is empty or not valid text")

    def start(self, tokenizer: Any, limit: int) -> str:
        """The text's first `limit` tokens."""
        head = self.text[: 100 * limit]  # No need to tokenize a whole book.
        tokens = tokenizer.encode(head, add_special_tokens=False, verbose=False)
        return head if len(tokens) <= limit else str(tokenizer.decode(tokens[:limit]))
