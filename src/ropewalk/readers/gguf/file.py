"""A GGUF file's metadata and its few RoPE tensors. The vocabulary is stepped over and the weights are not touched."""

import math
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ropewalk.axes import MAX_HEAD_DIM
from ropewalk.errors import RopeError
from ropewalk.extras import require
from ropewalk.readers.reading import MAX_LAYERS

try:
    from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFEndian, GGUFReader, GGUFValueType, ReaderField
except ModuleNotFoundError:
    require("gguf", "gguf")
    raise

MAX_KEYS = 4096
MAX_TENSORS = 2**15
MAX_STRINGS = 2**22
"""In all arrays together. The largest vocabularies, with their merges, have under a million."""
MAX_NAME = 2**16 - 1

DIVISORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
_FLOATS: dict[int, DTypeLike] = {GGMLQuantizationType.F32: np.float32, GGMLQuantizationType.F16: np.float16}


@dataclass(frozen=True)
class Contents:
    """What a reader of RoPE needs from a file."""

    metadata: dict[str, Any]
    """Numbers, short strings and lists of up to `MAX_LAYERS` numbers. Other values are None."""
    divisors: dict[str, list[float]]
    """Those of `DIVISORS` that the file has, each `[pairs]`."""


def read_contents(path: Path) -> Contents:
    """Read a file, or a model split over several of which `path` is any one."""
    contents = _read_one(path)
    count = contents.metadata.get("split.count")
    if not isinstance(count, int) or count <= 1:
        return contents
    if "general.architecture" in contents.metadata and _complete(contents):
        return contents
    # The first part has the metadata, but any part may have the tensors that hold a scaling.
    stem = re.sub(r"-\d{5}-of-\d{5}\.gguf$", "", path.name)
    for index in range(1, count + 1):
        part = path.with_name(f"{stem}-{index:05}-of-{count:05}.gguf")
        if not part.exists():
            raise RopeError(f"{path} is one of {count} parts, and {part.name}, which may hold its scaling, is missing")
        more = _read_one(part)
        contents = Contents(more.metadata | contents.metadata, more.divisors | contents.divisors)
        if _complete(contents):
            break
    return contents


def _complete(contents: Contents) -> bool:
    return DIVISORS[0] in contents.divisors or len(contents.divisors) == 2


def _read_one(path: Path) -> Contents:
    if not path.is_file():
        raise RopeError(f"there is no file {path}")
    try:
        with path.open("rb") as file:
            head = file.read(32)
        if head.startswith(b"version https://git-lfs"):
            raise RopeError("is a Git LFS pointer, not the file itself: run `git lfs pull`")
        if head.lstrip().startswith(b"<"):
            raise RopeError("is a web page, not the file itself: download it from its resolve link")
        if not head.startswith(b"GGUF"):
            raise RopeError(f"is not a GGUF file: {'it does not start with GGUF' if head else 'it is empty'}")
        reader = _Reader(path)
        return Contents({name: _value(field) for name, field in reader.fields.items()}, reader.divisors)
    except RopeError as error:
        raise RopeError(f"{path} {error}") from None
    except OSError as error:
        raise RopeError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, KeyError, OverflowError) as error:
        raise RopeError(f"{path} is not a valid GGUF file: {str(error)[:200]}") from error


def _value(field: ReaderField) -> Any:
    if field.types == [GGUFValueType.STRING]:
        return field.parts[-1].tobytes().decode(errors="replace")
    if field.types == [GGUFValueType.FLOAT32]:
        return _decimals(field.parts[-1])[0]
    return field.contents()


def _decimals(values: NDArray[Any]) -> list[float]:
    """The shortest decimals that give these float32s: what the config said before conversion, such as 0.1."""
    return [float(str(value)) for value in values.astype(np.float32)]


def _within(count: int, limit: int, what: str) -> int:
    if count > limit:
        raise RopeError(f"is damaged, or past the limit of {limit} {what}: it claims {count}")
    return int(count)


class _Reader(GGUFReader):
    """The stock reader trusts every length in the file, and builds several arrays for each token of a vocabulary."""

    _strings = 0

    def _require(self, end: int) -> None:
        if end > len(self.data):
            raise RopeError(f"is cut off or damaged: it has {len(self.data)} bytes and needs at least {end}")

    def _get(self, offset: int, dtype: DTypeLike, count: int = 1, override_order: Any = None) -> NDArray[Any]:
        self._require(offset + np.dtype(dtype).itemsize * int(count))
        _within(count, MAX_NAME, "bytes in a name")
        return np.frombuffer(self.data, np.dtype(dtype).newbyteorder(override_order or self.byte_order), count, offset)

    def _build_fields(self, offs: int, count: int) -> int:
        return super()._build_fields(offs, _within(count, MAX_KEYS, "metadata keys"))

    def _build_tensor_info(self, offs: int, count: int) -> tuple[int, list[ReaderField]]:
        return super()._build_tensor_info(offs, _within(count, MAX_TENSORS, "tensors"))

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[NDArray[Any]], list[int], list[GGUFValueType]]:
        """A value's size, parts, which parts are data, and types. A value that is stepped over has only a size."""
        if raw_type == GGUFValueType.STRING and (size := self._skip_strings(orig_offs, 1) - orig_offs) > 1024:
            return size, [], [], []
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind, count = GGUFValueType(self._get(orig_offs, np.uint32)[0]), int(self._get(orig_offs + 4, np.uint64)[0])
        start = orig_offs + 12
        if kind == GGUFValueType.STRING:
            return self._skip_strings(start, count) - orig_offs, [], [], []
        if kind == GGUFValueType.ARRAY:
            raise RopeError("has an array of arrays in its metadata, which llama.cpp does not read either")
        dtype = self.gguf_scalar_to_np[kind]
        size = 12 + count * np.dtype(dtype).itemsize
        self._require(orig_offs + size)
        if count > MAX_LAYERS:
            return size, [], [], []
        return size, [self._get(start, dtype, count)], [0], [GGUFValueType.ARRAY, kind]

    def _skip_strings(self, offset: int, count: int) -> int:
        self._strings = _within(self._strings + count, MAX_STRINGS, "strings")
        length_at = struct.Struct("<Q" if self.endianess == GGUFEndian.LITTLE else ">Q").unpack_from
        data = self.data.data
        try:
            for _ in range(count):
                offset += 8 + length_at(data, offset)[0]
        except (struct.error, OverflowError):
            offset += 8
        self._require(offset)
        return offset

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        self.divisors: dict[str, list[float]] = {}
        for field in fields:
            dims, (kind,), (offset,) = (part.tolist() for part in field.parts[3:])
            _within(len(dims), 4, "dimensions in a tensor")
            start, count = int(start_offs) + offset, math.prod(dims)
            # A quantisation newer than the gguf package has no known size, and does not matter here.
            block, block_bytes = GGML_QUANT_SIZES.get(kind, (1, 0))
            self._require(start + count * block_bytes // block)
            if (name := field.name) in DIVISORS:
                if kind not in _FLOATS:
                    raise RopeError(f"holds {name} in tensor type {kind}, where float32 is expected")
                values = self._get(start, _FLOATS[kind], _within(count, MAX_HEAD_DIM // 2, f"entries in {name}"))
                self.divisors[name] = _decimals(values)
