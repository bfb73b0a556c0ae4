"""The command line, the clock and the bookkeeping that all benchmarks share."""

import argparse
import ctypes
import platform
import re
import statistics
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from results import Results, Row

import torch_ops

Call = Callable[[], Any]

WARM_UP_RUNS = 2
FEWEST_RUNS, MOST_RUNS = 5, 51
SECONDS_FOR_RUNS = 0.1


class Skipped(Exception):
    """A table lacks something that is optional."""


def synchronize(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


@dataclass
class Bench:
    """What a table needs to know: where it runs, and where the real inputs are."""

    device: str
    data: Path | None = None

    def files(self, pattern: str) -> list[Path]:
        paths = sorted(self.data.glob(pattern)) if self.data else []
        if not paths:
            raise Skipped(f"it needs --data with a folder that holds {pattern}")
        return paths

    def time(self, call: Call, before: Call | None = None) -> float:
        """The median in seconds, by CUDA events on the GPU. `before` is outside the timed part."""
        times: list[float] = []
        deadline = 0.0
        while len(times) < WARM_UP_RUNS + MOST_RUNS:
            if len(times) == WARM_UP_RUNS:
                deadline = time.perf_counter() + SECONDS_FOR_RUNS
            if len(times) >= WARM_UP_RUNS + FEWEST_RUNS and time.perf_counter() > deadline:
                break
            if before is not None:
                before()
            times.append(self._once(call))
        return statistics.median(times[WARM_UP_RUNS:])

    def cold(self, call: Call) -> float:
        """On the GPU each run starts with L2 flushed and the stream busy, hiding the launch."""
        if self.device != "cuda":
            return self.time(call)
        filler = torch.zeros(64 << 20, dtype=torch.int32, device=self.device)

        def flush() -> None:
            filler.max()
            torch.cuda._sleep(300_000)

        return self.time(call, flush)

    def row(self, name: str, ours: Call, peers: dict[str, Call], variant: str = "") -> Row:
        """Ours and its peers, each from a cold start."""
        return Row(name, self.cold(ours), {k: self.cold(v) for k, v in peers.items()}, variant)

    def peak_megabytes(self, call: Call) -> float:
        """On the GPU, results included."""
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return (torch.cuda.max_memory_allocated() - before) / 1e6

    def _once(self, call: Call) -> float:
        if self.device != "cuda":
            began = time.perf_counter()
            call()
            return time.perf_counter() - began
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        call()
        stop.record()
        stop.synchronize()
        return start.elapsed_time(stop) / 1000


Table = Callable[[Bench], Iterator[Row]]
TABLES: list[tuple[str, str, Table]] = []


def table(*devices: str) -> Callable[[Table], Table]:
    """Registers a function that yields rows, as "family/function"."""

    def register(function: Table) -> Table:
        label = f"{function.__module__.removeprefix('bench_')}/{function.__name__}"
        TABLES.extend((device, label, function) for device in devices)
        return function

    return register


def words(*things: object, between: str = ", ") -> str:
    return between.join(str(thing).removeprefix("torch.") for thing in things)


def dimensions(*sizes: int) -> str:
    return words(*sizes, between=" x ")


def machine() -> dict[str, Any]:
    processors = Path("/proc/cpuinfo").read_text(encoding="utf-8")
    model = re.search(r"^model name\s*: (.+)", processors, re.MULTILINE)
    return {
        "card": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "cuda": torch.version.cuda,
        "torch": str(torch.__version__),
        "cpu": model[1] if model else platform.machine(),
        "threads": torch.get_num_threads(),
        "library": str(Path(torch_ops.__file__).parent),
    }


def keep_freed_memory() -> None:
    """Whether a large result gets fresh pages is glibc's chance, and can cost 30 times the call."""
    trim_threshold, mmap_max = -1, -4  # from malloc.h
    libc = ctypes.CDLL(None)
    libc.mallopt(trim_threshold, -1)
    libc.mallopt(mmap_max, 0)


def parse(description: str | None, arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--output", type=Path, help="a JSON file for the results")
    add("--device", choices=("cuda", "cpu"), help="by default both, if there is a GPU")
    add("--only", nargs="+", default=[""], metavar="TEXT", help="labels that hold one of these")
    add("--skip", nargs="+", default=[], metavar="TEXT", help="leaves such labels out")
    add("--data", type=Path, help="a folder with clouds/*.npz and matrices/*_csr.npz")
    add("--seed", type=int, default=0, help="of the wide benchmark's shapes, types and layouts")
    add("--seconds", type=float, default=45, help="the wide benchmark's budget for each device")
    options = parser.parse_args(arguments)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and torch sees none")
    if options.data and not options.data.is_dir():
        parser.error(f"--data must be a folder, got {options.data}")
    return options


class Run:
    """Collects rows, and outlives the tables that fail."""

    def __init__(self, description: str | None, arguments: list[str] | None = None) -> None:
        warnings.filterwarnings("ignore", "Sparse")
        self.options = parse(description, arguments)
        available = ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]
        self.devices = [self.options.device] if self.options.device else available
        self.results = Results({**machine(), "seed": self.options.seed})
        print(words(*(f"{key}: {value}" for key, value in self.results.machine.items())))

    def wants(self, label: str) -> bool:
        only, skip = self.options.only, self.options.skip
        return any(text in label for text in only) and not any(text in label for text in skip)

    def collect(self, device: str, label: str, rows: Iterable[Row]) -> Iterator[Row]:
        """Records and passes on each row, up to the first error."""
        try:
            for row in rows:
                row.table, row.device = label, device
                self.results.rows.append(row)
                yield row
        except (Skipped, ModuleNotFoundError) as reason:
            self.skip(f"{label} on {device}: {reason}")
        except Exception as error:
            traceback.print_exc()
            self.results.failed.append(f"{label} on {device}: {first_line(error)}")

    def skip(self, message: str) -> None:
        self.results.skipped.append(message)
        print(f"skipped {message}", flush=True)

    def save(self) -> None:
        if self.options.output:
            self.results.save(self.options.output)

    def finish(self) -> int:
        """The exit status."""
        if not (self.results.rows or self.results.skipped or self.results.failed):
            self.results.failed.append("--only and --skip leave nothing to run")
        self.save()
        for message in self.results.failed:
            print(f"FAILED {message}", file=sys.stderr)
        return 1 if self.results.failed else 0


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]
