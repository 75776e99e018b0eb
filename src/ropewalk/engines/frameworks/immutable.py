"""What JAX and MLX share: arrays that are never written, and the generic engine under their own compiler."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from ropewalk.engines import generic
from ropewalk.engines.form import POSITIONS, Form, Numbers
from ropewalk.engines.frameworks.base import Framework
from ropewalk.engines.plan import Geometry, Plan
from ropewalk.engines.shapes import Shapes, check_shapes, dtype_name
from ropewalk.errors import ArrayTypeError


class Immutable(Framework):
    """Frequencies, offsets and gains are arguments of the compiled function, so new ones compile nothing."""

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The framework's compiler."""
        raise NotImplementedError

    def __init__(self) -> None:
        self._prepared = lru_cache(maxsize=256)(self._prepare)
        self._uploaded = lru_cache(maxsize=256)(
            lambda space, plan, placement: tuple(self.upload(x, placement) for x in self.tables(space, plan))
        )
        self._scalar = lru_cache(maxsize=256)(
            lambda value, dtype, placement: self.upload(np.dtype(dtype).type(value), placement)
        )
        self._table = lru_cache(maxsize=256)(lambda *fixed: self.compile(lambda *rest: generic.table(*fixed, *rest)))

    def run(self, plan: Plan, form: Form, operands: tuple[Any, ...], numbers: Numbers) -> tuple[Any, ...]:
        if form.written:
            what = "a cache" if any(stream.cache for stream in form.streams) else "out="
            raise ArrayTypeError(f"{what} needs NumPy or PyTorch: {self.name} arrays are immutable, so use the result")
        operands = self.gather(plan, form, operands)
        space = self.space(*operands)
        function, shapes = self._prepared(space, plan.geometry, form, *(_Outline(x.shape, x.dtype) for x in operands))
        arrays = [
            self._adopt(space, name, value) if isinstance(value, np.ndarray) else value
            for name, value in zip(form.names, operands, strict=True)
        ]
        offset, placement = None, self.placement(operands)
        if form.positions is None:
            last = form.step * max(shapes.seq - 1, 0) if isinstance(shapes.seq, int) else 0  # it may be symbolic
            space.check_range("offset", numbers.offset, numbers.offset + last)
            offset = self._scalar(numbers.offset, "int64" if space.int64 else "int32", placement)
        reals = (numbers.eps, numbers.norm_offset, *numbers.gains) if numbers.gains or not form.linear else ()
        real = "float64" if space.float64 else "float32"
        scalars = [self._scalar(value, real, placement) for value in reals]
        return tuple(function(self._uploaded(space, plan, placement), arrays, offset, scalars))

    def evaluate(self, kind: str, plan: Plan, positions: Any, shape: tuple[int, ...], dtype: str) -> tuple[Any, ...]:
        space = self.space(positions)
        tables = self._uploaded(space, plan, self.placement([positions]))
        return tuple(self._table(space, kind, shape, dtype)(tables, positions))

    def placement(self, operands: Sequence[Any]) -> Hashable:
        """Where a call's constants must lie, for `upload`."""
        return None

    def upload(self, constant: Any, placement: Any) -> Any:
        """A table or a NumPy scalar as an argument of a compiled function. It is kept for later calls."""
        raise NotImplementedError

    def special_case(
        self, space: generic.Namespace, geometry: Geometry, form: Form, shapes: Shapes, outlines: Sequence[Any]
    ) -> Callable[..., Any] | None:
        """A better function of (tables, arrays, offset, scalars) for this call than the generic engine, if any."""
        return None

    def _prepare(
        self, space: generic.Namespace, geometry: Geometry, form: Form, *outlines: "_Outline"
    ) -> tuple[Callable[..., Any], Shapes]:
        shapes = check_shapes(geometry, form, outlines)
        dtypes = [dtype_name(outlines[index].dtype) for index in form.like]

        def rope(tables: Any, arrays: Any, offset: Any, scalars: Any) -> list[Any]:
            eps, norm_offset, *gains = scalars or (0.0, 0.0)
            numbers = Numbers(offset, eps, norm_offset, tuple(gains))
            results = generic.run(space, geometry, generic.Tables(*tables), form, shapes, arrays, numbers)
            return [space.cast(result, dtype) for result, dtype in zip(results, dtypes, strict=True)]

        return self.special_case(space, geometry, form, shapes, outlines) or self.compile(rope), shapes

    def _adopt(self, space: generic.Namespace, name: str, values: np.ndarray) -> Any:
        """A host array as the framework's, with nothing wrapped or rounded away."""
        if values.dtype.kind == "f" and (space.float64 or name not in POSITIONS):
            return space.constant(values.astype(np.float64 if space.float64 else np.float32))
        whole = values.round()
        adopted = space.constant(space.fitted(name, whole))
        if values.dtype.kind == "f":
            return adopted, space.constant((values - whole).astype(np.float32))
        return adopted


class _Outline(tuple[Any, ...]):
    """The shape and dtype of an array, as a key."""

    def __new__(cls, shape: Any, dtype: Any) -> "_Outline":
        return super().__new__(cls, (shape, dtype_name(dtype)))

    shape = property(lambda self: self[0])
    dtype = property(lambda self: self[1])
