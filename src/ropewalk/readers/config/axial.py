"""How the models of images and video share a head among their position axes."""

import math
from typing import Any

from ropewalk.axes import axial
from ropewalk.errors import RopeError
from ropewalk.readers.families import Family
from ropewalk.readers.keys import Keys, list_of, whole_number
from ropewalk.readers.reading import Origin
from ropewalk.scaling import Linear, PerAxis


def axial_arguments(family: Family, keys: Keys, width: int, base: float) -> dict[str, Any]:
    """The `axes` of `width` rotated channels, and the `scaling` that makes their ladders the model's."""
    if family.axial == "listed":
        widths = keys.require("axes_dims", list_of(whole_number), "which says how the axes share a head", "axes")
        if sum(widths) != width:
            source = keys.evidence.origins["axes"].source
            raise RopeError(f"the axes' widths {list(widths)[:16]} ({source}) must add up to the {width} channels")
        return {"axes": axial(widths)}
    keys.evidence.origins["axes"] = Origin(family.axis_names, f"{family.name} family")
    if family.axial == "thirds":
        return {"axes": axial([width - 4 * (width // 6), 2 * (width // 6), 2 * (width // 6)])}
    if width % (multiple := 16 if family.axial == "eighths" else 4):
        raise RopeError(f"a {family.name} head must have a multiple of {multiple} channels, got {width}")
    if family.axial == "eighths":
        return {"axes": axial([width // 4, 3 * width // 8, 3 * width // 8])}
    step, halves = base ** (2 / width), axial([width // 2] * 2)
    if family.axial == "alternating":  # neighbouring pairs have one frequency, and an axis each
        return {"axes": (0, 1) * (width // 4), "scaling": PerAxis([None, Linear(1 / step)])}
    if family.axial == "staggered":  # the axes take the even and the odd frequencies of one ladder
        return {"axes": halves, "scaling": PerAxis([None, Linear(step)])}
    if family.axial == "turns":  # frequencies count turns instead of radians
        return {"axes": halves, "scaling": Linear(1 / (2 * math.pi))}
    return {"axes": halves}
