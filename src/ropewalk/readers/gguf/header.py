"""The header of a GGUF file: its metadata, and where its tensors lie.

The gguf package's reader trusts every length in a file, and builds several arrays for each token of a vocabulary.
"""

import math
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ropewalk.errors import RopeError
from ropewalk.extras import require
from ropewalk.readers.reading import MAX_LAYERS

try:
    from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGUFValueType
except ModuleNotFoundError:
    require("gguf", "gguf")
    raise

MAX_KEYS = 4096
MAX_TENSORS = 2**15
MAX_STRINGS = 2**22
"""In all arrays together. The largest vocabularies, with their merges, have under a million."""
MAX_NAME = 2**16 - 1
MAX_TEXT = 1016


class TensorInfo(NamedTuple):
    """A tensor's type, its number of elements, and its offset from the start of the tensors' data."""

    kind: int
    elements: int
    offset: int


def within(count: int, limit: int, what: str) -> int:
    """`count`, unless it is past `limit`."""
    if count > limit:
        raise RopeError(f"is damaged, or past the limit of {limit} {what}: it claims {count}")
    return count


def decimals(values: NDArray[Any]) -> list[float]:
    """The shortest decimals that give these float32s: what the config said before conversion, such as 0.1."""
    return [float(str(value)) for value in values.astype(np.float32)]


class Header:
    """Reads a file that starts with the GGUF magic. Raises `RopeError` or `ValueError` if it is damaged."""

    def __init__(self, path: Path) -> None:
        self.data = np.memmap(path, mode="r").data
        self.end, self._strings = 4, 0
        """`end` is how far the file has been read, and at last where the list of tensors ends."""
        self.byte_order = "<" if any(self.data[4:6]) else ">"
        if (version := self._integer("I")) not in (2, 3):
            raise ValueError(f"it has version {version}, and only 2 and 3 are known")
        tensor_count, key_count = self._integer("Q"), self._integer("Q")
        self.metadata: dict[str, Any] = {}
        """Numbers, short strings and lists of up to `MAX_LAYERS` numbers. Other values are None."""
        self.spans: dict[str, tuple[int, int]] = {}
        """The bytes of each key and its value, in the file's order."""
        for _ in range(within(key_count, MAX_KEYS, "metadata keys")):
            start, name = self.end, self._name()
            if name in self.metadata:
                raise ValueError(f"it has the key {name!r} twice")
            self.metadata[name] = self._value()
            self.spans[name] = start, self.end
        self.tensors = dict(self._tensor() for _ in range(within(tensor_count, MAX_TENSORS, "tensors")))
        if len(self.tensors) < tensor_count:
            raise ValueError("two of its tensors have the same name")
        self.alignment = self.metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if type(self.alignment) is not int or self.alignment <= 0 or self.alignment.bit_count() != 1:
            raise ValueError("general.alignment must be a power of two")
        self.data_offset = self.end + -self.end % self.alignment
        sizes: dict[Any, tuple[int, int]] = GGML_QUANT_SIZES
        for kind, elements, offset in self.tensors.values():
            # A quantisation newer than the gguf package has no known size, and does not matter here.
            block, block_bytes = sizes.get(kind, (1, 0))
            self._require(self.data_offset + offset + elements * block_bytes // block)

    def numbers(self, offset: int, dtype: DTypeLike, count: int) -> NDArray[Any]:
        """`count` numbers from byte `offset` on."""
        ordered = np.dtype(dtype).newbyteorder("<" if self.byte_order == "<" else ">")
        self._require(offset + count * ordered.itemsize)
        return np.frombuffer(self.data, ordered, count, offset)

    def _require(self, end: int) -> None:
        if end > len(self.data):
            raise RopeError(f"is cut off or damaged: it has {len(self.data)} bytes and needs at least {end}")

    def _advance(self, size: int) -> int:
        """Step over `size` bytes, and return where they start."""
        self.end += size
        self._require(self.end)
        return self.end - size

    def _integer(self, code: str) -> int:
        return int(struct.unpack_from(self.byte_order + code, self.data, self._advance(struct.calcsize(code)))[0])

    def _name(self) -> str:
        size = self._integer("Q")
        start = self._advance(size)
        return str(self.data[start : start + within(size, MAX_NAME, "bytes in a name")], "utf-8")

    def _value(self) -> Any:
        kind, count = GGUFValueType(self._integer("I")), None
        if kind == GGUFValueType.STRING:
            start = self._advance(size := self._integer("Q"))
            return str(self.data[start : self.end], "utf-8", "replace") if size <= MAX_TEXT else None
        if kind == GGUFValueType.ARRAY:
            kind, count = GGUFValueType(self._integer("I")), self._integer("Q")
            if kind == GGUFValueType.ARRAY:
                raise RopeError("has an array of arrays in its metadata, which llama.cpp does not read either")
            if kind == GGUFValueType.STRING:
                self._skip_strings(count)
                return None
        dtype = np.dtype(kind.name.lower())
        start = self._advance(dtype.itemsize * (1 if count is None else count))
        if count is not None:
            return self.numbers(start, dtype, count).tolist() if count <= MAX_LAYERS else None
        value = self.numbers(start, dtype, 1)
        return decimals(value)[0] if kind == GGUFValueType.FLOAT32 else value.item()

    def _skip_strings(self, count: int) -> None:
        self._strings = within(self._strings + count, MAX_STRINGS, "strings")
        length_at, data, offset = struct.Struct(self.byte_order + "Q").unpack_from, self.data, self.end
        try:
            for _ in range(count):
                offset += 8 + length_at(data, offset)[0]
        except (struct.error, OverflowError):
            offset += 8
        self._advance(offset - self.end)

    def _tensor(self) -> tuple[str, TensorInfo]:
        name, rank = self._name(), within(self._integer("I"), 4, "dimensions in a tensor")
        elements = math.prod(self._integer("Q") for _ in range(rank))
        return name, TensorInfo(self._integer("I"), elements, self._integer("Q"))
