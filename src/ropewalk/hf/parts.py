"""Finding the modules of a transformers model that ropewalk changes, and cloning them for a trial run."""

import copy
import inspect
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedModel

from ropewalk.errors import RopeError
from ropewalk.readers import Reading, read


class Parts(NamedTuple):
    """A whole model, its stack of text layers (called the decoder, in an encoder too), and their rotary module."""

    model: Any
    decoder: Any
    rotary: nn.Module

    @property
    def attention(self) -> list[Any]:
        """The attention modules that call a RoPE apply function."""
        return [module for module in self.decoder.modules() if apply_functions(type(module))]

    def clone(self) -> "Parts":
        """New modules and configs around the same weights, in eval mode. Changing them leaves the model as it is."""
        clones: dict[int, Any] = {}
        _clone(self.model, clones, {})
        return Parts(*(clones[id(module)] for module in self))


def _clone(module: nn.Module, clones: dict[int, Any], configs: dict[int, Any]) -> Any:
    if id(module) in clones:
        return clones[id(module)]
    clone = clones[id(module)] = object.__new__(type(module))

    def rebound(value: Any) -> Any:
        """Other libraries set functions on a module that hold on to it."""
        if type(value) in (dict, OrderedDict, set):  # a dozen for each module, and `copy.copy` is slow on them
            return value.copy()
        if isinstance(value, MethodType) and value.__self__ is module:
            return MethodType(value.__func__, clone)
        if isinstance(value, partial):
            return partial(value.func, *(clone if x is module else x for x in value.args), **value.keywords)
        return copy.copy(value) if isinstance(value, dict | set) else value

    vars(clone).update({name: rebound(value) for name, value in vars(module).items()}, training=False)
    vars(clone).pop("_compiled_call_impl", None)  # `module.compile()` binds it to the original
    if "config" in vars(module):
        clone.config = copy.deepcopy(module.config, configs)
    for name, child in module._modules.items():
        clone._modules[name] = None if child is None else _clone(child, clones, configs)
    return clone


def apply_functions(cls: type[nn.Module]) -> dict[str, Callable[..., Any]]:
    """The global functions in a class's `forward` that may rotate. Only probing tells what they really do."""
    return globals_named(cls, "rotary") | globals_named(cls, "rope")


def globals_named(cls: type[nn.Module], word: str) -> dict[str, Callable[..., Any]]:
    """The global functions with `word` in their name that a class's `forward` uses, as they are now."""
    forward = inspect.unwrap(cls.forward)
    if not isinstance(forward, FunctionType):
        return {}
    named = (name for name in forward.__code__.co_names if word in name)
    return {name: found for name in named if callable(found := forward.__globals__.get(name))}


def whole_model(model: Any) -> Any:
    """The transformers model inside any wrapper, such as PEFT's, torch.compile's or a SentenceTransformer."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    root = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
    if root is None:
        raise TypeError(f"model must be a transformers model, got {type(model).__name__}")
    return root


def locate(model: Any) -> Parts:
    """The text layers and their one rotary module."""
    root = whole_model(model)
    for scope in (root.get_decoder(), root):
        found = [
            Parts(root, parent, child)
            for parent in scope.modules()
            for child in parent.children()
            if any(name.endswith("inv_freq") for name, _ in child.named_buffers(recurse=False))
        ]
        if len(found) == 1 and isinstance(found[0].decoder, PreTrainedModel) and not root.config.is_encoder_decoder:
            return found[0]
    read_rotating(root.config)
    raise RopeError(f"{type(root).__name__} is not supported: it is not one stack of layers with one rotary module")


def read_rotating(config: Any) -> Reading:
    """The reading of a config. Raises unless some layer rotates."""
    reading = read(config)
    if reading.why_no_rope:
        raise RopeError(reading.why_no_rope)
    return reading
