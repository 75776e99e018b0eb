"""From EasyDeL's arguments to ropes. The keys of `rope_scaling` mean what they mean in a config.json."""

import math
from collections.abc import Mapping
from copy import deepcopy
from types import SimpleNamespace
from typing import Any, NamedTuple, Self, TypeAlias

from ropewalk.axes import mrope
from ropewalk.errors import RopeError, each, integer, positive
from ropewalk.readers import load
from ropewalk.readers.config import schemes
from ropewalk.readers.keys import boolean, file_entries, mapping, renamed, show, whole_number
from ropewalk.rope import Pairing, Rope
from ropewalk.rope_parameters import MAXIMUM
from ropewalk.scaling import DynamicNTK, Linear, LongRoPE, Proportional, YaRN

DEFAULT_SECTIONS = (24, 20, 20)

_OWN_KEYS = frozenset({"base", "repetition_style"})
"""Keys that EasyDeL's models add. One repeats an argument; the other asks for the usual M-RoPE runs, as given here."""


class _HashableDict(dict[str, Any]):
    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset((key, tuple(v) if isinstance(v, list) else v) for key, v in self.items()))


class RopeConfig(SimpleNamespace):
    """A `rope_scaling` dict as attributes. Every key is kept, and a known key that is not set reads as None.

    >>> config = RopeConfig.from_dict({"type": "yarn", "scaling_factor": 4.0, "truncate": False})
    >>> config.factor, config.beta_fast, config.to_dict()
    (4.0, None, {'rope_type': 'yarn', 'factor': 4.0, 'truncate': False})
    """

    rope_type = "default"

    def __init__(self, **keys: Any) -> None:
        self.update(keys)

    def __getattr__(self, name: str) -> Any:
        if name not in schemes.KNOWN_KEYS | _OWN_KEYS:
            raise AttributeError(f"RopeConfig has no key {name!r}")
        return None

    @classmethod
    def from_dict(cls, config_dict: Mapping[str, Any]) -> Self:
        """The config with these keys. Other spellings, such as `type`, become the usual ones."""
        config = cls()
        config.update(config_dict)
        return config

    def update(self, config_dict: "RopeScaling" = None, /, **keys: Any) -> None:
        """Set the keys of a dict or of another config, then `keys`. A `rope_scaling` among them is flattened."""
        values = _as_dict(config_dict) | keys
        for source in (_as_dict(values.pop("rope_scaling", None)), values):
            usual = {name: entry.value for name, entry in renamed(file_entries(source, ""), schemes.ALIASES).items()}
            spellings = {key for keys in schemes.ALIASES.values() for key in keys}
            kept = {k: v for k, v in source.items() if k not in spellings and (v is not None or k not in usual)}
            vars(self).update(deepcopy(usual | kept))

    def to_dict(self) -> dict[str, Any]:
        """The keys that are set, as a dict that is hashable, and so can be a static argument of `jax.jit`."""
        keys = {key: deepcopy(value) for key, value in vars(self).items() if value is not None}
        # A factor without a type is an error when read, which a default type would hide.
        return _HashableDict(keys if "factor" in keys else {"rope_type": "default"} | keys)


RopeScaling: TypeAlias = Mapping[str, Any] | RopeConfig | None


def _as_dict(rope_scaling: RopeScaling) -> dict[str, Any]:
    if isinstance(rope_scaling, RopeConfig):
        return {key: value for key, value in vars(rope_scaling).items() if value is not None}
    return {} if rope_scaling is None else dict(mapping("rope_scaling", rope_scaling))


class TableSpec(NamedTuple):
    """One of EasyDeL's tables, not yet computed."""

    rope: Rope
    """Fixed at the table's length, and without axes."""
    rows: int
    doubled: bool
    """Whether it is LongRoPE's `[1, rows, 2 d]` rather than `[rows, d]`."""


def read_tables(
    head_size: int, rotary_dim: int, max_position: int, base: float, rope_scaling: RopeScaling,
    partial_rotary_factor: float, pairing: Pairing = "half",
) -> list[TableSpec]:  # fmt: skip
    """The table that the arguments describe, or one for each of a list of linear factors."""
    if positive("partial_rotary_factor", partial_rotary_factor) > 1:
        raise RopeError(f"partial_rotary_factor must be at most 1, got {partial_rotary_factor}")
    width = int(integer("rotary_dim", rotary_dim) * partial_rotary_factor)
    plain = Rope(integer("head_size", head_size), base, rotary_dim=width, pairing=pairing)
    max_position = integer("max_position", max_position)
    keys = _as_dict(RopeConfig.from_dict(_as_dict(rope_scaling)))
    if not isinstance(factors := keys.get("factor"), list | tuple):
        return [_read_table(plain, max_position, keys)]
    if keys.get("rope_type") != "linear" or not factors or "mrope_section" in keys:
        raise RopeError(f"factor is {show(factors)}, but only linear scaling without M-RoPE takes a list of factors")
    return [_read_table(plain, max_position, keys | {"factor": factor}) for factor in factors]


def _read_table(plain: Rope, max_position: int, keys: Mapping[str, Any]) -> TableSpec:
    config = {MAXIMUM: max_position, "rope_scaling": {k: v for k, v in keys.items() if k not in _OWN_KEYS}}
    arguments = {name: getattr(plain, name) for name in ("head_dim", "rotary_dim", "base", "pairing", "axes")}
    rope = load(config, **arguments)
    _refuse_conflicts(rope, keys)
    scheme, length = rope.scaling, float(max_position)
    if isinstance(scheme, YaRN):
        length = (scheme.original_length or max_position) * scheme.factor
    elif isinstance(scheme, Linear | DynamicNTK):
        length *= scheme.factor
    if length >= 2**63:
        raise RopeError(f"{scheme!r} makes the table {length:g} rows long, which does not fit in 64 bits")
    rows = math.ceil(length)
    return TableSpec(rope.at_length(rows), rows, isinstance(scheme, LongRoPE))


def _refuse_conflicts(rope: Rope, keys: Mapping[str, Any]) -> None:
    """A dict from transformers 5 repeats the base and the width, which must agree with the arguments."""
    for key in ("rope_theta", "base"):
        if keys.get(key, rope.base) != rope.base:
            raise RopeError(f"rope_scaling has {key}={show(keys[key])}, but base={rope.base}: make them agree")
    if "partial_rotary_factor" in keys and not isinstance(rope.scaling, Proportional):
        fraction = positive("rope_scaling's partial_rotary_factor", keys["partial_rotary_factor"])
        if int(rope.head_dim * min(fraction, 2)) != rope.rotary_dim:
            raise RopeError(
                f"rope_scaling has partial_rotary_factor={fraction}, but the arguments rotate {rope.rotary_dim} of "
                f"{rope.head_dim} channels: make them agree"
            )


def read_axes(rope_scaling: RopeScaling, pairs: int) -> tuple[int, ...] | None:
    """The axis of each pair under M-RoPE, else None. As in EasyDeL, sections for another width are scaled to fit."""
    config = RopeConfig.from_dict(_as_dict(rope_scaling))
    sections, interleaved = config.mrope_section, config.mrope_interleaved
    if sections is None and str(config.rope_type).strip().lower() != "mrope":
        return None
    interleaved = sections is None if interleaved is None else boolean("mrope_interleaved", interleaved)
    sections = DEFAULT_SECTIONS if sections is None else each("mrope_section", sections, whole_number)
    total = sum(sections)
    if any(size * pairs % total for size in sections):
        raise RopeError(f"mrope_section {show(list(sections))} must add up to the {pairs} rotated pairs")
    return mrope([size * pairs // total for size in sections], interleaved)
