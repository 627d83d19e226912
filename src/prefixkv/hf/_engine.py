"""`Engine`: builds the parts, checks requests, and hands them to the loop."""

from __future__ import annotations

import logging
import os
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch

from prefixkv import BlockManager, EvictionPolicy
from prefixkv._checks import check_int, check_type, describe
from prefixkv.errors import InvalidTypeError, InvalidValueError, StateError
from prefixkv.hf._encoding import Encoder
from prefixkv.hf._interrupts import Interrupts
from prefixkv.hf._job import Caller, Task, blaming
from prefixkv.hf._loop import Loop, StepLimits
from prefixkv.hf._manager import EngineManager
from prefixkv.hf._progress import showing_progress
from prefixkv.hf._request import Request
from prefixkv.hf._result import Delta, Result, Score
from prefixkv.hf._runner import Runner
from prefixkv.hf._support import context_length, warn_of_ignored_settings
from prefixkv.hf._turns import Turns
from prefixkv.hf._watch import Identity, Watch
from prefixkv.pool import KVPool

if TYPE_CHECKING:
    from prefixkv.tiers import Tiers

_DEFAULT_BLOCKS, _DEFAULT_CHECKPOINTS = 1024, 16
_DEFAULT_RUNNING = 256  # It bounds a step's logits.
_DEFAULT_STATES = 16  # Each is as large as thousands of tokens of KV.

_logger = logging.getLogger("prefixkv.hf")


class Engine:
    """Runs a transformers causal language model on a prefix cache, with continuous batching.

    All requests share one queue, and are served in order of arrival, whichever call or thread brought them. It runs
    on the model's device and in its dtype. Between calls the model is exactly as it was, so `model.generate` and
    training still work. It closes on leaving a `with`.

    Args:
        model: a transformers model, with or without PEFT adapters.
        processor: its tokenizer or processor. With `None` or one bare part of a processor, prompts must be token ids.
        num_blocks, memory_bytes: the size of the pool, as at most one of the two. The default is 1024 blocks, and
            room for 16 checkpoints if the model has recurrent layers.
        block_size, prefix_cache, partial_hits, eviction: as for `BlockManager`.
        max_step_tokens: the most tokens in one forward pass. Longer prompts are computed in chunks.
        draft_tokens: above 0, the most tokens that prompt-lookup speculative decoding guesses at a time.
        kv_dtype, backend: as for `KVPool`.
        host_blocks: how many evicted blocks to keep in host memory.
        store: a directory, or a Valkey or Redis URL, that keeps blocks for other processes.
        max_running: the most sequences in a step: by default 256, or 16 with recurrent layers, where each has a state.
        expand_latent: store latent attention's K and V for each head, and not the latent.
        store_bytes, queue_bytes, timeout: the store's limits, as for `Tiers`, whose defaults apply.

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
        max_running: int | None = None,
        expand_latent: bool = False,
        store_bytes: int | None = None,
        queue_bytes: int | None = None,
        timeout: float | None = None,
    ) -> None:
        budget = check_int("max_step_tokens", max_step_tokens, 1)
        max_drafts = min(check_int("draft_tokens", draft_tokens, 0, 256), budget - 1)
        has_tiers = check_int("host_blocks", host_blocks, 0) > 0 or store is not None
        check_type("prefix_cache", prefix_cache, bool)
        if has_tiers and not prefix_cache:
            raise InvalidValueError("host_blocks and store need the prefix cache: drop prefix_cache=False")
        given = {"store_bytes": store_bytes, "queue_bytes": queue_bytes, "timeout": timeout}
        limits: dict[str, Any] = {name: limit for name, limit in given.items() if limit is not None}
        if limits and not has_tiers:
            raise InvalidValueError(f"{' and '.join(limits)} would limit tiers, and there are none: give store= too")
        if max_running is not None:
            max_running = check_int("max_running", max_running, 1)
        check_type("expand_latent", expand_latent, bool)
        self._runner = runner = Runner(model, processor, kv_dtype, expand_latent)
        shape = runner.shape.scaled(runner.scales.k, runner.scales.v)
        if shape.states and draft_tokens:
            raise InvalidValueError("a recurrent state cannot go back over a rejected draft: drop draft_tokens")
        max_running = max_running or (_DEFAULT_STATES if shape.states else _DEFAULT_RUNNING)
        self._max_length = context_length(runner.model, shape.has_windows)
        self._encoder = Encoder(processor, runner.library, runner.model.config, self._max_length)
        has_size = num_blocks is not None or memory_bytes is not None
        self._pool = pool = shape.new_pool(
            block_size=block_size,
            num_blocks=num_blocks if has_size else _DEFAULT_BLOCKS,
            checkpoints=0 if has_size else _DEFAULT_CHECKPOINTS,
            memory_bytes=memory_bytes,
            max_running=max_running,
            kv_dtype=kv_dtype,
            device=runner.model.device,
            backend=backend,
        )
        with runner.lock, Interrupts() as interrupts:
            self._watch = Watch(runner, prefix_cache, interrupts)
        self._manager = EngineManager(
            pool.num_blocks,
            block_size,
            model=self._watch.identity.shared,
            groups=pool.groups,
            recurrent=pool.recurrent,
            max_running=max_running if pool.recurrent else None,
            eviction=eviction,
            partial_hits=partial_hits,
            prefix_cache=prefix_cache,
        )
        self._manager.library = runner.library
        pool.warmup()
        self._tiers: Tiers | None = None
        if has_tiers:
            from prefixkv import tiers

            self._tiers = tiers.Tiers(self._manager, pool, host_blocks=host_blocks, store=store, **limits)
        self._loop = Loop(self._manager, pool, self._tiers, runner, StepLimits(budget, max_running, max_drafts))
        self._caches, self._has_store, self._closed = prefix_cache, store is not None, False
        self._turns = Turns()
        self._submitter, self._next_id = Caller(wants_deltas=True), 0
        self._identity = Identity(self._manager.model, None)
        self._adopt(self._watch.identity)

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

    @property
    def num_unfinished(self) -> int:
        """The submitted requests whose last delta `step` has yet to return."""
        with self._turns.take():
            return self._submitter.count_unheard()

    def submit(self, request: Request) -> int:
        """Put a request at the end of the queue, and return its id. `step` runs it. Raises as `generate` does."""
        check_type("request", request, Request)
        with self._turn() as interrupts:
            self._loop.add(self._check(self._submitter, [request], interrupts, first=self._next_id))
            self._next_id += 1
            return self._next_id - 1

    def step(self) -> list[Delta]:
        """Run one step of the queue, and return what the submitted requests have gained since the last call.

        That is nothing while their prompts are being computed, or when none is unfinished. If one request fails, as
        when its adapter changes, its error is raised once, with its id as `.request`, and the others go on. After any
        other exception, Ctrl-C included, all are still in the queue.
        """
        with self._turn() as interrupts:
            if self._submitter.unfinished:
                self._catch_up(interrupts)
            if self._submitter.unfinished:
                self._step(interrupts)
            interrupts.deliver()  # Now, and not once the deltas have been taken.
            return self._submitter.take()

    def cancel(self, id: int) -> None:
        """End a submitted request and give its blocks back. `step` returns no more of it. Safe if it has ended.

        Raises `InvalidValueError` for an id that `submit` did not give.
        """
        id = check_int("id", id, 0, 2**63)
        with self._turns.take():
            if id >= self._next_id:
                raise InvalidValueError(f"no request has the id {id}: pass what submit returned")
            self._submitter.discard(id)
            if id in self._submitter.unfinished:
                self._loop.cancel([self._submitter.unfinished[id]])

    def generate(self, requests: Iterable[Request], *, progress: bool | None = None) -> list[Result]:
        """Put the requests in the queue, run it until they have ended, and return their results in the same order.

        All are checked before any runs, and an error names the first bad one. After any exception, Ctrl-C
        included, they hold no blocks and the engine can be used again. `progress` turns a bar on stderr on or off; by
        default a terminal gets one once a batch has taken two seconds.

        Raises:
            InvalidTypeError, InvalidValueError: for a bad prompt, adapter name or piece of media.
            CapacityError: for a prompt that does not fit in the pool.
            StateError: if the engine is closed, or the model has been moved, converted or merged with an adapter.
        """
        return [task.result() for task in self._run(_listed(requests), None, progress)]

    def score(self, prompt: Any, continuations: Iterable[Any], *, progress: bool | None = None) -> list[Score]:
        """How likely the model finds each continuation of the prompt, which is computed once. Otherwise as `generate`.

        Args:
            prompt: as for a `Request`, or a `Request`, for its media, adapter, salt, chat options and `logprobs`.
            continuations: each is text or token ids. A text brings its own leading space.
        """
        if isinstance(continuations, str) or not isinstance(continuations, Iterable):
            raise InvalidTypeError(f"continuations must be a list of texts or of ids, not {describe(continuations)}")
        request, listed = prompt if isinstance(prompt, Request) else Request(prompt), list(continuations)
        return [score for task in self._run([request] if listed else [], listed, progress) for score in task.scores()]

    def stream(self, requests: Iterable[Request]) -> Generator[Delta, None, None]:
        """As `generate`, but yield each sample's tokens as they come. They are checked at once, and queued when read.

        Closing or dropping the iterator gives its blocks back. While it is not read, other calls take it a few tokens
        further, and can then take its blocks. It raises `StateError` if an adapter that it still needs changes, or
        the engine is closed, before it ends.
        """
        requests, caller = _listed(requests), Caller(wants_deltas=True, can_pause=True)
        with self._turn() as interrupts:
            tasks = self._check(caller, requests, interrupts)
            self._catch_up(interrupts)
            return self._deltas(caller, tasks)

    def refresh_weights(self) -> None:
        """Call this after changing the model in a way that the engine cannot see, so that old KV is not reused.

        That is a part of a weight written through `.data`, the config, a module's plain attribute, or a hook's own
        state. It reads the whole model to derive a new `manager.model`, and drops the cache if that differs, as it
        always does with hooks. Adapters' weights and scalings need no call. Raises `StateError` as `generate` does.
        """
        with self._turn() as interrupts:
            self._catch_up(interrupts, refresh=True)

    def close(self) -> None:
        """End all requests, and flush and close the tiers. Safe twice."""
        with self._turns.take():
            if not self._closed:
                self._closed = True
                self._loop.cancel_all()
                self._submitter = Caller(wants_deltas=True)
                self._runner.library.forget()
                if self._tiers is not None:
                    self._tiers.close()

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Engine of {type(self._runner.model).__name__}: {'closed' if self._closed else self._manager}>"

    @contextmanager
    def _turn(self) -> Iterator[Interrupts]:
        """Have the manager and the model to ourselves."""
        with self._turns.take() as interrupts, self._runner.lock:
            if self._closed:
                raise StateError("the engine is closed: build a new one")
            self._runner.look()
            yield interrupts

    def _catch_up(self, interrupts: Interrupts, *, refresh: bool = False) -> None:
        """Follow what the model's owner has done since the last turn. This comes before any step."""
        self._loop.check_adapters()
        self._watch.check(interrupts, refresh=refresh)
        if self._watch.identity is not self._identity:  # It may still be equal, as after a needless refresh.
            self._adopt(self._watch.identity)

    def _adopt(self, identity: Identity) -> None:
        old = self._identity
        self._runner.library.clear()
        if identity != old:
            if self._caches:
                self._switch_cache(identity)
            self._loop.restart()
        if self._has_store and identity.local and not old.local:
            _logger.warning("the model has hooks or other code of its owner's, so the store is not used for it")
        self._identity = identity

    def _switch_cache(self, identity: Identity) -> None:
        manager, tiers = self._manager, self._tiers
        if manager.model != identity.shared:  # Under the same name, `clear` would empty the store.
            manager._rename(identity.shared)
        if tiers is not None:
            tiers.resume_store() if identity.local is None else tiers.pause_store()
        if identity.local is not None:
            manager._rename(identity.local)

    def _run(self, requests: list[Request], continuations: list[Any] | None, progress: bool | None) -> list[Task]:
        if progress is not None:
            check_type("progress", progress, bool)
        caller = Caller(wants_deltas=False)
        try:
            with ExitStack() as stack:
                with self._turn() as interrupts:
                    tasks = self._check(caller, requests, interrupts, continuations=continuations, stacklevel=4)
                    caller.on_step = stack.enter_context(showing_progress(tasks, progress))
                    self._loop.add(tasks)
                    _, is_over = self._advance(caller, interrupts)
                while not is_over:
                    with self._turn() as interrupts:
                        _, is_over = self._advance(caller, interrupts)
        finally:
            self._leave(caller)
        return tasks

    def _check(
        self,
        caller: Caller,
        requests: list[Request],
        interrupts: Interrupts,
        first: int = 0,
        continuations: list[Any] | None = None,
        stacklevel: int = 3,
    ) -> list[Task]:
        runner, encoder = self._runner, self._encoder
        if not self._caches:
            runner.library.forget()
        if requests and continuations is None:
            warn_of_ignored_settings(runner.model, stacklevel)
        tasks = []
        for index, request in enumerate(requests, first):
            with blaming(index):
                adapter = None if request.adapter is None else runner.adapters.current(request.adapter, runner.survey)
                with interrupts.allowed():
                    encoded = encoder.encode(request, adapter, runner.adapters.invocation(request.adapter))
                    given = continuations and encoder.encode_continuations(encoded.prompt, continuations)
                self._manager.open(encoded.prompt).close()  # Raises if it can never fit.
                model, tokenizer = runner.model, encoder.tokenizer
                tasks.append(Task(caller, index, request, encoded, model, tokenizer, self._max_length, given))
        return tasks

    def _advance(self, caller: Caller, interrupts: Interrupts) -> tuple[list[Delta], bool]:
        """Run steps until `caller` has news or another thread wants a turn. Returns its deltas, and if they end it."""
        self._loop.check_adapters()
        if not caller.has_news:
            self._catch_up(interrupts)
            while caller.unfinished and not caller.has_news:
                self._step(interrupts)
                caller.on_step()
                if self._turns.is_wanted:
                    break
        return caller.take(), not caller.unfinished

    def _step(self, interrupts: Interrupts) -> None:
        try:
            self._loop.step(interrupts)
        finally:
            self._watch.accept_buffers()

    def _deltas(self, caller: Caller, tasks: list[Task]) -> Generator[Delta, None, None]:
        is_over = False
        try:
            while not is_over:
                with self._turn() as interrupts:
                    self._loop.add(tasks)
                    tasks = []
                    deltas, is_over = self._advance(caller, interrupts)
                yield from deltas
        finally:
            self._leave(caller)

    def _leave(self, caller: Caller) -> None:
        if caller.unfinished:
            self._turns.soon(lambda: self._loop.cancel(caller.unfinished.values()))


def _listed(requests: Iterable[Request]) -> list[Request]:
    if isinstance(requests, str) or not isinstance(requests, Iterable):
        raise InvalidTypeError(f"requests must be a list, as in [Request(prompt)], not {describe(requests)}")
    listed = list(requests)
    for index, request in enumerate(listed):
        if not isinstance(request, Request):
            raise InvalidTypeError(f"request {index} must be a Request(prompt), not {describe(request)}")
    return listed
