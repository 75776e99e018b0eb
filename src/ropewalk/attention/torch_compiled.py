"""`attend` as one operator of a graph that torch.compile builds. Its tiles depend on values, so it is never traced."""

import ast
from dataclasses import fields, is_dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from ropewalk.attention import eager
from ropewalk.attention.method import Method
from ropewalk.axes import Axial
from ropewalk.rope import Rope
from ropewalk.scaling import Scaling

_with_gradients = torch.compiler.disable(eager.attend, reason="with gradients, attend runs outside the graph")  # type: ignore[no-untyped-call]


def attend(
    rope: Rope, q: Tensor, k: Tensor, v: Tensor, method: Any, layout: str, scale: float | None, lengths: Any,
    padding: Any,
) -> Tensor:  # fmt: skip
    """What torch.compile records for the public call."""
    if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
        return _with_gradients(rope, q, k, v, method, layout, scale, lengths, padding)  # type: ignore[no-any-return]
    lengths, padding = (x if x is None or isinstance(x, Tensor) else torch.tensor(x) for x in (lengths, padding))
    out: Tensor = _attend(q, k, v, lengths, padding, _as_text(_plain((rope, method, scale))), layout)
    return out


def _plain(value: Any) -> Any:
    """A value with each dataclass as a list of its name and its fields. Reading them guards the graph on them."""
    if is_dataclass(value):
        named = [(field.name, _plain(getattr(value, field.name))) for field in fields(value) if field.init]
        return [f"{type(value).__module__}.{type(value).__name__}", *named]
    if isinstance(value, tuple):
        return tuple([_plain(item) for item in value])
    return guard_scalar(value) if isinstance(value, int | float) else value


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _as_text(plain: Any) -> str:
    """An operator takes only strings, numbers and tensors."""
    return repr(plain)


@lru_cache(maxsize=256)
def _from_text(text: str) -> Any:
    classes: list[type] = [Rope, Axial, Scaling, Method]
    for known in classes:
        classes += known.__subclasses__()
    by_name = {f"{known.__module__}.{known.__name__}": known for known in classes}

    def build(value: Any) -> Any:
        if isinstance(value, list):
            return by_name[value[0]](**{name: build(item) for name, item in value[1:]})
        return tuple(map(build, value)) if isinstance(value, tuple) else value

    return build(ast.literal_eval(text))


@torch.library.custom_op("ropewalk::attend", mutates_args=())
def _attend(
    q: Tensor, k: Tensor, v: Tensor, lengths: Tensor | None, padding: Tensor | None, settings: str, layout: str
) -> Tensor:
    rope, method, scale = _from_text(settings)
    out: Tensor = eager.attend(rope, q, k, v, method, layout, scale, lengths, padding)
    return out.contiguous()


@_attend.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
    return q.new_empty(*q.shape[:3], v.shape[3])
