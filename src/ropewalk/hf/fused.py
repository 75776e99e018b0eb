"""`patch`: attention layers that rotate with the fused kernels, in place of their family's `apply_rotary_pos_emb`.

transformers has no hook for that function: its attention interface sees q and k only after their rotation. So a patched
layer runs a copy of its class's `forward` whose globals hold the replacement.
"""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import CellType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ropewalk.checking.probe import probe as probe_function
from ropewalk.errors import RopeError
from ropewalk.hf.edits import Edits
from ropewalk.hf.parts import apply_functions
from ropewalk.hf.probe import PROBE_TOKENS, ModelProbe
from ropewalk.hf.rotary import (
    ApplySpec,
    DeferredRotation,
    LayerType,
    RotaryChannels,
    TableBuilder,
    TableFormat,
    as_tuple,
    stock_tables,
)
from ropewalk.rope import Rope

Function = Callable[..., Any]


class PatchedForward:
    """A class's `forward`, with each call `apply(...)` turned into `replacement(apply, ...)`."""

    def __init__(self, cls: type[nn.Module], replacement: Function) -> None:
        inner = inspect.unwrap(cls.forward)
        replaced = {name: partial(replacement, apply) for name, apply in apply_functions(cls).items()}
        self.source = inner.__globals__
        self.shared = [name for name in inner.__code__.co_names if name in self.source and name not in replaced]
        # With a `__name__`, torch.compile would look the globals up in the real module.
        self.scope = {name: value for name, value in self.source.items() if name != "__name__"} | replaced
        self.forward = self._rebuild(cls.forward)

    def _rebuild(self, function: Any) -> FunctionType:
        scope, cells = self.scope, function.__closure__
        if (inner := getattr(function, "__wrapped__", None)) is not None:
            scope = function.__globals__
            cells = tuple(CellType(self._rebuild(inner)) if c.cell_contents is inner else c for c in cells or ())
        # A new code object, since torch.compile keeps what it has compiled on the old one.
        function_copy = FunctionType(
            function.__code__.replace(), scope, function.__name__, function.__defaults__, cells
        )
        function_copy.__kwdefaults__ = function.__kwdefaults__
        return function_copy

    def refresh_globals(self) -> None:
        """Pick up the globals that other code has since replaced in the family's module."""
        for name in self.shared:
            self.scope[name] = self.source[name]


_fused: dict[Function, PatchedForward] = {}
"""By the class's `forward`, which other code may replace too."""


def _fused_apply(stock: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Rotate the arrays that precede a `DeferredRotation`. Real tables go to the family's own function."""
    values = (*args, *kwargs.values())
    for count, value in enumerate(values):
        if isinstance(value, DeferredRotation):
            return value(*values[:count])
    return stock(*args, **kwargs)


def fused_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """The `forward` of a patched attention layer."""
    cls = type(module)
    if cls.forward not in _fused:
        _fused[cls.forward] = PatchedForward(cls, _fused_apply)
    patched = _fused[cls.forward]
    if not torch.compiler.is_compiling():
        patched.refresh_globals()
    return patched.forward(module, *args, **kwargs)


class _ApplyCall(NamedTuple):
    """One recorded call of a family's apply function."""

    layer: int
    apply: Function
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: tuple[Tensor, ...]

    @property
    def arrays(self) -> tuple[Tensor, ...]:
        return self.args[: len(self.outputs)]

    def replay(self, *leading: Any) -> Any:
        """The same call with other leading arguments."""
        values = [*leading, *(*self.args, *self.kwargs.values())[len(leading) :]]
        return self.apply(*values[: len(self.args)], **dict(zip(self.kwargs, values[len(self.args) :], strict=True)))


def fused_tables(probe: ModelProbe) -> dict[LayerType, TableFormat]:
    """The model's table formats, each with its `ApplySpec`. Raises unless the kernels reproduce every layer."""
    tables: dict[LayerType, TableFormat] = {}
    with probe.errors_as_unsupported():
        for use in _record(probe):
            layer_type, rope = probe.layer_type_of(use.layer), probe.native[use.layer]
            if rope is None:
                raise RopeError(f"layer {use.layer} rotates, though its config says that it does not")
            if layer_type not in tables:
                tables[layer_type] = replace(
                    probe.tables[layer_type], apply_spec=_probe_apply(probe, layer_type, use, rope)
                )
            positions = torch.arange(PROBE_TOKENS, device="cpu")
            deferred = TableBuilder(tables[layer_type], rope).deferred(positions)
            if not all(map(probe.close, as_tuple(deferred(*use.arrays)), use.outputs)):
                raise RopeError("it cannot be patched, as its layers do not all rotate in one known way")
    return tables


def _record(probe: ModelProbe) -> list[_ApplyCall]:
    uses: list[_ApplyCall] = []

    def record(layer: int, apply: Function, /, *args: Any, **kwargs: Any) -> Any:
        # Some libraries' functions rotate in place.
        before = tuple(x.clone() if isinstance(x, Tensor) else x for x in args)
        outputs = apply(*args, **kwargs)
        uses.append(_ApplyCall(layer, apply, before, kwargs, tuple(x.clone() for x in as_tuple(outputs))))
        return outputs

    clone = probe.clone()
    for module in clone.attention:
        Edits().set_forward(module, PatchedForward(type(module), partial(record, module.layer_idx)).forward)
    probe.attention_outputs(clone)
    return uses


def _probe_apply(probe: ModelProbe, layer_type: LayerType, use: _ApplyCall, rope: Rope) -> ApplySpec:
    heads_first, device = use.arrays[0].shape[2] == PROBE_TOKENS, use.arrays[0].device
    rotary = probe.rotary_on_cpu()

    def rotate(x: Tensor, positions: Tensor) -> Tensor:
        x = x[None].transpose(1, 2) if heads_first else x[None]
        where = positions[None] if rope.axes is None else positions.expand(3, 1, -1)
        inputs = *[x] * len(use.arrays), *as_tuple(stock_tables(rotary, x, where, layer_type))
        turned: Tensor = as_tuple(use.replay(*(array.to(device, copy=True) for array in inputs)))[0].cpu()
        return (turned.transpose(1, 2) if heads_first else turned)[0]

    width = use.arrays[0].shape[-1]
    with torch.device("cpu"):
        found = probe_function(rotate, width, length=PROBE_TOKENS, framework="torch")
    if not found.pairing:
        raise RopeError("it cannot be patched, as its apply function is not a rotation of pairs")
    channels = RotaryChannels(width, found.rotary_start, "half" if found.reordered else found.pairing)
    return ApplySpec("bhsd" if heads_first else "bshd", channels, found.reordered)
