"""`batch_invariant=True`: a row's bits depend on neither the batch, the hit nor the chunking."""

from itertools import pairwise

import pytest
import torch

from prefixkv.attention import paged_attention
from prefixkv.core.scheduling.sharing import find_shared_prefixes
from tests.attention.cases import INTERPRETED, Case, assert_close, two_way

LENGTH = 290 if INTERPRETED else 1100  # enough for the keys of a decode to be split
FIRST = LENGTH - 70


class Rows:
    """The last rows of one sequence, computed in different company."""

    def __init__(self, target, batch_invariant=True, **options):
        case = Case([(LENGTH, LENGTH - FIRST), (50, 9)], **{"heads": 3, "kv_heads": 1} | options)
        (self.q, *self.caches, self.tables, _, _), self.options, self.expected, _ = case.build(target.device)
        self.until = self.options.pop("visible_until")
        self.options |= {"backend": target.backend, "batch_invariant": batch_invariant, "return_lse": True}

    def run(self, *steps, share=False):
        """Each of `steps` is a sequence of the batch: `(first, end)` of the long one, or `None` for the other."""
        other = range(LENGTH - FIRST, len(self.q))
        rows = [other if step is None else range(step[0] - FIRST, step[1] - FIRST) for step in steps]
        tables = self.tables[[int(step is None) for step in steps]]
        starts = torch.tensor([0, *map(len, rows)]).cumsum(0).int()
        lengths = torch.tensor([50 if step is None else step[1] for step in steps]).int()
        shared = find_shared_prefixes(tables.cpu().numpy(), starts.numpy(), lengths.numpy(), 16) if share else None
        flat, arrays = [row for some in rows for row in some], (x.to(tables.device) for x in (tables, starts, lengths))
        extra = {"shared_prefixes": shared, "visible_until": None if self.until is None else self.until[flat]}
        out, lse = paged_attention(self.q[flat], *self.caches, *arrays, **self.options, **extra)
        assert_close(out, self.expected[flat])
        return dict(zip(flat, torch.cat([out.float(), lse[..., None]], 2).view(torch.int32).tolist()))

    def count_differences(self):
        whole, cuts = self.run((FIRST, LENGTH)), [FIRST, FIRST + 1, FIRST + 5, FIRST + 43, LENGTH - 1, LENGTH]
        others = [
            self.run((LENGTH - 1, LENGTH)),  # a decode
            self.run(None, (LENGTH - 20, LENGTH), None),  # after a longer hit, in a batch
            self.run(*pairwise(cuts)),  # in chunks
            self.run((LENGTH - 2, LENGTH - 1), (LENGTH - 1, LENGTH), share=True),
        ]
        return sum(bits != whole.get(row, bits) for some in others for row, bits in some.items())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": torch.bfloat16, "heads": 8, "kv_heads": 2, "dim": 64},
        {"dtype": torch.float16, "kv_dtype": torch.float8_e4m3fn, "k_scale": 0.5},
        {"window": 150, "sinks": True},
        {"chunk": LENGTH - 30, "softcap": 5.0, "alibi": True},
        {"ends": two_way(FIRST + 10, FIRST + 40)},
        {"layout": "latent", "dim": 80, "v_dim": 64},
        {"dim": 12},
    ],
    ids=lambda options: "+".join(options) or "plain",
)
def test_a_rows_bits_are_the_same_in_any_company(target, options):
    assert Rows(target, **options).count_differences() == 0


def test_without_the_option_they_differ(target):
    assert Rows(target, batch_invariant=False).count_differences() > 0


def test_the_number_of_threads_changes_no_bit(target, set_threads):
    rows, results = Rows(target), []
    for count in (1, 5):
        set_threads(count)
        results.append(rows.run((LENGTH - 4, LENGTH), None))
    assert results[0] == results[1]
