"""A store in a directory that processes share: a file per block, least recently used by modification time.

Readers take no lock, since a file appears whole, by a rename. Writers take turns under a lock on the file `usage`,
which holds an upper bound on the bytes stored. The directory is scanned only when that bound passes the budget,
or the disk is full.
"""

from __future__ import annotations

import fcntl
import os
import re
import stat
from collections.abc import Iterator, Set
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import accumulate, islice

from prefixkv.errors import InvalidValueError
from prefixkv.tiers._disk_space import NO_SPACE, DiskSpace, StoredFile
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
        if not entries:
            return
        files = [StoredFile(entry.stamp, _size(entry), self._path(entry)) for entry in entries]
        with _locked(DiskSpace(self._scan).attempt(self._open_usage, files[0])) as usage:
            recorded = os.pread(usage, 20, 0)
            if recorded.isdigit() and int(recorded) + _total(files) <= self._budget:
                used = int(recorded)
            else:
                files, used = self._make_room(files)
            if not files:
                _record(usage, used)
                return
            space = DiskSpace(self._scan, used)
            # First, so that a crash can only leave it too high.
            space.attempt(lambda: _record(usage, space.used + _total(files)), files[0])
            try:
                for entry, file in zip(entries, files):
                    space.attempt(partial(self._write_file, entry), file)
                    space.add(file)
                    yield entry
            finally:
                with suppress(OSError):
                    _record(usage, space.used)

    def drop(self, tags: Set[bytes]) -> Iterator[int]:
        if not _exists(self._root):
            return
        with ExitStack() as stack:
            try:
                stack.enter_context(_locked(self._open_usage()))
            except OSError as error:
                if error.errno not in NO_SPACE:  # With no room to make the lock's file, no writer can hold it.
                    raise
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

    def _open_usage(self) -> int:
        os.makedirs(self.name, 0o700, exist_ok=True)
        os.makedirs(self._root, 0o700, exist_ok=True)
        return _open_private(os.path.join(self._root, "usage"), os.O_RDWR | os.O_CREAT)

    def _write_file(self, entry: Entry) -> None:
        """There is no fsync: a file that a power cut tears fails its checksum."""
        assert entry.data is not None
        path = self._path(entry)
        folder = os.path.dirname(path)
        with suppress(FileExistsError):
            os.mkdir(folder, 0o700)
        try:
            with open(self._incoming, "wb", opener=_open_private) as file:
                file.write(header(entry, entry.data.data))
                file.write(entry.data.data)
            os.utime(self._incoming, ns=(entry.stamp, entry.stamp))
            os.replace(self._incoming, path)
        except OSError:
            with suppress(OSError):
                os.unlink(self._incoming)
            with suppress(OSError):  # If it is empty. It may hold the last inode.
                os.rmdir(folder)
            raise

    def _make_room(self, batch: list[StoredFile]) -> tuple[list[StoredFile], int]:
        """Keep the most recent of the files and of `batch`. Returns the start of it that fits, and the bytes left."""
        paths = {file.path for file in batch}
        stored = []
        for file in self._scan():
            if file.path in paths:
                _remove(file.path)  # It is about to be replaced, and must not stay uncounted if that fails.
            else:
                stored.append(file)
        # None of the batch ranks above one before it, which may be its parent. The sort keeps ties in order.
        stamps = accumulate((file.stamp for file in batch), min)
        ranked = [StoredFile(stamp, file.size, file.path) for file, stamp in zip(batch, stamps)] + stored
        ranked.sort(key=lambda file: -file.stamp)
        total, kept = _total(ranked), len(batch)
        target = self._budget if total <= self._budget else self._budget * _LOW_WATER
        while total > self._budget or (total > target and ranked[-1].path not in paths and len(ranked) > 1):
            file = ranked.pop()
            total -= file.size
            if file.path in paths:  # Then more room would only go to its children.
                kept, target = kept - 1, self._budget
            _remove(file.path)
        return batch[:kept], total - _total(batch[:kept])

    def _scan(self) -> Iterator[StoredFile]:
        for file in self._files() if _exists(self._root) else ():
            with suppress(FileNotFoundError):
                status = file.stat()
                yield StoredFile(status.st_mtime_ns, status.st_size, file.path)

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


@contextmanager
def _locked(usage: int) -> Iterator[int]:
    """Closes the file at the end. The kernel gives the lock up if its holder is killed."""
    try:
        fcntl.flock(usage, fcntl.LOCK_EX)
        try:
            yield usage
        finally:
            fcntl.flock(usage, fcntl.LOCK_UN)  # Closing is not enough if the process has forked meanwhile.
    finally:
        os.close(usage)


def _record(usage: int, total: int) -> None:
    os.pwrite(usage, b"%020d" % total, 0)


def _total(files: list[StoredFile]) -> int:
    return sum(file.size for file in files)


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
