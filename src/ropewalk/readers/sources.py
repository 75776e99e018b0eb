"""From a path, a hub id or a config object to the plain dict that it holds."""

import json
import os
import re
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ropewalk.errors import RopeError
from ropewalk.readers.hub import download
from ropewalk.readers.vocabulary import snake_case, topic

MAX_BYTES = 16 * 2**20
MAX_VALUES = 10**6
MAX_DEPTH = 32

PIPELINE = "model_index.json"
NAMES = ("config.json", PIPELINE, "params.json")
"""The files that may describe a folder, in order of precedence."""

_SCHEME_KEYS = ("factor", "type", "original_max_position_embeddings")
_CONTAINERS = (dict, list, tuple)
_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(\w[\w./-]*))?")
_SUBFOLDER = re.compile(r"\w[\w. -]*(?:/\w[\w. -]*)*/?")


def locate(source: str | os.PathLike[str], revision: str | None = None, subfolder: str | None = None) -> Path:
    """The local file that `source` names. A string like `owner/name[@revision]` that is no path is a hub id."""
    if source == "":
        raise RopeError("the source is an empty string: give a config.json, its folder, a .gguf file or a hub id")
    if subfolder and not _SUBFOLDER.fullmatch(subfolder):
        raise RopeError(f"subfolder must be a path inside the model's folder, got {subfolder[:200]!r}")
    path = Path(os.path.expanduser(source))
    if os.path.exists(path):
        if revision:
            raise RopeError(f"{path} is a local path, and only a hub id has a revision")
        return _in_folder(path / (subfolder or "")) if subfolder or path.is_dir() else path
    if isinstance(source, str) and (hub := _HUB_ID.fullmatch(source)) and path.suffix.lower() not in (".json", ".gguf"):
        if revision and hub[2] not in (None, revision):
            raise RopeError(f"{source} names another revision than {revision!r}")
        return download(hub[1], NAMES, revision or hub[2], subfolder and subfolder.rstrip("/"))
    raise RopeError(f"there is no file or folder {path} (a hub id has the form owner/name)")


def _in_folder(folder: Path) -> Path:
    for name in NAMES:
        if os.path.exists(folder / name):
            return folder / name
    raise RopeError(f"there is no config.json in the folder {folder}: name the config or .gguf file itself")


def locate_part(
    source: str | os.PathLike[str], part: str | None, revision: str | None = None, subfolder: str | None = None
) -> tuple[Path, str | None]:
    """As `locate`, with what is left of `part`: in a diffusers pipeline, it starts with a component's folder."""
    path = locate(source, revision, subfolder)
    if path.name != PIPELINE:
        return path, part
    components = [name for name, value in read_json(path).items() if isinstance(value, list) and any(value)]
    name, _, rest = (part or "transformer").partition(".")
    if name not in components:
        raise RopeError(f"the pipeline has no part {name[:60]!r}: it has {reprlib.repr(components)}")
    if os.path.isfile(os.path.expanduser(source)):
        source = path.parent
    return locate(source, revision, f"{subfolder.rstrip('/')}/{name}" if subfolder else name), rest or None


def is_gguf(path: Path) -> bool:
    """Whether the file is GGUF by its name or its first bytes."""
    # A pipe can be read only once, and GGUF needs a real file anyway.
    return path.suffix.lower() == ".gguf" or (path.is_file() and read_head(path, 4) == b"GGUF")


def read_head(path: Path, size: int = 32) -> bytes:
    """The first `size` bytes of a file."""
    try:
        with path.open("rb") as file:
            return file.read(size)
    except OSError as error:
        raise RopeError(f"cannot read {path}: {error.strerror}") from error


def refuse_lfs_pointer(path: Path, head: bytes) -> None:
    """Raise `RopeError` if the file that starts with `head` is what a clone without Git LFS leaves."""
    if head.startswith(b"version https://git-lfs"):
        raise RopeError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull`")


def refuse_placeholder(path: Path, head: bytes) -> None:
    """As `refuse_lfs_pointer`, and for a saved web page. Not for safetensors, which may start with any byte."""
    refuse_lfs_pointer(path, head)
    if head.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith(b"<"):
        raise RopeError(f"{path} is a web page, not the file itself: download it from its raw or resolve link")


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in a file."""
    data = read_head(path, MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise RopeError(f"{path} is past the limit of {MAX_BYTES >> 20} MiB for a config: is it a weights file?")
    refuse_placeholder(path, data)
    if data.count(b",") + data.count(b"[") + data.count(b"{") > MAX_VALUES:
        raise RopeError(f"{path} is past the limit of {MAX_VALUES} values for a config")
    try:
        config = json.loads(data, object_pairs_hook=_refuse_conflicting_duplicates)
    except RecursionError:
        raise RopeError(f"{path} is nested past the limit of {MAX_DEPTH} levels") from None
    except RopeError:
        raise
    except ValueError as error:
        raise RopeError(f"{path} is not valid JSON: {error if data else 'it is empty'}") from None
    if not isinstance(config, dict):
        raise RopeError(f"{path} holds a JSON {type(config).__name__}, where a config is an object with keys")
    return config


def _refuse_conflicting_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON lets the last of two equal keys win, so a pasted rope_scaling would be lost to a later null."""
    values = dict(pairs)
    for key, value in pairs if len(values) < len(pairs) else ():
        if value is not None and value != values[key] and (key in _SCHEME_KEYS or topic(snake_case(key))):
            raise RopeError(f"the config has {key[:60]} twice, with different values: remove one")
    return values


def as_mapping(source: Any) -> Mapping[str, Any]:
    """A dict itself, or the keys of a config object. Raises `RopeError` if it is nested too deeply."""
    found = source
    if hasattr(source, "to_dict") and not isinstance(source, type):
        found = source.to_dict()
    elif hasattr(source, "to_json_string") and not isinstance(source, type):  # a diffusers model, with its class name
        found = json.loads(source.to_json_string())
    if not isinstance(found, Mapping):
        raise TypeError(
            f"source must be a path, a hub id, a dict or a transformers config, got {type(source).__name__}"
            + (": pass its .config" if hasattr(source, "config") else "")
        )
    config: Mapping[str, Any] = found
    if type(source).__module__.startswith("transformers.models."):  # it runs on transformers' code, whatever it brought
        config = {key: value for key, value in config.items() if key != "auto_map"}
    level: list[Any] = [config]
    for _ in range(MAX_DEPTH):
        level = list({id(child): child for item in level for child in _nested(item)}.values())
    if level:
        raise RopeError(f"the config is nested past the limit of {MAX_DEPTH} levels")
    return config


def _nested(container: Any) -> list[Any]:
    """The non-empty dicts and lists directly inside `container`."""
    values = container.values() if isinstance(container, Mapping) else container
    if not any(issubclass(kind, _CONTAINERS) for kind in set(map(type, values))):  # quick on long lists of numbers
        return []
    return [value for value in values if isinstance(value, _CONTAINERS) and value]
