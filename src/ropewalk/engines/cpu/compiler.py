"""Compiling the kernels on first use, and keeping them in Numba's cache on disk."""

import hashlib
import json
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from numba import types

from ropewalk.engines.cpu.driver import drive
from ropewalk.engines.cpu.intrinsics import emit
from ropewalk.engines.cpu.private import compile_function
from ropewalk.engines.cpu.records import DecodeVariant, RowVariant

_HERE = Path(__file__).parent
_FILES = [*sorted(_HERE.glob("*.py")), *(_HERE.parent / f"{name}.py" for name in ("decoding", "phase", "shapes"))]
# Numba notices changes only in the file that defines a function, and these kernels span several.
_SOURCES = hashlib.sha256(b"".join(path.read_bytes() for path in _FILES)).hexdigest()[:12]

_loaded: list[Any] = []


def _compile(function: Callable[..., None], name: str, *parameters: Any) -> int:
    """The address of `function` as machine code."""
    # Numba names cache files after the function. Distinct names keep concurrent processes from mixing up variants.
    function.__qualname__ = f"{name}_{_SOURCES}"
    compiled = compile_function(function, parameters)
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
def rows_kernel(variant: RowVariant) -> int:
    """The address of `rows.rotate_heads` for this variant."""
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
