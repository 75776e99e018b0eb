"""Timing that all the benchmarks share."""

import ctypes
import platform
import statistics
import time

from rich import box
from rich.console import Console
from rich.table import Table

TOKENS = (1, 32, 512, 8192)
HEADS = (32, 8)

if platform.libc_ver()[0] == "glibc":
    # By default glibc hands freed memory back at times that depend on earlier calls, and whoever allocates next pays
    # for the page faults. With fixed thresholds every contestant reuses blocks of up to 32 MB, which is glibc's limit.
    M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD = -1, -2, -3
    for option, size in ((M_TRIM_THRESHOLD, 1 << 30), (M_TOP_PAD, 64 << 20), (M_MMAP_THRESHOLD, 32 << 20)):
        ctypes.CDLL(None).mallopt(option, size)


def race(contestants, rounds=5, seconds=0.04, pause=0.01, wait=lambda: None):
    """Microseconds per call for each of `{name: function}`.

    The contestants take turns, and each gets the median of its rounds, so that all see the same machine.
    """
    samples = {name: [] for name in contestants}
    for function in contestants.values():
        function()
    for _ in range(rounds):
        for name, function in contestants.items():
            time.sleep(pause)  # the last one's threads are still spinning
            calls, start = 0, time.perf_counter()
            while time.perf_counter() - start < seconds / 2:
                function()
                wait()
                calls += 1
            calls = max(2 * calls, 3)
            start = time.perf_counter()
            for _ in range(calls):
                function()
            wait()
            samples[name].append((time.perf_counter() - start) / calls * 1e6)
    return {name: statistics.median(values) for name, values in samples.items()}


def cell(value):
    if not isinstance(value, float):
        return "" if value is None else str(value)
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def show(title, rows):
    """Print `{case: {column: value}}` as a table, and the geometric means of each "vs ..." column, also by dtype."""
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    table = Table("case", *columns, box=box.MARKDOWN)
    for column in table.columns[1:]:
        column.justify = "right"
    for case, row in rows.items():
        table.add_row(case, *(cell(row.get(column)) for column in columns))
    ratios = [column for column in columns if column.startswith("vs ")]
    dtypes = [dtype for dtype in ("float32", "bfloat16") if any(case.startswith(dtype) for case in rows)]
    for group in [*(dtypes if len(dtypes) > 1 else []), ""] if ratios else []:
        members = [row for case, row in rows.items() if case.startswith(group)]
        values = {column: [row[column] for row in members if column in row] for column in ratios}
        means = (cell(statistics.geometric_mean(values[c])) if values.get(c) else "" for c in columns)
        table.add_row(f"geometric mean {group}".strip(), *means)
    print(title)
    Console(width=240, markup=False, highlight=False).print(table)
