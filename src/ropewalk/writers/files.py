"""Writing that leaves the destination whole if it fails."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from ropewalk.errors import RopeError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A scratch path that replaces `path` if the block succeeds, so that a failure leaves `path` as it was."""
    if not path.parent.is_dir():
        raise RopeError(f"cannot write {path}: there is no folder {path.parent}")
    if path.is_dir():
        raise RopeError(f"cannot write {path}: it is a folder")
    with TemporaryDirectory(dir=path.parent, prefix=".ropewalk-") as folder:
        scratch = Path(folder) / path.name
        yield scratch
        os.replace(scratch, path)
