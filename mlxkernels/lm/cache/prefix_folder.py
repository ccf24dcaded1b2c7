"""A folder of stored prefixes, which several processes may share.

A file gets its name only once it is whole, and never changes afterwards. Its time of modification
says when it was last used.
"""

import contextlib
import logging
import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from mlxkernels.core.arrays import namespace
from mlxkernels.lm.cache import prefix_files
from mlxkernels.lm.cache.prefix_files import Description, Entry

DEFAULT_BYTES = 10 * 10**9
_MOST_FILES = 1024
_MOST_PENDING = 16  # entries that wait to be written. Further ones stay in memory alone
_LOCK, _UNFINISHED = ".prefixes.lock", ".prefixes.unfinished"

_log = logging.getLogger("mlxkernels")
_writer = ThreadPoolExecutor(1, "mlxkernels-prefixes")  # a process ends only once it has finished


class Match(NamedTuple):
    position: int
    path: Path


def wait_for_writes() -> None:
    _writer.submit(lambda: None).result()


class PrefixFolder:
    """Raises `OSError` if it cannot be made or written to."""

    def __init__(self, path: str | os.PathLike[str], max_bytes: int) -> None:
        self._path, self._max_bytes = Path(path).expanduser().absolute(), max_bytes
        self._path.mkdir(0o700, parents=True, exist_ok=True)
        if not os.access(self._path, os.R_OK | os.W_OK | os.X_OK):
            raise PermissionError(f"{self._path} cannot be read and written")
        self._descriptions: dict[Path, Description | None] = {}
        self._pending = threading.Semaphore(_MOST_PENDING)
        self._is_failing = False
        wait_for_writes()

    def fetch(self, key: str, tokens: Sequence[int], beyond: int) -> tuple[list[Any] | None, int]:
        """A cache of the longest stored prefix and its length, if that is above `beyond`."""
        for position, path in self._matches(key, tokens):
            with contextlib.suppress(OSError):
                os.utime(path)
            if position <= beyond:
                break
            try:
                return prefix_files.read(path, position), position
            except Exception as error:  # MLX and mlx-lm may raise anything on a damaged file
                self._discard(path, error)
        return None, 0

    def store(self, key: str, tokens: Sequence[int], cache: list[Any], quantized_from: int) -> None:
        """It returns at once, and the file is written in the background."""
        entry = prefix_files.entry_for(key, tokens, cache, quantized_from)
        if entry.description.tokens and self._pending.acquire(blocking=False):
            _writer.submit(self._write_or_warn, entry)

    def _matches(self, key: str, tokens: Sequence[int]) -> list[Match]:
        """The longest comes first, and among equals the smallest file."""
        found, descriptions = [], {}
        for path, status in self._files(key).items():
            try:
                own = self._descriptions.get(path) or prefix_files.describe(path)
            except Exception as error:
                self._discard(path, error)
                continue
            descriptions[path] = own
            if own is not None and own.key == key and (position := own.reach(tokens)):
                found.append((-position, status.st_size, path))
        self._descriptions = descriptions
        return [Match(-negated, path) for negated, _, path in sorted(found)]

    def _files(self, key: str = "") -> dict[Path, os.stat_result]:
        """Another user's files are neither trusted nor removed."""
        files = {}
        with contextlib.suppress(OSError):
            for path in self._path.iterdir():
                if prefix_files.is_entry(path.name, key):
                    with contextlib.suppress(FileNotFoundError):
                        files[path] = path.lstat()
        return {path: status for path, status in files.items() if status.st_uid == os.getuid()}

    def _discard(self, path: Path, cause: Exception) -> None:
        with contextlib.suppress(OSError):  # another process may have removed it
            path.unlink()
            _log.warning("%s was damaged, and has been removed: %s", path, cause)

    def _write_or_warn(self, entry: Entry) -> None:
        mx = namespace("mlx")
        try:
            self._path.mkdir(0o700, parents=True, exist_ok=True)
            with FileLock(self._path / _LOCK, mode=0o600), mx.stream(mx.cpu):
                self._write(entry)
            self._is_failing = False
        except Exception as error:  # such as a full disk
            if not self._is_failing:
                _log.warning("Prefixes cannot be written to %s: %s", self._path, error)
            self._is_failing = True
        finally:
            self._pending.release()

    def _write(self, entry: Entry) -> None:
        key, tokens = entry.description.key, entry.description.tokens
        unfinished = self._path / _UNFINISHED
        unfinished.unlink(missing_ok=True)  # a process that was killed may have left it
        is_stored = any(match.position == len(tokens) for match in self._matches(key, tokens))
        if is_stored or entry.nbytes > self._max_bytes:
            return
        self._make_room(entry.nbytes)
        try:
            with open(unfinished, "xb", opener=_for_its_owner) as file:
                name = entry.write(file)
            unfinished.rename(self._path / name)
        finally:
            unfinished.unlink(missing_ok=True)

    def _make_room(self, needed: int) -> None:
        """The files that were used least recently go first."""
        files = sorted(self._files().items(), key=lambda file: -file[1].st_mtime_ns)
        for count, (path, status) in enumerate(files, 2):
            needed += status.st_size
            if needed > self._max_bytes or count > _MOST_FILES:
                path.unlink(missing_ok=True)


def _for_its_owner(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
