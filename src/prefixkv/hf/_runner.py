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

from prefixkv import Step
from prefixkv.errors import StateError
from prefixkv.hf._adapters import Adapters, check_unmerged
from prefixkv.hf._attention import PagedLayers, routed, text_configs
from prefixkv.hf._encoding import Encoded
from prefixkv.hf._interrupts import Interrupts
from prefixkv.hf._probe import probe
from prefixkv.hf._support import check_architecture, unwrap
from prefixkv.hf._survey import Survey, overriding
from prefixkv.hf._vision import Vision
from prefixkv.pool import KVPool

# A forward pass switches the model's attention and adapters, so engines that share a model take turns.
_locks: WeakKeyDictionary[Any, threading.RLock] = WeakKeyDictionary()


class Runner:
    """Raises `InvalidTypeError` or `InvalidValueError` for a model that cannot be run."""

    def __init__(self, model: Any, processor: Any) -> None:
        self.model = unwrap(model)
        check_architecture(self.model)
        self.adapters = Adapters(model)
        self.vision = Vision(self.model, processor)
        self.lock = _locks.setdefault(self.model, threading.RLock())
        self._configs = text_configs(self.model)
        self._form = self.model.dtype, self.model.device
        self._selects_rows = "logits_to_keep" in inspect.signature(self.model.forward).parameters
        with self.lock, Interrupts():
            self.look()
            with self._inference(None):
                self.shape = probe(self.model, self._configs)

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

    def forward(
        self, pool: KVPool, step: Step, inputs: list[Encoded], rows: list[int], interrupts: Interrupts
    ) -> Tensor:
        """The logits `[len(rows), vocabulary]`. `inputs` are those of `step.sequences`, and share one adapter."""
        adapter = inputs[0].prompt.adapter
        with self._inference(None if adapter is None else str(adapter.name)):
            batch = pool.prepare(step.layout, shared_prefixes=len(inputs) > 1)
            layers = PagedLayers(batch)
            with routed(self._configs, layers), interrupts.allowed():
                arguments: dict[str, Any] = {"input_ids": batch.token_ids[None], "position_ids": batch.positions[None]}
                if any(encoded.tiles for encoded in inputs):
                    self._add_images(step, inputs, arguments)
                keep = torch.tensor(rows, dtype=torch.int64, device=pool.device)
                if self._selects_rows:
                    arguments["logits_to_keep"] = 0 if len(rows) == len(step.token_ids) else keep
                logits: Tensor = self.model(**arguments, use_cache=False, return_dict=True).logits[0]
        if layers.calls != len(self.shape.windows):  # Then KV is missing, and the step must not commit.
            raise StateError(
                f"{layers.calls} of the model's {len(self.shape.windows)} attention layers used the pool: "
                "its layers have changed, so build a new Engine"
            )
        return logits if self._selects_rows else logits[keep]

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

    def _add_images(self, step: Step, inputs: list[Encoded], arguments: dict[str, Any]) -> None:
        """Put in the image rows that this step computes, and three-part positions if a prompt has them."""
        embeddings = positions = None
        bounds = step.query_start.tolist()
        for encoded, row, next_row, end in zip(inputs, bounds, bounds[1:], step.seq_lens.tolist()):
            start = end - (next_row - row)
            for tile in encoded.tiles if start < len(encoded.prompt) else ():
                span = tile.span
                low, high = max(start, span.start), min(end, span.start + span.length)
                if low < high:
                    if embeddings is None:
                        embeddings = self.model.get_input_embeddings()(arguments.pop("input_ids"))
                        arguments["inputs_embeds"] = embeddings
                    features = self.vision.features(tile, encoded.prompt)[low - span.start : high - span.start]
                    embeddings[0, row + low - start : row + high - start] = features
            if encoded.positions is not None:
                if positions is None:
                    positions = np.tile(step.positions, (3, 1))
                # Generated tokens count on from the prompt's highest position.
                positions[:, row:next_row] += encoded.positions.max() + 1 - len(encoded.prompt)
                in_prompt = encoded.positions[:, start:end]
                positions[:, row : row + in_prompt.shape[1]] = in_prompt
        if positions is not None:
            arguments["position_ids"] = torch.from_numpy(positions)[:, None].to(self._form[1])
