"""Errors that an override would resolve. They keep the override as data, so that the CLI can name its own option."""

from collections.abc import Callable
from typing import NamedTuple

from ropewalk.errors import RopeError


class Override(NamedTuple):
    """A keyword argument of `load` that a message recommends, with a value if there is one to suggest."""

    name: str
    value: str | int | None = None

    def __str__(self) -> str:
        value = f'"{self.value}"' if isinstance(self.value, str) else "" if self.value is None else self.value
        return f"{self.name}={value}"


class OverrideError(RopeError):
    """A `RopeError` whose message is made of text and of the overrides that it recommends.

    >>> print(OverrideError("pass ", Override("pairing", "half")))
    pass pairing="half"
    """

    def __init__(self, *parts: str | Override) -> None:
        self.parts = parts
        super().__init__(self.message())

    def message(self, spell: Callable[[Override], str] = str) -> str:
        """The message, with each override as `spell` writes it."""
        return "".join(part if isinstance(part, str) else spell(part) for part in self.parts)


class MissingValue(OverrideError):
    """The source lacks a value. The message ends with the override that supplies it, so that more can be added."""


PAIRING_ADVICE = (
    "only a model's code says how channels pair up: pass ",
    Override("pairing", "half"),
    " (rotate_half, as in Llama) or ",
    Override("pairing", "interleaved"),
    " (as in GPT-J)",
)


def in_unknown_model(context: str, error: RopeError, needs_pairing: bool = True) -> OverrideError:
    """`error` after `context`, which says that the model is unknown. A list of missing values gains the pairing."""
    parts = error.parts if isinstance(error, OverrideError) else (str(error),)
    if needs_pairing and isinstance(error, MissingValue):
        parts = (*parts, " and ", Override("pairing"))
    return OverrideError(f"{context}, and ", *parts)
