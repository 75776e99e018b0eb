import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose

import ropewalk as rw

jax = pytest.importorskip("jax")
jnp, P = jax.numpy, jax.sharding.PartitionSpec

ROPE = rw.Rope(16, scaling=rw.YaRN(4, 64), rotary_dim=12)
X = np.random.default_rng(0).standard_normal((8, 8, 8, 16)).astype(np.float32)
POSITIONS = np.random.default_rng(1).integers(-(2**31), 2**31, (8, 8), dtype=np.int32)


def call(x, positions):
    return ROPE(x, positions=positions, layout="bshd")


def test_new_positions_and_offsets_compile_nothing():
    traces = []

    @jax.jit
    def step(rope, x, positions, offset):
        traces.append(rope)
        return rope(x, positions=positions, layout="bshd"), rope(x, offset=offset, layout="bshd")

    for rope, positions, offset in (
        (ROPE, POSITIONS, 3),
        (ROPE, POSITIONS // 5, 2**31 - 2),
        (rw.Rope(16), POSITIONS, 0),
    ):
        first, second = step(rope, X, positions, offset)
        reference.assert_close(np.array(first), reference.rotate(rope, X, positions), "float32")
        reference.assert_close(np.array(second), reference.rotate(rope, X, offset + np.arange(8)), "float32")
    assert traces == [ROPE, rw.Rope(16)]


def test_a_rope_as_a_static_argument():
    found = jax.jit(lambda rope, x: rope(x, layout="bshd"), static_argnums=0)(ROPE, X)
    assert_allclose(found, ROPE(X, layout="bshd"), atol=1e-6)


def test_transforms():
    x, expected = jnp.asarray(X), call(X, POSITIONS)
    row = lambda x, positions: ROPE(x, positions=positions, layout="thd")  # noqa: E731
    assert_allclose(jax.vmap(row)(x, POSITIONS), expected, atol=1e-6)
    assert_allclose(jax.lax.scan(lambda _, both: (None, row(*both)), None, (x, POSITIONS))[1], expected, atol=1e-6)
    assert_allclose(jax.jvp(lambda x: call(x, POSITIONS), (x,), (2 * x,))[1], 2 * expected, atol=2e-6)
    gradient = jax.grad(lambda x: (call(x, POSITIONS) ** 2).sum() / 2)(x)
    assert_allclose(gradient, X * ([ROPE.amplitude**2] * 12 + [1] * 4), atol=3e-6)


def test_gradients_reach_float_positions():
    slope = jax.grad(lambda p: rw.Rope(2).cos_sin(p)[1].sum())(jnp.array([0.25, 1000.5]))
    assert_allclose(slope, np.cos([0.25, 1000.5]), atol=1e-6)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("spec", [P("x"), P(None, "x"), P(None, None, "x")], ids=["batch", "sequence", "heads"])
def test_sharding_adds_no_collective(spec, kind):
    mesh = jax.make_mesh((8,), ("x",), (getattr(jax.sharding.AxisType, kind),))
    x = jax.device_put(X, jax.NamedSharding(mesh, spec))
    positions = jax.device_put(POSITIONS, jax.NamedSharding(mesh, P(*spec[:2])))
    for function, where in ((call, positions), (lambda x, offset: ROPE(x, offset=offset, layout="bshd"), 5)):
        compiled = jax.jit(function).lower(x, where).compile()
        for collective in ("all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter"):
            assert collective not in compiled.as_text()
        found = compiled(x, where)
        assert found.sharding.is_equivalent_to(x.sharding, 4)
        assert_allclose(found, function(X, np.asarray(where)), atol=1e-6)


def test_a_rope_is_not_tied_to_its_first_mesh():
    rope, mesh = rw.Rope(16, 4321), jax.make_mesh((8,), ("x",))
    sharded = jax.device_put(X, jax.NamedSharding(mesh, P("x")))
    found = jax.shard_map(lambda x: rope(x, layout="bshd"), mesh=mesh, in_specs=P("x"), out_specs=P("x"))(sharded)
    assert_allclose(found, rope(jnp.asarray(X), layout="bshd"), atol=1e-6)


def test_a_batch_with_sharded_choices():
    batch, which = rw.RopeBatch([rw.Rope(16), rw.Rope(16, 50)]), np.arange(8, dtype=np.int32) % 2
    x, chosen = jax.device_put((X, which), jax.NamedSharding(jax.make_mesh((8,), ("x",)), P("x")))
    assert_allclose(batch(x, which=chosen, layout="bshd"), batch(X, which=which, layout="bshd"), atol=1e-6)


def test_export_with_a_symbolic_length():
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("8, s, 8, 16"), jnp.float32)
    exported = jax.export.export(jax.jit(lambda x: ROPE(x, offset=3, layout="bshd")))(shape)
    assert_allclose(exported.call(X), ROPE(X, offset=3, layout="bshd"), atol=1e-6)


def test_host_positions_are_refused_rather_than_wrapped():
    x = jnp.ones((2, 1, 16))
    for where in ({"positions": np.array([0, 2**31])}, {"positions": [0, -(2**31) - 1]}, {"offset": 2**31 - 1}):
        with pytest.raises(rw.RopeError, match="int32"):
            ROPE(x, layout="thd", **where)


def test_errors_come_at_trace_time():
    with pytest.raises(rw.RopeError, match="positions has shape"):
        jax.eval_shape(call, X, POSITIONS[:, :3])


def test_with_x64():
    with jax.enable_x64():
        positions = np.array([3, 1000])
        found = ROPE(jnp.asarray(X[0, :2], jnp.float64), positions=jnp.asarray(positions), layout="thd")
        assert found.dtype == jnp.float64
        assert_allclose(found, reference.rotate(ROPE, X[0, :2], positions), rtol=0, atol=1e-12)
        assert ROPE(jnp.asarray(X), offset=2**33, layout="bshd", scale=0.5).dtype == jnp.float32


def test_strict_promotion():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        found = rw.Rope(16, 77)(jnp.asarray(X, jnp.bfloat16), offset=3, layout="bshd", scale=0.5)
    assert found.dtype == jnp.bfloat16


@pytest.mark.parametrize("where", ["default", "one device", "mesh"])
def test_eager_calls_upload_their_constants_once(where):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("rows",))
    place = {"default": None, "one device": jax.devices()[1], "mesh": jax.NamedSharding(mesh, P("rows"))}[where]
    rope, (x, positions) = rw.Rope(16, 4321), jax.device_put((X, POSITIONS), place)

    def calls():
        plain = rope(x, offset=3, scale=0.5, layout="bshd")
        return plain, rope(x, positions=positions, layout="bshd"), rope.cos_sin(positions)

    with jax.transfer_guard("disallow"):
        calls()
    with jax.transfer_guard("disallow_explicit"):
        found = calls()[0]
    assert (found.committed, found.devices()) == (x.committed, x.devices())
    reference.assert_close(np.asarray(found), 0.5 * reference.rotate(rope, X, 3 + np.arange(8)), "float32")


def test_constants_do_not_belong_to_the_first_trace():
    rope, x = rw.Rope(16, 8765), jnp.asarray(X)
    with jax.checking_leaks():
        traced = jax.jit(lambda: rope(x, offset=11, layout="bshd"))()
    assert_allclose(rope(x, offset=11, layout="bshd"), traced, atol=1e-6)
