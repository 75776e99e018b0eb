"""Plain tensors on the CPU and GPU kernels. What a call needs is prepared once for its shapes, strides and dtypes."""

import ctypes
import mmap
import sys
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from importlib.util import find_spec
from operator import call, is_, itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ropewalk.engines.cpu.launch import prepare as prepare_cpu
from ropewalk.engines.form import Form, Numbers, plain_form
from ropewalk.engines.memory import Job, Launch, Memory
from ropewalk.engines.plan import Geometry, Plan
from ropewalk.engines.shapes import check_shapes, dtype_name
from ropewalk.errors import RopeError

MAX_PREPARED = 1024
MAX_RECENT = 4
HUGE_BYTES = 4 << 20

Run = Callable[[Plan, Form, tuple[Tensor, ...], Numbers], tuple[Tensor, ...]]
Replay = Callable[[Plan, tuple[Tensor, ...], Numbers], tuple[Tensor, ...] | None]
"""Runs a call that is like an earlier one, and returns None for any other."""


class _Prepared(NamedTuple):
    launch: Launch
    allocators: list[Callable[[], Tensor]]


prepared: dict[tuple[Any, ...], _Prepared] = {}
recent: dict[Form, tuple[Replay, ...]] = {}

_guards: Any = torch._C._dynamo.guards
_data_ptr = Tensor.data_ptr
_increment_version = torch._C._increment_version


def isolated(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)` on a new thread, where no tracer, transform or dispatch mode is in force."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


@cache
def _capability(device: torch.device) -> tuple[int, int]:
    """The compute capability of a GPU on which Triton works, or (0, 0)."""
    if device.type != "cuda" or not find_spec("triton"):
        return 0, 0
    capability = torch.cuda.get_device_capability(device)
    if capability < (8, 0):
        return capability
    if torch.cuda.is_current_stream_capturing():
        raise RopeError("the first call on this GPU is inside a CUDA graph capture: run it once before capturing")
    try:
        isolated(_try_triton, device)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # such as no C compiler for its launcher, or a GPU that it does not know
        reason = f"{type(error).__name__}: {error}"
        warnings.warn(f"Triton does not work on {device}, so ropewalk is slower there ({reason})", stacklevel=2)
        return 0, 0
    return capability


def _try_triton(device: torch.device) -> None:
    """Turn the pair (1, 0) by one radian."""
    plan = Plan.build(Geometry(2, 0, 1, False, 0), np.ones(1), None, 1.0)
    pair = torch.tensor([[1.0, 0.0]], dtype=torch.float32, device=device)
    (turned,) = run(plan, plain_form("td", 1, False, False, 1, ()), (pair,), Numbers(1), None)
    if not np.allclose(turned.tolist(), [[np.cos(1), np.sin(1)]]):
        raise RuntimeError(f"a trial gave {turned.tolist()}")


def has_kernels(operands: Sequence[Tensor]) -> bool:
    """Whether a kernel exists for the tensors' device and dtypes."""
    if operands[0].is_cpu:
        return True
    # Triton needs compute capability 8.0, and 8.9 for this float8 format.
    needed = (8, 9) if any(x.dtype == torch.float8_e4m3fn for x in operands) else (8, 0)
    return _capability(operands[0].device) >= needed


def can_run(operands: Sequence[Tensor]) -> bool:
    """Whether a kernel may read these plain tensors through their pointers."""
    return has_kernels(operands) and not any(x.is_neg() for x in operands)


def memory_of(tensor: Tensor) -> Memory:
    """Where the tensor's elements lie."""
    size = tensor.itemsize
    return Memory(tuple(tensor.shape), tuple([size * n for n in tensor.stride()]), dtype_name(tensor.dtype), size)


def launch_for(job: Job, device: torch.device) -> Launch:
    """The engine of a device, prepared for a job."""
    if device.type == "cpu":
        return prepare_cpu(job, openmp=True)
    from ropewalk.engines.gpu.launch import prepare as prepare_gpu  # imports Triton

    return prepare_gpu(job, device)


def run(
    plan: Plan, form: Form, operands: tuple[Tensor, ...], numbers: Numbers, record: Run | None
) -> tuple[Tensor, ...]:
    """Check and run a call that no recent replay took, and leave a replay for the next.

    While autograd is tracking the operands, a replay hands the call to `record`, or declines it if that is None.
    """
    key = (form, plan.geometry, operands[0].device, *[(x.shape, x.stride(), x.dtype) for x in operands])
    if (found := prepared.get(key)) is None:
        if len(prepared) >= MAX_PREPARED:
            prepared.clear()
        found = prepared[key] = _prepare(plan.geometry, form, operands)
    replay = _replay(found, plan.geometry, form, operands, record)
    recent[form] = (replay, *recent.get(form, ()))[:MAX_RECENT]
    results = replay(plan, operands, numbers)
    assert results is not None
    return results


def _prepare(geometry: Geometry, form: Form, examples: tuple[Tensor, ...]) -> _Prepared:
    shapes = check_shapes(geometry, form, examples)
    fresh = [torch.empty_like(examples[index]) for index in form.like]
    job = Job(geometry, form, shapes, [memory_of(x) for x in (*examples, *fresh)])
    return _Prepared(launch_for(job, examples[0].device), [_allocator(x) for x in fresh])


def _replay(
    found: _Prepared, geometry: Geometry, form: Form, examples: tuple[Tensor, ...], record: Run | None
) -> Replay:
    """Reading each tensor's layout from Python would take longer than a decode step's whole rotation.

    So the check is the native one behind torch.compile. It covers type, device, dtype, sizes, strides, requires_grad
    and the dispatch keys in force, which torch.func and tracing change. It takes each tensor once.
    """
    launch, allocators = found
    identities = [id(x) for x in examples]
    firsts = [identities.index(identity) for identity in identities]
    again = {index: first for index, first in enumerate(firsts) if index != first}
    distinct, repeats, firsts_of_repeats = map(_picker, (sorted(set(firsts)), list(again), list(again.values())))
    matches = _guards.TensorGuards(*distinct(examples), dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    tracked = any(x.requires_grad for x in examples)
    written = _picker(form.written)

    def replay(plan: Plan, operands: tuple[Tensor, ...], numbers: Numbers) -> tuple[Tensor, ...] | None:
        if again:
            alike = all(map(is_, firsts_of_repeats(operands), repeats(operands))) and matches(*distinct(operands))
        else:
            alike = matches(*operands)
        if not alike or plan.geometry != geometry:
            return None
        if tracked and torch.is_grad_enabled():
            return record(plan, form, operands, numbers) if record else None
        fresh = tuple(map(call, allocators)) if allocators else ()
        arrays = operands + fresh
        pointers = tuple(map(_data_ptr, arrays))
        if 0 in pointers:
            _check_allocated(form, operands)
        launch(plan, arrays, pointers, numbers)
        if form.written:
            _increment_version(written(operands))  # so that autograd notices if it had saved one of these
        return fresh

    return replay


def _picker(indices: Sequence[int]) -> Callable[[tuple[Tensor, ...]], Any]:
    """A function that takes these items of a tuple, as a tuple even if there is one or none."""
    if len(indices) > 1:
        return itemgetter(*indices)
    return itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))


def _check_allocated(form: Form, operands: Sequence[Tensor]) -> None:
    for name, tensor in zip(form.names, operands, strict=True):
        if tensor.numel() and not tensor.data_ptr():
            raise RopeError(f"{name} has no memory: its storage was freed or never allocated")


@cache
def _madvise() -> Any:
    function = ctypes.CDLL(None).madvise
    function.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    return function


def _allocator(like: Tensor) -> Callable[[], Tensor]:
    if not like.is_cpu:
        return partial(torch.empty_strided, like.shape, like.stride(), dtype=like.dtype, device=like.device)
    empty = partial(_guards._empty_strided_cpu, tuple(like.shape), like.stride(), like.dtype)
    return partial(_in_huge_pages, empty) if like.nbytes >= HUGE_BYTES and sys.platform == "linux" else empty


def _in_huge_pages(empty: Callable[[], Tensor]) -> Tensor:
    """Filling a large new tensor is mostly page faults, so ask for huge pages as NumPy does."""
    tensor = empty()
    skipped = -tensor.data_ptr() % mmap.PAGESIZE
    _madvise()(tensor.data_ptr() + skipped, tensor.nbytes - skipped, mmap.MADV_HUGEPAGE)
    return tensor
