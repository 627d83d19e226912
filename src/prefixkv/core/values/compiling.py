"""What the source tells mypyc. It stays uncompiled, so that the hints need no package at run time."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mypy_extensions import mypyc_attr
else:

    def mypyc_attr(**hints):
        return lambda cls: cls


__all__ = ["mypyc_attr"]
