"""The smallest host: a pool, a manager, and a stand-in model whose every output is checked against float64."""

import zlib

import torch

from prefixkv.pool import KVPool
from tests.attention.cases import INTERPRETED, assert_close, dense

HEADS, KV_HEADS, DIM = 6, 2, 32
WHERE = [{"backend": "triton"}] if INTERPRETED else [{"backend": "cpu"}, {"backend": "reference"}]
if torch.cuda.is_available() and not INTERPRETED:
    WHERE.append({"backend": "triton", "device": "cuda"})


def make_pool(**options):
    sizes = {"num_layers": 2, "num_kv_heads": KV_HEADS, "head_dim": DIM, "block_size": 4, "num_blocks": 64}
    return KVPool(**sizes | options)


class Host:
    def __init__(self, partial_hits=False, **options):
        self.pool, self.options = make_pool(**options), options
        self.layers = options.get("num_layers", 2)
        for layer in range(self.layers):
            for cache in self.pool.caches(layer):
                cache.copy_(torch.full(cache.shape, torch.nan))
        self.manager = self.pool.new_manager(partial_hits=partial_hits)

    def project(self, layer, tokens):
        """q, k and v for every position, each a function of the layer and of all the tokens so far."""
        seeds = (zlib.crc32(bytes([layer, *tokens[: i + 1]])) for i in range(len(tokens)))
        rows = [torch.randn(HEADS + 2 * KV_HEADS, DIM, generator=torch.Generator().manual_seed(s)) for s in seeds]
        q, k, v = torch.stack(rows).to(self.pool.dtype).split([HEADS, KV_HEADS, KV_HEADS], dim=1)
        return q, k, v[..., : self.options.get("v_head_dim", DIM)]

    def stored(self, x, name, layer):
        scale = self.options.get(name, 1.0)
        scale = scale if isinstance(scale, float) else scale[layer]
        return (x.float() / scale).to(self.pool.kv_dtype).double() * scale

    def step(self, sequences, *, max_tokens=None, scoring=None, attend=None, **prepare):
        """Plan and run one step, then append a token to those that are ready. Returns the batch and the layout."""
        scoring = scoring or {}
        with self.manager.plan(sequences, max_tokens=max_tokens) as step:
            layout = step.layout
            batch = self.pool.prepare(layout, **prepare)
            starts, lengths = layout.query_start.tolist(), layout.seq_lens.tolist()
            for layer in range(self.layers):
                window, inputs, expected = self.pool.windows[self.pool.group_of(layer)], [], []
                assert window == self.options.get("layer_windows", [None] * self.layers)[layer]
                for seq, start, end, length in zip(step.sequences, starts, starts[1:], lengths):
                    q, k, v = self.project(layer, [int(token) for token in seq.tokens][:length])
                    inputs.append([x[start - end :] for x in (q, k, v)])
                    k, v = self.stored(k, "k_scale", layer), self.stored(v, "v_scale", layer)
                    expected.append(dense(inputs[-1][0], k, v, window=window, **scoring)[0])
                padding = len(batch.token_ids) - starts[-1]
                inputs.append([x.new_full((padding, *x.shape[1:]), torch.nan) for x in inputs[0]])
                expected.append(expected[0].new_zeros((padding, *expected[0].shape[1:])))
                q, k, v = (torch.cat(parts).to(self.pool.device) for parts in zip(*inputs))
                got = attend(batch, layer, q, k, v) if attend else batch.attend(layer, q, k, v, **scoring)
                assert_close(got, torch.cat(expected))
            step.append([(7 * len(seq) + i) % 200 for i, seq in enumerate(step.ready)])
        return batch, layout
