"""The categories of run whose reuse is learned apart. Bounds double, so that they suit any traffic.

A run that one conversation has to itself is told by its turn and by how much that turn added. A *shared* one, from
which requests have branched, is told by its uses. The end of a turn that the next did not repeat is *left behind*.
"""

from __future__ import annotations

from bisect import bisect_left

from prefixkv.core.eviction.adaptive.hazards import Partition

# The last value of each range, after which comes one more range.
_TURNS = (0, 1, 2, 4, 8)
_SIZES = (64, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768)
_USES = (2, 3, 5, 15, 63)

_PER_TURN = len(_SIZES) + 1
SHARED = (len(_TURNS) + 1) * _PER_TURN
"""The first shared category. Those before it are unshared."""
LEFT_BEHIND = SHARED + len(_USES) + 1

_UNSHARED, _OTHERS = range(SHARED), range(LEFT_BEHIND + 1 - SHARED)
PARTITIONS = [
    Partition([0] * (LEFT_BEHIND + 1), 1, 4),
    Partition([0] * SHARED + [1] * (LEFT_BEHIND - SHARED) + [2], 1, 1),
    # By turn or uses; by size, with first turns apart; and each category alone.
    Partition([each // _PER_TURN for each in _UNSHARED] + [len(_TURNS) + 1 + other for other in _OTHERS], 4, 8),
    Partition([min(each, _PER_TURN + each % _PER_TURN) for each in _UNSHARED] + [2 * _PER_TURN] * len(_OTHERS), 4, 8),
    Partition(list(range(LEFT_BEHIND + 1)), 8, 32),
]


def unshared_category(turn: int, new_tokens: int) -> int:
    return bisect_left(_TURNS, turn) * _PER_TURN + bisect_left(_SIZES, new_tokens)


def shared_category(uses: int) -> int:
    return SHARED + bisect_left(_USES, uses)
