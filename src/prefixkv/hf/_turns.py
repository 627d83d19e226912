"""Gives the manager one user at a time, although streams can be dropped at any moment."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from prefixkv.errors import StateError
from prefixkv.hf._interrupts import Interrupts


class Turns:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holder: int | None = None
        self._chores: deque[Callable[[], None]] = deque()

    @contextmanager
    def take(self) -> Iterator[Interrupts]:
        """Wait for other threads, and hold Ctrl-C back."""
        if self._holder == threading.get_ident():
            raise StateError("the engine was called from inside its own step, as by a forward hook")
        try:
            with self._lock, Interrupts() as interrupts:
                self._holder = threading.get_ident()
                try:
                    yield interrupts
                finally:
                    self._holder = None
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
                    while self._chores:
                        self._chores.popleft()()
                finally:
                    self._lock.release()
