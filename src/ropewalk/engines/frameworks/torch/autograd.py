"""Gradients through the kernels. The backward pass is the call with the sine negated, so it saves only positions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ropewalk.engines.form import Form, Numbers, plain_form
from ropewalk.engines.frameworks.torch.kernels import has_memory
from ropewalk.engines.plan import Plan

Run = Callable[[Plan, Form, tuple[Tensor, ...], Numbers], tuple[Tensor, ...]]


def has_backward(form: Form, operands: tuple[Tensor, ...]) -> bool:
    """Whether the kernels can give every gradient that this call needs."""
    constant = form.positions is None or not operands[form.names.index(form.positions)].requires_grad
    return form.linear and not form.written and constant


class Rotation(torch.autograd.Function):
    """A call whose engine, `run`, is already chosen. The framework chooses again for the gradients."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, Run, Plan, Form, Numbers], *operands: Tensor) -> tuple[Tensor, ...]:
        _, run, plan, form, numbers = ctx.call = call
        count = len(form.streams)
        ctx.save_for_backward(*[x.clone() if x.is_inference() else x for x in operands[count:]])
        ctx.set_materialize_grads(False)
        results = run(plan, form, operands, numbers)
        if not all(needed := ctx.needs_input_grad[1 : count + 1]):
            ctx.mark_non_differentiable(*[x for x, wanted in zip(results, needed, strict=True) if not wanted])
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        framework, _, plan, form, numbers = ctx.call
        extras = ctx.saved_tensors
        present = {index: grad for index, grad in enumerate(grads) if grad is not None}
        results = {}
        if present:
            if len(present) < len(grads):
                form = plain_form(
                    form.layout, len(present), False, bool(numbers.gains), form.step, form.names[len(grads) :]
                )
                numbers = numbers._replace(gains=tuple(g for i, g in enumerate(numbers.gains) if i in present))
            hollow = any(type(grad) is Tensor and not has_memory(grad) for grad in present.values())
            run = framework.run_generic if hollow else framework.run
            results = dict(zip(present, run(plan.adjoint, form, (*present.values(), *extras), numbers), strict=True))
        return None, *map(results.get, range(len(grads) + len(extras)))
