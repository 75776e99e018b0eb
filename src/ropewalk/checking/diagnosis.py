"""`check`: name what is wrong with someone's implementation of a `Rope`."""

from dataclasses import replace

import numpy as np

from ropewalk.checking.axes import axis_faults, followed_axes, with_found_widths
from ropewalk.checking.blackbox import Framework, Rotation
from ropewalk.checking.frequencies import FLOAT32_FORMULA, explain
from ropewalk.checking.positions import position_faults, sample_positions
from ropewalk.checking.probe import Ints, NotARotation, Probe, pairs_of, probe, wrap
from ropewalk.checking.result import CheckResult, Fault
from ropewalk.errors import RopeError, flag, integer
from ropewalk.rope import Pairing, Rope
from ropewalk.scaling import Floats, Linear, Proportional

DEFAULT_LENGTH = 2**18
MAX_LENGTH = 2**24
"""Past this, float32 cannot hold a position, so no ordinary implementation could pass."""
SHORTEST_TABLE = 512
"""A function that raises sooner is taken to be broken, rather than to have reached the end of its table."""


def check(
    fn: Rotation, rope: Rope, *, framework: Framework = "numpy", length: int | None = None, axes: bool = False
) -> CheckResult:
    """Find out, by calling it, whether `fn` rotates as `rope` does, and if not what it gets wrong.

    Float32 angles pass, and so does a fixed reordering of the output's channels, which leaves scores unchanged.

    Args:
        fn: `fn(x, positions)` on float32 `[tokens, heads, head_dim]` and `[tokens]` integers, for any number of
            tokens and heads. It returns anything array-like of the same shape, and may write to its arguments.
        rope: what it should do. If that depends on length, `fn` must take the length as its largest position plus 1.
        framework: whose arrays `fn` gets: "numpy", "torch", "jax" or "mlx".
        length: `fn` must be right at all positions below this. By default 262144, or the length that `rope` is
            scaled to if greater; a `fn` that raises past a table of at least 512 is then checked up to there.
        axes: give `fn` positions of shape `[axes, tokens]`, and check which axis each pair follows.

    >>> rope = Rope(head_dim=64, base=500000)
    >>> check(lambda x, positions: Rope(head_dim=64)(x, positions=positions, layout="thd"), rope)
    base: it is 10000, and should be 500000
    """
    if not isinstance(rope, Rope):
        raise TypeError(f"rope must be a Rope, got {type(rope).__name__}")
    if length is not None and integer("length", length, minimum=2) > MAX_LENGTH:
        raise RopeError(f"length={length} is past the limit of {MAX_LENGTH}, where float32 stops holding positions")
    if flag("axes", axes) and rope.axis_of_pair is None:
        raise RopeError("axes=True needs a rope with axes, as from rw.mrope or rw.axial")
    count = max(rope.axis_of_pair or [0]) + 1 if axes else 0
    results = []
    for tokens in _lengths(rope, length):
        try:
            found = probe(fn, rope.head_dim, length=tokens, framework=framework, axes=count)
            result = _diagnose(found, rope.at_length(found.length), tokens, must_reach=length is not None)
        except NotARotation as error:
            return CheckResult((Fault(*error.args),))
        results.append(result)
    # The longest faulty length shows the fault most plainly.
    result = next((result for result in reversed(results) if not result.ok), results[-1])
    if rope.depends_on_length and not result.ok:
        return replace(result, notes=(*result.notes, f"found in a sequence of {result.length} tokens"))
    return result


def _lengths(rope: Rope, length: int | None) -> list[int]:
    """The sequence lengths to try, ascending, as some implementations only ever grow their frequencies."""
    original = getattr(rope.scaling, "original_length", None)
    if length is None:
        scaled = getattr(rope.scaling, "max_length", None) or (original or 0) * getattr(rope.scaling, "factor", 1)
        length = int(min(max(DEFAULT_LENGTH, scaled), MAX_LENGTH))
    if not rope.depends_on_length:
        return [length]
    steps = (original, original + 1) if original else (2**6, 2**10, 2**14)
    return [*(step for step in steps if 2 <= step < length), length]


def _diagnose(found: Probe, rope: Rope, asked: int, must_reach: bool) -> CheckResult:
    found = _resolve_ambiguities(found, rope)
    faults, expected = [], rope
    if found.box.axes and found.pairs.size:
        followed = followed_axes(found)
        faults, expected = axis_faults(followed, rope), with_found_widths(followed, rope)
    scale = _position_scale(found, expected)
    if scale != 1:
        faults.append(Fault("positions scaled", f"each is multiplied by {scale:.6g}"))
    unscaled = replace(found, velocity=_velocity(expected)) if scale != 1 else found
    faults += _rotation_faults(unscaled, expected) + position_faults(found)
    notes = ["the output's channels are reordered, which is harmless if queries and keys agree"] * found.reordered
    if rope.axes is not None and not found.box.axes:
        notes.append("the axes were not checked: pass axes=True")
    if found.length < asked and found.raised is None:
        faults.append(Fault("not finite", f"the output holds NaN or infinity from token {found.length} on"))
    elif found.length < asked:
        detail = f"fn raises {type(found.raised).__name__} from token {found.length} on"
        if must_reach:
            faults.append(Fault("too short", detail))
        elif found.length < SHORTEST_TABLE:
            faults.append(Fault("too short", f"{detail}; if its table is meant to end there, pass length="))
        else:
            notes.append(detail)
    if not faults and (rope.softmax_scale_factor != 1 or rope.query_scaling):
        notes.append("the rope also has a softmax or query scale, which attention must apply: it was not checked")
    error = None if faults else _largest_error(found, rope)
    return CheckResult(tuple(faults), error, found.length, tuple(notes))


def _velocity(rope: Rope) -> Floats:
    return -rope.inv_freq if rope.reverse else rope.inv_freq


def _position_scale(found: Probe, rope: Rope) -> float:
    """What the function multiplies its positions by, if that explains its frequencies. Otherwise 1."""
    wanted = _velocity(rope)
    if len(wanted) != len(found.velocity) or (turning := wanted != 0).sum() < 3:
        return 1
    scale = float(np.median(found.velocity[turning] / wanted[turning]))
    # Where a scheme already divides every frequency, or could, a slower pace is named as its factor.
    uniform = isinstance(rope.scaling, Linear | Proportional | None)
    if scale <= 0 or abs(scale - 1) < 1e-2 or (uniform and scale <= getattr(rope.scaling, "factor", 1) * 1.01):
        return 1
    for rounded in (float(f"{scale:.{digits}g}") for digits in range(1, 8)):
        slack = FLOAT32_FORMULA * np.abs(rounded * wanted) + found.uncertainty
        if (np.abs(wrap(rounded * wanted - found.velocity)) <= slack).all():
            return rounded
    return 1


def _pairs(rope: Rope, pairing: Pairing | None = None) -> Ints:
    return pairs_of(pairing or rope.pairing, rope.rotary_start, rope.rotary_dim)


def _resized(values: Floats, size: int) -> Floats:
    """Cut to `size`, or padded with zeros."""
    return np.pad(values[:size], (0, max(0, size - len(values))))


def _resolve_ambiguities(found: Probe, rope: Rope) -> Probe:
    """Take from `rope` what probing cannot measure: pairs of frequency zero, and whole turns per position."""
    whole, turning = _pairs(rope, found.pairing if found.rotary_dim > 2 else None), rope.inv_freq != 0
    if np.array_equal(found.pairs[found.velocity != 0], whole[turning]):
        velocity, uncertainty = np.zeros((2, len(whole)))
        velocity[turning], uncertainty[turning] = np.stack([found.velocity, found.uncertainty])[:, found.velocity != 0]
        pairing = found.pairing if found.rotary_dim > 2 else rope.pairing
        found = replace(found, pairs=whole, pairing=pairing, velocity=velocity, uncertainty=uncertainty)
    wanted = _resized(_velocity(rope), len(found.velocity))
    extra_turns = np.where(np.abs(wanted) > np.pi, np.round((wanted - found.velocity) / (2 * np.pi)), 0)
    return replace(found, velocity=found.velocity + 2 * np.pi * extra_turns)


def _rotation_faults(found: Probe, rope: Rope) -> list[Fault]:
    if not found.pairs.size:
        return [Fault("no rotation", "every channel comes out unturned")]
    faults = []
    if found.pairing != rope.pairing and rope.rotary_dim > 2 and found.rotary_dim > 2:
        first, second = found.pairs[0]
        actual = found.pairing or "irregular"
        faults.append(Fault("pairing", f"it is {actual} (channel {first} with {second}), and should be {rope.pairing}"))

    if (found.rotary_start, found.rotary_dim) != (rope.rotary_start, rope.rotary_dim):
        faults.append(Fault("slice", f"channels {_span(found.pairs)} turn, and {_span(_pairs(rope))} should"))

    agreement = np.sign(found.velocity) * _resized(np.sign(_velocity(rope)), len(found.velocity))
    if backwards := int((agreement < 0).sum()):
        which = "every pair turns" if backwards == np.count_nonzero(agreement) else f"{backwards} of the pairs turn"
        faults.append(Fault("direction", f"{which} the wrong way"))

    frequency_faults, actual_rope = _frequency_faults(found, rope)
    return faults + frequency_faults + _amplitude_faults(found, rope, actual_rope)


def _span(channels: Ints) -> str:
    return f"{channels.min()} to {channels.max()}"


def _frequency_faults(found: Probe, rope: Rope) -> tuple[list[Fault], Rope | None]:
    speeds, pairs = np.abs(found.velocity), rope.rotary_dim // 2
    if len(speeds) == pairs:
        return explain(rope, _resized(speeds, pairs), _resized(found.uncertainty, pairs))
    # A slice of another width has either a ladder of its own or the start of the right one. Neither is a further fault.
    shared = min(len(speeds), pairs)
    if np.allclose(speeds[:shared], np.abs(rope.inv_freq[:shared]), rtol=1e-4, atol=found.uncertainty.max()):
        return [], rope
    try:
        resized = replace(rope, rotary_start=0, rotary_dim=found.rotary_dim, axes=None)
    except RopeError:
        return [], None  # a list of per-pair values says nothing about another width
    faults, actual = explain(resized, speeds, found.uncertainty)
    return (faults, actual) if actual else ([], None)


def _amplitude_faults(found: Probe, rope: Rope, actual: Rope | None) -> list[Fault]:
    def near(gains: Floats | float, value: float) -> bool:
        return bool(np.allclose(gains, value, rtol=max(2 * found.noise, 1e-5), atol=0))

    amplitude, wanted = found.amplitude, rope.amplitude
    detail = f"it is {amplitude:.6g}, and should be {wanted:.6g}"
    # An amplitude that follows from a wrong scheme is not a second mistake.
    if not near(amplitude, wanted) and not (actual and near(amplitude, actual.amplitude)):
        if near(amplitude, 1):
            return [Fault("amplitude missing", detail)]
        doubles = (wanted**2, (actual or rope).amplitude ** 2, 2 * wanted, wanted * rope.softmax_scale_factor**0.5)
        return [Fault("amplitude doubled" if any(near(amplitude, twice) for twice in doubles) else "amplitude", detail)]
    if not near(found.gains[found.pairs], amplitude):
        return [Fault("amplitude", "it differs from pair to pair")]
    # Within the rope's own slice a channel that does not turn is a fault already reported.
    outside = np.delete(found.gains, np.union1d(found.pairs, _pairs(rope)))
    if not near(outside, 1):
        return [Fault("amplitude", f"unturned channels are multiplied by {outside[np.abs(outside - 1).argmax()]:.6g}")]
    return []


def _largest_error(found: Probe, rope: Rope) -> float:
    positions = sample_positions(found.length)
    exact = rope.amplitude * np.exp(1j * positions[:, None] * _velocity(rope))
    return float(np.abs(found.turns(positions) - exact).max())
