"""Computing cos and sin in the format of a model's rotary module, and checking positions against the length."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Literal, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn

from ropewalk.engines.layout import Layout
from ropewalk.errors import RopeError
from ropewalk.frameworks.torch import FRAMEWORK, kernels, private
from ropewalk.rope import Pairing, Rope

Style = Literal["halves", "neighbours", "pairs", "complex"]
STYLES: tuple[Style, ...] = ("halves", "neighbours", "pairs", "complex")
EXACT_RTOL = 1e-5
ROUNDED_RTOL = 0.01
"""How far `.to(bfloat16)` may have moved a model's frequencies."""

LayerRopes = tuple[Rope | None, ...]
LayerType = str | None
"""The `layer_type` that a rotary module is called with."""

Function = TypeVar("Function", bound=Callable[..., Any])


def uncompiled(reason: str) -> Callable[[Function], Function]:
    """Keep torch.compile out of a function. With `fullgraph=True` it refuses, and gives `reason`."""
    return cast(Callable[[Function], Function], torch.compiler.disable(reason=reason))  # type: ignore[no-untyped-call]


class RotaryChannels(NamedTuple):
    """Where the rotated channels lie in some tensor of a model."""

    head_dim: int
    rotary_start: int
    pairing: Pairing


@lru_cache(maxsize=1024)
def on_channels(rope: Rope, channels: RotaryChannels, reverse: bool | None = None) -> Rope:
    """`rope`'s frequencies on other channels."""
    return replace(rope, **channels._asdict(), reverse=rope.reverse if reverse is None else reverse)


class ApplySpec(NamedTuple):
    """What a family's `apply_rotary_pos_emb` does, so that the kernels can do the same."""

    layout: Layout
    channels: RotaryChannels
    """In the arrays that it returns."""
    deinterleave: bool
    """Whether it reads interleaved pairs and writes them as halves, as DeepSeek's does."""


@dataclass(frozen=True)
class TableFormat:
    """The format of the cos and sin that a model's rotary module returns for one layer type."""

    layer: int
    """One of the layers that use it."""
    style: Style
    """Each value is repeated ("halves", "neighbours") or given once ("pairs"), or cos and sin are one "complex"."""
    float32: bool
    """Whether it stays float32 in a 16-bit model."""
    apply_spec: ApplySpec | None = None
    """Set in a patched model."""


class TableBuilder:
    """Computes one rope's cos and sin in a `TableFormat`. All that can be is prepared here, not in each pass."""

    def __init__(self, table: TableFormat, rope: Rope) -> None:
        self.table = table
        self.rope = on_channels(rope, table.apply_spec.channels) if table.apply_spec else rope
        # A family that turns backwards does so as it applies its tables.
        self._table_rope = on_channels(rope, RotaryChannels(rope.rotary_dim, 0, "half"), reverse=False)

    def __call__(self, x: Tensor, positions: Tensor) -> Any:
        """What the rotary module returns."""
        if self.table.apply_spec is None or _lacks_kernels(x):
            return self.cos_sin(x, positions)
        deferred = self.deferred(positions)
        return deferred if self.table.style == "complex" else (deferred, deferred)

    def deferred(self, positions: Tensor) -> "DeferredRotation":
        """What a patched model's layers get in place of cos and sin."""
        assert self.table.apply_spec is not None
        return DeferredRotation(self.rope, self.table.apply_spec, positions)

    def cos_sin(self, x: Tensor, positions: Tensor) -> Any:
        """The stock module's output for hidden states `x` at `[B, S]` or `[axes, B, S]` positions."""
        if (axes := self._table_rope.axis_of_pair) and positions.ndim == 2:
            positions = positions.expand(max(axes) + 1, -1, -1)
        positions = positions.to(x.device)
        if _lacks_kernels(x) and x.dtype != torch.float64 and not positions.is_floating_point():
            return self._in_few_operations(x, positions)
        cos, sin = self._table_rope.cos_sin(positions, torch.promote_types(x.dtype, torch.float32))
        if self.table.style == "complex":
            return torch.complex(cos, sin)
        if not self.table.float32:
            cos, sin = cos.to(x.dtype), sin.to(x.dtype)
        return self._widened(cos), self._widened(sin)

    def _widened(self, table: Tensor) -> Tensor:
        if self.table.style == "halves":
            return torch.cat((table, table), -1)
        return torch.stack((table, table), -1).flatten(-2) if self.table.style == "neighbours" else table

    def _in_few_operations(self, x: Tensor, positions: Tensor) -> Any:
        """`cos_sin` in no more operations than the stock module. The phase is exact, and the angle within 4e-7."""
        plan = self._table_rope._fixed()
        turns, _, amplitude = FRAMEWORK.plan_arrays(FRAMEWORK.namespace(x), plan)
        if plan.geometry.axes and positions.ndim > 1:
            phase = (positions.movedim(0, -1)[..., None] * turns[0]).sum(-2)
        else:
            phase = positions[..., None] * (turns[0].sum(0) if plan.geometry.axes else turns[0, 0])
        # With a float32 factor, one operation both converts and scales.
        angles = phase * torch.tensor(math.pi / 2**63, dtype=torch.float32, device="cpu")
        if self.table.style == "complex":
            return torch.polar(amplitude.float(), angles)
        angles = self._widened(angles)
        tables = angles.cos(), angles.sin()
        if self._table_rope.amplitude != 1:
            tables = tables[0] * self._table_rope.amplitude, tables[1] * self._table_rope.amplitude
        return tables if self.table.float32 else tuple(table.to(x.dtype) for table in tables)


def _lacks_kernels(x: Tensor) -> bool:
    """Whether `x` is on a device without fused kernels, where the number of operations is what counts."""
    return not torch.compiler.is_compiling() and not kernels.has_kernels([x])


def table_builders(
    tables: Mapping[LayerType, TableFormat], layers: Sequence[Rope | None]
) -> dict[LayerType, TableBuilder]:
    """A builder for each layer type that has a rope."""
    return {
        layer_type: TableBuilder(table, rope) for layer_type, table in tables.items() if (rope := layers[table.layer])
    }


class DeferredRotation:
    """What a patched attention layer gets for cos and sin: the rope and the positions, which need no table."""

    def __init__(self, rope: Rope, apply_spec: ApplySpec, positions: Tensor) -> None:
        self.rope, self.apply_spec, self.positions = rope, apply_spec, positions

    def to(self, *args: Any, **kwargs: Any) -> "DeferredRotation":
        """Some families move their tables to each layer's device. Positions are moved when they are used."""
        return self

    def __call__(self, *arrays: Tensor) -> Any:
        if self.apply_spec.deinterleave:
            arrays = tuple(torch.cat((x[..., 0::2], x[..., 1::2]), -1) for x in arrays)
        return self.rope(*arrays, positions=self.positions.to(arrays[0].device), layout=self.apply_spec.layout)


def rotary_arguments(x: Tensor, position_ids: Tensor, layer_type: LayerType = None) -> tuple[Tensor, Tensor, LayerType]:
    """The arguments of a rotary module, however they were passed."""
    return x, position_ids, layer_type


def stock_tables(module: nn.Module, x: Tensor, positions: Tensor, layer_type: str | None) -> Any:
    """The output of a rotary module's own class, bypassing hooks and a replaced `forward`."""
    return type(module).forward(module, x, positions, *([layer_type] if layer_type else []))


def as_tuple(value: Any) -> tuple[Any, ...]:
    """A tuple itself, or anything else in one."""
    return value if isinstance(value, tuple) else (value,)


def tables_agree(
    rotary: nn.Module, layer_type: str | None, builder: TableBuilder, tolerance: float = EXACT_RTOL
) -> bool:
    """Whether a stock rotary module on the CPU gives `builder`'s tables. Position 1 shows even the slowest pair."""
    positions = unit_positions(builder.rope)
    stock = as_tuple(stock_tables(rotary, torch.zeros(1, device="cpu"), positions, layer_type))
    ours = as_tuple(builder.cos_sin(torch.zeros(1, dtype=torch.float64, device="cpu"), positions))
    if [(table.shape, table.is_complex()) for table in stock] != [(table.shape, table.is_complex()) for table in ours]:
        return False
    if stock[0].is_complex():
        stock, ours = (torch.view_as_real(stock[0]),), (torch.view_as_real(ours[0]),)
    floor = 0 if tolerance == EXACT_RTOL else 1e-7  # float16 flushes the slowest pairs
    return all(torch.allclose(a.double(), b, rtol=tolerance, atol=floor) for a, b in zip(stock, ours, strict=True))


def unit_positions(rope: Rope) -> Tensor:
    """Position 1, on one axis at a time."""
    axes = rope.axis_of_pair
    return (
        torch.tensor([[0, 1]], device="cpu")
        if axes is None
        else torch.eye(max(axes) + 1, dtype=torch.long, device="cpu")[:, None]
    )


def require_within(needed: int, length: int | None) -> None:
    """Raise if a sequence is longer than the model was extended to."""
    if length is not None and needed > length:
        raise RopeError(
            f"the sequence needs {needed} positions, past the length={length} that this model was extended to: "
            "call extend with a greater length, or use a SinkCache"
        )


def check_positions(positions: Tensor, length: int) -> Tensor:
    """Return `positions`, which must be below `length`. An accelerator or a compiled graph checks as it runs."""
    if not torch.compiler.is_compiling():
        capturing = positions.is_cuda and torch.cuda.is_current_stream_capturing()
        assertion = None if positions.is_cpu else private.device_assertion(positions.device)
        # More tokens than positions is nearly always the mistake, and worth a wait: a failed assertion ends a process.
        if assertion is None or (positions.shape[-1] > length and not capturing):
            require_within(int(positions.max()) + 1, length)
        else:
            assertion(positions.max() < length, "a position is past the length that this model was extended to")
        return positions
    if _is_exporting():  # an exported graph must run without ropewalk's operators
        private.assert_in_export(positions.max().item() < length)
        return positions
    if positions.is_cpu:
        return cast(Tensor, _check_positions(positions, length))
    # The compiler makes this a check on the device, which leaves the graph fit for capture. It does so only if the
    # message is a literal.
    assert (positions < length).all(), "a position is past the length that this model was extended to"
    return positions


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_exporting() -> bool:
    """Called rather than traced, because torch 2.11 traces `is_exporting` as True under torch.compile too."""
    return torch.compiler.is_exporting()


@torch.library.custom_op("ropewalk::within", mutates_args=())
def _check_positions(positions: Tensor, length: int) -> Tensor:
    require_within(int(positions.max()) + 1, length)
    return positions.clone()


_check_positions.register_fake(lambda positions, length: positions.clone())
