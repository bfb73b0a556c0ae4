"""The published network against a run of it on Open3D's operators. The flow is chaotic, so single
particles are compared over ten steps at most."""

import pytest
import torch
from fluid import FluidNetwork, lattice, tank
from fluid_open3d import Open3dNetwork
from references import assert_matches
from replay import Replay


@pytest.fixture(params=["our layers", "Open3D's layers"])
def simulate(request, data, device):
    weights = data / "fluid" / "pretrained_model_weights.pt"
    if request.param == "our layers":
        network = FluidNetwork.published(weights)
    else:
        network = Open3dNetwork()
        network.load_state_dict(torch.load(weights, map_location="cpu"), strict=True)
    network.to(device)
    run = torch.load(data / "fluid" / "dam_break.pt", map_location=device)

    @torch.inference_mode()
    def simulate(start, stop):
        """Our positions at each step, and Open3D's at the last."""
        state, path = (run["frames"][start]["positions"], run["frames"][start]["velocities"]), []
        for _ in range(start, stop):
            state = network(*state, run["wall_positions"], run["wall_normals"])
            path.append(state[0])
        return torch.stack(path), run["frames"][stop]["positions"]

    return simulate


@pytest.mark.parametrize(
    ("start", "stop", "metres"), [(0, 1, 1e-5), (30, 31, 1e-5), (30, 40, 1e-3)]
)
def test_follows_the_dam_break(start, stop, metres, simulate):
    path, expected = simulate(start, stop)
    assert (path[-1] - expected).norm(dim=1).max() < metres


def test_stays_in_the_tank(simulate):
    path, expected = simulate(0, 100)
    assert path.min() > 0 and path.max() < 1.5
    assert path[-1, :, 1].mean().item() == pytest.approx(expected[:, 1].mean().item(), rel=0.05)


@pytest.mark.parametrize("trains", [False, True])
def test_a_replayed_step_follows_the_particles_and_outgrows_its_lists(trains, device):
    network = FluidNetwork().to(device)
    scene = [x.to(device) for x in tank(torch.full([3], 0.6))]
    block = lattice(torch.full([3], 0.4), 0.05).to(device) + 0.1

    def step(positions, velocities, capacities):
        with torch.set_grad_enabled(trains):
            *results, needed = network.step(positions, velocities, *scene, capacities)
            if trains:
                results = torch.autograd.grad(
                    results[1].square().mean(), list(network.parameters())
                )
        return *results, needed

    replay, rooms = Replay(step), []
    for positions in (block, block.flip(0) + 0.001, 0.6 * block, block):
        state = positions, torch.randn_like(block) / 100
        for ours, theirs in zip(replay(*state), step(*state, None)[:-1], strict=True):
            assert_matches(ours, theirs)
        rooms.append(replay.capacities[0])
    assert rooms[0] == rooms[1] < rooms[2] == rooms[3]
    with pytest.raises(RuntimeError, match="points must be finite"):
        replay(block / 0, block)
