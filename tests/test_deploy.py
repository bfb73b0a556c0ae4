"""Whole models and all layers, through torch's ways to copy, save, compile and distribute them."""

import copy
import io
import subprocess
import sys
import weakref

import distributed
import pytest
import torch
import torch.distributed as dist
from conversions import compiled, pickled, scripted
from deploy import Model
from layers import LAYERS
from references import assert_matches
from torch.utils.checkpoint import checkpoint

each_layer = pytest.mark.parametrize("name", LAYERS)


def model_inputs(size, device="cpu"):
    return torch.rand(size, 3, device=device), torch.rand(
        8, 3 + size // 9, 4 + size // 7, device=device
    )


def results(model, inputs):
    first = inputs[0].detach().requires_grad_()
    out = model(first, *inputs[1:])
    return out, *torch.autograd.grad(out.float().square().sum(), [first, *model.parameters()])


def assert_same(actual, expected, tolerance=None):
    for ours, theirs in zip(actual, expected, strict=True):
        assert_matches(ours, theirs, tolerance)


def traced(model, inputs):
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no TorchScript")
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(model, inputs), file)
    file.seek(0)
    return torch.jit.load(file)


def exported(model, inputs):
    free, file = torch.export.Dim.DYNAMIC, io.BytesIO()
    program = torch.export.export(model, inputs, dynamic_shapes=({0: free}, {1: free, 2: free}))
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file).module()


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("convert", [scripted, traced, exported, compiled])
def test_five_families_on_inputs_of_another_size(convert, device):
    model, example = Model().to(device), model_inputs(60, device)
    converted = convert(model, example)
    for inputs in (example, model_inputs(101, device)):
        assert_same(results(converted, inputs), results(model, inputs))


def on_meta(layer, make, device):
    with torch.device("meta"):
        empty = make()
    assert all(tensor.is_meta for tensor in empty.state_dict().values())
    empty.to_empty(device=device).load_state_dict(layer.state_dict())
    return empty


@each_layer
@pytest.mark.parametrize(
    "clone",
    [
        lambda layer, make, device: copy.deepcopy(layer),
        lambda layer, make, device: pickled(layer),
        lambda layer, make, device: (
            copy.deepcopy(layer).to("cpu", torch.float64).to(device, torch.float32)
        ),
        on_meta,
    ],
    ids=["deepcopy", "pickle", "to", "meta"],
)
def test_a_used_layer_survives(clone, name, device):
    make, sample = LAYERS[name]
    layer, inputs = make().to(device), [x.to(device) for x in sample()]
    expected = results(layer, inputs)
    assert_same(results(clone(layer, make, device), inputs), expected)


@each_layer
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(name, reentrant, device):
    make, sample = LAYERS[name]
    layer, inputs = make().to(device), [x.to(device) for x in sample()]
    expected = results(layer, inputs)
    out = checkpoint(layer, inputs[0].requires_grad_(), *inputs[1:], use_reentrant=reentrant)
    out.float().square().sum().backward()
    assert_same([out, *(x.grad for x in (inputs[0], *layer.parameters()))], expected)


def test_autocast_with_a_gradient_scaler(device):
    """The first scale overflows float16, which has to show in the gradients as a skipped step."""
    model, inputs = Model().to(device), model_inputs(80, device)
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    scaler = torch.amp.GradScaler(device, init_scale=2.0**30, backoff_factor=1 / 16)
    losses = []
    for _ in range(30):
        optimiser.zero_grad()
        with torch.autocast(device, torch.float16):
            loss = model(*inputs).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()
        losses.append(loss.item())
    assert losses[1] == losses[0] and losses[-1] < losses[0] / 4


def clouds_of(sizes):
    torch.manual_seed(1)
    return [model_inputs(size) for size in sizes]


def save_gradients(rank, folder, cases):
    torch.manual_seed(rank)
    model = torch.nn.parallel.DistributedDataParallel(Model())
    for sizes in cases:
        model.zero_grad()
        distributed.backward(model, *clouds_of(sizes)[rank])
        torch.save([x.grad for x in model.parameters()], folder / f"{rank}{sizes}")


def one_rank(rank, folder, cases):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    group = weakref.ref(dist.group.WORLD)
    save_gradients(rank, folder, cases)
    dist.destroy_process_group()
    assert group() is None, "a group that outlives this call can abort the process at its exit"


def test_two_processes_give_the_gradients_of_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    cases = [(40, 70), (50, 0), (0, 30)]
    model = Model()
    torch.multiprocessing.spawn(one_rank, (tmp_path, cases), nprocs=2)
    for sizes in cases:
        error = sum(distributed.summed_error(model, *cloud) for cloud in clouds_of(sizes))
        expected = torch.autograd.grad(error / sum(sizes), list(model.parameters()))
        for rank in range(2):
            assert_same(torch.load(tmp_path / f"{rank}{sizes}"), expected)


def test_the_example_trains_under_torchrun(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    launcher = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    command = [sys.executable, *launcher, distributed.__file__, "--steps=21"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    first, last = (float(line.split()[-1]) for line in lines if line.startswith("step"))
    assert last < first / 2
