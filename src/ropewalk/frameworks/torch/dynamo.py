"""Keeping torch.compile's front end out of the engines.

It records each public call as one node of strings, numbers and tensors. The back end then runs that node on fake
tensors like any Python, so a call adds almost no guards and no graph break.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from ropewalk.engines.plan import Plan, deserialize
from ropewalk.errors import RopeError
from ropewalk.frameworks.torch import private


@torch.compiler.disable(reason="build each Rope, and call at_length, outside the compiled function")  # type: ignore[untyped-decorator,no-untyped-call]
def untraced(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)` as ordinary Python."""
    return function(*arguments)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def ropewalk_call(name: str, plans: tuple[int, ...], arguments: list[Any]) -> Any:
    """Call the function `name`, with a plan in place of the serialized one at each index in `plans`."""
    return untraced(_call, name, plans, arguments)


def _call(name: str, plans: tuple[int, ...], arguments: list[Any]) -> Any:
    module, _, function = name.rpartition(".")
    restored = [deserialize(value) if index in plans else value for index, value in enumerate(arguments)]
    try:
        return getattr(import_module(f"ropewalk.frameworks.{module}"), function)(*restored)
    except (RopeError, TypeError) as error:
        if not private.compiling():
            raise
        # This type makes the compiler fall back to eager mode, which raises the real error in its own type.
        raise NotImplementedError(str(error)) from error


def _constant(value: Any) -> Any:
    """Under `dynamic=True` floats are symbolic, but a gain or an eps is part of the operation."""
    return guard_scalar(value) if isinstance(value, float) else value


def defer(name: str, arguments: tuple[Any, ...]) -> Any:
    """A call of the function `name` as one node of the graph."""
    plans, plain = [], []
    for index, value in enumerate(arguments):
        if isinstance(value, Plan):
            plans.append(index)
            value = value.serialized
        elif isinstance(value, np.ndarray):
            value = torch.from_numpy(value)
        elif isinstance(value, tuple | list):
            value = type(value)([_constant(item) for item in value])
        plain.append(_constant(value))
    return ropewalk_call(name, tuple(plans), plain)
