"""`ropewalk inspect`: what a checkpoint's RoPE is, and how that is known."""

from collections.abc import Iterator, Sequence
from dataclasses import fields, is_dataclass
from enum import StrEnum
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import typer

from ropewalk.axes import Axial
from ropewalk.cli.output import console, plain, print_json
from ropewalk.cli.wavelengths import bands, draw, rope_when_long
from ropewalk.errors import RopeError
from ropewalk.readers import Group, Reading, read
from ropewalk.readers.keys import show
from ropewalk.readers.overrides import Override, OverrideError
from ropewalk.readers.reading import spans
from ropewalk.rope import Rope

_MAX_GROUPS, _MAX_INERT = 24, 40


class Pairing(StrEnum):
    """The choices of `--pairing`."""

    half = "half"
    interleaved = "interleaved"


def inspect(
    source: Annotated[str, typer.Argument(help="A config.json, its folder, a .gguf file or a hub id.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, in full precision.")] = False,
    plot: Annotated[Path | None, typer.Option(help="Draw the wavelengths to a .png, .svg or .pdf file.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the --plot file if it exists.")] = False,
    part: Annotated[str | None, typer.Option(help="Another part than the text model, such as vision.")] = None,
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit on the hub.")] = None,
    subfolder: Annotated[str | None, typer.Option(help="A folder inside the model's.")] = None,
    pairing: Annotated[Pairing | None, typer.Option(help="For a family that is not known.")] = None,
    head_dim: Annotated[int | None, typer.Option(help="Use this head size.")] = None,
    base: Annotated[float | None, typer.Option(help="Use this base.")] = None,
) -> None:
    """Explain a checkpoint's RoPE: what each layer does, and where each value came from."""
    overrides = {"pairing": pairing and pairing.value, "head_dim": head_dim, "base": base}
    try:
        reading = read(source, part=part, revision=revision, subfolder=subfolder, **overrides)
    except OverrideError as error:
        raise RopeError(error.message(_as_option)) from error
    if plot is not None:
        draw(reading, plot, force)
    if as_json:
        print_json(_report(source, reading))
    elif reading.why_no_rope:
        print(plain(reading.why_no_rope))
    else:
        _print(source, reading)


def _as_option(override: Override) -> str:
    """An override that an error recommends, as this command's option if it has one."""
    if override.name not in ("pairing", "head_dim", "base"):
        return str(override)
    return f"--{override.name.replace('_', '-')} {override.value or ''}".rstrip()


def _report(source: str, reading: Reading) -> dict[str, Any]:
    return {
        "source": source,
        "model_type": reading.model_type,
        "layer_count": len(reading.layers) if reading.counted else None,
        "groups": [_group_report(group) for group in reading.groups],
        "notes": reading.notes,
        "inert_keys": dict(reading.inert),
        "transformers_differences": reading.differences,
    }


def _group_report(group: Group) -> dict[str, Any]:
    rope = group.rope
    report: dict[str, Any] = {"layers": group.layers, "kind": group.kind or None, "rotates": rope is not None}
    if rope is not None:
        scheme: Any = rope.scaling
        arguments = (
            {field.name: getattr(scheme, field.name) for field in fields(scheme)} if is_dataclass(scheme) else {}
        )
        report |= {field.name: getattr(rope, field.name) for field in fields(rope)}
        report |= {"scheme": scheme and type(scheme).__name__, "scaling": arguments, "axes": rope.axis_of_pair}
        report |= {"trained_length": group.trained_length, "extended_length": group.extended_length}
        length, fixed = rope_when_long(group)
        report |= {"depends_on_length": rope.depends_on_length} | _frequencies(group, rope.at_length(1))
        if length is not None:
            report["long"] = {"length": length} | _frequencies(group, fixed)
        report["repr"] = repr(rope)
    return report | {"origins": {name: origin._asdict() for name, origin in group.origins.items()}}


def _frequencies(group: Group, rope: Rope) -> dict[str, Any]:
    return {"amplitude": rope.amplitude, "pairs": bands(group, rope), "inv_freq": rope.inv_freq}


def _print(source: str, reading: Reading) -> None:
    from rich.text import Text

    out = console()

    def section(title: str, rows: Sequence[Sequence[str]], style: str = "bold") -> None:
        # Rich's tables would break a long key in the middle, where nobody can search for it.
        cells = [[plain(cell) for cell in row] for row in rows]
        widths = [*(max(map(len, column)) for column in list(zip(*cells, strict=True))[:-1]), 0]
        parts = [(f"\n{plain(title)}", style)]
        for row in cells:
            columns = zip(row, widths, ("cyan", "", "dim"), strict=False)
            parts += [("\n", ""), *((f"  {cell:{width or 1}}", look) for cell, width, look in columns)]
        out.print(Text.assemble(*parts), soft_wrap=True)

    count = f", {len(reading.layers)} layers" if reading.counted else ""
    out.print(Text(plain(f"{source}: {reading.model_type or 'no model type'}{count}"), style="bold"), soft_wrap=True)
    for group in reading.groups[:_MAX_GROUPS]:
        title = f"Layers {spans(group.layers, limit=12)}" + (f" ({group.kind[:60]})" if group.kind else "")
        if group.rope is None:
            reason = group.origins.get("rotates")
            section(title, [("no rotation", reason.source if reason else "")])
            continue
        section(title if reading.counted else "All layers", list(_facts(group, group.rope)))
        sources = [(name, _short(value), where) for name, (value, where) in group.origins.items()]
        section("  Where the values came from", sources, style="italic")
    if len(reading.groups) > _MAX_GROUPS:
        section(f"{len(reading.groups) - _MAX_GROUPS} more groups of layers, which --json lists", [])
    inert = [f"{key[:200]}: {reason}" for key, reason in islice(reading.inert.items(), _MAX_INERT)]
    inert += [f"and {len(reading.inert) - _MAX_INERT} more, which --json lists"] * (len(reading.inert) > _MAX_INERT)
    lists = {"Notes": reading.notes, "Inert keys": inert, "Read differently by transformers": reading.differences}
    for title, lines in lists.items():
        if lines:
            section(title, [("-", line) for line in lines])


def _short(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"{len(value)} values" if len(value) > 6 else ", ".join(map(_short, value))
    return f"{value:.10g}" if isinstance(value, float) else value[:60] if isinstance(value, str) else show(value)


def _facts(group: Group, rope: Rope) -> Iterator[tuple[str, str]]:
    scheme: Any = rope.scaling
    sizes = {name: getattr(scheme, name, 1) for name in ("factor", "alpha", "fraction")}
    size = "".join(f", {name} {_short(value)}" for name, value in sizes.items() if value != 1)
    varying = " (depends on length: call at_length)" if rope.depends_on_length else ""
    yield "scheme", f"{type(scheme).__name__}{size}{varying}" if scheme else "plain RoPE"
    yield "base", _short(rope.base)
    last = rope.rotary_start + rope.rotary_dim - 1
    yield "channels", f"{rope.rotary_dim} of {rope.head_dim} rotate ({rope.rotary_start}-{last})"
    partner = rope.rotary_start + (rope.rotary_dim // 2 if rope.pairing == "half" else 1)
    turning = ", turning the other way" if rope.reverse else ""
    yield "pairing", f"{rope.pairing} (channel {rope.rotary_start} with {partner}){turning}"
    if axes := rope.axis_of_pair:
        counts = ", ".join(str(list(axes).count(axis)) for axis in range(max(axes) + 1))
        order = "in runs" if list(axes) == sorted(axes) else "interleaved"
        yield (
            "axes",
            f"{counts} pairs per position axis, {order}" + ", each with its own ladder" * isinstance(rope.axes, Axial),
        )
    extended = f", extended to {group.extended_length:,}" if group.extended_length else ""
    yield "length", f"trained to {group.trained_length:,}{extended}" if group.trained_length else "not stated"

    length, fixed = rope_when_long(group)
    short = rope.at_length(1).amplitude
    yield "amplitude", f"{short:.7g}" + ("" if short == fixed.amplitude else f", {fixed.amplitude:.7g} when long")
    if scheme:
        parts = "; ".join(f"{spans(pairs)} {name}" for name, pairs in bands(group, fixed).items() if pairs)
        yield "pairs", parts + (f" (at length {length:,})" if length else "")
    besides = [f"multiply the softmax scale by {rope.softmax_scale_factor:.7g}"] * (rope.softmax_scale_factor != 1)
    if rope.query_scaling and rope.query_scaling[0] == "logn":
        besides.append(f"multiply each query by max(1, ln(position + 1) / ln({rope.query_scaling[1]}))")
    elif rope.query_scaling:
        besides.append("multiply each query by 1 + {:g} ln(1 + floor(position / {}))".format(*rope.query_scaling))
    yield "attention must", "; ".join(besides) or "apply nothing besides"
