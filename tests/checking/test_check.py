"""`check` against a textbook implementation with faults planted in it."""

import itertools
import re
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import ropewalk as rw
from ropewalk.checking.probe import NotARotation, probe

QWEN = rw.Rope(128, 1e6, rw.YaRN(4, 32768))
OSS = rw.Rope(64, 150000, rw.YaRN(32, 4096, truncate=False))
PHI = rw.Rope(48, 1e4, rw.LongRoPE(np.linspace(1, 1.3, 24), np.geomspace(1.1, 40, 24), 4096, 131072))
DYNAMIC = rw.Rope(64, 1e4, rw.DynamicNTK(2, 2048))
ROPES = {
    "plain": rw.Rope(64),
    "partial": rw.Rope(80, rotary_dim=32),
    "trailing": rw.Rope(96, 5e4, rw.YaRN(8, 4096), rotary_start=32, pairing="interleaved"),
    "reversed": rw.Rope(32, reverse=True),
    "linear": rw.Rope(64, 1e6, rw.Linear(8)),
    "ntk": rw.Rope(64, 1e4, rw.NTK(1000)),
    "qwen": QWEN,
    "oss": OSS,
    "deepseek": rw.Rope(64, 1e4, rw.YaRN(40, 4096, mscale_all_dim=1), pairing="interleaved", softmax_scale_factor=1.87),
    "llama3": rw.Rope(128, 5e5, rw.Llama3(8, 8192)),
    "proportional": rw.Rope(64, 1e6, rw.Proportional(0.25, 2)),
    "proportional interleaved": rw.Rope(64, 1e6, rw.Proportional(0.25, 2), pairing="interleaved"),
    "mrope": rw.Rope(64, 1e6, rw.YaRN(4, 32768), axes=rw.mrope([12, 10, 10], interleaved=True)),
    "axial": rw.Rope(64, 100, axes=rw.axial([16, 24, 24])),
    "longrope": PHI,
    "dynamic": DYNAMIC,
    "dynamic yarn": rw.Rope(64, 1e4, rw.DynamicYaRN(2048)),
}
WORDS = {
    "pairing", "direction", "slice", "base", "scaling", "missing", "factor", "ramp", "rounded", "amplitude", "doubled",
    "position", "clamped", "precision",
}  # fmt: skip


def bfloat16(values):
    return np.asarray(values, np.float32).astype(ml_dtypes.bfloat16).astype(np.float32)


def same(values):
    return values


def port(rope, *, where=same, frequency=same, angle=same, table=same, gain=same):
    """The usual float32 implementation, with a hook at each step."""

    def fn(x, positions):
        fixed = rope.at_length(int(positions.max()) + 1)
        inv_freq = frequency(fixed.inv_freq.astype(np.float32)) * (-1 if rope.reverse else 1)
        theta = angle(where(positions).astype(np.float32)[:, None, None] * inv_freq)
        cos, sin = (table(wave(theta) * np.float32(gain(fixed.amplitude))) for wave in (np.cos, np.sin))
        start, end = rope.rotary_start, rope.rotary_start + rope.rotary_dim
        middle = (start + end) // 2
        halves = slice(start, middle), slice(middle, end)
        a, b = halves if rope.pairing == "half" else (slice(start, end, 2), slice(start + 1, end, 2))
        out = x.copy()
        out[..., a], out[..., b] = x[..., a] * cos - x[..., b] * sin, x[..., b] * cos + x[..., a] * sin
        return out

    return fn


def assert_names(result, *kinds):
    """These faults are reported, and the text has no word that belongs to another."""
    assert sorted(fault.kind for fault in result.faults) == sorted(kinds), result
    assert result.ok == bool(result) == (not kinds)
    assert {word for word in WORDS if word in str(result)} == {word for word in WORDS if word in " ".join(kinds)}, (
        result
    )


def rescheme(rope, **fields):
    return replace(rope, scaling=replace(rope.scaling, **fields))


def plant(kind, rope, hooks):
    """The rope and hooks with one more fault, or None where that fault cannot exist."""
    scheme, scaled = rope.scaling, rope.at_length(2**18).amplitude != 1
    match kind:
        case "pairing":
            return replace(rope, pairing="half" if rope.pairing == "interleaved" else "interleaved"), hooks
        case "direction":
            return replace(rope, reverse=not rope.reverse), hooks
        case "slice" if rope.rotary_dim < rope.head_dim:
            return replace(rope, rotary_start=0 if rope.rotary_start else rope.head_dim - rope.rotary_dim), hooks
        case "base":
            return replace(rope, base=2e4), hooks
        case "scaling missing" if scheme:
            return replace(rope, scaling=None), hooks
        case "scaling with another factor" if hasattr(scheme, "factor"):
            return rescheme(rope, factor=scheme.factor * 2), hooks
        case "ramp rounded" if not getattr(scheme, "truncate", True):
            return rescheme(rope, truncate=True), hooks
        case "amplitude missing" if scaled:
            return rope, {**hooks, "gain": lambda gain: 1}
        case "amplitude doubled" if scaled:
            return rope, {**hooks, "gain": np.square}
        case "positions clamped":
            return rope, {**hooks, "where": lambda p: np.minimum(p, 4095)}
        case "positions in low precision":
            return rope, {**hooks, "where": bfloat16}
    return None


KINDS = [
    "pairing", "direction", "slice", "base", "scaling missing", "scaling with another factor", "ramp rounded",
    "amplitude missing", "amplitude doubled", "positions clamped", "positions in low precision",
]  # fmt: skip


@pytest.mark.parametrize("name", ROPES)
def test_a_float32_port_passes_with_its_error(name):
    result = rw.check(port(ROPES[name]), ROPES[name])
    assert_names(result)
    assert 1e-4 < result.error < 0.05
    assert f"{result.error:.1e}" in str(result)


@pytest.mark.parametrize("name", ROPES)
def test_a_rope_passes_as_itself_with_no_drift(name):
    rope = ROPES[name]
    result = rw.check(lambda x, p: rope.at_length(p.max() + 1)(x, positions=p, layout="thd"), rope)
    assert_names(result)
    assert result.error < 1e-6


@pytest.mark.parametrize(("name", "kind"), [(n, k) for n in ROPES for k in KINDS if plant(k, ROPES[n], {})])
def test_each_fault_is_named_alone(name, kind):
    wrong, hooks = plant(kind, ROPES[name], {})
    assert_names(rw.check(port(wrong, **hooks), ROPES[name]), kind)


@pytest.mark.parametrize(
    "kinds",
    [
        *itertools.combinations(["pairing", "direction", "slice", "base", "ramp rounded", "positions clamped"], 2),
        ("base", "scaling missing"),
        ("scaling with another factor", "amplitude doubled"),
        ("base", "scaling with another factor", "ramp rounded"),
        ("scaling with another factor", "amplitude missing", "positions in low precision"),
        ("pairing", "direction", "slice", "base", "amplitude doubled", "positions in low precision"),
    ],
    ids=", ".join,
)
def test_combined_faults_are_all_named(kinds):
    rope = replace(OSS, head_dim=96, rotary_dim=64)
    wrong, hooks = rope, {}
    for kind in kinds:
        wrong, hooks = plant(kind, wrong, hooks)
    assert_names(rw.check(port(wrong, **hooks), rope), *kinds)


def test_random_bases_and_factors_are_recovered():
    rng = np.random.default_rng(0)
    for _ in range(24):
        scheme = [rw.Linear(5), rw.YaRN(5, 4096), rw.YaRN(5, 32768, truncate=False), rw.Llama3(5, 8192)][
            rng.integers(4)
        ]
        rope = rw.Rope(int(rng.choice([32, 64, 128])), 3e5, scheme)
        base, factor = rng.choice([1e4, 5e4, 1e6, 5e6]), rng.choice([2, 2.5, 16, 40])
        result = rw.check(port(rescheme(replace(rope, base=base), factor=factor)), rope)
        assert [fault.detail for fault in result.faults] == [
            f"it is {base:.0f}, and should be 300000",
            f"it is {factor:g}, and should be 5",
        ]


@pytest.mark.parametrize("name", ["partial", "trailing"])
def test_a_slice_of_another_width_is_not_also_another_base(name):
    rope = ROPES[name]
    whole = replace(rope, rotary_start=0, rotary_dim=rope.head_dim)
    assert_names(rw.check(port(whole), rope), "slice")
    assert_names(rw.check(port(rope), whole), "slice")
    assert_names(rw.check(port(replace(whole, base=2e4)), rope), "slice", "base")


def test_partial_rotary_in_place_of_proportional_is_a_slice():
    assert_names(rw.check(port(rw.Rope(64, 1e6, rw.Linear(2), rotary_dim=16)), ROPES["proportional"]), "slice")


@pytest.mark.parametrize(
    ("fn", "rope", "kinds"),
    [
        (port(rescheme(QWEN, truncate=False)), QWEN, ["ramp not rounded"]),
        (port(rescheme(QWEN, original_length=4096)), QWEN, ["scaling of another shape"]),
        (port(rw.Rope(64, scaling=rw.Linear(4))), rw.Rope(64), ["scaling with another factor"]),
        (port(rw.Rope(64, 1e4, rw.NTK(30))), ROPES["ntk"], ["scaling with another factor"]),
        (port(PHI.at_length(1)), PHI, ["scaling with another factor"]),
        (port(PHI.at_length(9999)), PHI, ["scaling with another factor"]),
        (port(QWEN, gain=lambda gain: 1.05), QWEN, ["amplitude"]),
        (port(ROPES["deepseek"], gain=lambda gain: 1.87**0.5), ROPES["deepseek"], ["amplitude doubled"]),
        (port(QWEN, frequency=bfloat16), QWEN, ["frequencies in low precision"]),
        (port(OSS, frequency=np.float16), OSS, ["frequencies in low precision"]),
        (port(QWEN, where=np.float16), QWEN, ["positions in low precision", "not finite"]),
        (port(QWEN, angle=bfloat16), QWEN, ["positions in low precision", "frequencies in low precision"]),
        (port(QWEN, where=lambda p: bfloat16(p.clip(0, 8192))), QWEN,
         ["positions in low precision", "positions clamped"]),
        (port(QWEN, where=lambda p: p.clip(0, 131071)), QWEN, ["positions clamped"]),
        (port(QWEN, where=lambda p: p % 3000), QWEN, ["positions wrapped"]),
        (port(QWEN, where=lambda p: p.astype(np.int16)), QWEN, ["positions misread"]),
        (port(QWEN, where=lambda p: np.arange(len(p))), QWEN, ["positions ignored"]),
        (port(QWEN, where=lambda p: p + 1), QWEN, ["positions shifted"]),
        (port(QWEN, where=lambda p: np.where(p < 999, p, np.nan)), QWEN, ["not finite"]),
        (lambda x, p: x * np.nan, QWEN, ["not finite"]),
        (lambda x, p: x, QWEN, ["no rotation"]),
        (lambda x, p: x * 0, QWEN, ["not a rotation"]),
        (lambda x, p: np.tanh(port(QWEN)(x, p)), QWEN, ["not a rotation"]),
        (lambda x, p: np.concatenate([port(OSS)(x[:, :1], p), x[:, 1:]], 1), OSS, ["not a rotation"]),
        (lambda x, p: 1.2 * port(ROPES["partial"])(x, p),
         replace(ROPES["partial"], scaling=rw.YaRN(1, 64, amplitude=1.2)), ["amplitude"]),
    ],
)  # fmt: skip
def test_other_faults(fn, rope, kinds):
    assert_names(rw.check(fn, rope), *kinds)


@pytest.mark.parametrize(
    ("lay_out", "sign", "kind"),
    [(lambda t: np.repeat(t, 2, -1), -1, "pairing"), (lambda t: np.tile(t, 2), 1, "direction")],
)
def test_slips_in_rotate_half(lay_out, sign, kind):
    def fn(x, positions):
        theta = lay_out(positions[:, None, None] * OSS.inv_freq)
        return x * np.cos(theta) + np.concatenate([sign * x[..., 32:], x[..., :32]], -1) * np.sin(theta)

    assert_names(rw.check(fn, OSS), kind)


@pytest.mark.parametrize(
    "rope",
    [
        rw.Rope(2),
        rw.Rope(7, rotary_dim=2, rotary_start=3, pairing="interleaved"),
        rw.Rope(600, 1e9),
        rw.Rope(16, scaling=rw.Linear(0.125)),
        rw.Rope(16, scaling=rw.Proportional(0)),
        rw.Rope(16, scaling=rw.Proportional(0.125)),
        rw.Rope(8, scaling=rw.Custom([0, -0.3, 0, 1e-9], amplitude=0.5)),
        rw.Rope(8, scaling=rw.Custom([0, -0.3, 0, 1e-9]), pairing="interleaved"),
    ],
    ids=repr,
)
def test_unusual_ropes_pass(rope):
    assert_names(rw.check(port(rope), rope))


@pytest.mark.parametrize("table", [bfloat16, np.float16])
def test_short_tables_of_exact_angles_pass_and_hide_no_fault(table):
    assert_names(rw.check(port(QWEN, table=table), QWEN))
    assert_names(rw.check(port(replace(QWEN, base=5e5), table=table), QWEN), "base")
    assert_names(rw.check(port(QWEN, table=table, where=bfloat16), QWEN), "positions in low precision")


def test_reordered_output_passes_and_hides_no_fault():
    order = np.random.default_rng(0).permutation(96)
    rope = ROPES["trailing"]
    result = rw.check(lambda x, p: port(rope)(x, p)[..., order], rope)
    assert_names(result)
    assert "reordered" in str(result)
    assert_names(rw.check(lambda x, p: port(replace(rope, reverse=True))(x, p)[..., order], rope), "direction")


def test_a_table_that_raises_is_checked_to_its_end():
    fn = port(QWEN, where=lambda p: np.arange(5000)[p])
    result = rw.check(fn, QWEN)
    assert_names(result)
    assert result.length == 5000
    assert "IndexError from token 5000" in str(result)
    assert_names(rw.check(fn, QWEN, length=5001), "too short")


def test_length_bounds_the_positions_that_matter():
    fn = port(QWEN, where=lambda p: p.clip(0, 4095))
    assert_names(rw.check(fn, QWEN, length=4096))
    assert re.search(r"clamped.*past 4095 ", str(rw.check(fn, QWEN, length=4097)))
    assert_names(rw.check(port(DYNAMIC), DYNAMIC.at_length(5000), length=5000))


def test_a_switch_one_token_early_is_found():
    early = rescheme(PHI, original_length=4095, short_amplitude=1.2, long_amplitude=1.2)
    result = rw.check(port(early), rescheme(early, original_length=4096))
    assert_names(result, "scaling with another factor")
    assert "4096 tokens" in str(result)


def test_fn_may_overwrite_its_arguments_and_return_lists():
    def fn(x, positions):
        x[:] = port(rw.Rope(8))(x, positions)
        positions[:] = -1
        return x.tolist()

    assert_names(rw.check(fn, rw.Rope(8)))


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"fn": lambda x, p: x[0]}, rw.RopeError, "returned shape"),
        ({"fn": lambda x, p: (x, x)}, rw.RopeError, "one array"),
        ({"fn": lambda x, p: None}, TypeError, "NoneType"),
        ({"fn": lambda x, p: x + 0j}, TypeError, "real numbers"),
        ({"fn": lambda x, p: 1 / 0}, ZeroDivisionError, "division"),
        ({"fn": 3}, TypeError, "fn must be"),
        ({"rope": {}}, TypeError, "must be a Rope"),
        ({"framework": "keras"}, rw.RopeError, "framework"),
        ({"length": 1}, rw.RopeError, "length"),
        ({"length": 2**30}, rw.RopeError, "limit"),
    ],
)
def test_bad_arguments(arguments, error, text):
    with pytest.raises(error, match=text):
        rw.check(**{"fn": port(OSS), "rope": OSS, **arguments})


def test_the_probe_recovers_a_rope():
    rope = replace(ROPES["trailing"], reverse=True)
    order = np.roll(np.arange(96), 5)
    found = probe(lambda x, p: port(rope)(x, p)[..., order], 96)
    np.testing.assert_array_equal(found.order, np.argsort(order))
    np.testing.assert_allclose(found.inv_freq, rope.inv_freq, rtol=3e-7)
    assert found.amplitude == pytest.approx(rope.amplitude, rel=1e-7)
    assert replace(found.to_rope(), base=rope.base, scaling=rope.scaling) == rope
    with pytest.raises(NotARotation, match="not a rotation: channel 0 is lost"):
        probe(lambda x, p: 0 * x, 8)


@pytest.mark.parametrize("factor", [{"softmax_scale_factor": 2}, {"query_scaling": (0.1, 64)}])
def test_a_pass_says_that_attentions_factors_were_not_checked(factor):
    result = rw.check(lambda x, positions: rw.Rope(8)(x, positions=positions, layout="thd"), rw.Rope(8, **factor))
    assert result.ok and "attention must apply" in str(result)
