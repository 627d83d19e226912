"""An adapter or a salt that starts inside the prompt."""

import pickle

import pytest

from prefixkv import Adapter, BlocksStored, InvalidTypeError, InvalidValueError, Media, Prompt, digest
from tests.core.helpers import P, hit, ids, make, run, warm


def adapted(name, start, tokens=None, **options):
    return Prompt(tokens or ids(1, 17), adapter=Adapter(name, 1, start), **options)


def salted(name, start, tokens=None, **options):
    return Prompt(tokens or ids(1, 17), salt=name, salt_start=start, **options)


both = pytest.mark.parametrize("prompt, field", [(adapted, "adapter"), (salted, "salt")])


@both
@pytest.mark.parametrize("partial_hits", [False, True])
@pytest.mark.parametrize("start", [1, 4, 6, 8])
def test_all_before_the_start_is_shared_and_nothing_after_it(prompt, field, start, partial_hits):
    shared = start if partial_hits else start // 4 * 4
    for first, others in [
        (prompt("a", start), [ids(1, 17), prompt("b", start), prompt("a", start + 1)]),
        (ids(1, 17), [prompt("a", start)]),
    ]:
        manager = make(partial_hits=partial_hits)
        warm(manager, first)
        assert [hit(manager, each) for each in (first, prompt("a", 0), *others)] == [16, 0] + [shared] * len(others)
        for other in others:
            assert len(set(manager.block_hashes(first)) & set(manager.block_hashes(other))) == start // 4
            assert (manager.explain(other).kind, manager.explain(other).position) == (field, start)


@both
def test_a_start_at_the_prompts_end_covers_what_is_generated(prompt, field):
    manager = make()
    with manager.open(prompt("a", 8, ids(1, 8))) as seq:
        seq.append(ids(9, 17))
        run(manager, seq)
    assert (hit(manager, ids(1, 17)), hit(manager, prompt("a", 8))) == (8, 16)


@both
@pytest.mark.parametrize("atomic, shared", [(False, 12), (True, 4)])
def test_a_start_inside_an_atomic_span_counts_from_the_spans(prompt, field, atomic, shared):
    manager, tokens, media = make(), [*ids(1, 4), *[P] * 10, 5, 6, 7], [Media(4, 10, b"a", atomic)]
    warm(manager, Prompt(tokens, media=media))
    assert hit(manager, prompt("a", 13, tokens, media=media)) == shared


def test_two_adapter_starts_in_one_atomic_span_differ():
    manager, tokens, media = make(), [*[P] * 8, 1], [Media(0, 8, b"a", atomic=True)]
    warm(manager, adapted("a", 5, tokens, media=media))
    assert [hit(manager, adapted("a", start, tokens, media=media)) for start in (5, 6, 0)] == [8, 0, 0]


def test_the_two_starts_are_independent():
    manager = make()
    warm(manager, adapted("a", 12, salt="x", salt_start=4))
    others = [Prompt(ids(1, 17)), salted("x", 4), adapted("a", 12), adapted("a", 12, salt="x")]
    assert [hit(manager, other) for other in others] == [4, 12, 4, 0]


@both
def test_with_a_key_lookahead_the_first_token_of_the_rest_stays_hidden(prompt, field):
    manager = make(key_lookahead=1)
    warm(manager, prompt("a", 8))
    assert (hit(manager, prompt("a", 8)), hit(manager, prompt("b", 8)), hit(manager, ids(1, 17))) == (16, 4, 4)
    manager.invalidate(**{field: "a"})
    assert hit(manager, prompt("a", 8)) == 4


@both
def test_invalidating_drops_the_rest_and_keeps_what_is_shared(prompt, field):
    manager = make()
    for each in (prompt("a", 6), prompt("a", 0), prompt("b", 6)):
        warm(manager, each)
    manager.invalidate(**{field: "a"})
    assert [hit(manager, prompt(*each)) for each in (("a", 6), ("a", 0), ("b", 6))] == [4, 0, 16]


@both
def test_tiers_share_and_drop_the_same_blocks(prompt, field):
    def saved(each):
        queue = (manager := make()).transfers()
        warm(manager, each, max_cached=0)
        [save] = queue.take()
        manager.invalidate(**{field: "a"})
        [dropped] = queue.take()[0].tags[0]
        return save.keys, [dropped in tags for tags in save.tags]

    (keys, is_dropped), (plain, _), (other, _) = map(saved, (prompt("a", 9), ids(1, 17), prompt("b", 9)))
    assert keys[:2] == plain[:2] == other[:2] and not set(keys[2:]) & {*plain, *other}
    assert is_dropped == [False, False, True, True]


def test_events_name_each_from_its_start_on():
    manager, prompt = make(), adapted("a", 13, salt="x", salt_start=4)
    events = manager.events()
    warm(manager, prompt)
    for taken in (events.take(), events.snapshot()):
        stored = [event for event in taken if isinstance(event, BlocksStored)]
        assert [(e.start, e.adapter, e.adapter_start, e.salt_digest, e.salt_start) for e in stored] == [
            (0, None, 0, None, 0),
            (4, None, 0, digest("x"), 4),
            (12, "a", 13, digest("x"), 4),
        ]
        assert [each for event in stored for each in event.block_hashes] == manager.block_hashes(prompt)
        assert [event.parent_hash for event in stored[1:]] == [event.block_hashes[-1] for event in stored[:-1]]


def test_a_prompt_gives_them_back_and_compares_by_them():
    prompt = adapted("a", 30, salt="x", salt_start=4)
    assert (prompt.adapter, prompt.salt, prompt.salt_start) == (Adapter("a", 1, 30), "x", 4)
    assert pickle.loads(pickle.dumps(prompt)) == prompt != adapted("a", 31, salt="x", salt_start=4)
    assert salted("x", 17) != salted("y", 17) and salted("x", 0) == Prompt(ids(1, 17), salt="x")


def test_an_adapter_that_was_pickled_with_no_start_acts_from_the_first_token():
    stored = b"cprefixkv\nAdapter\n)\x81(Va\nI1\nlb."  # Its state is the list ["a", 1].
    assert pickle.loads(stored) == Adapter("a", 1) != pickle.loads(pickle.dumps(Adapter("a", 1, 5)))


@pytest.mark.parametrize(
    "make_it, error, message",
    [
        (lambda: Adapter("a", 1, -1), InvalidValueError, "an adapter's start"),
        (lambda: salted("x", 18), InvalidValueError, "from 0 to 17"),
        (lambda: salted("x", 1.0), InvalidTypeError, "salt_start"),
        (lambda: salted(None, 4), InvalidValueError, "needs a salt"),
    ],
)
def test_bad_starts_are_refused(make_it, error, message):
    with pytest.raises(error, match=message):
        make_it()
