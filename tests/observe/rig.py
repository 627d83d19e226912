"""A replica behind a router, which is Dynamo's indexer or the model of llm-d's."""

import time
from dataclasses import replace
from itertools import count

from benchmarks.dynamo import Overlap
from prefixkv import BlocksRemoved, Prompt
from prefixkv.core.outside.events import set_detail
from prefixkv.observe import EventPublisher
from tests.core.helpers import make, warm

ANY_PORT = "tcp://127.0.0.1:*"
PATIENCE = 30
SIZE = 4
_numbers = count(1)


def stored(prompt, first, end, tier):
    """The event for the blocks [first, end) of `prompt`, which must have one adapter and salt."""
    manager = make()
    set_detail(events := manager.events(), by_column=True, with_salts=True)
    warm(manager, prompt)
    [whole] = [event for event in events.take()[1:] if event.start <= first * SIZE < event.start + len(event.token_ids)]
    hashes = [None, *manager.block_hashes(prompt)]
    tokens = whole.token_ids[first * SIZE - whole.start : end * SIZE - whole.start]
    fields = {"block_hashes": hashes[first + 1 : end + 1], "parent_hash": hashes[first], "token_ids": tokens}
    return replace(whole, start=first * SIZE, tier=tier, **fields)


def removed(prompt, first, end, tier):
    return BlocksRemoved(make().block_hashes(prompt)[first:end][::-1], 0, tier)


class Replica:
    """`manager` must have blocks of `SIZE`. Prompts should end one token past a block, as a hit leaves that token."""

    def __init__(self, router, options, manager, model=None):
        self.router, self.manager, self.number = router, manager, next(_numbers)
        self.model = model or f"model-{self.number}"
        self._options = {"replay_endpoint": ANY_PORT, "clear_salts": True} | options
        if options["router"] == "llm-d":
            self._options |= {"pod": str(self.number), "served_model": self.model}
        self.publisher = EventPublisher(manager, ANY_PORT, **self._options)
        self._has_joined = False

    def join(self):
        self.router.register(self.model, self.number, self.publisher, SIZE)
        self._has_joined = True

    def close(self):
        if self._has_joined:
            self.router.unregister(self.model, self.number)
        self.publisher.close()

    def restart(self, manager):
        """Put a new engine on the same endpoints. The router is not told."""
        self.publisher.close()
        options = self._options | {"replay_endpoint": self.publisher.replay_endpoint}
        self.manager, self.publisher = manager, EventPublisher(manager, self.publisher.endpoint, **options)

    def serve(self, *prompts):
        for prompt in prompts:
            warm(self.manager, prompt)
            self.publisher.publish()

    def send(self, *events):
        """Send events that the manager did not make, as one batch. A snapshot undoes them."""
        self.publisher._sender.batches.append((time.time(), list(events)))
        self.publisher._sender.wake()

    def overlap(self, prompt, clear_salts=None):
        """What the router says now."""
        clear_salts = bool(self._options["clear_salts"]) if clear_salts is None else clear_salts
        prompt = prompt if isinstance(prompt, Prompt) else Prompt(prompt)
        return self.router.overlaps(self.model, prompt, clear_salts).get(self.number, Overlap())

    def until(self, read, expected):
        deadline = time.monotonic() + PATIENCE
        while (found := self.publisher.publish() or read()) != expected:
            assert time.monotonic() < deadline, f"the router says {found}, and not {expected}"
            time.sleep(0.002)

    def settle(self):
        """Wait until the router has read all that has happened: it reads in order, so send it one thing more."""
        marker = Prompt([10**6 + next(_numbers)] * (2 * SIZE + 1))
        events = stored(marker, 0, 1, "pool"), stored(marker, 1, 2, "host")

        def read():
            self.send(*events)
            return self.overlap(marker).with_host, self.publisher._sender.wants_snapshot

        self.until(read, (2 * SIZE, False))

    def expect(self, prompts, overlaps):
        """Check that the router comes to say this of each prompt, unprompted, and still does when it has read all."""

        def read():
            return [self.overlap(prompt) for prompt in prompts]

        self.until(read, overlaps)
        self.settle()
        assert read() == overlaps, f"the router went on to say {read()}, and not {overlaps}"

    def agrees(self, *prompts):
        """Check that the router's view of these prompts is the manager's, and return the hits."""
        hits = [self.manager.probe(prompt).num_cached for prompt in prompts]
        self.expect(prompts, [Overlap(hit, hit) for hit in hits])
        return hits
