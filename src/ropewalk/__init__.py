"""Exact, fast rotary position embeddings and context extension for PyTorch, JAX, MLX and NumPy."""

from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from ropewalk import hooks as hooks  # PEFT and Trainer then keep a saved extension
from ropewalk.attention import NearFar, attend
from ropewalk.axes import axial, mrope
from ropewalk.batch import RopeBatch
from ropewalk.errors import RopeError
from ropewalk.grids import grid_positions, mrope_positions
from ropewalk.learned import rotate
from ropewalk.positions import packed_positions
from ropewalk.rope import Rope
from ropewalk.scaling import (
    NTK,
    Custom,
    DynamicNTK,
    DynamicYaRN,
    Ladder,
    Linear,
    Llama3,
    LongRoPE,
    PerAxis,
    PerPair,
    Proportional,
    RIFLEx,
    Scaling,
    YaRN,
    register,
)
from ropewalk.serving import attention_inputs
from ropewalk.weights import permute_weights

if TYPE_CHECKING:
    from ropewalk.checking import check
    from ropewalk.extension import extend, restore
    from ropewalk.hf import SinkCache, from_pretrained, patch
    from ropewalk.readers import load, load_layers

__version__ = "0.2.0"

__all__ = [
    "NTK",
    "Custom",
    "DynamicNTK",
    "DynamicYaRN",
    "Ladder",
    "Linear",
    "Llama3",
    "LongRoPE",
    "NearFar",
    "PerAxis",
    "PerPair",
    "Proportional",
    "RIFLEx",
    "Rope",
    "RopeBatch",
    "RopeError",
    "Scaling",
    "SinkCache",
    "YaRN",
    "attend",
    "attention_inputs",
    "axial",
    "check",
    "extend",
    "from_pretrained",
    "grid_positions",
    "load",
    "load_layers",
    "mrope",
    "mrope_positions",
    "packed_positions",
    "patch",
    "permute_weights",
    "register",
    "restore",
    "rotate",
]

# Imported on first use, so that `import ropewalk` stays quick and loads no framework.
_LAZY = {
    "check": "checking",
    "load": "readers",
    "load_layers": "readers",
    "extend": "extension",
    "from_pretrained": "hf",
    "patch": "hf",
    "restore": "extension",
    "SinkCache": "hf",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module 'ropewalk' has no attribute {name!r}")
        try:
            return getattr(import_module(f"ropewalk.{_LAZY[name]}"), name)
        except ModuleNotFoundError as error:
            # Raised on use, so that `help` and `import *` work without the extra.
            return partial(_refuse, error)

    def _refuse(error: Exception, *arguments: Any, **options: Any) -> None:
        raise error

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
