"""`ropewalk.json`: an extension that no stock config expresses, saved beside the unextended config."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from pathlib import Path
from typing import Any

from ropewalk import scaling as schemes
from ropewalk.attention import NearFar
from ropewalk.axes import Axial
from ropewalk.errors import RopeError, each, integer
from ropewalk.methods import MAX_LENGTH, METHODS
from ropewalk.readers import sources
from ropewalk.rope import Rope
from ropewalk.writers.config import alike, native_context, text_model
from ropewalk.writers.files import replacing

FILE_NAME = "ropewalk.json"
VERSION = 1

_SCALINGS: tuple[type, ...] = (
    NearFar,
    schemes.Custom,
    schemes.DynamicNTK,
    schemes.DynamicYaRN,
    schemes.Linear,
    schemes.Llama3,
    schemes.LongRoPE,
    schemes.NTK,
    schemes.PerAxis,
    schemes.PerPair,
    schemes.Proportional,
    schemes.RIFLEx,
    schemes.YaRN,
)
"""The dataclasses that `Record.scaling` may be, besides registered schemes."""

_CLASSES = {cls.__name__: cls for cls in (*_SCALINGS, Rope, Axial)}
"""All that a file may build. It names classes, never modules, so reading one imports nothing."""


class _UnregisteredError(RopeError):
    """The record is sound, but this program lacks its scheme."""


@dataclass(frozen=True)
class Record:
    """An extension, and enough about the unextended model to tell it from another.

    >>> config = {"model_type": "llama", "head_dim": 8, "num_hidden_layers": 2, "max_position_embeddings": 32}
    >>> Record.of(config, 128, "stepwise").trained_length
    32
    """

    length: int
    scaling: Any
    """A name in `METHODS`, a built-in or registered scheme, or a method's value."""
    model_type: str
    """That of the text model, so that a multimodal checkpoint's record also fits its language model alone."""
    trained_length: int
    layers: tuple[Rope | None, ...]

    def __post_init__(self) -> None:
        for name in ("length", "trained_length"):
            object.__setattr__(self, name, integer(name, getattr(self, name)))
        if self.length > MAX_LENGTH:
            raise RopeError(f"length={self.length} is past the limit of {MAX_LENGTH}")
        if isinstance(self.scaling, str):
            if self.scaling not in METHODS:
                raise RopeError(f"unknown method {self.scaling[:60]!r}: choose one of {', '.join(METHODS)}")
        elif type(self.scaling) not in (*_SCALINGS, *schemes.registered.values()):
            raise RopeError(
                f"a scaling of type {type(self.scaling).__name__} cannot be recorded: "
                "use a method's name or a built-in scheme, or name your own scheme with @rw.register"
            )
        if not isinstance(self.model_type, str):
            raise TypeError(f"model_type must be a string, got {type(self.model_type).__name__}")
        if not all(isinstance(rope, Rope | None) for rope in self.layers):
            raise TypeError("layers must hold a Rope or None for each layer")

    @classmethod
    def of(cls, config: Mapping[str, Any], length: int, scaling: Any) -> "Record":
        """The record that extends the model of the unextended `config`."""
        native = native_context(config)
        return cls(length, scaling, text_model(config).model_type, native.trained_length, native.layers)

    def check(self, config: Mapping[str, Any]) -> None:
        """Raise `RopeError` unless `config` describes the unextended model that this record was made for."""
        if mismatch := self._mismatch(Record.of(config, self.length, self.scaling)):
            raise RopeError(
                f"the saved extension does not fit this model: it was made for {mismatch}. "
                f"Use the model that it was saved with, or delete a {FILE_NAME} that another model left behind"
            )

    def is_expressed_by(self, config: Mapping[str, Any]) -> bool:
        """Whether `config` has this extension as a static scaling of its own."""
        native = native_context(config)
        if isinstance(self.scaling, NearFar) or self.scaling == "nearfar" or native.trained_length < self.length:
            return False
        steps = replace(native, layers=self.layers, declared_length=self.trained_length).steps(
            self.length, self.scaling
        )
        extended = replace(self, trained_length=native.trained_length, layers=steps[0].layers)
        return len(steps) == 1 and not extended._mismatch(Record.of(config, self.length, self.scaling))

    def _mismatch(self, model: "Record") -> str | None:
        if self.model_type != model.model_type:
            return f"model type {self.model_type[:60]!r}, not {model.model_type!r}"
        if self.trained_length != model.trained_length:
            return f"a model trained to {self.trained_length} tokens, not {model.trained_length}"
        if len(self.layers) != len(model.layers):
            return f"{len(self.layers)} layers, not {len(model.layers)}"
        for ours, theirs in dict.fromkeys(zip(self.layers, model.layers, strict=True)):
            if not _same_rope(ours, theirs):
                return f"layers with {ours!r}, not {theirs!r}"
        return None

    def to_json(self) -> str:
        """The text of the file."""
        ropes = {rope: index for index, rope in enumerate(dict.fromkeys(self.layers))}
        model = {
            "model_type": self.model_type,
            "trained_length": self.trained_length,
            "ropes": list(ropes),
            "rope_of_layer": [ropes[rope] for rope in self.layers],
        }
        content = {"version": VERSION, "length": self.length, "scaling": self.scaling, "model": model}
        return json.dumps(content, default=_encode, indent=2) + "\n"

    def write(self, folder: str | os.PathLike[str]) -> Path:
        """Write `ropewalk.json` in `folder`, replacing any that is there, and return its path."""
        path = Path(folder) / FILE_NAME
        with replacing(path) as scratch:
            scratch.write_text(self.to_json(), encoding="utf-8")
        return path

    @classmethod
    def read(cls, source: str | os.PathLike[str]) -> "Record | None":
        """The record in a file, or in a folder's `ropewalk.json`. None if the folder has none."""
        path = Path(source)
        if path.is_dir():
            path /= FILE_NAME
            if not os.path.lexists(path):
                return None
        return cls.parse(sources.read_json(path), path)

    @staticmethod
    def parse(content: Mapping[str, Any], path: str | os.PathLike[str]) -> "Record":
        """The record in a JSON object, which came from the file `path`."""
        version = sources.as_mapping(content).get("version")
        if type(version) is int and version > VERSION:
            raise RopeError(f"{path} has version {version}, and this ropewalk reads up to {VERSION}: upgrade ropewalk")
        try:
            return _parse(content)
        except _UnregisteredError:
            raise
        except (TypeError, ValueError, LookupError) as error:
            raise RopeError(f"{path} is damaged ({str(error)[:200]}): restore it, or extend the model again") from error


def _same_rope(first: Rope | None, second: Rope | None) -> bool:
    if first is None or second is None:
        return first is second
    return first.head_dim == second.head_dim and all(
        alike(first.at_length(length), second.at_length(length)) for length in (1, MAX_LENGTH)
    )


def _parse(content: Mapping[str, Any]) -> Record:
    version, length, scaling, model = _exact_keys(content, "version", "length", "scaling", "model")
    integer("version", version)
    model_type, trained, ropes, indices = _exact_keys(model, "model_type", "trained_length", "ropes", "rope_of_layer")
    ropes = _decode(ropes)
    layers = tuple(ropes[i] for i in each("rope_of_layer", indices, lambda name, i: integer(name, i, minimum=0)))
    return Record(length, _decode(scaling), model_type, trained, layers)


def _exact_keys(content: Any, *keys: str) -> list[Any]:
    """The values of `keys`. Any other key is refused, since it might change what the rest means."""
    if not isinstance(content, dict):
        raise TypeError(f"expected an object with the keys {', '.join(keys)}, got {type(content).__name__}")
    for key in sorted(content.keys() ^ set(keys)):
        raise RopeError(f"the key {key!r} is {'missing' if key in keys else 'unknown'}")
    return [content[key] for key in keys]


def _encode(value: Any) -> dict[str, Any]:
    """A dataclass with all its fields, so that a default which changes later does not change a saved model."""
    names = [{"registered": name} for name, cls in schemes.registered.items() if cls is type(value)]
    names += [{"class": name} for name, cls in _CLASSES.items() if cls is type(value)]
    if not (names and is_dataclass(value)):
        raise RopeError(f"a value of type {type(value).__name__} cannot be written to {FILE_NAME}")
    return {**names[0], "fields": {field.name: getattr(value, field.name) for field in fields(value) if field.init}}


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_decode, value))
    if not isinstance(value, dict):
        return value
    kind, classes = ("registered", schemes.registered) if "registered" in value else ("class", _CLASSES)
    name, arguments = _exact_keys(value, kind, "fields")
    if name not in classes:
        if kind == "class":
            raise RopeError(f"the class {name!r} is unknown")
        raise _UnregisteredError(
            f"{FILE_NAME} uses the scheme {name[:60]!r}: first import the code that names it with @rw.register"
        )
    # A built-in class was written with every field. A user's own may have gained some since.
    if kind == "class":
        _exact_keys(arguments, *(field.name for field in fields(classes[name]) if field.init))
    return classes[name](**{key: _decode(item) for key, item in dict(arguments).items()})
