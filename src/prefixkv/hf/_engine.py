"""`Engine`: builds the parts, checks requests, and hands them to the loop."""

from __future__ import annotations

import os
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

from prefixkv import BlockManager, EvictionPolicy
from prefixkv.errors import InvalidTypeError, InvalidValueError, StateError
from prefixkv.hf import _checks as check
from prefixkv.hf._encoding import Encoder
from prefixkv.hf._identity import identify, stamp
from prefixkv.hf._interrupts import Interrupts
from prefixkv.hf._job import Task
from prefixkv.hf._loop import Call, Loop
from prefixkv.hf._request import Request
from prefixkv.hf._result import Delta, Result
from prefixkv.hf._runner import Runner
from prefixkv.hf._support import context_length, warn_of_ignored_settings
from prefixkv.hf._turns import Turns
from prefixkv.pool import KVPool

if TYPE_CHECKING:
    from prefixkv.tiers import Tiers

_DEFAULT_BLOCKS = 1024


class Engine:
    """Runs a transformers causal language model on a prefix cache, with continuous batching.

    It runs on the model's device and in its dtype. Between calls the model is exactly as it was, so `model.generate`
    and training still work. Calls from several threads take turns. It closes on leaving a `with`.

    Args:
        model: a transformers model, with or without PEFT adapters.
        processor: its tokenizer or processor. With `None` or a bare image processor, prompts must be token ids.
        num_blocks, memory_bytes: the size of the pool, as at most one of the two. The default is 1024 blocks.
        block_size, prefix_cache, partial_hits, eviction: as for `BlockManager`.
        max_step_tokens: the most tokens in one forward pass. Longer prompts are computed in chunks.
        draft_tokens: above 0, the most tokens that prompt-lookup speculative decoding guesses at a time.
        kv_dtype, backend: as for `KVPool`.
        host_blocks: how many evicted blocks to keep in host memory.
        store: a directory, or a Valkey or Redis URL, that keeps blocks for other processes.

    Raises:
        InvalidTypeError, InvalidValueError: for a bad argument, or a model that it cannot run, with the reason.
    """

    def __init__(
        self,
        model: Any,
        processor: Any = None,
        *,
        num_blocks: int | None = None,
        memory_bytes: int | None = None,
        block_size: int = 16,
        prefix_cache: bool = True,
        partial_hits: bool = False,
        eviction: str | EvictionPolicy = "lru",
        max_step_tokens: int = 2048,
        draft_tokens: int = 0,
        kv_dtype: torch.dtype | None = None,
        backend: str = "auto",
        host_blocks: int = 0,
        store: str | os.PathLike[str] | None = None,
    ) -> None:
        budget = check.integer("max_step_tokens", max_step_tokens, 1)
        max_drafts = min(check.integer("draft_tokens", draft_tokens, 0, 256), budget - 1)
        has_tiers = check.integer("host_blocks", host_blocks, 0) > 0 or store is not None
        check.instance("prefix_cache", prefix_cache, bool)
        if has_tiers and not prefix_cache:
            raise InvalidValueError("host_blocks and store need the prefix cache: drop prefix_cache=False")
        self._runner = runner = Runner(model, processor)
        shape = runner.shape
        self._max_length = context_length(runner.model, shape.windows)
        self._encoder = Encoder(processor, runner.vision, runner.model.config, self._max_length)
        self._pool = pool = KVPool(
            num_layers=len(shape.windows),
            num_query_heads=shape.query_heads,
            num_kv_heads=shape.kv_heads,
            head_dim=shape.head_dim,
            v_head_dim=shape.v_head_dim,
            layer_windows=shape.windows,
            block_size=block_size,
            num_blocks=_DEFAULT_BLOCKS if num_blocks is None and memory_bytes is None else num_blocks,
            memory_bytes=memory_bytes,
            dtype=shape.dtype,
            kv_dtype=kv_dtype,
            device=runner.model.device,
            backend=backend,
        )
        self._caches, self._invalidated = prefix_cache, 0
        self._stamp: object = stamp(runner.survey)
        self._manager = BlockManager(
            pool.num_blocks,
            block_size,
            model=identify(runner.model, runner.survey) if prefix_cache else "",
            windows=pool.windows,
            eviction=eviction,
            partial_hits=partial_hits,
            prefix_cache=prefix_cache,
        )
        pool.warmup()
        self._tiers: Tiers | None = None
        if has_tiers:
            from prefixkv import tiers

            self._tiers = tiers.Tiers(self._manager, pool, host_blocks=host_blocks, store=store)
        self._loop = Loop(self._manager, pool, self._tiers, runner, budget, max_drafts)
        self._turns = Turns()
        self._closed = False

    @property
    def manager(self) -> BlockManager:
        """Its block manager, for `stats`, `explain`, `retain` and `invalidate` between calls."""
        return self._manager

    @property
    def pool(self) -> KVPool:
        """Its KV tensors."""
        return self._pool

    @property
    def tiers(self) -> Tiers | None:
        """Its tiers, if it has `host_blocks` or a `store`."""
        return self._tiers

    @property
    def max_length(self) -> int:
        """The model's context: the most tokens that a prompt may have, and where generation ends."""
        return self._max_length

    def generate(self, requests: Iterable[Request]) -> list[Result]:
        """Run the requests as one batch, and return their results in the same order.

        All are checked before any runs, and an error names the first bad one. After any exception, Ctrl-C
        included, the engine holds no blocks and can be used again.

        Raises:
            InvalidTypeError, InvalidValueError: for a bad prompt, image or adapter name.
            CapacityError: for a prompt that does not fit in the pool.
            StateError: if the engine is closed, or the model has been moved, converted or merged with an adapter.
        """
        requests = _listed(requests)
        with self._turn() as interrupts:
            call = self._admit(requests, interrupts)
            try:
                self._loop.start(call)
                while call.queues:
                    self._loop.advance(call, interrupts)
            finally:
                self._loop.drop(call)
        return [task.result() for task in call.tasks]

    def stream(self, requests: Iterable[Request]) -> Generator[Delta, None, None]:
        """As `generate`, but yield each sample's tokens as they come. The requests are checked at once.

        Closing or dropping the iterator gives its blocks back. While it is paused, other calls can run and take
        them. It raises `StateError` if an adapter that it still needs changes, or the engine is closed, before it ends.
        """
        requests = _listed(requests)
        with self._turn() as interrupts:
            return self._deltas(self._admit(requests, interrupts))

    def refresh_weights(self) -> None:
        """Call this after changing the base model's weights in place, so that their old KV is not reused.

        It reads all the weights to derive a new `manager.model`, and drops the cache if that differs. Adapters
        need no call. Raises `StateError` as `generate` does.
        """
        with self._turn(weights_changed=True):
            pass

    def close(self) -> None:
        """End any paused streams, and flush and close the tiers. Safe twice."""
        with self._turns.take():
            if not self._closed:
                self._closed = True
                self._loop.drop_all()
                self._runner.vision.forget()
                if self._tiers is not None:
                    self._tiers.close()

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Engine of {type(self._runner.model).__name__}: {'closed' if self._closed else self._manager}>"

    @contextmanager
    def _turn(self, *, weights_changed: bool = False) -> Iterator[Interrupts]:
        """Have the manager and the model to ourselves, with the cache in step with the model's weights."""
        runner = self._runner
        with self._turns.take() as interrupts, runner.lock:
            if self._closed:
                raise StateError("the engine is closed: build a new one")
            runner.look()
            now = stamp(runner.survey)
            if weights_changed or now != self._stamp:
                self._stamp = None  # If this is interrupted, the next call starts it again.
                runner.vision.forget()
                with interrupts.allowed():
                    identity = identify(runner.model, runner.survey) if self._caches else ""
                if identity != self._manager.model:
                    self._manager.clear(model=identity)
                self._stamp = now
            yield interrupts

    def _admit(self, requests: list[Request], interrupts: Interrupts) -> Call:
        runner, encoder = self._runner, self._encoder
        invalidated = self._manager.stats().invalidated_blocks
        if invalidated != self._invalidated or not self._caches:  # So that `clear` and `invalidate` cover images too.
            self._invalidated = invalidated
            runner.vision.forget()
        if requests:
            warn_of_ignored_settings(runner.model, stacklevel=3)
        adapters, tasks = {}, []
        for index, request in enumerate(requests):
            with check.blaming(index):
                name = request.adapter
                if name is not None and name not in adapters:
                    adapters[name] = runner.adapters.current(name, runner.survey)
                with interrupts.allowed():
                    encoded = encoder.encode(request, None if name is None else adapters[name])
                self._manager.open(encoded.prompt).close()  # Raises if it can never fit.
                tasks.append(Task(index, request, encoded, runner.model, encoder.tokenizer, self._max_length))
        return Call(tasks, adapters)

    def _deltas(self, call: Call) -> Generator[Delta, None, None]:
        runner, started = self._runner, False
        try:
            while call.queues or not started:
                with self._turn() as interrupts:
                    if not started:
                        started = True
                        self._loop.start(call)
                    # The caller's code has run since the last step. New weights must not write under the old version.
                    for name, adapter in call.adapters.items():
                        if name in call.queues and not runner.adapters.is_current(adapter, runner.survey):
                            raise StateError(f"adapter {name!r} changed during the stream: send the requests again")
                    deltas = [job.delta() for job in self._loop.advance(call, interrupts)]
                yield from deltas
        finally:
            self._turns.soon(lambda: self._loop.drop(call))


def _listed(requests: Iterable[Request]) -> list[Request]:
    if isinstance(requests, str) or not isinstance(requests, Iterable):
        raise InvalidTypeError(f"requests must be a list, as in [Request(prompt)], not {check.describe(requests)}")
    listed = list(requests)
    for index, request in enumerate(listed):
        if not isinstance(request, Request):
            raise InvalidTypeError(f"request {index} must be a Request(prompt), not {check.describe(request)}")
    return listed
