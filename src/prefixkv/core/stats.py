"""What an operator charts."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class Stats:
    """A snapshot from `BlockManager.stats()`. `free_blocks + cached_blocks + held_blocks == num_blocks`."""

    num_blocks: int
    """The size of the pool."""
    free_blocks: int
    """Blocks that hold nothing."""
    cached_blocks: int
    """Published blocks that nothing holds: they can be hit or evicted."""
    held_blocks: int
    """Blocks held by a sequence, an open step or a transfer."""
    open_sequences: int
    """Sequences that are not closed."""
    leases: int
    """Leases from `retain` that have not ended."""

    # The rest only grow.
    requests: int
    """Requests whose first step has committed. A fork or a resumption is not a new request."""
    prompt_tokens: int
    """The prompt tokens of those requests."""
    cached_tokens: int
    """The part of `prompt_tokens` that was reused."""
    preemptions: int
    """Times that a sequence gave its blocks back."""
    resumed_tokens: int
    """The tokens that preempted sequences had when they ran again."""
    resumed_cached_tokens: int
    """The part of `resumed_tokens` that was reused."""
    evicted_blocks: int
    """Published blocks dropped to make room."""
    invalidated_blocks: int
    """Published blocks dropped by `invalidate` and `clear`."""
    merged_blocks: int
    """Blocks that were computed twice, and given up for the published copy."""
    copied_blocks: int
    """Blocks copied before a write, for forks, truncation and partial hits."""
    loaded_blocks: int
    """Blocks that arrived from a tier."""
    saved_checkpoints: int = 0
    """Recurrent states that committed steps have saved."""
    restored_checkpoints: int = 0
    """Recurrent states that committed steps have loaded, one for each hit."""

    checkpoints: int = 0
    """The checkpoints in the cache now. Their blocks count as cached, or as held while they are read."""
    received_tokens: int = 0
    """The tokens whose KV came from another engine, by `Sequence.receive`. It only grows."""

    @property
    def hit_rate(self) -> float:
        """`cached_tokens / prompt_tokens`, or 0 before the first request."""
        return self.cached_tokens / self.prompt_tokens if self.prompt_tokens else 0.0
