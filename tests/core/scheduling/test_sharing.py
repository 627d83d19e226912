"""Finding the sequences of a step that share leading blocks."""

import itertools
import pickle
import random

import numpy as np
import pytest

from prefixkv.core.scheduling.sharing import find_shared_prefixes
from tests.core.helpers import ids, make, run, start

BLOCK = 4


def find(rows, lengths=None, queries=None):
    """By default each sequence decodes the first token of its last block."""
    tables = np.zeros((len(rows), max(map(len, rows), default=0)), np.int32)
    for table, row in zip(tables, rows):
        table[: len(row)] = row
    lengths = np.array(lengths or [BLOCK * (len(row) - 1) + 1 for row in rows], np.int32)
    return find_shared_prefixes(tables, np.cumsum([0, *(queries or [1] * len(rows))]), lengths, BLOCK)


def test_groups_need_not_be_adjacent():
    shared = find([[1, 2, 3], [7, 8], [1, 2, 4, 5], [9, 10], [7, 11], [1, 2, 6]])
    assert shared.groups() == [([0, 2, 5], 8), ([1, 4], 4)]
    assert shared.saved_tokens == 2 * 8 + 4
    assert pickle.loads(pickle.dumps(shared)).groups() == shared.groups()


def test_nothing_shared():
    for rows in ([], [[1, 2]], [[1, 2], [3, 4]], [[1, 5, 2], [3, 5, 4]]):
        shared = find(rows)
        assert shared.table.shape == (len(rows), 4) and not shared.table.any()
        assert shared.groups() == [] and shared.saved_tokens == 0


def test_only_decoding_sequences_count():
    assert find([[1, 2], [1, 3], [1, 4]], [7, 7, 7], queries=[1, 3, 1]).groups() == [([0, 2], 4)]


def test_the_block_of_the_last_token_and_padding_are_never_shared():
    assert find([[1, 2], [1, 2]], [8, 8]).groups() == [([0, 1], 4)]
    assert find([[0], [0], [0, 0, 0, 5]], [2, 0, 13]).groups() == []


def test_of_nested_prefixes_the_more_profitable_is_taken():
    long = [1, 2, 3, 4, 5, 6]
    assert find([[*long, 20], [*long, 21], [1, 22], [1, 23]]).groups() == [([0, 1], 24)]
    assert find([[1, 2, 20], [1, 2, 21], [1, 22], [1, 23]]).groups() == [([0, 1, 2, 3], 4)]


def test_saves_as_much_as_the_best_choice_of_whole_subtrees():
    def best(rows, depth=0):
        deeper = sorted(row for row in rows if len(row) > depth)
        within = sum(best(list(same), depth + 1) for _, same in itertools.groupby(deeper, lambda row: row[depth]))
        return max((len(rows) - 1) * depth, within)

    rng = random.Random(0)
    for _ in range(500):
        prefixes = [[rng.choice([0, 0, 0, 256]) for _ in range(rng.randint(0, 6))] for _ in range(rng.randint(2, 9))]
        shared = find([[*prefix, 1000 + i] for i, prefix in enumerate(prefixes)])
        assert shared.saved_tokens == BLOCK * best(prefixes)
        members = [member for group, _ in shared.groups() for member in group]
        assert len(members) == len(set(members))
        for group, length in shared.groups():
            assert len(group) > 1 and all(len(prefixes[i]) * BLOCK >= length for i in group)
            assert len({tuple(prefixes[i][: length // BLOCK]) for i in group}) == 1


@pytest.mark.parametrize(("window", "other", "groups"), [(4, 11, []), (5, 1, []), (6, 11, []), (6, 1, [([0, 1], 8)])])
def test_the_holes_behind_a_window_are_not_a_shared_prefix(window, other, groups):
    manager = make(windows=(window,))
    with start(manager, ids(1, 8)) as a, start(manager, ids(other, other + 7)) as b:
        a.append(0)
        b.append(1)
        assert run(manager, a, b).layout.shared_prefixes().groups() == groups
