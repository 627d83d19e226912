import random
from unittest.mock import patch

import numpy as np
import pytest

from prefixkv import CapacityError, InvalidValueError, Media, Prompt, Recurrent, StateError
from tests.core.helpers import P, hit, ids, make, run, start, warm


def drafting(manager, prompt, drafts):
    """A sequence whose next step verifies `drafts` after the last token of `prompt`."""
    seq = start(manager, prompt[:-1])
    seq.append(prompt[-1]), seq.append(drafts, draft=True)
    return seq


# Look-ahead slots


def test_lookahead_slots_are_in_the_tables_and_never_published():
    manager = make()
    with manager.open(ids(1, 7)) as seq, manager.open(ids(21, 24)) as other:
        step = run(manager, seq, other, lookahead=6)
        tables = step.block_tables()
        assert step.seq_lens.tolist() == [7, 4] and (seq.num_blocks, other.num_blocks) == (4, 3)
        for row, start_at in enumerate((7, 4)):
            expected = [tables[row, at // 4] * 4 + at % 4 for at in range(start_at, start_at + 6)]
            assert step.lookahead_slots()[row].tolist() == expected
    assert manager.stats().cached_blocks == 2


def test_a_decoding_sequence_gets_a_block_when_its_lookahead_needs_one():
    manager, held = make(), []
    with start(manager, [1]) as seq:
        for lookahead in (0, 1, 2, 0, 2, 2):
            seq.append(5)
            run(manager, seq, lookahead=lookahead)
            held.append(seq.num_blocks)
    assert held == [1, 1, 2, 2, 2, 3]


def test_lookahead_counts_towards_what_fits():
    manager = make(3)
    with manager.open(ids(1, 8)) as first, manager.open(ids(21, 22)) as second:
        step = run(manager, first, second, lookahead=1)
        assert (step.sequences, step.starved) == ([first], [second])
        first.append(9)
        before = manager.probe(first)
        with pytest.raises(CapacityError, match="9 tokens and 4 look-ahead slots"):
            manager.plan([first], lookahead=4)
        assert manager.probe(first) == before


# The calls for all that are ready


@pytest.mark.parametrize("drafts", [[[40, 41], [50, 51], [60, 61]], np.array([[40, 41], [50, 51], [60, 61]])])
def test_accept_keeps_appends_and_drafts_again(drafts):
    manager = make()
    sequences = [drafting(manager, [n, 2, 3], [4, 5, 6]) for n in (1, 11)] + [manager.open([21])]
    with manager.plan(sequences) as step:
        step.accept(np.array([3, 0, 0]), [7, 8, 9], drafts)
    expected = [[1, 2, 3, 4, 5, 6, 7, 40, 41], [11, 2, 3, 8, 50, 51], [21, 9, 60, 61]]
    assert [seq.tokens.tolist() for seq in sequences] == expected
    assert (hit(manager, ids(1, 5)), hit(manager, [11, 2, 3, 4, 5])) == (4, 0)
    assert run(manager, *sequences, max_tokens=5).token_ids.tolist() == [7, 40, 41]  # Drafts are not split.
    for seq in sequences:
        seq.close()


def test_accept_skips_the_closed_and_an_abort_drops_what_it_added():
    manager = make()
    with drafting(manager, ids(1, 3), [4, 5]) as seq, drafting(manager, ids(11, 13), [4]) as closed:
        step = manager.plan([closed, seq])
        closed.close()
        step.accept([1], [9], [[8]])
        assert seq.tokens.tolist() == [1, 2, 3, 4, 9, 8]
        step.abort()
        assert (seq.tokens.tolist(), seq.num_computed) == ([1, 2, 3, 4], 2)


@pytest.mark.parametrize(
    "arguments, message",
    [
        (([0, 3], [7, 7]), "accepted drafts must be from 0 to 2"),
        (([0], [7, 7]), "a count for each of 2"),
        (([0, 0], [7]), "a token for each of 2"),
        (([0, 0], [7, 7], [[1], [-1]]), "token id"),
        (([0, 0], [7, 7], [[1]]), "drafts for each of 2"),
    ],
)
def test_a_refused_accept_changes_nothing(arguments, message):
    manager = make()
    with drafting(manager, ids(1, 3), [4, 5]) as first, drafting(manager, ids(11, 13), [4, 5]) as second:
        with manager.plan([first, second]) as step:
            with pytest.raises(InvalidValueError, match=message):
                step.accept(*arguments)
            assert (len(first), len(second)) == (5, 5)
            step.accept([0, 2], [7, 7])
        assert (len(first), len(second)) == (4, 6)


def test_a_host_that_plans_ahead_is_refused_accept_and_resolves_instead():
    manager = make(windows=(2,))
    with start(manager, ids(1, 2)) as seq:
        seq.append(3), seq.append_unknown(3, draft=True)
        first = manager.plan([seq])
        first.append_unknown(), seq.append_unknown(3, draft=True)
        second = manager.plan([seq])
        with pytest.raises(StateError):
            first.accept([0], [4])
        first.commit()
        assert seq.block_ids()[0] >= 0  # All drafts may be rejected, and position 3 reads position 2.
        seq.truncate(len(seq) - 3), seq.resolve(4)
        second.commit()
        assert (seq.num_computed, seq.num_unknown, seq.tokens[:4].tolist()) == (7, 3, ids(1, 4))


def test_append_unknown_and_resolve_for_a_whole_step():
    manager = make()
    with manager.open(ids(1, 3)) as first, manager.open(ids(11, 13)) as second:
        with manager.plan([first, second]) as step:
            with pytest.raises(InvalidValueError, match="no unknown token"):
                step.resolve([4, 14])
            step.append_unknown()
        assert run(manager, first, second).token_ids.tolist() == [0, 0]
        assert hit(manager, [1, 2, 3, 0, 5]) == 0
        step.resolve([4, 14])
        assert (hit(manager, ids(1, 5)), hit(manager, ids(11, 15))) == (4, 4)
        with pytest.raises(StateError, match="resolved"):
            step.resolve([4, 14])


# A key that covers the next token


@pytest.mark.parametrize("partial_hits", [False, True])
@pytest.mark.parametrize("differs_at", range(13))
def test_a_block_is_shared_exactly_when_the_token_after_it_is_equal(differs_at, partial_hits):
    manager = make(key_lookahead=1, partial_hits=partial_hits)
    warm(manager, ids(1, 13))
    num_equal = max(0, differs_at - 1)
    other = [*ids(1, differs_at), 77, 78]
    assert hit(manager, other) == (num_equal if partial_hits else num_equal // 4 * 4)
    shared = set(manager.block_hashes(other)) & set(manager.block_hashes(ids(1, 13)))
    assert len(shared) == num_equal // 4


def test_the_next_token_counts_with_its_media():
    manager = make(key_lookahead=1)
    cat, dog = (Prompt([*ids(1, 8), P, P], media=[Media(8, 2, digest)]) for digest in (b"cat", b"dog"))
    warm(manager, cat)
    assert (hit(manager, cat), hit(manager, dog)) == (8, 4)
    assert (manager.explain(dog).kind, manager.explain(dog).position) == ("media", 8)
    manager.invalidate(media=b"cat")
    assert hit(manager, cat) == 4


@pytest.mark.parametrize("ending, published", [("sampled", 8), ("unknown", 4), ("draft", 4), ("absent", 4)])
def test_a_block_is_published_once_the_next_token_is_final(ending, published):
    manager = make(key_lookahead=1)
    with manager.open(ids(1, 8)) as seq:
        with manager.plan([seq]) as step:
            if ending == "unknown":
                step.append_unknown()
            elif ending != "absent":
                seq.append(9, draft=ending == "draft")
        assert (hit(manager, ids(1, 10)), hit(manager, [*ids(1, 8), 0, 0])) == (published, 4)
        if ending == "unknown":
            seq.resolve(9)
        elif ending == "absent":
            seq.append(9)
            assert hit(manager, ids(1, 10)) == 4
        assert run(manager, seq).positions.tolist() == ([7, 8] if ending == "absent" else [8])
        assert hit(manager, ids(1, 10)) == 8


def test_a_rejected_draft_costs_nothing_inside_its_step_and_a_position_after_it():
    manager = make(key_lookahead=1)
    for inside, positions in ((True, [4]), (False, [3, 4])):
        manager.clear()
        with manager.open(ids(1, 3)) as seq:
            seq.append([4, 5, 6], draft=True)
            with manager.plan([seq]) as step:
                step.accept([1], [50]) if inside else step.append([7])
            if not inside:
                seq.truncate(4), seq.append(50)
            step = run(manager, seq)
            assert (step.positions.tolist(), len(step.copies)) == (positions, 1 - inside)
        assert (hit(manager, [*ids(1, 4), 50]), hit(manager, ids(1, 5))) == (4, 0 if inside else 4)


def test_a_fork_with_another_next_token_computes_the_position_again():
    manager = make(key_lookahead=1)
    with manager.open(ids(1, 8)) as parent:
        with manager.plan([parent]):
            child = parent.fork()
            parent.append(9), child.append(90)
        assert hit(manager, [*ids(1, 8), 90]) == 4
        step = run(manager, parent, child)
        assert (step.positions.tolist(), len(step.copies)) == ([8, 7, 8], 1)
        child.close()
    assert hit(manager, [*ids(1, 8), 90]) == hit(manager, ids(1, 9)) == 8


def test_a_checkpoint_depends_on_the_next_token_too():
    manager = make(key_lookahead=1, recurrent=Recurrent(1), max_running=1)
    warm(manager, ids(1, 12), resume_at=[8])
    assert (hit(manager, [*ids(1, 9), 0]), hit(manager, [*ids(1, 8), 0])) == (8, 0)


def test_the_keys_of_tiers_cover_the_next_token_and_differ_from_plain_ones():
    def keys(prompt, key_lookahead):
        queue = (manager := make(key_lookahead=key_lookahead)).transfers()
        warm(manager, prompt, max_cached=0)
        return [key for transfer in queue.take() for key in transfer.keys]

    first, second, plain = keys(ids(1, 9), 1), keys([*ids(1, 8), 0], 1), keys(ids(1, 9), 0)
    assert first[0] == second[0] and first[1] != second[1] and not set(first) & set(plain)


@pytest.mark.parametrize("lookahead", [0, 3])
@pytest.mark.parametrize(
    "options",
    [{}, {"windows": (None, 6)}, {"key_lookahead": 1}, {"stable_ids": True, "max_running": 16}, {"partial_hits": True}],
    ids=str,
)
def test_accept_does_what_truncating_and_appending_each_sequence_does(options, lookahead):
    def serve(accepts):
        rng, manager, seen = random.Random(1), make(400, **options), []
        batch = [manager.open([rng.randrange(2) for _ in range(rng.randint(1, 9))]) for _ in range(12)]
        drafted = dict.fromkeys(batch, 0)
        for _ in range(25):
            step = manager.plan(batch, max_tokens=rng.choice([None, None, 20]), lookahead=lookahead, preempt=True)
            counts, tokens = [rng.randint(0, drafted[seq]) for seq in step.ready], [1] * len(step.ready)
            drafts = [[rng.randrange(2) for _ in range(rng.choice([0, 1, 3, 3, 6]))] for _ in step.ready]
            if accepts:
                step.accept(counts, tokens, drafts)
            else:
                for seq, count in zip(step.ready, counts):
                    seq.truncate(len(seq) - drafted[seq] + count)
                step.append(tokens)
                for seq, following in zip(step.ready, drafts):
                    seq.append(following, draft=True)
            drafted.update(zip(step.ready, map(len, drafts)))
            step.commit()
            manager.check()
            seen += [step.token_ids.tolist(), step.positions.tolist(), manager.stats()]
            seen += [(seq.tokens.tolist(), seq.num_computed, seq.num_blocks) for seq in batch]
        for seq in batch:
            seq.close()
        return seen

    assert serve(accepts=True) == serve(accepts=False)


def test_drafts_that_miss_the_budget_leave_it_to_those_behind():
    manager = make()
    with start(manager, [1]) as wide, start(manager, [2]) as narrow, start(manager, [3]) as plain:
        for seq, drafts in ((wide, [5, 6]), (narrow, [5]), (plain, [])):
            seq.append(4), seq.append(drafts, draft=True)
        for options, expected in [
            ({"max_tokens": 3}, [plain, narrow]),
            ({"max_tokens": 4}, [plain, wide]),
            ({"counts": [1, 2, 2]}, [plain, narrow]),
            ({}, [plain, wide, narrow]),
        ]:
            with manager.plan([plain, wide, narrow], **options) as step:
                assert step.sequences == expected
                step.abort()


@pytest.mark.uncompiled
def test_a_steady_batch_with_drafts_is_not_truncated_or_decided_on_one_by_one():
    manager = make(400)
    batch = [manager.open([number] * (1 + number)) for number in range(12)]

    def speculate(counts):
        with manager.plan(batch) as step:
            step.accept(counts, [1] * 12, np.ones((12, 3), np.int64))

    speculate([0] * 12)
    with (
        patch("prefixkv.core.scheduling.lifecycle.Lifecycle.truncate", side_effect=AssertionError),
        patch("prefixkv.core.scheduling.planner.Plan._decide", side_effect=AssertionError),
    ):
        for _ in range(8):
            speculate([0, 1, 2, 3] * 3)
    assert [len(seq) for seq in batch] == [1 + number + 1 + 8 * (1 + number % 4) + 3 for number in range(12)]
    for seq in batch:
        seq.close()


def test_accept_gives_back_the_column_of_a_look_ahead_that_has_ended():
    manager = make()
    with manager.open([0, 1]) as seq:
        with manager.plan([seq], lookahead=4) as step:
            step.accept([0], [2], [[3]])
        with manager.plan([seq]) as step:
            step.accept([0], [3])
        assert (len(seq), seq.num_blocks) == (4, 1)
