"""Learns how much of a prompt's end the next turn drops or changes."""

from __future__ import annotations

from collections import deque

TEMPLATE_TOKENS = 16
"""Chat templates drop or change up to so many: a thinking marker, say."""
MAX_TOKENS = 1024
"""A request that leaves a prompt before its last so many is no next turn."""

_NUM_TURNS = 256  # How many are remembered.
_REVIEW_EVERY = 16


class Margin:
    """Some hosts rewrite more, such as a whole last message. If that is common, prompts get an earlier point too."""

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._turns: deque[tuple[int, int]] = deque(maxlen=_NUM_TURNS)
        self._num_observed = 0
        self.tokens = TEMPLATE_TOKENS
        self.is_mostly_wide = False

    def measure(self, prompt_length: int, num_columns: int, limit: int) -> tuple[int, int] | None:
        """A request repeats so many columns of a prompt. Return what to `observe`, unless it is no next turn."""
        num_repeated = num_columns * self._block_size
        num_rewritten = max(0, prompt_length - num_repeated - self._block_size + 1)
        return (num_rewritten, num_repeated) if num_rewritten <= min(limit, num_repeated // 4) else None

    def observe(self, num_rewritten: int, num_repeated: int) -> None:
        """A request has repeated so many tokens of the last turn's prompt, and not the rest."""
        self._turns.append((num_rewritten, num_repeated))
        self._num_observed += 1
        if not self._num_observed % _REVIEW_EVERY:
            self._review()

    def _review(self) -> None:
        """Choose the margin that would have lost the fewest tokens: each turn loses it, and one beyond it loses all."""
        turns, lost = sorted(self._turns, reverse=True), 0
        wide = [turn for turn in turns if turn[0] > TEMPLATE_TOKENS]
        losses = []
        for num_rewritten, num_repeated in wide:
            tokens = num_rewritten + -num_rewritten % self._block_size
            losses.append((lost + tokens * len(turns), tokens))
            lost += num_repeated
        # A second point for every prompt is worth its memory only if many need it.
        self.tokens = min(losses)[1] if len(wide) > len(turns) / 8 else TEMPLATE_TOKENS
        self.is_mostly_wide = len(wide) > len(turns) * 3 / 4
