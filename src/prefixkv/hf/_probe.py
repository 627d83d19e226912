"""Finds what a model's layers keep by running it, and tests that a packed batch will give the right answer.

Configs name these things in many ways, and miss some. What the layers pass to their attention function and to their
cache is the truth.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from prefixkv import Layout
from prefixkv.errors import InvalidValueError, PrefixKVError
from prefixkv.hf._attention import PAGED, text_configs
from prefixkv.hf._cache_users import RowOffsets, find_cache_users
from prefixkv.hf._latent import can_absorb, unexpanded, watching_latents
from prefixkv.hf._masks import read_mask
from prefixkv.hf._recurrent import Mixers
from prefixkv.hf._shape import AttentionSpec, Shape
from prefixkv.hf._support import check_cache_users, refuse, shares_kv
from prefixkv.hf._survey import with_copies, wrapping
from prefixkv.hf._tracing import WITH_MASKS, AttentionCall, recorded, run_row, sample_tokens
from prefixkv.pool import KV, KVPool, Latent, SharedKV

_TOKENS = 6


class Probe:
    """A model's layers, as found. The caller has put it in eval mode.

    Raises `InvalidValueError` with the reason if the model cannot be run.

    Attributes:
        configs: those from which its layers read their attention function.
        shape: what they keep.
    """

    def __init__(self, model: Any, expand_latent: bool) -> None:
        self._model, self.configs = model, text_configs(model)
        users = find_cache_users(model, self.configs)
        with self._refusing():
            self._mixers, self._counters = Mixers(users), users.counters
        tokens = sample_tokens(model, _TOKENS)
        with watching_latents(model) as latents:
            calls, logits = self.trace(tokens)
        masks = [read_mask(model, call) for call in calls]
        check_cache_users(model, has_states=bool(users.states), has_counters=bool(users.counters))
        if not calls and not users.states:
            refuse(model, "none of its layers calls transformers' AttentionInterface")
        if any(call.k.shape[2] != _TOKENS for call in calls):
            refuse(model, "it attends to keys that do not come from the prompt's tokens")
        if len({call.v.dtype for call in calls}) > 1:
            refuse(model, "its layers' values differ in dtype")
        last_calls = {} if expand_latent else {call.module: call for call in calls if call.module in latents}
        self._latents = {
            module: latents[module]
            for module, call in last_calls.items()
            # With a soft cap or sinks, a bias that an adapter adds later would not cancel.
            if call.options.get("softcap") is None and call.options.get("s_aux") is None
            if can_absorb(module, *latents[module], call.k, call.v)
        }
        self.shape = Shape(
            self._read_specs(calls, masks), self._mixers.specs, calls[0].v.dtype if calls else model.dtype
        )
        self._check_tokens_stay_apart(tokens, calls, logits)

    @contextmanager
    def running(
        self, pool: KVPool, layout: Layout, positions: Tensor, copies: dict[Any, Any]
    ) -> Iterator[Callable[[Tensor], Tensor]]:
        """Connect all but attention itself to a step. `copies` has the original of each module that adapters copied.

        Gives a function that narrows a `[1, rows]` tensor to the rows on which a mixer is running, if one is.
        """
        first = len(self.shape.attention)
        states = [pool.states(first + layer) for layer in range(len(self.shape.states))]
        with (
            self._mixers.running(layout, states, copies) as in_view,
            unexpanded(with_copies(self._latents, copies)),
            self._counting(positions, copies),
        ):
            yield in_view

    def trace(
        self, tokens: Tensor, positions: Tensor | None = None, name: str = WITH_MASKS, **arguments: Any
    ) -> tuple[list[AttentionCall], Tensor]:
        """The attention calls and logits of a forward pass in which neither attention nor a state mixes tokens."""
        positions = torch.arange(len(tokens), device=tokens.device) if positions is None else positions
        with (
            self._refusing(),
            recorded(self.configs, name) as calls,
            self._mixers.apart(),
            self._counting(positions, {}),
        ):
            return calls, run_row(self._model, tokens, positions, **arguments)

    def sample_activations(self) -> list[Tensor]:
        """Each layer's queries and keys on a few tokens, and the last logits."""
        with self._refusing(), recorded(self.configs, PAGED) as calls:
            logits = run_row(self._model, sample_tokens(self._model, _TOKENS))
        return [each.to("cpu", copy=True) for each in (*(x for call in calls for x in (call.q, call.k)), logits[0, -1])]

    def find_replaced_methods(self) -> list[Any]:
        """The model's own code that a step does without, and that only these tests can vouch for."""
        return [vars(module).get("expand_kv", type(module).expand_kv) for module in self._latents]

    def _counting(self, positions: Tensor, copies: dict[Any, Any]) -> AbstractContextManager[None]:
        counters = with_copies(self._counters, copies)
        return wrapping(counters, RowOffsets(positions).forward) if counters else nullcontext()

    def _read_specs(self, calls: list[AttentionCall], masks: list[dict[str, Any]]) -> tuple[AttentionSpec, ...]:
        specs: list[AttentionSpec] = []
        for layer, (call, mask) in enumerate(zip(calls, masks)):
            # A layer that shares KV is handed the very tensors of an earlier one.
            source = next(i for i, c in enumerate(calls) if c.k is call.k and c.v is call.v and masks[i] == mask)
            (_, heads, _, _), (_, kv_heads, _, head_dim) = call.q.shape, call.k.shape
            try:
                if call.module in self._latents:
                    rank, rope_dim = (part.shape[3] for part in self._latents[call.module])
                    specs.append(Latent(rank + rope_dim, rank, num_query_heads=heads, **mask))
                elif source < layer and heads == calls[source].q.shape[1] and shares_kv(self._model):
                    specs.append(SharedKV(source))
                else:
                    specs.append(KV(kv_heads, head_dim, call.v.shape[3], num_query_heads=heads, **mask))
            except InvalidValueError as error:
                refuse(self._model, f"in attention layer {layer}, {error}")
        return tuple(specs)

    def _check_tokens_stay_apart(self, tokens: Tensor, calls: list[AttentionCall], logits: Tensor) -> None:
        """If nothing else mixes them, and positions come from `position_ids` alone, then reversing the input of a
        trace only reverses its output. Equal shapes keep rounding out of the comparison."""
        model, positions = self._model, torch.arange(len(tokens), device=tokens.device)
        calls_back, logits_back = self.trace(tokens.flip(0), positions.flip(0), PAGED)
        pairs = [(logits, logits_back), *(pair for a, b in zip(calls, calls_back) for pair in ((a.q, b.q), (a.k, b.k)))]
        tolerance = 1e-3 if model.dtype == torch.float32 else 5e-2
        if any((a.float() - b.flip(-2).float()).norm() > tolerance * a.float().norm() for a, b in pairs):
            refuse(
                model, "it ignores position_ids, or mixes tokens outside attention, so requests cannot share a batch"
            )

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except (PrefixKVError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            refuse(self._model, f"its forward pass fails without its own attention and masks ({cause})")
