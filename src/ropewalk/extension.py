"""`extend` and `restore`, for whichever library a model belongs to."""

import sys
from importlib import import_module
from typing import Any, TypeVar

from ropewalk.attention.method import Method
from ropewalk.errors import integer
from ropewalk.methods import require_length
from ropewalk.scaling import Scaling

Model = TypeVar("Model")


def extend(model: Model, length: int, scaling: str | Scaling | Method | None = None) -> Model:
    """Let a transformers or mlx-lm model take sequences of up to `length` tokens. Changes `model`, and returns it.

    By default, any input that the model could already take gives the same result as before. Past that, a token's
    logits depend on the tokens before it, and not on how the input is cut, padded or batched. A second call replaces
    the first.

    Args:
        model: a decoder or an encoder, with or without a head, or a wrapper of one such as a `SentenceTransformer`.
        length: the longest sequence, prompt and output together. A longer one raises `RopeError`.
        scaling: "nearfar" or a `NearFar`, which is the default; "stepwise" (YaRN) or "dynamic" (NTK), which grow
            with the position; "yarn", "linear", "ntk" or "llama3", which are static and which other engines can
            load; or a scheme. It goes on top of the model's own scaling.
    """
    if not isinstance(scaling, str | Scaling | Method | None):
        raise TypeError(f"scaling must be a method's name, NearFar(...) or a scheme, got {type(scaling).__name__}")
    require_length(length := integer("length", length))
    _package(model).extend(model, length, scaling)
    return model


def restore(model: Model) -> Model:
    """Undo `extend` and `patch`, and return `model`. A model that was never changed stays as it is."""
    _package(model).restore(model)
    return model


def _package(model: Any) -> Any:
    """The subpackage for this model. It is imported only now, so that neither kind needs the other's framework."""
    nn = sys.modules.get("mlx.nn")
    return import_module("ropewalk.mlx_lm" if nn and isinstance(model, nn.Module) else "ropewalk.hf")
