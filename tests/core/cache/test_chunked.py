"""Llama 4's local layers. Blocks have 4 tokens, so chunks of 10 begin inside blocks as well as between them."""

from hashlib import sha256

import pytest

from prefixkv import CapacityError, Chunked, Full, InvalidTypeError, InvalidValueError, Window
from prefixkv.core.values.digest import encode_scalar
from tests.core.helpers import hit, ids, make, press, run, start, warm
from tests.core.machine.oracle import count_blocks_read

LLAMA_4 = (Chunked(10), Full())


def test_a_prefix_is_reused_only_where_it_is_equal():
    manager = make(groups=LLAMA_4)
    warm(manager, ids(1, 30))
    assert [hit(manager, [*ids(1, length), 0]) for length in (30, 20, 13)] == [28, 20, 12]
    assert hit(manager, [0, *ids(2, 30)]) == 0, "a later chunk depends on earlier ones through the other layers"


def test_the_blocks_of_a_chunk_are_released_when_the_next_begins():
    manager, held = make(groups=LLAMA_4), {}
    with start(manager, ids(1, 8)) as seq:
        for length in range(9, 22):
            seq.append(length)
            step = run(manager, seq)
            held[length] = seq.num_blocks - -(-length // 4)
    assert [held[length] for length in (9, 10, 13, 19, 20, 21)] == [3, 1, 2, 3, 0, 1]
    assert step.block_tables(0)[0, :5].tolist() == [0] * 5


def test_under_pressure_it_resumes_at_the_end_and_wherever_a_chunk_begins():
    manager = make(40, groups=LLAMA_4)
    warm(manager, ids(1, 77))
    press(manager, manager.stats().free_blocks + 10)
    assert manager.stats().evicted_blocks >= 9
    assert [manager.probe([*ids(1, length), 0]).num_cached for length in (76, 28, 20, 16)] == [76, 20, 20, 0]
    assert manager.explain([*ids(1, 28), 0]).kind == "window"


def test_the_last_chunk_outlives_the_earlier_ones():
    manager = make(40, groups=LLAMA_4)
    warm(manager, ids(1, 77))
    press(manager, manager.stats().free_blocks + 14)
    assert [manager.probe([*ids(1, length), 0]).num_cached for length in (76, 8)] == [76, 0]


@pytest.mark.parametrize("size", [1, 3, 8, 10, 21])
@pytest.mark.parametrize("length", [7, 22, 41])
def test_the_smallest_pool_is_exact(size, length):
    """The need is highest just before some chunk ends, which need not be near the end of the prompt."""
    groups, model = (Chunked(size), Chunked(size), Window(5)), [("chunked", size), ("chunked", size), ("window", 5)]
    fewest = max(count_blocks_read(model, 4, query, query + 1) for query in range(length))
    assert warm(make(fewest, groups=groups), ids(1, length)) == 0
    with pytest.raises(CapacityError, match=f"needs {fewest} blocks"):
        make(fewest - 1, groups=groups).open(ids(1, length))


@pytest.mark.parametrize(("length", "preemptions"), [(20, 0), (19, 1)])
def test_truncating_into_an_earlier_chunk_preempts(length, preemptions):
    manager = make(groups=LLAMA_4)
    with start(manager, ids(1, 23)) as seq:
        seq.truncate(length)
        assert manager.stats().preemptions == preemptions


@pytest.mark.parametrize(("length", "groups"), [(9, [([0, 1], 8)]), (10, [])])
def test_sequences_share_a_prefix_only_while_they_read_it(length, groups):
    manager = make(groups=LLAMA_4)
    with start(manager, ids(1, length)) as parent, parent.fork() as child:
        parent.append(50), child.append(60)
        layout = run(manager, parent, child).layout
    assert layout.shared_prefixes(0).groups() == groups
    assert layout.shared_prefixes(1).groups() == [([0, 1], 8)]


def test_its_keys_in_tiers_are_as_documented():
    manager = make(groups=LLAMA_4, model="m")
    transfers = manager.transfers()
    warm(manager, ids(1, 4))
    root = b"".join(map(encode_scalar, ("prefixkv block", "m", 4, 2, "chunked 10", None, None, None, None)))
    column = sha256(sha256(root).digest() + b"c" + b"".join(token.to_bytes(4, "little") for token in ids(1, 4)))
    saved = [transfer.keys for transfer in transfers.take() if transfer.kind == "save"]
    assert saved == [[sha256(column.digest() + group).digest()] for group in (b"g1", b"g0")]  # Full attention first.


@pytest.mark.parametrize(
    ("size", "error"), [(0, InvalidValueError), (None, InvalidTypeError), (True, InvalidTypeError)]
)
def test_a_bad_size_is_refused(size, error):
    with pytest.raises(error, match="a chunk's size"):
        Chunked(size)


@pytest.mark.parametrize("groups", [(Chunked(8),), (Chunked(8), Full())])
@pytest.mark.parametrize(("stored", "asked", "loaded"), [(25, 25, 24), (22, 50, 20), (0, 25, 0)])
def test_a_tier_gives_back_what_the_pool_would_have(groups, stored, asked, loaded):
    """A chunk's start needs no block, which must not pass for a hit of any length."""
    keys = set()

    def serve(prompt):
        manager = make(groups=groups)
        transfers = manager.transfers()
        with manager.open(prompt) as seq:
            while seq.num_pending:
                run(manager, seq)
                for transfer in transfers.take():
                    keys.update(transfer.keys if transfer.kind == "save" else ())
                    if transfer.needs_finish:
                        transfers.finish(transfer.id, [key in keys for key in transfer.keys])
            return seq.num_cached

    serve([*ids(1, stored), 0])
    assert serve(ids(1, asked)) == loaded
