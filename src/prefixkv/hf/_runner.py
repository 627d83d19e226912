"""Runs one step through the model as one packed row, and leaves the model as it was."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from prefixkv import Layout
from prefixkv.errors import InvalidValueError, StateError
from prefixkv.hf._activation import Gate, active_rows
from prefixkv.hf._adapters import Adapters, check_unmerged
from prefixkv.hf._agreement import check_agreement
from prefixkv.hf._attention import PAGED, PagedLayers, custom_attention, implemented_by, routed
from prefixkv.hf._encoding import Encoded
from prefixkv.hf._interrupts import Interrupts
from prefixkv.hf._media.features import merging
from prefixkv.hf._media.library import Library
from prefixkv.hf._media.support import Support
from prefixkv.hf._media_rows import MediaRows
from prefixkv.hf._probe import Probe
from prefixkv.hf._scales import Scales
from prefixkv.hf._structure import originals_of_copies
from prefixkv.hf._support import check_architecture, unwrap
from prefixkv.hf._survey import Survey, overriding
from prefixkv.hf._tracing import sample_tokens, selects_rows
from prefixkv.pool import KVPool

# A forward pass switches the model's attention and adapters, so engines that share a model take turns.
_locks: WeakKeyDictionary[Any, threading.RLock] = WeakKeyDictionary()
_NO_PEAKS = torch.empty(0, 2, device="cpu")
_TRIAL_TOKENS = 7


class Runner:
    """Raises `InvalidTypeError` or `InvalidValueError` for a model that cannot be run."""

    _probe: Probe

    def __init__(self, model: Any, processor: Any, kv_dtype: object, expand_latent: bool) -> None:
        self.model = unwrap(model)
        check_architecture(self.model)
        self.adapters = Adapters(model, self._run_text)
        self.library = Library(self.model, processor, lambda: self._inference(None))
        self.lock = _locks.setdefault(self.model, threading.RLock())
        self._form, self._selects_rows = (self.model.dtype, self.model.device), selects_rows(self.model)
        self._expand_latent, self._has_processor = expand_latent, processor is not None
        with self.lock, Interrupts() as interrupts:
            self.look()
            self._examine()
            self.shape = self._probe.shape
            self.scales = Scales(self._compare(interrupts), self.shape.dtype, kv_dtype)

    @property
    def configs(self) -> list[Any]:
        return self._probe.configs

    def find_replaced_code(self) -> list[Any]:
        """The model's functions that a step does without."""
        return [*custom_attention(self.configs), *self._probe.find_replaced_methods()]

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
        passed = self._probe, self.library.support  # The owner may undo a change that fails.
        try:
            check_architecture(self.model)
            self._examine()
            if self._probe.shape != self.shape:
                self._check_layers(len(self._probe.shape.attention))
                raise StateError("the model's heads or windows have changed, or its states, so build a new Engine")
            self._compare(interrupts)
            passed = self._probe, self.library.support
        except InvalidValueError as error:
            raise StateError(f"the model has changed, and now {error}") from error
        finally:
            self._probe, self.library.support = passed

    def sample_activations(self) -> list[Tensor]:
        with self._inference(None):
            return self._probe.sample_activations()

    def forward(
        self, pool: KVPool, layout: Layout, inputs: list[Encoded], rows: list[int], interrupts: Interrupts
    ) -> Tensor:
        """The logits `[len(rows), vocabulary]`.

        `inputs` are those of the layout's sequences. They share one adapter, but each has its own start.
        """
        logits, peaks = self._forward(pool, layout, inputs, rows, interrupts, finds_peaks=self.scales.can_clamp)
        if len(peaks):
            self.scales.warn_if_clamped(peaks)
        return logits

    def _examine(self) -> None:
        with self._inference(None):
            self._probe = Probe(self.model, self._expand_latent)
            self.library.support = Support(self.model, self._probe, self._has_processor)

    def _run_text(self) -> int:
        with self._inference(None):
            self._probe.trace(sample_tokens(self.model, _TRIAL_TOKENS))
        return _TRIAL_TOKENS

    def _compare(self, interrupts: Interrupts) -> Tensor:
        """Check our output against the model's own. Returns the largest K and V that each layer gave, `[layers, 2]`."""
        found = []

        def forward(pool: KVPool, layout: Layout) -> Tensor:
            logits, peaks = self._forward(pool, layout, [], layout.logit_rows.tolist(), interrupts, finds_peaks=True)
            found.append(peaks)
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
    ) -> tuple[Tensor, Tensor]:
        adapter, device = inputs[0].prompt.adapter if inputs else None, pool.device
        with self._inference(None if adapter is None else str(adapter.name)):
            batch = pool.prepare(layout, shared_prefixes=len(inputs) > 1)
            with implemented_by(self.configs, PAGED), interrupts.allowed():  # So that it builds no masks.
                media = MediaRows(self.library, layout, inputs)
            arguments: dict[str, Any] = {"input_ids": batch.token_ids[None], "position_ids": batch.positions[None]}
            if media.positions is not None:
                arguments["position_ids"] = torch.from_numpy(media.positions)[:, None].to(device)
            keep = torch.tensor(rows, dtype=torch.int64, device=device)
            if self._selects_rows:
                arguments["logits_to_keep"] = 0 if len(rows) == len(layout.token_ids) else keep
            visible_until = {}
            if media.visible_until is not None:
                bounds = torch.from_numpy(media.visible_until).to(device)
                visible_until = dict.fromkeys(self.library.support.two_way_layers, bounds)
            layers = PagedLayers(batch, self.shape.attention, visible_until, finds_peaks)
            copies = originals_of_copies(self.survey) if adapter else {}
            with (
                routed(self.configs, layers),
                self._probe.running(pool, layout, batch.positions, copies) as in_view,
                self._gating(layout, inputs, in_view, keep),
                merging(self.model, media.features) if media.features else nullcontext(),
                interrupts.allowed(),
            ):
                logits: Tensor = self.model(**arguments, use_cache=False, return_dict=True).logits[0]
        self._check_layers(layers.calls)  # Or KV is missing, and the step must not commit.
        return logits if self._selects_rows else logits[keep], torch.stack(layers.peaks) if layers.peaks else _NO_PEAKS

    def _gating(
        self, layout: Layout, inputs: list[Encoded], in_view: Callable[[Tensor], Tensor], keep: Tensor
    ) -> AbstractContextManager[None]:
        adapters = [each.prompt.adapter for each in inputs if each.prompt.adapter]
        if not adapters or not self.adapters.is_activated(name := str(adapters[0].name)):
            return nullcontext()
        return self.adapters.gating(name, Gate(active_rows(layout, adapters, keep.device), in_view, keep))

    def _check_layers(self, count: int) -> None:
        if count != len(self.shape.attention):
            raise StateError(
                f"{count} of the model's {len(self.shape.attention)} attention layers used the pool: "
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
