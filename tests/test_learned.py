"""`rotate`: the caller's own angles, and their gradients."""

import numpy as np
import pytest
import torch

import ropewalk as rw

RNG = np.random.default_rng(0)


def by_complex_numbers(x, angles, pairing="half", start=0):
    pairs = angles.shape[-1]
    first = start + (np.arange(pairs) if pairing == "half" else 2 * np.arange(pairs))
    second = first + (pairs if pairing == "half" else 1)
    turned, out = (x[..., first] + 1j * x[..., second]) * np.exp(1j * angles), x.copy()
    out[..., first], out[..., second] = turned.real, turned.imag
    return out


@pytest.mark.parametrize("pairing", ["half", "interleaved"])
@pytest.mark.parametrize("layout", ["bshd", "bhsd", "sbhd", "thd"])
def test_angles_for_each_token_row_and_head(backend, layout, pairing):
    def laid_out(values):
        ordered = values[0] if layout == "thd" else values.transpose(["bshd".index(axis) for axis in layout])
        return ordered.astype(np.float32)

    q, k = RNG.normal(size=(2, 3, 4, 10)), RNG.normal(size=(2, 3, 2, 10))
    for rows, heads in ((1, 1), (2, 1), (2, 2)):
        angles = RNG.uniform(-9, 9, (rows, 3, heads, 3))
        given = angles[0, :, 0].astype(np.float32) if rows == 1 else laid_out(angles)
        arrays = (backend.put(laid_out(x)) for x in (q, k))
        results = rw.rotate(*arrays, angles=backend.put(given), layout=layout, pairing=pairing, rotary_start=2)
        for x, result in zip((q, k), results, strict=True):
            expected = by_complex_numbers(x, angles.repeat(x.shape[2] // heads, axis=2), pairing, 2)
            np.testing.assert_allclose(backend.get(result), laid_out(expected), atol=3e-6)


def test_half_precision_is_rounded_once(backend):
    x, angles = backend.put(RNG.normal(size=(5, 2, 8)), "bfloat16"), RNG.uniform(-99, 99, (5, 4)).astype(np.float32)
    result = rw.rotate(x, angles=backend.put(angles), layout="thd")
    assert result.dtype == x.dtype
    expected = by_complex_numbers(backend.get(x), angles[:, None].astype(float))
    np.testing.assert_allclose(backend.get(result), expected, rtol=2**-8, atol=1e-6)


def gradient(framework, loss, values):
    if framework == "torch":
        return torch.func.grad(loss)(values)
    return pytest.importorskip({"jax": "jax", "mlx": "mlx.core"}[framework]).grad(loss)(values)


@pytest.mark.parametrize("backend", ["torch", "jax", "mlx"], indirect=True)
def test_training_rope_mixed_recovers_its_frequencies(backend):
    """Each head has a frequency per pair and axis (arXiv 2403.13298)."""
    grid, x = rw.grid_positions((3, 3)).T - 1.0, RNG.normal(size=(9, 2, 8))
    truth = RNG.uniform(-0.5, 0.5, (2, 2 * 4))
    target = by_complex_numbers(x, (grid @ truth).reshape(9, 2, 4))
    weights = (x[..., :4] ** 2 + x[..., 4:] ** 2).reshape(9, 8)
    steps = 0.25 / (grid.T**2 @ weights)
    grid, x, target, steps, learned = (backend.put(v, "float32") for v in (grid, x, target, steps, 0 * truth))

    def loss(frequencies):
        return ((rw.rotate(x, angles=(grid @ frequencies).reshape(9, 2, 4), layout="thd") - target) ** 2).sum()

    for _ in range(60):
        learned = learned - steps * gradient(backend.name, loss, learned)
    np.testing.assert_allclose(backend.get(learned), truth, atol=1e-3)


def test_gradients_match_differences_and_survive_compilation():
    x, angles = (torch.tensor(RNG.normal(size=size), requires_grad=True) for size in ((3, 4, 6), (3, 2, 2)))

    def call(x, angles):
        return rw.rotate(x, angles=angles, layout="thd", pairing="interleaved")

    assert torch.autograd.gradcheck(call, (x, angles), check_forward_ad=True)
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(*(torch.autograd.grad(f(x, angles).sum(), (x, angles)) for f in (call, compiled)))


@pytest.mark.parametrize(
    ("angles", "layout", "message"),
    [
        (np.ones((3, 3, 2)), "bshd", r"\[tokens, pairs\] or have all"),
        (np.ones((1, 2)), "bshd", "the same tokens"),
        (np.ones((1, 3, 2, 2)), "bshd", "divides"),
        (np.ones((3, 5)), "bshd", "5 pairs"),
        (np.ones((3, 2), np.float16), "bshd", "float32"),
        (torch.ones(3, 2), "bshd", "one framework"),
        (np.ones((3, 2)), "bsd", "how wide a head is"),
    ],
)
def test_bad_angles(angles, layout, message):
    with pytest.raises(rw.RopeError, match=message):
        rw.rotate(np.ones((3, 3, 3, 8)), angles=angles, layout=layout)


@pytest.mark.parametrize("scheme", [rw.Custom, rw.PerPair])
@pytest.mark.parametrize("backend", ["torch", "jax", "mlx"], indirect=True)
def test_a_scheme_refuses_frequencies_that_are_being_learned(backend, scheme):
    values = backend.put([1.0, 0.5], "float32")
    with pytest.raises(rw.RopeError, match=r"rw\.rotate"):
        gradient(backend.name, scheme, values)
    assert scheme(values.tolist()) == scheme(np.array([1, 0.5]))
    with pytest.raises(rw.RopeError, match=r"rw\.rotate"):
        scheme(torch.nn.Parameter(torch.ones(2)))
