"""`attend`: the public call, and the checks that every framework shares."""

from collections.abc import Sequence
from functools import lru_cache, partial
from importlib import import_module
from itertools import groupby
from typing import Any, Literal, NamedTuple

import numpy as np

from ropewalk import frameworks
from ropewalk.attention.blocks import Softmax, Tokens
from ropewalk.attention.method import PLAIN, Method
from ropewalk.attention.stepwise import Stepwise
from ropewalk.engines.shapes import FLOATS, INTEGERS, dtype_name
from ropewalk.errors import ArrayTypeError, RopeError, positive
from ropewalk.frameworks.base import HOST_TYPES, Framework, host_array
from ropewalk.frameworks.dispatch import in_dynamo
from ropewalk.methods import MAX_LENGTH, Native
from ropewalk.rope import Array, Rope
from ropewalk.scaling import DynamicNTK, DynamicYaRN

Span = tuple[int, int]
"""The columns of a row's keys, as (start, stop)."""


class Columns(NamedTuple):
    """`padding` and `lengths` as they were given: each None, a NumPy array, or an array of the call's framework."""

    padding: Any
    lengths: Any

    @property
    def on_host(self) -> bool:
        return all(value is None or isinstance(value, np.ndarray) for value in self)

    def spans(self, rows: int, capacity: int) -> list[Span]:
        """The span of each row. This reads arrays on a device."""
        starts, stops = (
            [default] * rows if x is None else _per_row(x, rows) for x, default in zip(self, (0, capacity), strict=True)
        )
        for name, values in zip(self._fields, (starts, stops), strict=True):
            if values and not 0 <= min(values) <= max(values) <= capacity:
                found = min(values) if min(values) < 0 else max(values)
                raise RopeError(f"{name} holds {found}, but k has {capacity} tokens: each must be from 0 to that")
        return [(min(start, stop), stop) for start, stop in zip(starts, stops, strict=True)]


def _per_row(values: Any, rows: int) -> list[int]:
    found = values.tolist()
    return found if isinstance(found, list) else [found] * rows


def attend(
    rope: Rope,
    q: Array,
    k: Array,
    v: Array,
    method: Method | DynamicYaRN | DynamicNTK | None,
    *,
    layout: Literal["bshd", "bhsd"],
    scale: float | None = None,
    lengths: Any = None,
    padding: Any = None,
) -> Array:
    """Causal attention under a method, in NumPy, PyTorch, JAX or MLX. The result has q's shape, with v's head size.

    Args:
        rope: what q and k are already rotated by, at positions that count up by one from any start.
        q: the queries of each row's last tokens.
        k, v: all tokens so far, as in a cache, which is only read. Several heads of q may share each of their heads.
        method: a `NearFar`; a `DynamicYaRN` or `DynamicNTK`, whose factor rises in steps; None for plain attention.
        layout: the axis order of all four arrays.
        scale: the softmax scale. By default `rope.softmax_scale_factor / sqrt(head_dim)`.
        lengths: how many columns of k and v are filled, one int or `[B]`. It may be traced. By default all.
        padding: how many of the first columns hold no token, one int or `[B]`. A query without keys gives zeros.

    >>> from ropewalk import NearFar
    >>> rope, x = Rope(8), np.ones((1, 100, 2, 8))
    >>> q, k = rope(x, x, layout="bshd")
    >>> attend(rope, q, k, x, NearFar(trained_length=32), layout="bshd").shape
    (1, 100, 2, 8)
    """
    if in_dynamo():
        from ropewalk.attention.torch_compiled import attend as attend_compiled

        return attend_compiled(rope, q, k, v, method, layout, scale, lengths, padding)  # type: ignore[arg-type,return-value]
    framework = frameworks.of("q", q)
    for name, array in (("k", k), ("v", v)):
        if not isinstance(array, framework.array_type):
            raise framework.foreign(name, array)
    resolved = resolve(rope, method)
    check_arrays(rope, layout, q, k, v)
    arrays: Sequence[Any] = q, k, v
    softmax = Softmax(default_scale(rope) if scale is None else positive("scale", scale))
    rows = arrays[0].shape[0]
    columns = Columns(
        _per_row_array(framework, "padding", padding, rows), _per_row_array(framework, "lengths", lengths, rows)
    )
    run = partial(_engine(framework), resolved, rope, softmax, columns)
    if layout == "bhsd":
        return run(*arrays)  # type: ignore[no-any-return]
    if framework.name == "JAX":  # it has no views, so it takes the layout as it is
        return run(*arrays, layout)  # type: ignore[no-any-return]
    return run(*(x.swapaxes(1, 2) for x in arrays)).swapaxes(1, 2)  # type: ignore[no-any-return]


def default_scale(rope: Rope) -> float:
    """The softmax scale that a checkpoint with this rope uses, unless its config gives another."""
    return float(rope.softmax_scale_factor * rope.head_dim**-0.5)


@lru_cache
def _engine(framework: Framework) -> Any:
    """Each framework's `attend` stands in the module of the same name here."""
    name = type(framework).__module__.removeprefix(f"{frameworks.__name__}.").partition(".")[0]
    return import_module(f"{__package__}.{name}").attend


def resolve(rope: Rope, method: Any) -> Method:
    """The method that an argument stands for. Raises unless it can go with `rope`."""
    if not isinstance(rope, Rope):
        raise TypeError(f"rope must be a Rope, got {type(rope).__name__}")
    rope._fixed()
    if method is None or isinstance(method, Method):
        return method or PLAIN
    if not isinstance(method, DynamicYaRN | DynamicNTK):
        raise TypeError(
            f"method must be NearFar(...), DynamicYaRN(...), DynamicNTK(...) or None, got {type(method).__name__}. "
            "A static scheme belongs in the Rope"
        )
    return _in_steps(rope, method)


@lru_cache(maxsize=64)
def _in_steps(rope: Rope, scheme: DynamicYaRN | DynamicNTK) -> Stepwise:
    steps = Native((rope,), scheme.original_length, latent=rope.softmax_scale_factor != 1).steps(MAX_LENGTH, scheme)
    return Stepwise.of(rope, [(step.end, step.layers[0]) for step in steps])


def check_arrays(rope: Rope, layout: str, *arrays: Any) -> None:
    """Raise unless q, k and v fit each other and the rope."""
    if layout not in ("bshd", "bhsd"):
        raise RopeError(f'layout must be "bshd" or "bhsd", got {layout!r}')
    for name, array in zip("qkv", arrays, strict=True):
        if array.ndim != 4:
            raise RopeError(f"{name} has shape {tuple(array.shape)}, but layout {layout!r} has 4 dimensions")
    q, k, v = arrays
    if not q.dtype == k.dtype == v.dtype or dtype_name(q.dtype) not in FLOATS:
        found = ", ".join(dtype_name(x.dtype) for x in arrays)
        raise ArrayTypeError(f"q, k and v must have one dtype among {', '.join(FLOATS)}, got {found}")
    (rows, heads, queries, width), (_, groups, keys, _) = ([x.shape[layout.index(a)] for a in "bhsd"] for x in (q, k))
    if k.shape[:3] != v.shape[:3] or k.shape[0] != rows:
        problem = "they must have the same rows, and k and v the same heads and tokens"
    elif not width == k.shape[3] == rope.head_dim:
        problem = f"the heads of q and k must have head_dim={rope.head_dim} channels"
    elif not groups or heads % groups:
        problem = f"the {groups} heads of k do not divide the {heads} of q"
    elif queries > keys > 0:
        problem = f"there are more queries ({queries}) than keys ({keys}), which must include the queries' own tokens"
    else:
        return
    shapes = ", ".join(str(tuple(x.shape)) for x in arrays)
    raise RopeError(f"q, k and v have shapes {shapes} in layout {layout!r}: {problem}")


def _per_row_array(framework: Framework, name: str, value: Any, rows: int) -> Any:
    if value is None:
        return None
    if not isinstance(value, framework.array_type):
        if not isinstance(value, HOST_TYPES):
            raise framework.foreign(name, value)
        value = host_array(name, value)
    if dtype_name(value.dtype) not in INTEGERS:
        raise ArrayTypeError(f"{name} must have an integer dtype, got {dtype_name(value.dtype)}")
    if tuple(value.shape) not in ((), (rows,)):
        raise RopeError(f"{name} has shape {tuple(value.shape)} for {rows} rows: give one int, or one for each row")
    return value


def by_sequence(spans: Sequence[Span], queries: int) -> list[tuple[Tokens, tuple[slice, ...], tuple[slice, ...]]]:
    """Each run of rows with the same span, if it has keys: its tokens, and where its queries and keys lie."""
    found: list[tuple[Tokens, tuple[slice, ...], tuple[slice, ...]]] = []
    row = 0
    for (start, stop), alike in groupby(spans):
        rows = slice(row, row := row + len(list(alike)))
        if count := min(queries, stop - start):
            where = (rows, slice(None), slice(queries - count, None)), (rows, slice(None), slice(start, stop))
            found.append((Tokens(stop - start, count), *where))
    return found
