"""Timing, the shared workloads and the table that every benchmark prints."""

import runpy
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

import torch

SHARED = Path(__file__).resolve().parents[2] / "shared"


def workloads() -> SimpleNamespace:
    """The generators of the inputs that the peers were timed on."""
    path = SHARED / "bench" / "workloads.py"
    if not path.is_file():
        raise SystemExit(f"skipped: this benchmark needs {path}")
    return SimpleNamespace(**runpy.run_path(str(path)))


def gpu_time(function: Callable[[], object], runs: int = 7, cold: bool = False) -> float:
    """The median in milliseconds, after two calls to warm up.

    With `cold`, each run starts with L2 flushed and the stream busy, which hides the launch time.
    """
    flush = torch.zeros(256 << 20 if cold else 0, dtype=torch.uint8, device="cuda")
    times = []
    for _ in range(2 + runs):
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        if cold:
            flush.view(torch.int32).max()
            torch.cuda._sleep(300_000)
        start.record()
        function()
        stop.record()
        stop.synchronize()
        times.append(start.elapsed_time(stop))
    return statistics.median(times[2:])


def microseconds(function: Callable[[], object], runs: int = 9) -> float:
    """On the GPU, from a cold L2 and without the launch time."""
    return 1000 * gpu_time(function, runs, cold=True)


def cpu_time(function: Callable[[], object], runs: int = 15) -> float:
    """The median in milliseconds, after two calls to warm up."""
    times = []
    for _ in range(2 + runs):
        start = time.perf_counter()
        function()
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times[2:])


def print_row(*cells: str | float) -> None:
    """A row of a Markdown table, with numbers to three digits."""
    texts = [c if isinstance(c, str) else f"{float(f'{c:.3g}'):g}" for c in cells]
    print("| " + " | ".join(texts) + " |", flush=True)


def print_head(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    print_row(*columns)
    print("|---" * len(columns) + "|")
