"""Turns media into spans, and into features only for the tiles that a step computes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from prefixkv import Media, Prompt, digest
from prefixkv.errors import InvalidValueError, StateError
from prefixkv.hf._media.clips import copy_audio, copy_video
from prefixkv.hf._media.features import Features, count_rows, encode_tile
from prefixkv.hf._media.images import copy_image
from prefixkv.hf._media.items import Item, Memory, Tile
from prefixkv.hf._media.modalities import AUDIO, IMAGE, MODALITIES, VIDEO, Modality
from prefixkv.hf._media.placing import Run, find_runs, share_out, without_generated
from prefixkv.hf._media.processing import Processor
from prefixkv.hf._media.sources import read_source
from prefixkv.hf._media.support import Support
from prefixkv.hf._media.tiles import Inputs
from prefixkv.hf._patches import same_objects
from prefixkv.hf._tracing import sample_tokens

_COPIERS = {IMAGE: copy_image, VIDEO: copy_video, AUDIO: copy_audio}
_TAIL_ROWS = 64


class Library:
    """`inference` gives the context in which the base model runs."""

    support: Support  # Set, and set again, by whoever probes the model.

    def __init__(self, model: Any, processor: Any, inference: Callable[[], AbstractContextManager[None]]) -> None:
        self._model, self._inference = model, inference
        self.processor = Processor(model, processor)
        self._memory = Memory()
        self._epoch = 0  # Counts `clear`s, after which the encoder may be another.
        self._objects: dict[Modality, list[Any]] = {}  # Of the processor that filled the memory.
        self._treats_alone: dict[tuple[Modality, bool, str], bool] = {}

    def clear(self) -> None:
        """Drop what is remembered, since the model has changed. Queued items are remembered again as they run."""
        self._epoch += 1
        self._memory.clear()

    def forget(self) -> None:
        """As `clear`, and nothing of the items that have arrived so far outlives their requests."""
        self.clear()
        self._memory = Memory()

    def read(self, modality: Modality, given: Sequence[Any], salt: str | bytes | None, nested: bool) -> list[Item]:
        """`nested` is as for `Processor.process`."""
        if not given:
            return []
        self.support.check(modality)
        objects, settings = self.processor.look(modality)
        if not same_objects(objects, self._objects.setdefault(modality, objects)):
            self.forget()
            self._objects, self._treats_alone = {modality: objects}, {}
        sources = [read_source(modality.name, index, each, _COPIERS[modality]) for index, each in enumerate(given)]
        nested, memory, items = nested and modality is IMAGE and len(sources) > 1, self._memory, []
        together = len(sources) > 1 and not self._is_each_alone(modality, nested, settings)
        nested &= together
        for group in [sources] if together else [[source] for source in sources]:
            key = digest(modality.name, [source.content for source in group], nested, settings, salt)
            outline = memory.outlines.get(key) or memory.keep(key, *self.processor.process(modality, group, nested))
            items.append(Item(modality, group, nested, key, outline, memory))
        return items

    def place(self, tokens: NDArray[np.int32], items: list[Item]) -> list[Tile]:
        """Pair the tiles with their placeholders. Raises `InvalidValueError` unless they match exactly."""
        tiles = []
        for modality in MODALITIES:
            own = [
                (item, index)
                for item in items
                if item.modality is modality
                for index in range(len(item.outline.digests))
            ]
            for (item, index), runs in zip(own, self._find_shares(tokens, modality, own)):
                name = item.outline.digests[index]
                spans = [Media(at, length, name, self.support.is_atomic(modality, length)) for at, length in runs]
                tiles.append(Tile(item, index, spans))
        atomic = [span for tile in tiles for span in tile.spans if span.atomic]
        if {span.start for span in atomic} & {span.start + span.length for span in atomic}:
            raise InvalidValueError("two runs of placeholders touch, so the model would take them for one image")
        return tiles

    def positions(self, tokens: NDArray[np.int32], tiles: list[Tile]) -> NDArray[np.int64] | None:
        """`[axes, len(tokens) + 1]`, if they are not the KV positions. Further tokens count on from the last."""
        if not tiles:
            return None
        types, grids = np.zeros(len(tokens) + 1, np.int64), dict[str, list[Any]]()
        for tile in tiles:
            for span in tile.spans:
                types[span.start : span.start + span.length] = tile.item.modality.token_type
            for name, grid in tile.item.outline.grids.items() if tile.index == 0 else ():
                grids.setdefault(name, []).append(torch.as_tensor(grid, device="cpu"))
        joined = {name: torch.cat(each) for name, each in grids.items()}
        return self.support.positions(np.append(tokens, self._text_token()), types, joined)

    def features(self, tile: Tile, prompt: Prompt, first: int) -> Features:
        """From the tile's `first` placeholder on. The prompt's adapter must be active: it may adapt the encoder."""
        item, spans = tile.item, tile.spans
        adapter = None if prompt.adapter and prompt.adapter.start else prompt.adapter  # Such a one acts in no encoder.
        salt = None if spans[-1].start + spans[-1].length <= prompt.salt_start else prompt.salt  # As public as its KV.
        key = spans[0].digest, tuple(span.length for span in spans), adapter, salt, self._epoch
        remaining = sum(span.length for span in spans) - first
        if remaining <= _TAIL_ROWS and (tail := item.memory.tails.get(key)):
            return tail[-remaining:]
        features = item.memory.features.get(key)
        if features is None:
            tokens, is_placeholder = self._excerpt(prompt.tokens, spans)
            inputs, types = self._inputs(item)[tile.index], is_placeholder * item.modality.token_type
            self.support.check_positions(tokens, types, item.outline.grids, inputs)
            inputs = inputs | self.support.token_types(types)
            features = encode_tile(self._model, item.modality, item.name, tokens, is_placeholder, inputs)
            item.memory.features.put(key, features, features.nbytes)
            tail = features[-_TAIL_ROWS:].copy()
            item.memory.tails.put(key, tail, tail.nbytes)
        return features[first:]

    def _is_each_alone(self, modality: Modality, nested: bool, settings: str) -> bool:
        if (key := (modality, nested, settings)) not in self._treats_alone:
            self._treats_alone[key] = self.processor.treats_each_alone(modality, nested)
        return self._treats_alone[key]

    def _find_shares(
        self, tokens: NDArray[np.int32], modality: Modality, tiles: list[tuple[Item, int]]
    ) -> list[list[Run]]:
        config = self._model.config
        runs = find_runs(tokens, placeholder := modality.placeholder(config))
        is_one_each = len(runs) == len(tiles) and all(length > 1 for _, length in runs)
        if is_one_each and not any(item.outline.runs for item, _ in tiles):
            return [[run] for run in runs]  # The encoder will tell if they do not fit.
        needs = [item.outline.runs[index] if item.outline.runs else self._measure(item, index) for item, index in tiles]
        lengths = [length for need in needs for length in ([need] if isinstance(need, int) else need)]
        usual = {*lengths, *(self.processor.usual_image_lengths() if modality is IMAGE else ())}
        if modality is not IMAGE and runs and runs[0][0] == 0:  # No model has generated a prompt's first token.
            usual.add(runs[0][1])
        likely = without_generated(tokens, runs, usual, getattr(config, "vision_start_token_id", None))
        for candidates in (runs, likely):
            if (shares := share_out(candidates, needs)) is not None:
                return shares
        count = len({id(source) for item, _ in tiles for source in item.sources})
        raise InvalidValueError(
            f"the prompt's {modality.name} placeholders (token {placeholder}) come in runs of "
            f"{[length for _, length in runs]}, and the {count} given as {modality.argument}= need runs of {lengths}"
        )

    def _measure(self, item: Item, index: int) -> int:
        """Run the encoder to learn how many placeholders a tile fills."""
        key = item.key, index
        if (length := item.memory.lengths.get(key)) is None:
            with self._inference():
                length = count_rows(
                    self._model, item.modality, item.name, sample_tokens(self._model, 2), self._inputs(item)[index]
                )
            item.memory.lengths.put(key, length, 1)
        return length

    def _excerpt(self, tokens: NDArray[np.int32], spans: list[Media]) -> tuple[torch.Tensor, torch.Tensor]:
        """A tile's part of the prompt with a token on either side, and which of those are its own placeholders."""
        first, text = spans[0].start, self._text_token()
        excerpt = np.pad(tokens, 1, constant_values=text)[first : spans[-1].start + spans[-1].length + 2]
        is_own = np.zeros(len(excerpt), bool)
        for span in spans:
            is_own[span.start - first + 1 :][: span.length] = True
        excerpt[np.isin(excerpt, self._placeholders()) & ~is_own] = text
        device = self._model.device
        return torch.tensor(excerpt, dtype=torch.int64, device=device), torch.tensor(is_own, device=device)

    def _placeholders(self) -> list[int]:
        return [token for each in MODALITIES if (token := each.placeholder(self._model.config)) is not None]

    def _text_token(self) -> int:
        candidates: list[int] = sample_tokens(self._model, len(MODALITIES) + 1).tolist()
        return next(token for token in candidates if token not in self._placeholders())

    def _inputs(self, item: Item) -> list[Inputs]:
        tiles = item.memory.inputs.get(item.key)
        if tiles is None:
            outline, tiles = self.processor.process(item.modality, item.sources, item.nested)
            if outline.digests != item.outline.digests:
                self.forget()
                raise StateError(f"the processor changed while {item.name} was in use: send the request again")
            item.memory.keep(item.key, outline, tiles)
        return tiles
