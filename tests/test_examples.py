import runpy
import string
import sys
from pathlib import Path

import demo
import momentum
import poisson
import potential
import pytest
import sauvola
import torch


@pytest.mark.parametrize(("growth", "least", "most"), [(2, 0.85, 1), (1, 0.3, 0.8)])
def test_the_demos_u_net_learns_what_the_flat_network_cannot(growth, least, most, device):
    network, _ = demo.train(400, device, growth)
    points, labels = demo.scene(4, 3)
    assert least < (network(points.to(device)).argmax(1).cpu() == labels).float().mean() <= most


def test_the_conserving_network_learns_the_forces(device):
    frames, _ = momentum.rollout(momentum.true_accelerations, momentum.start(device), 200)
    network = momentum.train(True, frames[:150], 200)
    right = momentum.true_accelerations(frames[-1])
    assert (network(frames[-1]) - right).norm() < 0.2 * right.norm()
    assert momentum.drift(momentum.rollout(network, momentum.start(device), 30)[1]).max() < 1e-6


def test_a_potential_is_learned_from_forces_and_its_window_conserves_energy(device):
    frames, _ = momentum.rollout(momentum.true_accelerations, momentum.start(device), 200)
    network = potential.train("poly6", frames[:150], 300)
    right = momentum.true_accelerations(frames[-1])
    assert (network.forces(frames[-1]) - right).norm() < 0.25 * right.norm()
    assert potential.energy_change(network, momentum.start(device), 60).abs().max() < 0.01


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


@pytest.mark.parametrize(
    "command",
    [
        "demo.py --steps 2 --output {output}.png",
        "fluid.py {weights} --steps 3 --output {output}.gif",
        "fluid_open3d.py {weights} --steps 2",
        "momentum.py --steps 2 --output {output}.png",
        "poisson.py --side 32 --output {output}.png",
        "potential.py --steps 2 --output {output}.png",
        "sauvola.py --output {output}.png",
    ],
    ids=lambda command: command.split()[0],
)
def test_runs_as_a_script(command, request, tmp_path, monkeypatch, capsys):
    """deploy.py runs in tests/install, and distributed.py in test_deploy.py."""
    data = request.getfixturevalue("data") if "{weights}" in command else tmp_path
    places = {"output": tmp_path / "out", "weights": data / "fluid" / "pretrained_model_weights.pt"}
    script, *arguments = (word.format(**places) for word in command.split())
    monkeypatch.setattr(sys, "argv", [script, *arguments])
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(Path(demo.__file__).with_name(script)), run_name="__main__")
    assert capsys.readouterr().out
    assert "{output}" not in command or next(tmp_path.glob("out.*")).stat().st_size > 1000


def save_tiny_bert(tmp_path, kind="BertModel", **options):
    transformers = pytest.importorskip("transformers", reason="needs transformers")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
    words += [f"##{letter}" for letter in string.ascii_lowercase]
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    config = transformers.BertConfig(vocab_size=len(words), **sizes, **options)
    getattr(transformers, kind)(config).save_pretrained(tmp_path)


def test_a_tiny_language_model(tmp_path, monkeypatch, capsys):
    save_tiny_bert(tmp_path, "BertLMHeadModel", is_decoder=True)
    monkeypatch.setattr(sys, "argv", ["language_model.py", f"--model={tmp_path}", "--tokens=600"])
    runpy.run_module("language_model", run_name="__main__")
    rows = [line.split()[-3:] for line in capsys.readouterr().out.splitlines()[-3:]]
    assert all(float(row[0]) == pytest.approx(float(rows[0][0]), 0.02) for row in rows)


def test_embeddings_on_a_tiny_model(tmp_path, monkeypatch, capsys):
    save_tiny_bert(tmp_path)
    monkeypatch.setattr(sys, "argv", ["embeddings.py", f"--model={tmp_path}", "--texts=600"])
    runpy.run_module("embeddings", run_name="__main__")
    cosines = [float(line.split()[-4]) for line in capsys.readouterr().out.splitlines()[-3:]]
    assert min(cosines) > 0.99
