import random

import numpy as np
import pytest
import references
import torch
from references import rows_of, sorted_rows, splits_of
from scipy.spatial import cKDTree

from torch_ops import Neighbors, invert_neighbors, knn_search, radius_search

METRICS = ("L1", "L2", "Linf")


def moved(value, device):
    return value.to(device) if torch.is_tensor(value) else value


def parts(found):
    return found.distance, found.index, found.row_splits


def assert_brute_force(device, points, queries, radius=None, k=None, **options):
    """The same indices and the same distances, to the bit."""
    on_device = {name: moved(value, device) for name, value in options.items()}
    clouds = [points.to(device)] * 2
    if queries is not points:
        clouds[1] = queries.to(device)
    if radius is None:
        found = parts(knn_search(*clouds, k, **on_device))
    elif k is None:
        found = sorted_rows(*parts(radius_search(*clouds, moved(radius, device), **on_device)))
    else:
        limit = {"sort": True} if k >= len(points) else {"max_neighbors": k}
        found = parts(radius_search(*clouds, moved(radius, device), **on_device, **limit))
    expected = references.search(points, queries, radius, k, **options)
    for ours, theirs in zip(found, expected, strict=True):
        assert torch.equal(ours.cpu().to(theirs.dtype), theirs)


def lattice(side):
    return torch.cartesian_prod(*[torch.arange(float(side))] * 3)


def random_cloud(rng, size, dtype):
    """Uniform, or on a coarse lattice that is full of ties, or clustered; anywhere in space."""
    points = torch.rand(size, 3, dtype=torch.float64) * 2 - 1
    return rng.choice([points, (points * 4).round() / 4, points**7]).to(dtype)


@pytest.mark.seeds(60)
def test_random_searches(seed, device):
    check_random_searches(seed, device)


def check_random_searches(seed, device):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dtype = rng.choice([torch.float32, torch.float64])
    shift = rng.choice([0, 0, -3, 1e4])
    points = random_cloud(rng, rng.choice([1, 31, 32, 33, 500, 1025, 2500]), dtype) + shift
    count = rng.choice([len(points), rng.randint(1, 300)])
    queries = rng.choice([points, random_cloud(rng, count, dtype) + shift])
    options = {"metric": rng.choice(METRICS), "ignore_query_point": rng.random() < 0.5}
    options["exclude_self"] = len(queries) == len(points) and rng.random() < 0.5
    if rng.random() < 0.4:
        for name, cloud in (("points", points), ("queries", queries)):
            cuts = sorted(rng.randint(0, len(cloud)) for _ in range(4))
            options[f"{name}_row_splits"] = torch.tensor([0, *cuts, len(cloud)])
    radius = rng.choice([0, 0.25, 0.5, torch.rand(len(queries), dtype=dtype) / 2])
    assert_brute_force(device, points, queries, radius, **options)
    assert_brute_force(device, points, queries, k=rng.choice([0, 1, 7, 32, 33, 90]), **options)
    assert_brute_force(device, points, queries, radius, rng.choice([0, 1, 9, 40, 9999]), **options)


def at_many_scales(size, dtype):
    """Of either sign, in nests of ever smaller clusters, with whole axes of zeros."""
    reach = 30 if dtype == torch.float32 else 400
    points = torch.randn(size, 3, dtype=dtype) * 2.0 ** torch.randint(-reach, reach, (size, 1)).to(
        dtype
    )
    return points * (torch.rand(size, 3) < 0.8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("axes", [1, 2, 3])
def test_clouds_at_many_scales(axes, dtype, device):
    points = at_many_scales(2000, dtype)[:, :axes]
    assert_brute_force(device, points, points, k=5, metric="L1")


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_rows_come_along_the_z_curve(axes, device):
    """Results are right in any order of the points, so only this notices a bad sort."""
    cells = torch.randint(-(2**19), 2**19, (40_000, axes)) >> torch.randint(16, (40_000, 1))
    key = torch.zeros(len(cells), dtype=torch.int64)
    for bit in reversed(range(20)):
        for axis in range(axes):
            key = 2 * key + ((cells[:, axis] + 2**19) >> bit & 1)
    points = (cells + 0.5).to(device)
    found = radius_search(points, points[:1], float("inf"))
    assert torch.equal(found.index.cpu().long(), key.argsort(stable=True))


def test_exclude_self_keeps_coincident_points(device):
    points = torch.ones(3, 2, device=device)
    for found in (
        radius_search(points, points, 0, sort=True, exclude_self=True),
        knn_search(points, points, 5, exclude_self=True),
    ):
        assert found.index.tolist() == [1, 2, 0, 2, 0, 1]


def test_max_neighbors_of_a_crowd(device):
    """The uncut list would have 9e10 edges."""
    points = torch.ones(300_000, 3, device=device)
    found = radius_search(points, points, 1, max_neighbors=2, exclude_self=True)
    assert found.index.tolist() == [1, 2, 0, 2] + [0, 1] * (len(points) - 2)


@pytest.mark.parametrize("k", [1100, 5000])
def test_k_up_to_and_past_the_cloud(k, device):
    assert_brute_force(device, torch.rand(1500, 3), torch.rand(5, 3), k=k)


@pytest.mark.parametrize(("metric", "count"), [("L1", 7), ("L2", 7), ("Linf", 27)])
def test_the_boundary_is_inside(metric, count, device):
    found = radius_search(lattice(3).to(device), torch.ones(1, 3, device=device), 1, metric)
    assert found.row_splits.tolist() == [0, count]


def test_queries_at_cell_centres_lose_no_neighbour(device):
    assert_brute_force(device, lattice(12) * 0.1, lattice(6) * 0.2 + 0.1, 0.1)


def test_batch_with_an_empty_cloud(device):
    points, splits = torch.rand(3, 3, device=device), torch.tensor([0, 2, 2, 3], device=device)
    for radius in (1e30, float("inf")):
        found = radius_search(points, points, radius, "L2", False, splits, splits)
        assert found.row_splits.diff().tolist() == [2, 2, 1]


def test_nothing_near(device):
    points = torch.rand(40, 3, device=device)
    found = radius_search(points, points + 10, 0.5)
    assert found.row_splits.tolist() == [0] * 41
    assert found.index.numel() == found.distance.numel() == 0


@pytest.mark.parametrize("metric", METRICS)
def test_distance_gradients(metric, device):
    clouds = [
        torch.rand(n, 3, dtype=torch.float64, device=device, requires_grad=True) for n in (9, 5)
    ]
    assert torch.autograd.gradcheck(lambda *c: knn_search(*c, 3, metric).distance, clouds)


def assert_sample_is_right(points, found, radius, rows):
    """Brute force for a few rows of a self-search that is too large to check whole."""
    limit = points.new_tensor(radius).square()
    for i in rows:
        expected = (references.norm(points - points[i], "L2") <= limit).nonzero()[:, 0]
        row = found.index[found.row_splits[i] : found.row_splits[i + 1]]
        assert torch.equal(row.sort().values.long(), expected)


@pytest.mark.parametrize(
    ("name", "radius"), [("lidar_sweep", 0.1), ("room_scan1", 0.03), ("airborne_samp12", 2.0)]
)
def test_real_clouds(name, radius, data, device):
    points = torch.from_numpy(np.load(data / "clouds" / f"{name}.npz")["xyz"]).to(device)
    found = radius_search(points, points, radius)
    assert_sample_is_right(points, found, radius, torch.randint(len(points), (100,)).tolist())

    exact = points.double()
    nearest = knn_search(exact, exact, 8).distance.view(-1, 8).sqrt().cpu()
    expected, _ = cKDTree(exact.cpu().numpy()).query(exact.cpu().numpy(), 8)
    np.testing.assert_allclose(nearest, expected, rtol=1e-12)


def test_one_far_outlier(device):
    """A grid over the bounding box would have 1e96 cells, or all points in one."""
    points = torch.rand(300_000, 3, device=device)
    points[7] = 1e30
    assert_sample_is_right(points, radius_search(points, points, 0.02), 0.02, range(20))


def test_a_cloud_of_duplicates(device):
    points = torch.ones(300_000, 3, device=device)
    nearest = knn_search(points, points, 3).index.view(-1, 3)
    assert torch.equal(nearest, torch.arange(3, device=device).int().expand_as(nearest))
    assert radius_search(points, points, 1, ignore_query_point=True).index.numel() == 0
    assert knn_search(points, points, 3, ignore_query_point=True).index.numel() == 0


def test_too_many_edges_for_memory(device):
    points = torch.rand(1_000_000, 3, device=device)
    with pytest.raises(torch.OutOfMemoryError, match="finds 1000000000000 edges"):
        radius_search(points, points, 10)
    assert radius_search(points[:3], points[:3], 10).index.numel() == 9


@pytest.mark.cuda
@pytest.mark.large
def test_thirty_million_points():
    points = torch.rand(30_000_000, 3, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    found = radius_search(points, points, 0.004)
    assert torch.cuda.max_memory_allocated() - before < 100 * len(points) + 8 * len(found.index)
    assert_sample_is_right(points, found, 0.004, [0, 12_345_678, len(points) - 1])


@pytest.mark.cuda
@pytest.mark.large
def test_past_2_to_the_31_edges():
    points = torch.rand(46_500, 3, device="cuda")
    found = radius_search(points, points, 2.0)
    assert found.row_splits[-1] == len(points) ** 2 > 2**31
    assert_sample_is_right(points, found, 2.0, [0, len(points) - 1])


@pytest.mark.cuda
def test_both_devices_agree():
    """With so many queries, the GPU sorts them too."""
    points, queries = torch.rand(100_000, 3), torch.rand(70_000, 3)
    for search, bound in ((radius_search, 0.03), (knn_search, 5)):
        expected = search(points, queries, bound)
        torch.testing.assert_close(
            search(points.cuda(), queries.cuda(), bound).to("cpu"), expected, rtol=0, atol=0
        )


@pytest.mark.cuda
def test_beside_torchs_own_sort():
    points = torch.rand(5000, 3)
    for _ in range(2):
        values = torch.rand(1_000_000)
        assert torch.equal(values.cuda().sort().values.cpu(), values.sort().values)
        assert_brute_force("cuda", points, points[:200], 0.1)


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("radius must be at least 0, got -1", {"radius": -1}),
        ("radius must be at least 0, got nan", {"radius": float("nan")}),
        ('metric must be one of .* got "L3"', {"metric": "L3"}),
        ("max_neighbors must be at least 0, got -1", {"max_neighbors": -1}),
        ("capacity must be at least 0, got -1", {"capacity": -1}),
        ("for each cloud needs the clouds' row splits", {"period": [[3, 3, 3], [4, 4, 4]]}),
        ("must be given together", {"points_row_splits": [0, 4]}),
        (
            r"points_row_splits\[1\] is 3",
            {"points_row_splits": [0, 3], "queries_row_splits": [0, 4]},
        ),
        (
            r"queries_row_splits must have shape \[2\]",
            {"points_row_splits": [0, 4], "queries_row_splits": [0, 1, 4]},
        ),
    ],
)
def test_bad_options(message, options, device):
    points = torch.rand(4, 3, device=device)
    options = {
        k: torch.tensor(v, device=device) if isinstance(v, list) else v for k, v in options.items()
    }
    with pytest.raises(RuntimeError, match=message):
        radius_search(points, points, **{"radius": 1, **options})


def test_own_lists_are_copied(device):
    index, row_splits = torch.tensor([2, 0], device=device).int(), splits_of([2]).to(device)
    neighbors = Neighbors.from_lists(index, row_splits, 3)
    index.fill_(99), row_splits.fill_(99)
    assert (neighbors.index.tolist(), neighbors.row_splits.tolist()) == ([2, 0], [0, 2])
    assert neighbors.num_points == 3


@pytest.mark.parametrize("size", [0, 1, 3000])
def test_invert(size, device):
    points, queries = torch.rand(size, 3, device=device), torch.rand(500, 3, device=device)
    found = radius_search(points, queries, 0.2)
    inverse, edges = invert_neighbors(found)
    expected = references.search(queries.cpu(), points.cpu(), 0.2)
    assert [x.tolist() for x in parts(inverse)] == [x.tolist() for x in expected]
    assert torch.equal(found.index[edges].long(), rows_of(inverse.row_splits))
    assert inverse.num_points == 500


def test_save_and_load(tmp_path):
    found = knn_search(torch.rand(9, 3), torch.rand(4, 3), 2)
    torch.save(found, tmp_path / "neighbors.pt")
    loaded = torch.load(tmp_path / "neighbors.pt")
    assert isinstance(loaded, Neighbors)
    torch.testing.assert_close(loaded, found, rtol=0, atol=0)
