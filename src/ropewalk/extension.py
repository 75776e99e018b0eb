"""`extend` and `restore`, for whichever library a model belongs to."""

import sys
from importlib import import_module
from typing import Any, TypeVar

from ropewalk.attention.method import Method
from ropewalk.scaling import Scaling

Model = TypeVar("Model")


def extend(model: Model, length: int, scaling: str | Scaling | Method | None = None) -> Model:
    """Let a transformers or mlx-lm model take sequences of up to `length` tokens. Changes `model`, and returns it."""
    _package(model).extend(model, length, scaling)
    return model


def restore(model: Model) -> Model:
    """Undo `extend` and `patch`, and return `model`. A model that was never changed stays as it is."""
    _package(model).restore(model)
    return model


def _package(model: Any) -> Any:
    """Imported only now, so that neither kind of model needs the other's framework."""
    nn = sys.modules.get("mlx.nn")
    return import_module("ropewalk.mlx_lm" if nn and isinstance(model, nn.Module) else "ropewalk.hf")
