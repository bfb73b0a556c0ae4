"""Every public function and layer beside plain torch, by the wall clock, worst rows first.

A case's label is "wide/family/name". What it draws depends on the seed, its name and its size
alone, so --only repeats a row.
"""

import random
import statistics
import sys
import time
import timeit
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from cases import CASES, Case, Draw
from harness import Call, Run, first_line, keep_freed_memory, synchronize, words
from results import BACKWARD, COPY, WIDE, Row, asides, behind, duration, number
from torch import Tensor

# About how many elements a case touches.
SIZES = {"cuda": (10**3, 10**5, 4 * 10**6, 10**8), "cpu": (10**3, 2 * 10**4, 3 * 10**5, 4 * 10**6)}
ROUNDS = 3
SHORTEST_ROUND, LONGEST_ROUND = 0.001, 0.05
ROUNDS_IN_A_CASE = 20  # of all its calls, with an allowance for making and checking them


def tensors(result: Any) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else list(result)


def check_same(case: Case, ours: Any, theirs: Any, twin: str) -> None:
    """Floats, and integers where a case has a tolerance, are held to the size of the whole."""
    for a, b in zip(tensors(case.view(ours)), tensors(case.view(theirs)), strict=True):
        if a.shape != b.shape:
            raise AssertionError(f"{twin} gives shape {list(b.shape)}, and ours {list(a.shape)}")
        if a.is_floating_point() or case.tolerance:
            a, b = a.detach().float(), b.detach().float()
            error = float((a - b).norm() / a.norm().clamp_min(1e-30))
            if not error <= (case.tolerance or case.rounding):
                raise AssertionError(f"{twin} is off by {error:.2g} of our result")
        elif not bool((a == b).all()):
            raise AssertionError(f"{twin} gives other integers")


def differentiable(result: Any) -> Tensor:
    return next(tensor for tensor in tensors(result) if tensor.requires_grad)


def with_backward(call: Call, result: Any, leaves: tuple[Tensor, ...]) -> Call:
    """Runs the backward of `result` once, so that what is kept between calls is there."""
    grad = torch.randn_like(differentiable(result))
    torch.autograd.grad(differentiable(result), leaves, grad)
    return lambda: torch.autograd.grad(differentiable(call()), leaves, grad)


def copy_of(moved: list[Tensor], device: str) -> Call:
    """One elementwise pass, whose reads and writes add up to these tensors' bytes."""
    count = max(1, sum(tensor.numel() * tensor.element_size() for tensor in moved) // 8)
    source = torch.ones(count, device=device, requires_grad=True)
    result = source.neg()
    return with_backward(source.neg, result, (source,)) if result.requires_grad else source.neg


def waiting(call: Call, device: str) -> None:
    call()
    synchronize(device)


def wall_times(calls: list[Call], device: str, round_seconds: float) -> list[float]:
    """Seconds a call, back to back. The calls take turns, so that drift hits them alike."""

    def timed(call: Call, count: int) -> float:
        def batch() -> None:
            for _ in range(count):
                call()
            synchronize(device)

        synchronize(device)
        return timeit.timeit(batch, number=1) / count

    firsts = [timed(call, 1) for call in calls]
    rounds: list[list[float]] = [[] for _ in calls]
    for _ in range(ROUNDS):
        for call, first, times in zip(calls, firsts, rounds, strict=True):
            if first < LONGEST_ROUND or not times:
                times.append(timed(call, max(1, int(round_seconds / first))))
    return [statistics.median(times) for times in rounds]


def prepare(case: Case, device: str) -> tuple[Call, dict[str, Call], dict[str, str]]:
    """Our call, its checked peers, and the refused ones. With gradients on, backward is in each."""
    backward = torch.is_grad_enabled()
    result = case.ours()
    peers, refused = {}, {}
    for name, twin in ((backward and case.backward_twins) or case.twins).items():
        try:
            theirs = twin()
            leaves = case.twin_leaves or case.leaves
            peers[name] = with_backward(twin, theirs, leaves) if backward else twin
        except RuntimeError as error:  # also what running out of memory raises
            refused[name] = first_line(error)
            continue
        check_same(case, result, theirs, name)
    if case.reads:
        peers[COPY] = copy_of([*case.reads, *tensors(result)], device)
    if case.waits and device == "cuda":
        peers = {name: partial(waiting, call, device) for name, call in peers.items()}
    return with_backward(case.ours, result, case.leaves) if backward else case.ours, peers, refused


def measure(name: str, draw: Draw, round_seconds: float) -> Iterator[Row]:
    """The forward row, and where the case has gradients the one with backward."""
    try:
        case = CASES[name][1](draw)
        for backward in (False, True) if case.leaves else (False,):
            with torch.set_grad_enabled(backward):
                ours, peers, refused = prepare(case, draw.device)
                times = wall_times([ours, *peers.values()], draw.device, round_seconds)
                row = Row(name + BACKWARD * backward, times[0], refused=refused)
                row.peers = dict(zip(peers, times[1:], strict=True))
                row.variant = words(*draw.notes)
                if case.checked and not backward:
                    (checked,) = wall_times([case.checked], draw.device, round_seconds)
                    row.beside["with its check"] = checked
            yield row
    except Exception as error:
        raise RuntimeError(f"{words(*draw.notes)}: {first_line(error)}") from error


def show(run: Run, device: str) -> None:
    worst = run.results.worst(device)
    print(f"{behind(worst)} of {len(worst)} rows are behind. Our time over its floor:")
    for row in worst:
        peer, over = row.floor()
        ratio = number(row.seconds / row.peers[peer])
        against = f"{duration(row.seconds)}, {ratio} x {peer}"
        print(f"{over:7.2f}  {'; '.join([row.title, against, *asides(row)])}")
    for row in run.results.rows:
        if row.is_wide and row.device == device and not row.peers:
            print(f"      -  {'; '.join([row.title, duration(row.seconds), *asides(row)])}")


def sweep(run: Run, device: str) -> None:
    """All cases at the smallest size, and then the rest in a drawn order while time lasts."""
    labels = {name: f"{WIDE}/{family}/{name}" for name, (family, _) in CASES.items()}
    names = [name for name, label in labels.items() if run.wants(label)]
    if not names:
        return
    print(f"\n{WIDE} on {device}", flush=True)
    smallest, *larger = SIZES[device]
    later = [(name, size) for size in larger for name in names]
    random.Random(run.options.seed).shuffle(later)
    queue = [(name, smallest) for name in names] + later
    deadline = time.perf_counter() + run.options.seconds
    for done, (name, size) in enumerate(queue):
        left, count = deadline - time.perf_counter(), len(queue) - done
        if left <= 0:
            run.skip(f"{WIDE} on {device}: {count} of {len(queue)} cases, as --seconds ran out")
            break
        round_seconds = min(max(left / count / ROUNDS_IN_A_CASE, SHORTEST_ROUND), LONGEST_ROUND)
        draw = Draw(name, size, device, run.options.seed)
        list(run.collect(device, labels[name], measure(name, draw, round_seconds)))
        if done % 20 == 0:
            run.save()
    run.save()
    show(run, device)


def main(arguments: list[str] | None = None) -> int:
    run = Run(__doc__, arguments)
    for device in run.devices:
        sweep(run, device)
    return run.finish()


if __name__ == "__main__":
    keep_freed_memory()
    sys.exit(main())
