"""`BlockManager`: checks the host's arguments, and hands the work to the parts."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, replace
from math import inf
from threading import get_ident
from typing import Any

from prefixkv._checks import check_int, check_name, check_number, check_salt, check_type, describe, is_ordered
from prefixkv.core import invalidation
from prefixkv.core.audit import audit
from prefixkv.core.builder import StepBuilder
from prefixkv.core.cache.groups import Groups
from prefixkv.core.cache.kinds import NEVER, GroupKind, Recurrent, as_windows, read_kinds
from prefixkv.core.cache.listener import EVERYTHING
from prefixkv.core.cache.policy import EvictionPolicy
from prefixkv.core.cache.tree import RadixTree
from prefixkv.core.eviction.choice import choose_policy
from prefixkv.core.eviction.leases import Lease
from prefixkv.core.explain import Explanation, Probe, explain
from prefixkv.core.outside.events import Events
from prefixkv.core.outside.host_mirror import HostMirror
from prefixkv.core.outside.spilling import TierClient
from prefixkv.core.outside.transfers import Transfers
from prefixkv.core.parts import Parts
from prefixkv.core.scheduling.admission import count_still_needed, prompt_cost, sequence_cost
from prefixkv.core.sequence import Sequence, state_of
from prefixkv.core.stats import Stats
from prefixkv.core.step import Step
from prefixkv.core.values.content import Dependency
from prefixkv.core.values.hashing import chain, root_hash
from prefixkv.core.values.prompt import Adapter, Media, Prompt, content_of
from prefixkv.core.values.tokens import TokensLike
from prefixkv.errors import InvalidTypeError, InvalidValueError, StateError

MAX_BLOCKS = 2**27
MAX_BLOCK_SIZE = 2**16
MAX_RUNNING = 2**20
MAX_LOOKAHEAD = 2**16
MAX_COUNT = 2**62


class BlockManager:
    """Decides which block holds which tokens, what is reused and what is evicted. One thread owns it.

    - `num_blocks`, `block_size`: the pool has blocks `0 .. num_blocks - 1`, of `block_size` tokens each.
    - `model`: the identity of the weights. It enters every hash.
    - `groups`: the kind of each layer group, such as `(Full(), Window(4096))`. All draw on the one set of blocks.
    - `windows`: the same in short, as in `(None, 4096)`. Pass only one of the two.
    - `recurrent`: the model also has recurrent layers, or with `groups=()` only those. It needs `max_running`.
    - `max_running`: how many sequences can run at once. Each has an index below it.
    - `eviction`: `"lru"`, `"adaptive"` or an `EvictionPolicy`.
    - `partial_hits`: let a hit run to the exact token, by copying the block in which it ends. With `recurrent`, a hit
      ends at a checkpoint all the same.
    - `prefix_cache`: with `False`, nothing is published or reused.
    - `stable_ids`: a sequence's block ids stay as they were first shown, for workers that only append to their tables.
    - `key_lookahead`: 1 if a position's KV also depends on the next token, as with EAGLE and MTP.
    - `clock`: seconds, read only for the `ttl` of leases.

    Wherever a `Prompt` is taken, bare tokens are too. Bad arguments raise `InvalidTypeError` or
    `InvalidValueError`, and a call that raises has changed nothing.
    """

    def __init__(
        self,
        num_blocks: int,
        block_size: int = 16,
        *,
        model: str = "",
        windows: Iterable[int | None] = (None,),
        eviction: str | EvictionPolicy = "lru",
        partial_hits: bool = False,
        prefix_cache: bool = True,
        clock: Callable[[], float] = time.monotonic,
        groups: Iterable[GroupKind] | None = None,
        recurrent: Recurrent | None = None,
        max_running: int | None = None,
        stable_ids: bool = False,
        key_lookahead: int = 0,
    ) -> None:
        num_blocks = check_int("num_blocks", num_blocks, 1, MAX_BLOCKS)
        block_size = check_int("block_size", block_size, 1, MAX_BLOCK_SIZE)
        max_running = None if max_running is None else check_int("max_running", max_running, 1, MAX_RUNNING)
        if recurrent is not None:
            _check_recurrent(recurrent, num_blocks, max_running)
        kinds = read_kinds(groups, windows, recurrent is not None)
        check_type("model", model, str)
        check_type("partial_hits", partial_hits, bool)
        check_type("prefix_cache", prefix_cache, bool)
        check_type("stable_ids", stable_ids, bool)
        key_lookahead = check_int("key_lookahead", key_lookahead, 0, 1)
        if not callable(clock):
            raise InvalidTypeError(f"clock must be a function that returns seconds, not {describe(clock)}")
        blocks_per_column = len(kinds) or 1
        policy = choose_policy(eviction, recurrent.blocks * block_size // blocks_per_column if recurrent else 0)
        policy.start(num_blocks // blocks_per_column * block_size, block_size)
        self._tree = RadixTree(Groups(block_size, kinds, recurrent), num_blocks, policy, partial_hits and not recurrent)
        self._parts = Parts(
            model,
            self._tree,
            clock,
            max_running,
            use_cache=prefix_cache,
            stable_ids=stable_ids,
            key_lookahead=key_lookahead,
        )
        self._lifecycle, self._scheduler = self._parts.lifecycle, self._parts.scheduler
        self._key_lookahead = key_lookahead
        self._transfers: Transfers | None = None
        self._host = HostMirror(self._parts)
        self._events: Events | None = None
        self._owner = get_ident()

    @property
    def num_blocks(self) -> int:
        """The size of the pool."""
        return self._tree.allocator.num_blocks

    @property
    def block_size(self) -> int:
        """Tokens per block."""
        return self._tree.groups.block_size

    @property
    def groups(self) -> tuple[GroupKind, ...]:
        """Each layer group's kind."""
        return self._tree.groups.kinds

    @property
    def windows(self) -> tuple[int | None, ...]:
        """Each layer group's window. Raises `StateError` if that cannot express `groups`."""
        return as_windows(self.groups)

    @property
    def recurrent(self) -> Recurrent | None:
        """The model's recurrent layers, if it has any."""
        return self._tree.groups.recurrent

    @property
    def max_running(self) -> int | None:
        """How many sequences can have an index at once, or `None` if they get none."""
        return self._lifecycle.indices.count if self._lifecycle.indices else None

    @property
    def stable_ids(self) -> bool:
        """Whether block ids stay as they were first shown."""
        return self._parts.holders.stable_ids

    @property
    def key_lookahead(self) -> int:
        """How many following tokens a position's KV depends on."""
        return self._key_lookahead

    @property
    def model(self) -> str:
        """The identity of the weights."""
        return self._parts.model

    def open(
        self,
        prompt: Prompt | TokensLike,
        *,
        max_cached: int | None = None,
        store: bool = True,
        resume_at: Iterable[int] = (),
    ) -> Sequence:
        """Start a sequence. It takes no blocks, so this can be called on arrival.

        `max_cached` caps the hit, as prompt logprobs need; after a preemption, what it had computed can be hit too.
        With `store=False` it publishes nothing. `resume_at` has positions in the prompt at which later requests are
        expected to branch: a hybrid model keeps a resume point at the last block boundary up to each. Raises
        `CapacityError` if the prompt could not run even in an empty pool.
        """
        content = content_of(prompt, self._key_lookahead)
        cap = NEVER if max_cached is None else check_int("max_cached", max_cached, 0, MAX_COUNT)
        if type(store) is not bool:
            check_type("store", store, bool)
        positions = (
            () if type(resume_at) is tuple and not resume_at else _read_positions(resume_at, len(content.tokens))
        )
        return Sequence(self._lifecycle, self._scheduler.open(content, cap, store, positions))

    def plan(
        self,
        sequences: Iterable[Sequence],
        *,
        max_tokens: int | None = None,
        counts: Mapping[Sequence, int | None] | Iterable[int | None] | None = None,
        preempt: bool = False,
        lookahead: int = 0,
    ) -> Step:
        """Give sequences slots for their pending tokens, in the order given.

        `max_tokens` is the step's budget. `counts` caps each sequence, as a list beside `sequences` or a dict;
        `None` is no cap. An atomic span or a set of drafts exceeds both if it is the step's first work.

        With `preempt`, a running sequence that lacks blocks takes them from the end of the list, and so does the first
        sequence even if it holds none; `step.preempted` names the victims. Pass the whole queue: what those that
        wait would hit is evicted after what nobody is waiting for.

        Each sequence that runs gets `lookahead` more slots after its tokens, for a drafter's KV.

        Raises `StateError` for a closed sequence, `InvalidValueError` for a repeated or foreign one, and
        `CapacityError`, with `.sequence`, for one that has outgrown the pool.
        """
        if type(sequences) is not list and not isinstance(sequences, Mapping) and not is_ordered(sequences):
            raise InvalidTypeError(f"plan takes a list of sequences, not {describe(sequences)}")
        passed = list(sequences)
        budget = NEVER if max_tokens is None else check_int("max_tokens", max_tokens, 1, MAX_COUNT)
        caps = None if counts is None else _read_counts(counts, passed)
        if type(preempt) is not bool:
            check_type("preempt", preempt, bool)
        if type(lookahead) is not int or lookahead:
            lookahead = self._read_lookahead(lookahead)
        self._owner = get_ident()
        step = Step(self._lifecycle, self._scheduler.plan(passed, budget, caps, preempt, lookahead))
        if self._transfers is not None:
            self._end_plan()
        return step

    def begin_step(self, lookahead: int = 0) -> StepBuilder:
        """Start a step for a scheduler that decides on one sequence at a time. `lookahead` is as for `plan`.

        Raises `StateError` while another builder is open, as `plan` does.
        """
        self._owner = get_ident()
        return StepBuilder(self._parts, self._read_lookahead(lookahead), self._end_plan)

    def probe(self, prompt: Prompt | Sequence | TokensLike, *, host: bool = False) -> Probe:
        """What `prompt` would reuse and need now. Changes nothing, and reveals nothing across salts.

        For an open sequence, `num_cached` is where a builder's `add` would start: after its hit, or where it stands.
        With `host` it also finds what the host tier would add, which takes a SHA-256 of each block.
        """
        if type(host) is not bool:
            check_type("host", host, bool)
        available, lookahead = self._tree.allocator.num_available, self._lifecycle.lookahead
        if not isinstance(prompt, Sequence):
            cost = prompt_cost(self._tree, content := content_of(prompt, self._key_lookahead))
        elif (state := state_of(prompt, self._lifecycle)).is_admitted:
            return Probe(state.num_planned, count_still_needed(state, lookahead))
        else:
            cost, content = sequence_cost(state, available, lookahead, exact=True), state
        num_cached, at_once = cost.match.num_tokens, cost.blocks_at_once
        num_loadable = self._host.count_loadable(content, num_cached) if host else 0
        return Probe(num_cached, at_once if at_once <= available else cost.peak_blocks, num_loadable)

    def block_hashes(self, prompt: Prompt | TokensLike) -> list[int]:
        """A 63-bit hash for each full block, covering model, adapter, salt, media and all earlier tokens."""
        content = content_of(prompt, self._key_lookahead)
        return chain(content, 0, content.num_tokens, self.block_size, root_hash(self.model, content.scope))

    def explain(self, prompt: Prompt | TokensLike) -> Explanation:
        """Why the hit for `prompt` ends where it does. It can reveal what other tenants sent: for operators only."""
        found = explain(self._parts, content := content_of(prompt, self._key_lookahead))
        return replace(found, num_loadable=self._host.count_loadable(content, found.num_cached))

    def retain(self, prompt: Prompt | TokensLike, *, priority: int = 1, ttl: float | None = None) -> Lease:
        """Have the blocks of `prompt` evicted last, lower priorities first, for `ttl` seconds or until released.

        It covers blocks that are cached later too, and never starves a sequence.
        """
        content, priority = content_of(prompt, self._key_lookahead), check_int("priority", priority, 0)
        ttl = None if ttl is None else check_number("ttl (a number of seconds)", ttl, zero=True, high=inf)
        return self._parts.leases.add(content, priority, ttl)

    def invalidate(
        self, *, adapter: str | int | None = None, salt: str | bytes | None = None, media: bytes | str | None = None
    ) -> None:
        """Drop what depends on this adapter name, or this salt, or this media digest, here and in attached tiers.

        An affected sequence that holds blocks finishes, and publishes nothing more.
        """
        if adapter is None and salt is None and media is None:
            raise InvalidValueError("invalidate needs an adapter, a salt or a media digest; clear() drops everything")
        if isinstance(adapter, Adapter) or isinstance(media, Media):
            raise InvalidTypeError("invalidate takes an adapter's .name and a media span's .digest")
        if media is not None:
            check_type("media", media, bytes, str)
        adapter = None if adapter is None else check_name("adapter", adapter, str)
        check_salt(salt)
        named = (("adapter", adapter), ("salt", salt), ("media", media))
        self._drop([(field, name) for field, name in named if name is not None], self.model)

    def clear(self, *, model: str | None = None) -> None:
        """Drop everything, as `invalidate` does. After a change of weights, pass their new identity as `model`."""
        if model is not None:
            check_type("model", model, str)
        self._drop(EVERYTHING, self.model if model is None else model)

    def transfers(self) -> Transfers:
        """Turn on offloading, and return the queue through which tiers get their work. See `prefixkv.tiers`.

        Raises `StateError` with `prefix_cache=False`.
        """
        return attach_tiers(self, None) if self._transfers is None or self._transfers.closed else self._transfers

    def events(self, *, max_blocks: int = 65536, host: bool | None = None) -> Events:
        """Start recording what is published and removed, and return the record. See `prefixkv.observe`.

        Events about `max_blocks` blocks are kept until they are taken; beyond that, a snapshot replaces them. A
        later call returns the same record, with the new bound. `host` turns the events of the host tier on or off.
        """
        check_type("host", host, bool, type(None))
        max_blocks = check_int("max_blocks", max_blocks, 1)
        if self._events is None:
            self._events = Events(self._parts, self._host, max_blocks)
        self._events._recorder.max_blocks = max_blocks
        if host is not None:
            self._events._recorder.report_host(host)
        return self._events

    def stats(self) -> Stats:
        """A snapshot of the pool and the counters. This call alone is safe on any thread."""
        parts = self._parts
        if get_ident() == self._owner:
            self._lifecycle.close_abandoned()
        total, free = self.num_blocks, self._tree.allocator.num_free
        held = min(self._tree.allocator.num_held, total - free)  # Another thread may read between two updates.
        blocks = {"num_blocks": total, "free_blocks": free, "held_blocks": held, "cached_blocks": total - free - held}
        num_leases, num_checkpoints = parts.leases.count_active(), self._tree.num_checkpoints
        return Stats(**blocks, leases=num_leases, checkpoints=num_checkpoints, **asdict(parts.counters))

    def check(self) -> None:
        """Raise `InvariantError` if the bookkeeping is inconsistent. It scans the pool, so it is for tests."""
        self._lifecycle.close_abandoned()
        audit(self._parts)

    def __reduce__(self) -> str:
        raise StateError("a BlockManager cannot be copied or pickled: send each step's layout to other processes")

    def __repr__(self) -> str:
        stats = self.stats()
        use = f"{stats.held_blocks} held, {stats.cached_blocks} cached, {stats.free_blocks} free"
        return f"<BlockManager: {self.num_blocks} blocks of {self.block_size} tokens, {use}>"

    def _read_lookahead(self, lookahead: int) -> int:
        """It is 0 if there are no tables to put it in."""
        return check_int("lookahead", lookahead, 0, MAX_LOOKAHEAD) * bool(self.groups)

    def _drop(self, stale: list[Dependency], model: str) -> None:
        if self._transfers and (client := self._transfers._spiller.client):
            client.check_drop(model)
        invalidation.drop(self._parts, stale, model)

    def _end_plan(self) -> None:
        if self._transfers is not None:
            self._transfers._spiller.end_plan()


def attach_tiers(manager: BlockManager, client: TierClient | None) -> Transfers:
    """Turn on offloading. Raises `StateError` if it is on already, or with `prefix_cache=False`."""
    if not manager._parts.holders.use_cache:
        raise StateError("tiers need the prefix cache: drop prefix_cache=False")
    if manager._transfers is not None and not manager._transfers.closed:
        raise StateError("the manager has tiers already: close them first")
    manager._transfers = Transfers(manager._parts, manager._host, client)
    return manager._transfers


def existing_or_new_events(manager: BlockManager) -> Events:
    """Do as `manager.events()` does, but keep a bound that the host has set."""
    return manager._events or manager.events()


def _check_recurrent(recurrent: Recurrent, num_blocks: int, max_running: int | None) -> None:
    check_type("recurrent", recurrent, Recurrent)
    if max_running is None:
        raise InvalidValueError("recurrent needs max_running: the number of working states that the host keeps")
    if recurrent.blocks > num_blocks:
        raise InvalidValueError(f"a checkpoint of {recurrent.blocks} blocks does not fit in a pool of {num_blocks}")


def _read_positions(positions: Iterable[int], length: int) -> tuple[int, ...]:
    if not is_ordered(positions):
        raise InvalidTypeError(f"resume_at must be a list of positions in the prompt, not {describe(positions)}")
    return tuple([check_int("each of resume_at, a position in the prompt,", each, 0, length) for each in positions])


def _read_counts(counts: Any, sequences: list[Sequence]) -> list[int]:
    if not isinstance(counts, (list, Mapping)) and not is_ordered(counts):
        raise InvalidTypeError(f"counts must be a list or dict with a cap for each sequence, not {describe(counts)}")
    if isinstance(counts, Mapping):
        for key in counts:
            check_type("each key of counts", key, Sequence)
        counts = [counts.get(each) if isinstance(each, Sequence) else None for each in sequences]
    caps: list[Any] = list(counts)
    if len(caps) != len(sequences):
        raise InvalidValueError(f"counts has {len(caps)} entries for {len(sequences)} sequences")
    if set(map(type, caps)) == {int} and min(caps) >= 0 and max(caps) <= MAX_COUNT:  # A long queue is not looped over.
        return caps
    return [NEVER if cap is None else check_int("each of counts", cap, 0, MAX_COUNT) for cap in caps]
