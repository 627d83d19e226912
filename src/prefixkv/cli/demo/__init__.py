"""`prefixkv demo`: its arguments. Each scene is a module of this package with a `play` function."""

from __future__ import annotations

import argparse
import sys
from importlib import import_module
from typing import Any

from prefixkv._extras import require
from prefixkv.errors import InvalidValueError

__all__ = ["add_parser"]

_SCENES = {
    "document": "questions about one long document, with the cache off and on (the default)",
    "images": "image A, then B, then A again",
    "adapters": "two LoRA adapters in turn, and one changed under its old name",
    "windows": "reuse and memory with sliding windows",
    "hybrid": "a model with recurrent layers, whose second turn resumes from the first",
    "repeat": "the same request three times: the first hit is not the slowest",
    "load": "requests that arrive over time, into a pool too small for them all",
}


def add_parser(subparsers: Any) -> None:
    """Register the subcommand."""
    parser = subparsers.add_parser(
        "demo",
        help="watch a real model answer from a cached prefix",
        description="Watch a real model answer from a cached prefix. Exits with 1 if the cache changes an answer.",
        epilog="scenes:\n" + "\n".join(f"  {name:<10}{about}" for name, about in _SCENES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("scene", nargs="?", default="document", choices=_SCENES, metavar="SCENE", help="see below")
    parser.add_argument(
        "--model", metavar="NAME", help="a Hugging Face model or a local folder, instead of the scene's own"
    )
    parser.add_argument("--file", metavar="PATH", help="a text file to ask about (document and repeat scenes)")
    parser.add_argument(
        "--question",
        metavar="TEXT",
        action="append",
        help="what to ask; give it once per question (document and repeat scenes)",
    )
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    reads = arguments.scene in ("document", "repeat")
    if not reads and (arguments.file is not None or arguments.question):
        raise InvalidValueError(f"the {arguments.scene} scene takes no --file or --question")
    require("demo", "prefixkv demo", "rich", "transformers", "peft", "PIL", "charset_normalizer")
    from prefixkv.cli.demo._reading import Reading

    inputs = [Reading(arguments)] if reads else []
    print("Importing torch and transformers...", file=sys.stderr, flush=True)
    agree: bool = import_module(f"{__name__}._{arguments.scene}").play(arguments, *inputs)
    return 0 if agree else 1
