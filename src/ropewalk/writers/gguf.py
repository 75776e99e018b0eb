"""A GGUF file with a static extension in its metadata, and every other byte as it was."""

import math
import struct
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from ropewalk.errors import RopeError
from ropewalk.extras import require
from ropewalk.methods import Native
from ropewalk.readers import read
from ropewalk.readers.gguf import usual_name
from ropewalk.readers.gguf.architectures import ARCHITECTURES
from ropewalk.readers.gguf.file import part_paths, read_contents, read_part
from ropewalk.readers.gguf.header import Header
from ropewalk.scaling import YaRN
from ropewalk.writers import files
from ropewalk.writers.config import alike, sliding_layers
from ropewalk.writers.llama_cpp import BETA_FLAGS, Value, gguf_keys
from ropewalk.writers.static import StaticExtension

require("gguf", "gguf")
from gguf import GGUFEndian, GGUFValueType, GGUFWriter  # noqa: E402

_HEADER = 24
"""Bytes before the first key: the magic, the version, and the counts of tensors and of keys."""
_TYPES = {int: GGUFValueType.UINT32, float: GGUFValueType.FLOAT32, str: GGUFValueType.STRING}
_FLOAT32_ERROR = 1e-5


class GGUFModel:
    """A model in one file, or split over several of which `path` is any one."""

    def __init__(self, path: Path) -> None:
        reading, self._contents = read(path), read_contents(path)
        if reading.why_no_rope:
            raise RopeError(reading.why_no_rope)
        self.architecture = str(reading.model_type)
        if ARCHITECTURES[usual_name(self.architecture)].fixed_base:
            raise RopeError(f"llama.cpp ignores the base and the scaling of a {self.architecture} file")
        self.sliding = sliding_layers(reading)
        count = self._contents.metadata.get("split.count")
        self.parts = part_paths(path, count) if isinstance(count, int) and count > 1 else [path]
        declared = self._stored("context_length")
        if not (isinstance(declared, int) and declared > 0):
            raise RopeError(f"{path} has no context_length, so the trained length is unknown")
        latent = any(rope and rope.softmax_scale_factor != 1 for rope in reading.layers)
        self.native = Native(tuple(reading.layers), declared, latent=latent)

    def extend(self, length: int, method: str, betas: Mapping[str, float]) -> StaticExtension:
        """The extension as the file will state it. Raises `RopeError` if its keys cannot."""
        wanted = StaticExtension.of(self.native, self.sliding, length, method, betas)
        after = list(wanted.after)
        for index, found in enumerate(self._read_back(self._changes(wanted))):
            rope = after[index]
            if index in self.sliding and found == wanted.before[index]:  # the architecture leaves these unscaled
                after[index] = found
            elif rope and not (found and all(alike(rope, found.at_length(n), _FLOAT32_ERROR) for n in (1, length))):
                raise RopeError(self._inexpressible(method))
        if tuple(after) == wanted.before:
            raise RopeError(self._inexpressible(method))
        return replace(wanted, after=tuple(after))

    def write(self, extension: StaticExtension, path: Path, force: bool) -> list[Path]:
        """Write the extended model at `path`, or in as many parts as the source has, and return their paths."""
        targets = part_paths(path, len(self.parts)) if len(self.parts) > 1 else [path]
        if not force:
            files.refuse_existing(targets)
        for part in self.parts:
            read_part(part)  # refuses one that is missing or cut off
        with files.filling(path.parent) as scratch:
            _copy_with(self.parts[0], scratch / targets[0].name, self._changes(extension))
            for part, target in zip(self.parts[1:], targets[1:], strict=True):
                if not (target.exists() and target.samefile(part)):
                    files.link(part, scratch / target.name)
        return targets

    def _stored(self, key: str) -> Any:
        return self._contents.metadata.get(f"{self.architecture}.{key}")

    def _changes(self, extension: StaticExtension) -> dict[str, Value]:
        keys, scheme = gguf_keys(extension), extension.scheme
        if isinstance(scheme, YaRN):
            betas = zip(BETA_FLAGS, (scheme.beta_fast, scheme.beta_slow), strict=True)
            keys |= {key: beta for key, beta in betas if self._stored(key) is not None}
            # A converter stores a config's attention_factor even where it is just YaRN's own, which follows the factor.
            old, stored = extension.before[next(iter(extension.changed))], self._stored("rope.scaling.yarn_attn_factor")
            if old and stored not in (None, 1) and math.isclose(stored, old.amplitude, rel_tol=_FLOAT32_ERROR):
                keys["rope.scaling.yarn_attn_factor"] = extension.rope.amplitude
        return {f"{self.architecture}.{key}": value for key, value in keys.items()}

    def _read_back(self, changes: Mapping[str, Value]) -> list[Any]:
        """The ropes of a stand-in for the extended file that has no vocabulary and no weights."""
        with TemporaryDirectory() as folder:
            writer = GGUFWriter(path := Path(folder, "stand-in.gguf"), self.architecture)
            for key, value in {**self._contents.metadata, **changes}.items():
                if key.startswith(f"{self.architecture}.") and value not in (None, []):
                    writer.add_key_value(key, value, *_wide_types(value))
            for name, divisors in self._contents.divisors.items():
                writer.add_tensor(name, np.array(divisors, np.float32))
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
            writer.close()
            try:
                return read(path).layers
            except RopeError as error:
                raise RopeError(f"a GGUF file cannot express this scaling ({error})") from error

    def _inexpressible(self, method: str) -> str:
        own = next((type(rope.scaling).__name__ for rope in self.native.layers if rope and rope.scaling), None)
        where = f"on top of the model's own {own} scaling" if own else f"in the {self.architecture} architecture"
        return f"a GGUF file cannot express {method} {where}" + (": use --method linear" if own == "Linear" else "")


def _wide_types(value: Any) -> tuple[GGUFValueType, GGUFValueType | None]:
    """The type and the item type that hold any value of this kind."""
    if isinstance(value, list):
        return GGUFValueType.ARRAY, _wide_types(value[0])[0]
    if type(value) is int:
        return GGUFValueType.INT64 if value < 0 else GGUFValueType.UINT64, None
    return GGUFValueType.get_type(value), None


def _copy_with(source: Path, target: Path, changes: Mapping[str, Value]) -> None:
    """Write `changes`, then copy the other keys, the list of tensors and their data.

    Nothing that is copied is decoded, so a vocabulary costs little and a quantisation may be newer than `gguf`.
    Tensors' offsets count from the start of the data, and so stay true.
    """
    header = Header(source)
    endianess = GGUFEndian.LITTLE if header.byte_order == "<" else GGUFEndian.BIG
    writer = GGUFWriter(target, "", endianess=endianess)  # an empty architecture adds no key
    for key, value in changes.items():
        writer.add_key_value(key, value, _TYPES[type(value)])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()

    replaced = [span for name, span in header.spans.items() if name in changes]
    with target.open("r+b") as file:
        key_count = len(header.spans) + len(changes) - len(replaced)
        file.write(header.data[: _HEADER - 8])
        file.write(struct.pack(header.byte_order + "Q", key_count))
        file.seek(0, 2)
        start = _HEADER
        for first, end in replaced:
            file.write(header.data[start:first])
            start = end
        file.write(header.data[start : header.end])
        writer.write_padding(file, file.tell(), header.alignment)
        files.append(source, min(header.data_offset, len(header.data)), file)
