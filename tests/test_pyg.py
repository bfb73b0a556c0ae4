"""torch_cluster's conventions, against brute force."""

import random

import pytest
import references
import torch
from conversions import scripted
from references import assert_matches, rows_of, splits_of

import torch_ops
from torch_ops import pyg


def on_a_grid(size, axes):
    """Full of duplicates, and of pairs at exactly the radius."""
    return torch.randint(6, (size, axes)) / 4


def edges_of(found):
    _, index, row_splits = found
    return torch.stack([rows_of(row_splits), index])


@pytest.mark.seeds(20)
def test_random_searches(seed, device):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    axes, most, dtype = (
        rng.choice([1, 2, 3]),
        rng.choice([1, 5, 99]),
        rng.choice([torch.half, torch.float]),
    )
    splits = [splits_of([rng.choice([0, 9, 30]) for _ in range(3)]) for _ in range(2)]
    x, y = (on_a_grid(int(s[-1]), axes) for s in splits)
    ours = [t.to(device, dtype).squeeze(1) for t in (x, y)]
    batches = [rows_of(s).to(device) for s in splits]

    nearest = edges_of(references.search(x, y, None, most, "L2", False, *splits))
    assert torch.equal(pyg.knn(*ours, most, *batches).cpu(), nearest)
    within = edges_of(references.search(x, y, 0.499, 999, "L2", False, *splits))
    for ignores in (False, True):
        kept = within[:, within[0] != within[1]] if ignores else within
        kept = kept[:, torch.arange(kept.size(1)) - torch.searchsorted(kept[0], kept[0]) < most]
        assert torch.equal(pyg.radius(*ours, 0.5, *batches, most, 1, None, ignores).cpu(), kept)

    for loop in (False, True):
        options = most, "L2", False, splits[0], splits[0], not loop
        graph = pyg.knn_graph(ours[0], most, batches[0], loop)
        assert torch.equal(graph.cpu().flip(0), edges_of(references.search(x, x, None, *options)))
        graph = pyg.radius_graph(ours[0], 0.5, batches[0], loop, most, "target_to_source")
        assert torch.equal(graph.cpu(), edges_of(references.search(x, x, 0.499, *options)))


def test_cosine(device):
    x, y = torch.randn(2, 40, 3, device=device, dtype=torch.float64)
    expected = torch.cosine_similarity(y[:, None], x, 2).topk(3).indices
    assert torch.equal(pyg.knn(x, y, 3, cosine=True)[1], expected.flatten())


def test_fps(device):
    x, splits = torch.rand(41, 3), splits_of([10, 0, 31])
    expected, _ = references.farthest_points(x, [3, 0, 10], splits, [0] * 3)
    x, batch = x.to(device), rows_of(splits).to(device)
    for clouds in ({"batch": batch}, {"ptr": splits}, {"ptr": splits.tolist()}):
        assert torch.equal(pyg.fps(x, ratio=0.3, random_start=False, **clouds).cpu(), expected)
    assert len(pyg.fps(x)) == 21
    firsts = torch.stack([pyg.fps(x, batch, x.new_tensor([0.1, 1, 0.01])) for _ in range(99)])
    assert firsts[:, 0].unique().tolist() == list(range(10)) and firsts[:, 1].min() >= 10


def test_scripted(device):
    x = torch.rand(30, 2, device=device)
    for function, arguments in (
        (pyg.radius_graph, (x, 0.3, None, False, 9, "source_to_target", 1, None)),
        (pyg.knn_graph, (x, 3, None, False, "source_to_target", False, 1, None)),
        (pyg.knn, (x, x, 3, None, None, False, 1, None)),
        (pyg.fps, (x, None, 0.5, False, None, [0, 9, 30])),
    ):
        assert torch.equal(scripted(function)(*arguments), function(*arguments))


def test_refusals():
    x = torch.rand(4, 3)
    with pytest.raises(RuntimeError, match=r"must have shape \[N, 3\]"):
        pyg.knn_graph(x.repeat(1, 2), 2)
    with pytest.raises(RuntimeError, match="flow must be"):
        pyg.knn_graph(x, 2, flow="sideways")
    with pytest.raises(RuntimeError, match="given together"):
        pyg.knn(x, x, 2, torch.arange(4))


def test_the_recipe_for_a_spline_convolution():
    """Degree 1 and open: along each axis, u in [0, 1] lies between knots u (K - 1) and the next."""
    size, radius = 4, 0.3
    points, features = torch.rand(60, 2).double(), torch.randn(60, 3).double()
    weight = torch.randn(size**2, 3, 5).double()
    source, target = edges = pyg.radius_graph(points, radius)
    u = (points[source] - points[target]) / (2 * radius) + 0.5
    hats = (1 - (u[:, :, None] * (size - 1) - torch.arange(size)).abs()).relu()
    basis = (hats[:, 1, :, None] * hats[:, 0, None, :]).flatten(1)  # the first axis is the fastest
    messages = torch.einsum("ek,ei,kio->eo", basis, features[source], weight)
    expected = torch.zeros(60, 5).double().index_add(0, target, messages)
    expected /= target.bincount(minlength=60).clamp_min(1)[:, None]

    near = torch_ops.Neighbors.from_edge_index(edges, 60)
    filters = weight.view(size, size, 3, 5)
    options = {"coordinate_mapping": "identity", "normalize": True}
    out = torch_ops.continuous_conv(features, filters, points, points, 2 * radius, near, **options)
    assert_matches(out, expected)
