"""Choosing an engine for each call on PyTorch tensors."""

import warnings
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ropewalk.engines import generic
from ropewalk.engines.plan import Plan
from ropewalk.engines.signature import CallSignature, Scalars
from ropewalk.engines.values import check_which
from ropewalk.errors import ArrayTypeError, RopeError
from ropewalk.frameworks.base import Framework
from ropewalk.frameworks.torch import autograd, compiled, composite, kernels, private, sharded

_PLAIN = (Tensor, torch.nn.Parameter)
_namespace = lru_cache(maxsize=None)(composite.TorchNamespace)
_with_autograd: Callable[..., tuple[Tensor, ...]] = autograd.Rotation.apply


@lru_cache(maxsize=256)
def _cached_plan_arrays(namespace: generic.Namespace, plan: Plan) -> generic.PlanArrays:
    with torch.inference_mode(False):
        return generic.PlanArrays.of(namespace, plan)


class _Torch(Framework):
    name = "PyTorch"
    module = "torch"
    array_type = Tensor

    def namespace(self, *arrays: Any) -> generic.Namespace:
        return _namespace(arrays[0].device)

    def plan_arrays(self, namespace: generic.Namespace, plan: Plan) -> generic.PlanArrays:
        # Tensors made under a tracer or a transform belong to it, and must not outlive it.
        traced = private.transformed(()) or private.dispatch_modes()
        return generic.PlanArrays.of(namespace, plan) if traced else _cached_plan_arrays(namespace, plan)

    def rotate(
        self, plan: Plan, signature: CallSignature, operands: tuple[Any, ...], scalars: Scalars
    ) -> tuple[Any, ...]:
        """Repeat a recent launch if the call is like it, and otherwise choose an engine."""
        recent = kernels.recent.get(signature, ())
        try:
            for operand in operands:
                if operand.is_nested:  # it has no strides, for which `matches` would abort the process
                    recent = ()
        except AttributeError:  # a list or a NumPy array
            recent = ()
        for geometry, matches, requires_grad, execute in recent:
            if matches(*operands) and geometry == plan.geometry:
                if private.dispatch_modes() or private.may_have_tangents(operands):  # `matches` sees all other modes
                    break
                if not (requires_grad and torch.is_grad_enabled()):
                    return execute(plan, signature, operands, scalars)
                if autograd.has_backward(signature, operands):
                    return _with_autograd((self, execute, plan, signature, scalars), *operands)
                break
        return self._choose(plan, signature, operands, scalars)

    def _choose(
        self, plan: Plan, signature: CallSignature, operands: tuple[Any, ...], scalars: Scalars
    ) -> tuple[Any, ...]:
        """Convert the operands to plain tensors, and run the kernels, their operator or the generic engine."""
        if not all(isinstance(operand, Tensor) for operand in operands):
            namespace = self.namespace(operands[0])
            checked = self.check_operands(
                plan, signature, [_symbolic_as_tensor(x, operands[0].device) for x in operands]
            )
            converted = tuple(namespace.constant(x) if isinstance(x, np.ndarray) else x for x in checked)
            return self.rotate(plan, signature, converted, scalars)
        for name, operand in zip(signature.names, operands, strict=True):
            self.check_array(name, operand)
        if sharded.is_sharded(operands):
            return sharded.rotate_shards(self.rotate, plan, signature, operands, scalars)
        _check_devices(signature, operands)
        tracked = [name for name, x in zip(signature.names, operands, strict=True) if x.requires_grad]
        if not torch.is_grad_enabled():
            tracked = []
        if tracked and signature.written:
            raise RopeError(
                f"{tracked[0]} requires grad, and autograd cannot follow a write to "
                f"{signature.names[signature.written[0]]}: use the returned arrays, or call under torch.no_grad()"
            )
        if private.transformed(operands):
            return self.rotate_generic(plan, signature, operands, scalars)
        eager = not private.dispatch_modes() and all(type(x) in _PLAIN for x in operands) and kernels.can_run(operands)
        differentiable = not tracked or autograd.has_backward(signature, operands)
        if differentiable and (eager or compiled.prefers_kernels(signature, operands)):
            execute = kernels.prepare(plan.geometry, signature, operands) if eager else compiled.record
            if tracked:
                return _with_autograd((self, execute, plan, signature, scalars), *operands)
            return execute(plan, signature, operands, scalars)
        if "which" in signature.names and eager and operands[0].is_cpu:
            check_which(operands[signature.names.index("which")], plan.geometry.ropes)
        return self.rotate_generic(plan, signature, compiled.with_checked_indices(plan, signature, operands), scalars)

    def check_array(self, name: str, array: Any) -> None:
        super().check_array(name, array)
        if array.is_nested:
            raise ArrayTypeError(
                f"{name} is a nested tensor: pass its values() in layout 'thd', at packed_positions(offsets())"
            )
        if array.layout != torch.strided:
            raise ArrayTypeError(f"{name} has layout {array.layout}: pass its to_dense()")

    def compute_table(
        self, kind: str, plan: Plan, positions: Any, shape: tuple[int, ...], dtype: str
    ) -> tuple[Any, ...]:
        if sharded.is_sharded((positions,)):
            raise RopeError(f"{kind} takes plain tensors: pass the DTensor's to_local()")
        traced = private.transformed([positions]) or private.dispatch_modes() or positions.requires_grad
        if kind == "cos_sin" and not traced and type(positions) is Tensor and kernels.can_run([positions]):
            return self.cos_sin_by_kernel(plan, positions, shape, dtype)
        return super().compute_table(kind, plan, positions, shape, dtype)

    def rotate_generic(
        self, plan: Plan, signature: CallSignature, operands: tuple[Any, ...], scalars: Scalars
    ) -> tuple[Any, ...]:
        """The call as ordinary PyTorch operations."""
        namespace = self.namespace(*operands)
        if not torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
            return composite.execute(namespace, plan, self.plan_arrays(namespace, plan), signature, operands, scalars)
        with warnings.catch_warnings():
            # The checks compare traced sizes, and the frequencies are meant to be constants.
            warnings.simplefilter("ignore", torch.jit.TracerWarning)  # type: ignore[attr-defined]
            return composite.execute(namespace, plan, self.plan_arrays(namespace, plan), signature, operands, scalars)


def _symbolic_as_tensor(value: Any, device: torch.device) -> Any:
    """torch.compile makes ints that change symbolic, and NumPy cannot hold those."""
    return torch.tensor(value, device=device) if _is_symbolic(value) else value


def _is_symbolic(value: Any) -> bool:
    return any(map(_is_symbolic, value)) if isinstance(value, list | tuple) else isinstance(value, torch.SymInt)


def _check_devices(signature: CallSignature, operands: tuple[Tensor, ...]) -> None:
    for name, tensor in zip(signature.names, operands, strict=True):
        if tensor.device != operands[0].device:
            raise RopeError(
                f"{signature.names[0]} is on {operands[0].device}, but {name} is on {tensor.device}: "
                "move them to one device"
            )


FRAMEWORK = _Torch()
