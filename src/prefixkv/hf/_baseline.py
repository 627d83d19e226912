"""Notices by its effect a change that no look at the model shows, such as a patch deep inside a library."""

from __future__ import annotations

import torch
from torch import Tensor


class Baseline:
    """What the model computed on a few tokens when it got its name.

    Attributes:
        differs: whether it computed something else at the last comparison, so that its name does not stand for it.
    """

    def __init__(self) -> None:
        self._name = ""
        self._activations: list[Tensor] = []
        self.differs = False

    def compare(self, name: str, activations: list[Tensor]) -> None:
        if name == self._name:
            self.differs = not all(map(_is_close, activations, self._activations))
        elif not self.differs:  # Under a new name, nothing can show that the hidden change has been undone.
            self._name, self._activations = name, activations


def _is_close(new: Tensor, old: Tensor) -> bool:
    """Another number of threads may round in another way."""
    tolerance = max(1e-4, 2 * torch.finfo(old.dtype).eps)
    new, old = new.float().nan_to_num(0, 0, 0), old.float().nan_to_num(0, 0, 0)
    return new.shape == old.shape and bool((new - old).norm() <= tolerance * old.norm())
