"""The exceptions that prefixkv raises. A call that raises one has changed nothing."""

from __future__ import annotations

from typing import Any

__all__ = [
    "CapacityError",
    "InvalidTypeError",
    "InvalidValueError",
    "InvariantError",
    "MissingExtraError",
    "PrefixKVError",
    "StateError",
]


class PrefixKVError(Exception):
    """The base of every error that prefixkv raises."""


class InvalidValueError(PrefixKVError, ValueError):
    """An argument has the right type and a value that cannot be used."""


class InvalidTypeError(PrefixKVError, TypeError):
    """An argument has the wrong type."""


class StateError(PrefixKVError, ValueError):
    """The call is not possible now, as on a closed sequence or an ended step."""


class CapacityError(PrefixKVError):
    """A sequence could not run even in an empty pool. `sequence` names it, or is `None` if `open` refused it."""

    def __init__(self, message: str, sequence: Any = None) -> None:
        super().__init__(message)
        self.sequence = sequence

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args  # It can cross to another process, where the sequence would mean nothing.


class InvariantError(PrefixKVError):
    """A self-check failed: a fault in prefixkv or its platform, not in the caller."""


class MissingExtraError(PrefixKVError, ImportError):
    """An optional dependency is not installed. The message names the extra that brings it."""
