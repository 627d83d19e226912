"""Replays a trace for every capacity, policy and block size that was asked for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from itertools import product
from typing import Any

from prefixkv._checks import check_int
from prefixkv.core.eviction.choice import POLICIES
from prefixkv.core.manager import MAX_BLOCK_SIZE
from prefixkv.errors import InvalidValueError
from prefixkv.replay._bounds import Reuse
from prefixkv.replay._drive import STEP_MS, check_step, count_blocks, replay
from prefixkv.replay._sizes import read_bytes_per_token, read_capacity
from prefixkv.replay._trace import Trace

_DEFAULT_POINTS = 6

Progress = Callable[[str, int, "int | None"], object]
"""Takes what is being done, the work done so far, and all the work if that is known."""


@dataclass(frozen=True, slots=True)
class Options:
    capacities: list[int]  # If this or the next is empty, the trace decides.
    block_sizes: list[int]
    policies: list[str]
    bytes_per_token: int | None
    concurrent: bool
    step_ms: float


@dataclass(frozen=True, slots=True)
class Row:
    block_size: int
    capacity: int
    hit_rate: dict[str, float]  # For each policy, then "belady" and "unlimited".
    preemptions: dict[str, int]
    too_long: int


@dataclass(frozen=True, slots=True)
class Report:
    trace: str
    requests: int
    prompt_tokens: int
    concurrent: bool
    step_ms: float | None
    bytes_per_token: int | None
    rows: list[Row]

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def protocol(self) -> str:
        return f"overlapping requests, {self.step_ms:g} ms a step" if self.concurrent else "one request at a time"


def label(curve: str) -> str:
    return {"lru": "LRU", "belady": "Belady", "unlimited": "no limit"}.get(curve, curve)


def read_options(
    capacities: list[str] | None,
    policies: list[str] | None,
    block_sizes: list[str] | None,
    model_config: str | None,
    concurrent: bool,
    step_ms: float | None,
) -> Options:
    """Check the command's options, as they were typed."""
    width = None if model_config is None else read_bytes_per_token(model_config)
    tokens = sorted({read_capacity(text, width) for text in capacities or ()})
    if 0 in tokens:
        raise InvalidValueError("a capacity comes to 0 tokens; note that commas separate capacities, as in 500k,1M")
    names = list(dict.fromkeys(name.lower() for name in policies or POLICIES))
    for name in names:
        if name not in POLICIES:
            raise InvalidValueError(f"--policy takes {' and '.join(POLICIES)}, not {name!r}")
    sizes = sorted(set(map(_read_block_size, block_sizes or ())))
    if step_ms is not None:
        check_step(step_ms)
        if not concurrent:
            raise InvalidValueError("--step-ms has no effect without --concurrent")
    return Options(tokens, sizes, names, width, concurrent, STEP_MS if step_ms is None else step_ms)


def _read_block_size(text: str) -> int:
    try:
        size = int(text)
    except ValueError:
        raise InvalidValueError(f"--block-size takes whole numbers of tokens, not {text!r}") from None
    return check_int("--block-size", size, 1, MAX_BLOCK_SIZE)


def sweep(trace: Trace, options: Options, progress: Progress) -> Report:
    sizes, capacities = options.block_sizes or [trace._default_block_size], options.capacities
    for capacity, size in product(capacities, sizes):
        count_blocks(capacity, size)
    passes, done = len(sizes) * (1 + (len(capacities) or _DEFAULT_POINTS) * len(options.policies)), -1

    def next_pass(what: str) -> Callable[[int], object]:
        nonlocal done
        done += 1
        return lambda number: progress(what, done * len(trace) + number, passes * len(trace))

    rows = []
    for size in sizes:
        reuse = Reuse(trace, size, options.concurrent, next_pass("finding reuse"))
        capacities = capacities or _default_capacities(reuse.working_set(), sizes[-1])
        play = partial(replay, trace, block_size=size, concurrent=options.concurrent, step_ms=options.step_ms)
        for capacity in capacities:
            results = {
                name: play(capacity, eviction=name, progress=next_pass(f"{name}, {capacity:,} tokens"))
                for name in options.policies
            }
            hits = {name: result.cached_tokens for name, result in results.items()}
            hits |= {"belady": reuse.belady(capacity), "unlimited": reuse.unlimited()}
            rates = {name: count / trace.prompt_tokens for name, count in hits.items()}
            preemptions = {name: result.preemptions for name, result in results.items()}
            rows.append(Row(size, capacity, rates, preemptions, results[options.policies[0]].too_long))
    step_ms = options.step_ms if options.concurrent else None
    return Report(
        trace.name, len(trace), trace.prompt_tokens, options.concurrent, step_ms, options.bytes_per_token, rows
    )


def _default_capacities(working_set: int, block_size: int) -> list[int]:
    """Round doublings that end at a few times the working set, where real policies come close to the ceiling."""
    least = 125
    while least < block_size or least << (_DEFAULT_POINTS - 1) < 3 * working_set:
        least *= 2
    return [least << power for power in range(_DEFAULT_POINTS)]
