"""A host with real tiers. Its "KV" is a hash of all that KV depends on, so every block that it hits is verified."""

import hashlib
import time

import numpy as np
import torch

from prefixkv import BlockManager, Prompt
from prefixkv.pool import KVPool
from prefixkv.tiers import Tiers

SIZE = 4
PATIENCE = 60  # Seconds, for what must happen however loaded the machine is.


def ids(first, last):
    return list(range(first, last + 1))


def make_pool(num_blocks=8, **options):
    sizes = {"num_layers": 2, "num_kv_heads": 1, "head_dim": 8, "block_size": SIZE, "backend": "reference"}
    return KVPool(num_blocks=num_blocks, **sizes | options)


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


class Rig:
    def __init__(self, num_blocks=8, model="m", pool=None, recurrent=None, **options):
        self.pool = pool or make_pool(num_blocks)
        hybrid = {"recurrent": recurrent, "max_running": 1} if recurrent else {}
        self.manager = BlockManager(self.pool.num_blocks, SIZE, model=model, windows=self.pool.windows, **hybrid)
        self.recurrent = recurrent
        self.tiers = Tiers(self.manager, self.pool, **{"timeout": PATIENCE} | options)
        self.version = 0  # Of what the host can invalidate.
        self._hashes = None, []  # Of the last prompt.

    def kv(self, prompt, column, group):
        if self._hashes[0] is not prompt:
            self._hashes = prompt, self.manager.block_hashes(prompt)
        name = repr((self._hashes[1][column], group, self.version)).encode()
        return np.frombuffer(hashlib.shake_128(name).digest(self.pool.bytes_per_block), np.uint8).copy()

    def state(self, prompt, position):
        return np.stack([self.kv(prompt, position // SIZE - 1, f"state {n}") for n in range(self.recurrent.blocks)])

    def serve(self, prompt, max_tokens=None, **options):
        """Run a prompt to its end, and return its hit."""
        prompt = prompt if isinstance(prompt, Prompt) else Prompt(prompt)
        with self.manager.open(prompt, **options) as seq:
            while seq.num_pending:
                with self.manager.plan([seq], max_tokens=max_tokens) as step:
                    assert not step.starved
                    if step.sequences:
                        self.forward(prompt, step)
                self.tiers.pump(wait=not step.sequences)
            while self.tiers.pump(wait=True):
                pass
            self.manager.check()
            return seq.num_cached

    def forward(self, prompt, step, at=0):
        start, end = int(step.positions[step.query_start[at]]), int(step.seq_lens[at])
        for _, *blocks in step.states.saves.tolist():
            self.pool.write_blocks(blocks, torch.from_numpy(self.state(prompt, start)))
        for _, *blocks in step.states.loads.tolist():
            assert np.array_equal(self.pool.read_blocks(blocks), self.state(prompt, start)), "a wrong state was read"
        for group, window in enumerate(self.pool.windows):
            table = step.block_tables(group)[at]
            for column in range(max(0, start - window + 1) // SIZE if window else 0, start // SIZE):
                held = self.pool.read_blocks([table[column]])[0].numpy()
                assert np.array_equal(held, self.kv(prompt, column, group)), "wrong KV was read"
            for column in range(start // SIZE, -(-end // SIZE)):
                junk = np.full(self.pool.bytes_per_block, 0xEE, np.uint8)
                data = self.kv(prompt, column, group) if column < end // SIZE else junk
                self.pool.write_blocks([table[column]], torch.from_numpy(data)[None])

    def serve_together(self, prompts):
        """Run prompts as one queue, each in a single chunk, and return their hits."""
        everyone = [self.manager.open(prompt) for prompt in prompts]
        queue = dict(zip(everyone, prompts))
        while queue:
            with self.manager.plan(queue) as step:
                for at, seq in enumerate(step.sequences):
                    self.forward(queue[seq], step, at)
            for seq in step.ready:
                del queue[seq]
                seq.close()
            self.tiers.pump(wait=not step.sequences)
        return [seq.num_cached for seq in everyone]

    def evict_all(self):
        self.serve([7777] * (self.pool.num_blocks // len(self.pool.windows) * SIZE), store=False, max_cached=0)
        assert self.manager.stats().cached_blocks == 0

    def faults(self):
        return {kind: count for kind, count in self.tiers.stats().faults.items() if count}

    def hit(self, prompt):
        """The hit from the tiers alone. Nothing new is saved."""
        self.evict_all()
        return self.serve(prompt, store=False)


def fill(store, *prompts, **options):
    """What an earlier process left in `store`."""
    rig = Rig(store=store, **options)
    for prompt in prompts:
        rig.serve(prompt)
    assert rig.tiers.flush()
    rig.tiers.close()
    return rig


def files(directory):
    """The entries, most recently used first: for a single prompt, in its order."""
    return sorted(directory.rglob("*.kv"), key=lambda path: -path.stat().st_mtime_ns)


def logged(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "prefixkv.tiers"]
