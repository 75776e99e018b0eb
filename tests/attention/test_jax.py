"""What `attend` adds in JAX: traced lengths, transforms, and loops that do not grow with the tokens."""

import numpy as np
import pytest
import torch
from attention import dense
from attention.test_attend import draw, expected
from numpy.testing import assert_allclose

import ropewalk as rw
from ropewalk.attention.blocks import Softmax
from ropewalk.attention.bounds import KeyBounds
from ropewalk.attention.sinks import Sinks

jax = pytest.importorskip("jax")
jnp, P = jax.numpy, jax.sharding.PartitionSpec

from ropewalk.attention import jax as engine  # noqa: E402

ROPE = rw.Rope(16, 100.0, rotary_dim=12)
METHOD = rw.NearFar(64, window=6, block=24, reach=40, sinks=3, sharpening=0.5)


def call(q, k, v, lengths=None, padding=None, method=METHOD):
    return rw.attend(ROPE, q, k, v, method, layout="bhsd", lengths=lengths, padding=padding)


def single(arrays):
    return [jnp.asarray(x, jnp.float32) for x in arrays]


def unfilled(x, spans):
    x = x.copy()
    for row, (start, stop) in enumerate(spans):
        x[row, :, :start] = x[row, :, stop:] = np.nan
    return x


@pytest.mark.parametrize("queries", [1, 30])
def test_one_compilation_serves_every_length_of_a_cache(queries):
    q, k, v = draw(ROPE, queries, 600, rows=2)
    step = jax.jit(call).lower(*single((q, k, v)), *jnp.zeros((2, 2), int)).compile()
    for spans in ([(0, 600), (5, 6)], [(0, 64), (0, 65)], [(290, 600), (9, 9)], [(3, 100), (0, 21)]):
        padding, lengths = jnp.array(spans).T
        got = step(*single((q, unfilled(k, spans), unfilled(v, spans))), lengths, padding)
        assert_allclose(got, expected(ROPE, q, k, v, METHOD, spans), atol=1e-5)
    want = expected(ROPE, q[1:], k[1:], v[1:], METHOD, [(0, 70)])
    for length, padding in ((601, 0), (-1, 0), (70, -1), (70, 601)):
        got = step(*single((q, k, v)), jnp.array([length, 70]), jnp.array([padding, 0]))
        assert np.isnan(got[0]).all()
        assert_allclose(got[1:], want, atol=1e-5)


def test_a_length_that_can_be_read_is_refused():
    with pytest.raises(rw.RopeError, match="lengths holds 9"):
        call(*single(draw(ROPE, 1, 8)), jnp.array(9))


@pytest.mark.parametrize(("queries", "method"), [(40, METHOD), (1, rw.DynamicYaRN(256))], ids=["prompt", "token"])
def test_gradients(queries, method):
    spans = [(0, 300), (11, 31)]
    q, k, v = arrays = draw(ROPE, queries, 300, rows=2)
    weights = np.random.default_rng(1).normal(size=q.shape)
    leaves = [torch.tensor(x, requires_grad=True) for x in arrays]
    for row, (start, stop) in enumerate(spans):
        own = slice(-min(queries, stop - start), None)
        out = dense.attention(ROPE, leaves[0][row, :, own], *(x[row, :, start:stop] for x in leaves[1:]), method)
        (out * torch.tensor(weights[row, :, own])).sum().backward()
    padding, lengths = np.array(spans).T
    gradient = jax.jit(jax.grad(lambda *x: (call(*x, lengths, padding, method) * weights).sum(), (0, 1, 2)))
    for got, leaf in zip(gradient(*single((q, unfilled(k, spans), unfilled(v, spans)))), leaves, strict=True):
        assert_allclose(got, leaf.grad, atol=2e-5)


def test_vmap_over_arrays_and_lengths_with_strict_promotion():
    arrays, lengths = draw(ROPE, 3, 130, rows=3), [127, 2, 66]
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        got = jax.vmap(call)(*(x[:, None] for x in single(arrays)), jnp.array(lengths, jnp.int8))
    assert_allclose(got[:, 0], expected(ROPE, *arrays, METHOD, [(0, n) for n in lengths]), atol=1e-5)


def test_with_x64():
    arrays = draw(ROPE, 1, 130, "float64")
    with jax.enable_x64():
        got = call(*map(jnp.asarray, arrays))
    assert_allclose(got, expected(ROPE, *arrays, METHOD), rtol=0, atol=1e-11)


def test_a_window_that_moves_with_the_query():
    arrays, method = draw(ROPE, 50, 70), Sinks(2, 20)
    want = call(*map(torch.tensor, arrays), method=method)
    assert_allclose(call(*single(arrays), method=method), want, atol=1e-5)


def test_heads_sharded_by_hand():
    arrays, heads = draw(ROPE, 2, 70), P(None, "x")
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
    got = jax.jit(jax.shard_map(call, mesh=mesh, in_specs=heads, out_specs=heads))(*single(arrays))
    assert_allclose(got, expected(ROPE, *arrays, METHOD), atol=1e-5)


def test_heads_on_a_mesh_with_explicit_axes_need_no_collective():
    arrays = draw(ROPE, 2, 70)
    sharding = jax.NamedSharding(jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Explicit,)), P(None, "x"))
    sharded = jax.device_put(single(arrays), sharding)
    compiled = jax.jit(call).lower(*sharded).compile()
    assert not any(name in compiled.as_text() for name in ("all-gather", "all-reduce", "all-to-all"))
    assert_allclose(compiled(*sharded), expected(ROPE, *arrays, METHOD), atol=1e-5)


def test_the_program_does_not_grow_with_the_tokens():
    def lines(tokens):
        x = jax.ShapeDtypeStruct((1, 2, tokens, 16), jnp.float32)
        return jax.jit(call).lower(x, x, x).as_text().count("\n")

    assert lines(6000) == lines(600)


@pytest.mark.parametrize(("queries", "dtype"), [(1, "bfloat16"), (2**15, "float32")])
def test_the_cache_is_not_copied(queries, dtype):
    def attend(*arrays):
        return engine.attend(rw.NearFar(2**13), rw.Rope(64), Softmax(1.0), KeyBounds(None, None), *arrays, "bshd")

    q, k = (jax.ShapeDtypeStruct((1, *shape, 64), dtype) for shape in ((queries, 8), (2**15, 2)))
    memory = jax.jit(attend).lower(q, k, k).compile().memory_analysis()
    assert memory.temp_size_in_bytes < k.size * k.dtype.itemsize / 2


def test_tokens_before_heads():
    arrays = draw(ROPE, 20, 90)
    swapped = single(x.swapaxes(1, 2) for x in arrays)
    got = engine.attend(METHOD, ROPE, Softmax(0.25), KeyBounds(None, None), *swapped, "bshd")
    assert_allclose(got.swapaxes(1, 2), expected(ROPE, *arrays, METHOD), atol=1e-5)
