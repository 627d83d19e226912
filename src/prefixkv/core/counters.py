"""What a manager counts as things happen."""

from dataclasses import dataclass


@dataclass
class Counters:
    """Each is a field of `Stats`."""

    open_sequences: int = 0
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    preemptions: int = 0
    resumed_tokens: int = 0
    resumed_cached_tokens: int = 0
    evicted_blocks: int = 0
    invalidated_blocks: int = 0
    merged_blocks: int = 0
    copied_blocks: int = 0
    loaded_blocks: int = 0
    saved_checkpoints: int = 0
    restored_checkpoints: int = 0
    received_tokens: int = 0
