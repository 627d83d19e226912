"""Continuous batching over one queue: plans steps, verifies drafts and forks samples."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from prefixkv import Adapter, BlockManager, CapacityError, Sequence, StateError, Step
from prefixkv.hf._decoding import decode
from prefixkv.hf._interrupts import Interrupts
from prefixkv.hf._job import Caller, Job, Task
from prefixkv.hf._media_rows import BadInputError
from prefixkv.hf._runner import Runner
from prefixkv.hf._speculation import propose
from prefixkv.pool import KVPool

if TYPE_CHECKING:
    from prefixkv.tiers import Tiers

_MAX_RESTARTS = 8  # Without a token between them. Such a request would never end.
_KEEPS_CHANGING = (
    "the model changes before its KV is computed, time after time: keep the same weights and hooks for several steps, "
    "or raise max_step_tokens"
)


class StepLimits(NamedTuple):
    tokens: int
    sequences: int
    drafts: int  # Of one sequence.


class Loop:
    """The engine holds interrupts back around every method."""

    def __init__(
        self, manager: BlockManager, pool: KVPool, tiers: Tiers | None, runner: Runner, limits: StepLimits
    ) -> None:
        self._manager, self._pool, self._tiers, self._runner = manager, pool, tiers, runner
        self._budget, self._max_running, self._max_drafts = limits
        self._queue: dict[Sequence, Job] = {}  # Running or waiting, in order of arrival.
        self._callers: dict[Caller, None] = {}  # Those with unfinished tasks.
        self._adapters: Counter[Adapter | None] = Counter()  # Of the unfinished tasks.

    def add(self, tasks: Iterable[Task]) -> None:
        for task in tasks:
            self._enqueue(task.jobs[0], task.open(self._manager))
            task.caller.unfinished[task.index] = task
            self._callers[task.caller] = None
            self._adapters[task.encoded.prompt.adapter] += 1

    def cancel(self, tasks: Iterable[Task]) -> None:
        for task in list(tasks):
            self._remove(task)
        self._settle()

    def cancel_all(self) -> None:
        self.cancel(self._tasks())

    def restart(self) -> None:
        """The model has changed, so what the running sequences have computed must be computed again."""
        for sequence, job in list(self._queue.items()):
            if job not in job.task.queued:
                continue
            if job.task.is_half_scored:
                self._fail(job.task, StateError("the model changed while its tokens were being scored: send it again"))
            elif sequence.num_blocks or sequence.num_computed:  # A recurrent state takes no blocks.
                sequence.preempt()
                job.num_restarts += 1
                if job.num_restarts == _MAX_RESTARTS:
                    self._fail(job.task, StateError(_KEEPS_CHANGING))
        self._settle()

    def check_adapters(self) -> None:
        """Fail the tasks whose adapter has changed: new weights must not write under the old version."""
        for adapter in list(self._adapters):
            if adapter is not None and not self._runner.adapters.is_current(adapter, self._runner.survey):
                for task in self._tasks():
                    if task.encoded.prompt.adapter == adapter:
                        self._fail(task, StateError(f"adapter {adapter.name!r} changed while in use: send it again"))
        self._settle()

    def step(self, interrupts: Interrupts) -> None:
        """Run one step, after waiting for the tiers if it must, or end a request that cannot go on."""
        while self._queue:
            try:
                step = self._plan()
            except CapacityError as error:
                self._outgrown(self._queue[error.sequence])
                break
            if step.sequences:
                self._run(step, interrupts)
            num_transfers = 0 if self._tiers is None else self._tiers.pump(wait=not step.sequences)
            if step.sequences:
                break
            interrupts.deliver()  # No forward pass has given Ctrl-C its chance.
            if not num_transfers and not step.preempted:
                if step.waiting:
                    raise StateError("a request waits for a step that is open on engine.manager: commit or abort it")
                raise CapacityError("sequences opened directly on engine.manager hold the blocks that a request needs")
        self._settle()

    def _plan(self) -> Step:
        """Paused streams go last, where they are the first to be preempted."""
        sequences = list(self._queue)
        num_active = len(sequences)
        if any(caller.is_paused for caller in self._callers):
            sequences.sort(key=lambda sequence: self._queue[sequence].task.caller.is_paused)
            num_active = sum(not job.task.caller.is_paused for job in self._queue.values())
        num_active = min(num_active, self._max_running)
        counts = [self._budget] * num_active + [0] * (len(sequences) - num_active)
        return self._manager.plan(sequences, max_tokens=self._budget, counts=counts, preempt=True)

    def _run(self, step: Step, interrupts: Interrupts) -> None:
        jobs = [self._queue[sequence] for sequence in step.sequences]
        try:
            with step:
                rows, logits = self._forward(step, jobs, interrupts)
                # Inside the step, so that rejected drafts are never published.
                before = {job: (len(job.tokens), bool(job.drafts)) for job in jobs}
                for task, error in decode(rows, logits).items():
                    self._fail(task, error)
                for job, (num_tokens, had_drafts) in before.items():
                    if len(job.tokens) > num_tokens and job in job.task.queued:
                        self._go_on(job, not num_tokens, had_drafts)
        except BadInputError as error:
            self._fail(next(job.task for job in jobs if job.task.encoded is error.encoded), error.cause)
        for caller in self._callers:
            caller.count_step()

    def _forward(self, step: Step, jobs: list[Job], interrupts: Interrupts) -> tuple[dict[Job, range], Tensor]:
        """Each job's rows of the logits, if it needs any, and the logits.

        PEFT applies one adapter to a forward pass, so a step takes a pass for each of its adapters, wherever
        they start.
        """
        places: dict[str | int | None, list[int]] = {}
        for place, job in enumerate(jobs):
            adapter = job.task.encoded.prompt.adapter
            places.setdefault(None if adapter is None else adapter.name, []).append(place)
        layouts = [step.layout] if len(places) == 1 else step.layout.split(places.values())
        rows, logits, total = {}, [], 0
        for layout, part in zip(layouts, ([jobs[place] for place in each] for each in places.values())):
            kept: list[int] = []
            for job, next_row, end in zip(part, layout.query_start[1:].tolist(), layout.seq_lens.tolist()):
                if (count := end - job.first_needed) > 0:
                    rows[job], total = range(total, total + count), total + count
                    kept += range(next_row - count, next_row)
            logits.append(
                self._runner.forward(self._pool, layout, [job.task.encoded for job in part], kept, interrupts)
            )
        return rows, logits[0] if len(logits) == 1 else torch.cat(logits)

    def _go_on(self, job: Job, is_first: bool, had_drafts: bool) -> None:
        """Report the job's new tokens, and bring its sequence in line with them."""
        task = job.task
        samples = task.jobs if is_first else [job]
        if is_first:
            task.num_cached = job.sequence.num_cached
        try:
            for sample in samples:
                task.caller.report(sample)
        except Exception as error:  # Whatever it is, the other requests must not pay for it.
            self._fail(task, error)
            return
        if had_drafts:
            job.sequence.truncate(job.length - 1)
        if len(samples) > 1:
            self._fork(job, samples[1:])
        for sample in samples:
            self._extend(sample)

    def _fork(self, first: Job, others: list[Job]) -> None:
        """The prompt is computed: give the task's other samples their sequences, right behind the first."""
        sequences = list(self._queue)
        for job in others:
            self._enqueue(job, first.sequence.fork())
        for sequence in sequences[sequences.index(first.sequence) + 1 :]:
            self._queue[sequence] = self._queue.pop(sequence)

    def _extend(self, job: Job) -> None:
        if job.finish_reason:
            self._finish(job)
            return
        if job.given:
            if len(job.sequence) < job.length:  # All at once, but for the last, which predicts nothing.
                job.sequence.append(job.given[:-1])
            return
        job.sequence.append(job.tokens[-1])
        if self._max_drafts and job.may_draft:
            limit = min(self._max_drafts, job.task.max_new_tokens - len(job.tokens) - 1)
            job.drafts = propose(job.sequence.tokens, limit)
            if job.drafts:
                job.sequence.append(job.drafts, draft=True)

    def _outgrown(self, job: Job) -> None:
        if job.drafts:  # It may still fit without them.
            job.sequence.truncate(job.length)
            job.drafts, job.may_draft = [], False
            return
        if job.given:
            self._fail(job.task, CapacityError(f"continuation {job.index} does not fit in the pool: raise num_blocks"))
            return
        for sample in [job] if job.tokens else job.task.jobs:
            sample.finish("capacity")
            job.task.caller.report(sample)
        self._finish(job)
        warnings.warn(
            f"request {job.task.index} was cut short at {job.length} tokens, which fill the pool: raise num_blocks",
            RuntimeWarning,
            stacklevel=2,
        )

    def _enqueue(self, job: Job, sequence: Sequence) -> None:
        job.sequence, self._queue[sequence] = sequence, job
        job.task.queued[job] = None

    def _dequeue(self, job: Job) -> None:
        del job.task.queued[job]
        job.sequence.close()
        # Free it now: Python would swallow a Ctrl-C that came during its finalizer at some later collection.
        del self._queue[job.sequence], job.sequence

    def _finish(self, job: Job) -> None:
        self._dequeue(job)
        if not job.task.queued:
            self._remove(job.task)

    def _fail(self, task: Task, error: Exception) -> None:
        self._remove(task)
        task.caller.fail(task, error)

    def _remove(self, task: Task) -> None:
        for job in list(task.queued):
            self._dequeue(job)
        del task.caller.unfinished[task.index]
        if not task.caller.unfinished:
            del self._callers[task.caller]
        self._adapters -= Counter([task.encoded.prompt.adapter])

    def _tasks(self) -> list[Task]:
        return [task for caller in self._callers for task in caller.unfinished.values()]

    def _settle(self) -> None:
        """Copies out of the pool hold blocks until they end, and an idle engine must hold none."""
        while not self._queue and self._tiers is not None and self._tiers.pump(wait=True):
            pass
