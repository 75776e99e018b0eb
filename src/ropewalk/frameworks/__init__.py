"""Which framework an array belongs to. One is considered only if the program has already imported it."""

import sys
from importlib import import_module
from typing import Any

from ropewalk.errors import ArrayTypeError
from ropewalk.frameworks.base import HOST_TYPES, Framework, host_array

_ARRAY_TYPES = {"numpy": "ndarray", "torch": "Tensor", "jax": "Array", "mlx.core": "array"}

by_type: dict[type, Framework] = {}


def of(name: str, array: Any) -> Framework:
    """The framework of `array`, which error messages call `name`."""
    if found := by_type.get(type(array)):
        return found
    for module, class_name in _ARRAY_TYPES.items():
        if sys.modules.get(module) is not None and isinstance(array, getattr(sys.modules[module], class_name)):
            framework: Framework = import_module(f"{__name__}.{module.partition('.')[0]}").FRAMEWORK
            by_type[type(array)] = framework
            return framework
    raise ArrayTypeError(f"{name} must be a NumPy, PyTorch, JAX or MLX array, got {type(array).__name__}")


def of_positions(positions: Any, name: str = "positions") -> tuple[Framework, Any]:
    """The framework of `positions`, and them as its array. Scalars and lists count as NumPy."""
    if isinstance(positions, HOST_TYPES):
        positions = host_array(name, positions)
    return of(name, positions), positions


_static: set[type] = set()


def declare_static(value_type: type) -> None:
    """Let instances pass through `jax.jit` as ordinary arguments, once JAX has been imported."""
    if value_type not in _static and (tree_util := sys.modules.get("jax.tree_util")):
        _static.add(value_type)
        tree_util.register_static(value_type)
