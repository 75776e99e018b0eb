"""Keeping an extended model's config up to date, and saving it: as a stock config, or unextended and with a record.

`ropewalk.hooks` wraps the saving methods of transformers and PEFT in the functions here, which get the original first.
"""

import copy
import json
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import CommitInfo, HfApi
from transformers import PreTrainedConfig, PreTrainedModel

from ropewalk.errors import RopeError
from ropewalk.hf.decoder import DecoderHooks
from ropewalk.hf.edits import Edits
from ropewalk.hf.extension import Extension
from ropewalk.hf.probe import ModelProbe
from ropewalk.hf.rotary import tables_agree
from ropewalk.readers.sources import read_json
from ropewalk.rope_parameters import MAXIMUM
from ropewalk.writers import files, folder
from ropewalk.writers.config import changed_keys
from ropewalk.writers.record import FILE_NAME, Record

NOTE = "_context_extension"
"""The config key that marks an extension which no stock config expresses. It holds what saving needs, as JSON text."""


def update_config(probe: ModelProbe, extension: Extension, choice: Any, edits: Edits) -> None:
    """Write the new length into the model's config, and a static scaling too if transformers would load it right."""
    model, decoder, _ = probe.parts
    assert extension.length is not None
    if NOTE in vars(decoder.config):
        raise RopeError(
            "this model was built from an extended model's config, which does not have the trained length: "
            "build it from the config that `restore` gives back"
        )
    changes = _config_changes(probe, extension, extension.length)
    if changes is None:
        note = {"declared_length": getattr(decoder.config, MAXIMUM)}
        try:
            note["record"] = json.loads(Record.of(decoder.config.to_dict(), extension.length, choice).to_json())
        except RopeError as reason:
            note["obstacle"] = str(reason)
        changes = {MAXIMUM: max(extension.length, note["declared_length"]), NOTE: json.dumps(note)}
    for config in {id(c): c for c in (decoder.config, model.config.get_text_config(decoder=True))}.values():
        for key, value in changes.items():
            edits.set(config, config.attribute_map.get(key, key), copy.deepcopy(value))


def _config_changes(probe: ModelProbe, extension: Extension, length: int) -> dict[str, Any] | None:
    """The keys that make a stock config express the extension, or None if there are none."""
    if extension.layers:
        return None
    config = probe.parts.decoder.config
    if extension.ropes is None or extension.table_builders is None:
        if extension.ropes is not None and length > getattr(config, MAXIMUM):
            return None  # the model's own scaling would follow the new length
        return {MAXIMUM: max(length, getattr(config, MAXIMUM))}
    try:
        changes = changed_keys(config.to_dict(), extension.ropes, length)
    except RopeError:
        return None
    try:
        rotary = type(probe.parts.rotary)(type(config).from_dict(copy.deepcopy(config.to_dict() | changes))).cpu()
        same = all(tables_agree(rotary, *pair) for pair in extension.table_builders.items())
    except Exception:  # the family refuses this scaling, and each config class does so in its own way
        return None
    return changes if same else None


def update_max_seq_length(wrapper: Any, length: int, edits: Edits) -> None:
    """Raise `max_seq_length`, at which a SentenceTransformer and its first module truncate their input."""
    truncating = [m for m in wrapper.modules() if isinstance(getattr(type(m), "max_seq_length", None), property)]
    for module in truncating:
        if hasattr(type(module), "save") and not any(inner in truncating for inner in list(module.modules())[1:]):
            edits.set_method(module, "save", _save_wrapper, module.max_seq_length)
    for module in truncating:
        edits.set(module, "max_seq_length", length)


def _save_wrapper(before: int | None, module: Any, /, output_path: Any, *args: Any, **options: Any) -> None:
    """Save a SentenceTransformer's module. Beside a record, its length limit is written as it was before `extend`."""
    type(module).save(module, output_path, *args, **options)
    if before is None or not Path(output_path, FILE_NAME).exists():
        return
    for name, key in (("tokenizer_config.json", "model_max_length"), ("sentence_bert_config.json", "max_seq_length")):
        if (path := Path(output_path, name)).exists() and ((settings := read_json(path)).get(key) or 0) > before:
            with files.replacing(path) as scratch:
                folder.write_json(scratch, settings | {key: before})


def _configs_with_note(config: Any) -> list[Any]:
    """Those of `config` and the configs inside it that have the key `NOTE`."""
    inner = [
        found
        for value in vars(config).values()
        if isinstance(value, PreTrainedConfig)
        for found in _configs_with_note(value)
    ]
    return [config, *inner] if NOTE in vars(config) else inner


def save_config(save: Any, config: Any, save_directory: Any, push_to_hub: bool = False, **options: Any) -> Any:
    """Run a config's `save_pretrained`. One with a `NOTE` is written unextended, beside its record."""
    if not _configs_with_note(config):
        return save(config, save_directory, push_to_hub, **options)
    if push_to_hub:
        raise RopeError(f"this would upload the config without its {FILE_NAME}: use push_to_hub() instead")
    stock = copy.deepcopy(config)  # the model may be running
    for part in _configs_with_note(stock):
        note = json.loads(vars(part).pop(NOTE))
        setattr(part, MAXIMUM, note["declared_length"])
    if "obstacle" in note:
        raise RopeError(f"this extended model cannot be saved: {note['obstacle']}")
    Path(save_directory).parent.mkdir(parents=True, exist_ok=True)
    with files.filling(Path(save_directory)) as scratch:
        save(stock, scratch, **options)
        folder.write_json(scratch / FILE_NAME, note["record"])
    return None


def save_model(save: Any, model: Any, directory: Any, args: Any, options: dict[str, Any]) -> Any:
    """Run transformers' or PEFT's `save_pretrained`, which writes either a whole model or its adapters."""
    hooks = _hooks_in(model)
    adapter = not isinstance(model, PreTrainedModel) or getattr(model, "_hf_peft_config_loaded", False)
    with ExitStack() as stack:
        if hooks is not None:
            stack.enter_context(hooks.lock.shared())  # calls go on, and `extend` and `restore` wait
        # Other processes and uploads use the folder by its name, and may be asked for by position.
        shared = torch.distributed.is_available() and torch.distributed.is_initialized()
        writes = options.get("is_main_process", args[0] if args and not adapter else True)
        if _is_extended(hooks) and writes and not (shared or args or options.get("push_to_hub")):
            return save(model, str(stack.enter_context(_staging(Path(directory), options.get("variant")))), **options)
        result = save(model, directory, *args, **options)
        if writes and not adapter and not _configs_with_note(model.config) and Path(directory, FILE_NAME).is_file():
            Path(directory, FILE_NAME).unlink(missing_ok=True)
        return result


def _hooks_in(model: Any) -> Any:
    return next(filter(None, map(DecoderHooks.of, model.modules())), None)


def _is_extended(hooks: DecoderHooks | None) -> bool:
    return hooks is not None and hooks.change is not None and hooks.change.settings.length is not None


def adapter_record(model: Any, loaded_with: Record | None) -> Record | None:
    """The record to save with an adapter of `model`. It has no model config, so a static method needs one too."""
    hooks = _hooks_in(model)
    if not _is_extended(hooks):  # an adapter still names the unextended base after it was loaded onto a static copy
        return loaded_with if loaded_with and loaded_with.is_expressed_by(model.config.to_dict()) else None
    change, extension = hooks.change, hooks.extension
    if not (extension.layers or extension.rescaled):
        return None
    return Record.of(change.stock_config, change.settings.length, change.choice)


def push_model(push: Any, model: Any, /, *args: Any, **options: Any) -> Any:
    """Run `push_to_hub`, and delete the record of an earlier model, since an upload only adds files."""
    commit = push(model, *args, **options)
    if isinstance(commit, CommitInfo) and not _configs_with_note(model.config) and not hasattr(model, "peft_config"):
        hub, repo = HfApi(token=options.get("token")), commit.repo_url.repo_id
        revision = commit.pr_revision or options.get("revision")
        if hub.file_exists(repo, FILE_NAME, revision=revision):
            hub.delete_file(FILE_NAME, repo, revision=revision)
    return commit


@contextmanager
def _staging(target: Path, variant: str | None) -> Iterator[Path]:
    """A scratch folder, so that a failed save never leaves one model's config or record with another's weights."""
    target.parent.mkdir(parents=True, exist_ok=True)
    stale: list[str] = []
    with files.filling(target, stale) as scratch:
        if (target / "README.md").is_file():  # PEFT adds to the model card
            shutil.copyfile(target / "README.md", scratch / "README.md")
        yield scratch
        if (scratch / folder.CONFIG).exists():
            tag = re.escape(f".{variant}" if variant else "")
            weights = re.compile(rf"model{tag}(-\d{{5}}-of-\d{{5}})?\.safetensors|model\.safetensors\.index{tag}\.json")
            stale += [FILE_NAME, *(path.name for path in target.glob("model*") if weights.fullmatch(path.name))]
