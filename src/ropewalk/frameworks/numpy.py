"""NumPy: always the CPU kernels."""

import ctypes
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from ropewalk.engines import generic, launches
from ropewalk.engines.cpu.launch import prepare
from ropewalk.engines.job import ArrayMeta, Job
from ropewalk.engines.plan import Plan
from ropewalk.engines.shapes import dtype_name
from ropewalk.engines.signature import CallSignature, Scalars
from ropewalk.engines.values import check_finite
from ropewalk.errors import ArrayTypeError, RopeError
from ropewalk.frameworks.base import Framework

Pointers = Callable[[tuple[np.ndarray, ...]], tuple[int, ...]]

_word_at = ctypes.c_size_t.from_address
_HEADER = object.__basicsize__


def _public_pointers(arrays: tuple[np.ndarray, ...]) -> tuple[int, ...]:
    return tuple([array.ctypes.data for array in arrays])


def _struct_pointers(arrays: tuple[np.ndarray, ...]) -> tuple[int, ...]:
    """In NumPy's C struct the data pointer follows the object header. Asking for it costs 0.7 us an array."""
    return tuple([_word_at(id(array) + _HEADER).value for array in arrays])


def _pointer_reader() -> Pointers:
    """`_struct_pointers` if it agrees with the public route on this Python and NumPy, and otherwise that route."""
    base = np.zeros((3, 4))
    samples = base, base[1:, ::-1], base.T[2]
    usable = sys.implementation.name == "cpython" and _struct_pointers(samples) == _public_pointers(samples)
    return _struct_pointers if usable else _public_pointers


_pointers = _pointer_reader()


class _Namespace(generic.Namespace):
    def cast(self, array: Any, dtype: str) -> Any:
        return array.astype(dtype, copy=False)


class _Numpy(Framework):
    name = "NumPy"
    module = "numpy"
    array_type = np.ndarray
    table_dtype = "float64"

    def __init__(self) -> None:
        self._namespace = _Namespace(np)

    def namespace(self, *arrays: Any) -> generic.Namespace:
        return self._namespace

    def rotate(
        self, plan: Plan, signature: CallSignature, operands: tuple[Any, ...], scalars: Scalars
    ) -> tuple[Any, ...]:
        parts: list[Any] = [signature, plan.geometry]
        for array in operands:
            if type(array) is not np.ndarray:
                return self._rotate_converted(plan, signature, operands, scalars)
            parts += array.shape, array.strides, array.dtype
        for index in signature.written:
            if not operands[index].flags.writeable:
                raise RopeError(f"{signature.names[index]} is read-only, so it cannot be written: use a copy")
        key = tuple(parts)
        allocated = tuple([np.empty_like(operands[index]) for index in signature.allocate_like])
        arrays = operands + allocated
        launch = launches.cache.get(key)
        if launch is None:
            metas = [ArrayMeta(x.shape, x.strides, dtype_name(x.dtype), x.itemsize) for x in arrays]
            launch = launches.add(key, prepare(Job(plan.geometry, signature, metas), openmp=False))
        launch(plan, arrays, _pointers(arrays), scalars)
        return allocated

    def _rotate_converted(
        self, plan: Plan, signature: CallSignature, operands: tuple[Any, ...], scalars: Scalars
    ) -> tuple[Any, ...]:
        if any(isinstance(array, np.ma.MaskedArray) for array in operands):
            raise ArrayTypeError("a masked array cannot be rotated, as channels mix: use its filled() values")
        return self.rotate(
            plan, signature, tuple(map(np.asarray, self.check_operands(plan, signature, operands))), scalars
        )

    def compute_table(
        self, kind: str, plan: Plan, positions: Any, shape: tuple[int, ...], dtype: str
    ) -> tuple[Any, ...]:
        if kind == "cos_sin":
            return self.cos_sin_by_kernel(plan, positions, shape, dtype)
        check_finite("positions", positions)
        return super().compute_table(kind, plan, positions, shape, dtype)


FRAMEWORK = _Numpy()
