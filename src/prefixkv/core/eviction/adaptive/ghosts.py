"""Remembers, by hashes alone, far more prefixes than the cache holds, and says what category of run each is.

A prefix is hashed at fixed positions, the *marks*, whatever the block size. A ghost is a stretch of marks, listed
under its first hash. Hashes only rank runs here, so a collision cannot cause a wrong hit.
"""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections import OrderedDict
from math import sqrt

from prefixkv.core.cache.policy import CachedRun
from prefixkv.core.eviction.adaptive.categories import LEFT_BEHIND, SHARED, shared_category, unshared_category
from prefixkv.core.eviction.adaptive.hazards import Hazards
from prefixkv.core.values.tokens import MAX_TOKENS


def _marks() -> list[int]:
    marks = [0]
    while (last := marks[-1]) <= MAX_TOKENS:
        doubling = 1 << max(last.bit_length() - 1, 0)
        marks.append(last + max(32, min(doubling // 4, 512), doubling // 32))
    return marks


MARKS = _marks()
"""Hash i covers the tokens up to `MARKS[i + 1]`. They are close at first, so that short prompts are seen too."""

_REACH = 16  # Times the capacity.
_FEWEST, _MOST = 2**11, 2**16  # Ghosts.
_REWRITTEN = 512  # Chat templates often rewrite the end of the last turn: up to so many tokens are allowed for.


class Ghost:
    """Marks [start, end) of some prefix."""

    __slots__ = ("category", "end", "hashes", "is_recent", "length", "resume", "run", "since", "start", "uses", "wait")

    def __init__(self, hashes: array[int], start: int) -> None:
        self.hashes = hashes
        self.start = start
        self.end = start + len(hashes)
        self.category = 0
        self.uses = 1  # Requests that have had it.
        self.resume = 0  # A match to this mark is a next turn; a shorter one is a branch.
        self.length = 0  # Of the last sequence that ended in it, in tokens.
        self.wait: int | None = None  # The id of its wait, if it is not in use.
        self.since = 0  # When that began.
        self.is_recent = False  # Whether LRU would have it in the cache.
        self.run: CachedRun | None = None  # The cached run at its end, if the policy has one.


class Ghosts:
    def __init__(self, capacity: int, hazards: Hazards, checkpoint_tokens: int) -> None:
        self._capacity = capacity
        self._hazards = hazards
        self._checkpoint_tokens = checkpoint_tokens  # The shadow cache keeps one with each ghost.
        self._by_hash: dict[int, Ghost] = {}
        # Least recently used first, each with its tokens. `_recent` is thus a shadow LRU cache.
        self._recent: OrderedDict[Ghost, int] = OrderedDict()
        self._older: OrderedDict[Ghost, int] = OrderedDict()
        self._recent_tokens = self._older_tokens = 0

    def meet(self, hashes: array[int], length: int, now: int) -> tuple[list[Ghost], int, CachedRun | None]:
        """Record the hits that a prompt would have with a long memory, and take it in.

        Returns its ghosts, the tokens that LRU would have hit, and the cached run that it leaves behind, if any.
        """
        path: list[Ghost] = []
        at = lru_hit = 0
        ghost = self._by_hash.get(hashes[0]) if hashes else None
        while ghost is not None and ghost.start == at:
            at = ghost.end
            if at > len(hashes) or ghost.hashes[-1] != hashes[at - 1]:
                at = _agree_until(ghost, hashes)
            if ghost.is_recent and lru_hit == ghost.start:
                lru_hit = at
            following = self._by_hash.get(hashes[at]) if at < len(hashes) else None
            if ghost.category < SHARED and at >= ghost.resume and following is None:
                left = ghost.run
                path.append(self._continue(ghost, at, hashes, length, now))
                return path, MARKS[lru_hit], left
            path.append(self._share(ghost, at, now))
            ghost = following
        if at < len(hashes) and hashes[at] not in self._by_hash:
            path.append(self._create(hashes[at:], at))
            self._classify(path[-1], MARKS[at], length)
        return path, MARKS[lru_hit], None

    def _continue(self, ghost: Ghost, at: int, hashes: array[int], length: int, now: int) -> Ghost:
        """The next turn of a conversation: one ghost grows with it."""
        known = min(ghost.length, MARKS[at + 1])
        upper = self._take_front(ghost, at, now)
        if upper is not ghost:
            ghost.category, ghost.run = LEFT_BEHIND, None
            if ghost.wait is not None:
                self._hazards.end(ghost.wait, now, 0)
                ghost.wait = self._hazards.begin(LEFT_BEHIND, ghost.since, _weight(ghost), now)
        upper.hashes += hashes[at:]
        upper.end = len(hashes)
        self._classify(upper, known, length)
        self._touch(upper)
        return upper

    def _share(self, ghost: Ghost, at: int, now: int) -> Ghost:
        upper = self._take_front(ghost, at, now)
        upper.category = shared_category(upper.uses)
        self._touch(upper)
        return upper

    def _classify(self, ghost: Ghost, known: int, length: int) -> None:
        ghost.category, ghost.length = unshared_category(ghost.uses - 1, length - known), length
        ghost.resume = min(bisect_left(MARKS, max(length - _REWRITTEN, known + 1)), ghost.end)

    def _take_front(self, ghost: Ghost, at: int, now: int) -> Ghost:
        """Count a hit on `ghost` up to mark `at`, and return a ghost for that part. The rest stays as it was."""
        if at == ghost.end:
            if ghost.wait is not None:
                self._hazards.end(ghost.wait, now, 1)
            ghost.wait = ghost.run = None
            ghost.uses += 1
            return ghost
        start, tokens = ghost.start, MARKS[ghost.end] - MARKS[at]
        if ghost.wait is not None:
            self._hazards.hit_part(ghost.wait, now, 1 - tokens / (MARKS[ghost.end] - MARKS[start]))
        tokens += self._checkpoint_tokens
        front = ghost.hashes[: at - start]
        ghost.hashes, ghost.start = ghost.hashes[at - start :], at
        self._by_hash[ghost.hashes[0]] = ghost
        if ghost.is_recent:
            self._recent_tokens += tokens - self._recent[ghost]
            self._recent[ghost] = tokens
        else:
            self._older_tokens += tokens - self._older[ghost]
            self._older[ghost] = tokens
        upper = self._create(front, start)
        upper.uses = ghost.uses + 1
        return upper

    def _create(self, hashes: array[int], start: int) -> Ghost:
        ghost = self._by_hash[hashes[0]] = Ghost(hashes, start)
        self._older[ghost] = 0
        self._touch(ghost)
        return ghost

    def extend(self, ghost: Ghost, hashes: list[int]) -> None:
        """Add what a sequence has generated."""
        ghost.hashes.extend(hashes)
        ghost.end += len(hashes)

    def release(self, path: list[Ghost], now: int) -> None:
        """A sequence has released these, so their waits begin."""
        for ghost in reversed(path):
            if ghost.hashes:
                if ghost.wait is not None:
                    self._hazards.end(ghost.wait, now, 0)
                ghost.wait, ghost.since = self._hazards.begin(ghost.category, now, _weight(ghost), now), now
                self._touch(ghost)

    def _touch(self, ghost: Ghost) -> None:
        if ghost.is_recent:
            self._recent_tokens -= self._recent.pop(ghost)
        else:
            self._older_tokens -= self._older.pop(ghost)
        ghost.is_recent = True
        self._recent[ghost] = tokens = MARKS[ghost.end] - MARKS[ghost.start] + self._checkpoint_tokens
        self._recent_tokens += tokens

    def age(self, now: int) -> None:
        """Evict from the shadow cache, and forget what is beyond reach."""
        recent, older = self._recent, self._older
        while self._recent_tokens > self._capacity or len(recent) > _MOST:
            ghost, tokens = recent.popitem(last=False)
            ghost.is_recent, older[ghost] = False, tokens
            self._recent_tokens -= tokens
            self._older_tokens += tokens
        while (count := len(recent) + len(older)) > _FEWEST and (
            count > _MOST or self._older_tokens > (_REACH - 1) * self._capacity
        ):
            ghost, tokens = older.popitem(last=False)
            self._older_tokens -= tokens
            if self._by_hash.get(ghost.hashes[0]) is ghost:
                del self._by_hash[ghost.hashes[0]]
            if ghost.wait is not None:
                self._hazards.end(ghost.wait, now, 0)
            ghost.hashes, ghost.wait, ghost.run = array("Q"), None, None


def _weight(ghost: Ghost) -> float:
    """Between counting runs, which ignores that hits are tokens, and counting tokens, which lets a few runs rule."""
    return sqrt(MARKS[ghost.end] - MARKS[ghost.start])


def _agree_until(ghost: Ghost, hashes: array[int]) -> int:
    """The first hashes are equal, and a chain that has differed once differs for good."""
    low, high = ghost.start + 1, min(ghost.end, len(hashes))
    while low < high:
        middle = (low + high) // 2
        if ghost.hashes[middle - ghost.start] == hashes[middle]:
            low = middle + 1
        else:
            high = middle
    return low
