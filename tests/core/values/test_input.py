"""Good input in every form is read alike. Bad input names its cause and changes nothing."""

import copy
import pickle
from array import array

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from prefixkv import Adapter, BlockManager, CapacityError, Media, PrefixKVError, Prompt, StateError
from tests.core.helpers import ids, make, run, start

LONG = ids(1, 40)


@given(st.lists(st.integers(0, 2**31 - 1), min_size=1, max_size=60))
def test_every_container_gives_the_same_prompt(tokens):
    forms = [tuple(tokens), array("q", tokens), array("I", tokens), torch.tensor(tokens), list(np.array(tokens))]
    forms += [np.array(tokens, dtype) for dtype in (np.int32, np.uint64, ">i8")] + [np.repeat(tokens, 2)[::2]]
    assert Prompt(tokens).tokens.tolist() == tokens
    assert {Prompt(form) for form in forms} == {Prompt(tokens)}


def test_a_prompt_is_an_immutable_copy():
    tokens = np.array(LONG, np.int32)
    prompt = Prompt(tokens, adapter=Adapter("a", 1), media=[Media(9, 2, b"y"), Media(1, 2, b"x")], salt="secret")
    tokens[0] = 0
    assert prompt.tokens.tolist() == LONG
    with pytest.raises(ValueError, match="read-only"):
        prompt.tokens[0] = 0
    with pytest.raises(AttributeError):
        prompt.salt = "other"
    assert (prompt.adapter, prompt.media) == (Adapter("a", 1), (Media(1, 2, b"x"), Media(9, 2, b"y")))
    assert pickle.loads(pickle.dumps(prompt)) == prompt != Prompt(LONG)
    assert repr(prompt) == "<Prompt: 40 tokens, adapter 'a', 2 media, salted>"


class Index:
    def __index__(self):
        return 5


@pytest.mark.parametrize("length", [1, 24, 25, 100])
def test_the_length_of_a_list_does_not_decide_whether_it_is_read(length):
    for item in (torch.tensor([5]), torch.tensor([[5]]), torch.tensor(5), np.array(5), np.uint8(5), Index()):
        assert Prompt([item] * length).tokens.tolist() == [5] * length
    assert Prompt([torch.tensor([1])] * length).tokens.tolist() == [1] * length
    refused = {"bool": [True, torch.tensor(True), torch.tensor([False])], "nested": [torch.tensor([5, 5]), [5]]}
    for cause, items in refused.items():
        for item in items:
            with pytest.raises(PrefixKVError, match=cause):
                Prompt([item] * length)


BAD_TOKENS = [
    ([], "empty"),
    (np.array([]), "empty"),
    ([1, -1], "position 1 must be from 0"),
    ([*LONG, -1], "position 40 must be from 0"),
    ([*LONG, 2**31], "position 40 must be from 0 to 2147483647"),
    ([10**5000], "bits"),
    (np.array([1, -5]), "position 1"),
    (np.array([1, 2**32 + 1]), "position 1"),
    (np.array([2**63], np.uint64), "position 0"),
    ([1, 2.0], "float"),
    ([*LONG, 2.0], "float"),
    ([*LONG, True], "bool"),
    ([*LONG, None], "NoneType"),
    ([*LONG, "a"], "str"),
    (np.array([1.0]), "float64"),
    (np.array([True]), "bool"),
    (torch.ones(3, dtype=torch.bfloat16), "ints"),
    ("hello", "tokenize"),
    (b"hello", "tokenize"),
    ([[1, 2]], r"nested.*tokens\[0\]"),
    ([*LONG, [1]], "position 40 is nested"),
    (torch.ones(1, 5, dtype=torch.long), r"shape \[1, 5\].*tokens\[0\]"),
    (torch.ones(5, dtype=torch.long, device="meta"), r"tokens.cpu\(\)"),
    ({"input_ids": [1]}, "input_ids"),
    ({1, 2}, "set"),
    (7, "int"),
    (None, "NoneType"),
    (range(10**12), "limit of 16777216"),
    (range(10**30, 0, -7), "limit of 16777216"),
    (np.broadcast_to(1, 2**40), "limit of 16777216"),
]


@pytest.mark.parametrize(("tokens", "cause"), BAD_TOKENS, ids=range(len(BAD_TOKENS)))
def test_bad_tokens(tokens, cause):
    manager = make()
    with pytest.raises(PrefixKVError, match=cause) as caught:
        manager.open(tokens)
    assert isinstance(caught.value, (ValueError, TypeError))
    assert manager.stats() == make().stats()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: Prompt([1, 2], media=[Media(1, 2, b"x")]), "outside the prompt"),
        (lambda: Prompt(LONG, media=[Media(3, 2, b"x"), Media(1, 3, b"y")]), "overlaps"),
        (lambda: Prompt(LONG, media=Media(1, 2, b"x")), "list of Media"),
        (lambda: Prompt(LONG, media=[(1, 2, b"x")]), "must be Media"),
        (lambda: Prompt(LONG, adapter="sql"), r"Adapter\(name, version\)"),
        (lambda: Prompt(LONG, salt=5), "salt must be str or bytes"),
        (lambda: Media(-1, 2, b"x"), "start"),
        (lambda: Media(0, 0, b"x"), "length"),
        (lambda: Media(0, 1, b""), "empty"),
        (lambda: Media(0, 1, None), "digest"),
        (lambda: Adapter("a", None), "version"),
        (lambda: Adapter(True, 1), "name"),
        (lambda: BlockManager(0), "num_blocks"),
        (lambda: BlockManager(10**12), "num_blocks"),
        (lambda: BlockManager(8.0), "num_blocks"),
        (lambda: BlockManager(8, 0), "block_size"),
        (lambda: BlockManager(8, windows=()), "number of windows"),
        (lambda: BlockManager(8, windows=4096), "entry per layer group"),
        (lambda: BlockManager(8, windows=np.array(4096)), "entry per layer group"),
        (lambda: BlockManager(8, windows={None, 4096}), "entry per layer group"),
        (lambda: BlockManager(8, windows={1: 4096}), "entry per layer group"),
        (lambda: BlockManager(8, windows=(0,)), "window"),
        (lambda: Prompt(LONG, media=np.array([1, 2])), "must be Media"),
        (lambda: copy.copy(make()), "layout"),
        (lambda: copy.copy(make().retain([1])), r"retain\(\)"),
        (lambda: BlockManager(8, eviction="fifo"), "lru"),
        (lambda: BlockManager(8, model=None), "model"),
        (lambda: BlockManager(8, clock=1.0), "clock"),
    ],
)
def test_bad_values(call, cause):
    with pytest.raises(PrefixKVError, match=cause):
        call()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda m, s: m.plan([s, s]), "sequence 1 is repeated"),
        (lambda m, s: m.plan([s, make().open([1])]), "sequence 1 belongs to another manager"),
        (lambda m, s: m.plan([s, [1, 2]]), r"from open\(\)"),
        (lambda m, s: m.plan(s), "list of sequences"),
        (lambda m, s: m.plan([s], max_tokens=0), "max_tokens"),
        (lambda m, s: m.plan([s], counts=[1, 1]), "2 entries for 1"),
        (lambda m, s: m.plan([s], counts=[-1]), "counts"),
        (lambda m, s: m.plan([s], counts={0: 1}), "counts"),
        (lambda m, s: m.plan({s}), "list of sequences"),
        (lambda m, s: m.plan([s], counts={1}), "list or dict"),
        (lambda m, s: m.plan([s], counts=torch.tensor(1)), "list or dict"),
        (lambda m, s: m.retain([1], ttl="3"), "number of seconds"),
        (lambda m, s: m.open([1], max_cached=-1), "max_cached"),
        (lambda m, s: m.open(ids(1, 257)), "needs 65 blocks at once, and the pool has 64"),
        (lambda m, s: m.retain([1], ttl=float("nan")), "ttl"),
        (lambda m, s: m.retain([1], priority="high"), "priority"),
        (lambda m, s: m.invalidate(), r"clear\(\)"),
        (lambda m, s: m.invalidate(adapter=Adapter("a", 1)), ".name"),
        (lambda m, s: s.append([1, 1.5]), "position 1"),
        (lambda m, s: s.append(-1), "token id"),
        (lambda m, s: s.append_unknown(2**24), "limit"),
        (lambda m, s: s.resolve([1]), "only 0 are unknown"),
        (lambda m, s: s.truncate(0), "length"),
        (lambda m, s: s.truncate(11), "length"),
        (lambda m, s: copy.copy(s), r"fork\(\)"),
    ],
)
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_refused_call_changes_nothing(call, cause):
    manager = make()
    with start(manager, ids(1, 9)) as seq:
        seq.append(10)
        before = manager.stats(), repr(seq)
        with pytest.raises(PrefixKVError, match=cause):
            call(manager, seq)
        assert (manager.stats(), repr(seq)) == before
        assert run(manager, seq).token_ids.tolist() == [10]


def test_a_closed_sequence_can_be_read_and_not_used():
    manager = make()
    seq = start(manager, ids(1, 5))
    seq.close()
    seq.close()
    with start(manager, ids(1, 9)):
        assert (seq.tokens.tolist(), seq.num_computed, seq.num_pending, seq.num_blocks) == (ids(1, 5), 5, 0, 0)
    for call in (lambda: manager.plan([seq]), lambda: seq.append(1), seq.fork, seq.preempt, lambda: seq.truncate(1)):
        with pytest.raises(StateError, match="closed"):
            call()


def test_a_step_refuses_misuse():
    manager = make()
    with manager.open(ids(1, 5)) as seq:
        step = manager.plan([seq])
        for tokens, cause in [([1, 2], "each of 1"), ([-1], "position 0")]:
            with pytest.raises(ValueError, match=cause):
                step.append(tokens)
        with pytest.raises(ValueError, match="group must be from 0 to 0"):
            step.slots(1)
        step.append(torch.tensor([6]))
        with pytest.raises(StateError, match="already"):
            step.append([7])
        step.commit()
        for call in (step.commit, step.abort):
            with pytest.raises(StateError, match="committed"):
                call()
        assert seq.tokens.tolist() == ids(1, 6)


def test_a_sequence_that_outgrows_the_pool_is_named_and_nothing_changes():
    manager = make(3)
    with manager.open([50]) as other, start(manager, ids(1, 8)) as seq:
        seq.append(ids(9, 13))
        before = manager.stats()
        with pytest.raises(CapacityError, match="13 tokens needs 4 blocks") as caught:
            manager.plan([other, seq])
        assert caught.value.sequence is seq
        sent = pickle.loads(pickle.dumps(caught.value))
        assert (type(sent), str(sent), sent.sequence) == (CapacityError, str(caught.value), None)
        assert (manager.stats(), other.num_pending) == (before, 1)


@pytest.mark.parametrize("ttl", [10**400, float("inf")], ids=["huge", "infinite"])
def test_a_lease_may_last_for_ever(ttl):
    assert make().retain([1], ttl=ttl).active
