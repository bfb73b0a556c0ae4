"""Runs a step that searches as one CUDA graph, and makes more room when its lists overflow."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


class Replay:
    """Wraps `step(*inputs, capacities)`, whose last result holds each list's `row_splits[-1]`.

    `capacities` has a number for each search, or is None. The step must have no effect but its
    results, since it runs again after an overflow: a training step returns its gradients, and the
    optimiser stays outside. The inputs keep their shapes. On the CPU the step is simply called.
    """

    def __init__(self, step: Callable[..., Sequence[Tensor]], headroom: float = 1.5) -> None:
        self.step, self.headroom = step, headroom
        self.capacities: list[int] = []
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        """The step's results, but for the last."""
        if not self.capacities:
            self._make_room(inputs, self.step(*inputs, None)[-1].tolist())
        while True:
            *results, counts = self._run(inputs)
            needed = counts.tolist()  # the only wait for the GPU
            if any(count > room for count, room in zip(needed, self.capacities, strict=True)):
                self._make_room(inputs, needed)
            elif min(needed) < 0:  # a search had bad input, and names it if it may wait
                return list(self.step(*inputs, None)[:-1])
            else:
                return results

    def _make_room(self, inputs: Sequence[Tensor], needed: list[int]) -> None:
        before = self.capacities or [0] * len(needed)
        self.capacities = [
            max(room, int(self.headroom * count))
            for room, count in zip(before, needed, strict=True)
        ]
        if not inputs[0].is_cuda:
            return
        self.inputs = [tensor.clone() for tensor in inputs]
        with torch.cuda.device(inputs[0].device):
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):  # libraries set themselves up outside a capture
                self.step(*self.inputs, self.capacities)
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph, stream=stream):
                self.outputs = self.step(*self.inputs, self.capacities)

    def _run(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if self.graph is None:
            return self.step(*inputs, self.capacities)
        torch._foreach_copy_(self.inputs, list(inputs))  # one launch for all
        self.graph.replay()
        *results, counts = self.outputs
        copies = [torch.empty_like(tensor) for tensor in results]
        torch._foreach_copy_(copies, results)
        return *copies, counts
