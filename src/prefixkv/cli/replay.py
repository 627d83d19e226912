"""`prefixkv replay`: how much cache does this traffic need, and which policy?"""

from __future__ import annotations

import argparse
import json
import sys
from typing import Any

from prefixkv._extras import require

_DESCRIPTION = """\
Replay a request trace through the block manager, and show the token hit rate for each capacity and policy, beside
Belady's (which knows the future) and that of an unlimited cache."""

_EPILOG = """\
A trace has one JSON object a line, in either form:
  {"timestamp": 0, "input_length": 700, "output_length": 50, "hash_ids": [0, 1]}
  {"tokens": [1, 15, 27], "adapter": "sql", "salt": "tenant-7"}

examples:
  prefixkv replay
  prefixkv replay trace.jsonl.gz --capacity 1M,2M,4M --plot hit-rate.png
  prefixkv replay trace.jsonl --capacity 20GiB,80GiB --model-config config.json --concurrent"""


def add_parser(subparsers: Any) -> None:
    """Add the `replay` command, with `run` as the default that carries it out."""
    parser = subparsers.add_parser(
        "replay",
        help="hit rate against cache size and policy, on a trace",
        description=_DESCRIPTION,
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    many: dict[str, Any] = {"type": _items, "action": "extend", "metavar": "LIST"}
    add("trace", nargs="?", metavar="TRACE", help="JSONL, plain or gzip; - for standard input (default: synthetic)")
    add("--capacity", **many, help="tokens or bytes, such as 500k,2M,20GiB (default: six that suit the trace)")
    add("--policy", **many, help="eviction policies (default: lru,adaptive)")
    add("--block-size", **many, help="the manager's, in tokens (default: the trace's own, or 16 for token ids)")
    add("--trace-block-size", type=int, default=512, metavar="N", help="tokens for each of hash_ids (default: 512)")
    add("--model-config", metavar="PATH", help="a model's config.json or its folder, to turn bytes into tokens")
    add("--concurrent", action="store_true", help="overlap requests: arrive at their timestamps, and decode")
    add("--step-ms", type=float, metavar="MS", help="with --concurrent, the time of one step (default: 30)")
    add("--json", action="store_true", help="print JSON instead of the table")
    add("--plot", metavar="FILE", help="draw hit rate against capacity to a .png, .svg or .pdf")
    parser.set_defaults(run=run)


def _items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",")]


def run(args: argparse.Namespace) -> int:
    """Carry out the command. Every option is checked before the trace is read."""
    if not args.json:
        require("cli", "prefixkv replay", "rich")
    if args.plot is not None:
        require("plot", "prefixkv replay --plot", "matplotlib")

    from prefixkv.replay import plot, read_trace, sweep, terminal
    from prefixkv.replay.synthetic import synthetic_trace

    options = sweep.read_options(
        args.capacity, args.policy, args.block_size, args.model_config, args.concurrent, args.step_ms
    )
    if args.plot is not None:
        plot.check_path(args.plot)
    with terminal.progress_bar() as progress:
        progress("reading", 0, None)
        trace = synthetic_trace() if args.trace is None else read_trace(args.trace, block_size=args.trace_block_size)
        with trace:
            report = sweep.sweep(trace, options, progress)
    if args.json:
        print(json.dumps(report.as_json(), indent=2))
    else:
        terminal.print_report(report)
    if args.plot is not None:
        plot.plot(report, args.plot)
        print(f"wrote {args.plot}", file=sys.stderr)
    return 0
