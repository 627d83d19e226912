"""`Lane`: a CUDA stream beside the model's. On other devices a copy ends before it returns, and there is no event."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch


class Event(Protocol):
    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


class Lane:
    _awaited: Event | None = None

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._cuda: Any = torch.cuda
        self._stream = self._cuda.Stream(device) if device.type == "cuda" else None

    @contextmanager
    def running(self, *after: Event | None) -> Iterator[None]:
        """Copies inside are launched on this lane, and begin once the events have passed."""
        if self._stream is None:
            yield
            return
        for event in filter(None, after):
            self._stream.wait_event(event)
        try:
            with self._cuda.stream(self._stream):
                yield
        except BaseException:
            self.synchronize()  # Nobody will wait for those that were launched.
            raise

    @contextmanager
    def after_caller(self, *after: Event | None) -> Iterator[None]:
        """They also follow the kernels that this thread has launched, which may outlast their step."""
        launched = None if self._stream is None else self._cuda.current_stream(self._device).record_event()
        with self.running(launched, *after):
            yield

    @contextmanager
    def before_caller_goes_on(self, *after: Event | None) -> Iterator[None]:
        """The kernels that this thread launches next also wait for them. The thread itself does not."""
        with self.after_caller(*after):
            yield
        self._awaited = self.record()
        self.hold_up_caller()

    def hold_up_caller(self) -> None:
        """Do the same for the stream that is current now, which may be another."""
        if self._awaited is not None and not self._awaited.query():
            self._cuda.current_stream(self._device).wait_event(self._awaited)

    def record(self) -> Event | None:
        """Return an event that passes when all copies so far have ended."""
        return None if self._stream is None else self._stream.record_event()

    def synchronize(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()
