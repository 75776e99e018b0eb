"""Positions for images and video: alone, or among text."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from ropewalk import frameworks
from ropewalk.axes import MAX_AXES
from ropewalk.errors import RopeError, each, integer, positive
from ropewalk.positions import host_integers

_KINDS = {1: "images", 2: "videos"}


def grid_positions(sizes: Sequence[int], *, merge: int = 1) -> np.ndarray:
    """The coordinates of a grid's tokens, row by row: NumPy `[axes, tokens]`, which every framework's call takes.

    Args:
        sizes: tokens along each axis, such as (frames, rows, columns).
        merge: list the last two axes in blocks of `merge` by `merge`, as Qwen-VL's towers order their patches.

    >>> grid_positions((2, 3))
    array([[0, 0, 0, 1, 1, 1],
           [0, 1, 2, 0, 1, 2]])
    """
    sizes = each("sizes", sizes, integer)
    if not 1 <= len(sizes) <= MAX_AXES:
        raise RopeError(f"sizes must have 1 to {MAX_AXES} entries, got {len(sizes)}")
    grid = np.indices(sizes, dtype=np.int64)
    if integer("merge", merge) > 1:
        rows, columns = _merged("sizes", sizes, merge)
        grid = grid.reshape(len(sizes), -1, rows, merge, columns, merge).swapaxes(3, 4)
    return grid.reshape(len(sizes), -1)


def mrope_positions(
    token_types: Any, images: Any = None, videos: Any = None, *, merge: int, time_step: Any = 1, mask: Any = None
) -> Any:
    """M-RoPE's (time, row, column) for text mixed with images and video, as Qwen-VL counts them.

    The result is `[3, *token_types.shape]`, in their framework and on their device. They are read on the host.

    Args:
        token_types: `[S]` or `[B, S]`: 0 for text, 1 for an image's token, 2 for a video's (`mm_token_type_ids`).
        images, videos: `[count, 3]`: frames, rows and columns of patches, in order of appearance (`image_grid_thw`).
            Text may stand between a video's frames, as in Qwen3-VL; each run of frames then starts anew.
        merge: how many patches along a side make one token (`spatial_merge_size`).
        time_step: positions from one frame to the next: a number, or one per video. Products are rounded down.
        mask: 0 for padding, which is passed over and gets position 0.

    >>> mrope_positions([0, 1, 1, 1, 1, 0], images=[(1, 4, 4)], merge=2)
    array([[0, 1, 1, 1, 1, 3],
           [0, 1, 1, 2, 2, 3],
           [0, 1, 2, 1, 2, 3]])
    """
    framework, like = frameworks.of_positions(token_types, "token_types")
    types = host_integers("token_types", like)
    if types.ndim not in (1, 2) or not np.isin(types, (0, 1, 2)).all():
        raise RopeError("token_types must be [S] or [B, S], with 0 for text, 1 for images and 2 for videos")
    kept = (
        np.ones(types.shape, bool) if mask is None else np.array(frameworks.of_positions(mask, "mask")[1].tolist()) != 0
    )
    if kept.shape != types.shape:
        raise RopeError(f"mask has shape {kept.shape}, but token_types has {types.shape}")
    unplaced = {1: _grids("images", images, merge, 1), 2: _grids("videos", videos, merge, time_step)}
    positions = np.zeros((3, *types.shape), np.int64)
    for row in np.ndindex(types.shape[:-1]):
        positions[:, *row][:, kept[row]] = _row(types[row][kept[row]], unplaced)
    for kind, grids in unplaced.items():
        if grids:
            raise RopeError(f"{_KINDS[kind]} has more frames than token_types has tokens for: is merge={merge} right?")
    space = framework.namespace(like)
    return space.constant(space.widest_integers("positions", positions))


def _merged(name: str, sizes: Sequence[int], merge: int) -> tuple[int, int]:
    if len(sizes) < 2 or sizes[-2] % merge or sizes[-1] % merge:
        raise RopeError(f"{name} has {tuple(sizes)}, but its rows and columns must be multiples of merge={merge}")
    return sizes[-2] // merge, sizes[-1] // merge


def _grids(name: str, grids: Any, merge: int, time_step: Any) -> deque[tuple[int, int, int, float]]:
    """Each input's frames, rows and columns in tokens, and its time step."""
    sizes = host_integers(name, [] if grids is None else grids)
    if sizes.size and (sizes.ndim != 2 or sizes.shape[1] != 3 or sizes.min() < 1):
        raise RopeError(f"{name} must be [count, 3], with at least 1 frame, row and column in each")
    steps = frameworks.of_positions(time_step, "time_step")[1].tolist()
    steps = each("time_step", steps if isinstance(steps, list) else [steps] * len(sizes), positive)
    if len(steps) != len(sizes):
        raise RopeError(f"time_step has {len(steps)} entries for {len(sizes)} videos")
    merge = integer("merge", merge)
    return deque((size[0], *_merged(name, size, merge), step) for size, step in zip(sizes.tolist(), steps, strict=True))


def _row(types: np.ndarray, unplaced: dict[int, deque[tuple[int, int, int, float]]]) -> np.ndarray:
    """`[3, tokens]` for one row without padding. Each run starts one past the largest position before it."""
    positions = np.empty((3, len(types)), np.int64)
    token = start = 0
    for end in (np.flatnonzero(np.diff(types, append=-1)) + 1).tolist():
        while token < end:
            kind = int(types[token])
            block = _frames(kind, unplaced[kind], end - token) if kind else np.arange(end - token)[None]
            positions[:, token : token + block.shape[1]] = start + block
            token, start = token + block.shape[1], start + block.max() + 1
    return positions


def _frames(kind: int, grids: deque[tuple[int, int, int, float]], available: int) -> np.ndarray:
    """Take as many frames of the next input as fit in `available` tokens."""
    if not grids:
        raise RopeError(f"token_types has more tokens of type {kind} than {_KINDS[kind]} accounts for")
    frames, rows, columns, step = grids.popleft()
    if not (taken := min(frames, available // (rows * columns))):
        raise RopeError(
            f"{_KINDS[kind]} has a frame of {rows} by {columns} tokens, but token_types has only {available}"
        )
    if taken < frames:
        grids.appendleft((frames - taken, rows, columns, step))
    block = grid_positions((taken, rows, columns))
    block[0] = block[0].astype(np.float32) * np.float32(step)  # rounded as in transformers
    return block
