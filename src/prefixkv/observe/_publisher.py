"""`EventPublisher`: the scheduler's side of sending events to routers."""

from __future__ import annotations

import logging
import os
import time
import weakref

from prefixkv._checks import check_int, check_process, check_type
from prefixkv._extras import require
from prefixkv.core.manager import BlockManager, existing_or_new_events
from prefixkv.core.outside.event_types import BlocksStored
from prefixkv.core.outside.events import set_detail
from prefixkv.errors import InvalidValueError, StateError
from prefixkv.observe._choice import RouterName, choose_format

_logger = logging.getLogger("prefixkv.observe")
_MAX_BATCHES = 16
_MEDIA = ("GPU", "CPU", "STORAGE")
_published: weakref.WeakKeyDictionary[BlockManager, weakref.finalize[[], EventPublisher]] = weakref.WeakKeyDictionary()


class EventPublisher:
    """Sends a manager's events over ZeroMQ in vLLM's format, for cache-aware routers.

    Events carry token ids in clear, and the sockets have no authentication. The publisher must be the only consumer
    of `manager.events()`.

    Args:
        manager: whose cache to report. What it holds is sent as a snapshot at first, and whenever a subscriber joins.
        endpoint: of the PUB socket. A port of `*` picks a free one.
        replay_endpoint: of the ROUTER socket that sends missed batches again, or `None` for no replay.
        connect: connect to `endpoint`, for a router that binds, and do not bind it.
        topic: the first frame of each message.
        rank: this replica's data-parallel rank, sent with each batch.
        medium: where the router should take the pool to be: `"GPU"`, `"CPU"` or `"STORAGE"`.
        replay_bytes: how much of the latest batches to keep for replay.
        router: `"dynamo"` or `"llm-d"`, to send what that router needs. `None` sends the manager's own events.
        clear_salts: whether a named router is sent the salts themselves. If not, it finds a salted prompt only when
            it is asked with the salt from `router_keys`. `None` is `False`, with one warning at the first salt.
        pod: for llm-d, the name by which it knows this replica.
        served_model: for llm-d, the name by which requests ask for the base model.
        host: whether to report the host tier too. `None` does so if a router is named.

    Raises:
        InvalidTypeError, InvalidValueError: for an argument that cannot be used, or an endpoint that is taken.
        StateError: if the manager has an open publisher.
        MissingExtraError: without the `events` extra.
    """

    endpoint: str
    """Where events are published, with the port that was picked."""
    replay_endpoint: str | None
    """Where replay is served, likewise."""

    def __init__(
        self,
        manager: BlockManager,
        endpoint: str = "tcp://127.0.0.1:5557",
        *,
        replay_endpoint: str | None = None,
        connect: bool = False,
        topic: str = "",
        rank: int | None = None,
        medium: str = "GPU",
        replay_bytes: int = 64 * 2**20,
        router: RouterName | None = None,
        clear_salts: bool | None = None,
        pod: str | None = None,
        served_model: str | None = None,
        host: bool | None = None,
    ) -> None:
        require("events", "EventPublisher", "msgspec", "zmq")
        from prefixkv.observe._sender import Sender

        check_type("manager", manager, BlockManager)
        check_type("endpoint", endpoint, str)
        check_type("replay_endpoint", replay_endpoint, str, type(None))
        check_type("connect", connect, bool)
        check_type("topic", topic, str)
        rank = None if rank is None else check_int("rank", rank, 0)
        replay_bytes = check_int("replay_bytes", replay_bytes, 0, 2**62)
        if medium not in _MEDIA:
            raise InvalidValueError(f"medium must be one of {', '.join(_MEDIA)}, not {medium!r}")
        check_type("clear_salts", clear_salts, bool, type(None))
        check_type("host", host, bool, type(None))
        if clear_salts and router is None:
            raise InvalidValueError("clear_salts needs a router, as each reads a salt in its own way: pass router too")
        if host and router is None and medium == "CPU":
            raise InvalidValueError("with medium='CPU' the host tier would pass for the pool: drop host=True")
        format = choose_format(router, manager.groups, medium, topic, pod, served_model)
        if manager in _published and _published[manager].alive:
            raise StateError("the manager has a publisher already, and each would get only part of its events")
        kept = 0 if replay_endpoint is None else replay_bytes
        self._sender = Sender(format, rank, kept)
        self.endpoint, self.replay_endpoint = self._sender.start(endpoint, replay_endpoint, connect)
        self._stop = _published[manager] = weakref.finalize(self, self._sender.stop)
        # Routers may still hold what an earlier process sent from this endpoint.
        self._sender.wants_snapshot = True
        self._events = existing_or_new_events(manager)
        with_host = router is not None if host is None else host
        set_detail(self._events, by_column=router is not None, with_salts=bool(clear_salts), with_host=with_host)
        self._process = os.getpid()
        self._warns_of_salts = router is not None and clear_salts is None

    def publish(self) -> None:
        """Hand the new events to the sending thread. It never waits for that thread or for a peer.

        Call it on the manager's thread after each step, and now and then while idle. Raises `StateError` after
        `close`, in a forked process, and if that thread has failed.
        """
        if not self._stop.alive:
            raise StateError("the publisher is closed")
        check_process(self._process, "a publisher")
        if not self._sender.thread.is_alive():
            raise StateError("the sending thread has failed, as its traceback shows: make a new publisher")
        if len(self._sender.batches) < _MAX_BATCHES:  # Otherwise they stay with the manager, which bounds them.
            self._hand_over()

    def close(self) -> None:
        """Send what is left, giving slow peers a second, and close the sockets. Safe to call twice."""
        if self._stop.alive:
            check_process(self._process, "a publisher")
            self._hand_over()
            set_detail(self._events, by_column=False, with_salts=False)
            self._stop()
            self._sender.thread.join()

    def __enter__(self) -> EventPublisher:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _hand_over(self) -> None:
        sender = self._sender
        if sender.wants_snapshot:
            sender.wants_snapshot, events = False, self._events.snapshot()
        else:
            events = self._events.take()
        if events:
            sender.batches.append((time.time(), events))
            sender.wake()
        if self._warns_of_salts and any(isinstance(event, BlocksStored) and event.salt_digest for event in events):
            self._warns_of_salts = False
            _logger.warning(
                "The router is sent only digests of salts, so it will not find a salted request's cache by its salt. "
                "Give EventPublisher clear_salts=True, or clear_salts=False and ask the router with router_keys."
            )
