import demo
import sauvola


def test_demo_learns(device):
    network, _ = demo.train(120, device)
    points, labels = demo.scene(3, 2)
    assert (network(points.to(device)).argmax(1).cpu() == labels).float().mean() > 0.8


def test_sauvola_finds_the_ink(device):
    page = sauvola.ink()
    found = sauvola.sauvola(sauvola.photograph(page).to(device)).cpu()
    assert found[page > 0.9].float().mean() > 0.99
    assert found[page == 0].float().mean() < 0.001
