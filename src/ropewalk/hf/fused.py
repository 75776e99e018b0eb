"""`patch`: an attention layer that rotates with the kernels, in place of its family's apply function.

The attention interface sees q and k only after their rotation, so this needs a `forward` with other globals.
"""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import CellType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ropewalk.checking.probe import probe
from ropewalk.errors import RopeError
from ropewalk.hf.edits import Edits
from ropewalk.hf.parts import apply_functions
from ropewalk.hf.probe import TOKENS, Survey
from ropewalk.hf.rotary import Channels, DeferredRotation, Fusion, Kind, Rotation, Table, as_tuple, stock_tables
from ropewalk.rope import Rope

Function = Callable[..., Any]


class Rebuilt:
    """A class's `forward`, with each call `apply(...)` turned into `replacement(apply, ...)`."""

    def __init__(self, kind: type[nn.Module], replacement: Function) -> None:
        inner = inspect.unwrap(kind.forward)
        replaced = {name: partial(replacement, apply) for name, apply in apply_functions(kind).items()}
        self.source = inner.__globals__
        self.shared = [name for name in inner.__code__.co_names if name in self.source and name not in replaced]
        # With a `__name__`, torch.compile would look the globals up in the real module.
        self.scope = {name: value for name, value in self.source.items() if name != "__name__"} | replaced
        self.forward = self._rebuild(kind.forward)

    def _rebuild(self, function: Any) -> FunctionType:
        scope, cells = self.scope, function.__closure__
        if (inner := getattr(function, "__wrapped__", None)) is not None:
            scope = function.__globals__
            cells = tuple(CellType(self._rebuild(inner)) if c.cell_contents is inner else c for c in cells or ())
        # A new code object, since torch.compile keeps what it has compiled on the old one.
        twin = FunctionType(function.__code__.replace(), scope, function.__name__, function.__defaults__, cells)
        twin.__kwdefaults__ = function.__kwdefaults__
        return twin

    def follow_module(self) -> None:
        """Take up what other code has since replaced in the family's module."""
        for name in self.shared:
            self.scope[name] = self.source[name]


_fused: dict[Function, Rebuilt] = {}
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
    kind = type(module)
    if kind.forward not in _fused:
        _fused[kind.forward] = Rebuilt(kind, _fused_apply)
    rebuilt = _fused[kind.forward]
    if not torch.compiler.is_compiling():
        rebuilt.follow_module()
    return rebuilt.forward(module, *args, **kwargs)


class _Use(NamedTuple):
    """One recorded call of a family's apply function."""

    layer: int
    apply: Function
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: tuple[Tensor, ...]

    @property
    def arrays(self) -> tuple[Tensor, ...]:
        return self.args[: len(self.outputs)]

    def again(self, *leading: Any) -> Any:
        """The same call with other leading arguments."""
        values = [*leading, *(*self.args, *self.kwargs.values())[len(leading) :]]
        return self.apply(*values[: len(self.args)], **dict(zip(self.kwargs, values[len(self.args) :], strict=True)))


def fused_tables(survey: Survey) -> dict[Kind, Table]:
    """The model's tables, with how the kernels stand in for each. Raises unless they match every use of them."""
    tables: dict[Kind, Table] = {}
    with survey.failures():
        for use in _record(survey):
            kind, rope = survey.kind_of(use.layer), survey.native[use.layer]
            if rope is None:
                raise RopeError(f"layer {use.layer} rotates, though its config says that it does not")
            if kind not in tables:
                tables[kind] = replace(survey.tables[kind], fusion=_probe_fusion(survey, kind, use, rope))
            positions = torch.arange(TOKENS, device="cpu")
            deferred = Rotation(tables[kind], rope).deferred(positions)
            if not all(map(survey.close, as_tuple(deferred(*use.arrays)), use.outputs)):
                raise RopeError("it cannot be patched, as its layers do not all rotate in one known way")
    return tables


def _record(survey: Survey) -> list[_Use]:
    uses: list[_Use] = []

    def record(layer: int, apply: Function, /, *args: Any, **kwargs: Any) -> Any:
        # Some libraries' functions rotate in place.
        before = tuple(x.clone() if isinstance(x, Tensor) else x for x in args)
        outputs = apply(*args, **kwargs)
        uses.append(_Use(layer, apply, before, kwargs, tuple(x.clone() for x in as_tuple(outputs))))
        return outputs

    twin = survey.twin()
    for module in twin.attention:
        Edits().set_forward(module, Rebuilt(type(module), partial(record, module.layer_idx)).forward)
    survey.run(twin)
    return uses


def _probe_fusion(survey: Survey, kind: Kind, use: _Use, rope: Rope) -> Fusion:
    heads_first, device = use.arrays[0].shape[2] == TOKENS, use.arrays[0].device
    rotary = survey.rotary_on_cpu()

    def rotate(x: Tensor, positions: Tensor) -> Tensor:
        x = x[None].transpose(1, 2) if heads_first else x[None]
        where = positions[None] if rope.axes is None else positions.expand(3, 1, -1)
        inputs = *[x] * len(use.arrays), *as_tuple(stock_tables(rotary, x, where, kind))
        turned: Tensor = as_tuple(use.again(*(array.to(device, copy=True) for array in inputs)))[0].cpu()
        return (turned.transpose(1, 2) if heads_first else turned)[0]

    width = use.arrays[0].shape[-1]
    with torch.device("cpu"):
        found = probe(rotate, width, length=TOKENS, framework="torch")
    if not found.pairing:
        raise RopeError("it cannot be patched, as its apply function is not a rotation of pairs")
    channels = Channels(width, found.rotary_start, "half" if found.reordered else found.pairing)
    return Fusion("bhsd" if heads_first else "bshd", channels, found.reordered)
