"""A model of how llm-d's router reads events, after `pkg/kvevents` and `pkg/kvcache` of llm-d-router.

It has the same methods as `benchmarks.dynamo.Indexer`. A key is the whole chain, where llm-d has a hash of it.
"""

from collections import Counter, defaultdict
from itertools import takewhile

import msgspec
import zmq

from benchmarks.dynamo import Overlap
from prefixkv.observe import router_keys

INDEXED_KINDS = ("full_attention", "mla_attention", "sink_full_attention")


def chain(key, tokens, size, features):
    starts = range(0, len(tokens) - size + 1, size)
    return [key := (key, tuple(tokens[at : at + size]), tuple(each)) for at, each in zip(starts, features)]


def keys_of(prompt, model, size, clear_salts):
    """Those that a request is looked up by."""
    keys = router_keys(prompt, "llm-d", clear_salts=clear_salts)
    spans = list(zip(prompt.media, keys.media))
    features = [
        [key for span, key in spans if span.start < at + size and at < span.start + span.length]
        for at in range(0, len(prompt), size)
    ]
    features[0] += [keys.salt] if keys.salt else []
    return chain(keys.adapter or model, prompt.tokens.tolist(), size, features)


class Index:
    """One for all pods and models."""

    def __init__(self):
        self.holders = defaultdict(set)
        self.keys = {}  # By the engine's hash, for as long as anyone holds the block.
        self.stores = defaultdict(Counter)  # A block that was stored twice must be removed twice.

    def apply(self, topic, payload):
        _, pod, model = parts if len(parts := topic.decode().split("@")) == 3 else (None, topic.decode(), "")
        for event in msgspec.msgpack.decode(payload)[1]:
            if event["type"] == "AllBlocksCleared":
                self.clear(pod)
            elif event["type"] == "BlockRemoved":
                self._remove(event, (pod, event["medium"].lower(), event["group_idx"]))
            elif event["kv_cache_spec_kind"] in INDEXED_KINDS:
                self._store(event, (pod, event["medium"].lower(), event["group_idx"]), model)

    def clear(self, pod):
        self.stores.pop(pod, None)
        for holders in self.holders.values():
            holders -= {holder for holder in holders if holder[0] == pod}

    def _store(self, event, holder, model):
        parent, hashes = event["parent_block_hash"], event["block_hashes"]
        if parent and parent not in self.keys:
            return
        features = [
            [item if isinstance(item, str) else item[0] for item in items or ()]
            for items in event["extra_keys"] or [None] * len(hashes)
        ]
        start = self.keys[parent] if parent else event["lora_name"] or model
        for each, key in zip(hashes, chain(start, event["token_ids"], event["block_size"], features), strict=True):
            self.keys[each] = key
            self.holders[key].add(holder)
            self.stores[holder[0]][holder, each] += 1

    def _remove(self, event, holder):
        stores = self.stores[holder[0]]
        for each in event["block_hashes"]:
            stores[holder, each] = max(0, stores[holder, each] - 1)
            if not stores[holder, each] and each in self.keys:
                self.holders[self.keys[each]].discard(holder)
                if not self.holders[self.keys[each]]:
                    del self.keys[each]


class Subscriber:
    def __init__(self, context, index, pod, publisher):
        self._context, self._index, self._pod, self._replay_endpoint = context, index, pod, publisher.replay_endpoint
        self.socket = context.socket(zmq.SUB)
        self.socket.reconnect_ivl = 5
        self.socket.subscribe(b"kv@")
        self.socket.connect(publisher.endpoint)
        self._last = self._last_live = None
        self.is_cooling_down = False  # After a replay has failed. llm-d waits 30 seconds, and this for ever.
        if self._replay_endpoint:
            self._replay(0)

    def read(self):
        while self.socket.poll(0):
            topic, number, payload = self.socket.recv_multipart()
            number = int.from_bytes(number, "big")
            if not self._replay_endpoint or self._is_next(number):
                self._index.apply(topic, payload)
                self._last = number

    def _is_next(self, number):
        before, self._last_live = self._last_live, number
        if number == before:
            return False
        if before is not None and number < before:
            self._forget(cool_down=False)
            self._replay(0)
            if self._last is None:
                return number == 0
        wanted = 0 if self._last is None else self._last + 1
        if number > wanted and (self.is_cooling_down or not self._replay(wanted)):
            return False
        return self._last is None or number == self._last + 1

    def _replay(self, first):
        with self._context.socket(zmq.DEALER) as dealer:
            dealer.rcvtimeo = 30_000
            dealer.connect(self._replay_endpoint)
            dealer.send_multipart([b"", first.to_bytes(8, "big")])
            batches = list(takewhile(lambda frames: frames[3], iter(dealer.recv_multipart, None)))
        numbers = [int.from_bytes(frames[2], "big") for frames in batches]
        if numbers != list(range(first, first + len(numbers))) or (first and not numbers):
            self._forget(cool_down=True)
            return False
        for (_, topic, _, payload), number in zip(batches, numbers):
            self._index.apply(topic, payload)
            self._last = number
        return True

    def _forget(self, cool_down):
        self._index.clear(self._pod)
        self._last, self.is_cooling_down = None, cool_down


class LlmDModel:
    def __init__(self):
        self._context, self._index, self._sizes, self.subscribers = zmq.Context(), Index(), {}, {}

    def close(self):
        self._context.destroy(linger=0)

    def register(self, model, replica, publisher, block_size):
        self._sizes[model] = block_size
        self.subscribers[replica] = Subscriber(self._context, self._index, str(replica), publisher)

    def unregister(self, model, replica):
        self.subscribers.pop(replica).socket.close(linger=0)

    def overlaps(self, model, prompt, clear_salts=False):
        for subscriber in self.subscribers.values():
            subscriber.read()
        size = self._sizes[model]
        path = [self._index.holders[key] for key in keys_of(prompt, model, size, clear_salts)]

        def length(pod, tiers):
            held = (any(holder[0] == pod and holder[1] in tiers for holder in holders) for holders in path)
            return size * len(list(takewhile(bool, held)))

        return {pod: Overlap(length(str(pod), ["gpu"]), length(str(pod), ["gpu", "cpu"])) for pod in self.subscribers}
