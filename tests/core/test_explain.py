import random
from unittest.mock import patch

import pytest

from prefixkv import Adapter, Media, Prompt
from tests.core.helpers import ids, make, press, run, warm


def prompt(tokens=None, adapter=("a", 1), image=b"A", salt="secret"):
    return Prompt(tokens or ids(1, 13), adapter=Adapter(*adapter), media=[Media(5, 2, image)], salt=salt)


@pytest.mark.parametrize(
    ("asked", "cached", "kind", "words"),
    [
        (prompt(), 12, "complete", "all that can be"),
        (prompt(ids(1, 30)), 12, "never_seen", "from position 12 on were never seen"),
        (prompt(ids(51, 63)), 0, "never_seen", "never seen"),
        (prompt([*ids(1, 10), 0, 0, 0]), 8, "tokens", "differ at position 10"),
        (prompt([1, 2, 0, *ids(4, 13)]), 0, "tokens", "differ at position 2"),
        (prompt(image=b"B"), 4, "media", "different image or other media at position 5"),
        (prompt(adapter=("b", 1)), 0, "adapter", "different adapter"),
        (prompt(adapter=("a", 2)), 0, "version", "different version"),
        (prompt(salt="other"), 0, "salt", "different salt"),
    ],
)
def test_why_a_hit_ends(asked, cached, kind, words):
    manager = make()
    warm(manager, prompt())
    before = manager.stats()
    explanation = manager.explain(asked)
    assert (explanation.num_cached, explanation.kind) == (cached, kind)
    assert words in explanation.reason and "secret" not in repr(explanation)
    assert str(explanation) == f"{cached} of {len(asked)} tokens are cached: {explanation.reason}"
    assert manager.stats() == before


def test_evicted_and_invalidated_are_told_from_never_seen():
    manager = make(4)
    warm(manager, prompt())
    press(manager, 2)
    assert str(manager.explain(prompt())) == "8 of 13 tokens are cached: the block at position 8 was evicted"
    manager.clear()
    assert manager.explain(prompt()).kind == "invalidated"
    assert manager.explain(prompt(salt="other")).kind == "never_seen"


def test_in_flight_window_atomic_and_disabled():
    manager = make(22, windows=(None, 4))
    with manager.open(ids(1, 41)) as seq, manager.plan([seq]):
        assert "still being computed" in manager.explain(ids(1, 41)).reason
    press(manager, 6)
    assert manager.explain([*ids(1, 8), 50]).kind == "window"
    manager, media = make(), [Media(2, 8, b"x", atomic=True)]
    warm(manager, Prompt(ids(1, 13), media=media))
    assert manager.explain(Prompt([*ids(1, 11), 0, 0], media=media)).kind == "atomic"
    assert make(prefix_cache=False).explain([1]).kind == "disabled"


def test_probe_reveals_nothing_across_salts():
    manager = make()
    before = manager.probe(prompt(salt="other"))
    warm(manager, prompt())
    assert manager.probe(prompt(salt="other")) == before != manager.probe(prompt())


def test_a_prefill_between_two_chunks_is_still_being_computed():
    manager = make()
    with manager.open(ids(1, 40)) as seq:
        run(manager, seq, max_tokens=8)
        assert manager.explain(ids(1, 40)).kind == "in_flight"
    assert manager.explain(ids(1, 40)).kind == "never_seen"


def test_a_block_evicted_after_one_prefix_was_never_seen_after_another():
    manager = make(4)
    for tokens in ([1] * 4 + [7] * 4, [2] * 4, [3] * 8):
        warm(manager, tokens)
    assert [manager.explain([first] * 4 + [7] * 5).kind for first in (1, 2)] == ["evicted", "never_seen"]


@pytest.mark.parametrize(("partial_hits", "expected"), [(False, 4), (True, 5)])
@pytest.mark.parametrize("length", [7, 10])
def test_a_cached_prompt_that_ends_in_an_atomic_span_is_complete(length, partial_hits, expected):
    manager = make(partial_hits=partial_hits)
    asked = Prompt(ids(1, length), media=[Media(5, length - 5, b"x", atomic=True)])
    warm(manager, asked)
    explanation = manager.explain(asked)
    assert (explanation.num_cached, explanation.kind) == (expected, "complete")


@pytest.mark.parametrize("options", [{}, {"key_lookahead": 1}, {"partial_hits": True}], ids=str)
def test_many_siblings_change_no_answer(options):
    """Of many, it compares only the nearest in sorted order."""
    rng, start = random.Random(0), [1, 1, 1, 1]

    def prompt():
        tokens, at = [*start, *(rng.randrange(4) for _ in range(4)), 9, 9], rng.randint(4, 7)
        media = [Media(at, 1, rng.choice("ab"))] * (rng.random() < 0.3)
        return Prompt(tokens, media=media, adapter=Adapter("late", 1, at) if rng.random() < 0.1 else None)

    manager = make(1000, **options)
    for _ in range(120):
        warm(manager, prompt())
    questions = [prompt() for _ in range(300)]
    with patch("prefixkv.core.explain._NUM_NEAREST", 10**6):
        expected = [(found.kind, found.position) for found in map(manager.explain, questions)]
    assert [(found.kind, found.position) for found in map(manager.explain, questions)] == expected
    assert {"tokens", "media", "adapter"} <= {kind for kind, _ in expected}
    warm(manager, prompt()), press(manager, 990)  # The sorted keys are kept up from now on, which `check` verifies.
