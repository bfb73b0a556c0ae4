import copy
import pickle

import numpy as np
import pytest
import references
import torch
from references import assert_matches, sorted_rows, splits_of

import torch_ops.open3d as ml3d
from torch_ops.open3d.classes import RaggedTensor

ABSENT = torch.empty(0)
SMALL = ("extents", "offset", "neighbors_index", "neighbors_row_splits", "neighbors_importance")


@pytest.fixture(autouse=True)
def default_device(request):
    """Each GPU test also runs as under torch.set_default_device."""
    if "device" not in request.fixturenames:
        yield
        return
    with torch.device(request.getfixturevalue("device")):
        yield


def reference_search(points, queries, *arguments, **options):
    with torch.device("cpu"):
        options = {k: v.cpu() if torch.is_tensor(v) else v for k, v in options.items()}
        return references.search(points.cpu(), queries.cpu(), *arguments, **options)


def as_lists(found):
    return found.neighbors_distance, found.neighbors_index, found.neighbors_row_splits


def assert_same_lists(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert_matches(ours, theirs)


# Operators


@pytest.mark.parametrize("number", range(72))
def test_recorded_case(number, data, device):
    """The small arguments stay on the CPU."""
    case = torch.load(data / "open3d" / "conv_cases.pt")[number]
    arguments = {
        name: value.to(device)
        if torch.is_tensor(value) and name.removeprefix("inp_") not in SMALL
        else value
        for name, value in case["arguments"].items()
    }
    leaves = [arguments[name].requires_grad_() for name in ("inp_features", "filters")]
    out = getattr(ml3d.ops, case["op"])(**arguments)
    actual = (out, *torch.autograd.grad(out, leaves, case["grad_output"].to(device)))
    for value, name in zip(actual, ("output", "grad_inp_features", "grad_filters"), strict=True):
        assert_matches(value, case[name], 1e-5)


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("with_sums", [False, True])
@pytest.mark.parametrize("with_importance", [False, True])
def test_the_transposes_normalisers(with_importance, with_sums, normalize, device):
    """Open3D drops an importance without its sum, and ignores the sum in one gradient."""
    x, y, filters = torch.rand(20, 3), torch.rand(9, 3), torch.randn(2, 2, 2, 3, 2)
    features = torch.randn(20, 3, requires_grad=True)
    index, splits, _ = ml3d.layers.FixedRadiusSearch()(x, y, 0.5)
    by_input = ml3d.ops.invert_neighbors_list(20, index, splits, ABSENT)
    importance = 0.5 + torch.rand(len(index)) if with_importance else None
    sums = torch.arange(20.0)
    actual = ml3d.ops.continuous_conv_transpose(
        filters,
        y,
        ABSENT,
        torch.ones(1, 1),
        torch.zeros(3),
        x,
        features,
        by_input[0],
        sums if with_sums else ABSENT,
        by_input[1],
        index,
        importance if with_importance else ABSENT,
        splits,
        normalize=normalize,
        max_temp_mem_MB=0,
        allow_tf32=True,
    )
    divided = features / sums.clamp_min(1)[:, None] if normalize and with_sums else features
    expected = references.continuous_conv(
        divided,
        filters,
        x,
        y,
        1,
        index,
        splits,
        neighbors_importance=importance,
        align_corners=False,
        normalize=normalize and not with_sums,
        transposed=True,
    )
    assert_matches(actual, expected)
    assert_matches(
        *(torch.autograd.grad(out.square().sum(), features)[0] for out in (actual, expected))
    )


def test_invert_neighbors_list(device):
    index, splits = torch.tensor([2, 0, 2], dtype=torch.int32), torch.tensor([0, 2, 3])
    attributes = torch.arange(6, dtype=torch.uint8).view(3, 2)
    inverse = ml3d.ops.invert_neighbors_list(4, index, splits, attributes)
    assert type(inverse).__name__ == "invert_neighbors_list"
    assert [x.tolist() for x in inverse] == [[0, 0, 1], [0, 1, 1, 3, 3], [[2, 3], [0, 1], [4, 5]]]
    assert [x.dtype for x in inverse] == [torch.int32, torch.int64, torch.uint8]
    for bad in (
        (index[1:], splits, attributes),
        (index[:, None], splits, attributes),
        (index, splits[:, None], attributes),
    ):
        with pytest.raises(RuntimeError, match="invalid shape"):
            ml3d.ops.invert_neighbors_list(4, *bad)


def test_reduce_subarrays_sum(device):
    values, splits = torch.tensor([1, 2, 4], dtype=torch.int32), torch.tensor([0, 2, 2, 3])
    sums = ml3d.ops.reduce_subarrays_sum(values, splits)
    assert (sums.tolist(), sums.dtype) == ([3, 0, 4], torch.int32)
    assert ml3d.ops.reduce_subarrays_sum(values[:0], splits).shape == (0,)
    assert ml3d.ops.reduce_subarrays_sum(values[:0], 0 * splits).tolist() == [0, 0, 0]
    with pytest.raises(RuntimeError, match="does not fit in int32"):
        ml3d.ops.reduce_subarrays_sum(torch.full_like(values, 2**30), splits)
    with pytest.raises(RuntimeError, match="values must have dtype"):
        ml3d.ops.reduce_subarrays_sum(values.byte(), splits)


@pytest.mark.parametrize("metric", ["L1", "L2", "Linf"])
def test_fixed_radius_search_with_a_table(metric, device):
    points, queries = torch.rand(300, 3, requires_grad=True), torch.rand(40, 3)
    splits = {
        "points_row_splits": splits_of([200, 0, 100]).cpu(),
        "queries_row_splits": splits_of([10, 5, 25]).cpu(),
    }
    table = ml3d.ops.build_spatial_hash_table(points, 0.3, splits["points_row_splits"], 1 / 64)
    assert table.hash_table_splits.is_cpu and table.hash_table_splits.tolist() == [0, 3, 4, 5]
    assert [(x.dtype, len(x)) for x in table] == [(torch.int32, n) for n in (300, 6, 4)]
    found = ml3d.ops.fixed_radius_search(
        points,
        queries,
        torch.tensor(0.3),
        **splits,
        **table._asdict(),
        index_dtype=4,
        metric=metric,
        return_distances=True,
    )
    assert found.neighbors_index.dtype == torch.int64 and not found.neighbors_distance.requires_grad
    assert_same_lists(
        sorted_rows(*as_lists(found)),
        reference_search(points, queries, 0.3, metric=metric, **splits),
    )
    assert type(pickle.loads(pickle.dumps(found))).__name__ == "fixed_radius_search"


def test_boundary_rules(device):
    lattice = torch.cartesian_prod(*[torch.arange(-2.0, 3)] * 3)
    centres = torch.zeros(3, 3)
    fixed = ml3d.layers.FixedRadiusSearch()(lattice, centres, 1)
    assert (fixed.neighbors_row_splits.tolist(), fixed.neighbors_distance.shape) == (
        [0, 7, 14, 21],
        (0,),
    )
    layer = ml3d.layers.RadiusSearch(return_distances=True, normalize_distances=True)
    found = layer(lattice, centres, torch.tensor([1.0, 0, 2]))
    assert found.neighbors_row_splits.tolist() == [0, 1, 1, 28]
    assert found.neighbors_distance.unique().tolist() == [0, 0.25, 0.5, 0.75]


def test_knn_drops_the_query_after_choosing(device):
    points = torch.rand(30, 3, dtype=torch.float64)
    found = ml3d.layers.KNNSearch("L1", True, True)(points, points, 5)
    assert_same_lists(
        as_lists(found), reference_search(points, points, k=4, metric="L1", ignore_query_point=True)
    )


@pytest.mark.parametrize(
    ("module", "name"), [(ml3d.ops, "nms"), (ml3d.layers, "Other"), (ml3d, "models")]
)
def test_other_names_raise(module, name):
    with pytest.raises(AttributeError, match=f"does not implement {name}"):
        getattr(module, name)
    with pytest.raises(ImportError, match=f"does not implement {name}"):
        exec(f"from {module.__name__} import {name}")


# Layers


@pytest.mark.parametrize("metric", ["L2", "L1"])
@pytest.mark.parametrize("shape", [None, (), (1,), (40,)], ids=str)
def test_continuous_conv_layer(shape, metric, device):
    layer = ml3d.layers.ContinuousConv(
        3,
        2,
        [2, 3, 4],
        torch.tanh,
        bias_initializer=torch.nn.init.normal_,
        radius_search_metric=metric,
        window_function=lambda v: 1 - v,
        use_dense_layer_for_center=True,
        name="ignored",
    )
    assert list(layer.state_dict()) == ["kernel", "bias", "offset", "dense.weight"]
    x, features = torch.rand(40, 3, requires_grad=True), torch.randn(40, 3)
    extents = 0.9 if shape is None else 0.8 + torch.rand(shape, device="cpu") / 4
    out = layer(features, x, x, extents)

    radius = torch.as_tensor(extents).cpu().expand(40) / 2
    distance, index, splits = (t.to(device) for t in reference_search(x, x, radius, metric=metric))
    limits = (radius**2 if metric == "L2" else radius).to(device)[references.rows_of(splits)]
    conv = references.continuous_conv(
        features,
        layer.kernel,
        x,
        x,
        extents,
        index,
        splits,
        neighbors_importance=1 - distance / limits,
        normalize=True,
    )
    assert_matches(out, (conv + layer.dense(features) + layer.bias).tanh())
    assert_matches(layer._conv_output, conv)
    assert_matches(ml3d.ops.continuous_conv(**layer._conv_values), conv)
    assert layer._avg_neighbors == len(index) / 40 == len(layer.nns.neighbors_distance) / 40
    out.sum().backward()
    assert x.grad is None and layer.kernel.grad.any()
    assert torch.equal(copy.deepcopy(layer)(features, x, x, extents), out)


def test_a_users_lists_get_no_window(device):
    layer = ml3d.layers.ContinuousConv(
        3, 2, [3, 3, 3], use_bias=False, window_function=torch.zeros_like
    )
    x, index, splits = (
        torch.rand(5, 3),
        torch.tensor([4, 0, 1], dtype=torch.int32),
        splits_of([1, 2]),
    )
    extents = torch.tensor([[1.0, 2, 3]])
    out = layer(
        x,
        x,
        x[:2],
        extents,
        user_neighbors_index=index.cpu(),
        user_neighbors_row_splits=splits.cpu(),
    )
    assert_matches(
        out,
        references.continuous_conv(
            x, layer.kernel, x, x[:2], extents, index, splits, normalize=True
        ),
    )
    assert not hasattr(layer, "nns")
    with pytest.raises(RuntimeError, match="invalid shape"):
        layer(x, x, x[:2], extents)
    with pytest.raises(RuntimeError, match=r"index\[0\] is 5"):
        layer(x, x, x[:2], 1, user_neighbors_index=index + 1, user_neighbors_row_splits=splits)


@pytest.mark.parametrize("kind", ["ContinuousConv", "SparseConv", "SparseConvTranspose"])
def test_no_output_points(kind, device):
    x = torch.rand(5, 3)
    assert getattr(ml3d.layers, kind)(3, 2, [3, 3, 3])(x, x, x[:0], 0.5).shape == (0, 2)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("size", [1, 2, 3, 4, 5])
def test_sparse_layers_on_a_full_grid(size, transposed, device):
    kind = ml3d.layers.SparseConvTranspose if transposed else ml3d.layers.SparseConv
    layer = kind(3, 2, [size] * 3, bias_initializer=torch.nn.init.normal_)
    volumes = torch.randn(2, 3, 5, 6, 7)
    grid = 0.2 * torch.cartesian_prod(*(torch.arange(float(n)) for n in (5, 6, 7))).flip(1)
    splits = splits_of([len(grid)] * 2)
    positions = RaggedTensor.from_row_splits(grid.repeat(2, 1), splits)
    features = RaggedTensor.from_row_splits(volumes.movedim(1, -1).reshape(-1, 3), splits)
    out = layer(features, positions, positions, 0.2)

    kernel, bias, low = layer.kernel.double(), layer.bias.double(), (size - 1) // 2
    if transposed:
        full = torch.conv_transpose3d(volumes.double(), kernel.permute(3, 4, 0, 1, 2), bias)
        expected = full[..., low : low + 5, low : low + 6, low : low + 7]
    else:
        padded = torch.nn.functional.pad(volumes.double(), (low, size // 2) * 3)
        expected = torch.conv3d(padded, kernel.permute(4, 3, 0, 1, 2), bias)
    assert_matches(out.values, expected.movedim(1, -1).reshape(-1, 2))
    assert torch.equal(out.row_splits, splits)
    assert_matches(layer(features[1], grid, grid, torch.tensor(0.2)), out[1])


def test_ragged_tensor():
    a = RaggedTensor.from_row_splits(np.arange(5, dtype=np.int32), [0, 2, 2, 5])
    assert [row.tolist() for row in a] == [[0, 1], [], [2, 3, 4]]
    assert (a.shape, a.dtype, a[-1].tolist()) == ([3, None], torch.int32, [2, 3, 4])
    b = a.clone()
    b *= a + 1
    assert (b - a).values.tolist() == [0, 1, 4, 9, 16]
    with pytest.raises(ValueError, match="same row_splits"):
        a + RaggedTensor.from_row_splits(a.values, [0, 5])
    for bad in ([1, 5], [0, 4], [0, 3, 2, 5], [[0, 5]], [0.0, 5.0], []):
        with pytest.raises(RuntimeError, match="row_splits must"):
            RaggedTensor.from_row_splits(a.values, bad)
