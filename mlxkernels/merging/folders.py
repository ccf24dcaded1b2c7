"""Makes the output appear whole or not at all, and never at an input's expense."""

import contextlib
import errno
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from mlxkernels.core.errors import MergeError

_INNER_STAGING = ".merge.partial"
_NOT_CONTENT = (_INNER_STAGING, "lost+found")  # a new file system starts with the second


def resolve_output(out: str | os.PathLike[str]) -> Path:
    path = Path(os.path.realpath(os.path.expanduser(out)))
    if any(place.is_symlink() for place in (path, *path.parents)):
        raise MergeError(f"the output {out} is a loop of links. Name another folder.")
    return path


def check_output(out: Path, inputs: Sequence[Path], force: bool) -> None:
    """`out` is resolved."""
    for folder in inputs:
        needed = _places_behind([folder, *folder.glob("*"), *folder.glob("*/*.jinja")])
        is_inside = out.is_relative_to(folder.resolve()) and out.exists() and not _is_empty(out)
        for place in (out, _staging(out)):
            if is_inside or (place.exists() and any(map(place.samefile, needed))):
                raise MergeError(
                    f"writing {place} would overwrite the input {folder}. Name another output."
                )
    if not out.exists() or _is_empty(out):
        return
    if not force:
        raise MergeError(f"the output {out} exists. Use --force, or force=True, to replace it.")
    if not (out / "config.json").is_file():
        raise MergeError(
            f"the output {out} exists and is no model folder, so it is not replaced. "
            "Name another output."
        )


def _places_behind(paths: list[Path]) -> set[Path]:
    """Every file, folder and link that is passed on the way to `paths`, through links to links."""
    pending, passed = list(paths), set()
    while pending:
        path = pending.pop()
        for step in (path, *path.parents):
            place = Path(os.path.realpath(step.parent), step.name)
            if place not in passed and place.is_symlink():
                pending.append(place.parent / place.readlink())
            passed.add(place)
    return {place for place in passed if place.exists()}


def _content(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if path.name not in _NOT_CONTENT]


def _is_empty(out: Path) -> bool:
    return out.is_dir() and not _content(out)


def _staging(out: Path) -> Path:
    """A mount point has a disk of its own, so the merge is built inside it."""
    return out / _INNER_STAGING if os.path.ismount(out) else out.with_name(f".{out.name}.partial")


@contextlib.contextmanager
def staged(out: Path, nbytes: int, force: bool) -> Iterator[Path]:
    """An empty folder that becomes `out` at the end. A killed run's is reused by the next."""
    staging = _staging(out)
    if staging.is_symlink():
        raise MergeError(f"{staging} is a link, where the merge needs a folder. Remove the link.")
    staging.mkdir(parents=True, exist_ok=True)
    with _locked(staging):
        try:
            for path in staging.iterdir():
                if path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path)
                else:
                    path.unlink()
            if nbytes > (free := shutil.disk_usage(staging).free):
                raise MergeError(
                    f"the disk is too full: {out} needs {nbytes / 1e9:.2f} GB, "
                    f"and {free / 1e9:.2f} are free."
                )
            yield staging
            for path in staging.rglob("*"):
                with _descriptor(path) as descriptor:
                    os.fsync(descriptor)
        except BaseException:
            shutil.rmtree(staging, ignore_errors=True)
            raise
        try:
            _publish(staging, out, force)
        except OSError as error:
            kept = staging.rename(
                tempfile.mkdtemp(prefix=f"{out.name}.merged-", dir=staging.parent)
            )
            raise MergeError(
                f"the finished merge could not be moved to {out} ({error}). It is kept in {kept}."
            ) from error


def _publish(staging: Path, out: Path, force: bool) -> None:
    if staging.parent != out:
        try:
            _rename(staging, out, force)
            return
        except OSError as error:
            if error.errno != errno.EBUSY:  # a bind mount shows itself only by this error
                raise
    if _content(out) and not force:
        raise FileExistsError(errno.EEXIST, "it was filled during the merge")
    _fill(staging, out)


def _rename(staging: Path, out: Path, force: bool) -> None:
    if not (force and out.exists()):
        staging.rename(out)  # fails if someone has filled that folder meanwhile
        return
    old = Path(tempfile.mkdtemp(prefix=f".{out.name}.replaced-", dir=out.parent))
    try:
        out.rename(old)
    except OSError:
        old.rmdir()
        raise
    try:
        staging.rename(out)
    except BaseException:
        old.rename(out)
        raise
    shutil.rmtree(old, ignore_errors=True)


def _fill(staging: Path, out: Path) -> None:
    """Moves file by file. No library loads a folder without config.json, so that comes last."""

    def config_last(folder: Path) -> list[Path]:
        return sorted(_content(folder), key=lambda path: path.name == "config.json")

    previous = config_last(out)
    old = Path(tempfile.mkdtemp(prefix=".replaced-", dir=out))
    for path in reversed(previous):
        path.rename(old / path.name)
    for path in config_last(staging):
        shutil.move(path, out / path.name)
    staging.rmdir()
    shutil.rmtree(old, ignore_errors=True)


@contextlib.contextmanager
def _descriptor(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with _descriptor(folder) as descriptor:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_ours = os.path.samestat(os.fstat(descriptor), folder.stat())
        except (BlockingIOError, FileNotFoundError):
            is_ours = False
        if not is_ours:
            raise MergeError(f"another merge is writing to {folder}.")
        yield
