"""What the frameworks have in common: taking in host values, and the operations that are generic everywhere."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from ropewalk.engines import generic
from ropewalk.engines.plan import Plan, derive
from ropewalk.engines.shapes import FLOATS, check_angles, check_position_dtype, dtype_name
from ropewalk.engines.signature import PER_TOKEN, POSITIONS, CallSignature, Scalars, plain_signature
from ropewalk.engines.values import check_finite, check_which
from ropewalk.errors import ArrayTypeError, RopeError

HOST_TYPES = (np.ndarray, np.generic, list, tuple, range, int, float)


def host_array(name: str, value: Any) -> np.ndarray:
    """A number, a list or a NumPy array as a NumPy array."""
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise RopeError(f"{name} must have rows of equal length") from error
    if array.size == 0 and array is not value:
        return array.astype(np.int64)
    # Python ints that fit no NumPy integer become objects or floats.
    if array.dtype.kind in "Of" and array is not value and all(type(n) is int for n in np.array(value, object).flat):
        raise RopeError(f"{name} must fit in 64 bits")
    if array.dtype.kind in "OUS":
        raise ArrayTypeError(f"{name} must hold numbers, got dtype {array.dtype}")
    return array


@cache  # never freed, as a CUDA graph may point to one
def _unit(namespace: generic.Namespace, pairs: int, dtype: str) -> Any:
    return namespace.cast(namespace.constant(np.repeat([1.0, 0.0], pairs)), dtype)


class Framework:
    """How calls run on one array library: which operands it accepts, and which engine computes them."""

    name: str
    """For error messages."""
    module: str
    """The name of the framework's module in `frameworks` and in `attention`."""
    has_views = True
    array_type: Any
    table_dtype = "float32"

    def namespace(self, *arrays: Any) -> generic.Namespace:
        """The namespace for the generic engine on these arrays."""
        raise NotImplementedError

    def rotate(
        self, plan: Plan, signature: CallSignature, operands: tuple[Any, ...], scalars: Scalars
    ) -> tuple[Any, ...]:
        """Check the call, carry it out, and return the new arrays."""
        raise NotImplementedError

    def plan_arrays(self, namespace: generic.Namespace, plan: Plan) -> generic.PlanArrays:
        """The plan as arrays."""
        return generic.PlanArrays.of(namespace, plan)

    def check_operands(self, plan: Plan, signature: CallSignature, operands: Sequence[Any]) -> tuple[Any, ...]:
        """The operands with host values as checked NumPy arrays. Arrays of any other framework are refused."""
        checked = []
        for name, value in zip(signature.names, operands, strict=True):
            if not isinstance(value, self.array_type):
                if name not in PER_TOKEN or not isinstance(value, HOST_TYPES):
                    raise self.wrong_type_error(name, value)
                value = host_array(name, value)
                if name in POSITIONS and value.dtype.kind == "f":
                    check_finite(name, value)
                if name == "which" and value.dtype.kind in "iu":
                    check_which(value, plan.geometry.ropes)
            checked.append(value)
        return tuple(checked)

    def check_array(self, name: str, array: Any) -> None:
        """Raise unless this is a dense array of the framework."""
        if not isinstance(array, self.array_type):
            raise self.wrong_type_error(name, array)

    def wrong_type_error(self, name: str, value: Any) -> ArrayTypeError:
        """The error for an operand that is not an array of this framework."""
        found = f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")
        remedy = ": use one framework in a call" if hasattr(value, "__dlpack__") else ""
        return ArrayTypeError(f"{name} must be a {self.name} array like the first, got {found}{remedy}")

    def table(self, kind: str, plan: Plan, positions: Any, dtype: Any) -> tuple[Any, ...]:
        """`cos_sin` or `angles` for an array of positions."""
        self.check_array("positions", positions)
        check_position_dtype("positions", positions)
        wanted = self.table_dtype if dtype is None else dtype_name(getattr(dtype, "__name__", dtype))
        if wanted not in (FLOATS if kind == "cos_sin" else FLOATS[:2]):
            raise ArrayTypeError(f"{kind} cannot have dtype {wanted}: use float32 or float64")
        axes, shape = plan.geometry.axes, tuple(positions.shape)
        if axes and len(shape) > 1:
            if shape[0] != axes:
                raise RopeError(f"positions has shape {shape}, but with {axes} axes it must be [T] or [{axes}, ...]")
        else:
            shape = (1, *shape)
        if wanted == "float64" and not self.namespace(positions).float64:
            raise ArrayTypeError(f"float64 tables are not available in {self.name} here: use float32")
        return self.compute_table(kind, plan, positions, shape, wanted)

    def compute_table(
        self, kind: str, plan: Plan, positions: Any, shape: tuple[int, ...], dtype: str
    ) -> tuple[Any, ...]:
        """A checked `table`, with the positions to be read in `shape`, which is `[axes or 1, ...]`."""
        namespace = self.namespace(positions)
        return generic.table(namespace, kind, shape, dtype, self.plan_arrays(namespace, plan), positions)

    def cos_sin_by_kernel(self, plan: Plan, positions: Any, shape: tuple[int, ...], dtype: str) -> tuple[Any, ...]:
        """`cos_sin` on the rotation kernels: the pair (1, 0) rotates into (cos, sin)."""
        namespace, pairs, tokens = self.namespace(positions), plan.geometry.pairs, math.prod(shape[1:])
        units = namespace.xp.broadcast_to(_unit(namespace, pairs, dtype), (tokens, 2 * pairs))
        operands = units, positions.reshape((shape[0], tokens) if shape[0] > 1 else (tokens,))
        signature = plain_signature("td", 1, False, False, 0, ("positions",))
        (both,) = self.rotate(derive("table", plan), signature, operands, Scalars())
        return tuple(namespace.xp.stack([both[:, :pairs], both[:, pairs:]]).reshape(2, *shape[1:], pairs))

    def rotate_by_angles(
        self, arrays: Sequence[Any], angles: Any, layout: str, start: int, interleaved: bool
    ) -> tuple[Any, ...]:
        """Rotate by the caller's angles, in ordinary operations that the framework differentiates."""
        named = {f"arrays[{index}]": array for index, array in enumerate(arrays)}
        for name, array in {**named, "angles": angles}.items():
            self.check_array(name, array)
        angles = angles.reshape(check_angles(named, angles, layout, start))
        return generic.rotate_by_angles(
            self.namespace(*arrays, angles), arrays, angles, layout.index("h"), start, interleaved
        )

    def query_scale(self, positions: Any, beta: float | str, original_length: int) -> Any:
        """1 + beta ln(1 + floor(p / original_length)), or the log-n scale. Both are 1 before position 0."""
        check_position_dtype("positions", positions)
        namespace = self.namespace(positions)
        if positions.itemsize < 4:
            positions = namespace.cast(positions, "int32")
        if isinstance(beta, str):
            late = namespace.xp.where(positions >= original_length, positions, original_length - 1)
            scale = namespace.xp.log1p(namespace.cast(late, self.table_dtype)) / math.log(original_length)
            return namespace.xp.where(positions >= original_length, scale, 1.0)
        periods = namespace.xp.where(positions > 0, positions, 0) // original_length
        return 1 + beta * namespace.xp.log1p(namespace.cast(periods, self.table_dtype))
