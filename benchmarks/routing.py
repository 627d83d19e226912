"""Token hit rates of four replicas: behind Dynamo's indexer, and in round robin.

    make routers TRACE=conversation_trace.jsonl

The figures depend on neither the machine nor its load.
"""

import argparse
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from itertools import cycle

from benchmarks.dynamo import Indexer, Overlap
from prefixkv import BlockManager
from prefixkv.observe import EventPublisher
from prefixkv.replay import read_trace
from prefixkv.replay._drive import STEP_MS
from prefixkv.replay._sizes import format_tokens

REPLICAS = 4
ANY_PORT = "tcp://127.0.0.1:*"
PATIENCE = 60


class RoundRobin:
    def __init__(self, managers):
        self._turns = cycle(range(len(managers)))

    def choose(self, request, prompt):
        return next(self._turns)

    def served(self, replica, prompt):
        pass


class ByOverlap:
    """Chooses the replica with the fewest tokens to compute plus tokens of requests in flight.

    The indexer only says who has what. Without the second term, a shared system prompt would draw all to one replica.
    """

    def __init__(self, managers, publishers, indexer, model):
        self._managers, self._publishers, self._indexer, self._model = managers, publishers, indexer, model
        self._in_flight = [[] for _ in managers]
        self.disagreements = 0

    def choose(self, request, prompt):
        found, now = self._overlaps(prompt), request.timestamp
        self.disagreements += sum(
            min(tokens, whole_blocks(manager, len(prompt) - 1)) != manager.probe(prompt).num_cached
            for manager, tokens in zip(self._managers, found)
        )
        self._in_flight = [[(end, length) for end, length in each if end > now] for each in self._in_flight]
        costs = [sum(length for _, length in each) - tokens for each, tokens in zip(self._in_flight, found)]
        replica = costs.index(min(costs))
        self._in_flight[replica].append((now + request.output_length * STEP_MS, len(prompt)))
        return replica

    def served(self, replica, prompt):
        """Wait until the indexer has heard of it, so that no figure depends on timing."""
        deadline = time.monotonic() + PATIENCE
        self._publishers[replica].publish()
        while self._overlaps(prompt)[replica] < whole_blocks(self._managers[replica], len(prompt)):
            if time.monotonic() > deadline:
                raise RuntimeError(f"the indexer never heard of a prompt that replica {replica} has served")
            time.sleep(0.001)
            self._publishers[replica].publish()

    def _overlaps(self, prompt):
        found = self._indexer.overlaps(self._model, prompt)
        return [found.get(replica, Overlap()).pool for replica in range(len(self._managers))]


def whole_blocks(manager, tokens):
    return tokens - tokens % manager.block_size


@contextmanager
def behind_dynamo(managers):
    with Indexer() as indexer, ExitStack() as stack:
        options = {"replay_endpoint": ANY_PORT, "router": "dynamo", "clear_salts": False}
        publishers = [stack.enter_context(EventPublisher(each, ANY_PORT, **options)) for each in managers]
        for replica, publisher in enumerate(publishers):
            indexer.register("model", replica, publisher, managers[replica].block_size)
        yield ByOverlap(managers, publishers, indexer, "model")


def play(trace, managers, router):
    """Return the hit rate, and the busiest replica's share of the requests."""
    counts = Counter()
    for request in trace._requests(by_time=True):
        prompt = request.prompt()
        counts[replica := router.choose(request, prompt)] += 1
        manager = managers[replica]
        if len(prompt) <= manager.num_blocks * manager.block_size:  # Otherwise it counts as a miss.
            with manager.open(prompt) as sequence:
                manager.plan([sequence]).commit()
            router.served(replica, prompt)
    cached = sum(manager.stats().cached_tokens for manager in managers)
    return cached / trace.prompt_tokens, max(counts.values()) / len(trace)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", help="a file with timestamps, in a form that `prefixkv replay` reads")
    parser.add_argument("--capacity", type=int, nargs="+", default=[500_000, 2_000_000, 8_000_000], help="of a replica")
    arguments = parser.parse_args()
    trace = read_trace(arguments.trace)
    size = trace._default_block_size
    print(f"{trace.name}: {len(trace):,} requests, {REPLICAS} replicas, blocks of {size}")
    columns = ["tokens each", "round robin", "Dynamo", "one pool", "busiest", "disagreements"]
    print("".join(f"{name:>15}" for name in columns))
    for capacity in arguments.capacity:
        plain, routed = ([BlockManager(capacity // size, size) for _ in range(REPLICAS)] for _ in range(2))
        pooled = [BlockManager(capacity // size * REPLICAS, size)]
        with behind_dynamo(routed) as router:
            rate, busiest = play(trace, routed, router)
        round_robin, one_pool = (play(trace, managers, RoundRobin(managers))[0] for managers in (plain, pooled))
        shares = "".join(f"{share:15.2%}" for share in (round_robin, rate, one_pool, busiest))
        print(f"{format_tokens(capacity):>15}{shares}{router.disagreements:15,}", flush=True)


if __name__ == "__main__":
    main()
