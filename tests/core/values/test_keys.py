"""What is in a key. Every case that must miss stands beside its twin that must hit."""

import os
import subprocess
import sys

import pytest

from prefixkv import Adapter, Media, Prompt
from tests.core.helpers import P, hit, ids, make, run, start, warm
from tests.core.machine.long_run import constant_hash

A, B = b"A" * 32, b"B" * 32


def with_image(image):
    return Prompt([1, 2, 3, 4, P, P, P, P, 5], media=[Media(4, 4, image)])


def test_the_image_is_in_the_key_and_text_before_it_is_shared():
    manager = make()
    warm(manager, with_image(A))
    assert warm(manager, with_image(B)) == 4
    assert hit(manager, with_image(A)) == hit(manager, with_image(B)) == 8
    assert hit(manager, with_image(A).tokens) == 4


def test_every_byte_of_a_digest_counts():
    manager = make()
    warm(manager, with_image(A))
    assert {hit(manager, with_image(A[:at] + b"x" + A[at + 1 :])) for at in range(32)} == {4}
    assert hit(manager, with_image(A)) == 8


@pytest.mark.parametrize("other", [Media(2, 2, A), Media(1, 3, A), Media(1, 2, A, atomic=True)])
def test_the_place_and_kind_of_a_span_are_in_the_key(other):
    manager, tokens = make(), [1, P, P, P, 2]
    warm(manager, Prompt(tokens, media=[Media(1, 2, A)]))
    assert hit(manager, Prompt(tokens, media=[other])) == 0
    assert hit(manager, Prompt(tokens, media=[Media(1, 2, A)])) == 4


def test_a_block_finished_during_decode_keeps_its_media():
    manager = make()
    with start(manager, Prompt([P, P, P], media=[Media(0, 1, A), Media(1, 2, B)])) as seq:
        seq.append(5)
        run(manager, seq)
    assert hit(manager, Prompt([P, P, P, 5, 6], media=[Media(0, 1, A), Media(1, 2, B)])) == 4
    assert hit(manager, Prompt([P, P, P, 5, 6], media=[Media(0, 1, b"other"), Media(1, 2, B)])) == 0


def test_no_hit_ends_inside_an_atomic_span():
    for atomic, expected in [(False, 8), (True, 0)]:
        manager, media = make(), [Media(2, 8, A, atomic)]
        warm(manager, Prompt([*ids(1, 11), 50, 51], media=media))
        assert hit(manager, Prompt([*ids(1, 11), 60, 61], media=media)) == expected
        assert hit(manager, Prompt([*ids(1, 11), 50, 61], media=media)) == 12


def test_an_atomic_span_depends_on_its_own_later_tokens():
    manager, media = make(), [Media(0, 8, A, atomic=True)]
    with (
        start(manager, Prompt(ids(1, 9), media=media)) as one,
        start(manager, Prompt([*ids(1, 7), 0, 9], media=media)) as other,
    ):
        assert manager.stats().held_blocks == one.num_blocks + other.num_blocks


def test_the_adapter_and_its_version_are_in_the_key():
    manager = make()
    warm(manager, Prompt(ids(1, 9), adapter=Adapter("a", 1)))
    for other in [Adapter("b", 1), Adapter("a", 2), None]:
        assert warm(manager, Prompt(ids(1, 9), adapter=other)) == 0
    assert hit(manager, Prompt(ids(1, 9), adapter=Adapter("a", 1))) == 8


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"adapter": Adapter("x", "")}, {"salt": "x"}),
        ({"adapter": Adapter("ab", "c")}, {"adapter": Adapter("a", "bc")}),
        ({"adapter": Adapter("a", "b"), "salt": "c"}, {"adapter": Adapter("a", "bc"), "salt": ""}),
        ({"adapter": Adapter(1, 0)}, {"adapter": Adapter("1", 0)}),
        ({"adapter": Adapter(0, 1)}, {"adapter": Adapter(0, b"\x01")}),
        ({"salt": "x"}, {"salt": b"x"}),
        ({"salt": ""}, {}),
    ],
)
def test_fields_do_not_run_together(one, other):
    manager = make()
    one, other = Prompt(ids(1, 9), **one), Prompt(ids(1, 9), **other)
    warm(manager, one)
    assert (hit(manager, other), hit(manager, one)) == (0, 8)
    assert not set(manager.block_hashes(one)) & set(manager.block_hashes(other))


def test_a_constant_hash_gives_no_false_hit():
    with constant_hash():
        manager = make()
        assert manager.block_hashes(ids(1, 9)) == [7, 7]
        warm(manager, ids(1, 9))
        assert warm(manager, ids(11, 19)) == 0
        assert hit(manager, [*ids(1, 4), *ids(15, 19)]) == 4
        assert hit(manager, ids(1, 9)) == 8


def test_the_chain_covers_the_model_and_all_that_comes_before():
    hashes = make().block_hashes
    assert len(hashes(ids(1, 11))) == 2
    assert hashes(ids(1, 11)) == hashes(ids(1, 12))[:2]
    assert hashes([0, *ids(2, 8)])[1] != hashes(ids(1, 8))[1]
    assert make(model="other").block_hashes(ids(1, 4)) != hashes(ids(1, 4))
    assert hashes(with_image(A))[0] == hashes(with_image(B))[0] == hashes(ids(1, 4))[0]
    assert hashes(with_image(A))[1] != hashes(with_image(B))[1]


@pytest.mark.parametrize("seed", ["1", "2"])
def test_hashes_are_the_same_in_every_process_which_needs_no_torch(seed):
    program = """
import sys
from prefixkv import *
prompt = Prompt(range(1, 10), adapter=Adapter("a", 1), media=[Media(5, 2, digest("image"))], salt="s")
print(BlockManager(8, 4, model="m").block_hashes(prompt), "torch" in sys.modules)"""
    output = subprocess.check_output([sys.executable, "-c", program], env={**os.environ, "PYTHONHASHSEED": seed})
    assert output.decode().strip() == "[2946979341566780130, 9016875029386750929] False"


def test_a_span_cut_by_truncation_is_not_the_shorter_span_with_its_digest():
    manager, short = make(), Prompt(ids(1, 13), media=[Media(4, 4, A)])
    warm(manager, short)
    with manager.open(Prompt(ids(1, 13), media=[Media(4, 8, A)])) as seq:
        seq.truncate(8)
        seq.append(ids(9, 13))
        with manager.plan([seq]):
            assert seq.num_cached == 4
    assert hit(manager, short) == 12
