"""Makes room when the disk, a quota or the inodes run out before a directory's budget does."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple, TypeVar

_T = TypeVar("_T")

NO_SPACE = errno.ENOSPC, errno.EDQUOT
_SHARE = 0.1  # Making more room than is needed spreads the cost of a scan over many writes.
_MIN_FILES = 2  # An entry may need an inode for its folder too.


class StoredFile(NamedTuple):
    stamp: int
    size: int
    path: str


class DiskSpace:
    """For one batch of writes. It scans the directory at most once, and only if the disk refuses one."""

    def __init__(self, scan: Callable[[], Iterable[StoredFile]], used: int = 0) -> None:
        self.used = used
        """An upper bound on the bytes of all entries. A scan makes it exact."""
        self._scan = scan
        self._written: set[str] = set()
        self._evictable: list[StoredFile] | None = None  # The oldest is last.

    def attempt(self, action: Callable[[], _T], file: StoredFile) -> _T:
        """Run `action`, which `file` needs. If there is no space, delete some older entries and run it once more.

        Only once, since deleting may not help: snapshots can hold the space, or another program can take it.
        """
        try:
            return action()
        except OSError as error:
            if error.errno not in NO_SPACE:
                raise
            if not self._evict(file):
                reason = f"{error.strerror}, and no older entry is left to delete: free some space, or move the store"
                raise OSError(error.errno, reason) from None
        return action()

    def add(self, file: StoredFile) -> None:
        """It has been written, and no later entry of the batch may push it out."""
        self.used += file.size
        self._written.add(file.path)

    def _evict(self, newcomer: StoredFile) -> bool:
        if self._evictable is None:
            self._evictable = sorted(self._scan(), reverse=True)
            self.used = sum(file.size for file in self._evictable)
        files, target, deleted = self._evictable, self.used - max(newcomer.size, self.used * _SHARE), 0
        while files and files[-1].stamp < newcomer.stamp and (self.used > target or deleted < _MIN_FILES):
            file = files.pop()
            if file.path not in self._written:
                with suppress(FileNotFoundError):
                    os.unlink(file.path)
                with suppress(OSError):  # An empty folder holds an inode, and on most file systems a block.
                    os.rmdir(os.path.dirname(file.path))
                self.used -= file.size
                deleted += 1
        return deleted > 0
