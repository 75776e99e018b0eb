"""The lock that keeps `extend` and `restore` from changing a model while another thread runs it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ropewalk.errors import RopeError


class ReadWriteLock:
    """Any number of calls at once, or one change. A copy or a pickle of it is a new, free lock."""

    def __init__(self) -> None:
        self._condition = threading.Condition()
        self._callers: list[int] = []
        self._closed = False
        self._changing = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return ReadWriteLock, ()

    @contextmanager
    def shared(self) -> Iterator[None]:
        """Hold this while running the model. A thread that already holds it never waits."""
        caller = threading.get_ident()
        with self._condition:
            self._condition.wait_for(lambda: not self._closed or caller in self._callers)
            self._callers.append(caller)
        try:
            yield
        finally:
            with self._condition:
                self._callers.remove(caller)
                self._condition.notify_all()

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Hold new calls and changes back, and wait for those that are running."""
        if threading.get_ident() in self._callers:
            raise RopeError("a model cannot be changed from inside its own forward pass")
        with self._changing:
            try:
                with self._condition:
                    self._closed = True
                    self._condition.wait_for(lambda: not self._callers)
                yield
            finally:
                with self._condition:
                    self._closed = False
                    self._condition.notify_all()
