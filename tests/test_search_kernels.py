"""The GPU's ways to sort and to search, forced onto problems that brute force can check."""

import pytest
import torch
from test_neighbors import assert_brute_force, at_many_scales, check_random_searches, moved, parts

from torch_ops import kernel_choices, knn_search, radius_search

pytestmark = pytest.mark.cuda
GPU = "cuda"


def assert_same(ours, on_cpu):
    for a, b in zip(parts(ours), parts(on_cpu), strict=True):
        assert torch.equal(a.cpu(), b)


@pytest.fixture(params=[None, 5], ids=["32", "5"])
def groups(request):
    """Groups of that many queries. Runs of 5 points also make every bucket of the sort overflow."""
    with kernel_choices(["groups"], chunk=request.param) as choices:
        yield
    assert set(choices) == {f"search: kernel=groups group={request.param or 32}"}


@pytest.mark.seeds(40)
def test_random_searches_in_groups(seed, groups):
    check_random_searches(1000 + seed, GPU)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("k", [1, 4, 5, 16, 17, 64, 65, 128, 129])
def test_every_length_of_row(k, dtype, groups):
    points, queries = torch.rand(1500, 3, dtype=dtype), torch.randn(100, 3, dtype=dtype)
    assert_brute_force(GPU, points, queries, k=k)
    assert_brute_force(GPU, points, queries, torch.rand(100, dtype=dtype) * 2, k)


def test_rows_of_very_different_lengths(groups):
    """Some queries count whole nodes that others enter, and the hits are too many to keep."""
    points, queries = torch.rand(6000, 3), torch.rand(150, 3)
    radius = torch.tensor([-0.0, 0.05, 0.3, 0.9, 2]).repeat(30)
    assert_brute_force(GPU, points, queries, radius)
    assert_brute_force(GPU, points, queries, radius, 9999)


@pytest.mark.parametrize("ignore", [False, True])
def test_groups_that_span_small_periodic_clouds(ignore, groups):
    splits = torch.cat([torch.zeros(1, dtype=torch.int64), torch.randint(40, (60,)).cumsum(0)])
    points = (torch.randn(int(splits[-1]), 3) * 8).round() / 4
    options = {
        "points_row_splits": splits,
        "queries_row_splits": splits,
        "period": torch.randint(2, 5, (60, 3)).float(),
        "ignore_query_point": ignore,
    }
    on_gpu = {name: moved(value, GPU) for name, value in options.items()}
    for search, size in ((radius_search, 0.9), (knn_search, 6)):
        ours = search(points.to(GPU), points.to(GPU), size, **on_gpu)
        assert_same(ours, search(points, points, size, **options))


@pytest.mark.parametrize("exclude_self", [False, True])
def test_a_few_groups_find_more_than_they_can_keep(exclude_self, groups):
    """They go on in spare room. The others' hits come in several batches, too."""
    points = torch.rand(3000, 3)
    radius = torch.full((3000,), 0.15).index_fill(0, torch.tensor([5, 900]), 0.6)
    assert_brute_force(GPU, points, points, radius, exclude_self=exclude_self)


def test_a_radius_of_minus_zero(groups):
    points = torch.ones(200, 3)
    assert_brute_force(GPU, points, points, -0.0, 3)


def test_more_duplicates_than_seeds_are_ignored(groups):
    points = torch.cat([torch.rand(300, 3), torch.full((1200, 3), 0.5)])[torch.randperm(1500)]
    assert_brute_force(GPU, points, points, k=7, ignore_query_point=True)
    assert_brute_force(GPU, points, points, k=7, exclude_self=True)


CLOUDS = {
    "even": lambda size, dtype: torch.randn(size, 3, dtype=dtype),
    "many scales": at_many_scales,
    "map": lambda size, dtype: torch.rand(size, 3, dtype=dtype) * 90 + 5e5,
    "duplicates": lambda size, dtype: torch.randint(-1, 2, (size, 3)).to(dtype),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("size", [2049, 32_768, 32_769, 3_000_000])
@pytest.mark.parametrize("cloud", CLOUDS)
def test_sorts_agree_with_the_cpus(cloud, size, dtype):
    """A row that holds a whole cloud shows its order. The largest sorts its samples by samples."""
    points = CLOUDS[cloud](size, dtype)
    splits = torch.tensor([0, 3, 3, size // 3, size])

    def order(device):
        found = radius_search(
            points.to(device),
            points[:4].to(device),
            float("inf"),
            metric="Linf",
            points_row_splits=splits.to(device),
            queries_row_splits=torch.arange(5, device=device),
        )
        return found.index.cpu()

    assert torch.equal(order(GPU), order("cpu"))


@pytest.mark.parametrize("cloud", ["even", "map"])
def test_large_searches_agree_with_the_cpus(cloud):
    points, queries = CLOUDS[cloud](120_000, torch.float32), CLOUDS[cloud](70_000, torch.float32)
    radius = 0.1 if cloud == "even" else 4
    for search in (
        lambda p, q: radius_search(p, q, radius),
        lambda p, q: radius_search(p, p, radius, max_neighbors=20, exclude_self=True),
        lambda p, q: knn_search(p, q, 3),
        lambda p, q: knn_search(p, p, 40, ignore_query_point=True),
    ):
        assert_same(search(points.to(GPU), queries.to(GPU)), search(points, queries))
