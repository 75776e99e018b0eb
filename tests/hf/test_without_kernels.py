"""Models on a device that has no kernel, where each operation is a launch and each read a stall."""

import copy
from collections import Counter
from unittest import mock

import backends
import pytest
import torch
from hf import tiny
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import ropewalk as rw
from ropewalk.hf.rotary import TableBuilder, TableFormat, check_positions


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.counts[function.overloadpacket.__name__] += not function.is_view
        return function(*args, **kwargs or {})


def counted(model, ids):
    # Under a mode that it knows of, ropewalk would upload its constants again.
    with torch.no_grad(), mock.patch("ropewalk.frameworks.torch.private.dispatch_modes", int):
        model(ids)
        with Operations() as operations:
            return model(ids).logits, operations.counts


@pytest.mark.parametrize("family", ["llama", "gpt_neox", "cohere", "gpt_oss", "deepseek_v3"])
def test_a_patched_model_launches_and_reads_no_more_than_the_stock_one(family):
    stock, ids = tiny.build(family), torch.arange(3, 12)[None]
    patched = rw.patch(copy.deepcopy(stock))
    with backends.activate("generic"):
        (expected, before), (found, after) = counted(stock, ids), counted(patched, ids)
    assert_close(found, expected)
    assert after.total() <= before.total(), (after - before, before - after)
    assert after["_local_scalar_dense"] == before["_local_scalar_dense"]


@pytest.mark.parametrize("style", ["halves", "neighbours", "pairs", "complex"])
@pytest.mark.parametrize(
    ("axes", "shape"), [(None, (2, 50)), (rw.mrope([8, 12, 12]), (3, 2, 50)), (rw.mrope([16, 16]), (50,))]
)
def test_the_tables_stay_exact_at_any_position(style, axes, shape):
    builder = TableBuilder(TableFormat(0, style, float32=True), rw.Rope(64, scaling=rw.YaRN(4, 64), axes=axes))
    positions = torch.randint(2**31, shape, generator=torch.Generator().manual_seed(0), dtype=torch.int32)
    expected = builder(torch.zeros(1, dtype=torch.float64), positions)
    with backends.activate("generic"):
        assert_close(builder(torch.zeros(1), positions), expected, atol=5e-7, rtol=0, check_dtype=False)


def test_an_accelerator_checks_the_length_by_itself():
    positions = torch.arange(28, 32)[None]
    with mock.patch.object(torch.Tensor, "is_cpu", False):
        with Operations() as operations:
            assert check_positions(positions, 32) is positions
        assert not operations.counts["_local_scalar_dense"]
        with pytest.raises(RuntimeError, match="past the length"):
            check_positions(positions + 1, 32)
        with pytest.raises(rw.RopeError, match="needs 33 positions"):
            check_positions(torch.arange(33)[None], 32)
        with mock.patch("ropewalk.hf.rotary.private.device_assertion", return_value=None), pytest.raises(rw.RopeError):
            check_positions(positions + 1, 32)
