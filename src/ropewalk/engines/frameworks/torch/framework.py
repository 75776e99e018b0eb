"""Choosing a path for each call."""

import warnings
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

from ropewalk.engines import generic
from ropewalk.engines.form import Form, Numbers
from ropewalk.engines.frameworks.base import Framework
from ropewalk.engines.frameworks.torch import autograd, compiled, composite, kernels, sharded
from ropewalk.engines.plan import Plan
from ropewalk.engines.values import check_which
from ropewalk.errors import ArrayTypeError, RopeError

_PLAIN = (Tensor, torch.nn.Parameter)
_transforms_active = torch._C._are_functorch_transforms_active
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_tracing = torch._C._is_tracing
_space = lru_cache(maxsize=None)(composite.Space)


def _transformed() -> bool:
    """Whether torch.func, forward AD or jit.trace is at work. None of them can see through a kernel."""
    return _transforms_active() or forward_ad._current_level >= 0 or _is_tracing()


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
        return generic.Tables.of(space, plan) if _transformed() or _dispatch_modes() else _kept_tables(space, plan)

    def run(self, plan: Plan, form: Form, operands: tuple[Any, ...], numbers: Numbers) -> tuple[Any, ...]:
        """Replay a recent call if it can. Otherwise bring the operands down to plain tensors, and pick an engine."""
        if forward_ad._current_level < 0 and not _dispatch_modes():  # a replay notices every other mode by itself
            for replay in kernels.recent.get(form, ()):
                if (results := replay(plan, operands, numbers)) is not None:
                    return results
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
        eager = not _dispatch_modes() and all(type(x) in _PLAIN for x in operands) and kernels.can_run(operands)
        if _transformed():
            return self.run_generic(plan, form, operands, numbers)
        if not (eager or compiled.prefers_kernels(form, operands)):
            return self.run_generic(plan, form, compiled.with_checked_indices(plan, form, operands), numbers)
        constant = form.positions is None or not operands[form.names.index(form.positions)].requires_grad
        record = partial(autograd.rotate, self) if form.linear and not form.written and constant else None
        if eager and (record or not tracked):
            return kernels.run(plan, form, operands, numbers, record)
        if not tracked:
            return compiled.run(plan, form, operands, numbers)
        if record:
            return record(plan, form, operands, numbers)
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
        watched = _transformed() or _dispatch_modes() or type(positions) is not Tensor or positions.requires_grad
        if kind == "cos_sin" and not watched and kernels.can_run([positions]):
            return self.rotate_unit(plan, positions, shape, dtype)
        return super().evaluate(kind, plan, positions, shape, dtype)

    def run_generic(self, plan: Plan, form: Form, operands: tuple[Any, ...], numbers: Numbers) -> tuple[Any, ...]:
        """The call as ordinary PyTorch operations."""
        space = self.space(*operands)
        if not _is_tracing():
            return composite.run(space, plan, self.tables(space, plan), form, operands, numbers)
        with warnings.catch_warnings():
            # The checks compare traced sizes, and the frequencies are meant to be constants.
            warnings.simplefilter("ignore", torch.jit.TracerWarning)  # type: ignore[attr-defined]
            return composite.run(space, plan, self.tables(space, plan), form, operands, numbers)


def _symbolic_as_tensor(value: Any, device: torch.device) -> Any:
    """torch.compile makes ints that change symbolic, and NumPy cannot hold those."""
    symbolic = any(isinstance(leaf, torch.SymInt) for leaf in tree_leaves(value))
    return torch.tensor(value, device=device) if symbolic else value


def _check_devices(form: Form, operands: tuple[Tensor, ...]) -> None:
    for name, tensor in zip(form.names, operands, strict=True):
        if tensor.device != operands[0].device:
            raise RopeError(
                f"{form.names[0]} is on {operands[0].device}, but {name} is on {tensor.device}: move them to one device"
            )


FRAMEWORK = _Torch()
