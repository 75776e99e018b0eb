"""Recover what a black-box rotation does, from its outputs alone."""

from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ropewalk.checking.blackbox import BlackBox, Framework, Rotation
from ropewalk.checking.result import Fault
from ropewalk.errors import RopeError, integer
from ropewalk.rope import Pairing, Rope
from ropewalk.scaling import Custom, Floats

Ints: TypeAlias = NDArray[np.int64]
Turns: TypeAlias = NDArray[np.complex128]

FLOAT32_NOISE = 2.0**-21
"""The error allowed in a float32 cos or sin: a few units in the last place, as fast approximations have."""

_HEADS_PER_CALL = 256


class NotARotation(RopeError):
    """The function does something that no `Rope` describes. The arguments are those of a `Fault`."""

    def __str__(self) -> str:
        return str(Fault(*self.args))


@dataclass(frozen=True, eq=False)
class ChannelMap:
    """Which channels a function mixes, and where it puts them. Channels are numbered as in its input."""

    order: Ints
    """`[head_dim]`: input channel c comes out at `order[c]`, so `output[..., order]` undoes any reordering."""
    pairs: Ints
    """`[pairs, 2]`: the channels of each pair, lower first. A half-paired slice includes those of frequency 0."""
    pairing: Pairing | None
    """None if the pairs follow neither rule, or if nothing turns."""

    @property
    def rotary_start(self) -> int:
        """The first rotated channel."""
        return int(self.pairs.min()) if self.pairs.size else 0

    @property
    def rotary_dim(self) -> int:
        """How many channels rotate."""
        return self.pairs.size

    @property
    def reordered(self) -> bool:
        """Whether the output's channels are in another order than the input's."""
        return bool((self.order != np.arange(len(self.order))).any())


@dataclass(frozen=True, eq=False)
class Probe(ChannelMap):
    """The measured channel pairs, frequencies and amplitude of a function."""

    velocity: Floats
    """`[pairs]`: signed radians per position, from -pi to pi."""
    uncertainty: Floats
    """`[pairs]`: how far the rounding of the function's output may have moved each `velocity`."""
    amplitude: float
    gains: Floats
    """`[head_dim]`: what each channel is multiplied by at position 0."""
    noise: float
    """The relative rounding error of the function's cos and sin."""
    length: int
    """Positions below this were probed: the length asked for, or less if the function fails from here on."""
    raised: Exception | None
    """What the function raised at position `length`. None if it gave NaN there, or never failed."""
    box: BlackBox = field(repr=False)

    @property
    def reverse(self) -> bool:
        """Whether most pairs turn backwards."""
        return bool(np.sign(self.velocity).sum() < 0)

    @property
    def inv_freq(self) -> Floats:
        """`[pairs]`, in the sense of `Rope.inv_freq`: `reverse` does not change the sign."""
        return -self.velocity if self.reverse else self.velocity

    def turns(self, positions: ArrayLike) -> Turns:
        """`amplitude * exp(i * angle)` as the function applies it at `[tokens]` positions, `[tokens, pairs]`."""
        return _measure(self.box, self, positions, self.length)[0]

    def to_rope(self) -> Rope:
        """A `Rope` with the measured frequencies. It leaves the channels in their input order."""
        if self.pairing is None:
            raise RopeError("the function pairs channels neither by halves nor as neighbours, so no Rope describes it")
        return Rope(
            len(self.order), scaling=Custom(self.inv_freq.tolist(), self.amplitude), rotary_dim=self.rotary_dim,
            rotary_start=self.rotary_start, pairing=self.pairing, reverse=self.reverse,
        )  # fmt: skip


def probe(fn: Rotation, head_dim: int, *, length: int = 256, framework: Framework = "numpy", axes: int = 0) -> Probe:
    """Measure `fn(x, positions)`, which rotates float32 `[tokens, heads, head_dim]` at `[tokens]` integer positions.

    `fn` must take any number of tokens and heads. No position reaches `length`, and each call that measures an angle
    includes `length - 1`, so a function that infers the sequence length sees `length`. The `uncertainty` of each
    frequency falls with `length`. Raises `NotARotation` if `fn` is not a rotation of channel pairs. With `axes`,
    it gets that many equal rows of positions.

    >>> found = probe(lambda x, p: Rope(8, rotary_dim=4)(x, positions=p, layout="thd"), head_dim=8)
    >>> found.pairing, found.rotary_dim, found.inv_freq.round(6).tolist()
    ('half', 4, [1.0, 0.01])
    """
    box = BlackBox(fn, integer("head_dim", head_dim), framework, axes)
    length, raised = box.usable_length(integer("length", length, minimum=2))
    if length == 0:
        raise NotARotation("not finite", "the output holds NaN or infinity from the first tokens on")
    channel_map = _map_channels(box, length)
    doublings = 2 ** np.arange((length - 1).bit_length())
    turns, gains, noise = _measure(box, channel_map, [0, *doublings], length)
    velocity, uncertainty = _velocities(np.angle(turns[1:]), noise)
    amplitude = float(np.median(gains[channel_map.pairs] if channel_map.pairs.size else gains))
    return Probe(
        **vars(channel_map), velocity=velocity, uncertainty=uncertainty, amplitude=amplitude, gains=gains, noise=noise,
        length=length, raised=raised, box=box,
    )  # fmt: skip


def pairs_of(pairing: Pairing, rotary_start: int, rotary_dim: int) -> Ints:
    """The channels of each pair in a slice, `[pairs, 2]`."""
    channels = np.arange(rotary_start, rotary_start + rotary_dim)
    return channels.reshape(2, -1).T if pairing == "half" else channels.reshape(-1, 2)


def wrap(angles: Floats) -> Floats:
    """Angles reduced to [-pi, pi]. Small ones keep every digit."""
    reduced: Floats = angles - 2 * np.pi * np.round(angles / (2 * np.pi))
    return reduced


def half_precision_step(values: Floats, slack: Floats | float = 0.0) -> float | None:
    """The relative rounding error of bfloat16 or float16, if all `values` are within `slack` of such numbers."""
    mantissa, exponent = np.frexp(values)
    for bits in (8, 11):
        if (np.abs(np.ldexp(np.round(np.ldexp(mantissa, bits)), exponent - bits) - values) <= slack).all():
            return 2.0**-bits
    return None


def _map_channels(box: BlackBox, length: int) -> ChannelMap:
    """Give each head a one-hot input. Zeros stay exact in any arithmetic, so even the slowest turn shows."""
    channels = np.arange(box.head_dim)
    order, partner = np.empty_like(channels), np.empty_like(channels)
    # The second position is for float16, in which a slow pair's first step underflows.
    positions = sorted({0, 1, min(length - 1, 255)})
    if np.ptp(box(np.ones((3, box.head_dim)), positions), axis=1).max() > 1e-2:
        raise NotARotation("not a rotation", "equal heads come out unequal, as when heads are taken for tokens")
    sine = np.empty((len(positions) - 1, box.head_dim))
    for start in range(0, box.head_dim, _HEADS_PER_CALL):
        sent = channels[start : start + _HEADS_PER_CALL]
        heads = np.arange(len(sent))
        response = _finite(box((sent[:, None] == channels).astype(np.float64), positions))
        order[sent] = _destinations(response[0], sent)
        response[:, heads, order[sent]] = 0
        partner[sent] = np.abs(response[1:]).max(axis=0).argmax(axis=-1)
        sine[:, sent] = response[1:, heads, partner[sent]]
    if len(set(order)) < len(order):
        raise NotARotation("not a rotation", "several input channels come out in the same place")
    partner = np.where(sine.any(axis=0), np.argsort(order)[partner], channels)
    _require_opposite_sines(partner, sine)
    pairs = np.stack([channels, partner], axis=1)[channels < partner]
    return ChannelMap(order, *_enclosing_slice(pairs, box.head_dim))


def _destinations(at_zero: Floats, sent: Ints) -> Ints:
    """Where each channel lands at position 0, from the `[sent, head_dim]` response."""
    size = np.abs(at_zero)
    spread = (size > 1e-5 * size.max(axis=-1, keepdims=True)).sum(axis=-1)
    if not spread.all():
        raise NotARotation("not a rotation", f"channel {sent[spread.argmin()]} is lost: nothing of it comes out")
    if spread.max() == 2:
        raise NotARotation("positions shifted", "position 0 is already turned, as when counting starts from 1")
    if spread.max() > 2:
        raise NotARotation("not a rotation", f"channel {sent[spread.argmax()]} is spread over {spread.max()} channels")
    if (negated := at_zero.sum(axis=-1) < 0).any():
        raise NotARotation("not a rotation", f"channel {sent[negated.argmax()]} is negated where no turn is due")
    destinations: Ints = size.argmax(axis=-1)
    return destinations


def _require_opposite_sines(partner: Ints, sine: Floats) -> None:
    """A rotation sends +sin from one channel of a pair to the other, and -sin back."""
    back = sine[:, partner]
    if (unpaired := partner[partner] != np.arange(len(partner))).any():
        channel = unpaired.argmax()
        raise NotARotation(
            "pairing", f"channel {channel} feeds channel {partner[channel]}, which does not feed it back"
        )
    if (uneven := ~np.isclose(np.abs(sine), np.abs(back), rtol=0.02, atol=1e-6).all(axis=0)).any():
        channel = uneven.argmax()
        raise NotARotation(
            "pairing",
            f"channels {channel} and {partner[channel]} are mixed but get different angles, "
            "as when cos and sin are laid out for halves and the channels for neighbours, or the reverse",
        )
    if (alike := (sine * back > 0).any(axis=0)).any():
        channel = alike.argmax()
        raise NotARotation(
            "direction", f"channels {channel} and {partner[channel]} turn against each other: a minus sign is lost"
        )


def _enclosing_slice(turning: Ints, head_dim: int) -> tuple[Ints, Pairing | None]:
    """The slice that holds the turning pairs, and its pairing."""
    if not turning.size:
        return turning, None
    start, gap = int(turning[0, 0]), int(turning[0, 1] - turning[0, 0])
    pairing: Pairing = "interleaved" if gap == 1 else "half"
    width = 2 * (gap if gap > 1 else (int(turning.max()) - start + 1) // 2)
    pairs = pairs_of(pairing, min(start, head_dim - width), width)
    fits = width <= head_dim and set(map(tuple, turning)) <= set(map(tuple, pairs))
    return (pairs, pairing) if fits else (turning, None)


def _measure(box: BlackBox, channel_map: ChannelMap, positions: ArrayLike, length: int) -> tuple[Turns, Floats, float]:
    """Turns `[tokens, pairs]`, gains `[head_dim]` and the noise. Raises unless they also explain random input."""
    first, second = channel_map.pairs.T
    heads = np.random.default_rng(0).uniform(-1, 1, (3, box.head_dim)).astype(np.float32).astype(np.float64)
    heads[0] = 1
    heads[0, second] = 0
    distinct, index = np.unique(np.append(positions, [0, length - 1]), return_inverse=True)
    output = _finite(box(heads, distinct))[..., channel_map.order]
    turns = output[:, 0, first] + 1j * output[:, 0, second]
    gains = output[0, 0].copy()
    gains[second] = gains[first]
    noise = half_precision_step(output[:, 0]) or FLOAT32_NOISE

    expected = np.tile(heads * gains, (len(distinct), 1, 1))
    turned = (heads[:, first] + 1j * heads[:, second]) * turns[:, None]
    expected[..., first], expected[..., second] = turned.real, turned.imag
    if (np.abs(output - expected) > 16 * noise * gains).any():
        raise NotARotation("not a rotation", "the turn depends on the head or on the values, or mixes further channels")
    if (np.abs(np.abs(turns) - gains[first]) > max(4 * noise, 1e-4) * gains[first]).any():
        raise NotARotation("not a rotation", "the length of a pair changes from token to token")
    return turns[index[:-2]], gains, noise


def _velocities(angles: Floats, noise: float) -> tuple[Floats, Floats]:
    """Each pair's speed and its uncertainty, from its angles at positions 1, 2, 4, ..., `[doublings, pairs]`.

    Powers of two are exact in every float type, and so are their products with a frequency. Each doubling halves
    the error, until one disagrees with the last: there the function has stopped following its positions.
    """

    def error(angle: Floats) -> Floats:
        # The floor is for fixed-point angles, fast sines and float16, whose errors do not shrink with the angle.
        return 2 * noise * np.minimum(np.abs(angle), 1) + FLOAT32_NOISE

    total, position = angles[0], 1
    for angle in angles[1:]:
        residual = wrap(angle - 2 * total)
        if (np.abs(residual) > 3 * error(2 * total)).any():
            break
        total, position = 2 * total + residual, 2 * position
    return total / position, error(total) / position


def _finite(output: Floats) -> Floats:
    if not np.isfinite(output).all():
        raise NotARotation("not finite", "the output holds NaN or infinity for some tokens")
    return output
