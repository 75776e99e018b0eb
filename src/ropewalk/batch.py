"""`RopeBatch`: several rotations in one launch, chosen per request."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, overload

from ropewalk import frameworks
from ropewalk.engines.layout import Layout
from ropewalk.engines.plan import Plan
from ropewalk.errors import RopeError
from ropewalk.frameworks.dispatch import eagerly, rotate
from ropewalk.rope import Array, Rope, Scale, require_same_geometry


@dataclass(frozen=True)
class RopeBatch:
    """Ropes that differ in base, scaling or length, called like one `Rope` with `which=`.

    A short request is then not scaled because a long one shares its batch. The ropes must rotate the same channels in
    the same pairing, and be fixed with `at_length` if they depend on length.

    >>> import numpy as np
    >>> batch = RopeBatch([Rope(2), Rope(2, reverse=True)])
    >>> batch(np.array([[[1.0, 0.0]]] * 2), positions=[1, 1], which=[0, 1], layout="thd").round(2)[:, 0]
    array([[ 0.54,  0.84],
           [ 0.54, -0.84]])
    """

    ropes: Sequence[Rope]

    def __post_init__(self) -> None:
        eagerly(self._build)

    def _build(self) -> None:
        ropes = tuple(self.ropes)
        if not ropes:
            raise RopeError("a RopeBatch needs at least one Rope")
        for rope in ropes:
            if not isinstance(rope, Rope):
                raise TypeError(f"a RopeBatch holds Ropes, got {type(rope).__name__}")
            require_same_geometry(ropes[0], rope, "RopeBatch")
        self._plan: Plan
        vars(self).update(ropes=ropes, _plan=Plan.stack([rope._fixed() for rope in ropes]))
        frameworks.declare_static(RopeBatch)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.ropes,)

    @overload
    def __call__(
        self, x: Array, /, *, which: Any, layout: Layout, positions: Any = None, offset: Any = None,
        scale: Scale = None, out: Array | Sequence[Array] | None = None,
    ) -> Array: ...  # fmt: skip

    @overload
    def __call__(
        self, q: Array, k: Array, /, *more: Array, which: Any, layout: Layout, positions: Any = None,
        offset: Any = None, scale: Scale = None, out: Sequence[Array] | None = None,
    ) -> tuple[Array, ...]: ...  # fmt: skip

    def __call__(
        self, *arrays: Any, which: Any, layout: Layout, positions: Any = None, offset: Any = None, scale: Scale = None,
        out: Any = None,
    ) -> Any:  # fmt: skip
        """Rotate as `Rope` does. `which` holds indices into `ropes`: `[B]` per row, or `[B, S]` or `[T]` per token."""
        if which is None:
            raise TypeError("which must hold an index for each row or token, got None")
        return rotate(False, self._plan, arrays, layout, positions, offset, scale, out, which)
