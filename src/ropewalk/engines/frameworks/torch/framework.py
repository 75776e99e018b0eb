"""Choosing a path for each call."""

import warnings
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ropewalk.engines import generic
from ropewalk.engines.form import Form, Numbers
from ropewalk.engines.frameworks.base import Framework
from ropewalk.engines.frameworks.torch import autograd, compiled, composite, kernels, private, sharded
from ropewalk.engines.plan import Plan
from ropewalk.engines.values import check_which
from ropewalk.errors import ArrayTypeError, RopeError

_PLAIN = (Tensor, torch.nn.Parameter)
_space = lru_cache(maxsize=None)(composite.Space)
_recorded: Callable[..., tuple[Tensor, ...]] = autograd.Rotation.apply


@lru_cache(maxsize=256)
def _kept_tables(space: generic.Namespace, plan: Plan) -> generic.Tables:
    with torch.inference_mode(False):
        return generic.Tables.of(space, plan)


class _Torch(Framework):
    name = "PyTorch"
    array_type = Tensor

    def space(self, *arrays: Any) -> generic.Namespace:
        return _space(arrays[0].device)

    def tables(self, space: generic.Namespace, plan: Plan) -> generic.Tables:
        # Tensors made under a tracer or a transform belong to it, and must not outlive it.
        traced = private.transformed(()) or private.dispatch_modes()
        return generic.Tables.of(space, plan) if traced else _kept_tables(space, plan)

    def run(self, plan: Plan, form: Form, operands: tuple[Any, ...], numbers: Numbers) -> tuple[Any, ...]:
        """Repeat a recent launch if the call is like it, and otherwise choose an engine."""
        for geometry, matches, requires_grad, launch in kernels.recent.get(form, ()):
            if matches(*operands) and geometry == plan.geometry:
                if private.dispatch_modes() or private.may_have_tangents(operands):  # `matches` sees all other modes
                    break
                if not (requires_grad and torch.is_grad_enabled()):
                    return kernels.run(launch, plan, form, operands, numbers)
                if autograd.has_backward(form, operands):
                    return _recorded((self, partial(kernels.run, launch), plan, form, numbers), *operands)
                break
        return self._choose(plan, form, operands, numbers)

    def _choose(self, plan: Plan, form: Form, operands: tuple[Any, ...], numbers: Numbers) -> tuple[Any, ...]:
        """Bring the operands down to plain tensors, and run the kernels, their operator or the generic engine."""
        if not all(isinstance(operand, Tensor) for operand in operands):
            space = self.space(operands[0])
            gathered = self.gather(plan, form, [_symbolic_as_tensor(x, operands[0].device) for x in operands])
            adopted = tuple(space.constant(x) if isinstance(x, np.ndarray) else x for x in gathered)
            return self.run(plan, form, adopted, numbers)
        for name, operand in zip(form.names, operands, strict=True):
            self.check_array(name, operand)
        if sharded.is_sharded(operands):
            return sharded.run(self.run, plan, form, operands, numbers)
        _check_devices(form, operands)
        tracked = [name for name, x in zip(form.names, operands, strict=True) if x.requires_grad]
        if not torch.is_grad_enabled():
            tracked = []
        if tracked and form.written:
            raise RopeError(
                f"{tracked[0]} requires grad, and autograd cannot follow a write to {form.names[form.written[0]]}: "
                "use the returned arrays, or call under torch.no_grad()"
            )
        if private.transformed(operands):
            return self.run_generic(plan, form, operands, numbers)
        eager = not private.dispatch_modes() and all(type(x) in _PLAIN for x in operands) and kernels.can_run(operands)
        if (eager or compiled.prefers_kernels(form, operands)) and (
            not tracked or autograd.has_backward(form, operands)
        ):
            run = partial(kernels.run, kernels.prepare(plan.geometry, form, operands)) if eager else compiled.run
            return (
                _recorded((self, run, plan, form, numbers), *operands)
                if tracked
                else run(plan, form, operands, numbers)
            )
        if "which" in form.names and eager and operands[0].is_cpu:
            check_which(operands[form.names.index("which")], plan.geometry.ropes)
        return self.run_generic(plan, form, compiled.with_checked_indices(plan, form, operands), numbers)

    def check_array(self, name: str, array: Any) -> None:
        super().check_array(name, array)
        if array.is_nested:
            raise ArrayTypeError(
                f"{name} is a nested tensor: pass its values() in layout 'thd', at packed_positions(offsets())"
            )
        if array.layout != torch.strided:
            raise ArrayTypeError(f"{name} has layout {array.layout}: pass its to_dense()")

    def evaluate(self, kind: str, plan: Plan, positions: Any, shape: tuple[int, ...], dtype: str) -> tuple[Any, ...]:
        if sharded.is_sharded((positions,)):
            raise RopeError(f"{kind} takes plain tensors: pass the DTensor's to_local()")
        watched = private.transformed([positions]) or private.dispatch_modes() or positions.requires_grad
        if kind == "cos_sin" and not watched and type(positions) is Tensor and kernels.can_run([positions]):
            return self.rotate_unit(plan, positions, shape, dtype)
        return super().evaluate(kind, plan, positions, shape, dtype)

    def run_generic(self, plan: Plan, form: Form, operands: tuple[Any, ...], numbers: Numbers) -> tuple[Any, ...]:
        """The call as ordinary PyTorch operations."""
        space = self.space(*operands)
        if not torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
            return composite.run(space, plan, self.tables(space, plan), form, operands, numbers)
        with warnings.catch_warnings():
            # The checks compare traced sizes, and the frequencies are meant to be constants.
            warnings.simplefilter("ignore", torch.jit.TracerWarning)  # type: ignore[attr-defined]
            return composite.run(space, plan, self.tables(space, plan), form, operands, numbers)


def _symbolic_as_tensor(value: Any, device: torch.device) -> Any:
    """torch.compile makes ints that change symbolic, and NumPy cannot hold those."""
    return torch.tensor(value, device=device) if _is_symbolic(value) else value


def _is_symbolic(value: Any) -> bool:
    return any(map(_is_symbolic, value)) if isinstance(value, list | tuple) else isinstance(value, torch.SymInt)


def _check_devices(form: Form, operands: tuple[Tensor, ...]) -> None:
    for name, tensor in zip(form.names, operands, strict=True):
        if tensor.device != operands[0].device:
            raise RopeError(
                f"{form.names[0]} is on {operands[0].device}, but {name} is on {tensor.device}: move them to one device"
            )


FRAMEWORK = _Torch()
