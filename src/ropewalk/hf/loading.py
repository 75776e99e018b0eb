"""`from_pretrained`: loading a model or an adapter, and applying the extension that it was saved with."""

import os
import posixpath
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub import is_offline_mode, try_to_load_from_cache
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel
from transformers.utils.hub import cached_file
from transformers.utils.peft_utils import ADAPTER_CONFIG_NAME

from ropewalk.errors import RopeError
from ropewalk.hf.changes import extend
from ropewalk.hf.decoder import DecoderHooks
from ropewalk.hf.parts import locate
from ropewalk.writers.folder import CONFIG
from ropewalk.writers.record import FILE_NAME, Record

_TASKS = {
    "FEATURE_EXTRACTION": "AutoModel",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
}
"""PEFT's tasks whose head is not that of the base checkpoint."""
_ADAPTER_OPTIONS = ("adapter_name", "is_trainable", "autocast_adapter_dtype")
_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")


def from_pretrained(source: str | os.PathLike[str], *, model_class: Any = None, **options: Any) -> Any:
    """Load a transformers model or a PEFT adapter, and apply the extension that it was saved with.

    Args:
        source: a folder or a hub id.
        model_class: such as `AutoModel` or `SentenceTransformer`. By default, the class that was saved.
        options: those of that class's loader, such as `dtype`, `device_map` or `revision`, and for an adapter PEFT's
            `is_trainable` and `adapter_name`. A checkpoint's own code runs only with `trust_remote_code=True`.
    """
    name, options = os.path.expanduser(source), {"trust_remote_code": False} | options
    if not os.path.isdir(name) and (os.path.exists(name) or not isinstance(source, str) or not name):
        raise RopeError(f"there is no folder {name!r}: give the folder that save_pretrained wrote, or a hub id")
    if model_class is not None and not hasattr(model_class, "from_pretrained"):
        record = saved_record(name, options | {"cache_dir": options.get("cache_folder")})
        model = model_class(name, **options)
    elif _find(name, ADAPTER_CONFIG_NAME, options):
        return _load_adapter(name, model_class, options)
    else:
        record = saved_record(name, options)  # first, as the weights take long
        model = (model_class or _saved_class(name, options)).from_pretrained(name, **options)
    if record is not None:
        apply_record(_model_in(model), record)
    return model


def saved_record(source: str | os.PathLike[str], options: Mapping[str, Any]) -> Record | None:
    """The record in a model's folder or hub repository."""
    if path := _find(source, FILE_NAME, options):
        return Record.read(path)
    if not os.path.isdir(source) and (is_offline_mode() or options.get("local_files_only")):
        name = posixpath.join(options.get("subfolder") or "", FILE_NAME)
        # The cache also remembers the files that a repository was found to lack.
        if try_to_load_from_cache(str(source), name, options.get("cache_dir"), options.get("revision")) is None:
            warnings.warn(
                f"offline, ropewalk cannot tell whether {source} has a saved extension, and loads it without one: "
                f"load it once with ropewalk while online, which fetches its {FILE_NAME}",
                stacklevel=3,
            )
    return None


def apply_record(model: Any, record: Record, other_adapters: Sequence[str] = ()) -> None:
    """Extend `model` as `record` says. Raises if it is for another model, or would replace another extension."""
    decoder = locate(model).decoder
    change = (hooks := DecoderHooks.of(decoder)) and hooks.change
    config = change.stock_config if change else decoder.config.to_dict()
    if not (change and change.settings.length) and record.is_expressed_by(config):
        return
    record.check(config)
    if change and (length := change.settings.length):
        # A method given by name takes its factor from the length, so that must match too.
        same = record.scaling in (change.choice, change.settings.scaling)
        if not same or (isinstance(change.choice, str) and length != record.length):
            raise RopeError(
                f"this was saved with {record.scaling!r} to {record.length} tokens, but the model has "
                f"{change.choice!r} to {length}: call restore(model) before loading, and extend after it if you want"
            )
        if length >= record.length:
            return
    elif other_adapters:
        raise RopeError(
            f"this adapter's extension would also change the adapter {other_adapters[0]!r}: "
            f"if that is meant, first call extend(model, {record.length}, {record.scaling!r})"
        )
    extend(model, record.length, record.scaling)


def load_and_extend(load: Any, cls: Any, pretrained_model_name_or_path: Any, *args: Any, **options: Any) -> Any:
    """Run transformers' own `from_pretrained`, which is `load`, and apply the checkpoint's record."""
    record = pretrained_model_name_or_path and saved_record(pretrained_model_name_or_path, options)
    loaded = load(cls, pretrained_model_name_or_path, *args, **options)
    if record and not hasattr(_model_in(loaded), "peft_config"):  # an adapter brings its own
        apply_record(_model_in(loaded), record)
    return loaded


def _model_in(loaded: Any) -> Any:
    """With `output_loading_info`, a loader returns the model in a tuple."""
    return loaded[0] if isinstance(loaded, tuple) else loaded


def _hub(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: options[name] for name in _HUB_OPTIONS if options.get(name) is not None}


def _find(source: str | os.PathLike[str], name: str, options: Mapping[str, Any]) -> Path | None:
    if os.path.isdir(source):
        path = Path(source, options.get("subfolder") or "", name)
        return path if os.path.lexists(path) else None
    found = cached_file(source, name, _raise_exceptions_for_missing_entries=False, **_hub(options))
    return Path(found) if found else None


def _model_class(name: Any) -> Any:
    """transformers' model class of this name, or None. A name from a file imports nothing else."""
    found = getattr(transformers, name, None) if isinstance(name, str) else None
    return found if isinstance(found, type) and issubclass(found, PreTrainedModel) else None


def _saved_class(source: str, options: Mapping[str, Any]) -> Any:
    if os.path.isdir(source) and not _find(source, CONFIG, options):
        raise RopeError(f"there is no {CONFIG} or {ADAPTER_CONFIG_NAME} in the folder {source}")
    config = AutoConfig.from_pretrained(source, trust_remote_code=options["trust_remote_code"], **_hub(options))
    remote = getattr(config, "auto_map", {}) if options["trust_remote_code"] else {}
    for name in config.architectures or ():
        for auto, path in remote.items():
            if auto.startswith("AutoModel") and path.endswith(f".{name}"):
                return getattr(transformers, auto)
        if found := _model_class(name):
            return found
    return AutoModelForCausalLM if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING else AutoModel


def _load_adapter(source: str, model_class: Any, options: dict[str, Any]) -> Any:
    """Load an adapter onto its base model. The adapter's record is applied, and the base model's is ignored."""
    from peft import PeftConfig, PeftModel

    hub, own = _hub(options), {name: options.pop(name) for name in _ADAPTER_OPTIONS if name in options}
    config = PeftConfig.from_pretrained(source, **hub)
    if not (base := config.base_model_name_or_path):
        raise RopeError(f"the {ADAPTER_CONFIG_NAME} of {source} does not name its model: set base_model_name_or_path")
    if os.path.isdir(source) and os.path.isdir(base) and Path(base).samefile(Path(source, hub.get("subfolder", ""))):
        raise RopeError(f"{source} holds both a model and an adapter for it: save the adapter in a folder of its own")
    base_options = options | {"revision": config.revision, "subfolder": ""}
    if model_class is None and config.task_type in _TASKS:
        model_class = getattr(transformers, _TASKS[config.task_type])
    model_class = model_class or _model_class((config.auto_mapping or {}).get("base_model_class"))
    model = (model_class or _saved_class(base, base_options)).from_pretrained(base, **base_options)
    if _find(source, "tokenizer_config.json", options):  # tokens may have been added for training
        tokens = len(AutoTokenizer.from_pretrained(source, trust_remote_code=options["trust_remote_code"], **hub))
        if tokens > model.get_input_embeddings().num_embeddings:
            model.resize_token_embeddings(tokens)
    return PeftModel.from_pretrained(model, source, strict_adapter_check="error", **own, **hub)
