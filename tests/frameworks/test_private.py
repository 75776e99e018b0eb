"""An upgrade may remove any private name, or change what it does. Results stay right."""

import contextlib
import importlib
import re
import sys
from pathlib import Path
from unittest import mock

import backends
import numba
import numpy as np
import pytest
import reference
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import ropewalk as rw
from ropewalk.engines.cpu import compiler, formats
from ropewalk.engines.cpu import private as numba_private
from ropewalk.frameworks import numpy as numpy_framework
from ropewalk.frameworks.torch import private

ROPE = rw.Rope(16)
X = torch.randn(5, 2, 16, generator=torch.Generator().manual_seed(0))
EXPECTED = torch.from_numpy(reference.rotate(ROPE, X.numpy(), 7 + np.arange(5))).float()


def call(x):
    return ROPE(x, offset=7, layout="thd")


def test_private_names_stay_in_their_files():
    pattern = r"\b(torch|forward_ad|aten|gguf|jax|mx)(\.\w+)*\._[a-zA-Z]|from (torch|gguf)\S* import _|numba\.core"
    files = [path for path in Path(rw.__file__).parent.rglob("*.py") if path.name != "private.py"]
    assert [path for path in files if re.search(pattern, path.read_text())] == []


@contextlib.contextmanager
def upgraded(owner, name, replacement):
    """ropewalk as it starts without `name`. PyTorch itself still needs it, so it is back for the calls."""
    with mock.patch.dict(vars(private)), backends.no_launches():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(owner, name, replacement) if replacement else patch.delattr(owner, name)
            importlib.reload(private)
            private.device_assertion(X.device)
        yield


def test_each_private_name_is_in_use_today():
    assert (private.dispatch_modes(), private.transforms_active()) == (0, False)
    assert private.matcher(X)(X.clone())
    assert private.may_have_tangents is not private._has_tangents
    assert private.allocator is not private._public_allocator
    assert private.compiling is not torch.compiler.is_compiling
    assert private.device_assertion(X.device) and private.flash_attention(X.device, X.dtype, 16)


@pytest.mark.parametrize(
    ("owner", "name", "replacement"),
    [
        (torch._C, "_len_torch_dispatch_stack", None),
        (torch._C, "_len_torch_dispatch_stack", lambda: 0),
        (torch.utils._python_dispatch, "TorchDispatchMode", None),
        (torch._C, "_are_functorch_transforms_active", None),
        (torch._C, "_are_functorch_transforms_active", lambda: False),
        (forward_ad, "_current_level", None),
        (torch._C._dynamo.guards, "TensorGuards", None),
        (torch._C._dynamo.guards, "TensorGuards", lambda *_, **__: mock.Mock(check=lambda *_: True)),
        (torch._C._dynamo.guards, "_empty_strided_cpu", None),
        (torch._C._dynamo.guards, "_empty_strided_cpu", lambda shape, *_: torch.empty(shape)),
        (torch._guards, "CompileContext", None),
    ],
)
def test_without_a_name_of_pytorch(owner, name, replacement):
    with upgraded(owner, name, replacement):
        for x, expected in ((X, EXPECTED), (X, EXPECTED), (X[:2, :1], EXPECTED[:2, :1])):
            assert_close(call(x), expected)
        leaf = X.clone().requires_grad_()
        assert_close(torch.autograd.grad(call(leaf), leaf, EXPECTED)[0], X)
        with forward_ad.dual_level():
            assert_close(forward_ad.unpack_dual(call(forward_ad.make_dual(X, 2 * X))).tangent, 2 * EXPECTED)
        assert_close(torch.func.vmap(call)(X[None])[0], EXPECTED)
        assert_close(make_fx(call)(X)(-X), -EXPECTED)
        torch.compiler.reset()
        assert_close(torch.compile(call, fullgraph=True, backend="aot_eager")(X), EXPECTED)


@pytest.mark.parametrize("replacement", [None, lambda *_: None])
def test_without_the_assertion_on_the_device(replacement):
    with upgraded(torch, "_assert_async", replacement):
        assert private.device_assertion(X.device) is None


@pytest.mark.parametrize("operator", [None, lambda q, *_, **__: (q, q[..., 0])])
def test_without_the_flash_operators(operator, monkeypatch):
    q = torch.randn(1, 2, 40, 16, generator=torch.Generator().manual_seed(0))
    expected = rw.attend(ROPE, q, q, q, rw.NearFar(16), layout="bhsd")
    monkeypatch.setattr(torch.ops.aten, "_scaled_dot_product_flash_attention_for_cpu", operator)
    monkeypatch.setattr(private, "flash_attention", private.flash_attention.__wrapped__)
    assert private.flash_attention(q.device, q.dtype, 16) is None
    assert_close(rw.attend(ROPE, q, q, q, rw.NearFar(16), layout="bhsd"), expected)


@pytest.mark.parametrize(
    "name",
    ["caching.FunctionCache", "caching.CompileResultCacheImpl", "caching.Cache._load_overload", "serialize.dumps",
     "ccallback.CFunc"],
)  # fmt: skip
def test_without_a_name_of_numba(name, monkeypatch, tmp_path):
    call(X)
    cfunc, module = numba.cfunc, f"numba.core.{name.partition('.')[0]}"
    original = sys.modules[module]
    if name.count(".") > 1:
        monkeypatch.delattr(f"numba.core.{name}")
    else:  # gone for ropewalk, while Numba's own modules keep what they hold
        monkeypatch.setitem(
            sys.modules, module, mock.Mock(spec=set(vars(original)) - {name.partition(".")[2]}, wraps=original)
        )

    def public(*arguments, **options):
        monkeypatch.setitem(sys.modules, module, original)
        return cfunc(*arguments, **options)

    monkeypatch.setattr(numba, "cfunc", public)
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(numba_private, "_cache_class", numba_private._cache_class.__wrapped__)
    monkeypatch.setattr(compiler, "fill_kernel", compiler.fill_kernel.__wrapped__)
    with backends.no_launches():
        assert_close(call(X), EXPECTED)


def test_an_unknown_target_gets_code_for_any_cpu():
    assert formats.Target.of(object()) == formats.Target(False, 128)


def test_another_layout_of_the_array_struct(monkeypatch):
    assert numpy_framework._pointers is numpy_framework._struct_pointers
    monkeypatch.setattr(numpy_framework, "_HEADER", numpy_framework._HEADER + 8)
    monkeypatch.setattr(numpy_framework, "_pointers", numpy_framework._pointer_reader())
    assert_close(torch.from_numpy(call(X.numpy())), EXPECTED)
