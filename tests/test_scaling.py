"""`Rope` as a value, and each scheme's frequencies."""

import copy
import dataclasses
import math
import pickle

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal

import ropewalk as rw

QWEN = rw.Rope(128, 1e6, rw.YaRN(4, 32768))
OSS = rw.Rope(64, 150000, rw.YaRN(32, 4096, truncate=False))
PHI = rw.Rope(96, scaling=rw.LongRoPE([1] * 48, [4] * 48, 4096, 131072))
DYN = rw.Rope(128, scaling=rw.DynamicNTK(2, 2048))
ROPES = [
    *(rw.Rope(16, 5e5, scheme) for scheme in reference.SCHEMES.values()),
    PHI,
    PHI.at_length(5000),
    DYN,
    rw.Rope(8, scaling=rw.DynamicYaRN(64, ramp=[1, 2])),
    rw.Rope(4, scaling=rw.Custom(np.array([0.5, 0.25]), 2)),
    rw.Rope(24, rotary_dim=8, rotary_start=4, pairing="interleaved", axes=rw.mrope([2, 1, 1]), reverse=True),
    rw.Rope(24, rotary_start=16, axes=rw.axial([4, 4]), softmax_scale_factor=1.8, query_scaling=(0.1, 8192)),
]


def unit(rope, position):
    return rope(np.eye(rope.head_dim, dtype=np.float32)[:1, None], offset=position, layout="thd")[0, 0]


@pytest.mark.parametrize("rope", ROPES, ids=range(len(ROPES)))
def test_a_rope_is_a_value(rope):
    for twin in (eval(repr(rope), vars(rw)), pickle.loads(pickle.dumps(rope)), copy.deepcopy(rope)):
        assert twin == rope
        assert hash(twin) == hash(rope)
        assert_array_equal(twin.at_length(9999).inv_freq, rope.at_length(9999).inv_freq)
    assert ROPES.count(rope) == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        rope.base = 5.0


@pytest.mark.parametrize("scheme", reference.SCHEMES)
@pytest.mark.parametrize("head_dim", [2, 20, 128])
def test_frequencies(scheme, head_dim):
    rope = rw.Rope(head_dim, 5e5, reference.SCHEMES[scheme])
    assert_allclose(rope.inv_freq, [float(w) for _, w in reference.frequencies(rope)], rtol=2e-14)
    assert rope.amplitude == pytest.approx(reference.amplitude(rope.scaling), rel=1e-15)


def test_changing_inv_freq_does_not_change_the_rope():
    QWEN.inv_freq[:] = 0
    assert QWEN.inv_freq[0] == 1


def test_published_settings():
    assert (QWEN.amplitude, QWEN.inv_freq[63]) == pytest.approx((1.138629, 3.102344e-7), rel=1e-6)
    assert [bound[0] for bound in OSS.scaling.bounds(OSS.ladder)] == pytest.approx([8.092779, 17.398025])
    assert OSS.inv_freq[17] == pytest.approx(1.293187e-4)
    assert rw.Rope(128, 5e5, rw.Llama3(8, 8192)).inv_freq[63] == pytest.approx(3.068926e-7, rel=1e-6)
    assert rw.Rope(64, scaling=rw.YaRN(40, 4096, mscale=1, mscale_all_dim=1)).amplitude == 1


def test_the_amplitude_is_applied_once():
    x, y = unit(OSS, 1)[[0, 32]]
    assert (math.hypot(x, y), math.atan2(y, x)) == pytest.approx((1.346574, 1))


def test_partial_rotary_pairs_within_its_slice():
    rope = rw.Rope(128, rotary_dim=64)
    assert rope.inv_freq[1] == pytest.approx(0.749894)
    assert np.flatnonzero(unit(rope, 1)).tolist() == [0, 32]


def test_equal_axes_match_one_axis():
    flat = rw.Rope(256, 1e6, rw.YaRN(4, 262144), rotary_dim=64)
    rope = dataclasses.replace(flat, axes=rw.mrope([11, 11, 10], interleaved=True))
    assert (rope.inv_freq[31], rope.amplitude) == pytest.approx((3.849816e-7, 1.138629), rel=1e-6)
    x, positions = np.random.default_rng(0).standard_normal((4, 2, 256)), np.array([0, 9, 70000, -4])
    assert_array_equal(rope(x, positions=[positions] * 3, layout="thd"), flat(x, positions=positions, layout="thd"))


def test_axes_do_not_change_the_pairing():
    rope = rw.Rope(8, axes=rw.mrope([2, 1, 1]), pairing="interleaved")
    assert unit(rope, 1)[:2] == pytest.approx([0.540302, 0.841471])


def test_interleaved_sections():
    assert rw.mrope([24, 20, 20], interleaved=True) == (0, 1, 2) * 20 + (0,) * 4


@pytest.mark.parametrize(
    "scheme", [rw.YaRN(4, 4096, 8, 8, truncate=False), rw.Llama3(8, 8192, 2, 2), rw.YaRN(4, ramp=(2, 2))]
)
def test_a_ramp_of_no_width_is_a_step(scheme):
    ratios = rw.Rope(64).inv_freq / rw.Rope(64, scaling=scheme).inv_freq
    assert set(ratios.round(9)) == {1, scheme.factor}


def test_far_positions():
    assert rw.Rope(128).cos_sin(1048575)[0][1] == pytest.approx(0.121168, abs=1e-6)


def test_length_is_explicit():
    for use in (lambda: DYN.inv_freq, lambda: DYN.amplitude, lambda: unit(DYN, 0), lambda: DYN.cos_sin([0])):
        with pytest.raises(rw.RopeError, match="at_length"):
            use()
    assert QWEN.at_length(10**6) is QWEN


def test_dynamic_ntk_keeps_no_state():
    first, long, third = (DYN.at_length(length).inv_freq for length in (16, 4096, 16))
    assert_allclose(long, rw.Rope(128, 30527.737).inv_freq, rtol=1e-7)
    assert_array_equal(first, third)
    assert_array_equal(first, rw.Rope(128).inv_freq)


def test_dynamic_yarn():
    rope = rw.Rope(64, scaling=rw.DynamicYaRN(1024, beta_fast=16))
    assert rope.at_length(1024) == rw.Rope(64)
    assert rope.at_length(2560) == rw.Rope(64, scaling=rw.YaRN(2.5, 1024, beta_fast=16))


def test_longrope_switches_past_the_original_length():
    assert_array_equal(PHI.at_length(4096).inv_freq, rw.Rope(96).inv_freq)
    assert_array_equal(PHI.at_length(4097).inv_freq, rw.Rope(96).inv_freq / 4)
    assert PHI.at_length(1).amplitude == PHI.at_length(4097).amplitude == pytest.approx(1.190238)
    given = rw.Rope(2, scaling=rw.LongRoPE([1], [2], 8, 64, short_amplitude=1.1, long_amplitude=1.2))
    assert (given.at_length(8).amplitude, given.at_length(9).amplitude) == (1.1, 1.2)


@rw.register("test_floor")
@dataclasses.dataclass(frozen=True)
class Floor(rw.Scaling):
    floor: float

    def stretch(self, ladder):
        return np.maximum(ladder.inv_freq, self.floor), 2.0


def test_a_users_scheme():
    rope = rw.Rope(4, scaling=Floor(0.5))
    assert rope.cos_sin(3)[1] == pytest.approx(2 * np.sin([3, 1.5]))
    config = {"model_type": "llama", "head_dim": 4, "rope_scaling": {"rope_type": "test_floor", "floor": 0.5}}
    assert rw.load(config) == rope
    with pytest.raises(rw.RopeError, match="taken"):
        rw.register("yarn")(Floor)
    with pytest.raises(rw.RopeError, match="finite"):
        rw.Rope(4, scaling=Floor(math.nan))


@pytest.mark.parametrize("value", [math.nan, math.inf, 0, -2])
def test_factors_and_bases_must_be_positive(value):
    for name, build in [
        ("base", lambda: rw.Rope(8, value)),
        ("factor", lambda: rw.Linear(value)),
        ("alpha", lambda: rw.NTK(value)),
        ("factor", lambda: rw.YaRN(value, 64)),
        ("amplitude", lambda: rw.YaRN(2, 64, amplitude=value)),
        ("factor", lambda: rw.Llama3(value, 64)),
        ("factor", lambda: rw.DynamicNTK(value, 64)),
        (r"long_factor\[1\]", lambda: rw.LongRoPE([1, 1], [1, value], 64, 128)),
    ]:
        with pytest.raises(rw.RopeError, match=name):
            build()


@pytest.mark.parametrize(
    ("message", "build"),
    [
        ("even", lambda: rw.Rope(7)),
        ("even", lambda: rw.Rope(8, rotary_dim=3)),
        ("does not fit", lambda: rw.Rope(8, rotary_dim=10)),
        ("does not fit", lambda: rw.Rope(8, rotary_dim=6, rotary_start=4)),
        ("does not fit", lambda: rw.Rope(8, rotary_start=8)),
        ("limit", lambda: rw.Rope(2**40)),
        ("pairing", lambda: rw.Rope(8, pairing="neox")),
        ("swap", lambda: rw.YaRN(4, 64, beta_fast=1, beta_slow=32)),
        ("swap", lambda: rw.Llama3(4, 64, 4, 1)),
        ("original_length", lambda: rw.YaRN(4)),
        ("ramp", lambda: rw.YaRN(4, ramp=(5, 2))),
        ("base above 1", lambda: rw.Rope(8, 1, rw.YaRN(4, 64))),
        ("fraction", lambda: rw.Proportional(1.5)),
        ("3 entries for 4", lambda: rw.Rope(8, scaling=rw.Custom([1, 2, 3]))),
        ("2 entries for 4", lambda: rw.Rope(8, scaling=rw.LongRoPE([1, 1], [2, 2], 64, 128))),
        ("one of each", lambda: rw.LongRoPE([1], [2, 2], 64, 128)),
        ("add up", lambda: rw.Rope(16, axes=rw.mrope([2, 2, 2]))),
        ("add up", lambda: rw.Rope(16, axes=rw.axial([4, 4]))),
        ("even", lambda: rw.axial([3, 5])),
        ("mrope", lambda: rw.Rope(128, axes=[16, 24, 24])),
        ("frequency", lambda: rw.Rope(8, scaling=rw.Linear(1e-300))),
        ("length", lambda: DYN.at_length(-1)),
    ],
)
def test_bad_values(message, build):
    with pytest.raises(rw.RopeError, match=message):
        build()


@pytest.mark.parametrize(
    "build",
    [
        lambda: rw.Rope("8"),
        lambda: rw.Rope(8.5),
        lambda: rw.Rope(8, scaling="yarn"),
        lambda: rw.Rope(8, scaling=rw.YaRN),
        lambda: rw.Rope(8, reverse="false"),
        lambda: rw.Linear(True),
        lambda: rw.Custom("12"),
    ],
)
def test_wrong_types(build):
    with pytest.raises(TypeError):
        build()
