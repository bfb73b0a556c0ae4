"""Whatever is kept between calls, a result has the bits of a fresh layer, list or matrix."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from matrices import STRUCTURES, as_tensor
from references import assert_matches
from test_contract import assert_all_match, assert_same_bits
from torch.utils.data import DataLoader

import torch_ops
from torch_ops import CsrMatrix, Neighbors, kernel_choices, knn_search, nn


def by_copy(tensor, value):
    with torch.no_grad():
        tensor.copy_(value)


def by_data(tensor, value):
    tensor.data.copy_(value)


def by_new_data(tensor, value):
    tensor.data = value.clone()


def by_foreign_pointer(tensor, value):
    torch.from_dlpack(tensor.detach()).copy_(value)


each_write = pytest.mark.parametrize("write", [by_copy, by_data, by_new_data, by_foreign_pointer])


def two_layers(device, rows=300, columns=200):
    """With as many entries in other places."""
    dense = torch.randn(rows, columns) * (torch.rand(rows, columns) < 0.3)
    return [nn.SparseLinear(x, device=device) for x in (dense, dense.flip(0, 1))]


def step(layer, x):
    out = layer(x)
    return out, *torch.autograd.grad(out, [x, layer.values], torch.ones_like(out))


def captured(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = function()
    return graph, results


@each_write
@pytest.mark.parametrize("batch", [(), (5,)], ids=str)
def test_a_layer_sees_a_new_pattern(batch, write, device):
    layer, other = two_layers(device)
    x = torch.randn(*batch, 200, device=device, requires_grad=True)
    step(layer, x)
    for name, value in other.state_dict().items():
        write(getattr(layer, name), value)
    assert_same_bits(step(layer, x), step(other, x))


@pytest.mark.parametrize("size", [(300, 200), (3000, 1500)], ids=str)
def test_a_layer_sees_a_new_pattern_in_inference_mode(size, device):
    with torch.inference_mode():
        (layer, other), x = two_layers(device, *size), torch.randn(size[1], device=device)
        layer(x)
        for name, value in other.state_dict().items():
            getattr(layer, name).copy_(value)
        assert torch.equal(layer(x), other(x))


def test_a_broken_pattern_raises(device):
    layer, _ = two_layers(device)
    layer(torch.ones(200, device=device))
    layer.col_indices[3] = 200
    with pytest.raises(RuntimeError, match=r"col_indices\[3\] is 200"):
        layer(torch.ones(200, device=device))


@pytest.mark.cuda
@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("batch", [(), (5,)], ids=str)
def test_a_captured_layer_sees_a_new_pattern(batch, warm):
    layer, other = two_layers("cuda")
    first, x = copy.deepcopy(layer), torch.randn(*batch, 200, device="cuda", requires_grad=True)
    if warm:
        step(layer, x.detach().requires_grad_())
    graph, actual = captured(lambda: (*step(layer, x), *step(layer, x)))
    for source in (first, other, other, first):
        layer.load_state_dict(source.state_dict())
        graph.replay()
        assert_same_bits(actual, 2 * step(source, x.detach().requires_grad_()))


def convolution(points, near, extent=0.1, channels=8):
    """The output, and the gradients by features, filters and positions."""
    generator = torch.Generator().manual_seed(1)
    shapes = (len(points), channels), (3, 3, 3, channels, channels)
    leaves = [
        torch.randn(s, generator=generator).to(points.device).requires_grad_() for s in shapes
    ]
    points = points.detach().requires_grad_()
    out = torch_ops.continuous_conv(*leaves, points, points, extent, near)
    return out, *torch.autograd.grad(out.square().sum(), [*leaves, points])


def fresh(near):
    return Neighbors(*(tensor.clone() for tensor in near))


def random_lists(size, edges, device):
    cuts = torch.randint(edges + 1, (size - 1,)).sort().values
    row_splits = torch.cat([torch.tensor([0]), cuts, torch.tensor([edges])])
    return Neighbors.from_lists(
        torch.randint(size, (edges,), device=device), row_splits.to(device), size
    )


@each_write
@pytest.mark.parametrize("part", ["index", "row_splits"])
@pytest.mark.parametrize(("size", "edges"), [(1, 3), (255, 1001), (256, 5000), (70_000, 300_001)])
def test_a_list_that_is_written_to(size, edges, part, write, device):
    if device == "cpu" and size > 1000:
        size, edges = 3000, 70_001
    points = torch.rand(size, 3, device=device)
    near, other = random_lists(size, edges, device), random_lists(size, edges, device)
    convolution(points, near)
    write(getattr(near, part), getattr(other, part))
    assert_same_bits(convolution(points, near), convolution(points, fresh(near)))


def test_one_swap_in_a_list_is_seen(device):
    points, near = torch.rand(500, 3, device=device), random_lists(500, 9000, device)
    for first, second in ((0, 8999), (4000, 4100), (8998, 17)):
        convolution(points, near)
        near.index.data[[first, second]] = near.index[[second, first]]
        assert_same_bits(convolution(points, near), convolution(points, fresh(near)))


@pytest.mark.cuda
def test_a_list_after_other_extents_and_positions():
    points, moved = torch.rand(2, 200_000, 3, device="cuda")
    near = knn_search(points, points, 6)
    with kernel_choices() as choices:
        for cloud, extent in ((points, 0.1), (points, 0.03), (moved, 0.03), (points, 0.1)):
            assert_same_bits(
                convolution(cloud, near, extent), convolution(cloud, fresh(near), extent)
            )
    assert all(line.endswith("ordered") for line in choices)


@pytest.mark.cuda
def test_a_list_that_a_replay_refills():
    points = torch.rand(70_000, 3, device="cuda")
    near, source = (random_lists(70_000, 200_000, "cuda") for _ in range(2))
    graph, _ = captured(lambda: near.index.copy_(source.index))
    convolution(points, near)
    graph.replay()
    assert_same_bits(convolution(points, near), convolution(points, fresh(near)))


@pytest.mark.cuda
def test_threads_and_streams_share_a_list():
    points = torch.rand(70_000, 3, device="cuda")
    near, extents = knn_search(points, points, 4), [0.1, 0.03, 0.2, 0.05] * 4
    expected = [convolution(points, fresh(near), extent) for extent in extents]
    streams = [torch.cuda.default_stream(), torch.cuda.Stream()]
    torch.cuda.synchronize()

    def work(n):
        with torch.cuda.stream(streams[n // 2 % 2]):
            return convolution(points, near, extents[n])

    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(work, range(len(extents))))
    torch.cuda.synchronize()
    for ours, right in zip(actual, expected, strict=True):
        assert_same_bits(ours, right)


def matrix_of(name):
    crow, col, columns = STRUCTURES[name]()
    return CsrMatrix(
        as_tensor(crow.cuda(), col.cuda(), torch.randn(len(col), device="cuda"), columns)
    )


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["stencil", "wide", "power_law"])
def test_a_matrix_is_captured_with_its_plans_and_no_warm_up(name):
    matrix = matrix_of(name)
    twin, x = copy.deepcopy(matrix), torch.randn(matrix.size(1), device="cuda")
    with kernel_choices() as in_graph:
        graph, actual = captured(lambda: matrix.T @ (matrix @ x))
    with kernel_choices() as eager:
        expected = twin.T @ (twin @ x)
    graph.replay()
    assert in_graph == eager and torch.equal(actual, expected)


@pytest.mark.cuda
def test_a_graph_holds_what_is_kept_for_as_long_as_it_lives():
    layer, _ = two_layers("cuda", 2000, 2000)
    x = torch.randn(2000, device="cuda", requires_grad=True)

    def allocated():
        gc.collect()
        torch.cuda.synchronize()
        step(layer, x.detach().requires_grad_())
        return torch.cuda.memory_allocated()

    sizes = []
    for _ in range(6):
        graph, results = captured(lambda: step(layer, x))
        graph.replay()
        del graph, results
        sizes.append(allocated())
    assert sizes[-1] < sizes[0] + 2 * 12 * len(layer.values)


def assert_reduce_overhead_matches(function, parameters, make_inputs, exact=True):
    torch.compiler.reset()
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    compiled = torch.compile(function, mode="reduce-overhead", fullgraph=True)
    for n in range(5):
        torch.compiler.cudagraph_mark_step_begin()
        first, *rest = make_inputs(n)
        results = []
        for call in (compiled, function):
            leaf = first.clone().requires_grad_()
            out = call(leaf, *rest)
            grads = torch.autograd.grad(out, [leaf, *parameters], torch.ones_like(out))
            results.append([x.clone() for x in (out, *grads)])
        (assert_same_bits if exact else assert_all_match)(*results)
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips


@pytest.mark.cuda
@pytest.mark.parametrize("searches", [False, True])
def test_reduce_overhead_with_a_search_and_a_new_extent_each_time(searches):
    layer = nn.ContinuousConv(8, 8, 3, bias=False, device="cuda")

    def model(features, points, extent, near):
        near = knn_search(points, points, 6) if searches else near
        return layer(layer(features, points, points, extent, near), points, points, extent, near)

    def inputs(n):
        points = torch.rand(70_000, 3, device="cuda")
        return (
            torch.randn(70_000, 8, device="cuda"),
            points,
            0.1 + n / 50,
            knn_search(points, points, 6),
        )

    assert_reduce_overhead_matches(model, [layer.weight], inputs)


@pytest.mark.cuda
def test_reduce_overhead_with_an_index_that_the_operator_copies():
    """The copy lies in the graph's pool, and its inverse must not keep it alive."""

    def inputs(n):
        return torch.randn(50, 4, device="cuda"), torch.randint(50, (300, 2), device="cuda")

    def model(x, pairs):
        return torch.ops.torch_ops._gather(x * scale, pairs[:, 1])

    scale = torch.randn(4, device="cuda", requires_grad=True)
    assert_reduce_overhead_matches(model, [scale], inputs, exact=False)


@pytest.mark.cuda
def test_reduce_overhead_with_a_layer_whose_pattern_changes():
    layer, other = two_layers("cuda")

    def inputs(n):
        if n == 3:
            layer.load_state_dict(other.state_dict())
        return (torch.randn(200, device="cuda"),)

    assert_reduce_overhead_matches(layer, [layer.values], inputs)


@pytest.mark.cuda
def test_reduce_overhead_with_one_matrix_after_another():
    def inputs(n):
        crow, col, size = STRUCTURES["stencil"]()
        values = torch.randn(len(col), device="cuda")
        matrix = CsrMatrix.from_csr(crow.cuda(), (col.cuda() + n // 3) % size, values, (size, size))
        return torch.randn(size, device="cuda"), matrices.setdefault(n // 3, matrix)

    matrices = {}
    assert_reduce_overhead_matches(lambda x, a: a.T.matmul(a.matmul(x)), [], inputs)


def periodic_lists():
    points = torch.rand(30, 3)
    return torch_ops.radius_search(points, points, 0.3, period=(1, None, 1))


def test_a_periodic_list_can_be_copied_into_new_memory():
    """As pinning does."""
    near = periodic_lists()
    twin = Neighbors(
        *(torch.empty_strided(x.shape, x.stride(), dtype=x.dtype).copy_(x) for x in near)
    )
    assert twin.period.tolist() == [1, 0, 1] and twin.num_points == 30


@pytest.mark.cuda
def test_a_periodic_list_through_a_data_loader():
    near = periodic_lists()
    (loaded,) = DataLoader([near], batch_size=None, pin_memory=True)
    assert loaded.index.is_pinned() and loaded.to("cuda").period.tolist() == [1, 0, 1]
    assert_matches(loaded.distance, near.distance)
