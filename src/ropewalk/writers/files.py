"""Writing that leaves the destination whole if it fails, and moving large files."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

from ropewalk.errors import RopeError

_CHUNK = 2**20


def refuse_existing(paths: Iterable[Path]) -> None:
    """Raise `RopeError` if anything is at one of `paths`, even a broken link."""
    for path in filter(os.path.lexists, paths):
        raise RopeError(f"{path} exists: choose another name, or pass --force to replace it")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A scratch path that replaces `path` if the block succeeds, so that a failure leaves `path` as it was."""
    if not path.parent.is_dir():
        raise RopeError(f"cannot write {path}: there is no folder {path.parent}")
    _refuse_folder(path)
    with filling(path.parent) as scratch:
        yield scratch / path.name


@contextmanager
def filling(folder: Path, remove: Iterable[str] = ()) -> Iterator[Path]:
    """A scratch folder whose files move into `folder` if the block succeeds: all of them, or none.

    `folder` is created if it is missing. Of what it holds, only files of the same names and those in `remove` go.
    """
    exists = folder.is_dir()
    if not exists and os.path.lexists(folder):
        raise RopeError(f"cannot write the folder {folder}: it is a file")
    if not exists and not folder.parent.is_dir():
        raise RopeError(f"cannot write {folder}: there is no folder {folder.parent}")
    with TemporaryDirectory(dir=folder if exists else folder.parent, prefix=".ropewalk-") as temporary:
        scratch = Path(temporary, "new")
        scratch.mkdir()
        yield scratch
        if exists:
            _move_in(scratch, folder, [folder / name for name in remove], Path(temporary))
        else:
            scratch.rename(folder)


def _move_in(scratch: Path, folder: Path, stale: list[Path], backups: Path) -> None:
    moves = {folder / new.relative_to(scratch): new for new in sorted(scratch.rglob("*")) if not new.is_dir()}
    targets = [*moves, *(path for path in stale if path not in moves and os.path.lexists(path))]
    for target in targets:
        _refuse_folder(target)
    with ExitStack() as undo:
        for index, target in enumerate(targets):
            if not os.path.lexists(target):
                undo.callback(target.unlink, missing_ok=True)
            elif len(targets) > 1:  # a lone file is replaced in one step, and needs no way back
                undo.callback(_restore, backups / str(index), target)
                os.replace(target, backups / str(index))
            if target in moves:
                target.parent.mkdir(parents=True, exist_ok=True)
                os.replace(moves[target], target)
        undo.pop_all()


def _restore(backup: Path, target: Path) -> None:
    if os.path.lexists(backup):
        os.replace(backup, target)


def _refuse_folder(path: Path) -> None:
    if path.is_dir():
        raise RopeError(f"cannot write {path}: it is a folder")


def link(source: Path, target: Path) -> None:
    """Give `target` the content of `source`: by a hard link, on another disk by a symbolic one, or else by a copy."""
    # A file in the hub's cache is a relative link, which would lead nowhere from another folder.
    source = source.resolve(strict=True)
    for make in (os.link, os.symlink):
        with suppress(OSError):
            make(source, target)
            return
    with target.open("wb") as file:
        append(source, 0, file)


def append(source: Path, start: int, target: BinaryIO) -> None:
    """Copy `source` from byte `start` on, in constant memory and with a progress bar on stderr."""
    from rich.console import Console
    from rich.progress import wrap_file

    with source.open("rb") as file:
        file.seek(start)
        size = source.stat().st_size - start
        with wrap_file(file, size, description="Copying tensors", console=Console(stderr=True)) as watched:
            shutil.copyfileobj(watched, target, _CHUNK)
    # The copy may be about to replace its own source.
    target.flush()
    os.fsync(target.fileno())
