"""Gradients through the kernels. The backward pass is the call with the sine negated, so it saves only positions."""

from typing import Any

import torch
from torch import Tensor

from ropewalk.engines.plan import Plan
from ropewalk.engines.signature import CallSignature, Scalars, plain_signature
from ropewalk.frameworks.torch.kernels import PreparedCall, has_memory


def has_backward(signature: CallSignature, operands: tuple[Tensor, ...]) -> bool:
    """Whether the kernels can give every gradient that this call needs."""
    constant = signature.positions is None or not operands[signature.names.index(signature.positions)].requires_grad
    return signature.linear and not signature.written and constant


class Rotation(torch.autograd.Function):
    """The autograd node of a prepared call. The backward pass is a new call, for which an engine is chosen again."""

    @staticmethod
    def forward(
        ctx: Any, call: tuple[Any, PreparedCall, Plan, CallSignature, Scalars], *operands: Tensor
    ) -> tuple[Tensor, ...]:
        _, execute, plan, signature, scalars = ctx.call = call
        count = len(signature.specs)
        ctx.save_for_backward(*[x.clone() if x.is_inference() else x for x in operands[count:]])
        ctx.set_materialize_grads(False)
        results = execute(plan, signature, operands, scalars)
        if not all(needed := ctx.needs_input_grad[1 : count + 1]):
            ctx.mark_non_differentiable(*[x for x, wanted in zip(results, needed, strict=True) if not wanted])
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        framework, _, plan, signature, scalars = ctx.call
        extras = ctx.saved_tensors
        present = {index: grad for index, grad in enumerate(grads) if grad is not None}
        results = {}
        if present:
            if len(present) < len(grads):
                signature = plain_signature(
                    signature.layout,
                    len(present),
                    False,
                    bool(scalars.gains),
                    signature.step,
                    signature.names[len(grads) :],
                )
                scalars = scalars._replace(gains=tuple(g for i, g in enumerate(scalars.gains) if i in present))
            without_memory = any(type(grad) is Tensor and not has_memory(grad) for grad in present.values())
            execute = framework.rotate_generic if without_memory else framework.rotate
            results = dict(
                zip(present, execute(plan.adjoint, signature, (*present.values(), *extras), scalars), strict=True)
            )
        return None, *map(results.get, range(len(grads) + len(extras)))
