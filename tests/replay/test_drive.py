import random

import numpy as np
import pytest

from prefixkv import InvalidTypeError, InvalidValueError, Recurrent
from prefixkv.replay import Trace, replay
from prefixkv.replay._bounds import Reuse
from prefixkv.replay._trace import Request


def request(tokens, output=None, **fields):
    if output is not None:
        fields |= {"output": np.array(output, np.int32), "output_length": len(output)}
    return Request(np.array(tokens, np.int32), len(tokens), **fields)


def random_prompts(seed):
    rng, prompts = random.Random(seed), [[]]
    for _ in range(80):
        base = rng.choice(prompts)
        prompts.append((base[: rng.randint(0, 12)] + [rng.randrange(3) for _ in range(rng.randint(1, 6))])[:14])
    return prompts[1:]


def block_by_block(prompts, blocks, furthest):
    """An independent cache of blocks of two tokens, which evicts by LRU or by the furthest next use."""
    paths = [[tuple(prompt[:end]) for end in range(2, len(prompt) + 1, 2)] for prompt in prompts]
    wanted = [path[: (len(prompt) - 1) // 2] for prompt, path in zip(prompts, paths)]
    cache, hits = {}, 0
    for now, prompt in enumerate(prompts):

        def worse(block, now=now, cache=cache):
            later = [time for time in range(now + 1, len(paths)) if block in paths[time]]
            next_use = later[0] if later and block in wanted[later[0]] else len(paths)
            return (next_use if furthest else -cache[block], len(block))

        hit = [block for block in wanted[now] if block in cache]
        hits += 2 * len(hit)
        while len(cache) - len(hit) + (len(prompt) + 1) // 2 > blocks:
            del cache[max((block for block in cache if block not in hit), key=worse)]
        cache |= dict.fromkeys(paths[now], now)
    return hits


@pytest.mark.parametrize("seed", range(4))
def test_lru_belady_and_the_ceiling_agree_with_a_plain_simulation(seed):
    prompts = random_prompts(seed)
    trace = Trace("random", map(request, prompts))
    reuse = Reuse(trace, 2, False, lambda done: None)
    for blocks in (7, 12, 30):
        assert replay(trace, 2 * blocks, block_size=2).cached_tokens == block_by_block(prompts, blocks, False)
        assert (
            reuse.belady(2 * blocks) == block_by_block(prompts, blocks, True) > block_by_block(prompts, blocks, False)
        )
    assert reuse.unlimited() == replay(trace, 10**4, block_size=2).cached_tokens
    assert reuse.belady(reuse.working_set()) == reuse.unlimited() > reuse.belady(reuse.working_set() - 2)


def test_a_request_that_cannot_fit_is_a_miss_and_evicts_nothing():
    trace = Trace("long", [request([1] * 5), request([1] * 50), request([1] * 5)])
    result = replay(trace, 10, block_size=2)
    assert (result.too_long, result.cached_tokens, result.hit_rate) == (1, 4, 4 / 60)
    assert Reuse(trace, 2, False, lambda done: None).belady(10) == 4


@pytest.mark.parametrize(("arrival", "hit"), [(1000, 12), (45, 8)])
def test_a_concurrent_request_hits_the_output_that_exists_when_it_arrives(arrival, hit):
    first, answer = [1] * 4, [2] * 9
    # Listed out of order, as in a log that is written when requests end.
    trace = Trace("turns", [request([*first, *answer, 3], timestamp=arrival), request(first, answer, timestamp=0)])
    assert replay(trace, 100, block_size=4, concurrent=True, step_ms=10).cached_tokens == hit
    assert Reuse(trace, 4, True, lambda done: None).unlimited() == 12


@pytest.mark.parametrize("concurrent", [False, True])
def test_with_recurrent_state_a_hit_ends_at_a_checkpoint_that_shares_the_pool(concurrent):
    turns = [request(range(100), timestamp=0), request(range(120), timestamp=1000)]

    def hit(capacity, recurrent):
        return replay(Trace("chat", turns), capacity, recurrent=recurrent, concurrent=concurrent).cached_tokens

    assert [hit(1000, None), hit(1000, Recurrent(4))] == [96, 80]
    assert [hit(128, None), hit(128, Recurrent(4))] == [96, 0]


def test_running_requests_take_room_and_are_preempted():
    trace = Trace("crowd", [request([n] * 4, timestamp=0, output_length=12) for n in range(4)])
    assert replay(trace, 64, block_size=4, concurrent=True).preemptions == 0
    tight = replay(trace, 20, block_size=4, concurrent=True)
    assert tight.preemptions > 0 == tight.too_long == tight.cached_tokens
    assert replay(trace, 12, block_size=4, concurrent=True).too_long == 4


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"capacity": 3}, InvalidValueError, "0 blocks of 16"),
        ({"capacity": 1e6}, InvalidTypeError, "capacity"),
        ({"concurrent": True}, InvalidValueError, "request 1 has no 'timestamp'"),
        ({"step_ms": float("nan")}, InvalidValueError, "milliseconds"),
        ({"eviction": "mru"}, InvalidValueError, "mru"),
        ({"recurrent": 32}, InvalidTypeError, "recurrent"),
        ({"trace": "trace.jsonl"}, InvalidTypeError, "Trace"),
    ],
)
def test_bad_arguments(options, error, cause):
    with pytest.raises(error, match=cause):
        replay(**{"trace": Trace("one", [request([1])]), "capacity": 100} | options)
