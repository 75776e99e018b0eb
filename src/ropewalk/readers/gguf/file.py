"""A GGUF file's metadata and its few RoPE tensors. The vocabulary is stepped over and the weights are not touched."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ropewalk.axes import MAX_HEAD_DIM
from ropewalk.errors import RopeError
from ropewalk.readers.gguf.header import Header, decimals, within
from ropewalk.readers.sources import read_head, refuse_placeholder

MAX_PARTS = 2**16 - 1
"""llama.cpp stores `split.count` in 16 bits."""

DIVISORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
_FLOATS: dict[int, DTypeLike] = {0: np.float32, 1: np.float16}
"""By ggml's number for the tensor type."""


@dataclass(frozen=True)
class Contents:
    """What a reader of RoPE needs from a file."""

    metadata: dict[str, Any]
    """Numbers, short strings and lists of up to `MAX_LAYERS` numbers. Other values are None."""
    divisors: dict[str, list[float]]
    """Those of `DIVISORS` that the file has, each `[pairs]`."""


def read_contents(path: Path) -> Contents:
    """Read a file, or a model split over several of which `path` is any one."""
    contents = read_part(path)
    count = contents.metadata.get("split.count")
    if not isinstance(count, int) or count <= 1:
        return contents
    if "general.architecture" in contents.metadata and _complete(contents):
        return contents
    # The first part has the metadata, but any part may have the tensors that hold a scaling.
    for part in part_paths(path, count):
        if not part.exists():
            raise RopeError(f"{path} is one of {count} parts, and {part.name}, which may hold its scaling, is missing")
        more = read_part(part)
        contents = Contents(more.metadata | contents.metadata, more.divisors | contents.divisors)
        if _complete(contents):
            break
    return contents


def part_paths(path: Path, count: int) -> list[Path]:
    """The files of a model that is split into `count` parts, named after `path` as llama.cpp names them."""
    if count > MAX_PARTS:
        raise RopeError(f"{path} is damaged, or past the limit of {MAX_PARTS} parts: it claims {count}")
    stem = re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", path.name, flags=re.IGNORECASE)
    return [path.with_name(f"{stem}-{index:05}-of-{count:05}.gguf") for index in range(1, count + 1)]


def _complete(contents: Contents) -> bool:
    return DIVISORS[0] in contents.divisors or len(contents.divisors) == 2


def read_part(path: Path) -> Contents:
    """Read one file, whether or not it is the whole model."""
    if not path.is_file():
        raise RopeError(f"there is no file {path}")
    head = read_head(path)
    refuse_placeholder(path, head)
    try:
        if not head.startswith(b"GGUF"):
            raise RopeError(f"is not a GGUF file: {'it does not start with GGUF' if head else 'it is empty'}")
        header = Header(path)
        return Contents(header.metadata, {name: _divisors(header, name) for name in DIVISORS if name in header.tensors})
    except RopeError as error:
        raise RopeError(f"{path} {error}") from None
    except OSError as error:
        raise RopeError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise RopeError(f"{path} is not a valid GGUF file: {str(error)[:200]}") from error


def _divisors(header: Header, name: str) -> list[float]:
    kind, elements, offset = header.tensors[name]
    if kind not in _FLOATS:
        raise RopeError(f"holds {name} in tensor type {kind}, where float32 is expected")
    count = within(elements, MAX_HEAD_DIM // 2, f"entries in {name}")
    return decimals(header.numbers(header.data_offset + offset, _FLOATS[kind], count))
