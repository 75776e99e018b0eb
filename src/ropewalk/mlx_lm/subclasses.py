"""Changing what one module does, and no other instance of its class.

mlx-lm has no hooks, and Python looks `__call__` up on the class. So a module gets a subclass of its own, which adds no
state: its parameters, their names and all code that walks the model stay as they were.
"""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

from mlx.nn.layers.base import Module

_ATTENTION = "scaled_dot_product_attention"


def stock_class(module: Any) -> Any:
    """The class that the module was made with."""
    return vars(type(module)).get("_ropewalk_stock", type(module))


def calls_attention(module: Any) -> bool:
    """Whether the module calls mlx-lm's shared attention function."""
    call = stock_class(module).__call__
    return isinstance(call, FunctionType) and _ATTENTION in call.__code__.co_names and _ATTENTION in call.__globals__


def with_attention(module: Any, attention: Callable[..., Any]) -> type:
    """A subclass for the module that calls `attention(stock function, ...)` in place of that function."""
    call = stock_class(module).__call__
    names = call.__globals__ | {_ATTENTION: functools.partial(attention, call.__globals__[_ATTENTION])}
    changed = FunctionType(call.__code__, names, call.__name__, call.__defaults__, call.__closure__)
    changed.__kwdefaults__ = call.__kwdefaults__
    return _subclass(module, changed)


def with_wrapper(module: Any, wrapper: Callable[..., Any]) -> type:
    """A class for the module whose call is `wrapper(stock call, ...)`."""
    stock = stock_class(module)

    @functools.wraps(stock.__call__)  # mlx-lm reads the signature
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapper(stock.__call__.__get__(self), *args, **kwargs)

    return _subclass(module, call)


def _subclass(module: Any, call: Callable[..., Any]) -> type:
    stock = stock_class(module)
    return type(stock.__name__, (stock,), {"__call__": call, "__module__": stock.__module__, "_ropewalk_stock": stock})


def stock_copy(value: Any) -> Any:
    """New modules of the stock classes around the same weights. A trial on them is seen by no other call."""
    if isinstance(value, Module):
        copy = dict.__new__(stock_class(value))
        vars(copy).update(vars(value))
        dict.update(copy, {name: stock_copy(item) for name, item in value.items()})
        return copy
    if type(value) is dict:
        return {name: stock_copy(item) for name, item in value.items()}
    return [stock_copy(item) for item in value] if type(value) is list else value
