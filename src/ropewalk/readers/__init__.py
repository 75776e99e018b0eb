"""Reading a checkpoint's RoPE from its config or its GGUF file. Only this package knows foreign key names."""

import os
from dataclasses import fields
from typing import Any

from ropewalk.errors import RopeError
from ropewalk.readers import sources
from ropewalk.readers.config import read_config
from ropewalk.readers.keys import nearest
from ropewalk.readers.reading import Group, Origin, Reading
from ropewalk.rope import Rope

__all__ = ["Group", "Origin", "Reading", "load", "load_layers", "read"]


def read(
    source: Any, *, part: str | None = None, revision: str | None = None, subfolder: str | None = None,
    **overrides: Any,
) -> Reading:  # fmt: skip
    """What `load_layers` finds, with where each value came from. The arguments are the same."""
    return _read(source, part, revision, subfolder, overrides, compare=True)


def _read(
    source: Any, part: str | None, revision: str | None, subfolder: str | None, overrides: dict[str, Any],
    compare: bool = False,
) -> Reading:  # fmt: skip
    overrides = _checked_overrides(overrides)
    for name, value in {"part": part, "revision": revision, "subfolder": subfolder}.items():
        if not isinstance(value, str | None):
            raise TypeError(f"{name} must be a string, got {type(value).__name__}")
    if isinstance(source, str | os.PathLike):
        path, part = sources.locate_part(source, part, revision, subfolder)
        if sources.is_gguf(path):
            from ropewalk.readers.gguf import read_gguf

            if part not in (None, "text"):
                raise RopeError(f"only the text model of a GGUF file is read, not its part {part!r}: give its config")
            return read_gguf(path, **overrides)
        source = sources.read_json(path)
    elif revision or subfolder:
        raise RopeError("revision and subfolder need a hub id or a folder, but the source is a config already")
    return read_config(sources.as_mapping(source), overrides, compare, part)


def _checked_overrides(overrides: dict[str, Any]) -> dict[str, Any]:
    """The overrides that are set. None counts as unset, except where `Rope` takes it to mean none at all."""
    names = [field.name for field in fields(Rope)]
    for name in overrides.keys() - set(names):
        raise TypeError(f"{name}= is not an argument of Rope: the nearest is {nearest(name, names)}=")
    optional = ("scaling", "axes", "query_scaling")
    return {name: value for name, value in overrides.items() if value is not None or name in optional}


def load_layers(
    source: Any, *, part: str | None = None, revision: str | None = None, subfolder: str | None = None,
    **overrides: Any,
) -> list[Rope | None]:  # fmt: skip
    """One `Rope` per layer of a checkpoint's text model, and None where a layer does not rotate.

    Args:
        source: a config.json or params.json, its folder, a diffusers pipeline, a .gguf file, a hub id, a dict or a
            transformers config.
        part: another part than the text model, such as "vision", or a pipeline's "text_encoder".
        revision, subfolder: a branch, tag or commit on the hub; a folder inside the model's.
        overrides: any argument of `Rope`, such as `pairing=` or `head_dim=`, to use instead of what the source says.
    """
    reading = _read(source, part, revision, subfolder, overrides)
    if not reading.counted:
        raise RopeError("the config has no num_hidden_layers: add it, or use load for the one Rope")
    return reading.layers


def load(
    source: Any, *, part: str | None = None, revision: str | None = None, subfolder: str | None = None,
    **overrides: Any,
) -> Rope:  # fmt: skip
    """The `Rope` that all self-attention layers of a checkpoint share. The arguments are those of `load_layers`.

    >>> load({"model_type": "llama", "head_dim": 64, "rope_theta": 500000})
    Rope(head_dim=64, base=500000.0)
    """
    return _read(source, part, revision, subfolder, overrides).shared()
