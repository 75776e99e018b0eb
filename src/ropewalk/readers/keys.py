"""Looking up a config's values in order of precedence, and remembering where each came from."""

import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from ropewalk.errors import RopeError, each, flag, integer
from ropewalk.readers.reading import Origin

MAX_ENTRIES = 10_000
"""In one dict or list that is read."""

T = TypeVar("T")
Check: TypeAlias = Callable[[str, Any], T]


class Entry(NamedTuple):
    """One value of a config, or of a family's defaults."""

    value: Any
    source: str
    """The key's whole path, or the words that describe a default."""
    key: str | None = None
    """As the file spells it; None for a default."""

    def checked(self, check: Check[T]) -> T:
        """The value as `check` returns it. A wrong type inside a file is a bad value, not a bad argument."""
        try:
            return check(self.source, self.value)
        except TypeError as error:
            raise RopeError(f"{error} ({show(self.value)})") from None


Scope: TypeAlias = dict[str, Entry]


def file_entries(values: Mapping[Any, Any], path: str) -> Scope:
    """The entries of a dict from the file. A null is the same as no key."""
    _check_size(path.removesuffix(".") or "the config", values)
    return {str(key): Entry(value, f"{path}{key}", str(key)) for key, value in values.items() if value is not None}


def _check_size(name: str, values: Sized) -> None:
    if len(values) > MAX_ENTRIES:
        raise RopeError(f"{name} has {len(values)} entries, past the limit of {MAX_ENTRIES}")


def default_entries(values: Mapping[str, Any], source: str) -> Scope:
    """Defaults as entries."""
    return {key: Entry(value, source) for key, value in values.items()}


def renamed(scope: Scope, aliases: Mapping[str, Sequence[str]]) -> Scope:
    """For each usual name in `aliases`, the entry under the first of its other spellings that `scope` has."""
    return {name: scope[key] for name, keys in aliases.items() for key in reversed(keys) if key in scope}


@dataclass
class Evidence:
    """The keys that reading a config has used so far, where each value came from, and notes for the user."""

    origins: dict[str, Origin] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    used: set[str] = field(default_factory=set)
    """The file's keys that supplied a value."""
    seen: set[str] = field(default_factory=set)
    """The paths of those keys, and of the ones they overrode."""
    inert: dict[str, str] = field(default_factory=dict)
    """Why keys in a RoPE dict have no effect, by their paths."""
    lists: dict[tuple[int, Any], Any] = field(default_factory=dict)
    """Checked lists, so that each layer does not check them again."""
    types: set[str] = field(default_factory=set)
    """Each `rope_type`, as spelled."""

    def take(self, entry: Entry, check: Check[T], label: str | None = None) -> T:
        """The checked value of `entry`, recorded as the origin of `label`."""
        if not isinstance(entry.value, list):
            value = entry.checked(check)
        elif (value := self.lists.get((id(entry.value), check), (None, None))[1]) is None:
            value = entry.checked(check)
            self.lists[id(entry.value), check] = entry.value, value  # holding the list keeps its id its own
        if label is not None:
            self.origins[label] = Origin(value, entry.source)
        if entry.key is not None:
            self.used.add(entry.key)
            self.seen.add(entry.source)
        return value


class Keys:
    """A chain of scopes, like `ChainMap`: the first that has a key decides. Lookups are recorded in `evidence`."""

    def __init__(self, evidence: Evidence, *scopes: Scope) -> None:
        self.evidence, self.scopes = evidence, scopes

    def entries(self, name: str) -> list[Entry]:
        """Every entry for `name`, the deciding one first."""
        return [scope[name] for scope in self.scopes if name in scope]

    def in_file(self, name: str) -> bool:
        """Whether the file, rather than a default, decides `name`."""
        return any(entry.key is not None for entry in self.entries(name)[:1])

    def get(self, name: str, check: Check[T], label: str | None = None) -> T | None:
        """The checked value of `name`, or None. Its origin is recorded under `label`, by default `name`."""
        if not (entries := self.entries(name)):
            return None
        winner = entries[0]
        value = self.evidence.take(winner, check, label or name)
        for loser in entries[1:]:
            self.evidence.seen.add(loser.source)
            if loser.key is not None and loser.value != winner.value:
                self.evidence.notes.append(
                    f"{loser.source} = {show(loser.value)} is overridden by {winner.source} = {show(winner.value)}"
                )
        return value

    def require(self, name: str, check: Check[T], purpose: str, label: str | None = None) -> T:
        """As `get`, but a missing key is an error that ends with `purpose`."""
        value = self.get(name, check, label)
        if value is None:
            raise RopeError(f"the config has no {name}, {purpose}")
        return value


def show(value: Any) -> str:
    """A value from a file, short enough for a message."""
    if isinstance(value, str):
        return repr(value if len(value) <= 60 else value[:57] + "...")
    return "a huge number" if isinstance(value, int) and value.bit_length() > 128 else reprlib.repr(value)


def nearest(word: str, known: Iterable[str], cutoff: float = 0.0) -> str | None:
    """The known spelling that is closest to `word`, if any is as close as `cutoff`."""
    return next(iter(get_close_matches(word[:100].lower(), sorted(known), 1, cutoff)), None)


def whole_number(name: str, value: Any, minimum: int = 1) -> int:
    """An integer from `minimum` up, which some writers spell `4.0`."""
    return integer(name, int(value) if isinstance(value, float) and value.is_integer() else value, minimum)


def non_negative_int(name: str, value: Any) -> int:
    """A whole number from 0 up."""
    return whole_number(name, value, minimum=0)


def boolean(name: str, value: Any) -> bool:
    """A bool, which some writers spell 0 or 1."""
    return flag(name, bool(value) if isinstance(value, int | float) and value in (0, 1) else value)


def lowercase(name: str, value: Any) -> str:
    """A name, in lower case."""
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, got {type(value).__name__}")
    return value.strip().lower()


def mapping(name: str, value: Any) -> Mapping[Any, Any]:
    """A JSON object."""
    if not isinstance(value, Mapping):
        raise TypeError(f"{name} must be an object with keys, got {type(value).__name__}")
    _check_size(name, value)
    return value


def sequence(name: str, value: Any) -> Sequence[Any]:
    """A JSON list."""
    if not isinstance(value, list | tuple):
        raise TypeError(f"{name} must be a list, got {type(value).__name__}")
    _check_size(name, value)
    return value


@dataclass(frozen=True)
class list_of(Generic[T]):
    """A check for a list whose items pass `check`. Two for the same items are equal."""

    check: Check[T]

    def __call__(self, name: str, value: Any) -> tuple[T, ...]:
        return each(name, sequence(name, value), self.check)
