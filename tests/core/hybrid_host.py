"""A host for hybrid models, at block size 16. The state machine's device checks every state and block that it reads."""

from itertools import accumulate

import numpy as np

from prefixkv import BlockManager, Recurrent
from tests.core.machine.shadow import Device

CHECKPOINT = 4  # Blocks.


def text(number, length):
    return [10_000 * number + position for position in range(length)]


def fingerprints(tokens):
    return np.array(list(accumulate(tokens, lambda *pair: hash(pair), initial=0))[1:], np.int64)


class Host:
    def __init__(self, num_blocks=1000, windows=(None,), recurrent=Recurrent(CHECKPOINT), max_running=4, **options):  # noqa: B008
        self.manager = BlockManager(
            num_blocks, 16, windows=windows, recurrent=recurrent, max_running=max_running, **options
        )
        kinds = [("window" if window else "full", window) for window in windows]
        self.device = Device(num_blocks, 16, kinds, recurrent.blocks if recurrent else 0, max_running)
        self.open, self.stats = self.manager.open, self.manager.stats

    def launch(self, *sequences, **options):
        """Plan a step and run it, but leave it open."""
        step = self.manager.plan(sequences, **options)
        prints = [fingerprints(seq.tokens[:end].tolist()) for seq, end in zip(step.sequences, step.seq_lens)]
        self.device.run(step.layout, prints)
        return step

    def step(self, *sequences, **options):
        step = self.launch(*sequences, **options)
        step.commit()
        return step

    def compute(self, *sequences):
        """Run them until nothing is pending, and return how many tokens that took."""
        count = 0
        while any(seq.num_pending for seq in sequences):
            step = self.step(*sequences)
            assert step.sequences
            count += len(step.positions)
        self.manager.check()
        return count

    def start(self, prompt, **options):
        self.compute(seq := self.open(prompt, **options))
        return seq

    def serve(self, prompt, reply=(), **options):
        """Compute `prompt`, decode `reply`, and return the hit."""
        with self.start(prompt, **options) as seq:
            for token in reply:
                seq.append(token)
                self.step(seq)
            return seq.num_cached

    def hit(self, prompt):
        return self.serve(prompt, store=False)

    def fill(self, length=320, first=1000):
        """Serve prompts that nobody repeats, until a whole pool of them has been evicted."""
        number, goal = first, self.stats().evicted_blocks + self.manager.num_blocks
        while self.stats().evicted_blocks < goal:
            self.serve(text(number := number + 1, length))
