"""Runs recurrent layers on the pool's working states, while all other layers see one packed row.

A *mixer* is a module that keeps a state in transformers' cache. Its own `forward` runs on each sequence's rows, with
that sequence's state. Sequences that decode one token share a call.

    packed row   | a a a a a | b | c | d d d |
    calls        [1, 5] from a's state;  [2, 1] from b's and c's;  [1, 3] from d's
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from prefixkv import Layout, StateError
from prefixkv.hf._cache_users import Arguments, CacheUsers, StateKey, with_cache
from prefixkv.hf._nested import map_tensors, tensors_in
from prefixkv.hf._survey import with_copies, wrapping
from prefixkv.pool import State


@dataclass(frozen=True)
class _Resuming:
    """How a mixer goes on from a state: in calls of at most `tokens`, the last `stepped` of them one at a time."""

    tokens: int
    stepped: int = 0


# Mamba-1's scan drops the state that it starts from. Asked for the state after every token, it steps instead.
_WAYS_TO_RESUME = (_Resuming(2**31), _Resuming(64, stepped=64))
_TOKEN_BY_TOKEN = _Resuming(1)


class _Call(NamedTuple):
    """One call of a mixer: on a slice of one sequence's rows, or on one row of each of several sequences."""

    rows: slice | Tensor
    indices: slice | Tensor
    resumes: bool


class StateCache:
    """The part of transformers' `Cache` that mixers use, over the working states at `indices`."""

    def __init__(self, states: dict[StateKey, Tensor], indices: slice | Tensor, resumes: bool, stepped: int) -> None:
        self._states, self._indices, self._resumes, self._stepped = states, indices, resumes, stepped
        self._taken: dict[StateKey, Tensor] = {}

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self._take((layer_idx, "conv", state_idx)) if self._resumes else None

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self._take((layer_idx, "recurrent", state_idx)) if self._resumes else None

    def update_conv_state(self, conv_states: Tensor, layer_idx: int, state_idx: int = 0, **_: Any) -> Tensor:
        """Returns the new inputs, behind those that the convolution still needs."""
        state = self._take((layer_idx, "conv", state_idx))
        width = state.shape[-1]
        if self._resumes:
            inputs = torch.cat([state, conv_states], -1)
        else:
            inputs = functional.pad(conv_states, (max(0, width - conv_states.shape[-1]), 0))
        state.copy_(inputs[..., -width:])
        return inputs

    def update_recurrent_state(self, recurrent_states: Any, layer_idx: int, state_idx: int = 0, **_: Any) -> Tensor:
        last = recurrent_states if isinstance(recurrent_states, Tensor) else recurrent_states[-1]
        return self._take((layer_idx, "recurrent", state_idx)).copy_(last)

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        return self._stepped if self._resumes else 0

    def is_recording_past(self, layer_idx: int) -> bool:
        return False

    def increase_count(self, layer_idx: int, state_idx: int) -> None:
        """The manager counts the tokens."""

    def write_back(self) -> None:
        if isinstance(self._indices, Tensor):  # A slice gave views.
            for key, state in self._taken.items():
                self._states[key].index_copy_(0, self._indices, state)

    def _take(self, key: StateKey) -> Tensor:
        if key not in self._taken:
            self._taken[key] = self._states[key][self._indices]
        return self._taken[key]


class Mixers:
    """A model's mixers, which may be none.

    Attributes:
        specs: one for each layer that has states.
    """

    def __init__(self, users: CacheUsers) -> None:
        self._layers = [list(keys) for _, keys in groupby(users.states, key=lambda key: key[0])]
        states = ([users.states[key] for key in keys] for keys in self._layers)
        self.specs = tuple(State([x.shape[1:] for x in each], [x.dtype for x in each]) for each in states)
        self._ways = {mixer: _find_way_to_resume(mixer, given, users.states) for mixer, given in users.mixers.items()}

    def apart(self) -> AbstractContextManager[None]:
        """Make each token a sequence of its own, with no state."""
        return wrapping(self._ways, _forward_apart)

    @contextmanager
    def running(
        self, layout: Layout, states: list[tuple[Tensor, ...]], copies: dict[Any, Any]
    ) -> Iterator[Callable[[Tensor], Tensor]]:
        """Run a step. `states` are the pool's for each of `specs`. The rest is as for `Probe.running`."""
        by_key = {key: state for keys, tensors in zip(self._layers, states) for key, state in zip(keys, tensors)}
        calls = {way: list(_plan_calls(layout, way.tokens, states[0][0].device)) for way in set(self._ways.values())}
        num_rows, idle = len(layout.token_ids), set(self._ways)
        in_view: slice | Tensor = slice(None)

        def forward(mixer: Any, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            nonlocal in_view
            original, packed = copies.get(mixer, mixer), None
            way = self._ways[original]
            idle.discard(original)
            for rows, indices, resumes in calls[way]:
                cache, in_view = StateCache(by_key, indices, resumes, way.stepped), rows
                given = map_tensors(partial(_select, num_rows, rows), (args, kwargs))
                output = _call(own, with_cache(mixer, given, cache))
                cache.write_back()
                if packed is None:
                    packed = map_tensors(lambda part: part.new_empty((1, num_rows, *part.shape[2:])), output)
                map_tensors(partial(_insert, rows), packed, output)
            in_view = slice(None)
            return packed

        with wrapping(with_copies(self._ways, copies), forward):
            yield lambda x: _select(num_rows, in_view, x)
        if idle:  # The step must not commit.
            raise StateError(f"{len(idle)} of the model's recurrent layers did not use the pool, so build a new Engine")


def _plan_calls(layout: Layout, max_tokens: int, device: torch.device) -> Iterator[_Call]:
    indices, bounds, counts = layout.seq_indices, layout.query_start, np.diff(layout.query_start)
    assert indices is not None
    resumes = layout.seq_lens > counts
    together = resumes & (counts == 1)
    if together.sum() > 1:
        rows, chosen = (
            torch.tensor(each[together], dtype=torch.int64, device=device) for each in (bounds[:-1], indices)
        )
        yield _Call(rows, chosen, True)
    else:
        together[:] = False
    for place in np.flatnonzero(~together).tolist():
        (first, end), index = bounds[place : place + 2].tolist(), int(indices[place])
        size = max_tokens if resumes[place] else end - first
        for row in range(first, end, size):
            yield _Call(slice(row, min(row + size, end)), slice(index, index + 1), bool(resumes[place]))


def _select(num_rows: int, rows: slice | Tensor, x: Tensor) -> Tensor:
    if x.shape[:2] != (1, num_rows):
        return x
    return x[:, rows] if isinstance(rows, slice) else x[0, rows, None]


def _insert(rows: slice | Tensor, packed: Tensor, part: Tensor) -> None:
    packed[0, rows] = part.flatten(0, 1)


def _call(forward: Callable[..., Any], arguments: Arguments) -> Any:
    return forward(*arguments[0], **arguments[1])


def _forward_apart(mixer: Any, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    hidden_states = tensors_in((args, kwargs))[0]
    num_rows = hidden_states.shape[1]
    each_row = partial(_select, num_rows, torch.arange(num_rows, device=hidden_states.device))
    return map_tensors(lambda x: x.transpose(0, 1).contiguous(), _call(own, map_tensors(each_row, (args, kwargs))))


def _find_way_to_resume(mixer: Any, arguments: Arguments, states: dict[StateKey, Tensor]) -> _Resuming:
    """The fastest way in which a recurrent state that is all NaN reaches the output."""
    for way in _WAYS_TO_RESUME:
        poisoned = _Poisoned(states)
        output = _call(mixer.forward, with_cache(mixer, arguments, StateCache(poisoned, slice(1), True, way.stepped)))
        if all(kind == "conv" for _, kind, _ in poisoned) or any(x.isnan().any() for x in tensors_in(output)):
            return way
    return _TOKEN_BY_TOKEN


class _Poisoned(dict[StateKey, Tensor]):
    """States like these, made when asked for."""

    def __init__(self, like: dict[StateKey, Tensor]) -> None:
        self._like = like

    def __missing__(self, key: StateKey) -> Tensor:
        self[key] = torch.full_like(self._like[key], torch.nan if key[1] == "recurrent" else 0)
        return self[key]
