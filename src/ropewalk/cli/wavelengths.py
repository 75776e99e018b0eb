"""What scaling does to each pair of a checkpoint, in words and as a chart."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from ropewalk.cli.output import COLORS, figure, plot_text
from ropewalk.errors import RopeError
from ropewalk.readers import Group, Reading
from ropewalk.readers.reading import spans
from ropewalk.rope import Rope

MAX_PANELS = 6

_BAND_COLORS = {"kept": COLORS[0], "blended": COLORS[1], "interpolated": COLORS[2]}


def rope_when_long(group: Group) -> tuple[int | None, Rope]:
    """A length past the trained one and the group's rope there. The length is None if the rope is static."""
    assert group.rope is not None
    if not group.rope.depends_on_length:
        return None, group.rope
    trained, extended = group.trained_length or 4096, group.extended_length or 0
    length = min(extended if extended > trained else 2 * trained, 2**31)
    return length, group.rope.at_length(length)


def bands(group: Group, rope: Rope) -> dict[str, list[int]]:
    """The pairs that the group's fixed `rope` keeps, slows in part, slows by the whole factor, or stops."""
    speed = rope.inv_freq / rope.ladder.inv_freq
    stopped, kept = speed == 0, np.isclose(speed, 1, rtol=1e-6, atol=0)
    if factor := getattr(rope.scaling, "factor", None):
        whole = 1 / factor
    elif group.trained_length and group.extended_length:
        whole = group.trained_length / group.extended_length
    else:
        whole = speed.min(initial=1, where=~stopped)
    interpolated = (speed <= whole * (1 + 1e-6)) & ~kept & ~stopped
    masks = {
        "kept": kept,
        "blended": ~(kept | interpolated | stopped),
        "interpolated": interpolated,
        "stopped": stopped,
    }
    return {name: np.flatnonzero(mask).tolist() for name, mask in masks.items()}


def draw(reading: Reading, path: Path, force: bool = False) -> None:
    """Chart each pair's wavelength before and after scaling, with a panel for each distinct rope."""
    if reading.why_no_rope:
        raise RopeError(f"there is nothing to plot: {reading.why_no_rope}")
    alike: dict[Rope, list[Group]] = {}
    for group in reading.groups:
        if group.rope is not None:
            alike.setdefault(group.rope, []).append(group)
    panels = list(alike.values())[:MAX_PANELS]
    columns = min(len(panels), 2)
    rows = math.ceil(len(panels) / columns)
    with figure(path, 2 + 5.5 * columns, 0.4 + 4.4 * rows, force=force) as drawing:
        first = None
        for number, groups in enumerate(panels):
            axes = drawing.add_subplot(rows, columns, number + 1, sharey=first)
            _panel(axes, groups)
            first = first or axes
        more = f" (the first {MAX_PANELS} of {len(alike)} settings)" if len(alike) > MAX_PANELS else ""
        name = plot_text(reading.model_type or "RoPE")[:60]
        drawing.suptitle(f"{name}: wavelength of each channel pair{more}", x=0.01, ha="left", weight="bold")


def _panel(axes: Any, groups: list[Group]) -> None:
    group = groups[0]
    length, rope = rope_when_long(group)
    # A stopped pair has no wavelength, and matplotlib's log axis overflows on absurd ones.
    before, after = (2 * math.pi / np.abs(each).clip(1e-100) for each in (rope.ladder.inv_freq, rope.inv_freq))
    scheme: Any = group.rope and group.rope.scaling
    if scheme:
        axes.plot(before, color="0.55", linewidth=1.5, label="before scaling")
    found = bands(group, rope)
    for name, color in _BAND_COLORS.items():
        if pairs := found[name]:
            label = f"{name}: pair{'s' * (len(pairs) > 1)} {spans(pairs, 3)}" if scheme else "no scaling"
            axes.plot(pairs, after[pairs], "o", color=color, markersize=4 if len(before) <= 64 else 2.5, label=label)
    if stopped := found["stopped"]:
        axes.axvspan(
            stopped[0] - 0.5, stopped[-1] + 0.5, color="0.5", alpha=0.12, label=f"stopped: pairs {spans(stopped)}"
        )

    lengths = {"trained": group.trained_length, "extended": group.extended_length}
    for name, tokens in lengths.items():
        if tokens and (name == "trained" or tokens != group.trained_length):
            axes.axhline(tokens, color="0.25", linewidth=0.9, linestyle="--" if name == "trained" else ":")
            shift, side = (-3, "top") if name == "trained" else (3, "bottom")
            axes.annotate(
                f"{name} length {tokens:,}", (0.01, tokens), (0, shift), xycoords=axes.get_yaxis_transform(),
                textcoords="offset points", va=side, fontsize=9, color="0.25",
            )  # fmt: skip

    factor = f" by {scheme.factor:g}" if getattr(scheme, "factor", 1) != 1 else ""
    what = f"{type(scheme).__name__}{factor}" if scheme else "Plain RoPE"
    layers = spans(sorted(layer for each in groups for layer in each.layers))
    axes.set_title(f"{what}{f' at length {length:,}' if length else ''}, base {rope.base:,.10g}\nlayers {layers}")
    axes.set(yscale="log", xlabel="pair", ylabel="wavelength (tokens per turn)")
    axes.locator_params(axis="x", integer=True)
    axes.margins(x=0.02, y=0.08)
    axes.legend(loc="lower right", fontsize=9, frameon=True, edgecolor="none", framealpha=0.9)
