"""Gives a step's logits to its jobs: first to score the tokens that are given, then to choose new ones."""

from __future__ import annotations

from copy import copy

from torch import Tensor

from prefixkv.hf._job import Job, Task
from prefixkv.hf._logprobs import find_logprobs
from prefixkv.hf._sampling import choose


def decode(rows: dict[Job, range], logits: Tensor) -> dict[Task, Exception]:
    """`rows` are each job's rows of the logits, from its `first_needed` position on. Returns the tasks that failed."""
    errors: dict[Task, Exception] = {}
    choosing: list[tuple[Job, int]] = []
    for job, own in rows.items():
        try:
            choosing += _score_given(job, own, logits)
        except Exception as error:  # Whatever it is, the other requests must not pay for it.
            errors[job.task] = error
    likeliest = logits.argmax(-1).tolist() if any(job.sampler.is_argmax for job, _ in choosing) else []
    while choosing:  # A job goes on to its next row while its drafts are what the model chose.
        try:
            choosing = _choose_next(choosing, logits, likeliest, errors)
        except Exception as error:  # Their random numbers are spent, so these jobs cannot try again.
            return {job.task: copy(error) for job, _ in choosing} | errors
    return errors


def _score_given(job: Job, rows: range, logits: Tensor) -> list[tuple[Job, int]]:
    """Returns the jobs that must then choose a token, each with its row."""
    task, request = job.task, job.task.request
    if task.prompt_logprobs is not None and request.prompt_logprobs is not None:
        tokens = task.encoded.prompt.tokens[len(task.prompt_logprobs) :][: len(rows)].tolist()
        task.prompt_logprobs += find_logprobs(
            logits, [*rows[: len(tokens)]], tokens, [request.prompt_logprobs] * len(tokens)
        )
        rows = rows[len(tokens) :]
    # All of a task's jobs take their first token from the prompt's last row.
    jobs = [] if not rows else [job] if job.tokens else task.jobs
    if task.samples:
        return [(each, rows[0]) for each in jobs]
    given = [(each, row, token) for each in jobs for row, token in zip(rows, each.given[len(each.tokens) :])]
    found = find_logprobs(
        logits, [row for _, row, _ in given], [token for *_, token in given], [request.logprobs or 0] * len(given)
    )
    for (each, _, token), logprob in zip(given, found):
        each.add(token, logprob)
    return []


def _choose_next(
    choosing: list[tuple[Job, int]], logits: Tensor, likeliest: list[int], errors: dict[Task, Exception]
) -> list[tuple[Job, int]]:
    hard = {job: row for job, row in choosing if not job.sampler.is_argmax}
    drawn = dict(zip(hard, choose([job.sampler for job in hard], logits, list(hard.values()))))
    errors |= {job.task: error for job, error in drawn.items() if isinstance(error, Exception)}
    chosen = [
        (job, row, token)
        for job, row in choosing
        if isinstance(token := drawn[job] if job in drawn else likeliest[row], int)
    ]
    asked = [(job, row, token, top) for job, row, token in chosen if (top := job.task.request.logprobs) is not None]
    jobs, *columns = map(list, zip(*asked)) if asked else ([], [], [], [])
    logprobs = dict(zip(jobs, find_logprobs(logits, *columns)))
    going_on = []
    for job, row, token in chosen:
        try:
            if job.add(token, logprobs.get(job)) and job.task not in errors:
                going_on.append((job, row + 1))
        except Exception as error:
            errors[job.task] = error
    return going_on
