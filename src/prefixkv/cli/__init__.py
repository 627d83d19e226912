"""The `prefixkv` command. Heavy libraries are imported only by the subcommand that runs."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

from prefixkv import COMPILED, PrefixKVError, __version__
from prefixkv.cli import demo, replay

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command with `argv`, or the process's arguments, and return its exit code.

    The code is 0 for success, 1 for a failed check, 2 for bad arguments or input, 130 after Ctrl-C, and 141 if the
    reader of its output has gone.
    """
    try:
        arguments = _parser().parse_args(argv)
    except SystemExit as stop:  # argparse has printed the help, the version or the mistake
        return int(stop.code or 0)
    try:
        code: int | None = arguments.run(arguments)
        sys.stdout.flush()
    except PrefixKVError as error:
        print("prefixkv: error:", " ".join(str(error).splitlines()), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("prefixkv: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:
        # Python flushes stdout again at exit, and would report the same error there.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return code or 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="prefixkv", description="A prefix-caching KV block manager for LLM engines.")
    parser.add_argument("--version", action="version", version=f"prefixkv {__version__}")
    build = "compiled" if COMPILED else "uncompiled"
    parser.add_argument("--build", action="version", version=build, help="show whether the core is compiled and exit")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    demo.add_parser(subparsers)
    replay.add_parser(subparsers)
    return parser
