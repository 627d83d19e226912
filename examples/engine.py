"""A complete continuous-batching engine on prefixkv, with its own small model.

    python examples/engine.py

It has chunked prefill, prefix reuse and preemption. The weights are random, so the tokens mean nothing; what
matters is that they equal those of the same model with no cache at all.
"""

from dataclasses import dataclass, field

import torch
from torch import nn
from torch.nn import functional as F

from prefixkv import CapacityError, Sequence
from prefixkv.pool import KV, KVPool

VOCAB, WIDTH, LAYERS, HEADS, KV_HEADS, HEAD_DIM = 512, 128, 2, 4, 2, 32


def rotate(x, positions):
    """Rotary position embedding of x[T, heads, dim]."""
    angles = positions[:, None, None] * 1e4 ** -torch.linspace(0, 1, HEAD_DIM // 2, device=x.device)
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], dim=-1)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * HEAD_DIM)
        self.out = nn.Linear(HEADS * HEAD_DIM, WIDTH)
        self.mlp = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
        nn.init.normal_(self.qkv.weight, std=0.15)  # Sharp attention, so that wrong KV would change the output.

    def forward(self, x, positions, attend, index):
        heads = self.qkv(F.rms_norm(x, (WIDTH,))).unflatten(-1, (-1, HEAD_DIM))
        q, k, v = heads.split([HEADS, KV_HEADS, KV_HEADS], dim=1)
        x = x + self.out(attend(index, rotate(q, positions), rotate(k, positions), v).flatten(1))
        return x + self.mlp(x)


class Model(nn.Module):
    """A decoder over packed tokens. It knows nothing of sequences or blocks: `attend` does."""

    specs = (KV(KV_HEADS, HEAD_DIM),) * LAYERS

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCAB, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))
        self.head = nn.Linear(WIDTH, VOCAB)

    @torch.inference_mode()
    def forward(self, token_ids, positions, attend, rows):
        x = self.embedding(token_ids)
        for index, layer in enumerate(self.layers):
            x = layer(x, positions, attend, index)
        return self.head(F.rms_norm(x[rows], (WIDTH,)))


@dataclass
class Job:
    max_new_tokens: int
    stop_token: int | None = None
    output: list[int] = field(default_factory=list)
    error: Exception | None = None

    @property
    def is_done(self):
        return len(self.output) >= self.max_new_tokens or self.output[-1:] == [self.stop_token]


class Engine:
    def __init__(self, model, num_blocks=256, block_size=16, max_tokens=128, max_running=None, **options):
        self.model = model
        self.max_tokens = max_tokens
        self.pool = KVPool.from_layers(
            model.specs, num_blocks=num_blocks, block_size=block_size, max_running=max_running
        )
        self.pool.warmup()
        self.manager = self.pool.new_manager(**options)
        self.jobs: dict[Sequence, Job] = {}  # In order of arrival, so the newest is the first to be preempted.

    def submit(self, prompt, max_new_tokens, stop_token=None):
        """Can be called between any two steps. Opening takes no blocks, so there is no separate queue."""
        job = Job(max_new_tokens, stop_token)
        if not job.is_done:
            self.jobs[self.manager.open(prompt)] = job
        return job

    def run(self):
        while self.jobs:
            try:
                self.step()
            except CapacityError as error:  # It has outgrown the pool; the others go on.
                self.finish(error.sequence).error = error

    def step(self):
        with self.manager.plan(self.jobs, max_tokens=self.max_tokens, preempt=True) as step:
            if step.sequences:
                tokens = self.run_model(step).argmax(-1).tolist()
                step.append(tokens)
                for sequence, token in zip(step.ready, tokens):
                    self.emit(sequence, token)

    def run_model(self, step):
        batch = self.pool.prepare(step.layout)
        return self.model(batch.token_ids, batch.positions, batch.attend, step.logit_rows)

    def emit(self, sequence, token):
        self.jobs[sequence].output.append(token)
        if self.jobs[sequence].is_done:
            self.finish(sequence)

    def finish(self, sequence):
        sequence.close()
        return self.jobs.pop(sequence)


def generate_without_cache(model, prompt, max_new_tokens):
    """The reference: every token from a full forward pass with dense attention."""

    def attend(layer, *qkv):
        q, k, v = (x.transpose(0, 1) for x in qkv)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(0, 1)

    tokens = list(prompt)
    for _ in range(max_new_tokens):
        logits = model(torch.tensor(tokens), torch.arange(len(tokens)), attend, -1)
        tokens.append(int(logits.argmax()))
    return tokens[len(prompt) :]


def main(engine_class=Engine):
    torch.manual_seed(0)
    model = Model()
    system = torch.randint(VOCAB, (200,)).tolist()
    prompts = [system + torch.randint(VOCAB, (10 + n,)).tolist() for n in range(8)]
    engine = engine_class(model, num_blocks=24)  # Small enough to force preemption.
    jobs = [engine.submit(prompt, max_new_tokens=40) for prompt in prompts]
    engine.run()
    agree = all(job.output == generate_without_cache(model, prompt, 40) for job, prompt in zip(jobs, prompts))
    stats = engine.manager.stats()
    print(f"{stats.cached_tokens} of {stats.prompt_tokens} prompt tokens reused, {stats.preemptions} preemptions")
    print("outputs equal those without a cache:", agree)


if __name__ == "__main__":
    main()
