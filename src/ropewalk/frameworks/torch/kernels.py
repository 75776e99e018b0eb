"""Plain tensors on the CPU and GPU kernels. What a call needs is prepared once for its shapes, strides and dtypes."""

import ctypes
import mmap
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib.util import find_spec
from operator import call, itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from ropewalk.engines import launches
from ropewalk.engines.cpu.launch import prepare as prepare_cpu
from ropewalk.engines.job import ArrayMeta, Job, Launch
from ropewalk.engines.plan import Geometry, Plan
from ropewalk.engines.shapes import dtype_name
from ropewalk.engines.signature import CallSignature, Scalars, plain_signature
from ropewalk.errors import RopeError
from ropewalk.frameworks.torch import private

MAX_RECENT = 4
HUGE_BYTES = 4 << 20

PreparedCall = Callable[[Plan, CallSignature, tuple[Tensor, ...], Scalars], tuple[Tensor, ...]]
"""Carries out a call, and returns its new tensors."""

recent: dict[CallSignature, tuple[tuple[Geometry, Callable[..., bool], bool, PreparedCall], ...]] = {}
"""A short cut past `launches.cache`: each signature's last calls, as (geometry, operand test, requires_grad, call)."""

_data_ptr = Tensor.data_ptr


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
        private.on_new_thread(_try_triton, device)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # such as no C compiler for its launcher, or a GPU that it does not know
        reason = f"{type(error).__name__}: {error}"
        warnings.warn(f"Triton does not work on {device}, so ropewalk is slower there ({reason})", stacklevel=2)
        return 0, 0
    return capability


def _try_triton(device: torch.device) -> None:
    """Rotate the pair (1, 0) by one radian."""
    plan = Plan.build(Geometry(2, 0, 1, False, 0), np.ones(1), None, 1.0)
    pair = torch.tensor([[1.0, 0.0]], dtype=torch.float32, device=device)
    signature = plain_signature("td", 1, False, False, 1, ())
    (turned,) = prepare(plan.geometry, signature, (pair,))(plan, signature, (pair,), Scalars(1))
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


def has_memory(tensor: Tensor) -> bool:
    """Batched gradients, known zeros and meta tensors look like plain tensors, but have nothing to point at."""
    try:
        return tensor.data_ptr() != 0
    except RuntimeError:
        return False


def meta_of(tensor: Tensor) -> ArrayMeta:
    """The tensor's shape, byte strides and dtype."""
    size = tensor.itemsize
    return ArrayMeta(tuple(tensor.shape), tuple([size * n for n in tensor.stride()]), dtype_name(tensor.dtype), size)


def engine_for(job: Job, device: torch.device) -> Launch:
    """The engine of a device, prepared for a job."""
    if device.type == "cpu":
        return prepare_cpu(job, openmp=True)
    from ropewalk.engines.gpu.launch import prepare as prepare_gpu  # imports Triton

    return prepare_gpu(job, device)


def prepare(geometry: Geometry, signature: CallSignature, operands: tuple[Tensor, ...]) -> PreparedCall:
    """Check a call, and find the function that runs it. That also becomes the signature's most recent."""
    key = (signature, geometry, operands[0].device, *[(x.shape, x.stride(), x.dtype) for x in operands])
    execute: PreparedCall = launches.cache.get(key) or launches.add(key, _build(geometry, signature, operands))
    entry = geometry, _matcher(operands), any(x.requires_grad for x in operands), execute
    recent[signature] = (entry, *recent.get(signature, ()))[:MAX_RECENT]
    return execute


def _build(geometry: Geometry, signature: CallSignature, examples: tuple[Tensor, ...]) -> PreparedCall:
    outputs = [torch.empty_like(examples[index]) for index in signature.allocate_like]
    launch = engine_for(Job(geometry, signature, [meta_of(x) for x in (*examples, *outputs)]), examples[0].device)
    allocate = _allocate_all([_allocator(x) for x in outputs]) if outputs else None
    written = _picker(signature.written) if signature.written else None

    def execute(
        plan: Plan, signature: CallSignature, operands: tuple[Tensor, ...], scalars: Scalars
    ) -> tuple[Tensor, ...]:
        allocated = allocate() if allocate else ()
        arrays = operands + allocated
        pointers = (*map(_data_ptr, arrays),)
        if not all(pointers):
            _check_allocated(signature, operands)
        launch(plan, arrays, pointers, scalars)
        if written:
            increment_version(written(operands))  # so that autograd notices if it had saved one of these
        return allocated

    return execute


def _matcher(examples: tuple[Tensor, ...]) -> Callable[..., bool]:
    """`private.matcher` for operands of which some may be the same tensor, as in a call in place."""
    identities = [id(x) for x in examples]
    firsts = [identities.index(identity) for identity in identities]
    repeats = [(index, first) for index, first in enumerate(firsts) if index != first]
    distinct = _picker(sorted(set(firsts)))
    matches_distinct = private.matcher(*distinct(examples))

    def matches(*tensors: Tensor) -> bool:
        for index, first in repeats:
            if tensors[index] is not tensors[first]:
                return False
        return matches_distinct(*distinct(tensors))

    return matches if repeats else matches_distinct


def _picker(indices: Sequence[int]) -> Callable[[tuple[Tensor, ...]], Any]:
    """A function that takes these items of a tuple, as a tuple even if there is one or none."""
    if len(indices) > 1:
        return itemgetter(*indices)
    return itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))


def _check_allocated(signature: CallSignature, operands: Sequence[Tensor]) -> None:
    for name, tensor in zip(signature.names, operands, strict=True):
        if tensor.numel() and not tensor.data_ptr():
            raise RopeError(f"{name} has no memory: its storage was freed or never allocated")


@cache
def _madvise() -> Any:
    function = ctypes.CDLL(None).madvise
    function.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    return function


def _allocate_all(allocators: Sequence[Callable[[], Tensor]]) -> Callable[[], tuple[Tensor, ...]]:
    """A function that makes one tensor with each allocator. The usual counts are spelled out, which saves 0.1 us."""
    match allocators:
        case [only]:
            return lambda: (only(),)
        case [first, second]:
            return lambda: (first(), second())
    return lambda: (*map(call, allocators),)


def _allocator(like: Tensor) -> Callable[[], Tensor]:
    empty = private.allocator(like)
    huge = like.is_cpu and like.nbytes >= HUGE_BYTES and sys.platform == "linux"
    return partial(_in_huge_pages, empty) if huge else empty


def _in_huge_pages(empty: Callable[[], Tensor]) -> Tensor:
    """Filling a large new tensor is mostly page faults, so ask for huge pages as NumPy does."""
    tensor = empty()
    skipped = -tensor.data_ptr() % mmap.PAGESIZE
    _madvise()(tensor.data_ptr() + skipped, tensor.nbytes - skipped, mmap.MADV_HUGEPAGE)
    return tensor
