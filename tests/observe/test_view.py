"""The view under random traffic, with a host tier that takes evicted blocks late and in any order."""

import random
from dataclasses import replace
from itertools import takewhile

import msgspec
import pytest

from prefixkv import Adapter, BlocksRemoved, BlocksStored, Media, Prompt
from prefixkv.core.outside.events import set_detail
from prefixkv.observe._llm_d import LlmD
from tests.core.helpers import make, warm
from tests.observe.llm_d_model import Index, keys_of


def columns(event):
    parents = [event.parent_hash, *event.block_hashes]
    for at, each in enumerate(event.block_hashes):
        place = {"start": event.start + 4 * at, "token_ids": event.token_ids[4 * at : 4 * at + 4]}
        yield replace(event, block_hashes=[each], parent_hash=parents[at], tier="host", **place)


@pytest.mark.parametrize("seed", range(6))
def test_a_router_sees_what_either_tier_has_and_at_last_nothing(seed):
    rng, manager, router, index = random.Random(seed), make(20), LlmD("", "GPU", "pod", "m"), Index()
    set_detail(events := manager.events(), by_column=True, with_salts=True)
    texts = [[a] * 4 + [b] * 4 + [c] * 9 for a in (1, 2) for b in (1, 2) for c in (1, 2)]
    exact = [{}, {"salt": "a"}, {"adapter": Adapter("chat", 1)}, {"media": [Media(5, 5, "cat")], "salt": "b"}]
    others = [{"adapter": Adapter("sql", version, start)} for version in (1, 2, 3) for start in (0, 6)]
    others += [{"salt": "c", "salt_start": 9}, {"salt": "c", "salt_start": 4, "adapter": Adapter("sql", 1, 9)}]
    known, spills, pool, host, longest_in_host = {}, [], set(), set(), 0

    def send(batch):
        for spelled in router.spell(batch) if batch else ():
            index.apply(b"kv@pod@m", msgspec.msgpack.encode([0.0, spelled]))

    send(events.take())
    for _ in range(150):
        warm(manager, Prompt(rng.choice(texts), **rng.choice(exact + others)))
        for event in (batch := events.take()):
            if isinstance(event, BlocksStored):
                known.update(zip(event.block_hashes, columns(event)))
                pool.update(event.block_hashes)
            else:
                spills += event.block_hashes
                pool.difference_update(event.block_hashes)
        rng.shuffle(spills)
        while spills and rng.random() < 0.8:
            if (each := spills.pop()) not in host:
                host.add(each), batch.append(known[each])
        for each in rng.sample(sorted(host), max(0, len(host) - 60)):
            host.remove(each), batch.append(BlocksRemoved([each], 0, "host"))
        send(batch)
        prompt = Prompt(rng.choice(texts), **rng.choice(exact))
        hashes = list(takewhile((pool | host).__contains__, manager.block_hashes(prompt)))
        seen = list(takewhile(bool, [index.holders[key] for key in keys_of(prompt, "m", 4, clear_salts=True)]))
        assert [{medium for _, medium, _ in holders} for holders in seen] == [
            {medium for medium, tier in (("gpu", pool), ("cpu", host)) if each in tier} for each in hashes
        ]
        longest_in_host = max(longest_in_host, len(set(hashes) - pool))
    assert longest_in_host >= 2
    send([BlocksRemoved(list(pool), 0), BlocksRemoved(list(host), 0, "host")])
    view = router._view
    assert not any([*index.holders.values(), view._blocks, view._waiting, view._by_version, *view._counts.values()])


def test_requests_under_one_late_salt_share_the_copy_of_their_start():
    manager, router = make(100), LlmD("", "GPU", "pod", "m")
    set_detail(events := manager.events(), by_column=True, with_salts=True)
    for number in range(20):
        warm(manager, Prompt([1] * 40 + [100 + number] * 5, salt="ab"[number % 2], salt_start=40))
        router.spell(events.take())
    assert [len(start.blocks) for start in router._view._starts.values()] == [10, 10]
