"""A store in a directory that processes share: a file per block, least recently used by modification time.

Readers take no lock, since a file appears whole, by a rename. Writers take turns under a lock on the file `usage`,
which holds an upper bound on the bytes stored. The directory is scanned only when that bound passes the budget.
"""

from __future__ import annotations

import fcntl
import os
import re
import stat
from collections.abc import Iterator, Set
from contextlib import contextmanager, suppress
from itertools import islice

from prefixkv.errors import InvalidValueError
from prefixkv.tiers._format import CorruptError, Entry, Tags, UnknownVersionError, header, read_tags, stored_size
from prefixkv.tiers._stats import Tally

_LOW_WATER = 0.9  # Making more room than is needed spreads the cost of a scan over many writes.
_SAMPLE = 32
_FOLDER, _FILE = re.compile("[0-9a-f]{2}"), re.compile(r"[0-9a-f]{64}\.kv")


class DirectoryStore:
    def __init__(self, path: str, budget: int, tally: Tally) -> None:
        self.name = os.path.abspath(os.path.expanduser(path))
        try:
            if not stat.S_ISDIR(os.stat(self.name).st_mode):
                raise NotADirectoryError
        except (NotADirectoryError, ValueError):
            raise InvalidValueError(f"store must be a directory, and {self.name!r} cannot be one") from None
        except OSError:
            pass  # It is made by the first write, and a disk that fails is a miss like any other.
        self._root = os.path.join(self.name, "prefixkv")
        self._incoming = os.path.join(self._root, "incoming")
        self._budget = budget
        self._tally = tally
        self._sampled = False

    def find(self, entries: list[Entry]) -> list[bool]:
        found = [_exists(self._path(entry)) for entry in entries]
        if not self._sampled and entries[0].tags:
            self._sampled = True
            if not any(found):
                self._report_if_foreign(entries[0].tags[0])
        return found

    def read(self, entries: list[Entry], payload_bytes: int) -> list[bytes | None]:
        stored: list[bytes | None] = []
        for entry in entries:
            try:
                with open(self._path(entry), "rb") as file:
                    stored.append(file.read(stored_size(entry.tags, payload_bytes) + 1))
            except FileNotFoundError:
                stored.append(None)
        return stored

    def discard(self, entry: Entry) -> None:
        _remove(self._path(entry))

    def touch(self, entries: list[Entry]) -> list[bool]:
        present = []
        for entry in entries:
            try:
                os.utime(self._path(entry), ns=(entry.stamp, entry.stamp))
                present.append(True)
            except FileNotFoundError:
                present.append(False)
        return present

    def write(self, entries: list[Entry]) -> Iterator[Entry]:
        os.makedirs(self.name, 0o700, exist_ok=True)
        os.makedirs(self._root, 0o700, exist_ok=True)
        with self._locked() as usage:
            recorded = os.pread(usage, 20, 0)
            total = int(recorded) + sum(map(_size, entries)) if recorded.isdigit() else None
            if total is None or total > self._budget:
                entries, total = self._make_room(entries)
            os.pwrite(usage, b"%020d" % total, 0)  # First, so that a crash can only leave it too high.
            for entry in entries:
                self._write_file(entry)
                yield entry

    def drop(self, tags: Set[bytes]) -> Iterator[int]:
        if not _exists(self._root):
            return
        with self._locked():
            _remove(self._incoming)
            for file in self._files():
                own = _tags_of(file)
                # An entry whose header cannot be read might be one of those meant.
                yield _remove(file.path) if own is None or not tags.isdisjoint(own) else 0

    def close(self) -> None:
        """Nothing stays open between calls."""

    def _path(self, entry: Entry) -> str:
        name = entry.key.hex()
        return f"{self._root}/{name[:2]}/{name}.kv"

    @contextmanager
    def _locked(self) -> Iterator[int]:
        """The kernel gives the lock up if its holder is killed."""
        usage = _open_private(os.path.join(self._root, "usage"), os.O_RDWR | os.O_CREAT)
        try:
            fcntl.flock(usage, fcntl.LOCK_EX)
            try:
                yield usage
            finally:
                fcntl.flock(usage, fcntl.LOCK_UN)  # Closing is not enough if the process has forked meanwhile.
        finally:
            os.close(usage)

    def _write_file(self, entry: Entry) -> None:
        """There is no fsync: a file that a power cut tears fails its checksum."""
        assert entry.data is not None
        path = self._path(entry)
        with suppress(FileExistsError):
            os.mkdir(os.path.dirname(path), 0o700)
        try:
            with open(self._incoming, "wb", opener=_open_private) as file:
                file.write(header(entry, entry.data.data))
                file.write(entry.data.data)
            os.utime(self._incoming, ns=(entry.stamp, entry.stamp))
            os.replace(self._incoming, path)
        except OSError:
            with suppress(OSError):
                os.unlink(self._incoming)
            raise

    def _make_room(self, entries: list[Entry]) -> tuple[list[Entry], int]:
        """Keep the most recent of the files and of `entries`. Returns those to write, and the usage after that."""
        incoming = {self._path(entry): entry for entry in entries}
        ranked = [(entry.stamp, _size(entry), path) for path, entry in incoming.items()]
        for file in self._files():
            if file.path not in incoming:
                with suppress(FileNotFoundError):
                    status = file.stat()
                    ranked.append((status.st_mtime_ns, status.st_size, file.path))
        ranked.sort(reverse=True)
        total = sum(size for _, size, _ in ranked)
        target = self._budget if total <= self._budget else self._budget * _LOW_WATER
        while total > self._budget or (total > target and ranked[-1][2] not in incoming and len(ranked) > 1):
            _, size, path = ranked.pop()
            total -= size
            incoming.pop(path, None)
            _remove(path)
        return list(incoming.values()), total

    def _files(self) -> Iterator[os.DirEntry[str]]:
        """Only what this class writes, so that nothing else in the directory is ever deleted."""
        for folder in filter(_FOLDER.fullmatch, os.listdir(self._root)):
            with suppress(FileNotFoundError, NotADirectoryError), os.scandir(f"{self._root}/{folder}") as files:
                yield from [file for file in files if _FILE.fullmatch(file.name) and file.is_file()]

    def _report_if_foreign(self, model_tag: bytes) -> None:
        """Such entries can never be hit. An operator who expects a warm start should hear why there is none."""
        if _exists(self._root):
            models = {tags[0] for tags in map(_tags_of, islice(self._files(), _SAMPLE)) if tags}
            if models and model_tag not in models:
                self._tally.fault("foreign", f"{self.name} holds another model's entries")


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


def _size(entry: Entry) -> int:
    return stored_size(entry.tags, 0 if entry.data is None else len(entry.data))


def _exists(path: str) -> bool:
    """Unlike `os.path.exists`, it raises for a disk that fails."""
    try:
        os.stat(path)
    except FileNotFoundError:
        return False
    return True


def _remove(path: str) -> int:
    try:
        os.unlink(path)
    except FileNotFoundError:
        return 0
    return 1


def _tags_of(file: os.DirEntry[str]) -> Tags | None:
    try:
        with open(file.path, "rb") as opened:
            return read_tags(opened, file.stat().st_size)
    except (FileNotFoundError, CorruptError, UnknownVersionError):
        return None
