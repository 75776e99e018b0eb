"""Find the fewest mistakes (base, factor, ramp, precision) that explain measured frequencies."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ropewalk.checking.probe import half_precision_step
from ropewalk.checking.result import Fault
from ropewalk.errors import RopeError
from ropewalk.rope import Rope
from ropewalk.scaling import NTK, Custom, Floats, Linear, PerPair, YaRN

FLOAT32_FORMULA = 3e-5
"""The relative error allowed in a frequency: float32 `pow`, or a running product over hundreds of pairs."""


@dataclass(frozen=True)
class MeasuredFrequencies:
    """Measured frequencies, and how far off each may be. Both are `[pairs]`."""

    inv_freq: Floats
    tolerance: Floats

    def fits(self, rope: Rope) -> bool:
        """Whether these are the frequencies of `rope`."""
        return bool((np.abs(np.abs(rope.inv_freq) - self.inv_freq) <= self.tolerance).all())


def explain(rope: Rope, inv_freq: Floats, uncertainty: Floats) -> tuple[list[Fault], Rope | None]:
    """The faults that turn `rope`'s frequencies into the measured `[pairs]`, and `rope` with those faults, if known."""
    measured = MeasuredFrequencies(inv_freq, FLOAT32_FORMULA * inv_freq + uncertainty)
    if (actual := _simplest_fit(rope, measured)) is not None:
        return _changes(rope, actual), actual
    # The absolute term is for float16, whose smallest numbers are multiples of 2 ** -24.
    step = half_precision_step(inv_freq, uncertainty + 1e-6 * inv_freq)
    if step and (
        actual := _simplest_fit(rope, MeasuredFrequencies(inv_freq, measured.tolerance + step * inv_freq + 2.0**-25))
    ):
        name = "bfloat16" if step == 2.0**-8 else "float16"
        return [*_changes(rope, actual), Fault("frequencies in low precision", f"they were cast to {name}")], actual
    return [_unexplained(rope, measured)], None


def _simplest_fit(rope: Rope, measured: MeasuredFrequencies) -> Rope | None:
    """The first variant that fits, with no value changed, then one, then two."""
    variants = [rope]
    if isinstance(rope.scaling, YaRN):
        variants.append(_with_scheme(rope, truncate=not rope.scaling.truncate))
    unscaled = replace(rope, scaling=None)
    for variant in [*variants, unscaled]:
        if measured.fits(variant):
            return variant
    for searches in (
        [(rope, ("base",)), (rope, ("factor",))],
        [(unscaled, ("base",)), *((variant, (free,)) for variant in variants[1:] for free in ("base", "factor"))],
        [(variant, ("base", "factor")) for variant in variants],
    ):
        # Under NTK another base and another factor are the same thing. People choose round numbers.
        if fits := [fit for variant, free in searches for fit in _fit(variant, free, measured)]:
            return min(fits, key=lambda fit: fit[0])[1]
    return None


def _factor_name(rope: Rope) -> str:
    return "alpha" if isinstance(rope.scaling, NTK) else "factor"


def _factor(rope: Rope) -> float | None:
    return getattr(rope.scaling or Linear(1), _factor_name(rope), None)


def _with_scheme(rope: Rope, **fields: Any) -> Rope:
    scheme: Any = rope.scaling or Linear(1)
    return replace(rope, scaling=replace(scheme, **fields))


def _with(rope: Rope, base: float | None = None, factor: float | None = None) -> Rope:
    rebased = replace(rope, base=base or rope.base)
    return rebased if factor is None else _with_scheme(rebased, **{_factor_name(rope): factor})


def _fit(rope: Rope, free: tuple[str, ...], measured: MeasuredFrequencies) -> Iterator[tuple[int, Rope]]:
    """Variants of `rope` in the `free` values that fit, each with the number of digits that its values need."""
    factor, inv_freq = _factor(rope), measured.inv_freq
    turning = inv_freq > 0
    if not turning.any() or ("factor" in free and factor is None):
        return
    # A rounded ramp jumps as the base moves, so the search also starts from the base that the fastest pairs suggest.
    bases = [rope.base]
    if "base" in free and len(inv_freq) > 1 and turning[:2].all():
        bases.append(_ladder_base(rope, inv_freq))

    def build(values: Floats) -> Rope:
        return _with(rope, **dict(zip(free, values.tolist(), strict=True)))

    def residuals(logs: Floats) -> Floats:
        ratio = build(np.exp(logs)).inv_freq[turning] / inv_freq[turning]
        weighted: Floats = np.log(ratio) * inv_freq[turning] / measured.tolerance[turning]
        return weighted

    for base in bases:
        logs = np.log([base if name == "base" else factor or 1.0 for name in free])
        try:
            with np.errstate(all="raise", under="ignore"):
                # The last value settles first, so that a far-off factor does not drag the base across a jump.
                logs = _gauss_newton(
                    residuals, _gauss_newton(residuals, logs, np.eye(len(free))[-1:]), np.eye(len(free))
                )
            for digits in range(1, 9):
                if measured.fits(rounded := build(np.array([float(f"{value:.{digits}g}") for value in np.exp(logs)]))):
                    yield digits, rounded
                    break
        except (RopeError, FloatingPointError, TypeError):
            continue  # the search left the values that the scheme accepts


def _gauss_newton(residuals: Callable[[Floats], Floats], point: Floats, directions: Floats) -> Floats:
    """Gauss-Newton along `directions`, `[count, len(point)]`. In logarithms the problem is nearly linear."""
    for _ in range(12):
        here = residuals(point)
        slopes = np.stack([(residuals(point + 1e-7 * direction) - here) / 1e-7 for direction in directions], axis=1)
        step = np.linalg.lstsq(slopes, here, rcond=1e-6)[0] @ directions
        point = point - step
        if np.abs(step).max() < 1e-9:
            break
    return point


def _ladder_base(rope: Rope, inv_freq: Floats) -> float:
    exponent = rope.ladder.width[0] / 2 * np.log(inv_freq[0] / inv_freq[1])
    return float(np.exp(np.clip(exponent, -50, 50)))


def _changes(rope: Rope, actual: Rope) -> list[Fault]:
    faults = []
    if actual.base != rope.base:
        faults.append(Fault("base", f"it is {actual.base:.8g}, and should be {rope.base:.8g}"))
    if actual.scaling is None and rope.scaling is not None:
        return [*faults, Fault("scaling missing", f"the frequencies are plain, without {type(rope.scaling).__name__}")]
    if _factor(actual) != _factor(rope):
        detail = f"it is {_factor(actual):.8g}, and should be {_factor(rope):.8g}"
        faults.append(Fault("scaling with another factor", detail))
    if isinstance(rope.scaling, YaRN) and isinstance(actual.scaling, YaRN):
        found, wanted = (
            [bound[0] for bound in scheme.bounds(rope.ladder)] for scheme in (actual.scaling, rope.scaling)
        )
        if actual.scaling.truncate != rope.scaling.truncate:
            detail = "it runs from pair {:.4g} to {:.4g}, and should run from {:.4g} to {:.4g}".format(*found, *wanted)
            faults.append(Fault("ramp rounded" if actual.scaling.truncate else "ramp not rounded", detail))
    return faults


def _unexplained(rope: Rope, measured: MeasuredFrequencies) -> Fault:
    wanted, found = np.abs(rope.inv_freq), measured.inv_freq
    off = np.flatnonzero(np.abs(wanted - found) > measured.tolerance)
    worst = off[(np.abs(wanted - found)[off] / np.maximum(wanted, found)[off]).argmax()]
    return Fault(
        "scaling with another factor" if isinstance(rope.scaling, PerPair | Custom) else "scaling of another shape",
        f"{len(off)} frequencies from pair {off[0]} to {off[-1]} are off; pair {worst} turns {found[worst]:.6g} "
        f"radians per token, and should turn {wanted[worst]:.6g}",
    )
