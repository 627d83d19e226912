"""Runs one step through the model as one packed row, and leaves the model as it was."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from prefixkv import Layout
from prefixkv.errors import InvalidValueError, StateError
from prefixkv.hf._adapters import Adapters, check_unmerged
from prefixkv.hf._agreement import check_agreement
from prefixkv.hf._attention import PagedLayers, routed, text_configs
from prefixkv.hf._encoding import Encoded
from prefixkv.hf._interrupts import Interrupts
from prefixkv.hf._probe import Shape, probe, sample_activations
from prefixkv.hf._scales import Scales
from prefixkv.hf._support import check_architecture, unwrap
from prefixkv.hf._survey import Survey, overriding
from prefixkv.hf._vision import Vision
from prefixkv.pool import KVPool

# A forward pass switches the model's attention and adapters, so engines that share a model take turns.
_locks: WeakKeyDictionary[Any, threading.RLock] = WeakKeyDictionary()


class BadInputError(Exception):
    """One request's input has failed a forward pass, and the others could go on without it."""

    def __init__(self, encoded: Encoded, cause: Exception) -> None:
        self.encoded, self.cause = encoded, cause


class Runner:
    """Raises `InvalidTypeError` or `InvalidValueError` for a model that cannot be run."""

    def __init__(self, model: Any, processor: Any, kv_dtype: object) -> None:
        self.model = unwrap(model)
        check_architecture(self.model)
        self.adapters = Adapters(model)
        self.vision = Vision(self.model, processor)
        self.lock = _locks.setdefault(self.model, threading.RLock())
        self._form = self.model.dtype, self.model.device
        self._selects_rows = "logits_to_keep" in inspect.signature(self.model.forward).parameters
        with self.lock, Interrupts() as interrupts:
            self.look()
            self.shape = self._probe()
            self.scales = Scales(self._compare(interrupts), self.shape.dtype, kv_dtype)

    def look(self) -> None:
        """Take in what the model's owner has done to it since the last call."""
        form = self.model.dtype, self.model.device
        if form != self._form:
            raise StateError(
                f"the model is now {form[0]} on {form[1]}, and this engine was built for {self._form[0]} on "
                f"{self._form[1]}: build a new Engine"
            )
        self.survey = Survey(self.model)
        check_unmerged(self.survey)

    def examine_again(self, interrupts: Interrupts) -> None:
        """Repeat the constructor's tests on a model that has changed. Raises `StateError` unless it still passes."""
        try:
            check_architecture(self.model)
            if (shape := self._probe()) != self.shape:
                self._check_layers(len(shape.windows))
                raise StateError("the model's heads or windows have changed, so build a new Engine")
            self._compare(interrupts)
        except InvalidValueError as error:
            raise StateError(f"the model has changed, and now {error}") from error

    def sample_activations(self) -> list[Tensor]:
        with self._inference(None):
            return sample_activations(self.model, self.configs)

    def forward(
        self, pool: KVPool, layout: Layout, inputs: list[Encoded], rows: list[int], interrupts: Interrupts
    ) -> Tensor:
        """The logits `[len(rows), vocabulary]`. `inputs` are those of the layout's sequences, and share one adapter."""
        logits, peaks = self._forward(pool, layout, inputs, rows, interrupts, finds_peaks=self.scales.can_clamp)
        if peaks:
            self.scales.warn_if_clamped(torch.stack(peaks))
        return logits

    def _probe(self) -> Shape:
        self.configs = text_configs(self.model)
        with self._inference(None):
            return probe(self.model, self.configs)

    def _compare(self, interrupts: Interrupts) -> Tensor:
        """Check our output against the model's own. Returns the largest K and V that each layer gave, `[layers, 2]`."""
        found = []

        def forward(pool: KVPool, layout: Layout) -> Tensor:
            logits, peaks = self._forward(pool, layout, [], layout.logit_rows.tolist(), interrupts, finds_peaks=True)
            found.append(torch.stack(peaks))
            return logits

        with self._inference(None):
            check_agreement(self.model, self.configs, self.shape, forward)
        return torch.stack(found).amax(0)

    def _forward(
        self,
        pool: KVPool,
        layout: Layout,
        inputs: list[Encoded],
        rows: list[int],
        interrupts: Interrupts,
        finds_peaks: bool,
    ) -> tuple[Tensor, list[Tensor]]:
        adapter = inputs[0].prompt.adapter if inputs else None
        with self._inference(None if adapter is None else str(adapter.name)):
            batch = pool.prepare(layout, shared_prefixes=len(inputs) > 1)
            layers = PagedLayers(batch, finds_peaks)
            with routed(self.configs, layers), interrupts.allowed():
                arguments: dict[str, Any] = {"input_ids": batch.token_ids[None], "position_ids": batch.positions[None]}
                if any(encoded.tiles for encoded in inputs):
                    self._add_images(layout, inputs, arguments)
                keep = torch.tensor(rows, dtype=torch.int64, device=pool.device)
                if self._selects_rows:
                    arguments["logits_to_keep"] = 0 if len(rows) == len(layout.token_ids) else keep
                logits: Tensor = self.model(**arguments, use_cache=False, return_dict=True).logits[0]
        self._check_layers(layers.calls)  # Or KV is missing, and the step must not commit.
        return logits if self._selects_rows else logits[keep], layers.peaks

    def _check_layers(self, count: int) -> None:
        if count != len(self.shape.windows):
            raise StateError(
                f"{count} of the model's {len(self.shape.windows)} attention layers used the pool: "
                "its layers have changed, so build a new Engine"
            )

    @contextmanager
    def _inference(self, adapter: str | None) -> Iterator[None]:
        # Dropout, or a caller's autocast, would put KV in the cache that the same prompt would not give again.
        with (
            torch.inference_mode(),
            torch.autocast(self._form[1].type, enabled=False),
            overriding(self.survey.training, training=False),
            self.adapters.only(adapter, self.survey),
            ExitStack() as stack,
        ):
            # Compiled code would be compiled again for our attention and for each new shape.
            for module, uncompiled in self.survey.compiled:
                stack.enter_context(overriding([module], **uncompiled))
            yield

    def _add_images(self, layout: Layout, inputs: list[Encoded], arguments: dict[str, Any]) -> None:
        """Put in the image rows that this step computes, and three-part positions if a prompt has them."""
        embeddings = positions = None
        bounds = layout.query_start.tolist()
        for encoded, row, next_row, end in zip(inputs, bounds, bounds[1:], layout.seq_lens.tolist()):
            start = end - (next_row - row)
            for tile in encoded.tiles if start < len(encoded.prompt) else ():
                span = tile.span
                low, high = max(start, span.start), min(end, span.start + span.length)
                if low < high:
                    if embeddings is None:
                        embeddings = self.model.get_input_embeddings()(arguments.pop("input_ids"))
                        arguments["inputs_embeds"] = embeddings
                    try:
                        features = self.vision.features(tile, encoded.prompt)[low - span.start : high - span.start]
                    except Exception as error:
                        raise BadInputError(encoded, error) from error
                    embeddings[0, row + low - start : row + high - start] = features
            if encoded.positions is not None:
                if positions is None:
                    positions = np.tile(layout.positions, (3, 1))
                # Generated tokens count on from the prompt's highest position.
                positions[:, row:next_row] += encoded.positions.max() + 1 - len(encoded.prompt)
                in_prompt = encoded.positions[:, start:end]
                positions[:, row : row + in_prompt.shape[1]] = in_prompt
        if positions is not None:
            arguments["position_ids"] = torch.from_numpy(positions)[:, None].to(self._form[1])
