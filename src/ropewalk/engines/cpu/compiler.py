"""Compiling the kernels on first use, and keeping them in Numba's cache on disk."""

import contextlib
import hashlib
import json
import pickle
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from numba import types
from numba.core.caching import CompileResultCacheImpl, FunctionCache
from numba.core.ccallback import CFunc
from numba.core.serialize import dumps

from ropewalk.engines.cpu.driver import drive
from ropewalk.engines.cpu.intrinsics import emit
from ropewalk.engines.cpu.records import DecodeVariant, Variant

_HERE = Path(__file__).parent
_FILES = [*sorted(_HERE.glob("*.py")), *(_HERE.parent / f"{name}.py" for name in ("decoding", "phase", "shapes"))]
# Numba notices changes only in the file that defines a function, and these kernels span several.
_SOURCES = hashlib.sha256(b"".join(path.read_bytes() for path in _FILES)).hexdigest()[:12]

_loaded: list[Any] = []


class _Checksummed(CompileResultCacheImpl):  # type: ignore[misc]
    """Numba would run damaged machine code, as long as the pickle around it still loads."""

    def reduce(self, result: Any) -> tuple[bytes, int]:
        payload = dumps(super().reduce(result))
        return payload, zlib.crc32(payload)

    def rebuild(self, context: Any, stored: tuple[bytes, int]) -> Any:
        payload, checksum = stored
        return super().rebuild(context, pickle.loads(payload)) if zlib.crc32(payload) == checksum else None


class _Cache(FunctionCache):  # type: ignore[misc]
    """A cache whose every failure is a miss."""

    _impl_class = _Checksummed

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


def _compile(function: Callable[..., None], name: str, *parameters: Any) -> int:
    """The address of `function` as machine code."""
    # A name each gives each its own cache files, which processes that compile at the same time cannot mix up.
    function.__qualname__ = f"{name}_{_SOURCES}"
    compiled: Any = CFunc(function, (parameters, types.void), locals={}, options={"error_model": "numpy"})
    with contextlib.suppress(RuntimeError):  # no folder can be written
        compiled._cache = _Cache(function)
    compiled.compile()
    _loaded.append(compiled)
    return int(compiled.address)


@cache
def driver() -> int:
    """The address of `driver.drive`."""
    return _compile(drive, "drive", types.int64)


@cache
def fill_kernel(dtype: str, pairing: str, float_positions: bool) -> int:
    """The address of `rows.fill_table` for these options."""
    recipe = json.dumps(["fill", [dtype, pairing, float_positions], _SOURCES])

    def fill(table: int, plan: int, positions: int, axes: int, pairs: int) -> None:
        emit(recipe, (table, plan, positions, axes, pairs))

    return _compile(fill, f"fill_{dtype}_{pairing}_{float_positions}", *[types.int64] * 5)


@cache
def rows_kernel(variant: Variant) -> int:
    """The address of `rows.turn_heads` for this variant."""
    recipe = json.dumps(["rows", variant, _SOURCES])

    def rows(
        call: int, work: int, source: int, source_step: int, out: int, out_step: int, table: int, table_step: int,
        count: int, gain: float,
    ) -> None:  # fmt: skip
        emit(recipe, (call, work, source, source_step, out, out_step, table, table_step, count, gain))

    return _compile(rows, "_".join(["rows", *map(str, variant)]), *[types.int64] * 9, types.float64)


@cache
def decode_kernel(variant: DecodeVariant) -> int:
    """The address of `decode.attend` for this variant."""
    recipe = json.dumps(["decode", variant, _SOURCES])

    def decode(call: int) -> None:
        emit(recipe, (call,))

    return _compile(decode, "_".join(["decode", *map(str, variant)]), types.int64)
