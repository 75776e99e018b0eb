"""Whether two sources rotate alike, and if not from which position it matters."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ropewalk.axes import Axial
from ropewalk.errors import RopeError
from ropewalk.readers import read, sources
from ropewalk.readers.reading import Reading, spans
from ropewalk.rope import Rope
from ropewalk.scaling import Custom, LongRoPE, PerPair

TOLERANCE = 1e-5
"""Relative. GGUF stores float32, and its converters compute divisors in it."""
NOTICEABLE = 0.1
"""The gap between two angles, in radians, from which a difference is said to matter."""


@dataclass(frozen=True)
class Difference:
    """What differs in some layers, as one line for each thing."""

    layers: tuple[int, ...]
    lines: tuple[str, ...]


@dataclass(frozen=True)
class Comparison:
    """The sources rotate alike if there are no `differences`."""

    differences: tuple[Difference, ...]
    notes: tuple[str, ...]


def compare(first: str | os.PathLike[str], second: str | os.PathLike[str], part: str | None = None) -> Comparison:
    """Compare two configs or GGUF files, or that `part` of each, layer by layer. Text calls them A and B."""
    located = [sources.locate_part(source, part) for source in (first, second)]
    paths, readings = [path for path, _ in located], [read(path, part=rest) for path, rest in located]
    for path, reading in zip(paths, readings, strict=True):
        if reading.why_no_rope:
            raise RopeError(f"{path}: {reading.why_no_rope}")
    converted = [reading for path, reading in zip(paths, readings, strict=True) if sources.is_gguf(path)]
    notes = [note for reading in converted for note in reading.notes]
    lined_up, count_notes = _line_up(*readings)

    differences: dict[tuple[str, ...], list[int]] = {}
    for (a, b), layers in lined_up.items():
        if a and b and len(converted) == 1 and _permuted(converted[0], a if converted[0] is readings[0] else b):
            if a.pairing != b.pairing:
                notes.append("the pairings differ as they should: conversion to GGUF permutes query and key weights")
            b = replace(b, pairing=a.pairing)
        elif a and b and a.pairing != b.pairing and not converted and _one_is_params(readings):
            notes.append("the pairings differ as they should: conversion from params.json permutes those weights")
            b = replace(b, pairing=a.pairing)
        if lines := tuple(_differences(a, b)):
            differences.setdefault(lines, []).extend(layers)
    found = [Difference(tuple(sorted(layers)), lines) for lines, layers in differences.items()]
    if count_notes and not all(len({group.rope for group in reading.groups}) == 1 for reading in readings):
        low, high = sorted(len(reading.layers) for reading in readings)
        found.append(Difference(tuple(range(low, high)), tuple(count_notes)))
    else:
        notes += count_notes
    return Comparison(tuple(found), tuple(dict.fromkeys(notes)))


def _line_up(first: Reading, second: Reading) -> tuple[dict[tuple[Rope | None, Rope | None], list[int]], list[str]]:
    """The layers that have each pair of ropes, and a remark if one source has more layers."""
    a, b = first.layers, second.layers
    # A config without a layer count has one rope, for however many layers there are.
    a, b = (a if first.counted else a[:1] * len(b)), (b if second.counted else b[:1] * len(a))
    pairs: dict[tuple[Rope | None, Rope | None], list[int]] = {}
    for layer, ropes in enumerate(zip(a, b, strict=False)):
        pairs.setdefault(ropes, []).append(layer)
    return pairs, [f"A has {len(a)} layers and B has {len(b)}"] * (len(a) != len(b))


def _permuted(converted: Reading, rope: Rope) -> bool:
    from ropewalk.readers.gguf import usual_name  # it needs the gguf package
    from ropewalk.readers.gguf.architectures import ARCHITECTURES

    architecture = ARCHITECTURES[usual_name(str(converted.model_type))]
    # Where sections are optional, only a model that has them is permuted.
    return architecture.permuted and (architecture.sections != "optional" or rope.axes is not None)


def _one_is_params(readings: list[Reading]) -> bool:
    """Whether one source is Meta's or Mistral's own format, and the other a family that was converted from it."""
    types = {reading.model_type for reading in readings}
    families = {"llama", "mllama_text_model", "mistral", "mixtral", "ministral", "ministral3"}
    return bool(types & {"meta_params", "mistral_params"} and types & families)


def _differences(a: Rope | None, b: Rope | None) -> Iterator[str]:
    if a is None or b is None:
        if a is not b:
            yield f"only {'B' if a is None else 'A'} rotates; matters from position 1"
        return
    for name in ("head_dim", "rotary_start", "rotary_dim", "pairing", "reverse"):
        whole_heads = name == "rotary_dim" and (a.rotary_dim, b.rotary_dim) == (a.head_dim, b.head_dim)
        if getattr(a, name) != getattr(b, name) and not whole_heads:
            yield _line(name, getattr(a, name), getattr(b, name), "from position 1")
    if a.axis_of_pair != b.axis_of_pair:
        yield _line("position axes", _axes(a), _axes(b), "for image and video positions")
    yield from _frequencies(a, b)
    if not math.isclose(a.softmax_scale_factor, b.softmax_scale_factor, rel_tol=TOLERANCE):
        yield _line("softmax scale factor", a.softmax_scale_factor, b.softmax_scale_factor, "at every position")
    queries = [rope.query_scaling for rope in (a, b) if rope.query_scaling and rope.query_scaling[0]]
    if len({(beta if isinstance(beta, str) else f"{beta:.5g}", n) for beta, n in queries}) > 1 or len(queries) == 1:
        onset = min(length for _, length in queries)
        yield _line("query scaling", a.query_scaling, b.query_scaling, f"from position {onset}")


def _frequencies(a: Rope, b: Rope) -> Iterator[str]:
    """Frequencies and amplitude, each at the shortest sequence length at which it differs."""
    switches = {getattr(rope.scaling, "original_length", 1) for rope in (a, b) if rope.depends_on_length}
    lengths = sorted({1, *(longer for switch in switches for longer in (switch + 1, 2 * switch, 2**31))})
    fixed = {length: (a.at_length(length), b.at_length(length)) for length in lengths}

    def when(length: int, otherwise: str) -> str:
        past = max((switch for switch in switches if switch < length), default=0)
        return f"in sequences longer than {past}" if past else otherwise

    for length, (x, y) in fixed.items():
        if a.rotary_dim != b.rotary_dim:
            break  # reported already, and pairs no longer correspond
        off = np.flatnonzero(~np.isclose(x.inv_freq, y.inv_freq, rtol=TOLERANCE, atol=1e-20))
        if off.size:
            gap = np.abs(x.inv_freq - y.inv_freq)
            pair = off[gap[off].argmax()]
            onset = (
                f"from position {math.ceil(NOTICEABLE / gap[pair])}, where pair {pair} is {NOTICEABLE} radians apart"
            )
            yield _line(
                f"frequencies of pairs {spans(off.tolist())}",
                _describe_frequencies(a),
                _describe_frequencies(b),
                when(length, onset),
            )
            break
    for length, (x, y) in fixed.items():
        if not math.isclose(x.amplitude, y.amplitude, rel_tol=TOLERANCE):
            yield _line("amplitude", x.amplitude, y.amplitude, when(length, "at every position"))
            break


def _line(name: str, a: object, b: object, when: str) -> str:
    first, second = (f"{value:.7g}" if isinstance(value, float) else value for value in (a, b))
    return f"{name}: {first} in A, {second} in B; matters {when}"


def _describe_frequencies(rope: Rope) -> str:
    listed = isinstance(rope.scaling, Custom | LongRoPE | PerPair)
    scheme = type(rope.scaling).__name__ if listed else rope.scaling or "no scaling"
    return f"base {rope.base:.8g} with {scheme}"


def _axes(rope: Rope) -> str:
    if (axes := rope.axis_of_pair) is None:
        return "none"
    order = "axial" if isinstance(rope.axes, Axial) else "chunked" if list(axes) == sorted(axes) else "interleaved"
    return f"{order} {np.bincount(axes).tolist()}"
