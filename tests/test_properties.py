"""Seeded property tests over schemes, shapes, strides and dtypes."""

import backends
import numpy as np
import pytest
import reference
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import ropewalk as rw

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@st.composite
def ropes(draw):
    pairs, start, after = draw(st.integers(1, 50)), draw(st.integers(0, 5)), draw(st.sampled_from([0, 0, 3, 40]))
    return rw.Rope(
        start + 2 * pairs + after,
        draw(st.floats(10, 1e8)),
        draw(st.sampled_from(list(reference.SCHEMES.values()))),
        rotary_dim=2 * pairs,
        rotary_start=start,
        pairing=draw(st.sampled_from(["half", "interleaved"])),
        reverse=draw(st.booleans()),
    )


seeds = st.integers(0, 2**32 - 1)


def sample(rope, seed):
    rng = np.random.default_rng(seed)
    batch, seq, heads = rng.integers(1, [3, 40, 4], endpoint=True)
    return rng, rng.standard_normal((batch, seq, heads, rope.head_dim)), rng.integers(-(2**30), 2**30, (batch, seq))


def scattered(rng, backend, shape, dtype):
    """A buffer of noise, and a function that takes a view of `shape` from it with random strides."""
    order = rng.permutation(4) if rng.random() < 0.3 else np.append(rng.permutation(3), 3)
    steps = np.append(rng.integers(1, 3, 3), rng.choice([1, 1, 2]))
    signs = rng.choice([1, -1], 4, p=[0.8, 0.2]) if backend.name == "numpy" else np.ones(4, int)
    buffer = backend.put(rng.standard_normal([shape[axis] * steps[i] + 2 for i, axis in enumerate(order)]), dtype)

    def view(array):
        inner = array[tuple(slice(1, -1, step) for step in steps)][tuple(slice(None, None, sign) for sign in signs)]
        return inner.permute(*np.argsort(order)) if torch.is_tensor(inner) else inner.transpose(np.argsort(order))

    return buffer, view


@pytest.mark.parametrize("name", backends.MUTABLE)
@settings(max_examples=40)
@given(ropes(), seeds, st.sampled_from(backends.DTYPES), st.booleans())
def test_any_strides_give_the_reference_and_touch_nothing_else(name, rope, seed, dtype, in_place):
    rng, x, positions = sample(rope, seed)
    with backends.activate(name) as backend:
        source, source_view = scattered(rng, backend, x.shape, dtype)
        target, target_view = (source, source_view) if in_place else scattered(rng, backend, x.shape, dtype)
        exact = reference.rotate(rope, backend.get(source_view(source)), positions[:, :1] + np.arange(x.shape[1]) % 3)
        before, out = backend.get(target), target_view(target)
        given_positions = backend.put(positions[:, :1] + np.arange(x.shape[1]) % 3)
        assert rope(source_view(source), positions=given_positions, layout="bshd", out=out) is out
        reference.assert_close(backend.get(out), exact, dtype)
        outside = ~np.isin(
            np.arange(before.size), backend.get(target_view(backend.put(np.arange(before.size).reshape(before.shape))))
        )
        assert_array_equal(backend.get(target).ravel()[outside], before.ravel()[outside])


@settings(max_examples=8)
@given(ropes(), seeds)
def test_the_frameworks_agree(rope, seed):
    _, x, positions = sample(rope, seed)
    expected = rope(x.astype(np.float32), positions=positions, layout="bshd")
    for name in backends.ALL[1:]:
        with backends.activate(name) as backend:
            found = rope(backend.put(x, "float32"), positions=backend.put(positions), layout="bshd")
            assert_allclose(backend.get(found), expected, rtol=0, atol=2e-6)


@given(ropes(), seeds, st.integers(-(2**40), 2**40))
def test_scores_depend_only_on_relative_position(rope, seed, by):
    rng, q, positions = sample(rope, seed)
    k = rng.standard_normal(q.shape)
    near, far = (
        np.einsum("bshd,bthd->bhst", *rope(q, k, positions=p, layout="bshd")) for p in (positions, positions + by)
    )
    assert_allclose(near, far, rtol=0, atol=1e-12)


@given(ropes(), seeds)
def test_invert_undoes_the_call(rope, seed):
    _, x, positions = sample(rope, seed)
    where = {"positions": positions, "layout": "bshd"}
    assert_allclose(rope.invert(rope(x, **where), **where), x, rtol=0, atol=1e-14)


@given(ropes(), seeds)
def test_backward_is_the_adjoint(rope, seed):
    rng, x, positions = sample(rope, seed)
    x, cotangent = torch.tensor(x, requires_grad=True), torch.tensor(rng.standard_normal(x.shape))
    y = rope(x, positions=positions, layout="bshd", scale=0.3)
    (grad,) = torch.autograd.grad(y, x, cotangent)
    assert (y * cotangent).sum().item() == pytest.approx((x * grad).sum().item(), abs=1e-10)
