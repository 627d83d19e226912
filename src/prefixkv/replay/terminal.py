"""The progress bar and the table."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from prefixkv.replay._sizes import format_bytes, format_tokens
from prefixkv.replay.sweep import Progress, Report, label


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """On standard error, and only if that is a terminal. `--json` works without rich, and then has no bar."""
    if not sys.stderr.isatty() or find_spec("rich") is None:
        yield lambda what, done, total: None
        return
    from rich import console, progress

    with progress.Progress(console=console.Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=None)
        yield lambda what, done, total: bar.update(task, description=f"{what:28}", completed=done, total=total)


def print_report(report: Report) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    width, curves = report.bytes_per_token, list(report.rows[0].hit_rate)
    table = Table(box=box.SIMPLE_HEAD)
    for heading in ["block", "capacity", *(["memory"] if width else []), *map(label, curves)]:
        table.add_column(heading, justify="right", overflow="fold")
    for row in report.rows:
        capacity = format_tokens(row.capacity) + "*" * bool(row.too_long)
        memory = [format_bytes(row.capacity * width)] if width else []
        rates = [f"{row.hit_rate[curve]:.2%}" for curve in curves]
        table.add_row(
            str(row.block_size), capacity, *memory, *rates, end_section=row.capacity == report.rows[-1].capacity
        )
    console = Console(markup=False, highlight=False, emoji=False)
    totals = f"{report.requests:,} requests, {format_tokens(report.prompt_tokens)} prompt tokens"
    console.print(f"{report.trace}: {totals}", soft_wrap=True)
    console.print(f"Token hit rate, {report.protocol}. Sizes are in tokens.", soft_wrap=True)
    console.print(table)
    console.print("Belady knows the future: it shows what the best eviction could reach.", soft_wrap=True)
    if too_long := max(row.too_long for row in report.rows):
        console.print(f"* Up to {too_long:,} requests do not fit in the pool, and count as misses.", soft_wrap=True)
