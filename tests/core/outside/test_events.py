import random
from collections import Counter
from unittest.mock import patch

import pytest

from prefixkv import (
    Adapter,
    AllCleared,
    BlockManager,
    BlocksRemoved,
    BlocksStored,
    InvalidValueError,
    Media,
    Prompt,
    digest,
)
from prefixkv.core.outside.events import set_detail
from prefixkv.core.values.hashing import chain, root_hash
from tests.core.helpers import ids, make, press, run, start, warm
from tests.core.machine.long_run import run_episode
from tests.core.machine.shadow import Mirror, published


def test_chunks_are_reported_parents_first_with_the_managers_hashes():
    manager = make(model="m")
    events = manager.events()
    prompt = Prompt(ids(1, 13), adapter=Adapter("sql", 1), salt="secret", media=[Media(9, 2, b"A")])
    hashes = manager.block_hashes(prompt)
    with manager.open(prompt) as seq:
        step = manager.plan([seq], max_tokens=6)
        assert events.take() == []
        step.commit()
        run(manager, seq)
    first, second = taken = events.take()
    assert (first.block_hashes, first.parent_hash, first.start, first.media) == (hashes[:1], None, 0, ())
    assert (second.block_hashes, second.parent_hash, second.start) == (hashes[1:], hashes[0], 4)
    assert (second.token_ids.tolist(), second.media, second.adapter) == (ids(5, 12), ((9, 11, b"A"),), "sql")
    assert first.salt_digest == digest("secret") and "secret" not in repr(taken)


def test_a_branch_reports_only_its_own_blocks_and_a_duplicate_none():
    manager = make()
    events = manager.events()
    warm(manager, ids(1, 13)), events.take()
    warm(manager, ids(1, 13), max_cached=0)
    assert events.take() == []
    warm(manager, branch := [*ids(1, 4), *ids(50, 54)])
    [event] = events.take()
    assert [event.parent_hash, *event.block_hashes] == manager.block_hashes(branch)


def test_eviction_invalidation_and_clear():
    manager = make(4, model="old")
    events, prompt = manager.events(), Prompt(ids(1, 13), salt="s")
    hashes = manager.block_hashes(prompt)
    warm(manager, prompt), events.take()
    press(manager, 3)
    assert events.take() == [BlocksRemoved([hashes[2], hashes[1]], 0)]
    manager.invalidate(salt="s")
    assert events.take() == [BlocksRemoved(hashes[:1], 0)]
    warm(manager, prompt)
    manager.clear(model="new")
    warm(manager, prompt)
    cleared, stored = events.take()
    assert cleared == AllCleared() and stored.block_hashes == manager.block_hashes(prompt) != hashes


def test_a_partial_node_has_no_event():
    manager = make(2, partial_hits=True)
    events = manager.events()
    warm(manager, ids(1, 6))
    assert manager.stats().cached_blocks == 2
    press(manager, 2)
    assert [event.block_hashes for event in events.take()] == [manager.block_hashes(ids(1, 4))] * 2


def test_a_window_group_is_reported_with_its_holes():
    manager = make(8, windows=(None, 4))
    events, hashes = manager.events(), manager.block_hashes(ids(1, 12))
    with start(manager, ids(1, 12)):
        press(manager, 4)
        assert [(event.group, event.block_hashes) for event in events.take()] == [
            (0, hashes),
            (1, hashes),
            (1, [hashes[1], hashes[0]]),
        ]
        _, full, window = events.snapshot()
    assert (full.block_hashes, window.block_hashes, window.parent_hash) == (hashes, hashes[2:], hashes[1])


def test_by_column_a_hole_is_not_reported_and_a_trimmed_end_is():
    manager = make(4, windows=(4,))
    events, hashes = manager.events(), manager.block_hashes(ids(1, 12))
    set_detail(events, by_column=True, with_salts=False)
    with start(manager, ids(1, 12)):
        press(manager, 2)
        assert sum(published(manager).values()) < 3
        _, stored = events.take()
        assert stored.block_hashes == hashes
        press(manager, 3)
        assert events.take() == []
    press(manager, 4)
    assert events.take() == [BlocksRemoved(hashes[2:], 0)]


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_by_column_the_events_follow_the_tree_in_the_state_machine():
    def events_by_column(manager, **options):
        set_detail(events := plain_events(manager, **options), by_column=True, with_salts=False)
        kinds.add((len(manager.groups), manager.recurrent is not None))
        return events

    def columns(manager):
        blocks, last = Counter(), {}
        for node in manager._parts.tree.nodes():
            parent = last[node.parent] if node.parent else root_hash(manager.model, node.scope)
            hashes = chain(node, node.offset, node.end_position, manager.block_size, parent)
            last[node] = hashes[-1] if hashes else parent
            blocks.update((each, 0) for each in hashes)
        return blocks

    plain_events, kinds = BlockManager.events, set()
    with patch.object(BlockManager, "events", events_by_column), patch("tests.core.machine.world.published", columns):
        for seed in range(40):
            run_episode(seed, steps=50)
    assert {(0, True), (1, False), (2, False)} <= kinds


def test_an_event_holds_the_salt_only_when_asked_and_never_prints_it():
    manager = make()
    events = manager.events()
    warm(manager, Prompt(ids(1, 5), adapter=Adapter("sql", b"v"), salt="secret"))
    [event] = events.take()
    assert (event.salt, event.adapter_version, event.tier) == (None, b"v", "pool")
    set_detail(events, by_column=False, with_salts=True)
    _, event = events.take()
    assert event.salt == "secret" and "secret" not in repr(event)


def test_a_consumer_that_fell_behind_gets_a_snapshot():
    manager, mirror, rng = make(8), Mirror(), random.Random(0)
    events = manager.events(max_blocks=10)
    kinds = Counter()
    for _ in range(60):
        for _ in range(rng.choice([1, 20])):
            warm(manager, [rng.randint(0, 2)] * 4 + [rng.randint(0, 9)] * 5)
        taken = events.take()
        assert sum(len(event.block_hashes) for event in taken if event != AllCleared()) <= 10
        kinds[AllCleared() in taken] += 1
        mirror.apply(taken)
        assert mirror.blocks == published(manager)
    assert kinds[True] and kinds[False]


def test_recording_can_begin_on_a_warm_cache():
    manager = make()
    with patch("prefixkv.core.values.hashing.hash_block", side_effect=AssertionError("hashed with events off")):
        warm(manager, ids(1, 9)), warm(manager, ids(1, 13))
    with pytest.raises(InvalidValueError, match="max_blocks"):
        manager.events(max_blocks=0)
    cleared, *stored = manager.events().take()
    assert cleared == AllCleared() and all(isinstance(event, BlocksStored) for event in stored)
    assert [each for event in stored for each in event.block_hashes] == manager.block_hashes(ids(1, 13))
    assert manager.events().take() == []


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("method", ["published", "evicted", "dropped"])
def test_the_state_machine_notices_a_lost_event(method):
    def lose(self, *arguments, **options):
        if method == "dropped":
            self._events = []
        elif method == "published":
            self._extend_hashes(arguments[0])

    with patch(f"prefixkv.core.outside.events.Recorder.{method}", lose), pytest.raises(AssertionError, match="drifted"):
        for seed in range(200):
            run_episode(seed)
