"""`Rope`: one rotation, as an immutable value."""

from collections.abc import Hashable, Sequence
from dataclasses import KW_ONLY, InitVar, dataclass, field, fields, replace
from functools import lru_cache, partial, wraps
from itertools import takewhile
from typing import Any, Literal, TypeAlias, TypeVar, overload

import numpy as np

from ropewalk import frameworks
from ropewalk.axes import MAX_AXES, MAX_HEAD_DIM, Axial, mrope
from ropewalk.engines.layout import Layout
from ropewalk.engines.plan import Geometry, Plan
from ropewalk.errors import RopeError, each, finite, flag, integer, positive
from ropewalk.frameworks.dispatch import eagerly, in_dynamo, move, query_scale, rotate, table
from ropewalk.rope_parameters import to_config
from ropewalk.scaling import Floats, Ladder, Scaling, describe, validate_fields

Array = TypeVar("Array")
Class = TypeVar("Class", bound=type)
Pairing: TypeAlias = Literal["half", "interleaved"]
Scale: TypeAlias = float | Sequence[float] | None

MAX_FREQUENCY = 1e9
"""Radians per position. Fixed-point turns are exact up to here, and no real frequency comes near."""


def _whole_head_stays_whole(cls: Class) -> Class:
    """Make `dataclasses.replace(rope, head_dim=...)` widen a rope of the whole head, unless it is given a slice.

    `replace` lists the caller's arguments first, and then copies the other fields in order, starting with `_whole`.
    """
    init = vars(cls)["__init__"]

    @wraps(init)
    def wrapper(self: Any, *arguments: Any, **options: Any) -> None:
        if options.get("_whole") and {"rotary_dim", "rotary_start"}.isdisjoint(takewhile("_whole".__ne__, options)):
            options["rotary_dim"] = None
        init(self, *arguments, **options)

    type.__setattr__(cls, "__init__", wrapper)
    return cls


@_whole_head_stays_whole
@dataclass(frozen=True, repr=False)
class Rope:
    """Rotary position embedding (arXiv 2104.09864): frozen, hashable, and exact at any position.

    Args:
        head_dim: channels in one attention head.
        base: pair i of a rotated width d turns by `base ** (-2 i / d)` radians per position, before scaling.
        scaling: a scheme such as `YaRN`, or None.
        rotary_dim: how many channels rotate; by default all from `rotary_start` on. The rest pass through.
        rotary_start: the first rotated channel.
        pairing: "half" pairs channel i with i + d/2 (GPT-NeoX); "interleaved" pairs neighbours (GPT-J).
        axes: the position axis of each pair, as from `mrope` or `axial`.
        reverse: turn the other way.
        softmax_scale_factor: what the caller's attention must multiply its softmax scale by. No call applies it.
        query_scaling: `(beta, original_length)` or `("logn", original_length)`, for `query_scale`. No call applies it.

    >>> rope = Rope(head_dim=2)
    >>> rope(np.array([[[1.0, 0.0]]]), offset=1, layout="thd").round(4)
    array([[[0.5403, 0.8415]]])
    """

    _whole: InitVar[bool] = field(default=False, kw_only=True)
    head_dim: int
    base: float = 10000.0
    scaling: Scaling | None = None
    _: KW_ONLY
    rotary_dim: int = None  # type: ignore[assignment]  # None is replaced on construction
    rotary_start: int = 0
    pairing: Pairing = "half"
    axes: Sequence[int] | Axial | None = None
    reverse: bool = False
    softmax_scale_factor: float = 1.0
    query_scaling: tuple[float | Literal["logn"], int] | None = None

    def __post_init__(self, _whole: bool) -> None:
        eagerly(self._build)

    def _build(self) -> None:
        validate_fields(self, head_dim=integer, base=positive, rotary_dim=integer)
        validate_fields(self, rotary_start=partial(integer, minimum=0))
        validate_fields(self, pairing=check_pairing, axes=_check_axes, reverse=flag)
        validate_fields(self, softmax_scale_factor=positive, query_scaling=_check_query_scaling)
        if self.rotary_dim is None:
            object.__setattr__(self, "rotary_dim", self.head_dim - self.rotary_start)
        check_slice(self.head_dim, self.rotary_dim, self.rotary_start)
        vars(self)["_whole"] = self.rotary_dim == self.head_dim
        if self.scaling is not None and not (isinstance(self.scaling, Scaling) and isinstance(self.scaling, Hashable)):
            raise TypeError(
                "scaling must be a scheme such as YaRN(...), or an instance of your own frozen dataclass that "
                f"subclasses Scaling, got {type(self.scaling).__name__}"
            )
        self._inv_freq: Floats
        self._plan: Plan | None
        vars(self).update(self._solve())
        frameworks.declare_static(Rope)

    def _solve(self) -> dict[str, Any]:
        axis_of_pair = self.axis_of_pair
        if axis_of_pair is not None and len(axis_of_pair) != self.rotary_dim // 2:
            raise RopeError(
                f"axes cover {len(axis_of_pair)} pairs, but rotary_dim={self.rotary_dim} has {self.rotary_dim // 2}: "
                "mrope sections must add up to the pairs, and axial widths to the channels"
            )
        if self.scaling is not None and self.scaling.depends_on_length:
            # Both ends are tried now, so that a bad scheme does not wait for a long prompt to fail.
            for length in (1, 2**31):
                self._stretch(self.scaling.at_length(length))
            return {"_plan": None}
        inv_freq, amplitude = self._stretch(self.scaling)
        axes = 0 if axis_of_pair is None else max(axis_of_pair) + 1
        geometry = Geometry(self.head_dim, self.rotary_start, len(inv_freq), self.pairing == "interleaved", axes)
        plan = Plan.build(geometry, -inv_freq if self.reverse else inv_freq, axis_of_pair, amplitude)
        return {"_inv_freq": inv_freq, "_plan": plan}

    def _stretch(self, scaling: Scaling | None) -> tuple[Floats, float]:
        with np.errstate(all="ignore"):
            ladder = self.ladder
            scaled, amplitude = (ladder.inv_freq, 1.0) if scaling is None else scaling.stretch(ladder)
        inv_freq = np.array(scaled, dtype=np.float64)
        if inv_freq.shape != ladder.pair.shape:
            raise RopeError(f"{scaling!r} gave frequencies of shape {inv_freq.shape} for {len(ladder.pair)} pairs")
        if not (fastest := np.abs(inv_freq).max()) <= MAX_FREQUENCY:
            raise RopeError(
                f"base={self.base} with scaling={scaling!r} gives a frequency of {fastest}: "
                f"each must be finite and at most {MAX_FREQUENCY:g} radians per position"
            )
        return inv_freq, positive("the amplitude", amplitude)

    def __repr__(self) -> str:
        text = describe(self)
        return text.replace(f", rotary_dim={self.head_dim}", "") if self.rotary_dim == self.head_dim else text

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), **{field.name: getattr(self, field.name) for field in fields(self)}), ()

    @property
    def ladder(self) -> Ladder:
        """The frequencies before scaling."""
        widths = self.axes.widths if isinstance(self.axes, Axial) else [self.rotary_dim]
        return Ladder.of(self.base, widths, self.axis_of_pair)

    @property
    def axis_of_pair(self) -> Sequence[int] | None:
        """The position axis that each pair follows, `[pairs]`, or None without `axes`."""
        return mrope([width // 2 for width in self.axes.widths]) if isinstance(self.axes, Axial) else self.axes

    @property
    def depends_on_length(self) -> bool:
        """Whether `at_length` must be called before use."""
        return self._plan is None

    @property
    def inv_freq(self) -> Floats:
        """Radians per position for each pair, float64 `[pairs]`. `reverse` does not change the sign."""
        self._fixed()
        return self._inv_freq.copy()

    @property
    def amplitude(self) -> float:
        """The multiplier on cos and sin."""
        return float(self._fixed().amplitudes[0])

    def _fixed(self) -> Plan:
        if self._plan is None:
            raise RopeError(
                f"{type(self.scaling).__name__} depends on the sequence length: use rope.at_length(n). "
                "A length guessed from each call would rotate cached keys and new queries differently"
            )
        return self._plan

    def at_length(self, length: int) -> "Rope":
        """The fixed `Rope` for a sequence of `length` tokens; this one, if its scheme does not depend on length."""
        if self._plan is not None and in_dynamo():
            return self
        fixed: Rope = eagerly(self._fix, length)
        return fixed

    def _fix(self, length: Any) -> "Rope":
        if getattr(length, "ndim", None) == 0:  # such as positions.max() + 1
            length = length.item()
        length = integer("length", length, minimum=0)
        if self.scaling is None or self._plan is not None:
            return self
        return _rescaled(self, self.scaling.at_length(length))

    @overload
    def __call__(
        self, x: Array, /, *, layout: Layout, positions: Any = None, offset: Any = None, scale: Scale = None,
        out: Array | Sequence[Array] | None = None,
    ) -> Array: ...  # fmt: skip

    @overload
    def __call__(
        self, q: Array, k: Array, /, *more: Array, layout: Layout, positions: Any = None, offset: Any = None,
        scale: Scale = None, out: Sequence[Array] | None = None,
    ) -> tuple[Array, ...]: ...  # fmt: skip

    def __call__(
        self, *arrays: Any, layout: Layout, positions: Any = None, offset: Any = None, scale: Scale = None,
        out: Any = None,
    ) -> Any:  # fmt: skip
        """Rotate NumPy, PyTorch, JAX or MLX arrays. One array gives one array; several give a tuple.

        Args:
            arrays: the same tokens in each, with any head counts and strides.
            layout: the axis order: "bshd", "bhsd", "sbhd", "thd", or with heads flattened "bsd" or "td".
            positions: `[S]`, `[B, S]` (B may be 1) or `[T]`, integers or floats. With `axes` also `[axes, B, S]` or
                `[axes, T]`; `[1, B, S]` or a lower rank means the same position on every axis.
            offset: instead of `positions`, the first of consecutive positions: an int or `[B]`. By default 0.
            scale: a multiplier on the whole output: one float, or one per array.
            out: where to write, one per array; the inputs themselves for in place. NumPy and PyTorch only.
        """
        return rotate(False, self._plan or self._fixed(), arrays, layout, positions, offset, scale, out)

    @overload
    def invert(
        self, x: Array, /, *, layout: Layout, positions: Any = None, offset: Any = None,
        out: Array | Sequence[Array] | None = None,
    ) -> Array: ...  # fmt: skip

    @overload
    def invert(
        self, q: Array, k: Array, /, *more: Array, layout: Layout, positions: Any = None, offset: Any = None,
        out: Sequence[Array] | None = None,
    ) -> tuple[Array, ...]: ...  # fmt: skip

    def invert(self, *arrays: Any, layout: Layout, positions: Any = None, offset: Any = None, out: Any = None) -> Any:
        """Undo the call, amplitude included. Shapes are as for the call."""
        return rotate(True, self._fixed(), arrays, layout, positions, offset, None, out)

    def shift(
        self, k: Array, /, *, by: Any, layout: Layout | None = None, out: Array | None = None, slots: Any = None
    ) -> Array:
        """Move rotated keys by `by` positions, without applying the amplitude again.

        `by` is one number, one per row `[B]`, or one per token in the shapes of `positions`. With `slots` `[N]`,
        `k` is a cache, `[slots, heads, dim]` or `[pages, page_size, heads, dim]`, whose chosen slots are changed in
        place; `by` is then a number or `[N]`, and `layout` is needed only for another axis order.
        """
        moved: Array = move(self._fixed(), None, k, layout, by, None, out, slots)
        return moved

    def convert(
        self, k: Array, /, *, to: "Rope", layout: Layout | None = None, positions: Any = None, offset: Any = None,
        out: Array | None = None, slots: Any = None,
    ) -> Array:  # fmt: skip
        """Keys that this `Rope` rotated, as `to` would have rotated them, in one pass.

        Shapes are as for the call. `slots` works as in `shift`, with `positions` `[N]`.
        """
        if not isinstance(to, Rope):
            raise TypeError(f"to must be a Rope, got {type(to).__name__}")
        plan, target = self._fixed(), to._fixed()
        require_same_geometry(self, to, "convert")
        converted: Array = move(plan, target, k, layout, positions, offset, out, slots)
        return converted

    def cos_sin(self, positions: Any, dtype: Any = None) -> tuple[Any, Any]:
        """Tables for other kernels: `amplitude * cos` and `amplitude * sin`, each `[*positions.shape, pairs]`.

        They are arrays of the positions' framework and device, by default float64 in NumPy and float32 elsewhere.
        With `axes`, positions of rank 2 and up are `[axes, ...]`, and that first dimension is dropped.
        """
        cos, sin = table("cos_sin", self._fixed(), positions, dtype)
        return cos, sin

    def angles(self, positions: Any, dtype: Any = None) -> Any:
        """The angle of each pair, reduced to [-pi, pi]. Shapes and types are as for `cos_sin`."""
        return table("angles", self._fixed(), positions, dtype)[0]

    def query_scale(self, positions: Any) -> Any:
        """What the checkpoint asks each whole query to be multiplied by, in the shape of `positions`.

        That is `1 + beta * ln(1 + floor(p / original_length))`, or ones without `query_scaling`. Under "logn" it
        is `max(1, ln(p + 1) / ln(original_length))`.
        """
        return query_scale(positions, *(self.query_scaling or (0.0, 1)))

    def to_config(self) -> dict[str, Any]:
        """This rotation as transformers' `rope_parameters`. Raises `RopeError` where they cannot express it."""
        return to_config(self)


@lru_cache(maxsize=128)
def _rescaled(rope: Rope, scaling: Scaling | None) -> Rope:
    return replace(rope, scaling=scaling)


def require_same_geometry(first: Rope, second: Rope, what: str) -> None:
    """Raise unless both ropes pair up the same channels and take the same positions."""
    if first._fixed().geometry == second._fixed().geometry:
        return
    names = ("head_dim", "rotary_dim", "rotary_start", "pairing", "axes")
    name = next(name for name in names if getattr(first, name) != getattr(second, name))
    raise RopeError(
        f"{what} needs ropes that differ only in frequencies and amplitude, "
        f"but {name} is {getattr(first, name)!r} in one and {getattr(second, name)!r} in another"
    )


def check_pairing(name: str, value: Any) -> Any:
    """`value`, if it names a pairing."""
    if value not in ("half", "interleaved"):
        raise RopeError(f'{name} must be "half" (GPT-NeoX) or "interleaved" (GPT-J), got {value!r}')
    return value


def check_slice(head_dim: int, rotary_dim: int, rotary_start: int) -> None:
    """Raise unless the rotated channels are whole pairs inside the head."""
    if head_dim > MAX_HEAD_DIM:
        raise RopeError(f"head_dim={head_dim} is past the limit of {MAX_HEAD_DIM}: give the size of one head")
    if rotary_start >= head_dim or rotary_start + rotary_dim > head_dim:
        raise RopeError(f"rotary_dim={rotary_dim} from rotary_start={rotary_start} does not fit in head_dim={head_dim}")
    if rotary_dim % 2:
        raise RopeError(f"the rotated width must be even, got rotary_dim={rotary_dim} in head_dim={head_dim}")


def _check_axes(name: str, value: Any) -> tuple[int, ...] | Axial:
    if isinstance(value, Axial):
        return value
    checked = type(value) is tuple and set(map(type, value)) == {int} and min(value) >= 0
    axes: tuple[int, ...] = value if checked else each(name, value, partial(integer, minimum=0))
    if max(axes, default=0) >= MAX_AXES:
        raise RopeError(f"axes holds one axis index below {MAX_AXES} per pair, got {max(axes)}: use mrope(sections)")
    return axes


def _check_query_scaling(name: str, value: Any) -> tuple[float | str, int]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"{name} must be (beta, original_length), got {value!r}")
    if isinstance(value[0], str) and value[0] == "logn":
        return "logn", integer(f"{name}'s original_length", value[1], minimum=2)
    return finite(f"{name}'s beta", value[0]), integer(f"{name}'s original_length", value[1])
