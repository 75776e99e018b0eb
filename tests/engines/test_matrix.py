"""Framework x dtype x pairing x layout x scheme, against the 40-digit reference."""

import itertools

import numpy as np
import pytest
import reference
from backends import DTYPES, rounded
from reference import SCHEMES, assert_close, in_layout

import ropewalk as rw

LAYOUTS = ["bshd", "bhsd", "sbhd", "thd", "td", "bsd"]
PAIRINGS = ["half", "interleaved"]
FAR = np.array([[0, 1, -3, 4095, 2**31 - 1], [131071, -(2**31), 2**24 + 1, 1_000_003, -1_999_999_999]], np.int32)


def normal(*shape, dtype="float32", seed=0):
    return rounded(np.random.default_rng(seed).standard_normal(shape), dtype)


@pytest.fixture
def large_tiles(backend, monkeypatch):
    """Tile as for a long prompt in Triton's interpreter, whose time goes by the number of programs."""
    if (backend.name, backend.device) == ("triton", "cpu"):
        monkeypatch.setattr("ropewalk.engines.gpu.launch.FULL_GRID", 1)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("pairing", PAIRINGS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_matrix(backend, dtype, pairing, layout):
    dtype = "float32" if dtype == "float64" and not backend.float64 else dtype
    q, k = normal(2, 5, 3, 48, dtype=dtype), normal(2, 5, 1, 48, dtype=dtype, seed=1)
    arrays = [backend.put(in_layout(x, layout), dtype) for x in (q, k)]
    positions = backend.put(FAR[0] if "t" in layout else FAR)
    schemes = list(SCHEMES.values())
    # The kernel never sees a scheme, and the interpreter is slow: there the layouts share the schemes out.
    for scheme in schemes[LAYOUTS.index(layout) :: 6] if backend.name == "triton" else schemes:
        rope = rw.Rope(48, 5e5, scheme, pairing=pairing)
        for x, given, found in zip((q, k), arrays, rope(*arrays, positions=positions, layout=layout), strict=True):
            assert (type(found), found.dtype) == (type(given), given.dtype)
            assert_close(backend.get(found), in_layout(reference.rotate(rope, x, FAR), layout), dtype)
            np.testing.assert_array_equal(backend.get(given), in_layout(x, layout))


@pytest.mark.parametrize("head_dim", [64, 80, 96, 128, 256])
def test_float32_at_random_int32_positions(backend, large_tiles, head_dim):
    rope = rw.Rope(head_dim, 5e5, rw.YaRN(4, 8192))
    positions = np.random.default_rng(head_dim).integers(-(2**31), 2**31, 48, dtype=np.int32)
    x = normal(48, 8, head_dim)
    found = rope(backend.put(x, "float32"), positions=backend.put(positions), layout="thd")
    assert np.abs(backend.get(found) - reference.rotate(rope, x, positions)).max() < 3e-6


@pytest.mark.parametrize("pairing", PAIRINGS)
def test_bfloat16_is_correctly_rounded(backend, large_tiles, pairing):
    rope = rw.Rope(128, 5e5, rw.YaRN(4, 8192, amplitude=1.5), pairing=pairing)
    positions = np.append(np.random.default_rng(0).integers(-(2**31), 2**31, 47), 0).astype(np.int32)
    x = normal(48, 16, 128, dtype="bfloat16")
    found = backend.get(rope(backend.put(x, "bfloat16"), positions=backend.put(positions), layout="thd"))
    mantissa, exponent = np.frexp(reference.rotate(rope, x, positions))
    correct = np.ldexp(np.rint(mantissa * 256), exponent - 8)
    assert (found != correct).mean() < 0.001
    np.testing.assert_array_equal(found[-1], correct[-1])  # exact ties, which go to even


def test_float64_gets_float64_angles(mutable):
    rope, x, positions = rw.Rope(32), normal(4, 2, 32, dtype="float64"), np.array([1, 77, -900, 4001])
    found = rope(mutable.put(x), positions=mutable.put(positions), layout="thd", scale=1 / 3)
    np.testing.assert_allclose(mutable.get(found), reference.rotate(rope, x, positions) / 3, rtol=0, atol=2e-12)


def test_positions_past_int32(mutable):
    rope, x = rw.Rope(4, scaling=rw.Custom([1.0, 0.3])), normal(3, 2, 4)
    positions = np.array([2**31, -(2**35) - 7, 2**38 + 1])
    found = rope(mutable.put(x, "float32"), positions=mutable.put(positions), layout="thd")
    assert_close(mutable.get(found), reference.rotate(rope, x, positions), "float32")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("pairing", PAIRINGS)
@pytest.mark.parametrize(("head_dim", "start", "width"), [(128, 0, 64), (192, 128, 64), (81, 5, 62), (2, 0, 2)])
def test_slices(backend, head_dim, start, width, pairing, dtype):
    rope = rw.Rope(head_dim, scaling=rw.YaRN(4, 64), rotary_dim=width, rotary_start=start, pairing=pairing)
    x = normal(2, 5, 2, head_dim, dtype=dtype)
    found = backend.get(rope(backend.put(x, dtype), positions=backend.put(FAR), layout="bshd"))
    assert_close(found, reference.rotate(rope, x, FAR), dtype)
    untouched = np.r_[:start, start + width : head_dim]
    np.testing.assert_array_equal(found[..., untouched], x[..., untouched])


@pytest.mark.parametrize("axes", [rw.mrope([4, 2, 2]), rw.mrope([4, 2, 2], interleaved=True), rw.axial([4, 6, 6])])
@pytest.mark.parametrize("pairing", PAIRINGS)
def test_axes(backend, axes, pairing):
    rope, x = rw.Rope(16, scaling=rw.YaRN(4, 64), axes=axes, pairing=pairing), normal(2, 5, 2, 16)
    grid = np.stack([FAR, FAR[::-1] // 3, FAR // -7])

    def check(layout, positions, exact):
        found = rope(backend.put(in_layout(x, layout), "float32"), positions=backend.put(positions), layout=layout)
        assert_close(backend.get(found), in_layout(exact, layout), "float32")

    check("bhsd", grid, reference.rotate(rope, x, grid, multi_axis=True))
    check("bshd", grid[:, :1], reference.rotate(rope, x, grid[:, :1], multi_axis=True))
    check("thd", grid[:, 0], reference.rotate(rope, x, grid, multi_axis=True))
    check("bshd", FAR, reference.rotate(rope, x, FAR))
    check("td", FAR[0], reference.rotate(rope, x, FAR))


@pytest.mark.parametrize("axes", [None, rw.axial([8, 8])])
def test_float_positions(backend, axes):
    rope, x = rw.Rope(16, axes=axes, reverse=True), normal(4, 2, 16)
    single = np.array([[0.5, -17.25, 1048575.5, 2.0**30], [3.75, 0.001, -99999.125, 7]], np.float32)
    double = single.astype(np.float64) + 0.1
    for positions, given in ((single, backend.put), (double, np.asarray)):
        positions = positions if axes else positions[0]
        found = rope(backend.put(x, "float32"), positions=given(positions), layout="thd")
        assert_close(backend.get(found), reference.rotate(rope, x, positions, multi_axis=bool(axes)), "float32")


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint32", "int64"])
def test_position_dtypes(backend, dtype):
    rope, x = rw.Rope(8), normal(3, 1, 8)
    positions = np.array([1, 100, min(np.iinfo(dtype).max, 2**31 - 1 if dtype == "int64" else 2**32)], dtype)
    found = rope(backend.put(x, "float32"), positions=backend.put(positions), layout="thd")
    assert_close(backend.get(found), reference.rotate(rope, x, positions), "float32")


def test_offsets_and_shared_positions(backend):
    rope, x = rw.Rope(16), normal(2, 5, 3, 16)
    rows, steps = np.array([2**31 - 2, -9], np.int32), np.arange(5)
    cases = [
        ({}, steps),
        ({"offset": 2**31 - 5}, 2**31 - 5 + steps),
        ({"offset": np.int16(-3)}, steps - 3),
        ({"offset": 0.25}, steps + 0.25),
        ({"offset": backend.put(np.int32(7))}, 7 + steps),
        ({"offset": backend.put(rows)}, rows[:, None] + steps),
        ({"offset": [4, 9]}, np.array([[4], [9]]) + steps),
        ({"positions": backend.put(FAR[:1])}, FAR[0]),
        ({"positions": FAR[1].tolist()}, FAR[1]),
    ]
    for arguments, positions in cases:
        found = rope(backend.put(x, "float32"), layout="bshd", **arguments)
        assert_close(backend.get(found), reference.rotate(rope, x, positions), "float32")


def test_scale_covers_the_whole_head_of_each_array(backend):
    rope, x = rw.Rope(16, rotary_dim=8), normal(5, 2, 16)
    arrays = backend.put(x, "float32"), backend.put(rounded(x, "bfloat16"), "bfloat16"), backend.put(x, "float32")
    for scale, gains in ((0.5, [0.5] * 3), ((0.3, -1.0, 0.0), [0.3, -1, 0])):
        results = rope(*arrays, offset=3, layout="thd", scale=scale)
        for array, found, gain in zip(arrays, results, gains, strict=True):
            exact = gain * reference.rotate(rope, backend.get(array), 3 + np.arange(5))
            assert_close(backend.get(found), exact, str(array.dtype).rpartition(".")[2])


@pytest.mark.parametrize("reverse", [False, True])
def test_shift_invert_convert(backend, reverse):
    rope = rw.Rope(24, scaling=rw.YaRN(4, 64), rotary_dim=16, reverse=reverse)
    other = rw.Rope(24, 5e5, rw.YaRN(16, 64), rotary_dim=16)
    x, positions = normal(2, 5, 2, 24), FAR // 2
    keys = backend.put(reference.rotate(rope, x, positions), "float32")
    where = {"positions": backend.put(positions), "layout": "bshd"}
    assert_close(backend.get(rope.invert(keys, **where)), x, "float32")
    assert_close(backend.get(rope.convert(keys, to=other, **where)), reference.rotate(other, x, positions), "float32")
    by_rows = rope.shift(keys, by=backend.put([3, -8]), layout="bshd")
    assert_close(backend.get(by_rows), reference.rotate(rope, x, positions + np.array([[3], [-8]])), "float32")
    with pytest.raises(rw.RopeError, match="say which"):
        rope.shift(keys[:, :2], by=[3, -8], layout="bshd")
    for by in (-1000, 0.5, np.array([[3], [-8]]), np.arange(5), -positions):
        moved = rope.shift(keys, by=backend.put(by) if isinstance(by, np.ndarray) else by, layout="bshd")
        assert_close(backend.get(moved), reference.rotate(rope, x, positions + by), "float32")


@pytest.mark.parametrize("axes", [None, rw.mrope([5, 3])])
def test_tables(backend, axes):
    rope = rw.Rope(16, scaling=rw.YaRN(4, 64), axes=axes, reverse=True)
    exact = reference.angles(rope, FAR, multi_axis=bool(axes))
    angles = backend.get(rope.angles(backend.put(FAR)))
    assert np.abs(angles).max() <= np.float32(np.pi)
    np.testing.assert_allclose(angles, exact, rtol=0, atol=5e-7)
    for found, function in zip(rope.cos_sin(backend.put(FAR)), (np.cos, np.sin), strict=True):
        np.testing.assert_allclose(backend.get(found), rope.amplitude * function(exact), rtol=0, atol=4e-7)
    half = backend.put([0], "float16").dtype
    assert rope.cos_sin(backend.put(FAR), half)[0].dtype == half


def test_query_scale(backend):
    positions = backend.put(np.array([-5, 0, 8191, 8192, 2**31 - 1], np.int32))
    found = rw.Rope(8, query_scaling=(0.1, 8192)).query_scale(positions)
    np.testing.assert_allclose(backend.get(found), 1 + 0.1 * np.log([1, 1, 1, 2, 2**18]), rtol=2e-7)
    np.testing.assert_array_equal(backend.get(rw.Rope(8).query_scale(positions)), np.ones(5))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_empty_inputs(backend, layout):
    for shape in [(1, 0, 2, 8), (1, 3, 0, 8)] + [(0, 3, 2, 8)] * ("b" in layout):
        x = backend.put(in_layout(np.zeros(shape), layout), "float32")
        for where in ({}, {"positions": backend.put(np.arange(shape[1]))}):
            assert rw.Rope(8)(x, layout=layout, **where).shape == x.shape


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_infinities_and_nans_stay_in_their_pair(backend, dtype):
    x = np.ones((1, 1, 64))
    x[0, 0, [1, 2]] = np.nan, np.inf
    found = backend.get(rw.Rope(64)(backend.put(x, dtype), offset=1, layout="thd"))[0, 0]
    assert np.flatnonzero(np.isnan(found)).tolist() == [1, 33]
    assert np.flatnonzero(np.isinf(found)).tolist() == [2, 34]


def test_position_zero_changes_nothing(backend):
    for dtype, pairing in itertools.product(DTYPES[1:], PAIRINGS):
        x = normal(1, 2, 32, dtype=dtype)
        np.testing.assert_array_equal(backend.get(rw.Rope(32, pairing=pairing)(backend.put(x, dtype), layout="thd")), x)


def test_per_token_decode_form(backend):
    rope = rw.Rope(32, 1e4, rw.YaRN(4.0, ramp=(3.0, 9.0), amplitude=1.1))
    x = normal(4, 32)
    found = rope(backend.put(x, "float32")[None], offset=123456, layout="thd")
    assert_close(backend.get(found), reference.rotate(rope, x[None], [123456]), "float32")
