"""A loadable model folder with another config or a record, which shares its weights with the source."""

import json
import shutil
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ropewalk.errors import RopeError
from ropewalk.readers import sources
from ropewalk.writers import files
from ropewalk.writers.config import loadable
from ropewalk.writers.record import FILE_NAME, Record

CONFIG = "config.json"

_SUBFOLDERS = ("[0-9]*_*/*", "additional_chat_templates/*")
"""What loaders read below the top: sentence-transformers' modules, and chat templates."""
_PICKLED = ("pytorch_model*.bin", "pytorch_model.bin.index*.json")
_WEIGHTS = ("*.safetensors", "*.bin")
_LEFT_OUT = (
    *(".*", FILE_NAME),
    # These hold a RoPE of their own, which would stay unextended. vLLM even prefers Mistral's params.json.
    *("params.json", "consolidated*", "*.gguf", "*.onnx*", "*.tflite", "*.h5", "*.msgpack", "*.ot"),
    *("optimizer*", "scheduler.pt", "rng_state*", "training_args.bin", "trainer_state.json"),
)
_READ_BY_LOADERS = (
    *("model*.safetensors*", "adapter_*", "consolidated*", *_PICKLED, "modules.json", "generation_config.json"),
    *("tokenizer*", "chat_template.*", "added_tokens.json", "special_tokens_map.json"),
)
_LENGTH_LIMITS = {
    "tokenizer_config.json": "model_max_length",
    "generation_config.json": "max_length",
    "sentence_bert_config.json": "max_seq_length",
}


def check_destination(folder: Path, force: bool) -> None:
    """Raise `RopeError` for a folder that may not be written, before anything is downloaded."""
    if not force and not (folder.is_dir() and not any(folder.iterdir())):
        files.refuse_existing([folder])


def download(config: Path) -> None:
    """Fetch the model beside `config`, which is in the hub's cache: models--OWNER--NAME/snapshots/COMMIT/..."""
    from huggingface_hub import is_offline_mode, snapshot_download

    snapshot = next(folder for folder in config.parents if folder.parent.name == "snapshots")
    cache, repo = snapshot.parents[2], snapshot.parents[1].name.removeprefix("models--").replace("--", "/")
    prefix = "".join(f"{part}/" for part in config.parent.relative_to(snapshot).parts)

    def fetch(allow: Iterable[str], ignore: Iterable[str]) -> None:
        allowed, ignored = ([prefix + pattern for pattern in patterns] for patterns in (allow, ignore))
        snapshot_download(
            repo,
            revision=snapshot.name,
            cache_dir=cache,
            allow_patterns=allowed,
            ignore_patterns=ignored,
            local_files_only=is_offline_mode(),  # given a commit, some versions ask the hub even then
        )

    try:
        fetch(["*"], ["*/*", *_LEFT_OUT, *_PICKLED])
        fetch([*_SUBFOLDERS, *(() if _has_safetensors(config.parent) else _PICKLED)], [])
    except Exception as error:  # its HTTP client's own errors come through too
        raise RopeError(f"the files of {repo} could not be downloaded: {str(error)[:300]}") from error


def model_files(config: Path) -> list[str]:
    """The names of the other files that make up the model of `config`. None, unless weights lie beside it."""
    source = config.parent
    left_out = (CONFIG, *_LEFT_OUT, *(_PICKLED if _has_safetensors(source) else ()))
    names = [path.name for path in source.iterdir() if not (path.is_dir() or _matches(path.name, left_out))]
    if config.name != CONFIG or not any(_matches(name, _WEIGHTS) for name in names):
        return []
    below = (path for pattern in _SUBFOLDERS for path in source.glob(pattern) if not path.is_dir())
    names += [path.relative_to(source).as_posix() for path in below]
    _check_weights(source, names)
    return sorted(names)


def write(config: Path, folder: Path, extension: Mapping[str, Any] | Record, trained: int, length: int) -> bool:
    """Fill `folder` with the model of `config`, and either its extended config or a record. True if it has weights."""
    source, names = config.parent, model_files(config)
    in_place = folder.is_dir() and folder.samefile(source)
    if names and folder.is_dir() and not in_place:
        _refuse_leftovers(folder, names)
    with files.filling(folder, remove=[FILE_NAME]) as scratch:
        for name in () if in_place else names:
            (scratch / name).parent.mkdir(exist_ok=True)
            # Small files are copied, since people edit them.
            (files.link if _matches(name, _WEIGHTS) else shutil.copyfile)(source / name, scratch / name)
        if isinstance(extension, Record):
            write_json(scratch / CONFIG, loadable(sources.read_json(config)))
            extension.write(scratch)
        else:
            write_json(scratch / CONFIG, extension)
            for name in _LENGTH_LIMITS.keys() & names:
                settings = sources.read_json(source / name)
                if settings.get(_LENGTH_LIMITS[name]) == trained:
                    write_json(scratch / name, settings | {_LENGTH_LIMITS[name]: length})
    return bool(names)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Write `content` as transformers lays out its own files."""
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _has_safetensors(folder: Path) -> bool:
    return any(folder.glob("model*.safetensors"))


def _check_weights(source: Path, names: list[str]) -> None:
    for name in names:
        if name.endswith(".index.json"):
            shards = sources.read_json(source / name).get("weight_map")
            for shard in sorted(set(map(str, shards.values())) - set(names)) if isinstance(shards, dict) else ():
                raise RopeError(f"{source / name} lists {shard[:200]}, which is missing: finish the download")
        elif _matches(name, _WEIGHTS):
            sources.refuse_lfs_pointer(source / name, sources.read_head(source / name))


def _refuse_leftovers(folder: Path, names: list[str]) -> None:
    """Loaders would mix these into the new model, and deleting them is more than --force asks for."""
    for path in sorted(folder.iterdir()):
        if path.name not in names and _matches(path.name, _READ_BY_LOADERS):
            raise RopeError(f"{path} belongs to another model: remove it, or choose another folder")
