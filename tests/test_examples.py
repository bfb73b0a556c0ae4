import demo
import momentum
import poisson
import sauvola
import torch


def test_demo_learns(device):
    network, _ = demo.train(120, device)
    points, labels = demo.scene(3, 2)
    assert (network(points.to(device)).argmax(1).cpu() == labels).float().mean() > 0.8


def test_the_conserving_network_learns_the_forces(device):
    frames, _ = momentum.rollout(momentum.true_accelerations, momentum.start(device), 200)
    network = momentum.train(True, frames[:150], 200)
    right = momentum.true_accelerations(frames[-1])
    assert (network(frames[-1]) - right).norm() < 0.2 * right.norm()
    assert momentum.drift(momentum.rollout(network, momentum.start(device), 30)[1]).max() < 1e-6


def test_sauvola_finds_the_ink(device):
    page = sauvola.ink()
    found = sauvola.sauvola(sauvola.photograph(page).to(device)).cpu()
    assert found[page > 0.9].float().mean() > 0.99
    assert found[page == 0].float().mean() < 0.001


def test_conjugate_gradients_solve_the_poisson_problem(device):
    side, b = 64, poisson.charges(64).to(device)
    x, _ = poisson.solve(poisson.laplacian(side).to(device), b)
    u = torch.nn.functional.pad(x.view(side, side), (1, 1, 1, 1))
    around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
    assert ((4 * u[1:-1, 1:-1] - around).flatten() * (side + 1) ** 2 - b).norm() < 1e-7 * b.norm()
