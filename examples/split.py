"""Split prefill and decode: one process computes each prompt's KV, and sends it to another, which generates.

    python examples/split.py

The two talk over gloo on loopback. Only the blocks that the decoding side lacks are sent. One transfer comes short and
one fails, and the decoding side computes what is missing.
"""

import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from engine import VOCAB, Engine, Model
from tensor_parallel import join_on_loopback

PREFILL, DECODE, NEW_TOKENS = 0, 1, 12
BREAKS_AFTER = {1: 2, 2: 0}  # For these requests, the link breaks after so many blocks.


def prefill(model):
    engine = Engine(model)
    while (request := receive(DECODE)) is not None:
        number, tokens, first_column = request
        with engine.manager.open(tokens) as sequence:
            while sequence.num_pending:
                with engine.manager.plan([sequence], max_tokens=engine.max_tokens) as step:
                    engine.run_model(step)
            # The sequence holds its blocks until they have been read.
            blocks = sequence.block_ids()[first_column:][: BREAKS_AFTER.get(number)]
            send(len(blocks), DECODE)
            dist.send(engine.pool.read_blocks(blocks), DECODE)


def decode(model, prompts):
    """Requests arrive one a step, and those before them go on generating. Returns each one's new tokens."""
    engine, jobs = Engine(model), []
    for number, prompt in enumerate(prompts):
        jobs.append(engine.submit(prompt, NEW_TOKENS))
        sequence, size = list(engine.jobs)[-1], engine.manager.block_size
        sequence.receive(len(prompt) - 1)  # The last token is computed here, for its logits.
        while (positions := sequence.receiving) is None:
            engine.step()
        first_column = positions.start // size
        send((number, prompt[:-1], first_column), PREFILL)
        engine.step()  # The others do not wait for it.
        blocks = sequence.block_ids()[first_column:][: receive(PREFILL)]
        data = torch.empty(len(blocks), engine.pool.bytes_per_block, dtype=torch.uint8)
        dist.recv(data, PREFILL)
        engine.pool.write_blocks(blocks, data)
        sequence.received(min(positions.stop, positions.start + len(blocks) * size))
        print(f"request {number}: hit {positions.start}, received {sequence.num_computed - positions.start}, ", end="")
        print(f"left to compute {sequence.num_pending}")
    send(None, PREFILL)
    engine.run()
    assert engine.manager.stats().held_blocks == 0
    return [job.output for job in jobs]


def send(message, rank):
    dist.send_object_list([message], rank)


def receive(rank):
    dist.recv_object_list(box := [None], rank)
    return box[0]


def run(rank, directory):
    join_on_loopback(rank, directory)
    torch.manual_seed(0)
    model = Model()
    system = torch.randint(VOCAB, (100,)).tolist()
    prompts = [system + torch.randint(VOCAB, (60 + n,)).tolist() for n in range(4)]
    if rank == PREFILL:
        prefill(model)
    else:
        outputs, engine = decode(model, prompts), Engine(model)
        jobs = [engine.submit(prompt, NEW_TOKENS) for prompt in prompts]
        engine.run()
        print("equal to one process:", outputs == [job.output for job in jobs])
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        torch.multiprocessing.spawn(run, (Path(temporary),), nprocs=2)
