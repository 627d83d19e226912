"""The engine of engine.py with overlapped scheduling: each step is planned while the one before it still runs.

    python examples/overlapped.py

A worker thread stands for the device. Sampled tokens stay there and feed the next step directly; the scheduler
plans with unknown tokens, and learns their ids one step late.
"""

from concurrent.futures import ThreadPoolExecutor

import torch
from engine import Engine, main

from prefixkv import CapacityError


class OverlappedEngine(Engine):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.device = ThreadPoolExecutor(1)  # Runs work in order, as a stream does.
        self.in_flight = None  # The open step, and the future of its sampled tokens.

    def run(self):
        super().run()
        self.collect()

    def step(self):
        try:
            step = self.manager.plan(self.jobs, max_tokens=self.max_tokens, preempt=True)
        except CapacityError:
            if not self.in_flight:
                raise
            self.collect()  # The token that does not fit may be its last, which needs no slot.
            return
        launched = self.launch(step) if step.sequences else None
        self.collect()
        self.in_flight = launched

    def launch(self, step):
        previous, sampled = self.in_flight or (None, None)
        sources = {sequence: at for at, sequence in enumerate(previous.ready)} if previous else {}
        feeds = [(row, sources[seq]) for seq, row in zip(step.ready, step.logit_rows) if seq in sources]
        for sequence in step.ready:
            sequence.append_unknown()
        return step, self.device.submit(self.forward, step.layout, feeds, sampled)

    def forward(self, layout, feeds, sampled):
        """On the device. `feeds` pairs each row whose token is unknown with its place among the last samples."""
        batch = self.pool.prepare(layout)
        if feeds:
            rows, places = torch.tensor(feeds).unbind(1)
            batch.token_ids[rows] = sampled.result()[places]
        return self.model(batch.token_ids, batch.positions, batch.attend, layout.logit_rows).argmax(-1)

    def collect(self):
        if self.in_flight:
            (step, sampled), self.in_flight = self.in_flight, None
            with step:
                for sequence, token in zip(step.ready, sampled.result().tolist()):
                    if not sequence.closed:  # One that stopped a step ago was planned once too often.
                        sequence.resolve(token)
                        self.emit(sequence, token)


if __name__ == "__main__":
    main(OverlappedEngine)
