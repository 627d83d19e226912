import multiprocessing
import threading
import time
from collections import Counter
from contextlib import ExitStack
from unittest.mock import patch

import msgspec
import pytest
import zmq

from prefixkv import (
    Adapter,
    Chunked,
    Full,
    InvalidTypeError,
    InvalidValueError,
    Media,
    Prompt,
    StateError,
    Window,
    digest,
)
from prefixkv.observe import EventPublisher
from prefixkv.observe._sender import Sender
from tests.core.helpers import ids, make, press, warm
from tests.core.machine.shadow import published

ANY_PORT = "tcp://127.0.0.1:*"
PATIENCE = 60


@pytest.fixture
def new_socket():
    context, sockets = zmq.Context(), []

    def new(kind):
        sockets.append(context.socket(kind))
        sockets[-1].rcvtimeo = PATIENCE * 1000
        return sockets[-1]

    yield new
    context.destroy(linger=0)


@pytest.fixture
def replay(new_socket):
    def ask(publisher, first, junk=()):
        """Each kept batch from `first` on, as its topic, number and payload."""
        dealer, batches = new_socket(zmq.DEALER), []
        dealer.connect(publisher.replay_endpoint)
        for frames in (*junk, [b"", first.to_bytes(8, "big")]):
            dealer.send_multipart(frames)
        while (frames := dealer.recv_multipart()) != [b"", b"", b"\xff" * 8, b""]:
            assert frames[0] == b""
            batches.append(frames[1:])
        return batches

    return ask


def events_of(batches):
    return [event for _, _, payload in batches for event in msgspec.msgpack.decode(payload)[1]]


def view(batches):
    blocks = Counter()
    for event in events_of(batches):
        named = Counter((each, event["group_idx"]) for each in event.get("block_hashes", ()))
        after = {"BlockStored": blocks + named, "BlockRemoved": blocks - named, "AllBlocksCleared": Counter()}
        blocks = after[event["type"]]
    return blocks


def test_an_adapter_and_a_salt_are_on_the_wire_from_their_starts(replay):
    manager = make()
    with EventPublisher(manager, ANY_PORT, replay_endpoint=ANY_PORT) as publisher:
        warm(manager, Prompt(ids(1, 17), adapter=Adapter("a", 1, start=9), salt="x", salt_start=4))
        publisher.publish()
        stored = [event for event in events_of(replay(publisher, 0)) if event["type"] == "BlockStored"]
    assert [(event["lora_name"], event["extra_keys"]) for event in stored] == [
        (None, None),
        (None, [[digest("x").hex(), ["salt_start", 4]]]),
        ("a", [["a", ["adapter_start", 9]], ["a"]]),
    ]


def test_the_wire_format(replay):
    manager = make(4)
    prompt = Prompt(ids(1, 13), adapter=Adapter(7, "v"), salt="the secret", media=[Media(6, 4, b"\xab")])
    hashes = manager.block_hashes(prompt)
    with EventPublisher(manager, ANY_PORT, replay_endpoint=ANY_PORT, topic="kv", rank=3) as publisher:
        for act in (lambda: None, lambda: warm(manager, prompt), lambda: None, lambda: press(manager, 2)):
            act(), publisher.publish()
        batches = replay(publisher, 0, junk=[[b"what"], [b"", b"short"]])
        assert replay(publisher, 2) == batches[2:]
    assert [frames[:2] for frames in batches] == [[b"kv", bytes(7) + bytes([number])] for number in range(3)]
    seconds, _, rank = msgspec.msgpack.decode(batches[0][2])
    assert (type(seconds), rank) == (float, 3)
    assert events_of(batches) == [
        {"type": "AllBlocksCleared"},
        {
            "type": "BlockStored",
            "block_hashes": hashes,
            "parent_block_hash": None,
            "token_ids": ids(1, 12),
            "block_size": 4,
            "lora_id": 7,
            "lora_name": "7",
            "medium": "GPU",
            "group_idx": 0,
            "extra_keys": [["7", digest("the secret").hex()], ["7", ["ab", 2]], ["7", ["ab", -2]]],
            "kv_cache_spec_kind": "full_attention",
            "kv_cache_spec_sliding_window": None,
        },
        {"type": "BlockRemoved", "block_hashes": hashes[2:], "medium": "GPU", "group_idx": 0},
    ]
    assert b"the secret" not in batches[1][2] and b"the secret".hex().encode() not in batches[1][2]


def test_each_group_is_reported_with_its_kind(replay):
    manager = make(groups=(Chunked(8), Window(6), Full()))
    warm(manager, ids(1, 5))
    with EventPublisher(manager, ANY_PORT, replay_endpoint=ANY_PORT) as publisher:
        publisher.publish()
        stored = events_of(replay(publisher, 0))[1:]
    kinds = [(event["kv_cache_spec_kind"], event["kv_cache_spec_sliding_window"]) for event in stored]
    assert kinds == [("chunked_local_attention", None), ("sliding_window", 6), ("full_attention", None)]


@pytest.mark.parametrize("name", ["\ud800", 2**70])
def test_a_name_that_msgpack_cannot_hold_does_not_stop_the_stream(replay, name):
    manager = make()
    warm(manager, Prompt(ids(1, 5), adapter=Adapter(name, 1), media=[Media(0, 1, "\ud800")]))
    with EventPublisher(manager, ANY_PORT, replay_endpoint=ANY_PORT) as publisher:
        publisher.publish()
        assert view(replay(publisher, 0)) == published(manager) != {}


@pytest.mark.parametrize("connect", [False, True])
def test_a_late_subscriber_catches_up_and_mirrors_the_cache(new_socket, replay, connect):
    manager, subscriber, deadline = make(24, windows=(None, 4)), new_socket(zmq.SUB), time.monotonic() + PATIENCE
    subscriber.subscribe(b"")
    endpoint = f"tcp://127.0.0.1:{subscriber.bind_to_random_port('tcp://127.0.0.1')}" if connect else ANY_PORT
    with EventPublisher(manager, endpoint, replay_endpoint=ANY_PORT, connect=connect) as publisher:
        if not connect:
            subscriber.connect(publisher.endpoint)
        number = 0
        while not subscriber.poll(50) or number < 12:
            assert time.monotonic() < deadline
            warm(manager, [number % 3] * 4 + [number := number + 1] * 9), publisher.publish()
        live = [subscriber.recv_multipart()]
        missed = [batch for batch in replay(publisher, 0) if batch[1] < live[0][1]]
        warm(manager, ids(901, 909))
    while view(missed + live) != published(manager):  # The last batch is sent by `close`.
        live.append(subscriber.recv_multipart())
    assert [int.from_bytes(batch[1], "big") for batch in missed + live] == list(range(len(missed + live)))
    assert any(event["type"] == "BlockRemoved" for event in events_of(missed + live))


@pytest.mark.parametrize("connect", [False, True])
def test_a_subscriber_that_missed_the_first_batch_gets_a_snapshot_without_replay(new_socket, connect):
    manager, deadline = make(), time.monotonic() + PATIENCE
    subscribers = [new_socket(zmq.SUB) for _ in range(1 if connect else 2)]
    endpoint = f"tcp://127.0.0.1:{subscribers[0].bind_to_random_port('tcp://127.0.0.1')}" if connect else ANY_PORT
    with EventPublisher(manager, endpoint, connect=connect, topic="kv@pod") as publisher:
        warm(manager, ids(1, 13)), publisher.publish()
        while publisher._sender._next == 0:
            assert time.monotonic() < deadline
            time.sleep(0.005)
        for subscriber in subscribers:
            subscriber.subscribe(b"kv@")
            if not connect:
                subscriber.connect(publisher.endpoint)
            while not subscriber.poll(10):
                assert time.monotonic() < deadline
                publisher.publish()
            batch = subscriber.recv_multipart()
            assert events_of([batch])[0] == {"type": "AllBlocksCleared"}
            assert view([batch]) == published(manager) != {}


def test_asking_for_batches_that_are_gone_brings_one_snapshot(replay):
    manager = make()
    with EventPublisher(manager, ANY_PORT, replay_endpoint=ANY_PORT, replay_bytes=0) as publisher:
        for number in range(4):
            warm(manager, [number] * 5), publisher.publish()
        replay(publisher, 3), publisher.publish()
        assert view(replay(publisher, 0)) != published(manager)
        for _ in range(2):
            publisher.publish()
            [batch] = replay(publisher, 0)
            assert (batch[1][-1], view([batch])) == (4, published(manager))


def test_a_stuck_sender_neither_blocks_the_scheduler_nor_loses_the_view(replay):
    manager, unstuck, send = make(8), threading.Event(), Sender._send
    manager.events(max_blocks=10)
    with ExitStack() as stack:
        stack.enter_context(patch.object(Sender, "_send", lambda *args: unstuck.wait(PATIENCE) and send(*args)))
        publisher = stack.enter_context(EventPublisher(manager, ANY_PORT, replay_endpoint=ANY_PORT))
        for number in range(100):
            warm(manager, [number] * 5), publisher.publish()
        unstuck.set()
        assert 16 <= len(replay(publisher, 0)) <= 17
        publisher.publish()
        assert view(replay(publisher, 0)) == published(manager)


def test_the_default_is_loopback():
    with patch("prefixkv.observe._sender._attach", return_value="") as attach, EventPublisher(make()):
        assert [call.args[1:] for call in attach.call_args_list] == [("tcp://127.0.0.1:5557", False)]


def test_close_returns_though_subscribers_leave_at_that_moment(new_socket):
    for _ in range(100):
        with patch("prefixkv.observe._sender._LINGER_MS", 20):
            publisher = EventPublisher(manager := make(), ANY_PORT)
            subscribers = [new_socket(zmq.SUB) for _ in range(12)]
            for each in subscribers:
                each.subscribe(b"")
                each.connect(publisher.endpoint)
            while not all(each.poll(0) for each in subscribers):
                publisher.publish()
                time.sleep(0.001)
            warm(manager, ids(1, 9))
            for each in subscribers:
                each.close(linger=0)
            closer = threading.Thread(target=publisher.close, daemon=True)
            closer.start()
            closer.join(PATIENCE)
        assert not closer.is_alive()


def test_misuse():
    manager = make()
    with EventPublisher(manager, ANY_PORT) as publisher:
        with pytest.raises(InvalidValueError, match="cannot bind"):
            EventPublisher(make(), publisher.endpoint)
        with pytest.raises(StateError, match="already"):
            EventPublisher(manager, ANY_PORT)
    publisher.close()
    with pytest.raises(StateError, match="closed"):
        publisher.publish()
    for options in ({"endpoint": "nonsense"}, {"medium": "TAPE"}, {"rank": -1}, {"topic": b"kv"}, {"endpoint": 1}):
        with pytest.raises((InvalidTypeError, InvalidValueError), match=next(iter(options))):
            EventPublisher(manager, **{"endpoint": ANY_PORT} | options)
    EventPublisher(manager, ANY_PORT).close()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("call", ["publish", "close"])
def test_a_forked_process_is_refused(call):
    def in_child():
        with pytest.raises(StateError, match="fork"):
            getattr(publisher, call)()

    with EventPublisher(make(), ANY_PORT) as publisher:
        child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
        child.start(), child.join(PATIENCE)
        publisher.publish()
    assert child.exitcode == 0


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_sending_thread_that_has_failed_is_reported():
    with EventPublisher(make(), ANY_PORT) as publisher, patch.object(Sender, "_send", side_effect=MemoryError):
        publisher.publish()
        publisher._sender.thread.join(PATIENCE)
        with pytest.raises(StateError, match="thread has failed"):
            publisher.publish()


def test_the_host_tier_needs_a_medium_of_its_own():
    with pytest.raises(InvalidValueError, match="pass for the pool"):
        EventPublisher(make(), ANY_PORT, medium="CPU", host=True)
