"""Changes to one model instance that can be taken back exactly, and that do not keep it alive."""

import copy
import inspect
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from ropewalk.errors import RopeError


class WeakRef:
    """A weak reference that follows its object through a deep copy or a pickle.

    What is stored on a model points back to it only through these. A cycle would keep its weights after `del model`.
    """

    def __init__(self, target: Any) -> None:
        self.get = (lambda: None) if target is None else weakref.ref(target)

    def __reduce__(self) -> tuple[Any, ...]:
        return WeakRef, (self.get(),)


class WeakMethod:
    """Replaces the method `name` of one instance by `function(*leading, owner, ...)`, without keeping it alive."""

    def __init__(self, owner: Any, name: str, function: Callable[..., Any], *leading: Any) -> None:
        self.owner, self.name, self.function, self.leading = WeakRef(owner), name, function, leading

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(*self.leading, self.owner.get(), *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        """`generate` and `Trainer` choose what to pass by it."""
        owner = self.owner.get()
        return inspect.signature(getattr(type(owner), self.name).__get__(owner))

    @property
    def __code__(self) -> Any:
        """`torch.export` names its graph by it."""
        return getattr(type(self.owner.get()), self.name).__code__


class Edits:
    """An undo log of attributes set on instances. It is copied and pickled along with its model."""

    def __init__(self) -> None:
        self._log: list[tuple[WeakRef, str, list[Any]]] = []

    def set(self, owner: Any, name: str, value: Any) -> None:
        """Set `owner.name`, on the instance alone."""
        held = [value]
        _swap(owner, name, held)
        self._log.append((WeakRef(owner), name, held))

    def set_method(self, owner: Any, name: str, function: Callable[..., Any], *leading: Any) -> None:
        """Make `owner.name(...)` run `function(*leading, owner, ...)`."""
        self.set(owner, name, WeakMethod(owner, name, function, *leading))

    def set_forward(self, module: nn.Module, function: Callable[..., Any], *leading: Any) -> None:
        """`set_method` for `forward`, unless that would drop what other code has put there."""
        if instance_forward(module) is not None:
            raise RopeError(f"other code has replaced the forward of this model's {type(module).__name__}: undo that")
        self.set_method(module, "forward", function, *leading)

    def copy_configs(self, model: nn.Module, rotary: nn.Module) -> None:
        """Give `model` its own config objects: two models built from one config share it.

        The rotary module keeps the old one, as it may compute its frequencies from it again.
        """
        memo: dict[int, Any] = {}
        for module in model.modules():
            if "config" in vars(module) and module is not rotary:
                self.set(module, "config", copy.deepcopy(module.config, memo))

    def _live(self) -> list[tuple[Any, str, list[Any]]]:
        return [(owner, name, held) for weak, name, held in self._log if (owner := weak.get()) is not None]

    def undo(self) -> None:
        """Put everything back. A config that its user has changed meanwhile stays, without our changes."""
        # Other code may have wrapped our `forward` since. Its wrapper stays, and ours inside it has nothing to do.
        self._log = [
            (weak, name, held)
            for weak, name, held in self._log
            if name != "forward" or (owner := weak.get()) is None or isinstance(instance_forward(owner), WeakMethod)
        ]
        for entry in reversed(live := self._live()):
            _swap(*entry)
        configs = [(owner, held[0]) for owner, name, held in live if name == "config"]
        if any(vars(owner.config) != vars(ours) for owner, ours in configs):
            for owner, ours in configs:
                owner.config = ours

    def redo(self) -> None:
        """Take back an `undo`."""
        for entry in self._live():
            _swap(*entry)


def instance_forward(module: nn.Module) -> Callable[..., Any] | None:
    """The `forward` that was set on this instance, if it is not just its class's."""
    current = vars(module).get(forward_name(module))
    return None if getattr(current, "__func__", None) is type(module).forward else current


def forward_name(module: nn.Module) -> str:
    """accelerate's device hooks take `forward` for themselves, and call `_old_forward`."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def _swap(owner: Any, name: str, held: list[Any]) -> None:
    """Exchange an instance attribute with the item in `held`. An empty list stands for no attribute."""
    if isinstance(getattr(type(owner), name, None), property):
        value, held[0] = held[0], getattr(owner, name)
        setattr(owner, name, value)
        return
    attributes = vars(owner)
    if name == "forward" and (name := forward_name(owner)) != "forward" and not held:
        held.append(type(owner).forward.__get__(owner))
    previous = [attributes[name]] if name in attributes else []
    if held:
        attributes[name] = held[0]
    else:
        attributes.pop(name, None)
    held[:] = previous
