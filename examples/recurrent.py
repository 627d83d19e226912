"""The engine of engine.py for a hybrid model: a recurrent layer sits between its two attention layers.

    python examples/recurrent.py

The pool keeps one working state for each running sequence. The manager says when to copy one into the pool's blocks
as a checkpoint, and when to start from one. Each of eight chats gets a second turn, which resumes from the first.
"""

import torch
from engine import HEAD_DIM, KV_HEADS, VOCAB, WIDTH, Engine, Model, generate_without_cache
from torch import nn
from torch.nn import functional as F

from prefixkv.pool import KV, State

STATE_HEADS, STATE_DIM = 2, 64
STATE_SHAPE = STATE_HEADS, STATE_DIM, STATE_DIM


class RecurrentLayer(nn.Module):
    """Gated linear attention: each token fades the state a little, and adds its key times its value."""

    def __init__(self):
        super().__init__()
        self.project = nn.Linear(WIDTH, 4 * STATE_HEADS * STATE_DIM)
        self.out = nn.Linear(STATE_HEADS * STATE_DIM, WIDTH)

    def forward(self, x, state):
        """Run one sequence's tokens x[T, width], and advance its `state` in place."""
        q, k, v, gate = self.project(F.rms_norm(x, (WIDTH,))).unflatten(-1, (4, STATE_HEADS, STATE_DIM)).unbind(1)
        decay = torch.sigmoid(gate + 5)  # A long memory, so that a wrong state would change the output.
        outputs = []
        for at in range(len(x)):
            state.mul_(decay[at, :, :, None]).add_(k[at, :, :, None] * v[at, :, None, :])
            outputs.append(torch.einsum("hk,hkv->hv", q[at], state).flatten())
        return x + 2 * self.out(F.rms_norm(torch.stack(outputs), (STATE_HEADS * STATE_DIM,)))


class HybridModel(Model):
    specs = KV(KV_HEADS, HEAD_DIM), State([STATE_SHAPE]), KV(KV_HEADS, HEAD_DIM)

    def __init__(self):
        super().__init__()
        self.recurrent = RecurrentLayer()

    @torch.inference_mode()
    def forward(self, token_ids, positions, attend, rows, lengths=None, states=None):
        """The packed sequences have these `lengths` and `states`. By default there is one, which starts here."""
        x = self.layers[0](self.embedding(token_ids), positions, attend, 0)
        sequences = zip(x.split(lengths or len(x)), states or [torch.zeros(STATE_SHAPE)])
        x = torch.cat([self.recurrent(tokens, state) for tokens, state in sequences])
        x = self.layers[1](x, positions, attend, 2)
        return self.head(F.rms_norm(x[rows], (WIDTH,)))


class HybridEngine(Engine):
    def __init__(self, model, max_running=4, **options):
        super().__init__(model, max_running=max_running, **options)
        [self.states] = self.pool.states(1)

    def run_model(self, step):
        batch = self.pool.prepare(step.layout)  # This also saves, copies, zeroes and loads the states.
        lengths = (step.query_start[1:] - step.query_start[:-1]).tolist()
        states = [self.states[index] for index in step.seq_indices]
        return self.model(batch.token_ids, batch.positions, batch.attend, step.logit_rows, lengths, states)


def main():
    torch.manual_seed(0)
    model = HybridModel()
    engine = HybridEngine(model)
    system = torch.randint(VOCAB, (200,)).tolist()
    chats, agree = [system[:] for _ in range(8)], True
    for turn in (1, 2):
        before = engine.manager.stats()
        for chat in chats:
            chat += torch.randint(VOCAB, (60,)).tolist()
        jobs = [engine.submit(chat, max_new_tokens=12) for chat in chats]
        engine.run()
        for chat, job in zip(chats, jobs):
            agree &= job.output == generate_without_cache(model, chat, 12)
            chat += job.output
        after = engine.manager.stats()
        reused, total = after.cached_tokens - before.cached_tokens, after.prompt_tokens - before.prompt_tokens
        print(f"turn {turn}: {reused} of {total} prompt tokens reused, {after.checkpoints} checkpoints kept")
    print("outputs equal those without a cache:", agree)


if __name__ == "__main__":
    main()
