"""Each framework and engine behind one small interface: NumPy values in, float64 NumPy values out."""

import contextlib
import dataclasses
from unittest import mock

import numpy as np
import pytest
import torch

from ropewalk.engines import launches
from ropewalk.frameworks.torch import kernels

MUTABLE = ["numpy", "torch", "generic", "triton"]
ALL = [*MUTABLE, "jax", "mlx"]
DTYPES = ["float64", "float32", "float16", "bfloat16"]


def rounded(values, dtype):
    """The nearest values that `dtype` holds, as float64."""
    return torch.tensor(np.array(values, np.float64)).to(getattr(torch, dtype)).double().numpy()


class Backend:
    def __init__(self, name):
        self.name = name
        self.device = "cuda" if name == "triton" and torch.cuda.is_available() else "cpu"
        self.on_host = name in ("numpy", "torch")
        self.float64 = name in MUTABLE

    def put(self, values, dtype=None):
        values = np.array(values)
        dtype = dtype or str(values.dtype)
        if self.name == "numpy":
            if not hasattr(np, dtype):
                pytest.importorskip("ml_dtypes")
            return values.astype(dtype)
        if self.name == "jax":
            return pytest.importorskip("jax.numpy").asarray(values, dtype.replace("64", "32"))
        if self.name == "mlx":
            mx = pytest.importorskip("mlx.core")
            return mx.array(values).astype(getattr(mx, dtype.replace("float64", "float32")))
        return torch.tensor(values).to(getattr(torch, dtype)).to(self.device)

    def get(self, array):
        if isinstance(array, torch.Tensor):
            return array.detach().cpu().double().numpy().copy()
        if self.name == "mlx":
            return np.array(array.tolist(), np.float64).reshape(array.shape)
        return np.asarray(array).astype(np.float64)


@contextlib.contextmanager
def no_launches():
    """Start with nothing prepared, and keep nothing."""
    with mock.patch.object(launches, "cache", {}), mock.patch.object(kernels, "recent", {}):
        yield


@contextlib.contextmanager
def activate(name):
    backend = Backend(name)
    with contextlib.ExitStack() as stack:
        if name in ("generic", "triton"):
            stack.enter_context(no_launches())
        if name == "generic":
            stack.enter_context(mock.patch.object(kernels, "has_kernels", lambda operands: False))
        if name == "triton" and backend.device == "cpu":
            interpreter = pytest.importorskip("triton.runtime.interpreter")
            from ropewalk.engines.gpu import attention_launch
            from ropewalk.engines.gpu.launch import prepare

            stack.enter_context(mock.patch("ropewalk.attention.torch.gpu_kernels", lambda device: attention_launch))
            stack.enter_context(mock.patch.object(kernels, "engine_for", prepare))
            stack.enter_context(mock.patch.object(interpreter, "_convert_float", convert_like_hardware))
            stack.enter_context(mock.patch.object(interpreter.InterpreterBuilder, "cast_impl", cast_like_hardware()))
            stack.enter_context(mock.patch.object(interpreter.InterpreterBuilder, "create_dot", dot_like_hardware()))
            stack.enter_context(without_repeated_work(interpreter))
            stack.enter_context(np.errstate(all="ignore"))
        yield backend


@contextlib.contextmanager
def without_repeated_work(interpreter):
    """Spare Triton's interpreter two things that take half of its time and change no result.

    It patches the whole language again at each call of a device function, where once for each module in a launch is
    enough. And it computes overflow checks that it asserts only in debug mode.
    """
    patch_lang, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()
    builder = interpreter.interpreter_builder

    def patch_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch_lang(function)

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    with (
        mock.patch.object(interpreter, "_patch_lang", patch_once),
        mock.patch.object(interpreter.GridExecutor, "__call__", launch_afresh),
        mock.patch.object(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False)),
    ):
        yield


def convert_like_hardware(values, source, target, rounding):
    """The interpreter truncates to the formats that NumPy lacks, where GPUs round to nearest even."""
    names = {"fp8e4nv": "float8_e4m3fn", "fp8e5": "float8_e5m2", "bf16": "bfloat16"}
    source, target = (getattr(torch, names.get(t.name, t.name.replace("fp", "float"))) for t in (source, target))
    converted = torch.tensor(np.ascontiguousarray(values).reshape(-1).view(np.uint8)).view(source).to(target)
    return converted.view(torch.uint8).numpy().view(f"u{target.itemsize}").reshape(values.shape)


def cast_like_hardware():
    from triton.runtime import interpreter

    original = interpreter.InterpreterBuilder.cast_impl

    def cast(self, source, target):
        if "bf16" not in (source.dtype.scalar.name, target.scalar.name):
            return original(self, source, target)
        data = convert_like_hardware(source.data, source.dtype.scalar, target.scalar, None)
        return interpreter.TensorHandle(data.view(interpreter._get_np_dtype(target)), target.scalar)

    return cast


def dot_like_hardware():
    """The interpreter multiplies the bits of bfloat16 as if they were integers."""
    import triton.language as tl
    from triton.runtime import interpreter

    original = interpreter.InterpreterBuilder.create_dot

    def dot(self, first, second, *others):
        return original(self, self.cast_impl(first, tl.float32), self.cast_impl(second, tl.float32), *others)

    return dot
