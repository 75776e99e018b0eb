"""The kernels as operators, for graphs that torch.compile builds."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ropewalk.engines.plan import Plan, deserialize
from ropewalk.engines.shapes import check_shapes
from ropewalk.engines.signature import CallSignature, Scalars, signature_of
from ropewalk.engines.values import capacity, check_slots, check_which
from ropewalk.frameworks.torch import kernels, private

FUSED_ELEMENTS = 1 << 18
"""Up to here a call costs less inside the compiler's own kernel than an operator call does."""

_ARGUMENTS = "str plan, str signature, SymInt offset, float[] reals"
_library = torch.library.Library("ropewalk", "DEF")  # type: ignore[no-untyped-call]
_library.define(f"rotate(Tensor[] operands, {_ARGUMENTS}) -> Tensor[]")  # type: ignore[no-untyped-call]
_library.define(f"write(Tensor(a!)[] written, Tensor[] others, {_ARGUMENTS}) -> ()")  # type: ignore[no-untyped-call]


def _rotate(operands: Sequence[Tensor], plan: str, signature: str, offset: int, reals: list[float]) -> tuple[Any, ...]:
    rotation, call, tensors = deserialize(plan), CallSignature.deserialize(signature), tuple(operands)
    for geometry, matches, _, execute in kernels.recent.get(call, ()):  # noqa: B007
        if geometry == rotation.geometry and matches(*tensors):
            break
    else:
        execute = kernels.prepare(rotation.geometry, call, tensors)
    return execute(rotation, call, tensors, Scalars(offset, reals[0], reals[1], tuple(reals[2:])))


def _write(
    written: list[Tensor], others: list[Tensor], plan: str, signature: str, offset: int, reals: list[float]
) -> None:
    operands = list(others)
    for index, tensor in zip(CallSignature.deserialize(signature).written, written, strict=True):
        operands.insert(index, tensor)
    _rotate(operands, plan, signature, offset, reals)


def _rotate_shapes(operands: Sequence[Tensor], plan: str, signature: str, *_: Any) -> list[Tensor]:
    return [torch.empty_like(operands[index]) for index in CallSignature.deserialize(signature).allocate_like]


for _name, _kernel, _shapes in (("rotate", _rotate, _rotate_shapes), ("write", _write, lambda *_: None)):
    _library.impl(_name, _kernel, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"ropewalk::{_name}", _shapes, lib=_library)


@torch.library.custom_op("ropewalk::checked", mutates_args=())
def _checked(indices: Tensor, are_slots: bool, limit: int) -> Tensor:
    (check_slots if are_slots else check_which)(indices, limit)
    return indices.clone()


_checked.register_fake(lambda indices, *_: indices.clone())


def with_checked_indices(plan: Plan, signature: CallSignature, operands: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """The operands of a call that is traced as ordinary operations. On the CPU, its graph raises as eager mode does."""
    if not (
        ("slots" in signature.names or "which" in signature.names)
        and operands[0].is_cpu
        and _may_use_operators(operands)
    ):
        return operands
    limits = {
        "slots": capacity(signature, check_shapes(plan.geometry, signature, operands)),
        "which": plan.geometry.ropes,
    }
    return tuple(
        _checked(x, name == "slots", limits[name]) if name in limits else x
        for name, x in zip(signature.names, operands, strict=True)
    )


def _may_use_operators(operands: tuple[Tensor, ...]) -> bool:
    """Whether torch.compile is tracing plain tensors that have kernels. An export must run without ropewalk."""
    if not private.compiling() or torch.compiler.is_exporting():
        return False
    return kernels.has_kernels(operands) and not any(hasattr(x, "__tensor_flatten__") for x in operands)


def prefers_kernels(signature: CallSignature, operands: tuple[Tensor, ...]) -> bool:
    """Whether torch.compile is tracing a call that is better off as an operator."""
    if not _may_use_operators(operands):
        return False
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # imports SymPy, which is slow

    # Inductor copies a written input that starts inside its storage, and in torch 2.11 copies the wrong part.
    if not all(statically_known_true(operands[index].storage_offset() == 0) for index in signature.written):
        return False
    # Only the kernels check for overlap and for indices out of range.
    if signature.written or "which" in signature.names:
        return True
    # A symbolic size counts as large, as a guard on it would compile the caller's model twice.
    elements = operands[0].numel()
    return type(elements) is not int or elements > FUSED_ELEMENTS


def _sources(signature: CallSignature, operands: tuple[Tensor, ...]) -> list[Tensor]:
    return [operands[signature.names.index(spec.source)] for spec in signature.specs]


def _upload_now(plan: Plan, device: torch.device, double: bool) -> None:
    """With mode="reduce-overhead" the graph runs in a memory pool of its own, which must keep no tensor of ours."""
    from ropewalk.engines.gpu.launch import upload

    for each in (plan, plan.adjoint):
        private.on_new_thread(upload, each.serialized, device, double)


def record(plan: Plan, signature: CallSignature, operands: tuple[Tensor, ...], scalars: Scalars) -> tuple[Tensor, ...]:
    """Check a call and record it as an operator."""
    check_shapes(plan.geometry, signature, operands)
    if operands[0].is_cuda:
        _upload_now(plan, operands[0].device, any(x.dtype == torch.float64 for x in _sources(signature, operands)))
    reals = [scalars.eps, scalars.norm_offset, *scalars.gains]
    if not signature.written:
        return tuple(torch.ops.ropewalk.rotate(operands, plan.serialized, signature.serialized, scalars.offset, reals))
    # An operator that writes cannot return a list, so its new arrays become further outs.
    allocated = tuple(torch.empty_like(operands[index]) for index in signature.allocate_like)
    signature = signature_of(
        signature.layout,
        (*signature.names, *(spec.target for spec in signature.allocated)),
        signature.specs,
        signature.step,
    )
    operands += allocated
    others = [x for index, x in enumerate(operands) if index not in signature.written]
    torch.ops.ropewalk.write(
        [operands[i] for i in signature.written], others, plan.serialized, signature.serialized, scalars.offset, reals
    )
    return allocated
