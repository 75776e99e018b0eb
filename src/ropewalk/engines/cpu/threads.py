"""Running the driver on several threads.

Numba's own `parallel=True` ignores `torch.set_num_threads`, hangs forked workers and aborts under concurrent callers.
So tensors use PyTorch's OpenMP pool, whose threads are already spinning, and all else a small pool of our own.
"""

import contextlib
import ctypes
import os
import sys
import threading
from collections.abc import Callable
from functools import cache, partial
from queue import SimpleQueue
from typing import Any

_forked = False


def _after_fork() -> None:
    global _forked
    _forked = True
    _pool.cache_clear()


class _Pool:
    """Daemon threads on a queue. An interrupt inside `ThreadPoolExecutor.submit` can leave its lock held for good."""

    def __init__(self) -> None:
        self.jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self.size = 0

    def grow(self, size: int) -> None:
        with contextlib.suppress(RuntimeError):  # no thread can start, so the caller takes more of the parts
            while self.size < size and not sys.is_finalizing():
                threading.Thread(target=self._work, name="ropewalk", daemon=True).start()
                self.size += 1

    def _work(self) -> None:
        while True:
            self.jobs.get()()


_pool = cache(_Pool)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@cache
def _openmp() -> Any:
    """GNU OpenMP's entry point, if PyTorch is linked against a library that has it."""
    try:
        entry = ctypes.CDLL("libtorch_cpu.so", os.RTLD_NOLOAD).GOMP_parallel
    except (OSError, AttributeError):
        return None
    entry.argtypes = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint
    entry.restype = None
    return entry


def openmp_entry() -> Any:
    """`GOMP_parallel`, or None. A forked child has the pool's bookkeeping without its threads, and would hang."""
    return None if _forked or sys.platform != "linux" else _openmp()


def max_threads() -> int:
    """PyTorch's thread count if it is loaded; else NUMBA_NUM_THREADS, OMP_NUM_THREADS or the usable cores."""
    if (torch := sys.modules.get("torch")) is not None:
        return int(torch.get_num_threads())
    setting = os.environ.get("NUMBA_NUM_THREADS") or os.environ.get("OMP_NUM_THREADS", "")
    return int(setting) if setting.isdigit() else int(sys.modules["numba"].config.NUMBA_NUM_THREADS)


def run_parallel(drive: Callable[[bytes], None], call: bytes, threads: int, owners: Any) -> None:
    """Run `drive(call)` here and on up to `threads - 1` pool threads. None writes once this has returned or raised.

    The call holds raw pointers, so each thread also keeps their `owners` alive.
    """
    if threads == 1:
        return drive(call)
    running = [threading.Lock() for _ in range(threads - 1)]
    closed: list[bool] = []

    def assist(lock: threading.Lock, owners: Any) -> None:
        with lock:
            if not closed:
                drive(call)

    def close() -> None:
        closed.append(True)
        for lock in running:
            with lock:
                pass

    try:
        pool = _pool()
        pool.grow(len(running))
        for lock in running[: pool.size]:
            pool.jobs.put(partial(assist, lock, owners))
        drive(call)
        return close()
    except BaseException:
        while True:
            try:
                close()
                break
            except BaseException:  # Ctrl-C again. The wait is for one part at most.
                continue
        raise
