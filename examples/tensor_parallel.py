"""Tensor parallelism: rank 0 plans, and every rank holds its share of the KV heads, with tiers of its own.

    python examples/tensor_parallel.py

It starts two processes that talk over gloo on loopback. Only attention is split here, since that is the part that
concerns prefixkv; a real engine splits the other weights too.
"""

import os
import socket
import tempfile
from collections import defaultdict
from datetime import timedelta
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from engine import HEAD_DIM, KV_HEADS, LAYERS, VOCAB, Engine, Model

from prefixkv import BlockManager
from prefixkv.pool import KVPool
from prefixkv.tiers import TierWorker

WORLD_SIZE, NUM_BLOCKS, BLOCK_SIZE, NEW_TOKENS = 2, 12, 16, 8


class Rank:
    """What every process does. It has no manager: all that it knows of a step is in the message."""

    def __init__(self, model, store):
        self.model, self.rank = model, dist.get_rank()
        heads = KV_HEADS // WORLD_SIZE
        self.pool = KVPool(
            num_layers=LAYERS, num_kv_heads=heads, head_dim=HEAD_DIM, num_blocks=NUM_BLOCKS, block_size=BLOCK_SIZE
        )
        self.tiers = TierWorker(self.pool, store=store, shard=(self.rank, WORLD_SIZE))

    def follow(self):
        while (message := broadcast(None)) is not None:
            self.execute(*message)

    def execute(self, transfers, layout):
        """Returns the logits, and each rank's report of the transfers that have ended."""
        for transfer in transfers:  # Before the step, which overwrites the blocks of spills.
            self.tiers.submit(transfer)
        logits = None
        if len(layout.seq_lens):
            batch = self.pool.prepare(layout)
            logits = self.model(batch.token_ids, batch.positions, partial(self.attend, batch), layout.logit_rows)
        reports = [None] * WORLD_SIZE
        dist.all_gather_object(reports, self.tiers.poll(wait=logits is None))
        return logits, reports

    def attend(self, batch, layer, *qkv):
        own = batch.attend(layer, *(x.chunk(WORLD_SIZE, dim=1)[self.rank] for x in qkv)).contiguous()
        shares = [torch.empty_like(own) for _ in range(WORLD_SIZE)]
        dist.all_gather(shares, own)
        return torch.cat(shares, dim=1)


class Planner:
    """What rank 0 does besides."""

    def __init__(self, rank):
        self.rank = rank
        self.manager = BlockManager(NUM_BLOCKS, BLOCK_SIZE, model="the example's model, seed 0")
        self.transfers = self.manager.transfers()
        self.transfers.enable_spills()
        self.reported = defaultdict(list)

    def generate(self, prompts):
        """For each prompt, its new tokens and its hit."""
        sequences = [self.manager.open(prompt) for prompt in prompts]
        outputs = {sequence: [] for sequence in sequences}
        while (running := [s for s in sequences if len(outputs[s]) < NEW_TOKENS]) or self.transfers.pending:
            with self.manager.plan(running, max_tokens=128, preempt=True) as step:
                message = self.transfers.take(), step.layout
                logits, reports = self.rank.execute(*broadcast(message))
                if step.sequences:
                    step.append(tokens := logits.argmax(-1).tolist())
                    for sequence, token in zip(step.ready, tokens):
                        outputs[sequence].append(token)
                        if len(outputs[sequence]) == NEW_TOKENS:
                            sequence.close()
            self.finish(reports)
        return [(outputs[sequence], sequence.num_cached) for sequence in sequences]

    def finish(self, reports):
        """A transfer ends when it has ended on every rank, and a block has arrived only if all its shares have."""
        for report in reports:
            for transfer_id, results in report.items():
                self.reported[transfer_id].append(results)
                if len(self.reported[transfer_id]) == WORLD_SIZE:
                    self.transfers.finish(transfer_id, np.all(self.reported.pop(transfer_id), axis=0))


def broadcast(message):
    box = [message]
    dist.broadcast_object_list(box, src=0)
    return box[0]


def serve(model, prompts, store):
    """One life of the engine, from an empty pool. Returns the results on rank 0."""
    rank, results = Rank(model, store), None
    with rank.tiers:
        if rank.rank == 0:
            results = Planner(rank).generate(prompts)
            broadcast(None)
        else:
            rank.follow()
    return results


def join_on_loopback(rank, directory):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
    meeting = (directory / "rendezvous").as_uri()
    dist.init_process_group("gloo", meeting, timedelta(minutes=5), world_size=WORLD_SIZE, rank=rank)


def run(rank, directory):
    join_on_loopback(rank, directory)
    torch.manual_seed(0)
    model = Model()
    system = torch.randint(VOCAB, (100,)).tolist()
    prompts = [system + torch.randint(VOCAB, (20 + n,)).tolist() for n in range(4)]
    lives = {
        "cold start": serve(model, prompts, directory / "store"),
        "restart": serve(model, prompts, directory / "store"),
        "restart with rank 1's store lost": serve(model, prompts, directory / ("empty" if rank else "store")),
    }
    dist.destroy_process_group()
    if rank == 0:
        engine = Engine(model)
        jobs = [engine.submit(prompt, NEW_TOKENS) for prompt in prompts]
        engine.run()
        for name, results in lives.items():
            agree = [tokens for tokens, _ in results] == [job.output for job in jobs]
            print(f"{name}: hits {[hit for _, hit in results]}, equal to one process: {agree}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        torch.multiprocessing.spawn(run, (Path(temporary),), nprocs=WORLD_SIZE)
