"""MLX: the generic engine under `mx.compile`. Nothing is float64, which Metal lacks, unless an input is."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import mlx.core as mx
import numpy as np

from ropewalk.engines import generic
from ropewalk.engines.frameworks.immutable import Immutable
from ropewalk.engines.plan import Plan


class _Space(generic.Namespace):
    def constant(self, values: Any) -> Any:
        return mx.array(values, dtype=mx.float64 if values.dtype == np.float64 else None)


_SPACES = {float64: _Space(mx, float64=float64) for float64 in (False, True)}
_tables = lru_cache(maxsize=256)(generic.Tables.of)


class _Mlx(Immutable):
    name = "MLX"
    array_type = mx.array

    def space(self, *arrays: Any) -> generic.Namespace:
        return _SPACES[any(isinstance(array, mx.array) and array.dtype == mx.float64 for array in arrays)]

    def tables(self, space: generic.Namespace, plan: Plan) -> generic.Tables:
        return _tables(space, plan)

    def upload(self, constant: Any, placement: Any) -> Any:
        if isinstance(constant, mx.array):
            return constant
        return mx.array(constant.item(), dtype=getattr(mx, constant.dtype.name))

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return mx.compile(function)


FRAMEWORK = _Mlx()
