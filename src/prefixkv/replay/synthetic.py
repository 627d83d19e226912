"""Made-up multi-turn traffic, for trying the command with no trace at hand."""

from __future__ import annotations

import random
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from prefixkv.replay._trace import Request, Trace

NAME = "synthetic chat (made up, not a measurement)"


def synthetic_trace(conversations: int = 1200) -> Trace:
    """Chats under a few system prompts. Most end after one turn, and the longer one is, the likelier it goes on."""
    return Trace(NAME, sorted(_chats(conversations), key=lambda request: request.timestamp or 0))


def _chats(conversations: int) -> Iterator[Request]:
    rng = random.Random(0)

    def text(median: int) -> NDArray[np.int32]:
        length = 1 + int(median * min(rng.lognormvariate(0, 0.7), 6))
        return np.arange(length, dtype=np.int32) + np.int32(rng.randrange(2**30))

    systems, start = [text(300) for _ in range(6)], 0.0
    for _ in range(conversations):
        now = start = start + rng.expovariate(1 / 1500)
        history, has_document = rng.choice(systems), rng.random() < 0.25
        for turn in range(20):
            history = np.concatenate([history, text(3000 if has_document and not turn else 150)])
            answer = text(120)
            yield Request(history, len(history), timestamp=now, output_length=len(answer), output=answer)
            if rng.random() > (0.75 if turn else 0.15 if has_document else 0.4):
                break
            history = np.concatenate([history, answer])
            now += 30 * len(answer) + 45_000 * rng.lognormvariate(0, 0.7)
