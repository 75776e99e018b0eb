"""`attend` as one operator of a graph that torch.compile builds. Its tiles depend on values, so it is never traced."""

from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from ropewalk.attention import call
from ropewalk.rope import Rope

_calls: dict[str, tuple[Rope, Any, float | None]] = {}
"""By repr, since an operator takes only strings, numbers and tensors."""

_with_gradients = torch.compiler.disable(call.attend, reason="with gradients, attend runs outside the graph")  # type: ignore[no-untyped-call]


def attend(
    rope: Rope, q: Tensor, k: Tensor, v: Tensor, method: Any, layout: str, scale: float | None, lengths: Any,
    padding: Any,
) -> Tensor:  # fmt: skip
    """What torch.compile records for the public call."""
    if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
        return _with_gradients(rope, q, k, v, method, layout=layout, scale=scale, lengths=lengths, padding=padding)  # type: ignore[no-any-return]
    name = _register(rope, _guarded(rope), method, _guarded(method), _guarded(scale))
    lengths, padding = (x if x is None or isinstance(x, Tensor) else torch.tensor(x) for x in (lengths, padding))
    out: Tensor = _attend(q, k, v, lengths, padding, name, layout)
    return out


def _guarded(value: Any) -> Any:
    """Every field of a value, read so that the compiled code is guarded on it and takes it as a constant."""
    if is_dataclass(value):
        return type(value).__name__, *[_guarded(getattr(value, field.name)) for field in fields(value)]
    if isinstance(value, tuple):
        return tuple([_guarded(item) for item in value])
    return guard_scalar(value) if isinstance(value, int | float) else value


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _register(rope: Rope, rope_fields: Any, method: Any, method_fields: Any, scale: float | None) -> str:
    name = repr((rope_fields, method_fields, scale))
    _calls[name] = rope, method, scale
    return name


@torch.library.custom_op("ropewalk::attend", mutates_args=())
def _attend(
    q: Tensor, k: Tensor, v: Tensor, lengths: Tensor | None, padding: Tensor | None, name: str, layout: str
) -> Tensor:
    rope, method, scale = _calls[name]
    out = call.attend(rope, q, k, v, method, layout=layout, scale=scale, lengths=lengths, padding=padding)  # type: ignore[arg-type]
    return out.contiguous()


@_attend.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
    return q.new_empty(*q.shape[:3], v.shape[3])
