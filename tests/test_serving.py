"""The fused call, `RopeBatch`, and moving keys inside a cache, against float64 steps."""

import pickle

import backends
import numpy as np
import pytest
import reference
import torch
from backends import rounded
from numpy.testing import assert_array_equal
from reference import assert_close, in_layout

import ropewalk as rw

ROPE = rw.Rope(40, 1e6, rw.YaRN(4, 64), rotary_dim=32, rotary_start=2)
OTHERS = [
    ROPE,
    *(rw.Rope(40, base, scheme, rotary_dim=32, rotary_start=2) for base, scheme in [(1e4, None), (5e5, rw.Linear(8))]),
]
BATCH = rw.RopeBatch(OTHERS)
RNG = np.random.default_rng(0)
QKV = rounded(RNG.standard_normal((2, 3, 8, 40)), "bfloat16")
Q, K, V = np.split(QKV, [4, 6], axis=2)
Q_NORM, K_NORM = rounded(RNG.standard_normal((2, 40)) / 4, "bfloat16")
POSITIONS = np.array([[5, 2**31 - 1, -3], [0, 77, 100_000]], np.int32)
SLOTS = np.array([[7, -1, 0], [11, 4, -1]])
Q_SCALE = rounded(RNG.uniform(0.5, 1, (2, 3)), "float32")


def normed(x, weight):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-3) * (1 + weight)


EXACT_Q = reference.rotate(ROPE, normed(Q, Q_NORM), POSITIONS) * Q_SCALE[..., None, None]
EXACT_K = reference.rotate(ROPE, normed(K, K_NORM), POSITIONS)


def options(backend, weights="float32", row=slice(None)):
    return {
        "positions": backend.put(POSITIONS[row]),
        "q_norm": backend.put(Q_NORM, weights),
        "k_norm": backend.put(K_NORM, weights),
        "q_scale": backend.put(Q_SCALE[row], "float32"),
        "eps": 1e-3,
        "norm_offset": 1.0,
    }


def views(backend, dtype="float32"):
    fused = backend.put(QKV, dtype)
    return fused[:, :, :4], fused[:, :, 4:6], fused[:, :, 6:]


def filled(tokens, slots=SLOTS, background=9.0):
    cache = np.full((12, *tokens.shape[2:]), background)
    cache[slots[slots >= 0]] = tokens[slots >= 0]
    return cache


@pytest.mark.parametrize(
    ("dtype", "weights"), [("float32", "float32"), ("bfloat16", "bfloat16"), ("bfloat16", "float32")]
)
def test_without_a_cache(backend, dtype, weights):
    given = views(backend, dtype)
    q, k, v = rw.attention_inputs(ROPE, *given, layout="bshd", **options(backend, weights))
    assert_close(backend.get(q), EXACT_Q, dtype)
    assert_close(backend.get(k), EXACT_K, dtype)
    assert v is given[2]


def test_each_part_is_optional(backend):
    q, k, _ = views(backend)
    found = rw.attention_inputs(ROPE, q, k, layout="bshd", offset=4, q_scale=0.5)
    assert_close(backend.get(found[0]), 0.5 * reference.rotate(ROPE, Q, 4 + np.arange(3)), "float32")
    assert_close(backend.get(found[1]), reference.rotate(ROPE, K, 4 + np.arange(3)), "float32")
    assert found[2] is None


@pytest.mark.parametrize("layout", ["bshd", "bhsd", "sbhd", "thd", "td", "bsd"])
@pytest.mark.parametrize(("dtype", "paged"), [("float32", False), ("bfloat16", True)])
def test_with_a_cache(mutable, dtype, paged, layout):
    row = 0 if "t" in layout else slice(None)
    slots = SLOTS * [[1], [0]] - [[0], [1]] if "t" in layout else SLOTS
    narrow = V[..., :24]
    # Pages hold heads before slots in memory, as some engines keep them.
    stores = [mutable.put(np.full((3, 2, 4, n) if paged else (12, 2, n), 9.0), dtype) for n in (40, 24)]
    cache = [store.swapaxes(1, 2) if paged else store for store in stores]
    arrays = [mutable.put(in_layout(x, layout), dtype) for x in (Q, K, narrow)]
    given_slots = mutable.put(slots[row].ravel() if paged else slots[row])
    q, k, v = rw.attention_inputs(
        ROPE, *arrays, layout=layout, cache=cache, slots=given_slots, **options(mutable, dtype, row)
    )
    assert k is None
    assert v is None
    assert_close(mutable.get(q), in_layout(EXACT_Q, layout), dtype)
    assert_close(mutable.get(cache[0]).reshape(12, 2, 40), filled(EXACT_K, slots), dtype)
    assert_array_equal(mutable.get(cache[1]).reshape(12, 2, 24), filled(narrow, slots))


def test_only_padding(mutable):
    cache = tuple(mutable.put(np.full((2, 12, 2, 40), 9.0), "float32"))
    rw.attention_inputs(ROPE, *views(mutable), layout="bshd", cache=cache, slots=mutable.put([-1] * 6))
    assert all((mutable.get(half) == 9).all() for half in cache)


def test_in_place_on_a_fused_projection_with_a_cache(mutable):
    given, cache = views(mutable), tuple(mutable.put(np.full((2, 12, 2, 40), 9.0), "float32"))
    found = rw.attention_inputs(
        ROPE, *given, layout="bshd", cache=cache, slots=mutable.put(SLOTS), out=given, **options(mutable)
    )
    assert all(a is b for a, b in zip(found, given, strict=True))
    for array, exact in zip((*given, *cache), (EXACT_Q, EXACT_K, V, filled(EXACT_K), filled(V)), strict=True):
        assert_close(mutable.get(array), exact, "float32")


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_a_float8_cache(mutable, dtype):
    cache = [mutable.put(np.full((12, 2, 40), 8.0), dtype) for _ in range(2)]
    arguments = {"cache": cache, "slots": mutable.put(SLOTS), "cache_scales": (0.25, 2.0**-15)} | options(mutable)
    rw.attention_inputs(ROPE, *views(mutable, "bfloat16"), layout="bshd", **arguments)
    limit = torch.finfo(getattr(torch, dtype)).max
    assert_close(mutable.get(cache[0]), filled(EXACT_K * 4, background=8.0), dtype)
    assert_array_equal(mutable.get(cache[1]), filled(rounded((V * 2**15).clip(-limit, limit), dtype), background=8.0))

    before = mutable.get(cache[0])
    ROPE.shift(cache[0], by=-5, slots=mutable.put([7]))
    before[7] = reference.rotate(ROPE, before[7], -5)
    before[7, :, 2:34] /= ROPE.amplitude
    assert_close(mutable.get(cache[0]), before, dtype)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_every_bfloat16_value_is_rounded_to_float8_like_pytorch(dtype):
    v = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16).view(-1, 1, 64)
    keys, values = torch.zeros(2, len(v), 1, 64, dtype=dtype)
    rw.attention_inputs(rw.Rope(64), v, v, v, layout="thd", cache=(keys, values), slots=torch.arange(len(v)))
    expected = v.float().clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)
    torch.testing.assert_close(values.float(), expected.float(), rtol=0, atol=0, equal_nan=True)


def per_token(x, which):
    return np.choose(
        np.broadcast_to(which, (2, 3))[..., None, None], [reference.rotate(r, x, POSITIONS) for r in OTHERS]
    )


@pytest.mark.parametrize("which", [[2, 0], [[0, 1, 2], [2, 2, 0]]], ids=["rows", "tokens"])
def test_a_batch_of_ropes(backend, which):
    where = {"positions": backend.put(POSITIONS), "which": backend.put(which), "layout": "bshd"}
    which = np.reshape(which, (2, -1))
    q, k, _ = views(backend)
    for found in (BATCH(q, k, **where), rw.attention_inputs(BATCH, q, k, **where)):
        assert_close(backend.get(found[0]), per_token(Q, which), "float32")
        assert_close(backend.get(found[1]), per_token(K, which), "float32")


def test_a_short_request_is_not_scaled_by_a_long_neighbour():
    phi = rw.Rope(96, scaling=rw.LongRoPE([1] * 48, [4] * 48, 4096, 131072))
    batch = pickle.loads(pickle.dumps(rw.RopeBatch([phi.at_length(4100), phi.at_length(30)])))
    x = RNG.standard_normal((2, 1, 2, 96))
    found = batch(x, offset=[4099, 29], which=[0, 1], layout="bshd")
    assert_array_equal(found[0], phi.at_length(4100)(x[0], offset=4099, layout="thd"))
    assert_array_equal(found[1], phi.at_length(30)(x[1], offset=29, layout="thd"))


def test_gradients():
    q, k, q_norm, k_norm, scale = (
        torch.tensor(x, requires_grad=True) for x in (Q[:1, :2, :1], K[:1, :2, :1], Q_NORM, K_NORM, Q_SCALE[0, :2])
    )

    def fused(q, k, q_norm, k_norm, scale):
        return rw.attention_inputs(ROPE, q, k, layout="bshd", offset=9, q_norm=q_norm, k_norm=k_norm, q_scale=scale)[:2]

    assert torch.autograd.gradcheck(fused, (q, k, q_norm, k_norm, scale), fast_mode=True)
    assert torch.autograd.gradcheck(lambda q: BATCH(q, which=torch.tensor([[2, 1]]), offset=9, layout="bshd"), q)


@pytest.mark.parametrize("stacked", [False, True])
def test_under_torch_compile(stacked):
    torch.compiler.reset()
    backend = backends.Backend("torch")
    cache = tuple(half if stacked else half.clone() for half in torch.full((2, 12, 2, 40), 9.0))
    step = torch.compile(rw.attention_inputs, fullgraph=True)
    q, _, _ = step(ROPE, *views(backend), layout="bshd", cache=cache, slots=torch.tensor(SLOTS), **options(backend))
    for array, exact in zip((q, *cache), (EXACT_Q, filled(EXACT_K), filled(V)), strict=True):
        assert_close(backend.get(array), exact, "float32")


@pytest.mark.parametrize("shape", [(12, 2, 40), (3, 4, 2, 40)])
def test_shift_and_convert_on_slots(mutable, shape):
    cache = mutable.put(filled(reference.rotate(ROPE, K, POSITIONS // 2)).reshape(shape), "float32")
    slots, by = mutable.put(SLOTS.ravel()), np.arange(6).reshape(2, 3)
    assert ROPE.shift(cache, by=-40, slots=slots) is cache
    ROPE.shift(cache, by=mutable.put(by), slots=mutable.put(SLOTS), layout="thd")
    moved = POSITIONS // 2 - 40 + by
    assert_close(mutable.get(cache).reshape(12, 2, 40), filled(reference.rotate(ROPE, K, moved)), "float32")
    ROPE.convert(cache, to=OTHERS[2], positions=mutable.put(moved.ravel()), slots=slots)
    assert_close(mutable.get(cache).reshape(12, 2, 40), filled(reference.rotate(OTHERS[2], K, moved)), "float32")


@pytest.mark.parametrize(("name", "bad"), [("slots", 12), ("slots", -2), ("slots", 2**32), ("which", 3), ("which", -1)])
def test_an_index_out_of_range(mutable, name, bad):
    indices = {"slots": SLOTS.copy(), "which": np.zeros((2, 3), int)}
    indices[name][1, 1] = bad
    store, given = mutable.put(np.full((2, 16, 2, 40), 9.0), "float32"), views(mutable)
    arguments = {key: mutable.put(value) for key, value in indices.items()} | options(mutable)
    arguments |= {"layout": "bshd", "cache": tuple(store[:, 2:14]), "out": (given[0], None, None)}
    expected_q, expected_store = Q, np.full(store.shape, 9.0)
    if mutable.on_host:
        with pytest.raises(rw.RopeError, match=f"{name} holds {bad}"):
            rw.attention_inputs(BATCH, *given, **arguments)
    else:
        rw.attention_inputs(BATCH, *given, **arguments)
        expected_q = EXACT_Q.copy()
        expected_q[1, 1] = np.nan
        expected_store[:, 2:14] = [filled(x, np.where(SLOTS == 4, -1, SLOTS)) for x in (EXACT_K, V)]
    np.testing.assert_allclose(mutable.get(given[0]), expected_q, atol=3e-6)
    assert_close(mutable.get(store), expected_store, "float32")


@pytest.mark.parametrize("name", ["jax", "mlx"])
def test_immutable_arrays(name):
    backend = backends.Backend(name)
    q, k, v = views(backend)
    found = backend.get(BATCH(q, which=backend.put([0, 3]), layout="bshd"))
    assert np.isnan(found).all(axis=(1, 2, 3)).tolist() == [False, True]
    with pytest.raises(rw.RopeError, match="which holds 3"):
        BATCH(q, which=[0, 3], layout="bshd")
    with pytest.raises(rw.RopeError, match="immutable"):
        rw.attention_inputs(ROPE, q, k, v, layout="bshd", cache=(k, v), slots=SLOTS)


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("message", "change"),
    [
        ("2 heads of 40", {"cache": (zeros(12, 3, 40), zeros(12, 2, 40))}),
        ("head_dim=40", {"cache": (zeros(12, 2, 32), zeros(12, 2, 40))}),
        ("a cache is", {"cache": (zeros(12, 80), zeros(12, 80))}),
        ("same \\(pages, slots\\)", {"cache": (zeros(12, 2, 40), zeros(13, 2, 40))}),
        ("dtype", {"cache": (zeros(12, 2, 40, dtype=torch.float16), zeros(12, 2, 40))}),
        ("overlaps", {"cache": (zeros(12, 2, 40),) * 2}),
        ("together", {"slots": None}),
        ("together", {"cache": None}),
        ("together", {"cache": (zeros(12, 2, 40), None)}),
        ("slots has shape", {"slots": [0, 1, 2]}),
        ("integer", {"slots": zeros(2, 3)}),
        ("slot 4 more than once", {"slots": [4, -1, -1, 1, 4, 2]}),
        ("one weight per channel", {"q_norm": zeros(160)}),
        ("float8", {"cache_scales": (1, 1)}),
        ("eps", {"eps": -1}),
        ("single Rope", {"which": [0, 0]}),
        ("autograd", {"k_norm": zeros(40).requires_grad_()}),
    ],
)
def test_bad_arguments(message, change):
    arguments = {"layout": "bshd", "cache": tuple(zeros(2, 12, 2, 40)), "slots": SLOTS} | change
    with pytest.raises(rw.RopeError, match=message):
        rw.attention_inputs(ROPE, *views(backends.Backend("torch")), **arguments)
    assert not any(half.any() for half in arguments["cache"] or () if half is not None)


def test_which_is_checked_on_the_cpu_under_autograd_and_torch_compile():
    q, k, _ = views(backends.Backend("torch"))
    which = torch.tensor([0, 3])
    with pytest.raises(rw.RopeError, match="which holds 3"):
        rw.attention_inputs(BATCH, q, k, which=which, layout="bshd", q_norm=zeros(40).requires_grad_())
    with pytest.raises(rw.RopeError, match="which holds 3"):
        torch.compile(lambda q: BATCH(q, which=which, layout="bshd", out=q), backend="aot_eager")(q)
    assert_array_equal(q, Q)


def test_bad_batches():
    for message, ropes in [
        ("at least one", []),
        ("rotary_dim", [ROPE, rw.Rope(40)]),
        ("at_length", [rw.Rope(8, scaling=rw.DynamicNTK(2, 64))]),
    ]:
        with pytest.raises(rw.RopeError, match=message):
            rw.RopeBatch(ropes)
