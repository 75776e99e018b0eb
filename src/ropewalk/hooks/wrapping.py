"""Wrapping other libraries' public functions, where they offer no hook of their own."""

import sys
from collections.abc import Callable
from functools import wraps
from importlib.machinery import ModuleSpec
from typing import Any


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Make the function, method or class method `owner.name(...)` run `around(original, ...)`."""
    found = vars(owner)[name]
    original = getattr(found, "__func__", found)

    @wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, classmethod(wrapper) if isinstance(found, classmethod) else wrapper)


def after_import(package: str, action: Callable[[], None]) -> None:
    """Run `action` once `package` is imported, which may be now or never."""
    if sys.modules.get(package) is not None:
        action()
    else:
        sys.meta_path.insert(0, _Watcher(package, action))


class _Watcher:
    """An import finder that finds nothing itself, and leaves once its package is imported."""

    def __init__(self, package: str, action: Callable[[], None]) -> None:
        self.package, self.action = package, action

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self.package:
            return None
        later = [finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_act(module: Any) -> None:
            execute(module)
            if module.__name__ == name and self in sys.meta_path:  # a zip file has one loader for all its modules
                sys.meta_path.remove(self)
                self.action()

        spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec
