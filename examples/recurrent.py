"""The engine of engine.py for a hybrid model: a recurrent layer sits between its two attention layers.

    python examples/recurrent.py

The engine keeps one working state for each running sequence. The manager says when to copy one into blocks of the KV
pool as a checkpoint, and when to start from one. Each of eight chats gets a second turn, which resumes from the first.
"""

import torch
from engine import VOCAB, WIDTH, Engine, Model, generate_without_cache
from torch import nn
from torch.nn import functional as F

from prefixkv import BlockManager, Recurrent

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
    def __init__(self):
        super().__init__()
        self.recurrent = RecurrentLayer()

    @torch.inference_mode()
    def forward(self, token_ids, positions, attend, rows, lengths=None, states=None):
        """The packed sequences have these `lengths` and `states`. By default there is one, which starts here."""
        x = self.layers[0](self.embedding(token_ids), positions, attend, 0)
        sequences = zip(x.split(lengths or len(x)), states or [torch.zeros(STATE_SHAPE)])
        x = torch.cat([self.recurrent(tokens, state) for tokens, state in sequences])
        x = self.layers[1](x, positions, attend, 1)
        return self.head(F.rms_norm(x[rows], (WIDTH,)))


class HybridEngine(Engine):
    def __init__(self, model, num_blocks=256, block_size=16, max_tokens=128, max_running=4, prefix_cache=True):
        super().__init__(model, num_blocks, block_size, max_tokens)
        self.states = torch.empty(max_running, *STATE_SHAPE)
        self.state_bytes = self.states.flatten(1).view(torch.uint8)
        num_checkpoint_blocks, remainder = divmod(self.state_bytes.shape[1], self.pool.bytes_per_block)
        assert not remainder, "pad the state to whole blocks"
        self.manager = BlockManager(
            num_blocks,
            block_size,
            windows=self.pool.windows,
            recurrent=Recurrent(num_checkpoint_blocks),
            max_running=max_running,
            prefix_cache=prefix_cache,
        )

    def run_model(self, step):
        self.prepare_states(step.states)
        batch = self.pool.prepare(step.layout)
        lengths = (step.query_start[1:] - step.query_start[:-1]).tolist()
        states = [self.states[index] for index in step.seq_indices]
        return self.model(batch.token_ids, batch.positions, batch.attend, step.logit_rows, lengths, states)

    def prepare_states(self, work):
        """In this order: a state is saved or copied before its index is given to another sequence."""
        for index, *blocks in work.saves.tolist():
            self.pool.write_blocks(blocks, self.state_bytes[index].view(len(blocks), -1))
        for source, destination in work.copies.tolist():
            self.states[destination] = self.states[source]
        for index in work.zeros.tolist():
            self.states[index] = 0
        for index, *blocks in work.loads.tolist():
            self.state_bytes[index] = self.pool.read_blocks(blocks).flatten()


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
