import random

import numpy as np
import pytest
import references
import torch
from conversions import compiled, exported, scripted
from references import assert_matches, splits_of
from test_neighbors import at_many_scales, lattice, random_cloud

from torch_ops import (
    farthest_point_sample,
    kernel_choices,
    knn_interpolate,
    segment_reduce,
    voxel_downsample,
)


def random_batch(rng):
    sizes = [rng.choice([0, 1, 31, 33, 200, 1100]) for _ in range(rng.choice([1, 1, 5]))]
    dtype = rng.choice([torch.float32, torch.float64])
    points = random_cloud(rng, sum(sizes), dtype) + rng.choice([0, 0, 1e4])
    return points[:, : rng.choice([1, 2, 3, 3])], sizes


@pytest.mark.seeds(30)
def test_random_farthest_points(seed, device):
    check_random_farthest_points(seed, device)


@pytest.mark.cuda
@pytest.mark.seeds(30)
def test_random_farthest_points_in_rounds(seed):
    with kernel_choices(["rounds"]) as choices:
        check_random_farthest_points(seed, "cuda")
    assert set(choices) <= {"farthest_point_sample: kernel=rounds"}


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("sizes", [[4096, 0, 700], [8192], [150_000], [9000, 1, 0, 20_000] * 10])
@pytest.mark.parametrize("kind", ["even", "clustered", "ties"])
def test_both_devices_take_the_same_points(kind, sizes, dtype):
    points = torch.rand(sum(sizes), 3, dtype=dtype) * 2 - 1
    points = {"even": points, "clustered": points**7, "ties": (points * 12).round()}[kind]
    ours = farthest_point_sample(points.cuda(), None, 0.2, splits_of(sizes).cuda())[0]
    assert torch.equal(ours.cpu(), farthest_point_sample(points, None, 0.2, splits_of(sizes))[0])


def check_random_farthest_points(seed, device):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    points, sizes = random_batch(rng)
    counts = [rng.choice([0, 1, 2, 40, 2000]) for _ in sizes]
    starts = [rng.randrange(max(size, 1)) for size in sizes]
    given = [torch.as_tensor(x).to(device) for x in (points, counts, splits_of(sizes), starts)]
    found = farthest_point_sample(*given[:2], None, *given[2:])
    expected = references.farthest_points(points, counts, splits_of(sizes), starts)
    assert [x.tolist() for x in found] == [x.tolist() for x in expected]


def test_farthest_points_of_a_deep_tree_full_of_ties(device):
    points = lattice(33)[torch.randperm(33**3)]
    expected, _ = references.farthest_points(points, [300], splits_of([len(points)]), [5])
    index, row_splits = farthest_point_sample(points.to(device), np.int64(300), start=5)
    assert torch.equal(index.cpu(), expected) and row_splits.tolist() == [0, 300]


def test_no_duplicate_is_taken_twice(device):
    index, _ = farthest_point_sample(torch.ones(100_000, 3, device=device), ratio=2, start=1)
    assert index.tolist() == [1, 0, *range(2, 100_000)]


@pytest.mark.parametrize(("ratio", "counts"), [(0.1, [3, 1, 4]), (0, [0, 0, 0]), (1, [30, 1, 31])])
def test_a_ratio_is_rounded_up(ratio, counts, device):
    points, row_splits = torch.rand(62, 2, device=device), splits_of([30, 1, 31]).to(device)
    assert farthest_point_sample(points, None, ratio, row_splits)[1].diff().tolist() == counts


@pytest.mark.parametrize(("size", "count"), [(300, 50), (9000, 50), (9000, 1)])
@pytest.mark.parametrize("scale", [1e25, 1e-25])
def test_farthest_points_beyond_the_range_of_the_squares(scale, size, count, device):
    points = scale * torch.rand(size, 3)
    expected, _ = references.farthest_points(points.double(), [count], splits_of([size]), [7])
    assert torch.equal(farthest_point_sample(points.to(device), count, start=7)[0].cpu(), expected)
    with pytest.raises(RuntimeError, match="within the range of float64"):
        farthest_point_sample(1e200 * torch.rand(9, 3, device=device).double(), 5)


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("one of count and ratio must be given, got neither", {}),
        ("got both", {"count": 1, "ratio": 0.5}),
        ("count must be at least 0, got -1", {"count": -1}),
        ("ratio must be at least 0, got nan", {"ratio": float("nan")}),
        (r"count must have shape \[1\]", {"count": torch.tensor([1, 2])}),
        ("got 4 for cloud 0 of 4 points", {"count": 1, "start": 4}),
    ],
)
def test_bad_counts(message, options, device):
    with pytest.raises(RuntimeError, match=message):
        farthest_point_sample(torch.rand(4, 3, device=device), **options)


def assert_voxels(points, size, sizes, device):
    row_splits = splits_of(sizes)
    given = size.to(device) if torch.is_tensor(size) else size
    centroids, splits, members = voxel_downsample(
        points.to(device), given, row_splits.to(device) if len(sizes) > 1 else None
    )
    assert members.num_points == len(points) and centroids.dtype == points.dtype
    found = references.voxels_by_first_member(centroids, splits, *members[:2])
    for ours, theirs in zip(found, references.voxels(points, size, row_splits), strict=True):
        assert_matches(ours, theirs)


@pytest.mark.seeds(30)
def test_random_voxels(seed, device):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    points, sizes = random_batch(rng)
    size = rng.choice([0.25, 0.1, 3, 0.1 + torch.rand(points.size(1))])
    assert_voxels(points, size, sizes, device)


def test_voxels_at_map_coordinates_with_outliers(device):
    points = torch.rand(3000, 3, dtype=torch.float64) + torch.tensor([5e5, 5e6, -100])
    points[:3] = torch.tensor([[1e30, 0, 0], [0, -1e30, 0], [1e30, 0, 0.01]])
    assert_voxels(points, 0.1, [3000], device)
    assert_voxels(points.float(), 0.1, [3000], device)
    assert_voxels(at_many_scales(3000, torch.float32), 0.1, [3000], device)


def test_voxels_divide_and_do_not_multiply(device):
    assert_voxels(torch.arange(-500, 500).double().unsqueeze(1) / 100, 0.07, [1000], device)


def test_members_pool_features(device):
    points = torch.tensor([[0.1], [1.5], [0.3], [-0.0], [-0.1]], device=device)
    centroids, _, members = voxel_downsample(points, 1)
    assert segment_reduce(points[members.index], members, "max").equal(points[[4, 2, 1]])
    assert centroids[:, 0].tolist() == pytest.approx([-0.1, 0.4 / 3, 1.5])


@pytest.mark.parametrize("size", [0, -1, float("nan"), float("inf"), 1e-310])
def test_bad_voxel_sizes(size, device):
    with pytest.raises(RuntimeError, match="voxel_size must"):
        voxel_downsample(1 + torch.rand(4, 3, device=device), size)


def interpolation_inputs(device, queries=9):
    shapes = (12, 2), (12, 3), (queries, 3)
    return [
        torch.rand(*shape, dtype=torch.float64, device=device).requires_grad_() for shape in shapes
    ]


@pytest.mark.parametrize("k", [1, 3, 50])
def test_interpolation(k, device):
    inputs = interpolation_inputs(device)
    expected = references.knn_interpolate(*(x.cpu() for x in inputs), k)
    assert_matches(knn_interpolate(*inputs, k), expected)
    assert torch.autograd.gradcheck(
        lambda *x: knn_interpolate(*x, k), inputs, check_forward_ad=True
    )
    assert torch.autograd.gradgradcheck(lambda *x: knn_interpolate(*x, k), inputs, fast_mode=True)


@pytest.mark.parametrize("gap", [0, 1e-22, 1e-12])
def test_interpolation_where_points_coincide(gap, device):
    points = torch.tensor([[0.0], [1], [2], [2], [5]], device=device, requires_grad=True)
    queries = torch.tensor([[gap], [2.0]], device=device, requires_grad=True)
    features = torch.tensor([7.0, 1, 2, 4, 9], device=device)
    out = knn_interpolate(features, points, queries)
    assert out.tolist() == [7, 3]
    assert all(x.abs().max() < 1e-6 for x in torch.autograd.grad(out.sum(), (points, queries)))


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_interpolation_at_any_scale(scale, device):
    features, points, queries = (x.detach().float() for x in interpolation_inputs(device))
    out = knn_interpolate(features, (scale * points).requires_grad_(), scale * queries)
    assert_matches(out, knn_interpolate(features, points, queries))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_interpolation_in_batches(dtype, device):
    features, points, queries = (x.detach() for x in interpolation_inputs(device))
    features = features.to(dtype).unsqueeze(1)
    splits = [splits_of(sizes).to(device) for sizes in ([2, 0, 10], [3, 2, 4])]
    out = knn_interpolate(features, points, queries, 3, *splits)
    f, p, q = features[:, 0].cpu().double(), points.cpu(), queries.cpu()
    parts = [(f[:2], p[:2], q[:3]), (f[2:], p[2:], q[5:])]
    first, last = (references.knn_interpolate(*part, 3) for part in parts)
    assert out.dtype == dtype
    assert_matches(out, torch.cat([first, torch.zeros(2, 2), last]).unsqueeze(1))
    with pytest.raises(RuntimeError, match="a row for each of the 12 points"):
        knn_interpolate(features[1:], points, queries)


class DownAndUp(torch.nn.Module):
    def forward(self, features, points):
        centroids, _, members = voxel_downsample(points, 0.3)
        pooled = segment_reduce(features[members.index], members, "mean")
        index = farthest_point_sample(points, ratio=0.5)[0]
        coarse = knn_interpolate(pooled, centroids, points)
        return coarse + knn_interpolate(features[index], points[index], points)


@pytest.mark.parametrize("convert", [scripted, compiled, exported])
def test_down_and_up_again(convert, device):
    torch.compiler.reset()
    inputs = torch.rand(200, 4, device=device), torch.rand(200, 3, device=device)
    assert_matches(convert(DownAndUp(), inputs)(*inputs), DownAndUp()(*inputs))


@pytest.mark.cuda
@pytest.mark.parametrize("sizes", [[300_000], [100_000, 0, 200_000]])
@pytest.mark.parametrize(("size", "shift"), [(0.05, 0), (0.05, 700), (0.002, 0), (1e-4, 0), (9, 1)])
def test_both_devices_make_the_same_voxels(size, shift, sizes):
    points = torch.rand(sum(sizes), 3) * torch.tensor([2, 1, 0]) - torch.tensor([1, -shift, 0])
    ours = voxel_downsample(points.cuda(), size, splits_of(sizes).cuda())
    centroids, splits, members = voxel_downsample(points, size, splits_of(sizes))
    for value, right in zip(
        (*ours[:2], *ours[2][:2]), (centroids, splits, *members[:2]), strict=True
    ):
        assert_matches(value, right)
