"""The launch logic that small inputs never reach, in the interpreter or on a GPU."""

import functools
from unittest import mock

import backends
import numpy as np
import pytest
import reference
import torch

import ropewalk as rw
from ropewalk.frameworks.torch import compiled, kernels

launch = pytest.importorskip("ropewalk.engines.gpu.launch")


@pytest.mark.parametrize(("full_grid", "heads"), [(4096, 1), (32, 2), (16, 4), (4, 8)])
def test_heads_are_spread_for_few_tokens_and_share_angles_for_many(full_grid, heads):
    rope, rng = rw.Rope(128), np.random.default_rng(0)
    arrays = [backends.rounded(rng.standard_normal((1, 13, n, 128)), "float32") for n in (9, 3)]
    with backends.activate("triton") as backend, mock.patch.object(launch, "FULL_GRID", full_grid):
        tilings = []
        with mock.patch.object(launch, "_tiling", lambda *a, f=launch._tiling: tilings.append(f(*a)) or tilings[-1]):
            results = rope(*(backend.put(x, "float32") for x in arrays), offset=2**33, layout="bshd")
    assert [tiling[2] for tiling in tilings] == [heads]
    for x, found in zip(arrays, results, strict=True):
        reference.assert_close(backend.get(found), rope(x, offset=2**33, layout="bshd"), "float32")


def test_later_aligned_calls_go_straight_to_the_compiled_launcher():
    rope, store = rw.Rope(16), torch.zeros(4 * 16 + 1)
    with (
        backends.no_launches(),
        mock.patch.object(kernels, "engine_for", launch.prepare),
        mock.patch.object(launch.kernel, "rotate") as jit,
    ):
        for offset, flat in enumerate((store[:-1], store[:-1], store[1:])):
            x = flat.view(4, 1, 16)
            rope(x, offset=offset, layout="thd", out=x)
    through_jit = jit.__getitem__.return_value
    first, unaligned = through_jit.call_args_list
    (direct,) = through_jit.return_value.__getitem__.return_value.call_args_list
    assert direct.args == ((store.data_ptr(),) * 2, first.args[1].data_ptr(), 1, *first.args[3:])
    assert unaligned.args[2] == 2


def test_plans_are_uploaded_as_real_tensors_while_a_graph_is_traced():
    plan, device = rw.Rope(16, 777)._plan, torch.device("cpu")
    with torch._subclasses.FakeTensorMode():
        compiled._upload_now(plan, device, False)
    with mock.patch.object(launch, "deserialize", side_effect=AssertionError("uploaded again")):
        assert [type(launch.upload(p.serialized, device, False)) for p in (plan, plan.adjoint)] == [torch.Tensor] * 2


@pytest.mark.parametrize("failure", [RuntimeError("Failed to find C compiler"), None])
def test_a_gpu_on_which_triton_fails_takes_the_generic_engine_with_one_warning(failure, recwarn):
    trial, gpu = kernels._try_triton, mock.Mock(is_cpu=False, device=torch.device("cuda", 99))
    with (
        backends.activate("triton") as backend,
        mock.patch.object(kernels, "engine_for", side_effect=failure or kernels.engine_for),
        mock.patch.object(kernels, "_try_triton", lambda _: trial(torch.device(backend.device))),
        mock.patch.object(kernels, "_capability", functools.cache(kernels._capability.__wrapped__)),
        mock.patch.multiple(torch.cuda, get_device_capability=lambda _: (10, 3), is_current_stream_capturing=bool),
    ):
        assert [kernels.has_kernels([gpu]) for _ in range(3)] == [failure is None] * 3
    assert sum("C compiler" in str(warning.message) for warning in recwarn) == (failure is not None)


def test_an_e5m2_cache_keeps_nan_and_rounds_ties_to_even():
    values = torch.arange(-(2**15), 2**15, 16, dtype=torch.int16).view(torch.float16).float().view(-1, 1, 128)
    with backends.activate("triton") as backend:
        v = values.to(backend.device)
        cache = [torch.zeros_like(v, dtype=torch.float8_e5m2) for _ in "kv"]
        rw.attention_inputs(rw.Rope(128), v, v, v, layout="thd", cache=cache, slots=list(range(len(v))))
    expected = values.clamp(-57344, 57344).to(torch.float8_e5m2).float()
    torch.testing.assert_close(cache[1].cpu().float(), expected, rtol=0, atol=0, equal_nan=True)
