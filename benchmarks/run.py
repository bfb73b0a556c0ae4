"""Runs each family's tables and then the wide benchmark, one device after the other.

A table's label is "family/table", as in csr_spmv/real, and a wide row's is "wide/family/name".
"""

import importlib
import sys
import time
from pathlib import Path

import wide
from harness import TABLES, Bench, Run, keep_freed_memory
from results import Results, Row, asides, duration, number


def describe(results: Results, row: Row) -> str:
    texts = [f"{row.title}: {duration(row.seconds)}"]
    if peer := results.strongest(row):
        texts.append(f"{peer[0]}: {duration(peer[1])}, speed-up {number(peer[1] / row.seconds)}")
    return "; ".join(texts + asides(row))


def main(arguments: list[str] | None = None) -> int:
    run = Run(__doc__, arguments)
    for path in sorted(Path(__file__).parent.glob("bench_*.py")):
        importlib.import_module(path.stem)
    for device in run.devices:
        for place, label, function in TABLES:
            if place != device or not run.wants(label):
                continue
            print(f"\n{label} on {device}", flush=True)
            start = time.perf_counter()
            for row in run.collect(device, label, function(Bench(device, run.options.data))):
                print(f"  {describe(run.results, row)}", flush=True)
            print(f"  took {duration(time.perf_counter() - start)}")
            run.save()
        wide.sweep(run, device)
    return run.finish()


if __name__ == "__main__":
    keep_freed_memory()
    sys.exit(main())
