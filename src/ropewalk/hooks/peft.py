"""Keeping an extension with a PEFT adapter.

The record is stored inside adapter_config.json, so it goes wherever the adapter goes. A loader without these hooks must
fail rather than drop it. PEFT skips unknown keys but raises for an unknown `peft_type`, so that field is written as a
sentence that says what to do, and the real type is stored with the record.
"""

import inspect
import json
import sys
from contextlib import suppress
from contextvars import ContextVar
from importlib import import_module
from pathlib import Path
from typing import Any

from ropewalk.errors import RopeError
from ropewalk.hooks.wrapping import wrap

ADAPTER_CONFIG = "adapter_config.json"
KEY = "ropewalk"

_REFUSAL = "{} on an extended context: load it with ropewalk.from_pretrained, or import ropewalk before PEFT loads it"

_model_being_saved: ContextVar[Any] = ContextVar("model_being_saved", default=None)
"""PEFT writes each adapter's config in a method that does not get the model."""


def _record_of(config: Any) -> Any:
    """The record that a PEFT config was loaded with, or None."""
    return getattr(config, KEY, None)


def _read_config(read: Any, cls: Any, path_json_file: Any, **options: Any) -> Any:
    content = read(cls, path_json_file, **options)
    if KEY in content:
        from ropewalk.writers.record import Record

        entry = content[KEY]
        if not (isinstance(entry, dict) and isinstance(entry.get("peft_type"), str)):
            raise RopeError(f"{path_json_file} is damaged ({KEY!r} has no peft_type): restore it")
        content["peft_type"] = entry.pop("peft_type")
        content[KEY] = Record.parse(entry, path_json_file)
    return content


def _build_config(build: Any, cls: Any, /, **fields: Any) -> Any:
    record = fields.pop(KEY, None)
    config = build(cls, **fields)
    if record is not None:
        setattr(config, KEY, record)
    return config


def _save_config(save: Any, config: Any, save_directory: Any, **options: Any) -> Any:
    record = _record_of(config)
    if (model := _model_being_saved.get()) is not None:
        from ropewalk.hf.saving import adapter_record

        record = adapter_record(model, record)
    if record is None:
        return save(config, save_directory, **options)
    from ropewalk.writers import files, folder

    Path(save_directory).mkdir(parents=True, exist_ok=True)
    with files.replacing(Path(save_directory, ADAPTER_CONFIG)) as scratch:
        save(config, str(scratch.parent), **options)
        content = json.loads(scratch.read_text(encoding="utf-8"))
        entry = {"peft_type": content["peft_type"], **json.loads(record.to_json())}
        folder.write_json(scratch, content | {"peft_type": _REFUSAL.format(content["peft_type"]), KEY: entry})
    return None


def save_model(save: Any, model: Any, save_directory: Any, *args: Any, **options: Any) -> Any:
    """Around `save_pretrained` of a PEFT model, or of a transformers model, which may hold adapters too."""
    if "ropewalk.hf" not in sys.modules:  # then no model is extended
        return save(model, save_directory, *args, **options)
    from ropewalk.hf import saving

    token = _model_being_saved.set(model)
    try:
        return saving.save_model(save, model, save_directory, args, options)
    finally:
        _model_being_saved.reset(token)


def _apply_record(model: Any, config: Any, name: str) -> None:
    if (record := _record_of(config)) is not None:
        from ropewalk.hf.loading import apply_record

        others = getattr(model, "peft_config", {}).items()
        apply_record(model, record, [other for other, own in others if other != name and _record_of(own) != record])


def _inject(inject: Any, tuner: Any, model: Any, adapter_name: str, *args: Any, **options: Any) -> Any:
    try:
        _apply_record(model, tuner.peft_config[adapter_name], adapter_name)
    except RopeError:
        del tuner.peft_config[adapter_name]  # the model may share this dict
        raise
    return inject(tuner, model, adapter_name, *args, **options)


def _load(load: Any, model: Any, model_id: Any, adapter_name: str, *args: Any, **options: Any) -> Any:
    """Into an adapter that exists, as when Trainer resumes, PEFT loads the weights and never reads the config."""
    from huggingface_hub import hf_hub_download

    hub = {name: options[name] for name in inspect.signature(hf_hub_download).parameters if options.get(name)}
    path, content = Path(model_id, hub.get("subfolder", ""), ADAPTER_CONFIG), {}
    with suppress(OSError, ValueError):  # PEFT can do without the file, or else says what is wrong
        path = path if Path(model_id).is_dir() else Path(hf_hub_download(str(model_id), ADAPTER_CONFIG, **hub))
        content = json.loads(path.read_bytes())
    if KEY in content:
        _apply_record(model, import_module("peft").PeftConfig.from_pretrained(str(path.parent)), adapter_name)
    return load(model, model_id, adapter_name, *args, **options)


def _check_hotswap(check: Any, config0: Any, config1: Any) -> Any:
    if _record_of(config1) not in (None, _record_of(config0)):
        raise RopeError(
            "this adapter was trained with another extension than the one it would replace was loaded with: "
            "load it with ropewalk.from_pretrained"
        )
    return check(config0, config1)


def install() -> None:
    """Call this once PEFT is imported."""
    for module, owner, name, around in (
        ("config", "PeftConfigMixin", "save_pretrained", _save_config),
        ("peft_model", "PeftModel", "save_pretrained", save_model),
        ("peft_model", "PeftModel", "load_adapter", _load),
        ("tuners.tuners_utils", "BaseTuner", "inject_adapter", _inject),
        ("utils.hotswap", "", "check_hotswap_configs_compatible", _check_hotswap),
        ("config", "PeftConfigMixin", "from_peft_type", _build_config),
        ("config", "PeftConfigMixin", "from_json_file", _read_config),
    ):
        try:
            found = import_module(f"peft.{module}")
            wrap(getattr(found, owner) if owner else found, name, around)
        except (ImportError, AttributeError, KeyError):
            return  # A PEFT that lacks one of these still imports. Without the last, it refuses extended adapters.
