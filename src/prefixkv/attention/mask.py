"""Which keys each query row sees: always one run of positions, `[first_key, end_key)`."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from prefixkv.core.cache.kinds import Chunked, Window


class Mask(NamedTuple):
    """The options of `paged_attention` that bound that run. Without any, a row sees all keys up to its own."""

    window: int | None = None
    chunk: int | None = None
    visible_until: Tensor | None = None

    @property
    def is_local(self) -> bool:
        """Whether rows can lose sight of their first keys."""
        return self.window is not None or self.chunk is not None

    def key_ranges(self, positions: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Each row's `first_key` and `end_key`, on the host. The Triton kernels derive the same in `visible_keys`."""
        first_keys = np.zeros_like(positions)
        for kind, size in ((Window, self.window), (Chunked, self.chunk)):
            if size is not None:
                first_keys = np.maximum(first_keys, kind(size).first_position(positions))
        if self.visible_until is None:
            return first_keys, positions + 1
        return first_keys, self.visible_until.numpy(force=True).astype(np.int64)
