"""Turns a missing optional dependency into a message that names its extra."""

from __future__ import annotations

from importlib.util import find_spec

from prefixkv.errors import MissingExtraError


def require(extra: str, feature: str, *modules: str) -> None:
    """Raise `MissingExtraError` unless all of `modules`, which `feature` imports, are installed."""
    missing = [module for module in modules if find_spec(module) is None]
    if missing:
        raise MissingExtraError(
            f"{feature} needs {' and '.join(missing)}, from the '{extra}' extra: "
            f'run `pip install ".[{extra}]"` in a clone of prefixkv'
        )
