"""The operators that Open3D-ML's networks use, against loops that say what Open3D's do."""

import itertools
import math
import random
import subprocess
import sys

import pytest
import references
import torch
from references import assert_matches, rows_of, splits_of

import torch_ops.open3d as ml3d

ABSENT = torch.empty(0)


@pytest.mark.seeds(25)
def test_random_voxelize(seed, device):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    axes, splits = rng.choice([1, 3, 6]), splits_of([rng.choice([0, 5, 200]) for _ in range(3)])
    points = torch.randint(-1, 10, (int(splits[-1]), axes)) / 8  # some on the upper bound
    most_points, most_voxels = rng.choice([(0, 999), (2, 3), (999, 0), (2, 999), (999, 999)])
    coords, members, counts = [], [], []
    for first, end in itertools.pairwise(splits.tolist()):
        voxels = {}
        for i in range(first, end):
            if ((points[i] >= 0) & (points[i] <= 1)).all():
                voxels.setdefault(tuple((2 * points[i]).int().tolist()), []).append(i)
        kept = sorted(voxels, key=lambda cell: cell[::-1])[:most_voxels]
        coords += map(list, kept)
        members += [voxels[cell][:most_points] for cell in kept]
        counts.append(len(kept))

    grid = (torch.full([axes], x) for x in (0.5, 0.0, 1.0))
    found = ml3d.ops.voxelize(points.to(device), splits, *grid, most_points, most_voxels)
    assert found.voxel_coords.tolist() == coords and found.voxel_coords.dtype == torch.int32
    assert found.voxel_point_indices.tolist() == [i for row in members for i in row]
    assert found.voxel_point_row_splits.diff().tolist() == [len(row) for row in members]
    assert found.voxel_batch_splits.diff().tolist() == counts


@pytest.mark.parametrize("position_fn", ["average", "nearest_neighbor", "center"])
@pytest.mark.parametrize("feature_fn", ["average", "nearest_neighbor", "max"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_voxel_pooling(position_fn, feature_fn, dtype, device):
    """The features tie, and many voxels have only negative ones."""
    points, features = 2 * torch.rand(90, 3) - 1, torch.randint(-6, 2, (90, 2)).to(dtype)
    features.requires_grad_(dtype.is_floating_point)
    out = ml3d.layers.VoxelPooling(position_fn, feature_fn)(
        points.to(device), features.to(device), 0.5
    )
    cells, expected = (2 * points).floor(), []
    assert len(out.pooled_positions) == len(cells.unique(dim=0))
    for position in out.pooled_positions.cpu():
        inside = (cells == (2 * position).floor()).all(1)
        own, values, centre = points[inside], features[inside], cells[inside][0] / 2 + 0.25
        nearest = (own - centre).norm(dim=1).argmin()
        places = {"average": own.mean(0), "nearest_neighbor": own[nearest], "center": centre}
        assert_matches(position, places[position_fn])
        mean = values.double().mean(0).to(dtype)
        choices = {
            "average": mean,
            "nearest_neighbor": values[nearest],
            "max": values.max(0).values,
        }
        expected.append(choices[feature_fn])
    results = out.pooled_features, torch.stack(expected)
    assert_matches(*results)
    if dtype.is_floating_point:
        assert_matches(*(torch.autograd.grad(x.exp().sum(), features)[0] for x in results))


def test_ragged_to_dense(device):
    values, splits = torch.arange(10, device=device).view(5, 2), splits_of([3, 0, 1, 1])
    dense = ml3d.ops.ragged_to_dense(values, splits, 2, torch.tensor([-1, -2]))
    assert dense[..., 1].tolist() == [[1, 3], [-2, -2], [7, -2], [9, -2]]
    assert ml3d.ops.ragged_to_dense(values[:0], splits[1:3] * 0, 1, torch.tensor(8)).tolist() == [
        [[8, 8]]
    ]
    with pytest.raises(RuntimeError, match=r"row_splits\[4\] is 5"):
        ml3d.ops.ragged_to_dense(values[:4], splits[[0, 1, 2, 3, 4]], 2, torch.tensor(0))


@pytest.mark.parametrize(
    ("transposed", "normalize", "weighted"), list(itertools.product([False, True], repeat=3))
)
def test_sparse_convolutions(transposed, normalize, weighted, device):
    splits, index, cells = splits_of([4, 0, 7, 1]), torch.randint(6, (12,)), torch.randint(6, (12,))
    leaves = torch.randn(2, 3, 4, 5, requires_grad=True), torch.randn(6, 4, requires_grad=True)
    by_edge, by_point = 0.5 + torch.rand(12), 0.5 + torch.rand(4 if transposed else 6)
    centre, other = (index, rows_of(splits)) if transposed else (rows_of(splits), index)
    weights = by_edge if weighted else torch.ones(12)
    sums = torch.zeros(6).index_add(0, centre, weights)
    weights = weights / (sums[centre] if normalize else 1) * (by_point[other] if weighted else 1)
    terms = torch.einsum("e,ei,eio->eo", weights, leaves[1][index], leaves[0].flatten(0, 1)[cells])
    expected = references.segment_reduce(terms, splits)

    filters, features = (x.to(device) for x in leaves)
    by_edge, by_point, sums = (x if weighted else ABSENT for x in (by_edge, by_point, sums))
    by_input = (index, sums, splits_of(index.bincount(minlength=6)))
    first = (by_point, features, *by_input) if transposed else (features, by_point)
    op = ml3d.ops.sparse_conv_transpose if transposed else ml3d.ops.sparse_conv
    out = op(filters, *first, index.int(), cells.byte(), by_edge, splits, normalize)
    results = [[x, *torch.autograd.grad(x.square().sum(), leaves)] for x in (out, expected)]
    for ours, theirs in zip(*results, strict=True):
        assert_matches(ours, theirs)
    with torch.autocast(device, torch.bfloat16):
        narrow = op(filters, *first, index, cells, by_edge, splits, normalize)
    assert narrow.dtype == torch.bfloat16
    assert_matches(narrow, expected)
    with pytest.raises(RuntimeError, match="kernel_index must hold integers from 0 to 5"):
        op(filters, *first, index, cells + 6, by_edge, splits)


@pytest.mark.parametrize("size", [2, 50, 700])
def test_pointnet(size, device):
    points, queries = torch.randint(9, (3, size, 3)) / 8, torch.randint(9, (3, 7, 3)) / 8
    points[:, :, 0] += torch.arange(size) / 1024  # no duplicates
    distance = references.norm(queries[:, :, None] - points[:, None], "L2")
    ours = points.to(device), queries.to(device)

    for radius in (0.125, 0.5):
        inside = (distance < radius**2).flatten(0, 1)
        rows = [row.nonzero()[:, 0].tolist() or [0] for row in inside]
        balls = ml3d.ops.ball_query(*ours, radius, 4)
        assert balls.flatten(0, 1).tolist() == [(row + row[:1] * 4)[:4] for row in rows]

    found = ml3d.ops.three_nn(*reversed(ours))
    padded = torch.nn.functional.pad(distance, (0, 1), value=torch.finfo(torch.float32).max)
    nearest, index = (x[..., :3] for x in padded.sort(stable=True))
    assert torch.equal(found.dist.cpu(), nearest) and found.idx.tolist() == (index % size).tolist()

    samples = ml3d.ops.furthest_point_sampling(ours[0], torch.tensor(5))
    own = [references.farthest_points(cloud, [5], splits_of([size]), [0])[0] for cloud in points]
    assert samples.tolist() == [(x.tolist() + [0] * 5)[:5] for x in own]
    assert balls.dtype == found.idx.dtype == samples.dtype == torch.int32

    features = torch.randn(3, 4, size, device=device, requires_grad=True)
    weights, grad = torch.rand(3, 7, 3, device=device), torch.randn(3, 4, 7, device=device)
    expected = torch.stack(
        [(f[:, i] * w).sum(2) for f, i, w in zip(features, found.idx, weights, strict=True)]
    )
    assert_matches(ml3d.ops.three_interpolate(features, found.idx, weights), expected)
    assert_matches(
        ml3d.ops.three_interpolate_grad(grad, found.idx, weights, size),
        torch.autograd.grad(expected, features, grad)[0],
    )
    assert_matches(ml3d.ops.three_interpolate(features.half(), found.idx, weights), expected)
    with pytest.raises(RuntimeError, match=f"idx must be from 0 to {size - 1}"):
        ml3d.ops.three_interpolate(features, found.idx + size, weights)


def test_a_grid_that_no_key_can_number():
    grid = (torch.full([3], x) for x in (1e-8, 0.0, 1.0))
    with pytest.raises(RuntimeError, match=r"2\^63 in all"):
        ml3d.ops.voxelize(torch.rand(5, 3), splits_of([5]), *grid)
    with pytest.raises(RuntimeError, match="points must have dtype float32 or float64"):
        ml3d.ops.voxelize(torch.ones(5, 3).long(), splits_of([5]), *torch.ones(3, 3))
    with pytest.raises(RuntimeError, match="voxel_size must be positive"):
        ml3d.ops.voxel_pooling(torch.rand(5, 3), torch.rand(5, 1), math.nan)


PROGRAM = """
import torch_ops.open3d as ours
ours.install(), ours.install()
import open3d.ml.torch as ml3d
import open3d.ml.torch.ops
from open3d.ml.torch.layers import SparseConv
assert ml3d is ours and open3d.ml.torch.ops is ours.ops and SparseConv is ours.layers.SparseConv
"""
BESIDE_OPEN3D = """
import open3d.core
assert open3d.core.theirs and ml3d.contrib.theirs and ml3d.models.voxelize is ours.ops.voxelize
try:
    ml3d.models.nms()
except NotImplementedError as error:
    print(error)
"""


def run(code, folder):
    return subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True, text=True)


def test_install_needs_no_open3d(tmp_path):
    assert (result := run(PROGRAM, tmp_path)).returncode == 0, result.stderr


def test_install_leaves_the_rest_of_open3d(tmp_path):
    for name, text in {
        "__init__.py": "",
        "core.py": "theirs = True",
        "ml/__init__.py": "",
        "ml/contrib.py": "theirs = True",
        "ml/torch/__init__.py": "raise RuntimeError('built for another torch')",
        "ml/torch/models.py": "from open3d._ml3d.torch.models import *",
        "_ml3d/torch/models.py": "from open3d.ml.torch.ops import nms, voxelize",
    }.items():
        path = tmp_path / "open3d" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    result = run(PROGRAM + BESIDE_OPEN3D, tmp_path)
    assert "does not implement nms" in result.stdout, result.stderr
