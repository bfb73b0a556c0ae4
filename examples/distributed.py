"""Trains the model of deploy.py on several processes, each with a cloud of its own size.

torchrun --standalone --nproc-per-node 2 examples/distributed.py
"""

import argparse
import os

import torch
import torch.distributed as dist

# DistributedDataParallel would import this later, when its default arguments keep the group alive.
# Gloo's threads then outlive destroy_process_group, and can abort the process as Python exits.
import torch.distributed.nn
from deploy import Model
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel


def summed_error(model: torch.nn.Module, points: Tensor, picture: Tensor) -> Tensor:
    """The task is each point's distance from the centre of the box."""
    return (model(points, picture) - (points - 0.5).norm(dim=1, keepdim=True)).square().sum()


def backward(model: DistributedDataParallel, points: Tensor, picture: Tensor) -> float:
    """Leaves the gradient of the mean error over the points of all ranks, and returns that mean.

    A rank with an empty cloud has to take part too, or the others would wait for it.
    """
    error = summed_error(model, points, picture)
    totals = torch.stack([error.detach(), error.new_tensor(len(points))])
    dist.all_reduce(totals)
    count = totals[1].clamp_min(1)
    (error * dist.get_world_size() / count).backward()  # DDP averages over the ranks
    return float(totals[0] / count)


def train(device: torch.device, steps: int) -> None:
    # The ranks take the first one's weights at the start.
    model = DistributedDataParallel(Model().to(device))
    torch.manual_seed(dist.get_rank())
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for step in range(1, steps + 1):
        points = torch.rand(int(torch.randint(500, ())), 3, device=device)
        optimiser.zero_grad()
        error = backward(model, points, torch.rand(8, 4, 4, device=device))
        optimiser.step()
        if dist.get_rank() == 0 and (step % 20 == 1 or step == steps):
            print(f"step {step}: mean error {error:.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun, as --help shows")

    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo")
    train(device, args.steps)  # the model, which holds the group, ends with this call
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
