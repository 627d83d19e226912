"""Which media a model takes, and how they change its masks and positions."""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from prefixkv.errors import InvalidValueError
from prefixkv.hf._media.modalities import MODALITIES, TOKEN_TYPE_ARGUMENTS, Modality
from prefixkv.hf._media.tiles import Inputs
from prefixkv.hf._probe import Probe
from prefixkv.hf._survey import attributes_restored, overriding
from prefixkv.hf._tracing import MaskRule, sample_tokens
from prefixkv.pool import SharedKV

# The trial prompt: two runs of placeholders, of which the first is longer than the window that the trial sets.
_RUNS = [0, 0, 1, 1, 1, 1, 0, 2, 2, 0]
_WINDOW = 3


class Support:
    """Found by tracing the model on a few placeholders of each modality.

    Attributes:
        two_way_layers: the attention layers in which the rows of an atomic span see all of it.
    """

    def __init__(self, model: Any, probe: Probe, has_processor: bool) -> None:
        self._model = model
        parameters = inspect.signature(model.forward).parameters
        self._types_argument = next((name for name in TOKEN_TYPE_ARGUMENTS if name in parameters), None)
        self.two_way_layers: frozenset[int] = frozenset()
        self._atomic: dict[Modality, int | None] = {}  # With the longest span that the kernels can mask.
        self._refusals: dict[Modality, str] = {}
        for modality in MODALITIES:
            if (placeholder := modality.placeholder(model.config)) is None or model.get_decoder() is model:
                self._refusals[modality] = "it has no placeholder token for that"
            elif has_processor:
                try:
                    self._read_masks(probe, modality, placeholder)
                    self.positions(np.arange(len(_RUNS)), np.zeros(len(_RUNS), np.int64), {})
                except InvalidValueError as error:
                    self._refusals[modality] = str(error).removeprefix(f"Engine cannot run {type(model).__name__}: ")

    def check(self, modality: Modality) -> None:
        if reason := self._refusals.get(modality):
            kind = self._model.config.model_type
            raise InvalidValueError(f"Engine takes no {modality.name} input: this is {kind}, and {reason}")

    def is_atomic(self, modality: Modality, length: int) -> bool:
        """Whether a run of `length` placeholders attends both ways. Raises if it is too long for that."""
        if (limit := self._atomic.get(modality)) and length > limit:
            raise InvalidValueError(f"{length} {modality.name} tokens see each other beyond the window of {limit}")
        return modality in self._atomic

    def token_types(self, types: Tensor) -> Inputs:
        """The argument that tells the model which of a row's tokens are media, if it takes one."""
        return {} if self._types_argument is None else {self._types_argument: types[None]}

    def positions(self, tokens: NDArray[Any], types: NDArray[np.int64], grids: Inputs) -> NDArray[np.int64] | None:
        """The RoPE positions `[axes, len(tokens)]` of a prompt, or `None` if they are its KV positions."""
        model, ids = self._model, torch.tensor(tokens, dtype=torch.int64, device="cpu")[None]
        given = {**grids, **self.token_types(torch.from_numpy(types)), "attention_mask": torch.ones_like(ids)}
        try:
            with attributes_restored([model, model.base_model]):
                found = model._prepare_position_ids_for_generation(ids, given)
            positions = np.asarray(found.cpu(), np.int64).reshape(-1, len(tokens))
        except (ValueError, TypeError, LookupError, AttributeError, RuntimeError, StopIteration) as error:
            raise InvalidValueError(
                f"the model's positions cannot be derived ({type(error).__name__}: {error})"
            ) from error
        # That method is private, so check what it gave. The text before any media is shared with plain prompts.
        first = int(types.argmax()) if types.any() else len(tokens)
        if (positions[:, :first] != np.arange(first)).any():
            raise InvalidValueError(
                "the model moves the positions of the text before its media, which plain prompts share"
            )
        if types.any() and hasattr(model.base_model, "get_rope_index") and len(positions) == 1:
            raise InvalidValueError("this release of transformers derives multimodal positions in a new way")
        return None if (positions == np.arange(len(tokens))).all() else positions

    def check_positions(self, tokens: Tensor, types: Tensor, grids: Inputs, inputs: Inputs) -> None:
        """Raise unless a tile's `grids` give the same positions as all of its `inputs`."""
        row = tokens.numpy(force=True), types.numpy(force=True)
        ours, theirs = self.positions(*row, grids), self.positions(*row, inputs)
        if not np.array_equal(np.asarray(ours), np.asarray(theirs)):
            raise InvalidValueError("the model's positions depend on more of the processor's output than its grids")

    def _read_masks(self, probe: Probe, modality: Modality, placeholder: int) -> None:
        run = torch.tensor(_RUNS, device=self._model.device)
        tokens = sample_tokens(self._model, len(run)).masked_fill(run > 0, placeholder)
        with overriding(probe.configs, **({"sliding_window": _WINDOW} if probe.shape.has_windows else {})):
            calls, _ = probe.trace(tokens, **self.token_types((run > 0) * modality.token_type))
        at = torch.arange(len(run), device=run.device)
        causal, together = at <= at[:, None], (run == run[:, None]) & (run > 0)
        two_way, windows_overstepped = set(), []
        for layer, (call, spec) in enumerate(zip(calls, probe.shape.attention)):
            stored: Any = probe.shape.attention[spec.source] if isinstance(spec, SharedKV) else spec
            first = at - _WINDOW + 1 if stored.window else at - at % (stored.chunk or len(at))
            near = at >= first[:, None]
            allowed = call.mask.allows(at, at) if isinstance(call.mask, MaskRule) else ~causal
            if torch.equal(allowed, causal & near):
                continue
            two_way.add(layer)
            if stored.window and torch.equal(allowed, causal & near | together):
                windows_overstepped.append(stored.window)
            elif not torch.equal(allowed, (causal | together) & near):
                raise InvalidValueError("its mask is neither causal nor two-way within each run of placeholders")
        if two_way:
            if self.two_way_layers not in (frozenset(), two_way):
                raise InvalidValueError("its modalities attend both ways in different layers")
            self.two_way_layers, self._atomic[modality] = frozenset(two_way), min(windows_overstepped, default=None)
