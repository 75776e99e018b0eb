import io
import re

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose

import ropewalk as rw

mx = pytest.importorskip("mlx.core")

ROPE = rw.Rope(16, scaling=rw.YaRN(4, 64), rotary_dim=12)
X = np.random.default_rng(0).standard_normal((2, 3, 4, 16)).astype(np.float32)


def test_compile_with_a_changing_offset():
    step = mx.compile(lambda x, offset: ROPE(x, offset=offset, layout="bshd"))
    for offset in (0, 7, 2**31 - 1):
        found = step(mx.array(X), mx.array(offset))
        reference.assert_close(np.array(found), reference.rotate(ROPE, X, offset + np.arange(3)), "float32")


def test_decoding_matches_prefill():
    x = mx.array(X)
    tokens = [ROPE(x[:, s : s + 1], offset=100 + s, layout="bshd") for s in range(3)]
    assert_allclose(mx.concatenate(tokens, axis=1), ROPE(x, offset=100, layout="bshd"), atol=1e-6)


@pytest.mark.parametrize("pairing", ["half", "interleaved"])
def test_agrees_with_fast_rope(pairing):
    rope, x = rw.Rope(16, pairing=pairing), mx.array(X)

    def theirs(x):
        return mx.fast.rope(x, 16, traditional=pairing == "interleaved", base=1e4, scale=1, offset=5)

    def ours(x):
        return rope(x, offset=5, layout="bhsd")

    assert_allclose(ours(x), theirs(x), atol=5e-6)
    assert_allclose(*(mx.grad(lambda x, f=f: f(x).sin().sum())(x) for f in (ours, theirs)), atol=5e-6)


def test_nothing_is_float64(tmp_path):
    x = mx.array(X)

    def calls(x, whole):
        results = [ROPE(x, positions=p, layout="bshd", scale=0.5) for p in (np.arange(3) + 0.1, whole / 2, [1, 2, 3])]
        return *results, *ROPE.cos_sin(whole), ROPE.query_scale(whole)

    records = []
    mx.export_function(records.append, calls, x, mx.arange(3))
    assert "float32" in str(records)
    assert "float64" not in str(records)


def kernels(*results):
    """The primitives of the fused graph that are not views."""
    graph = io.StringIO()
    mx.export_to_dot(graph, *results)
    found = re.findall(r'label ="(\w+)"', graph.getvalue())
    return [name for name in found if name not in ("Reshape", "Slice", "Broadcast", "ExpandDims", "Squeeze", "Flatten")]


@pytest.mark.parametrize("pairing", ["half", "interleaved"])
@pytest.mark.parametrize(
    ("dtype", "layout", "where"),
    [("float32", "bhsd", {"offset": 1_000_003}), ("bfloat16", "bshd", {"positions": [[7], [2**31 - 1]], "scale": 0.5})],
)
def test_a_decode_step_is_one_kernel_an_array(pairing, dtype, layout, where):
    rope, rng = rw.Rope(128, scaling=rw.YaRN(4, 64), pairing=pairing), np.random.default_rng(0)
    arrays = [mx.array(rng.standard_normal((2, 1, heads, 128))).astype(getattr(mx, dtype)) for heads in (8, 2)]
    given = [x.swapaxes(1, 2) if layout == "bhsd" else x for x in arrays]
    mx.eval(given)
    results = rope(*given, layout=layout, **where)
    assert len(kernels(*results)) == 2, kernels(*results)
    positions = np.array(where.get("positions", [where.get("offset")]))
    for x, found in zip(arrays, results, strict=True):
        expected = where.get("scale", 1) * reference.rotate(rope, np.array(x.astype(mx.float32)), positions)
        reference.assert_close(np.array(found.astype(mx.float32)).reshape(x.shape), expected, dtype)


@pytest.mark.parametrize("layout", ["bshd", "sbhd", "bsd"])
def test_a_decode_step_agrees_with_the_kernels_in_values_and_gradients(layout):
    rope = rw.Rope(16, scaling=rw.YaRN(4, 64), rotary_dim=12, rotary_start=2)
    offsets = np.random.default_rng(0).integers(-(2**40), 2**40, 6)
    x = X.reshape({"bshd": (6, 1, 4, 16), "sbhd": (1, 6, 4, 16), "bsd": (6, 1, 64)}[layout])

    def call(x):
        return rope(x, offset=offsets, layout=layout, scale=0.5)

    (found,), (gradient,) = mx.vjp(call, [mx.array(x)], [mx.array(call(x))])
    assert_allclose(found, call(x), atol=5e-7)
    squared_gain = np.array([1] * 2 + [rope.amplitude**2] * 12 + [1] * 2) / 4
    assert_allclose(gradient, (X * squared_gain).reshape(x.shape), atol=1e-6)
