"""`attend` outside torch.compile: the checks that every framework shares, and the choice of its implementation."""

from functools import lru_cache
from importlib import import_module
from typing import Any

from ropewalk import frameworks
from ropewalk.attention.blocks import Softmax
from ropewalk.attention.bounds import KeyBounds
from ropewalk.attention.method import PLAIN, Method
from ropewalk.attention.stepwise import Stepwise
from ropewalk.engines.shapes import FLOATS, INTEGERS, dtype_name
from ropewalk.errors import ArrayTypeError, RopeError, positive
from ropewalk.frameworks.base import HOST_TYPES, Framework, host_array
from ropewalk.methods import MAX_LENGTH, Native
from ropewalk.rope import Rope
from ropewalk.scaling import DynamicNTK, DynamicYaRN


def attend(
    rope: Rope, q: Any, k: Any, v: Any, method: Any, layout: str, scale: float | None, lengths: Any, padding: Any
) -> Any:
    """Check the arguments of the public call, and compute it in their framework."""
    framework = frameworks.of("q", q)
    for name, array in (("q", q), ("k", k), ("v", v)):
        framework.check_array(name, array)
    resolved = resolve_method(rope, method)
    _check_shapes(rope, layout, q, k, v)
    softmax = Softmax(rope.softmax_scale_factor * rope.head_dim**-0.5 if scale is None else positive("scale", scale))
    rows = q.shape[0]
    bounds = KeyBounds(
        _per_row_array(framework, "padding", padding, rows), _per_row_array(framework, "lengths", lengths, rows)
    )
    compute = _implementation(framework.module)
    if layout == "bhsd":
        return compute(resolved, rope, softmax, bounds, q, k, v)
    if not framework.has_views:  # swapping axes would copy the cache
        return compute(resolved, rope, softmax, bounds, q, k, v, layout)
    return compute(resolved, rope, softmax, bounds, *(x.swapaxes(1, 2) for x in (q, k, v))).swapaxes(1, 2)


@lru_cache
def _implementation(module: str) -> Any:
    """A framework's `attend`, from the module here that has the same name as its module in `frameworks`."""
    return import_module(f"{__package__}.{module}").attend


def resolve_method(rope: Rope, method: Any) -> Method:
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


def _check_shapes(rope: Rope, layout: str, *arrays: Any) -> None:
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
            raise framework.wrong_type_error(name, value)
        value = host_array(name, value)
    if dtype_name(value.dtype) not in INTEGERS:
        raise ArrayTypeError(f"{name} must have an integer dtype, got {dtype_name(value.dtype)}")
    if tuple(value.shape) not in ((), (rows,)):
        raise RopeError(f"{name} has shape {tuple(value.shape)} for {rows} rows: give one int, or one for each row")
    return value
