"""Bad calls raise the same errors in every framework, before anything is written."""

import backends
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import ropewalk as rw

ROPE = rw.Rope(8)


@pytest.mark.parametrize(
    ("message", "shapes", "arguments"),
    [
        ("layout must be", [(2, 5, 3, 8)], {"layout": "bhds"}),
        ("4 dimensions", [(5, 3, 8)], {}),
        ("head_dim=8", [(2, 5, 3, 16)], {}),
        ("whole heads", [(2, 5, 20)], {"layout": "bsd"}),
        ("same tokens", [(2, 5, 3, 8), (2, 4, 3, 8)], {}),
        ("same tokens", [(2, 5, 3, 8), (1, 5, 3, 8)], {}),
        ("use offset=", [(2, 5, 3, 8)], {"positions": [7]}),
        ("use offset=", [(2, 5, 3, 8)], {"positions": 7}),
        ("use offset=", [(2, 5, 3, 8)], {"positions": [[7], [8]]}),
        ("positions has shape", [(2, 1, 3, 8)], {"positions": [7, 8]}),
        ("positions has shape", [(2, 5, 3, 8)], {"positions": np.zeros((3, 5), int)}),
        ("positions has shape", [(2, 5, 3, 8)], {"positions": np.zeros((3, 2, 5), int)}),
        ("offset has shape", [(2, 5, 3, 8)], {"offset": [1, 2, 3]}),
        ("not both", [(1, 1, 3, 8)], {"positions": [0], "offset": 0}),
        ("16-bit", [(1, 1, 3, 8)], {"positions": np.zeros(1, np.float16)}),
        ("bool", [(1, 1, 3, 8)], {"positions": [True]}),
        ("finite", [(1, 1, 3, 8)], {"positions": [np.nan]}),
        ("64 bits", [(1, 1, 3, 8)], {"positions": [2**70]}),
        ("64 bits", [(1, 1, 3, 8)], {"offset": 2**70}),
        ("scale has 2", [(1, 1, 3, 8)], {"scale": (1, 2)}),
        ("finite", [(1, 1, 3, 8)], {"scale": np.inf}),
    ],
)
def test_shapes_and_values(backend, message, shapes, arguments):
    arrays = [backend.put(np.ones(shape, np.float32)) for shape in shapes]
    with pytest.raises(rw.RopeError, match=message):
        ROPE(*arrays, **{"layout": "bshd"} | arguments)


def test_dtypes(backend):
    x = backend.put(np.ones((2, 1, 8), np.float32))
    with pytest.raises(TypeError, match="int32"):
        ROPE(backend.put(np.ones((2, 1, 8), np.int32)), layout="thd")
    with pytest.raises(TypeError, match="16-bit"):
        ROPE(x, positions=backend.put([0, 1], "bfloat16"), layout="thd")
    with pytest.raises(TypeError, match="bfloat16"):
        ROPE.angles(backend.put([0, 1]), backend.put([0], "bfloat16").dtype)


def test_mixed_frameworks(backend):
    other = backends.Backend("jax" if backend.name not in ("jax", "numpy") else "torch")
    x, y = (each.put(np.ones((2, 1, 8), np.float32)) for each in (backend, other))
    for call in (lambda: ROPE(x, y, layout="thd"), lambda: ROPE(x, positions=other.put([0, 1]), layout="thd")):
        with pytest.raises(TypeError, match="one framework"):
            call()


def test_other_arguments():
    x = torch.ones(2, 1, 8)
    with pytest.raises(rw.RopeError, match="one device"):
        ROPE(x, x.to("meta"), layout="thd")
    with pytest.raises(TypeError, match="list"):
        ROPE([[[1.0] * 8]], layout="thd")
    with pytest.raises(TypeError, match="layout"):
        ROPE.shift(x, by=1)
    with pytest.raises(rw.RopeError, match="pairing"):
        ROPE.convert(x, to=rw.Rope(8, pairing="interleaved"), layout="thd")
    with pytest.raises(rw.RopeError, match="finite"):
        ROPE(x, positions=torch.tensor([0, torch.inf]), layout="thd")
    with pytest.raises(rw.RopeError, match="3 axes"):
        rw.Rope(8, axes=rw.mrope([2, 1, 1])).cos_sin(np.zeros((2, 5), int))


@pytest.mark.parametrize("name", ["jax", "mlx"])
def test_out_on_immutable_arrays(name):
    x = backends.Backend(name).put(np.ones((2, 1, 8), np.float32))
    with pytest.raises(rw.RopeError, match="immutable"):
        ROPE(x, layout="thd", out=x)


def test_bad_outs_leave_everything_as_it_was(mutable):
    values = np.random.default_rng(0).standard_normal((6, 4, 8)).astype(np.float32)
    store = mutable.put(values)
    q, k = store[:5, :2], store[:5, 2:]
    for message, out in [
        ("1 entries for 2", (q,)),
        ("shape", (q, k[:4])),
        ("dtype", (q, mutable.put(values[:5, 2:], "float16"))),
        ("overlaps", (k, q)),
        ("overlaps", (q, q)),
        ("overlaps", (q, store[1:, 2:])),
        ("overlaps", (q, store[:5, 1:3])),
    ]:
        with pytest.raises(rw.RopeError, match=message):
            ROPE(q, k, offset=1, layout="thd", out=out)
    with pytest.raises(rw.RopeError, match="overlaps"):
        ROPE(q, q, offset=1, layout="thd", out=(q, k))
    assert_array_equal(mutable.get(store), values)


def test_an_out_that_overlaps_itself():
    expanded = torch.ones(3, 1, 8).expand(3, 2, 8)
    windows = np.lib.stride_tricks.as_strided(np.ones(64), (3, 2, 8), (64, 32, 8))
    for x in (expanded, windows):
        with pytest.raises(rw.RopeError, match="overlaps itself"):
            ROPE(x, offset=1, layout="thd", out=x)
        assert (x == 1).all()


def test_a_read_only_out():
    x = np.ones((3, 2, 8))
    ROPE(x.copy(), layout="thd", out=x)
    x.flags.writeable = False
    with pytest.raises(rw.RopeError, match="read-only"):
        ROPE(x.copy(), layout="thd", out=x)
    assert ROPE(x, layout="thd").flags.writeable
