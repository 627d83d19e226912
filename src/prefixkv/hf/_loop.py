"""Continuous batching: plans steps, verifies drafts, forks samples, and preempts when the pool is full."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING

from prefixkv import Adapter, BlockManager, CapacityError, Sequence, StateError, Step
from prefixkv.hf._interrupts import Interrupts
from prefixkv.hf._job import Job, Task
from prefixkv.hf._runner import Runner
from prefixkv.hf._speculation import propose
from prefixkv.pool import KVPool

if TYPE_CHECKING:
    from prefixkv.tiers import Tiers

_MAX_SEQUENCES = 256  # In one step. It bounds the logits, and the cost of planning with a long queue.


class Call:
    """The unfinished jobs of one `generate` or `stream`, oldest first, in a queue per adapter.

    PEFT applies one adapter to a row and a step is one row, so the queues take turns.
    """

    def __init__(self, tasks: list[Task], adapters: dict[str, Adapter]) -> None:
        self.tasks, self.adapters = tasks, adapters
        self.queues: dict[str | None, list[Job]] = {}


class Loop:
    """The caller holds interrupts back around every method, and calls `drop` whatever happens."""

    def __init__(
        self, manager: BlockManager, pool: KVPool, tiers: Tiers | None, runner: Runner, budget: int, max_drafts: int
    ) -> None:
        self._manager, self._pool, self._tiers, self._runner = manager, pool, tiers, runner
        self._budget, self._max_drafts = budget, max_drafts
        self._open: dict[Call, list[Sequence]] = {}  # More than one only while streams are paused.

    def start(self, call: Call) -> None:
        sequences = self._open[call] = []
        for task in call.tasks:
            job = task.jobs[0]
            job.sequence = self._manager.open(task.encoded.prompt)
            sequences.append(job.sequence)
            call.queues.setdefault(task.request.adapter, []).append(job)

    def drop(self, call: Call) -> None:
        if call not in self._open:
            return
        for sequence in self._open.pop(call):
            sequence.close()
        # Free them now: Python would swallow a Ctrl-C that came during their finalizers at some later collection.
        for task in call.tasks:
            for job in task.jobs:
                vars(job).pop("sequence", None)
        while self._tiers is not None and self._tiers.pump(wait=True):
            pass  # Until the copies out of the pool end, they hold blocks.

    def drop_all(self) -> None:
        for call in list(self._open):
            self.drop(call)

    def advance(self, call: Call, interrupts: Interrupts) -> list[Job]:
        """Run steps until some jobs have news, and return those."""
        while call.queues:
            news: list[Job] = []
            ran = waiting = False
            for adapter, queue in list(call.queues.items()):
                step = self._step(call, queue, news, interrupts)
                ran |= step is None or bool(step.sequences)
                waiting |= step is not None and bool(step.waiting)
                if not queue:
                    del call.queues[adapter]
            if self._tiers is not None and self._tiers.pump():
                ran = True
            if news:
                return news
            if not ran:
                with interrupts.allowed():
                    pass  # No forward pass has given Ctrl-C its chance.
                self._unblock(call, waiting)
        return []

    def _step(self, call: Call, queue: list[Job], news: list[Job], interrupts: Interrupts) -> Step | None:
        """Returns `None` if a sequence had outgrown the pool, and was dealt with instead."""
        jobs = {job.sequence: job for job in queue[:_MAX_SEQUENCES]}
        try:
            step = self._manager.plan(jobs, max_tokens=self._budget)
        except CapacityError as error:
            news += self._outgrown(jobs[error.sequence])
            queue[:] = [job for job in queue if not job.finish_reason]
            return None
        with step:
            if not step.sequences:
                return step
            ready = [jobs[sequence] for sequence in step.ready]
            rows: list[int] = []
            for job, last in zip(ready, step.logit_rows.tolist()):
                rows += range(last - len(job.drafts), last + 1)
            inputs = [jobs[sequence].task.encoded for sequence in step.sequences]
            logits = self._runner.forward(self._pool, step, inputs, rows, interrupts)
            likeliest, row = logits.argmax(-1).tolist(), 0
            for job in ready:
                num_drafts = len(job.drafts)
                for sample in [job] if job.tokens else job.task.jobs:
                    sample.accept(logits, likeliest, row)
                if num_drafts:  # Inside the step, so that rejected drafts are never published.
                    job.sequence.truncate(job.length - 1)
                row += num_drafts + 1
        for job in ready:
            samples = [job]
            if job.index == 0 and len(job.tokens) == 1:
                samples = self._fork(call, queue, job)
            for sample in samples:
                self._extend(sample)
            news += samples
        queue[:] = [job for job in queue if not job.finish_reason]
        return step

    def _fork(self, call: Call, queue: list[Job], first: Job) -> list[Job]:
        """The prompt is computed: give the task's other samples their sequences."""
        first.task.num_cached = first.sequence.num_cached
        if others := first.task.jobs[1:]:
            for job in others:
                job.sequence = first.sequence.fork()
                self._open[call].append(job.sequence)
            place = queue.index(first) + 1
            queue[place:place] = others
        return first.task.jobs

    def _extend(self, job: Job) -> None:
        if job.finish_reason:
            job.sequence.close()
            return
        job.sequence.append(job.tokens[-1])
        if self._max_drafts and job.may_draft:
            limit = min(self._max_drafts, job.task.max_new_tokens - len(job.tokens) - 1)
            job.drafts = propose(job.sequence.tokens, limit)
            if job.drafts:
                job.sequence.append(job.drafts, draft=True)

    def _outgrown(self, job: Job) -> list[Job]:
        if job.drafts:  # It may still fit without them.
            job.sequence.truncate(job.length)
            job.drafts, job.may_draft = [], False
            return []
        job.sequence.close()
        ended = [job] if job.tokens else job.task.jobs
        for sample in ended:
            sample.finish("capacity")
        warnings.warn(
            f"request {job.task.index} was cut short at {job.length} tokens, which fill the pool: raise num_blocks",
            RuntimeWarning,
            stacklevel=2,
        )
        return ended

    def _unblock(self, call: Call, waiting: bool) -> None:
        """Nothing could run. Wait for a tier, or take the blocks of a paused stream or else of the newest job."""
        if self._tiers is not None and (self._tiers.pump(wait=True) or waiting):  # Saves hold blocks too.
            return
        if waiting:
            raise StateError("a request waits for a step that is open on engine.manager: commit or abort it")
        own = sorted((job for queue in call.queues.values() for job in queue), key=lambda job: job.task.index)
        paused = [sequence for other, sequences in self._open.items() if other is not call for sequence in sequences]
        victim = next((s for s in reversed([job.sequence for job in own] + paused) if s.num_blocks), None)
        if victim is None:
            raise CapacityError("sequences opened directly on engine.manager hold the blocks that a request needs")
        victim.preempt()
