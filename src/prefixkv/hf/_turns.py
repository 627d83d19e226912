"""Gives the manager one user at a time, although streams can be dropped at any moment."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from prefixkv.errors import StateError
from prefixkv.hf._interrupts import Interrupts

_POLL_SECONDS = 0.1


class Turns:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._turnstile = threading.Lock()  # Held by the next in line, so that the last holder cannot cut in.
        self._holder: int | None = None
        self._chores: deque[Callable[[], None]] = deque()

    @property
    def is_wanted(self) -> bool:
        """Whether the holder should end its turn soon, because others wait."""
        return self._turnstile.locked() or bool(self._chores)

    @contextmanager
    def take(self) -> Iterator[Interrupts]:
        """Wait for other threads, and hold Ctrl-C back."""
        if self._holder == threading.get_ident():
            raise StateError("the engine was called from inside its own step, as by a forward hook")
        try:
            with Interrupts() as interrupts:
                _acquire(self._turnstile, interrupts)
                try:
                    _acquire(self._lock, interrupts)
                finally:
                    self._turnstile.release()
                self._holder = threading.get_ident()
                try:
                    self._empty_chores()
                    yield interrupts
                finally:
                    self._holder = None
                    self._lock.release()
        finally:
            self._do_chores()

    def soon(self, chore: Callable[[], None]) -> None:
        """Do it now or, if the engine is busy, when that turn ends.

        The collector can close a stream in the middle of another call's step, and waiting there would never end.
        """
        self._chores.append(chore)
        self._do_chores()

    def _do_chores(self) -> None:
        while self._chores:
            with Interrupts():
                if not self._lock.acquire(blocking=False):
                    return
                try:
                    self._empty_chores()
                finally:
                    self._lock.release()

    def _empty_chores(self) -> None:
        while self._chores:
            self._chores.popleft()()


def _acquire(lock: threading.Lock, interrupts: Interrupts) -> None:
    while not lock.acquire(timeout=_POLL_SECONDS):
        interrupts.deliver()
