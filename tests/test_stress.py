"""Long runs and hard conditions, on the model that uses all five families."""

import resource
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from deploy import Model
from test_deploy import assert_same, model_inputs, results

import torch_ops


@pytest.mark.cuda
def test_eight_threads_on_their_own_streams_share_a_model():
    model = Model().cuda()
    samples = [model_inputs(300 + 50 * i, "cuda") for i in range(8)]
    torch.cuda.synchronize()

    def work(inputs):
        with torch.cuda.stream(torch.cuda.Stream()):
            return [[x.cpu() for x in results(model, inputs)] for _ in range(10)]

    with ThreadPoolExecutor(8) as pool:
        for runs, inputs in zip(list(pool.map(work, samples)), samples, strict=True):
            for run in runs:
                assert_same(run, results(model, inputs))


@pytest.mark.cuda
def test_a_smaller_call_after_running_out_of_memory():
    model, small = Model().cuda(), model_inputs(100, "cuda")
    expected = results(model, small)
    points, features = torch.rand(200_000, 3, device="cuda"), torch.rand(200_000, 64, device="cuda")
    near = torch_ops.knn_search(points, points, 4)
    conv = torch_ops.nn.ContinuousConv(64, 512, 4, device="cuda")
    sparse = torch_ops.nn.SparseLinear(torch.ones(2000, 64), device="cuda")
    linear = torch_ops.nn.QuantizedLinear(64, 2000, device="cuda")
    too_large = (
        lambda: torch_ops.radius_search(points, points, 0.2),
        lambda: conv(features, points, points, 0.1, near),
        lambda: torch_ops.integral_image(features.expand(8, -1, -1)),
        lambda: sparse(features),
        lambda: linear(features),
    )
    torch.cuda.empty_cache()
    held, total = torch.cuda.memory_allocated(), torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2e8) / total)
    try:
        for call in too_large:
            with pytest.raises(torch.OutOfMemoryError):
                call()
            assert torch.cuda.memory_allocated() <= held + 1e6  # the order that `near` keeps
            assert_same(results(model, small), expected)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.long
def test_memory_is_flat_over_ten_thousand_training_steps(device):
    model = Model().to(device)
    optimiser = torch.optim.SGD(model.parameters(), 0.01)

    def train(steps):
        for step in range(steps):
            optimiser.zero_grad()
            model(*model_inputs(20 + step % 50, device)).square().mean().backward()
            optimiser.step()
        on_gpu = torch.cuda.memory_allocated() if device == "cuda" else 0
        return on_gpu, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    (gpu_before, kilobytes_before), (gpu, kilobytes) = train(500), train(9500)
    assert gpu <= gpu_before and kilobytes < kilobytes_before + 4000
