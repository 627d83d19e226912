"""A progress bar for a batch that takes long."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

from prefixkv.hf._job import Task

_DELAY_SECONDS = 2.0


@contextmanager
def showing_progress(tasks: list[Task], progress: bool | None) -> Iterator[Callable[[], None]]:
    """Gives a function to call after each step. With `None`, only a terminal gets a bar, for several jobs."""
    jobs = [job for task in tasks for job in task.jobs]
    if not (len(jobs) > 1 and sys.stderr and sys.stderr.isatty() if progress is None else progress):
        yield lambda: None
        return
    delay = 0 if progress else _DELAY_SECONDS
    with tqdm(total=len(jobs), unit="sequence", delay=delay, miniters=0, smoothing=0, leave=bool(progress)) as bar:

        def update() -> None:
            bar.set_postfix_str(f"{sum(len(job.tokens) for job in jobs)} tokens", refresh=False)
            bar.update(sum(job.finish_reason is not None for job in jobs) - bar.n)

        yield update
