"""JAX: the generic engine under `jit`."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ropewalk.engines import generic
from ropewalk.engines.plan import Plan
from ropewalk.frameworks.immutable import ImmutableFramework


class _Namespace(generic.Namespace):
    def take(self, rows: Any, which: Any) -> Any:
        sharding = jax.typeof(which).sharding
        if not any(sharding.spec):
            return rows[which]
        # On a mesh with explicit axes, a gather must be told that its result is sharded like its indices.
        return rows.at[which].get(out_sharding=sharding.update(spec=(*sharding.spec, *[None] * (rows.ndim - 1))))

    def materialise(self, cos: Any, sin: Any) -> tuple[Any, Any]:
        # XLA fuses through a barrier on a tuple, but not through one on a stacked array.
        both = jax.lax.optimization_barrier(jnp.stack([cos, sin]))  # type: ignore[no-untyped-call]
        return both[0], both[1]


_NAMESPACES = {x64: _Namespace(jnp, int64=x64, float64=x64) for x64 in (False, True)}


@lru_cache(maxsize=256)
def _tables(x64: bool, plan: Plan) -> generic.PlanArrays:
    # In NumPy: JAX arrays would stay tied to the trace or the mesh of whichever call came first.
    return generic.PlanArrays.of(generic.Namespace(np, int64=x64, float64=x64), plan)


class _Jax(ImmutableFramework):
    name = "JAX"
    module = "jax"
    has_views = False
    array_type = jax.Array

    def namespace(self, *arrays: Any) -> generic.Namespace:
        return _NAMESPACES[jax.config.jax_enable_x64]  # type: ignore[attr-defined]

    def plan_arrays(self, namespace: generic.Namespace, plan: Plan) -> generic.PlanArrays:
        return _tables(namespace.int64, plan)

    def placement(self, operands: Sequence[Any]) -> Hashable:
        """The operands' devices and whether they are committed to them, or None to leave constants on the host."""
        arrays = [x for x in operands if isinstance(x, jax.Array)]
        if any(isinstance(x, jax.core.Tracer) for x in arrays):
            return None
        for sharding in (x.sharding for x in arrays if x.committed):
            # Across processes, `device_put` would wait for all of them.
            if isinstance(sharding, jax.NamedSharding) and sharding.is_fully_addressable:
                return jax.NamedSharding(sharding.mesh, jax.P()), True  # type: ignore[no-untyped-call]
            return (sharding, True) if len(sharding.device_set) == 1 else None
        return (arrays[0].sharding, False) if jax.sharding.get_abstract_mesh().empty else None

    def upload(self, constant: Any, placement: Any) -> Any:
        if placement is None:
            return constant
        sharding, committed = placement
        with jax.ensure_compile_time_eval():  # it must not belong to a trace
            if committed:
                return jax.device_put(constant, sharding)
            with jax.default_device(next(iter(sharding.device_set))):
                return jax.device_put(constant)

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def rope(*arguments: Any) -> Any:
            # A program may have made these strict for its own code.
            with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
                return function(*arguments)

        return jax.jit(rope)


FRAMEWORK = _Jax()
