"""What JAX and MLX share: arrays that are never written, and the generic engine under their own compiler."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from ropewalk.engines import generic
from ropewalk.engines.job import ArrayMeta
from ropewalk.engines.plan import Geometry, Plan
from ropewalk.engines.shapes import Shapes, check_shapes, dtype_name
from ropewalk.engines.signature import POSITIONS, CallSignature, Scalars
from ropewalk.errors import ArrayTypeError
from ropewalk.frameworks.base import Framework


class ImmutableFramework(Framework):
    """Frequencies, offsets and gains are arguments of the compiled function, so new ones compile nothing."""

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The framework's compiler."""
        raise NotImplementedError

    def __init__(self) -> None:
        self._prepared = lru_cache(maxsize=256)(self._prepare)
        self._uploaded = lru_cache(maxsize=256)(
            lambda namespace, plan, placement: tuple(
                self.upload(x, placement) for x in self.plan_arrays(namespace, plan)
            )
        )
        self._scalar = lru_cache(maxsize=256)(
            lambda value, dtype, placement: self.upload(np.dtype(dtype).type(value), placement)
        )
        self._table = lru_cache(maxsize=256)(lambda *fixed: self.compile(lambda *rest: generic.table(*fixed, *rest)))

    def rotate(
        self, plan: Plan, signature: CallSignature, operands: tuple[Any, ...], scalars: Scalars
    ) -> tuple[Any, ...]:
        if signature.written:
            what = "a cache" if any(spec.cache for spec in signature.specs) else "out="
            raise ArrayTypeError(f"{what} needs NumPy or PyTorch: {self.name} arrays are immutable, so use the result")
        operands = self.check_operands(plan, signature, operands)
        namespace = self.namespace(*operands)
        metas = [ArrayMeta(x.shape, (), dtype_name(x.dtype), 0) for x in operands]
        function, shapes = self._prepared(namespace, plan.geometry, signature, *metas)
        arrays = [
            self._from_host(namespace, name, value) if isinstance(value, np.ndarray) else value
            for name, value in zip(signature.names, operands, strict=True)
        ]
        offset, placement = None, self.placement(operands)
        if signature.positions is None:
            last = signature.step * max(shapes.seq - 1, 0) if isinstance(shapes.seq, int) else 0  # it may be symbolic
            namespace.check_range("offset", scalars.offset, scalars.offset + last)
            offset = self._scalar(scalars.offset, "int64" if namespace.int64 else "int32", placement)
        reals = (scalars.eps, scalars.norm_offset, *scalars.gains) if scalars.gains or not signature.linear else ()
        real = "float64" if namespace.float64 else "float32"
        factors = [self._scalar(value, real, placement) for value in reals]
        return tuple(function(self._uploaded(namespace, plan, placement), arrays, offset, factors))

    def compute_table(
        self, kind: str, plan: Plan, positions: Any, shape: tuple[int, ...], dtype: str
    ) -> tuple[Any, ...]:
        namespace = self.namespace(positions)
        tables = self._uploaded(namespace, plan, self.placement([positions]))
        return tuple(self._table(namespace, kind, shape, dtype)(tables, positions))

    def placement(self, operands: Sequence[Any]) -> Hashable:
        """The device or sharding that a call's constants need, for `upload`."""
        return None

    def upload(self, constant: Any, placement: Any) -> Any:
        """A table or a NumPy scalar as an argument of a compiled function. It is cached for later calls."""
        raise NotImplementedError

    def specialised_function(
        self,
        namespace: generic.Namespace,
        geometry: Geometry,
        signature: CallSignature,
        shapes: Shapes,
        metas: Sequence[Any],
    ) -> Callable[..., Any] | None:
        """A better function of (tables, arrays, offset, factors) for this call than the generic engine, if any."""
        return None

    def _prepare(
        self, namespace: generic.Namespace, geometry: Geometry, signature: CallSignature, *metas: ArrayMeta
    ) -> tuple[Callable[..., Any], Shapes]:
        shapes = check_shapes(geometry, signature, metas)
        dtypes = [metas[index].dtype for index in signature.allocate_like]

        def rope(tables: Any, arrays: Any, offset: Any, factors: Any) -> list[Any]:
            eps, norm_offset, *gains = factors or (0.0, 0.0)
            scalars = Scalars(offset, eps, norm_offset, tuple(gains))
            results = generic.rotate(
                namespace, geometry, generic.PlanArrays(*tables), signature, shapes, arrays, scalars
            )
            return [namespace.cast(result, dtype) for result, dtype in zip(results, dtypes, strict=True)]

        return self.specialised_function(namespace, geometry, signature, shapes, metas) or self.compile(rope), shapes

    def _from_host(self, namespace: generic.Namespace, name: str, values: np.ndarray) -> Any:
        """A host array as the framework's, with nothing wrapped or rounded away."""
        if values.dtype.kind == "f" and (namespace.float64 or name not in POSITIONS):
            return namespace.constant(values.astype(np.float64 if namespace.float64 else np.float32))
        whole = values.round()
        converted = namespace.constant(namespace.widest_integers(name, whole))
        if values.dtype.kind == "f":
            return converted, namespace.constant((values - whole).astype(np.float32))
        return converted
