"""`SpilledPoints`: what the manager remembers of the resume points that went to a tier, which keeps only bytes.

- A branch must come back as one. As the end of a turn it would give way to the next turn's point, and be lost.
- `Margin` learns from next turns that find the last one. With a small pool, they find it only in a tier.
"""

from __future__ import annotations

import numpy as np

from prefixkv._recent import Recent
from prefixkv.core.cache.node import Reason, ResumePoint
from prefixkv.core.eviction import margin
from prefixkv.core.outside.names import BlockNames, Ids
from prefixkv.core.outside.tier_keys import Chain
from prefixkv.core.parts import Parts
from prefixkv.core.scheduling.holder import BlockHolder

_MAX_REMEMBERED = 2**16
_SHARED = 0  # In place of a prompt's length: several prompts have this block, so it tells of none.


class SpilledPoints:
    def __init__(self, parts: Parts, names: BlockNames) -> None:
        self._parts, self._names, self._groups = parts, names, parts.tree.groups
        self._stride = max(1, margin.MAX_TOKENS // self._groups.block_size)
        self._branches: Recent[bytes, None] = Recent(_MAX_REMEMBERED)  # Under the key of the point's last block.
        # Under the key of a block that any next turn repeats: the last at a multiple of the stride before the margin.
        self._prompt_lengths: Recent[bytes, int] = Recent(_MAX_REMEMBERED)

    def remember(self, point: ResumePoint, before: Ids, own: Ids) -> None:
        """`before` and `own` are its blocks, as `BlockNames.read_at` lists them."""
        if point.reason == Reason.BRANCH and len(own):
            self._branches.put(self._names.key_of(own[-1]), None)
        column = max(0, point.prompt_length // self._groups.block_size // self._stride - 1) * self._stride
        if point.prompt_length and (at := column * len(self._groups.full)) < len(before):
            key = self._names.key_of(before[at])
            is_own = self._prompt_lengths.get(key, point.prompt_length) == point.prompt_length
            self._prompt_lengths.put(key, point.prompt_length if is_own else _SHARED)

    def is_branch(self, holder: BlockHolder, column: int) -> bool:
        groups = self._groups
        if not self._branches:
            return False
        last_group = groups.count + groups.checkpoint_blocks - 1 if groups.recurrent else groups.local[-1][0]
        return self._keys(holder, range(column - 1, column), last_group)[0] in self._branches

    def note_next_turn(self, holder: BlockHolder, num_columns: int) -> None:
        """The pool and the tiers have so many of its columns. If that is most of an earlier prompt, learn from it."""
        if not self._prompt_lengths or not num_columns or not (points := self._parts.points):
            return
        keys = self._keys(holder, range(0, num_columns, self._stride), self._groups.full[0])
        key = next(filter(self._prompt_lengths.__contains__, reversed(keys)), None)
        if key is None or self._prompt_lengths[key] == _SHARED:
            return
        if rewrite := points.margin.measure(self._prompt_lengths.pop(key), num_columns, margin.MAX_TOKENS):
            points.margin.observe(*rewrite)

    def _keys(self, holder: BlockHolder, columns: range, group: int) -> list[bytes]:
        chain = Chain(self._parts.model, self._groups, holder, holder.tier_keys)
        return chain.keys((np.array(columns), np.full(len(columns), group)))
