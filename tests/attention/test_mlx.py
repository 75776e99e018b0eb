"""What `attend` adds in MLX: transforms, memory under lazy evaluation, and the kernels of a decoded token."""

import io
import re

import numpy as np
import pytest
import reference
import torch
from attention import dense
from attention.test_attend import draw, expected
from numpy.testing import assert_allclose

import ropewalk as rw
from ropewalk.attention.blocks import Softmax
from ropewalk.attention.bounds import KeyBounds
from ropewalk.attention.eager import resolve_method
from ropewalk.attention.method import Turn
from ropewalk.attention.sinks import Sinks

mx = pytest.importorskip("mlx.core")

from ropewalk.attention import mlx as engine  # noqa: E402

ROPE = rw.Rope(16, 100.0)
METHOD = rw.NearFar(32, window=4, block=8, reach=20, sinks=2, sharpening=0.5)
METHODS = pytest.mark.parametrize("method", [METHOD, rw.DynamicYaRN(32)], ids=["nearfar", "stepwise"])


@pytest.fixture(params=[False, True], ids=["blocks", "flash"])
def either_path(request, monkeypatch):
    """The GPU's path runs on the CPU too, where `mx.fast` is the plain formula."""
    monkeypatch.setattr(engine, "_on_gpu", lambda: request.param)
    monkeypatch.setattr(engine, "_FLASH_QUERIES", 20)


def single(arrays):
    return [mx.array(x.astype(np.float32)) for x in arrays]


def call(q, k, v, method=METHOD, **options):
    return rw.attend(ROPE, q, k, v, method, layout="bhsd", **options)


@METHODS
@pytest.mark.parametrize("queries", [1, 55])
def test_values_and_gradients_with_learned_sinks(either_path, method, queries):
    arrays = *draw(ROPE, queries, 60), np.arange(4.0)
    weights = np.random.default_rng(1).normal(size=arrays[0].shape)
    leaves = [torch.tensor(x, requires_grad=True) for x in arrays]
    want = dense.attention(ROPE, *(x[0] for x in leaves[:3]), method, sinks=leaves[3])[None]
    want.backward(torch.tensor(weights))

    def attend(q, k, v, sinks):
        resolved = resolve_method(ROPE, method)
        return engine.attend(resolved, ROPE, Softmax(0.25, sinks=sinks), KeyBounds(None, None), q, k, v)

    (got,), gradients = mx.vjp(attend, single(arrays), single([weights]))
    assert_allclose(got, want.detach(), atol=1e-5)
    for gradient, leaf in zip(gradients, leaves, strict=True):
        assert_allclose(gradient, leaf.grad, atol=2e-5)


@pytest.mark.parametrize("queries", [1, 12])
def test_compiled_with_lengths_on_the_host(queries):
    compiled = mx.compile(lambda *arrays: call(*arrays, lengths=[50, 9], padding=[2, 0]))
    for seed in range(2):
        arrays = draw(ROPE, queries, 60, rows=2, seed=seed)
        assert_allclose(compiled(*single(arrays)), expected(ROPE, *arrays, METHOD, [(2, 50), (0, 9)]), atol=1e-5)


@METHODS
def test_a_long_cache_is_turned_in_tiles(method, monkeypatch):
    monkeypatch.setattr(engine, "_decode_tile", lambda: 32)
    arrays = draw(ROPE, 1, 150)
    assert_allclose(call(*single(arrays), method), expected(ROPE, *arrays, method), atol=1e-5)


@pytest.mark.parametrize("queries", [1, 50])
def test_a_window_that_moves_with_the_query(either_path, queries):
    arrays, method = draw(ROPE, queries, 70), Sinks(2, 20)
    assert_allclose(call(*single(arrays), method), call(*map(torch.tensor, arrays), method), atol=1e-5)


@pytest.mark.parametrize("first", [-(2**31), 2**31 - 9])
def test_the_phase_is_exact_far_out(first):
    (x,) = single(draw(ROPE, 8, 8)[:1])
    want = reference.rotate(ROPE, np.array(x).swapaxes(1, 2), first + np.arange(8)).swapaxes(1, 2)
    assert_allclose(engine._turn(Turn(ROPE), first, x, x.dtype), want, atol=3e-6)


@pytest.mark.parametrize(("queries", "keys"), [(1, 2**15), (256, 2**14)])
def test_memory_stays_below_the_keys(queries, keys):
    q, k = (mx.ones((1, 2, count, 64)) for count in (queries, keys))
    mx.eval(q, k)
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    mx.eval(rw.attend(rw.Rope(64), q, k, k, rw.NearFar(keys // 4), layout="bhsd"))
    assert mx.get_peak_memory() - before < k.nbytes


def test_a_decoded_token_takes_few_kernels():
    mx.export_to_dot(graph := io.StringIO(), call(*single(draw(ROPE, 1, 100))))
    views = {"Slice", "Reshape", "Broadcast", "Transpose", "ExpandDims", "Squeeze", "Flatten", "Unflatten"}
    assert 0 < len([name for name in re.findall(r'label ="(\w+)"', graph.getvalue()) if name not in views]) <= 16
