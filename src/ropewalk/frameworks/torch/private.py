"""Every private PyTorch name that ropewalk uses.

Each is tried once against a known answer. If it is gone or has changed, a slower public route takes its place.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache, partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

Found = TypeVar("Found")
Flash = Callable[..., tuple[Tensor, ...]]


def on_new_thread(function: Callable[..., Found], *arguments: Any) -> Found:
    """`function(*arguments)` on a new thread, where no tracer, transform or dispatch mode is active."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def _found_or(find: Callable[[], Found | None], fallback: Found) -> Found:
    """The private function that `find` looks up and tests, or `fallback` if `find` returns None or raises."""
    try:
        return on_new_thread(find) or fallback
    except Exception:
        return fallback


def _find_dispatch_modes() -> Callable[[], int] | None:
    count = torch._C._len_torch_dispatch_stack
    with torch.utils._python_dispatch.TorchDispatchMode():  # type: ignore[no-untyped-call]
        inside = count()
    return count if inside and not count() else None


def _find_transforms_active() -> Callable[[], bool] | None:
    active, inside = torch._C._are_functorch_transforms_active, []
    torch.func.functionalize(lambda: inside.append(active()))()
    return active if inside[0] and not active() else None


def _find_dual_level() -> Callable[[Sequence[Any]], bool] | None:
    def active(operands: Sequence[Any]) -> bool:
        return forward_ad._current_level >= 0

    if active(()):  # levels cannot be nested
        return active
    with forward_ad.dual_level():
        return active if active(()) else None


def _has_tangents(operands: Sequence[Any], /) -> bool:
    return any(isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in operands)  # type: ignore[no-untyped-call]


def _find_guards() -> Callable[..., Callable[..., bool]] | None:
    guards = torch._C._dynamo.guards.TensorGuards

    def matcher(*examples: Tensor) -> Any:
        return guards(*examples, dynamic_dims_sizes=None, dynamic_dims_strides=None).check

    x = torch.zeros(2, 2, dtype=torch.float32, device="cpu")
    matches = matcher(x)
    unlike = [x[:1], x.T, x.int(), torch.empty_like(x, device="meta"), x.clone().requires_grad_(), x.to_sparse(), 0]
    answers = [matches(other) for other in unlike]
    torch.func.functionalize(lambda: answers.append(matches(x)))()
    return matcher if matches(x.clone()) and not any(answers) else None


def _never_matches(*examples: Tensor) -> Callable[..., bool]:
    return lambda *tensors: False


def _public_allocator(like: Tensor) -> Callable[[], Tensor]:
    return partial(torch.empty_strided, like.shape, like.stride(), dtype=like.dtype, device=like.device)


def _find_allocator() -> Any:
    empty = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]

    def allocator(like: Tensor) -> Callable[[], Tensor]:
        return partial(empty, tuple(like.shape), like.stride(), like.dtype) if like.is_cpu else _public_allocator(like)

    like = torch.zeros(2, 3, dtype=torch.float16, device="cpu").T
    made = allocator(like)().zero_()
    return allocator if (made.stride(), made.dtype) == (like.stride(), like.dtype) and made.equal(like) else None


def _find_compile_context() -> Callable[[], bool] | None:
    current = torch._guards.CompileContext.try_get
    return (lambda: current() is not None) if current() is None else None


# Nothing public tells of these two. Without them every call counts as traced, and takes the generic engine.
dispatch_modes: Callable[[], int] = _found_or(_find_dispatch_modes, lambda: 1)
"""How many dispatch modes are active, such as those of fake tensors and `make_fx`."""
transforms_active: Callable[[], bool] = _found_or(_find_transforms_active, lambda: True)
"""Whether a transform of `torch.func` is active."""

may_have_tangents: Callable[[Sequence[Any]], bool] = _found_or(_find_dual_level, _has_tangents)
"""Whether forward AD may be following any of the operands. Asking each costs a serving call over a microsecond."""

matcher: Callable[..., Callable[..., bool]] = _found_or(_find_guards, _never_matches)
"""From distinct example tensors, a native test of whether others are like them.

It covers type, device, dtype, sizes, strides, requires_grad and the active dispatch keys, which `torch.func` and
tracing change. Reading all that from Python takes longer than a decode step's whole rotation.
"""

allocator: Callable[[Tensor], Callable[[], Tensor]] = _found_or(_find_allocator, _public_allocator)
"""A maker of new tensors with the shape and strides of a dense one. `empty_like` makes a decode step 13% slower."""

compiling: Callable[[], bool] = _found_or(_find_compile_context, torch.compiler.is_compiling)
"""Whether torch.compile is tracing on this thread. The public flag is shared by all threads."""


def transformed(operands: Sequence[Any]) -> bool:
    """Whether torch.func, forward AD or jit.trace is at work. None of them can see through a kernel."""
    return transforms_active() or may_have_tangents(operands) or torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]


@cache
def device_assertion(device: torch.device) -> Callable[[Tensor, str], None] | None:
    """A function that has the device fail unless a boolean scalar is true, with no wait for it; or None."""

    def find() -> Any:
        check: Any = torch._assert_async
        check(torch.ones((), dtype=torch.bool, device=device), "")
        try:
            check(torch.zeros((), dtype=torch.bool, device="cpu"), "")
        except RuntimeError:
            return check
        return None

    return _found_or(find, None)


def assert_in_export(condition: Any) -> None:
    """Have an exported graph test a symbolic condition as it runs."""
    getattr(torch, "_check", bool)(condition)  # `bool` stops the export, where skipping would lose the test


@lru_cache(maxsize=64)
def flash_attention(device: torch.device, dtype: torch.dtype, width: int) -> Flash | None:
    """The operator behind `scaled_dot_product_attention`, which also returns the log-sum-exp, or None."""
    aten = torch.ops.aten

    def efficient(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> tuple[Tensor, ...]:
        values, lse = aten._scaled_dot_product_efficient_attention(q, k, v, None, True, **options)[:2]
        return values, lse[:, :, : q.shape[2]]  # it is padded

    names = {"cpu": "_scaled_dot_product_flash_attention_for_cpu", "cuda": "_scaled_dot_product_flash_attention"}
    if device.type not in names:
        return None
    # Each takes only some devices, dtypes and sizes.
    ones = torch.ones(1, 1, 2, width, dtype=dtype, device=device)
    for flash in (getattr(aten, names[device.type], None), efficient):
        try:
            lse = flash(ones, ones, ones, is_causal=True, scale=1 / width)[1]  # type: ignore[misc]
            if np.allclose(lse.tolist(), [[[1, 1 + np.log(2)]]], atol=1e-2):
                return flash
        except (AttributeError, RuntimeError, TypeError, ValueError):
            continue
    return None
