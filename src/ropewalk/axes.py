"""Which position axis each channel pair follows, for text mixed with images and video."""

from collections.abc import Sequence
from dataclasses import dataclass

from ropewalk.errors import RopeError, each, flag, integer

MAX_HEAD_DIM = 8192
MAX_AXES = 16


def mrope(sections: Sequence[int], interleaved: bool = False) -> tuple[int, ...]:
    """The `axes` of multimodal RoPE (arXiv 2409.12191), where the axes share one ladder of frequencies.

    `sections` counts the **pairs** on each axis. They lie in consecutive runs (Qwen2-VL), or with `interleaved`
    take turns until each has had its share or the pairs run out, the first axis having all that are left (Qwen3-VL).
    This is unrelated to channel pairing.

    >>> mrope([4, 2, 2])
    (0, 0, 0, 0, 1, 1, 2, 2)
    >>> mrope([4, 2, 2], interleaved=True)
    (0, 1, 2, 0, 1, 2, 0, 0)
    """
    sections = _sizes("sections", sections, MAX_HEAD_DIM // 2)
    if not flag("interleaved", interleaved):
        return sum(((axis,) * pairs for axis, pairs in enumerate(sections)), ())
    axes = take_turns(sections, sum(sections))
    if max(axes) != len(sections) - 1:
        raise RopeError(f"sections {sections} leave the last axis no pair when interleaved")
    return axes


def take_turns(sections: Sequence[int], pairs: int) -> tuple[int, ...]:
    """Interleaved axes for `pairs` pairs. The first axis has all that the others leave, whatever its section says."""
    axes, count = [0] * pairs, len(sections)
    for axis, share in enumerate(sections):
        turns = slice(axis, count * share, count)
        axes[turns] = [axis] * len(axes[turns])
    return tuple(axes)


@dataclass(frozen=True, repr=False)
class Axial:
    """What `axial` returns: the channels that each axis rotates."""

    widths: tuple[int, ...]

    def __repr__(self) -> str:
        return f"axial({self.widths})"


def axial(widths: Sequence[int]) -> Axial:
    """The `axes` of axial RoPE for images and video, where each axis has its own ladder of frequencies.

    `widths` counts the **channels** on each axis, and adds up to the rotated width.

    >>> axial([16, 56, 56])
    axial((16, 56, 56))
    """
    widths = _sizes("widths", widths, MAX_HEAD_DIM)
    if any(width % 2 for width in widths):
        raise RopeError(f"axial widths count channels, so each must be even, got {widths}")
    return Axial(widths)


def _sizes(name: str, values: Sequence[int], limit: int) -> tuple[int, ...]:
    sizes = each(name, values, integer)
    if not 1 <= len(sizes) <= MAX_AXES:
        raise RopeError(f"{name} must have 1 to {MAX_AXES} entries, got {len(sizes)}")
    if sum(sizes) > limit:
        raise RopeError(f"{name} add up to {sum(sizes)}, past the limit of {limit}")
    return sizes
