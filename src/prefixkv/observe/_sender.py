"""The thread that owns the sockets: it encodes and publishes batches, and answers requests for replay."""

from __future__ import annotations

import socket
import threading
from collections import deque
from contextlib import suppress
from typing import Any

import msgspec
import zmq

from prefixkv.core.outside.event_types import AllCleared, Event
from prefixkv.errors import InvalidValueError
from prefixkv.observe._wire import Format

_MAX_KEPT = 10_000
_END_OF_REPLAY = [b"", b"\xff" * 8, b""]
_LINGER_MS = 1000
_SUBSCRIBE = b"\x01"


class Sender:
    """Neither socket ever blocks: ZeroMQ drops what a slow peer has no room for."""

    def __init__(self, format: Format, rank: int | None, replay_bytes: int) -> None:
        self._format = format
        self._topic = format.topic.encode(errors="backslashreplace")
        self._rank = rank
        self._replay_bytes = replay_bytes
        self._kept: deque[bytes] = deque()
        self._kept_bytes = 0
        self._next = format.first_number
        self._last_reset = -1  # The number of the last batch that a consumer can start from, knowing nothing.
        self._context: Any = zmq.Context()
        # A connection takes this from the time of the bind. Without it, one that drops during `close` waits for ever.
        self._context.setsockopt(zmq.LINGER, _LINGER_MS)
        self._pub = self._context.socket(zmq.XPUB)  # A PUB that also hears of subscriptions.
        self._pub.setsockopt(zmq.XPUB_VERBOSE, 1)
        self._router = self._context.socket(zmq.ROUTER)
        self._router.setsockopt(zmq.SNDHWM, 2 * _MAX_KEPT)
        self._router.setsockopt(zmq.MAXMSGSIZE, 1024)
        self._is_stopped = False
        self.batches: deque[tuple[float, list[Event]]] = deque()
        self.wants_snapshot = False
        self.thread = threading.Thread(target=self._run, name="prefixkv-events", daemon=True)

    def start(self, endpoint: str, replay_endpoint: str | None, connect: bool) -> tuple[str, str | None]:
        """Returns the two endpoints, with wildcard ports resolved."""
        try:
            replay = None if replay_endpoint is None else _attach(self._router, replay_endpoint, connect=False)
            endpoint = _attach(self._pub, endpoint, connect)
        except InvalidValueError:
            self._context.destroy(linger=0)
            raise
        self._bell, self._ear = socket.socketpair()
        self._bell.setblocking(False)
        self.thread.start()
        return endpoint, replay

    def wake(self) -> None:
        with suppress(OSError):  # If it is full, the thread will wake anyway.
            self._bell.send(b"\0")

    def stop(self) -> None:
        self._is_stopped = True
        self.wake()

    def _run(self) -> None:
        poller = zmq.Poller()
        for source in (self._pub, self._router, self._ear.fileno()):
            poller.register(source, zmq.POLLIN)
        try:
            while self.batches or not self._is_stopped:
                ready = dict(poller.poll(0 if self.batches else None))
                if self._ear.fileno() in ready:
                    self._ear.recv(4096)
                if self._pub in ready:
                    self._greet(self._pub.recv())
                while self.batches:
                    self._send(*self.batches.popleft())
                if self._router in ready:
                    self._replay(self._router.recv_multipart())
        finally:
            self._context.destroy()
            self._bell.close()
            self._ear.close()

    def _send(self, time: float, events: list[Event]) -> None:
        for batch in self._format.spell(events):
            self._send_payload(msgspec.msgpack.encode([time, batch, self._rank]))
        if isinstance(events[0], AllCleared):
            self._last_reset = self._next - 1

    def _send_payload(self, payload: bytes) -> None:
        self._pub.send_multipart([self._topic, self._next.to_bytes(8, "big"), payload], copy=False)
        self._next += 1
        self._kept.append(payload)
        self._kept_bytes += len(payload)
        while len(self._kept) > _MAX_KEPT or (self._kept_bytes > self._replay_bytes and len(self._kept) > 1):
            self._kept_bytes -= len(self._kept.popleft())

    def _greet(self, message: bytes) -> None:
        """A new subscriber has missed all so far, and may still hold what an earlier process sent."""
        if message.startswith(_SUBSCRIBE) and self._topic.startswith(message[1:]):
            self.wants_snapshot = True

    def _replay(self, request: list[bytes]) -> None:
        if len(request) != 3 or len(request[2]) != 8:
            return
        peer, first, oldest = request[0], int.from_bytes(request[2], "big"), self._next - len(self._kept)
        is_usable = first >= oldest or self._format.takes_trimmed_replay
        if not is_usable or max(first, self._last_reset) < oldest:
            self.wants_snapshot = True
        for number, payload in enumerate(self._kept if is_usable else (), oldest):
            if number >= first:
                self._router.send_multipart([peer, b"", self._topic, number.to_bytes(8, "big"), payload], copy=False)
        self._router.send_multipart([peer, b"", *_END_OF_REPLAY])


def _attach(sock: Any, endpoint: str, connect: bool) -> str:
    try:
        (sock.connect if connect else sock.bind)(endpoint)
    except (zmq.ZMQError, ValueError) as error:
        raise InvalidValueError(
            f"cannot {'connect' if connect else 'bind'} to {endpoint!r}: {error}; give a free endpoint such as "
            "tcp://127.0.0.1:5557"
        ) from None
    return endpoint if connect else str(sock.getsockopt_string(zmq.LAST_ENDPOINT))
