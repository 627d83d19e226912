"""A model with every kind of layer, through a real manager and pool, against the same model without a cache."""

import pytest
import torch

from prefixkv import BlockManager, Recurrent
from prefixkv.attention import paged_attention, write_kv
from prefixkv.errors import InvalidTypeError, InvalidValueError
from prefixkv.pool import KV, KVPool, Latent, SharedKV, State
from prefixkv.tiers import Tiers
from tests.attention.cases import assert_close, dense
from tests.pool.host import WHERE

HEADS = 2
STATE = State([(300,), (3, 5)], [torch.float64, torch.float32])
SPECS = [KV(1, 32, window=6), STATE, KV(2, 48, 32), Latent(40, 32, chunk=16), None, SharedKV(0), STATE, SharedKV(3)]
PROMPT = list(range(1, 42))  # Its checkpoint is at 24.


def project(layer, spec, states):
    """q, k and v from the model's state after each token, so a wrong state shows in every layer's KV."""
    kv_heads = getattr(spec, "num_kv_heads", 1)
    shapes = (HEADS, spec.head_dim), (kv_heads, spec.head_dim), (kv_heads, spec.v_head_dim)
    q, k, v = (
        (states[:, None, None] * (layer + part + torch.arange(heads * dim).view(heads, dim))).sin().float()
        for part, (heads, dim) in enumerate(shapes)
    )
    return q, k, k[..., : spec.v_head_dim] if isinstance(spec, Latent) else v


def recur(state, tokens):
    """The state after each token. It is a small integer that depends on all of them."""
    return torch.tensor([state := (31 * state + int(token) + 1) % 1009 for token in tokens], dtype=torch.float64)


class Host:
    def __init__(self, specs=SPECS, draft_states=False, **options):
        sizes = {"block_size": 4, "num_blocks": 160, "max_running": 2}
        self.specs, self.pool = specs, KVPool.from_layers(specs, **sizes | options)
        self.manager = self.pool.new_manager(model="m", draft_states=draft_states)
        self.states = [x for layer, spec in enumerate(specs) if spec is STATE for x in self.pool.states(layer)]
        for x in self.states:
            x.fill_(torch.nan)

    def step(self, sequences, attend=lambda batch, *rest: batch.attend(*rest), **options):
        with self.manager.plan(sequences, **options) as step:
            batch, histories, new = self.pool.prepare(step.layout), [], []
            for i, seq in enumerate(step.sequences):
                histories.append(recur(0, list(seq.tokens)[: step.seq_lens[i]]))
                tokens = step.token_ids[step.query_start[i] : step.query_start[i + 1]]
                new.append(self.advance(int(batch.seq_indices[i]), tokens))
                assert torch.equal(new[-1], histories[-1][-len(tokens) :]), "a wrong state was read"
            for layer, spec in enumerate(self.specs):
                if isinstance(spec, KV | Latent | SharedKV) and new:
                    self.check_layer(batch, attend, layer, histories, new)
            step.append([(7 * len(seq) + i) % 200 for i, seq in enumerate(step.ready)])
        return step

    def advance(self, index, tokens):
        [start] = torch.cat([x[index].double().flatten() for x in self.states]).unique().tolist()
        states = recur(start, tokens)
        for x in self.states:
            x[index] = states[-1]
        return states

    def check_layer(self, batch, attend, layer, histories, new):
        source = getattr(self.specs[layer], "source", layer)
        spec, expected = self.specs[source], []
        for history, own in zip(histories, new):
            q, k, v = project(source, spec, history)
            expected.append(dense(q[-len(own) :], k, v, window=spec.window, chunk=spec.chunk)[0])
        inputs = project(source, spec, torch.cat(new))[: 1 if source != layer else 2 + isinstance(spec, KV)]
        assert_close(attend(batch, layer, *(x.to(self.pool.device) for x in inputs)), torch.cat(expected))

    def serve(self, prompt, pump=lambda wait: None, **options):
        with self.manager.open(prompt) as seq:
            while len(seq) < len(prompt) + 2:
                pump(wait=not self.step([seq], **options).sequences)
            return seq.num_cached


@pytest.mark.parametrize("where", WHERE, ids=lambda where: "-".join(where.values()))
def test_a_hit_resumes_every_kind_of_layer_and_another_prompt_misses(where):
    host = Host(**where)
    assert host.pool.recurrent.blocks > 1 and len(host.pool.groups) > 2
    assert [host.serve(prompt) for prompt in (PROMPT, [*PROMPT[:30], 99], [99, *PROMPT[1:30]])] == [0, 24, 0]


@pytest.mark.parametrize("specs", [[STATE, None, STATE], [STATE, KV(1, 5), KV(1, 7, 2)]], ids=["no-kv", "odd-bytes"])
def test_checkpoints_fit_any_blocks(specs):
    host = Host(specs, num_blocks=600)
    assert [host.serve(PROMPT, max_tokens=9) for _ in range(2)] == [0, 24]


def test_a_fork_gets_a_copy_of_the_state():
    host = Host()
    parent = host.manager.open(PROMPT[:10])
    host.step([parent])
    child = parent.fork()
    assert len(host.step([parent, child]).states.copies) == 1
    host.step([child, parent])


def test_a_tier_restores_states_into_another_pool(tmp_path):
    hits = []
    for specs in (SPECS, SPECS, [*SPECS, STATE]):
        host = Host(specs)
        with Tiers(host.manager, host.pool, store=tmp_path, timeout=60) as tiers:
            hits.append(host.serve(PROMPT, tiers.pump))
            assert tiers.flush()
    assert hits == [0, 24, 0]
    with pytest.raises(InvalidValueError, match="recurrent=Recurrent"):
        Tiers(BlockManager(160, 4, groups=host.pool.groups, model="m"), host.pool, store=tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "states are not those of this pool"),
        ({"recurrent": Recurrent(1), "max_running": 2}, "states are not those of this pool"),
        ({"max_running": 3}, "uses index 2: .* max_running=2"),
    ],
)
def test_a_step_with_other_states_is_refused_before_any_is_touched(options, message):
    host = Host()
    recurrent = {"recurrent": host.pool.recurrent} if options else {}
    manager = BlockManager(160, 4, groups=host.pool.groups, **recurrent | options)
    with pytest.raises(InvalidValueError, match=message):
        host.pool.prepare(manager.plan([manager.open([n]) for n in range(3)]).layout)
    assert all(x.isnan().all() for x in host.states)


@pytest.mark.parametrize(
    ("layer", "given", "error", "message"),
    [
        (3, 3, InvalidValueError, "takes no v: its V is the first columns of k"),
        (7, 2, InvalidValueError, "takes no k: it reads the KV of another"),
        (3, 1, InvalidTypeError, "k must be a torch.Tensor"),
        (1, 3, InvalidValueError, "layer 1 has no KV"),
        (4, 3, InvalidValueError, "layer 4 has no KV"),
    ],
)
def test_inputs_that_do_not_suit_the_layer(layer, given, error, message):
    host = Host()
    batch = host.pool.prepare(host.manager.plan([host.manager.open([1])]).layout)
    with pytest.raises(error, match=message):
        batch.attend(layer, *project(3, SPECS[3], torch.ones(1))[:given])
    assert not host.pool.read_blocks(range(160)).any()


def test_padded_indices_touch_no_sequences_state():
    host = Host()
    buffers = host.pool.fixed_buffers(max_tokens=2, max_sequences=2, max_blocks=2)
    sequences = [host.manager.open([n]) for n in (1, 2)]
    for running in (sequences, sequences[:1]):
        with host.manager.plan(running) as step:
            batch = host.pool.prepare(step.layout, buffers=buffers)
            host.states[0][batch.seq_indices] += 1
            step.append([3] * len(running))
    assert batch.seq_indices.tolist() == [0, -1]
    assert [host.states[0][seq.index].unique().tolist() for seq in sequences] == [[2], [1]]


@pytest.mark.parametrize("as_layer", [int, torch.tensor])
def test_every_kind_of_layer_compiles(as_layer):
    torch._dynamo.reset()
    compiled = torch.compile(lambda batch, *rest: batch.attend(*rest), fullgraph=True, backend="aot_eager")
    host = Host()
    seq = host.manager.open(PROMPT[:18])
    host.step([seq], attend=lambda batch, layer, *inputs: compiled(batch, as_layer(layer), *inputs))
    host.step([seq])  # reads what the compiled step wrote


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_a_compiled_forward_leaves_the_bytes_of_an_eager_one(compiler):
    def forward(batch, states, x):
        for state in states:
            state[batch.seq_indices] += 1
        return batch.attend(0, x, x, x) + batch.attend(torch.tensor(2), 2 * x, x, x)

    def with_the_two_calls(batch, caches, x):
        write_kv(x, -x, *caches, batch.slots(0))
        return paged_attention(x, *caches, batch.block_tables(0), batch.query_start, batch.seq_lens)

    def run(wrap):
        host, x = Host([KV(1, 32), STATE, KV(1, 32), STATE]), torch.linspace(-1, 1, 96).view(3, 1, 32)
        batch = host.pool.prepare(host.manager.plan([host.manager.open([1, 2, 3])]).layout)
        outputs = wrap(forward)(batch, host.states, x), wrap(with_the_two_calls)(batch, host.pool.caches(0), x)
        return outputs, host.states, host.pool.read_blocks(range(160))

    torch._dynamo.reset()
    compiled = run(lambda function: torch.compile(function, fullgraph=True, backend=compiler))
    torch.testing.assert_close(compiled, run(lambda function: function), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("as_layer", "num_graphs"), [(torch.tensor, 1), (int, 12)])
def test_twelve_equal_layers_compiled_one_by_one(as_layer, num_graphs):
    class Layer(torch.nn.Module):
        def __init__(self, number):
            super().__init__()
            self.number = as_layer(number)

        def forward(self, batch, q, k, v):
            return batch.attend(self.number, q, k, v)

    torch._dynamo.reset()
    graphs, layers = [], [Layer(number) for number in range(12)]

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    for layer in layers:
        layer.compile(backend=backend, fullgraph=True, dynamic=False)
    host = Host([*[KV(2, 32)] * 12, STATE])
    with torch._dynamo.config.patch(recompile_limit=12):
        for first in (1, 2):  # a second step, with a `Batch` of its own
            seq = host.manager.open([first, 5, 6])
            host.step([seq], attend=lambda batch, number, *inputs: layers[number](batch, *inputs))
    assert len(graphs) == num_graphs
