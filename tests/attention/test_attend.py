"""`attend` in every framework and engine, against one dense reference."""

import random

import numpy as np
import pytest
import torch
from attention import dense
from backends import rounded

import ropewalk as rw

NEAR_FAR = rw.NearFar(32, sinks=2)
ROPES = {
    "whole": rw.Rope(16, 100.0),
    "partial": rw.Rope(40, 100.0, rotary_dim=12, pairing="interleaved", reverse=True),
    "latent": rw.Rope(24, 100.0, rotary_start=8),
}
TOLERANCE = {"float64": 1e-11, "float32": 1e-5, "float16": 6e-3, "bfloat16": 4e-2}


def draw(rope, queries, keys, dtype="float32", rows=1, heads=(4, 2), value_dim=None, seed=0):
    random_ = np.random.default_rng(seed)
    shapes = (heads[0], queries, rope.head_dim), (heads[1], keys, rope.head_dim), (heads[1], keys, value_dim or 16)
    return [rounded(random_.normal(size=(rows, *shape)), dtype) for shape in shapes]


def expected(rope, q, k, v, method, spans=None, **options):
    out = np.zeros((*q.shape[:3], v.shape[3]))
    for row, (start, stop) in enumerate(spans or [(0, k.shape[2])] * len(q)):
        if count := min(q.shape[2], stop - start):
            own = q[row, :, -count:], k[row, :, start:stop], v[row, :, start:stop]
            out[row, :, -count:] = dense.attention(rope, *own, method, **options)
    return out


def run(backend, rope, arrays, method, dtype="float32", **options):
    return backend.get(rw.attend(rope, *(backend.put(x, dtype) for x in arrays), method, layout="bhsd", **options))


@pytest.mark.parametrize("name", ROPES)
@pytest.mark.parametrize("method", [NEAR_FAR, rw.DynamicYaRN(32)], ids=["nearfar", "stepwise"])
def test_a_prompt_and_its_last_row_decoded(backend, name, method):
    rope = ROPES[name]
    q, k, v = arrays = draw(rope, 75, 75, value_dim=10 if name == "partial" else None)
    want = expected(rope, *arrays, method, scale=0.4)
    if (
        backend.name != "triton" or backend.device != "cpu"
    ):  # a prompt is slow in the interpreter, and runs no new kernel
        np.testing.assert_allclose(run(backend, rope, arrays, method, scale=0.4), want, atol=1e-5)
    np.testing.assert_allclose(run(backend, rope, (q[:, :, -1:], k, v), method, scale=0.4), want[:, :, -1:], atol=1e-5)


@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16"])
@pytest.mark.parametrize("queries", [1, 9])
def test_dtypes(backend, dtype, queries):
    if dtype == "float64" and not backend.float64:
        pytest.skip("float64 is off by default")
    rope = ROPES["whole"]
    arrays = draw(rope, queries, 90, dtype)
    out = rw.attend(rope, *(backend.put(x.swapaxes(1, 2), dtype) for x in arrays), NEAR_FAR, layout="bshd")
    assert str(out.dtype).endswith(dtype)
    np.testing.assert_allclose(
        backend.get(out).swapaxes(1, 2), expected(rope, *arrays, NEAR_FAR), atol=TOLERANCE[dtype]
    )


@pytest.mark.parametrize("queries", [1, 5])
@pytest.mark.parametrize("as_arrays", [False, True])
def test_rows_of_different_lengths_never_read_outside_them(backend, queries, as_arrays):
    rope, spans = ROPES["whole"], [(0, 100), (7, 61), (40, 43), (0, 0), (3, 35)]
    q, k, v = draw(rope, queries, 100, rows=5)
    want = expected(rope, q, k, v, NEAR_FAR, spans)
    for row, (start, stop) in enumerate(spans):
        k[row, :, :start] = v[row, :, :start] = k[row, :, stop:] = v[row, :, stop:] = np.nan
    padding, lengths = (backend.put(side) if as_arrays else list(side) for side in zip(*spans, strict=True))
    got = run(backend, rope, (q, k, v), NEAR_FAR, lengths=lengths, padding=padding)
    np.testing.assert_allclose(got, want, atol=1e-5)
    assert not got[3].any()


def test_an_empty_cache_gives_zeros(backend):
    rope = ROPES["whole"]
    assert not run(backend, rope, draw(rope, 1, 0), NEAR_FAR).any()


@pytest.mark.parametrize("queries", [1, 3])
def test_a_constant_added_to_every_logit_changes_nothing(backend, queries):
    rope = ROPES["latent"]
    q, k, v = draw(rope, queries, 120)
    q[..., 0] = k[..., 0] = 0
    plain = run(backend, rope, (q, k, v), NEAR_FAR)
    q[..., 0], k[..., 0] = 16, -32
    np.testing.assert_allclose(run(backend, rope, (q, k, v), NEAR_FAR), plain, atol=1e-4)


@pytest.mark.parametrize("seed", range(12))
def test_random_settings_on_torch(seed):
    pick = random.Random(seed)
    trained = pick.randrange(20, 60)
    method = rw.NearFar(
        trained, window=pick.randrange(6), block=pick.randrange(1, 8), reach=pick.randrange(14, trained + 1),
        sinks=pick.randrange(5), sharpening=pick.random(),
    )  # fmt: skip
    rope, keys = ROPES["whole"], pick.randrange(1, 400)
    arrays = draw(rope, pick.choice([1, pick.randrange(min(keys, 40)) + 1]), keys, seed=seed)
    got = rw.attend(rope, *(torch.tensor(x).float() for x in arrays), method, layout="bhsd")
    np.testing.assert_allclose(got, expected(rope, *arrays, method), atol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_long_cache_is_split(mutable, dtype):
    rope = rw.Rope(128, 5e5)
    arrays = draw(
        rope, 1, 3000 if mutable.on_host or mutable.device != "cpu" else 700, dtype, heads=(3, 1), value_dim=128
    )
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        got = run(mutable, rope, arrays, rw.NearFar(256), dtype)
    finally:
        torch.set_num_threads(threads)
    np.testing.assert_allclose(got, expected(rope, *arrays, rw.NearFar(256)), atol=TOLERANCE[dtype] / 4)


@pytest.mark.parametrize(
    ("shapes", "options", "error", "message"),
    [
        ({"q": (1, 4, 9, 16)}, {}, rw.RopeError, r"more queries \(9\) than keys \(8\)"),
        ({"q": (1, 3, 2, 16)}, {}, rw.RopeError, "2 heads of k do not divide the 3"),
        ({"q": (1, 4, 2, 8)}, {}, rw.RopeError, "head_dim=16"),
        ({"v": (1, 2, 7, 16)}, {}, rw.RopeError, "the same heads and tokens"),
        ({"q": (4, 2, 16)}, {}, rw.RopeError, "has 4 dimensions"),
        ({}, {"layout": "thd"}, rw.RopeError, "layout must be"),
        ({}, {"rope": rw.Rope(16, scaling=rw.DynamicNTK(2, 8))}, rw.RopeError, "depends on the sequence length"),
        ({}, {"method": rw.YaRN(2, 8)}, TypeError, "static scheme belongs in the Rope"),
        ({}, {"method": "nearfar"}, TypeError, "must be NearFar"),
        ({}, {"lengths": 9}, rw.RopeError, "lengths holds 9, but k has 8"),
        ({}, {"padding": [-1]}, rw.RopeError, "padding holds -1"),
        ({}, {"lengths": [1, 2]}, rw.RopeError, "one for each row"),
        ({}, {"lengths": 2.0}, TypeError, "integer dtype"),
        ({}, {"scale": 0}, rw.RopeError, "scale must be positive"),
    ],
)
def test_bad_calls(backend, shapes, options, error, message):
    shapes = {"q": (1, 4, 2, 16), "k": (1, 2, 8, 16), "v": (1, 2, 8, 16)} | shapes
    arrays = {name: backend.put(np.ones(shape), "float32") for name, shape in shapes.items()}
    with pytest.raises(error, match=message):
        rw.attend(**{"rope": ROPES["whole"], "method": NEAR_FAR, "layout": "bhsd"} | arrays | options)


def test_mixed_frameworks_and_dtypes_are_refused():
    x = torch.ones(1, 1, 1, 16)
    with pytest.raises(TypeError, match="use one framework"):
        rw.attend(ROPES["whole"], x, x.numpy(), x, None, layout="bhsd")
    with pytest.raises(TypeError, match="one dtype"):
        rw.attend(ROPES["whole"], x, x, x.half(), None, layout="bhsd")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reach": 33}, "at most trained_length=32"),
        ({"window": 30}, "must be above window"),
        ({"sinks": 30}, "must be at least sinks=30"),
        ({"sharpening": -1}, "must not be negative"),
        ({"block": 0}, "block must be at least 1"),
    ],
)
def test_settings_must_fit_the_trained_length(settings, message):
    with pytest.raises(rw.RopeError, match=message):
        rw.NearFar(32, **settings)


@pytest.mark.parametrize("name", ROPES)
@pytest.mark.parametrize("method", [rw.NearFar(128, block=24), rw.DynamicYaRN(128)], ids=["nearfar", "stepwise"])
def test_the_end_of_a_long_prompt_in_16_bits(mutable, name, method):
    rope = ROPES[name]
    arrays = draw(rope, 50, 300, "float16", heads=(2, 1))
    np.testing.assert_allclose(
        run(mutable, rope, arrays, method, "float16"), expected(rope, *arrays, method), atol=3e-3
    )
