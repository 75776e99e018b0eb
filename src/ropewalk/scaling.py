"""The schemes that stretch RoPE. Each gives one frequency per channel pair and one amplitude."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import MISSING, dataclass, fields, replace
from functools import partial
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from ropewalk.errors import RopeError, each, finite, flag, integer, non_negative, positive

Floats: TypeAlias = NDArray[np.float64]


@dataclass(frozen=True)
class Ladder:
    """The unscaled frequencies that a scheme starts from. Each array has shape `[pairs]`.

    Under axial RoPE every axis has its own ladder, so `pair` restarts and `width` varies along the arrays.
    """

    base: float
    pair: Floats
    """The index i of each pair."""
    width: Floats
    """The rotated width d, in channels."""
    inv_freq: Floats
    """base ** (-2 i / d), in radians per position."""
    axis: NDArray[np.int64] | None = None
    """The position axis that each pair follows; None without axes."""

    @classmethod
    def of(cls, base: float, widths: Sequence[int], axes: Sequence[int] | None = None) -> "Ladder":
        """One run of frequencies for each width."""
        pair = np.concatenate([np.arange(width // 2, dtype=np.float64) for width in widths])
        width = np.concatenate([np.full(width // 2, float(width)) for width in widths])
        return cls(base, pair, width, base ** (-2 * pair / width), None if axes is None else np.array(axes))


class Scaling:
    """The base of every scheme. Subclass it as a frozen dataclass, and write `stretch` or `at_length`.

    >>> @dataclass(frozen=True)
    ... class Slowest(Scaling):
    ...     floor: float
    ...
    ...     def stretch(self, ladder):
    ...         return np.maximum(ladder.inv_freq, self.floor), 1.0
    """

    def stretch(self, ladder: Ladder) -> tuple[Floats, float]:
        """The scaled frequencies, `[pairs]`, and the amplitude. For schemes that do not depend on length."""
        raise TypeError(f"{type(self).__name__} must define stretch(ladder) or at_length(length)")

    def at_length(self, length: int) -> "Scaling | None":
        """The fixed scheme for a sequence of `length` tokens, or None for no scaling."""
        return self

    @property
    def depends_on_length(self) -> bool:
        """Whether the scheme defines its own `at_length`."""
        return type(self).at_length is not Scaling.at_length


SchemeClass = TypeVar("SchemeClass", bound=type[Scaling])

registered: dict[str, type[Scaling]] = {}
"""Users' schemes by config name."""

_RESERVED = {
    "default",
    "linear",
    "dynamic",
    "yarn",
    "deepseek_yarn",
    "llama3",
    "longrope",
    "su",
    "proportional",
    "mrope",
}


def register(name: str) -> Callable[[SchemeClass], SchemeClass]:
    """Give a scheme a config name: `{"rope_type": name, ...}` then builds it, with the other keys as its fields."""
    if not isinstance(name, str):
        raise TypeError('register takes the config name: write @register("name")')
    key = name.lower()

    def decorate(scheme: SchemeClass) -> SchemeClass:
        if not (isinstance(scheme, type) and issubclass(scheme, Scaling) and hasattr(scheme, "__dataclass_fields__")):
            raise TypeError(f"a registered scheme must be a frozen dataclass that subclasses Scaling, got {scheme!r}")
        # A notebook cell that runs twice defines the same class again.
        holder = registered.get(key, scheme)
        if key in _RESERVED or (holder.__module__, holder.__qualname__) != (scheme.__module__, scheme.__qualname__):
            raise RopeError(f"the scheme name {name!r} is taken: choose another")
        registered[key] = scheme
        return scheme

    return decorate


def describe(value: Any) -> str:
    """A dataclass's repr without the fields that are at their defaults."""
    shown = (f for f in fields(value) if f.init and (f.default is MISSING or getattr(value, f.name) != f.default))
    return f"{type(value).__name__}({', '.join(f'{f.name}={getattr(value, f.name)!r}' for f in shown)})"


def validate_fields(value: Any, **checks: Callable[[str, Any], Any]) -> None:
    """Replace fields of a frozen dataclass by their checked form. A field whose default is None may stay None."""
    for name, check in checks.items():
        found = getattr(value, name)
        if found is not None or value.__dataclass_fields__[name].default is not None:
            object.__setattr__(value, name, check(name, found))


def yarn_gain(factor: float, mscale: float = 1.0) -> float:
    """YaRN's attention temperature, 1 + 0.1 mscale ln(factor), and 1 for a factor up to 1."""
    return 1.0 + 0.1 * mscale * math.log(factor) if factor > 1 else 1.0


def _blend(ladder: Ladder, factor: float, keep: Floats | float) -> Floats:
    """Each frequency between itself (keep = 1) and its interpolated value (keep = 0)."""
    return ladder.inv_freq * (keep + (1 - keep) / factor)


def _per_pair(name: str, values: Sequence[float], ladder: Ladder) -> Floats:
    if len(values) != len(ladder.pair):
        raise RopeError(f"{name} has {len(values)} entries for {len(ladder.pair)} rotated pairs: give one per pair")
    return np.array(values, dtype=np.float64)


def _constants(name: str, values: Any, check: Callable[[str, Any], float]) -> tuple[float, ...]:
    """One number per pair. An array that is being learned is refused, as its copy would get no gradient."""
    torch, jax, mlx = map(sys.modules.get, ("torch", "jax", "mlx.core"))
    if (
        (torch and getattr(values, "requires_grad", False) and torch.is_grad_enabled())
        or (jax and isinstance(values, jax.core.Tracer))
        or (mlx and isinstance(values, mlx.array))  # MLX does not say whether it is tracing one
    ):
        raise RopeError(
            f"a scheme copies {name} as constants, so no gradient would reach that array: learn frequencies with "
            "rw.rotate(x, angles=positions[:, None] * inv_freq, layout=...), or pass its tolist() to freeze them"
        )
    if type(values) is tuple and set(map(type, values)) == {float} and min(values) > 0 and sum(values) < math.inf:
        return values  # already checked, as when a rope is built again for each layer or length
    return each(name, values, check)


_positives = partial(_constants, check=positive)


class _Builtin(Scaling):
    __repr__ = describe


@dataclass(frozen=True, repr=False)
class Linear(_Builtin):
    """Position interpolation (arXiv 2306.15595): every frequency is divided by `factor`."""

    factor: float

    def __post_init__(self) -> None:
        validate_fields(self, factor=positive)

    def stretch(self, ladder: Ladder) -> tuple[Floats, float]:
        return ladder.inv_freq / self.factor, 1.0


@dataclass(frozen=True, repr=False)
class NTK(_Builtin):
    """NTK-aware scaling: the base grows by `alpha ** (d / (d - 2))`, so the slowest pair slows by `alpha`."""

    alpha: float

    def __post_init__(self) -> None:
        validate_fields(self, alpha=positive)

    def stretch(self, ladder: Ladder) -> tuple[Floats, float]:
        # At d = 2 the only pair has frequency 1 under any base.
        return ladder.inv_freq * self.alpha ** (-2 * ladder.pair / np.maximum(ladder.width - 2, 1)), 1.0


@dataclass(frozen=True, repr=False)
class YaRN(_Builtin):
    """YaRN (arXiv 2309.00071): fast pairs are kept, slow ones interpolated, and a ramp blends those between.

    A pair is kept if it turns more than `beta_fast` times in `original_length` positions, and interpolated if
    fewer than `beta_slow` times. `truncate` rounds those bounds outwards to whole pairs; `ramp=(low, high)` gives
    them directly. Unless given, the amplitude is `yarn_gain(factor, mscale) / yarn_gain(factor, mscale_all_dim)`.

    >>> YaRN(factor=4, original_length=32768)
    YaRN(factor=4.0, original_length=32768)
    """

    factor: float
    original_length: int | None = None
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    extrapolation_factor: float = 1.0
    ramp: tuple[float, float] | None = None
    amplitude: float | None = None
    mscale: float = 1.0
    mscale_all_dim: float = 0.0

    def __post_init__(self) -> None:
        validate_fields(self, factor=positive, original_length=integer, amplitude=positive)
        validate_fields(self, mscale=non_negative, mscale_all_dim=non_negative)
        _validate_ramp(self)
        if self.original_length is None and self.ramp is None:
            raise RopeError("YaRN needs original_length (the trained context length), or ramp=(low, high)")

    def bounds(self, ladder: Ladder) -> tuple[Floats, Floats]:
        """The pair indices at which the ramp starts and ends, each `[pairs]`."""
        if self.ramp is not None:
            low, high = (np.full_like(ladder.width, bound) for bound in self.ramp)
        else:
            assert self.original_length is not None
            if ladder.base <= 1:
                raise RopeError(f"YaRN needs a base above 1 to place its ramp, got base={ladder.base}")
            low, high = (
                ladder.width * np.log(self.original_length / (2 * math.pi * turns)) / (2 * math.log(ladder.base))
                for turns in (self.beta_fast, self.beta_slow)
            )
            if self.truncate:
                low, high = np.floor(low), np.ceil(high)
            # The released code clamps to d - 1 rather than to the last pair, and checkpoints were trained so.
            low, high = np.maximum(low, 0), np.minimum(high, ladder.width - 1)
        return low, np.where(low == high, high + 0.001, high)

    def stretch(self, ladder: Ladder) -> tuple[Floats, float]:
        low, high = self.bounds(ladder)
        keep = self.extrapolation_factor * (1 - ((ladder.pair - low) / (high - low)).clip(0, 1))
        gain = yarn_gain(self.factor, self.mscale) / yarn_gain(self.factor, self.mscale_all_dim)
        return _blend(ladder, self.factor, keep), self.amplitude or gain


def _validate_ramp(scheme: "YaRN | DynamicYaRN") -> None:
    validate_fields(scheme, beta_fast=positive, beta_slow=positive, truncate=flag, extrapolation_factor=non_negative)
    validate_fields(scheme, ramp=partial(each, check=finite))
    if scheme.beta_fast < scheme.beta_slow:
        raise RopeError(f"beta_fast={scheme.beta_fast} is below beta_slow={scheme.beta_slow}: swap them")
    if scheme.extrapolation_factor > 1:
        raise RopeError(f"extrapolation_factor must be between 0 and 1, got {scheme.extrapolation_factor}")
    if scheme.ramp is not None and (len(scheme.ramp) != 2 or scheme.ramp[0] > scheme.ramp[1]):
        raise RopeError(f"ramp must be (low, high) with low <= high, got {scheme.ramp}")


@dataclass(frozen=True, repr=False)
class Llama3(_Builtin):
    """Llama 3.1's scaling: a blend by the number of turns that a pair makes in `original_length` positions."""

    factor: float
    original_length: int
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0

    def __post_init__(self) -> None:
        validate_fields(self, factor=positive, original_length=integer)
        validate_fields(self, low_freq_factor=positive, high_freq_factor=positive)
        if self.low_freq_factor > self.high_freq_factor:
            raise RopeError(
                f"low_freq_factor={self.low_freq_factor} is above high_freq_factor={self.high_freq_factor}: swap them"
            )

    def stretch(self, ladder: Ladder) -> tuple[Floats, float]:
        turns = self.original_length * ladder.inv_freq / (2 * math.pi)
        low, high = self.low_freq_factor, self.high_freq_factor
        keep = ((turns - low) / (high - low)).clip(0, 1) if high > low else (turns >= low).astype(np.float64)
        return _blend(ladder, self.factor, keep), 1.0


@dataclass(frozen=True, repr=False)
class Proportional(_Builtin):
    """Only the fastest `fraction` of the pairs turn. Unlike with `rotary_dim`, pairs still span the whole head."""

    fraction: float
    factor: float = 1.0

    def __post_init__(self) -> None:
        validate_fields(self, fraction=non_negative, factor=positive)
        if self.fraction > 1:
            raise RopeError(f"fraction must be between 0 and 1, got {self.fraction}")

    def stretch(self, ladder: Ladder) -> tuple[Floats, float]:
        turning = ladder.pair < np.floor(self.fraction * ladder.width / 2)
        return np.where(turning, ladder.inv_freq / self.factor, 0.0), 1.0


@dataclass(frozen=True, repr=False)
class Custom(_Builtin):
    """Frequencies given outright, in radians per position, one for each pair. The base is not used."""

    inv_freq: Sequence[float]
    amplitude: float = 1.0

    def __post_init__(self) -> None:
        validate_fields(self, inv_freq=partial(_constants, check=finite), amplitude=positive)

    def stretch(self, ladder: Ladder) -> tuple[Floats, float]:
        return _per_pair("inv_freq", self.inv_freq, ladder), self.amplitude


@dataclass(frozen=True, repr=False)
class PerPair(_Builtin):
    """Each frequency divided by its own factor: LongRoPE at a fixed length."""

    factors: Sequence[float]
    amplitude: float = 1.0

    def __post_init__(self) -> None:
        validate_fields(self, factors=_positives, amplitude=positive)

    def stretch(self, ladder: Ladder) -> tuple[Floats, float]:
        return ladder.inv_freq / _per_pair("the factor list", self.factors, ladder), self.amplitude


@dataclass(frozen=True, repr=False)
class RIFLEx(_Builtin):
    """RIFLEx (arXiv 2502.15894): pair number `k`, counted from 1, slows to 0.9 of a turn in `length` positions.

    It is meant for a video's time axis, inside `PerAxis`, with `length` in latent frames. A slower pair is kept.
    """

    k: int
    length: int

    def __post_init__(self) -> None:
        validate_fields(self, k=integer, length=integer)

    def stretch(self, ladder: Ladder) -> tuple[Floats, float]:
        if ladder.axis is not None and ladder.axis.any():
            raise RopeError("RIFLEx is for the time axis alone: use PerAxis([RIFLEx(...), None, None])")
        if self.k > len(ladder.pair):
            raise RopeError(f"RIFLEx has k={self.k}, but its axis has only {len(ladder.pair)} pairs")
        inv_freq = ladder.inv_freq.copy()
        inv_freq[self.k - 1] = min(inv_freq[self.k - 1], 0.9 * 2 * math.pi / self.length)
        return inv_freq, 1.0


@dataclass(frozen=True, repr=False)
class PerAxis(_Builtin):
    """A scheme for each position axis, or None to leave that axis alone.

    A rope has one amplitude, so if the schemes' amplitudes differ, `amplitude` must say which holds.

    >>> PerAxis([Linear(2), None, None])
    PerAxis(schemes=(Linear(factor=2.0), None, None))
    """

    schemes: Sequence[Scaling | None]
    amplitude: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.schemes, list | tuple):
            raise TypeError(f"PerAxis takes a list with one scheme or None per axis, got {type(self.schemes).__name__}")
        validate_fields(self, schemes=partial(each, check=_axis_scheme), amplitude=positive)

    def stretch(self, ladder: Ladder) -> tuple[Floats, float]:
        count = 0 if ladder.axis is None else int(ladder.axis.max()) + 1
        if len(self.schemes) != count or not count:
            raise RopeError(f"PerAxis has {len(self.schemes)} schemes, but the rope has {count} position axes")
        inv_freq, amplitudes = ladder.inv_freq.copy(), set()
        for axis, scheme in enumerate(self.schemes):
            own, amplitude = ladder.axis == axis, 1.0
            if scheme is not None:
                arrays = {name: getattr(ladder, name)[own] for name in ("pair", "width", "inv_freq")}
                inv_freq[own], amplitude = scheme.stretch(replace(ladder, axis=None, **arrays))
            amplitudes.add(amplitude)
        if self.amplitude is None and len(amplitudes) > 1:
            raise RopeError(
                f"the axes' schemes have the amplitudes {sorted(amplitudes)}, and a rope has only one: "
                "choose it with PerAxis(..., amplitude=)"
            )
        return inv_freq, self.amplitude or amplitudes.pop()


def _axis_scheme(name: str, scheme: Any) -> Scaling | None:
    if scheme is not None and not isinstance(scheme, Scaling):
        raise TypeError(f"{name} must be a scheme or None, got {type(scheme).__name__}")
    if scheme is not None and scheme.depends_on_length:
        raise RopeError(f"{name} depends on length, and each axis has its own: give that scheme's at_length(n)")
    return scheme


@dataclass(frozen=True, repr=False)
class DynamicNTK(_Builtin):
    """NTK scaling whose `alpha` grows once the sequence passes `original_length`. Depends on length.

    With `stepped`, the length is first rounded up to `original_length` times a power of two, as in the first Qwen.
    """

    factor: float
    original_length: int
    stepped: bool = False

    def __post_init__(self) -> None:
        validate_fields(self, factor=positive, original_length=integer, stepped=flag)

    def at_length(self, length: int) -> NTK | None:
        if self.stepped:
            length = self.original_length << (max(length - 1, 0) // self.original_length).bit_length()
        excess = length / self.original_length - 1
        return NTK(1 + self.factor * excess) if excess > 0 else None


@dataclass(frozen=True, repr=False)
class DynamicYaRN(_Builtin):
    """YaRN with the factor `max(1, length / original_length)`. Depends on length."""

    original_length: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    extrapolation_factor: float = 1.0
    ramp: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        validate_fields(self, original_length=integer)
        _validate_ramp(self)

    def at_length(self, length: int) -> YaRN | None:
        return YaRN(length / self.original_length, **vars(self)) if length > self.original_length else None


@dataclass(frozen=True, repr=False)
class LongRoPE(_Builtin):
    """LongRoPE (arXiv 2402.13753): a divisor for each pair, from `long_factor` past `original_length`.

    Depends on length. Unless given, both amplitudes are `sqrt(1 + ln(s) / ln(original_length))`, where `s` is
    `max_length / original_length`.
    """

    short_factor: Sequence[float]
    long_factor: Sequence[float]
    original_length: int
    max_length: int
    short_amplitude: float | None = None
    long_amplitude: float | None = None

    def __post_init__(self) -> None:
        validate_fields(self, short_factor=_positives, long_factor=_positives, max_length=integer)
        validate_fields(self, original_length=partial(integer, minimum=2))
        validate_fields(self, short_amplitude=positive, long_amplitude=positive)
        if len(self.short_factor) != len(self.long_factor):
            raise RopeError(
                f"short_factor has {len(self.short_factor)} entries and long_factor {len(self.long_factor)}: "
                "give one of each per rotated pair"
            )
        # Built once: a decode loop asks for one of these at every token.
        default = math.sqrt(1 + math.log(max(1, self.max_length / self.original_length), self.original_length))
        vars(self)["_short"] = PerPair(self.short_factor, self.short_amplitude or default)
        vars(self)["_long"] = PerPair(self.long_factor, self.long_amplitude or default)

    def at_length(self, length: int) -> PerPair:
        fixed: PerPair = vars(self)["_long" if length > self.original_length else "_short"]
        return fixed
