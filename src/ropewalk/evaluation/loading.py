"""From a folder or a hub id to a model, its tokenizer and its lengths. A checkpoint's own code is never run."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)
from transformers.utils.peft_utils import ADAPTER_CONFIG_NAME

from ropewalk.errors import RopeError
from ropewalk.hf import from_pretrained
from ropewalk.readers import read, sources
from ropewalk.writers.config import native_context


@dataclass(frozen=True)
class Checkpoint:
    """What is known of a model or a PEFT adapter before its weights are loaded."""

    source: str
    base: str
    """Where the config and the weights are: `source`, or the model that an adapter is for."""
    trained_length: int
    extended_length: int | None
    """What the config's own scaling stretches that to. `ropewalk inspect` gives the same two."""
    max_length: int
    """How many tokens it takes as it is. `extend` counts its factor from here."""

    @classmethod
    def find(cls, name: str) -> "Checkpoint":
        """The checkpoint in a folder or a hub repository, or the adapter in a folder."""
        folder = Path(name).expanduser()
        if not (folder / ADAPTER_CONFIG_NAME).is_file():
            return cls._of(None, name)
        base = sources.read_json(folder / ADAPTER_CONFIG_NAME).get("base_model_name_or_path")
        if not base or not isinstance(base, str):
            raise RopeError(f"{folder / ADAPTER_CONFIG_NAME} does not name its model: set base_model_name_or_path")
        try:
            return cls._of(str(folder), base)
        except RopeError as error:
            raise RopeError(f"cannot use the base model of the adapter {folder}: {error}") from error

    @classmethod
    def _of(cls, adapter: str | None, name: str) -> "Checkpoint":
        path = sources.locate(name)
        if path.name != "config.json":  # transformers would load the config.json beside it instead
            raise RopeError(f"{path} is not a model: give a hub id, or a folder with the weights and their config.json")
        base = str(path.parent) if Path(name).expanduser().exists() else name
        config = sources.as_mapping(sources.read_json(path))
        max_length = max_length_of(config)
        scaled = next((group for group in read(config).groups if group.rope and group.extended_length), None)
        lengths = (scaled.trained_length or max_length, scaled.extended_length) if scaled else (max_length, None)
        return cls(adapter or base, base, *lengths, max_length)

    def load_tokenizer(self) -> Any:
        """An adapter's own tokenizer if it has one, else the model's."""
        own = Path(self.source, "tokenizer_config.json").is_file()
        return _pretrained(AutoTokenizer.from_pretrained, self.source if own else self.base, "tokenizer")

    def load_model(self, device: str = "cpu", dtype: str | None = None) -> Any:
        """The model with its saved extension. By default in float32 on the CPU, and elsewhere in its own type."""
        try:
            target = torch.empty(0, device=device).device
        except (RuntimeError, AssertionError, ImportError) as error:  # a build without CUDA asserts
            raise RopeError(f"device {device!r} cannot be used: {str(error).splitlines()[0]}") from None
        dtype = dtype or ("float32" if target.type == "cpu" else "auto")
        return _pretrained(self._from_pretrained, self.source, "weights", dtype=dtype).to(target).eval()

    def _from_pretrained(self, source: str, **options: Any) -> Any:
        multimodal = (
            type(AutoConfig.from_pretrained(self.base, trust_remote_code=False)) not in MODEL_FOR_CAUSAL_LM_MAPPING
        )
        auto: Any = AutoModelForImageTextToText if multimodal else AutoModelForCausalLM
        return from_pretrained(source, model_class=auto, **options)


def max_length_of(config: Mapping[str, Any]) -> int:
    """How many tokens a model with this config takes as it is."""
    return native_context(config).trained_length


def _pretrained(load: Callable[..., Any], source: str, what: str, **options: Any) -> Any:
    try:
        return load(source, trust_remote_code=False, **options)
    except Exception as error:  # each file format's library has its own errors
        raise RopeError(f"cannot load the {what} of {source}: {' '.join(str(error).split())[:300]}") from error
