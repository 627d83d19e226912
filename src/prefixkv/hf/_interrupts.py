"""Keeps Ctrl-C out of the manager's calls, which an exception in their middle would leave half done."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any


class Interrupts:
    """A context that holds SIGINT back until it ends, or until an `allowed()` block inside it begins."""

    def __init__(self) -> None:
        self._handler: Callable[[int, FrameType | None], Any] | None = None
        self._pending = self._allowed = False

    def __enter__(self) -> Interrupts:
        # Python runs handlers on the main thread only, and only a Python handler can raise.
        if threading.current_thread() is threading.main_thread():
            handler = signal.getsignal(signal.SIGINT)
            if callable(handler):
                self._handler = handler
                signal.signal(signal.SIGINT, self._receive)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._handler is not None:
            signal.signal(signal.SIGINT, self._handler)
            if self._pending:
                self._handler(signal.SIGINT, None)

    @contextmanager
    def allowed(self) -> Iterator[None]:
        """For long work that is safe to break off."""
        self._allowed = True
        try:
            if self._pending:
                self._receive(signal.SIGINT, None)
            yield
        finally:
            self._allowed = False

    def deliver(self) -> None:
        """Let a Ctrl-C that was held back through."""
        with self.allowed():
            pass

    def _receive(self, number: int, frame: FrameType | None) -> None:
        self._pending = not self._allowed
        if self._allowed and self._handler is not None:
            self._allowed = False  # If the handler raises, a second Ctrl-C must not break the clean-up.
            self._handler(number, frame)
            self._allowed = True
