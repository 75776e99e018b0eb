"""Every private Numba name that ropewalk uses. Without one, kernels are compiled in each process, or less tuned."""

import contextlib
import pickle
import zlib
from collections.abc import Callable
from functools import cache
from typing import Any

import numba

_OPTIONS = {"error_model": "numpy"}


@cache
def _cache_class() -> Any:
    """Numba's own `cache=True` runs damaged machine code, and raises on a damaged index or a read-only folder."""
    from numba.core.caching import CompileResultCacheImpl, FunctionCache
    from numba.core.serialize import dumps

    class Checksummed(CompileResultCacheImpl):  # type: ignore[misc]
        def reduce(self, result: Any) -> tuple[bytes, int]:
            payload = dumps(super().reduce(result))
            return payload, zlib.crc32(payload)

        def rebuild(self, context: Any, stored: tuple[bytes, int]) -> Any:
            payload, checksum = stored
            return super().rebuild(context, pickle.loads(payload)) if zlib.crc32(payload) == checksum else None

    class Cache(FunctionCache):  # type: ignore[misc]
        """A cache whose every failure is a miss."""

        _impl_class = Checksummed

        def load_overload(self, signature: Any, context: Any) -> Any:
            try:
                # The public method first imports all of Numba's library, which finished kernels do not need.
                return self._load_overload(signature, context)
            except Exception:
                with contextlib.suppress(OSError):
                    self.flush()
                return None

        def save_overload(self, signature: Any, result: Any) -> None:
            with contextlib.suppress(Exception):
                super().save_overload(signature, result)

    return Cache


def compile_function(function: Callable[..., None], parameters: tuple[Any, ...]) -> Any:
    """`numba.cfunc` of a function that returns nothing, through the cache on disk if that works."""
    with contextlib.suppress(Exception):  # a name has changed, or no folder can be written
        from numba.core.ccallback import CFunc

        compiled: Any = CFunc(function, (parameters, numba.types.void), locals={}, options=dict(_OPTIONS))
        compiled._cache = _cache_class()(function)
        compiled.compile()
        if compiled.address:
            return compiled
    return numba.cfunc(numba.types.void(*parameters), **_OPTIONS)(function)


def target_features(context: Any) -> tuple[str, list[str]]:
    """The triple and the features of the CPU that Numba compiles for. With none, the code runs on any."""
    try:
        triple, _, features = context.codegen().magic_tuple()
        return str(triple), features.split(",")
    except (AttributeError, TypeError, ValueError):
        return "", []
