"""Activated LoRA: where it starts in a prompt, whether it can be kept from what comes before, and keeping it so."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from prefixkv import Adapter, Layout
from prefixkv.hf._survey import wrapping


def invoked(adapter: Adapter | None, invocation: list[int], tokens: NDArray[np.int32]) -> Adapter | None:
    """As in PEFT, it starts at the first token of its last invocation, and without one the base model answers."""
    if adapter is None or not invocation:
        return adapter
    starts = np.arange(len(tokens) - len(invocation) + 1)
    for offset, token in enumerate(invocation):
        starts = starts[tokens[starts + offset] == token]
    return replace(adapter, start=int(starts[-1])) if len(starts) else None


def find_obstacle(name: str, layers: dict[Any, str], run_text: Callable[[], int]) -> str | None:
    """Why the adapter cannot start at a position. `run_text` runs the base model, and says on how many tokens."""
    shapes: dict[Any, set[tuple[int, ...]]] = {layer: set() for layer in layers}

    def record(layer: Any, own: Callable[..., Any], x: Tensor, *args: Any, **kwargs: Any) -> Any:
        shapes[layer].add(tuple(x.shape[:-1]))
        return own(x, *args, **kwargs)

    for layer, path in layers.items():
        if type(getattr(layer, "lora_variant", {}).get(name)).__name__ != "ALoraLinearVariant":
            return f"its part in {path[1:]} acts before the invocation too (as modules_to_save and trained tokens do)"
    with wrapping(layers, record):
        count = run_text()
    for layer, path in layers.items():
        # PEFT counts rows back from the end of any layer's input, which means nothing unless they are the tokens.
        if not shapes[layer] or shapes[layer] - {(1, count), (count, 1)}:
            return f"{path[1:]} does not take the prompt's tokens as one row, so leave it out of target_modules"
    return None


def active_rows(layout: Layout, adapters: list[Adapter], device: torch.device) -> Tensor | None:
    """`[1, rows]`: which are at or past their sequence's start. `None` if all are."""
    active = layout.positions >= np.repeat([adapter.start for adapter in adapters], np.diff(layout.query_start))
    return None if active.all() else torch.tensor(active[None], device=device)


@dataclass(frozen=True)
class Gate:
    """Takes the place of PEFT's variant, which can only act on the end of a row, and a packed row has many ends.

    Attributes:
        active: from `active_rows`.
        in_view: narrows that to the rows on which a recurrent layer is running, if one is.
        logit_rows: all that the head is given.
    """

    active: Tensor | None
    in_view: Callable[[Tensor], Tensor]
    logit_rows: Tensor

    def forward(self, layer: Any, active_adapter: str, x: Tensor, result: Tensor, **_: Any) -> Tensor:
        down, up = layer.lora_A[active_adapter], layer.lora_B[active_adapter]
        adapted: Tensor = (result + up(down(x.to(down.weight.dtype))) * layer.scaling[active_adapter]).to(result.dtype)
        if self.active is None:
            return adapted
        active, rows = self.in_view(self.active), result.shape[:-1]
        if active.numel() != rows.numel():
            active = active[:, self.logit_rows]
        return torch.where(active.reshape(*rows, 1), adapted, result)
