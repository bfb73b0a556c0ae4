"""torch.func, for every entry in operators/, against the same transform of its reference."""

import pytest
import torch
from layers import LAYERS
from references import assert_matches
from test_contract import as_tuple, assert_all_match, each, exactly, inputs_for
from torch import func
from torch.utils._python_dispatch import TorchDispatchMode

import torch_ops
import torch_ops.open3d as ml3d

each_differentiable = each(lambda op: op.differentiable)


def real_names(inputs):
    return [name for name, x in inputs.items() if x.is_floating_point()]


def of(op, inputs, names):
    """The differentiable output as a function of the named inputs."""
    return lambda *x: as_tuple(op.call(*(inputs | dict(zip(names, x, strict=True))).values()))[0]


@each_differentiable
def test_jacobians(op, device):
    """The transforms against plain autograd, which test_gradcheck holds to finite differences."""
    inputs = inputs_for(op, device, torch.float64, 4)
    names = real_names(inputs)
    function, at = of(op, inputs, names), tuple(inputs[name] for name in names)
    expected = torch.autograd.functional.jacobian(function, at)
    for jacobian in (func.jacrev, func.jacfwd):
        assert_all_match(jacobian(function, tuple(range(len(at))))(*at), expected, 1e-10, 1)

    tangents = tuple(map(torch.randn_like, at))
    out, tangent = func.jvp(function, at, tangents)
    parts = (torch.tensordot(j, t, t.dim()) for j, t in zip(expected, tangents, strict=True))
    assert_matches(tangent, sum(parts), 1e-10)
    cotangent = torch.randn_like(out)
    pulled = [torch.tensordot(cotangent, j, out.dim()) for j in expected]
    assert_all_match(func.vjp(function, *at)[1](cotangent), pulled, 1e-10, 1)
    weighted = func.grad(lambda *x: (function(*x) * cotangent).sum(), tuple(range(len(at))))
    assert_all_match(weighted(*at), pulled, 1e-10, 1)


@each_differentiable
def test_hessian(op, device):
    inputs = inputs_for(op, device, torch.float64, 3)
    names = real_names(inputs)
    function, at = of(op, inputs, names), tuple(inputs[name] for name in names)

    def loss(*x):
        return function(*x).sin().sum()

    actual = func.hessian(loss, tuple(range(len(at))))(*at)
    for ours, expected in zip(actual, torch.autograd.functional.hessian(loss, at), strict=True):
        assert_all_match(ours, expected, 1e-10, 1)


@each(lambda op: op.static)
@pytest.mark.parametrize("axis", [0, -1])
def test_vmap(op, axis, device):
    """Over each input alone, and over all of them."""
    samples = [inputs_for(op, device) for _ in range(3)]
    for names in [*([name] for name in samples[0]), list(samples[0])]:
        members = [samples[0] | {name: sample[name] for name in names} for sample in samples]
        stacked = samples[0] | {n: torch.stack([m[n] for m in members], axis) for n in names}
        axes = tuple(axis if name in names else None for name in stacked)
        expected = zip(
            *(as_tuple(op.reference(*exactly(m).values())) for m in members), strict=True
        )
        assert_all_match(
            func.vmap(op.call, axes)(*stacked.values()), [torch.stack(x) for x in expected]
        )


@each(lambda op: op.differentiable and op.payload)
def test_per_sample_gradients(op, device):
    inputs = inputs_for(op, device, torch.float64, 5)
    names = real_names(inputs)
    function, batched = of(op, inputs, names), names.index(op.payload[0])
    batch = torch.stack([inputs[op.payload[0]] * factor for factor in (1, -2, 0.5)])
    gradients = func.grad(lambda *x: function(*x).sin().sum(), tuple(range(len(names))))

    def with_payload(x):
        return gradients(*(x if n == batched else inputs[name] for n, name in enumerate(names)))

    expected = [torch.stack(x) for x in zip(*map(with_payload, batch), strict=True)]
    assert_all_match(func.vmap(with_payload)(batch), expected, 1e-10, 1)


class Counter(TorchDispatchMode):
    calls = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls += function.namespace == "torch_ops"
        return function(*args, **(kwargs or {}))


@each(lambda op: op.static and op.payload and "spare_room" not in op.name)
def test_a_batch_of_payloads_is_one_call(op):
    """Copies of a list with spare room do not fit side by side."""
    inputs = inputs_for(op, "cpu")
    function, payload = of(op, inputs, op.payload[:1]), inputs[op.payload[0]]
    with Counter() as alone:
        function(payload)
    with Counter() as batched:
        func.vmap(function)(torch.stack([payload] * 5))
    assert 0 < batched.calls == alone.calls


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name, device):
    """Their searches see only constants."""
    make, sample = LAYERS[name]
    layer, (first, *rest) = make().to(device), [x.to(device) for x in sample()]
    parameters, batch = dict(layer.named_parameters()), torch.stack([first, 2 * first + 1])

    def loss(parameters, x):
        return func.functional_call(layer, parameters, (x, *rest)).square().sum()

    by_parameter, by_input = func.vmap(func.grad(loss, (0, 1)), (None, 0))(parameters, batch)
    for n, x in enumerate(batch):
        x = x.clone().requires_grad_()
        expected = torch.autograd.grad(loss(parameters, x), [x, *parameters.values()])
        assert_all_match([by_input[n], *(g[n] for g in by_parameter.values())], expected)
    tangent = func.jvp(lambda x: loss(parameters, x), (first,), (by_input[0],))[1]
    assert_matches(tangent.float(), by_input[0].square().sum(), 1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("mapping", ["identity", "ball_to_cube_radial"])
def test_moving_points_in_narrow_types(mapping, dtype, device):
    points, motion = torch.rand(2, 60, 3, dtype=torch.float64, device=device).float()
    features, filters = (
        torch.randn(60, 9, device=device).to(dtype),
        torch.randn(3, 4, 5, 9, 7, device=device).to(dtype),
    )
    near = torch_ops.radius_search(points, points, 0.4, ignore_query_point=True)

    def tangent(features, filters, points, motion):
        def convolve(x):
            return torch_ops.continuous_conv(
                features, filters, x, x, 0.8, near, coordinate_mapping=mapping, window="cosine"
            )

        return func.jvp(convolve, (points,), (motion,))[1]

    given = features, filters, points, motion
    assert_matches(tangent(*given), tangent(*(x.double() for x in given)))


def test_matrices_and_conversions(device):
    dense, x = torch.randn(5, 6, device=device).tril(), torch.randn(3, 6, device=device)
    matrix, values = torch_ops.CsrMatrix(dense), dense[dense != 0]
    assert_matches(func.vmap(matrix.matmul)(x), x @ dense.T)
    assert_matches(
        func.vmap(lambda v: matrix.with_values(v) @ x[0])(torch.stack([values, -values])),
        torch.stack([dense, -dense]) @ x[0],
    )
    for jacobian in (func.jacrev, func.jacfwd):
        assert_matches(
            jacobian(lambda v: matrix.with_values(v) @ x[0])(values) @ values, dense @ x[0]
        )

    def round_trip(row):
        steps, scale, zero_point = torch_ops.quantize(row, dtype=torch.uint8, bits=4, group_size=4)
        steps = torch_ops.unpack_int4(torch_ops.pack_int4(steps))
        return torch_ops.dequantize(steps, scale, zero_point, 4) + torch_ops.unpack_bits(
            torch_ops.pack_bits(row), 6
        )

    assert torch.equal(func.vmap(round_trip)(x), round_trip(x))


def test_vmap_refuses_lists_of_different_sizes():
    clouds = torch.stack([torch.zeros(4, 3), torch.arange(12.0).view(4, 3)])
    with pytest.raises(RuntimeError, match="Give the clouds as one batch"):
        func.vmap(lambda x: torch_ops.radius_search(x, x, 0.5).distance)(clouds)


def test_open3d_has_no_tangents_where_it_has_no_gradients(device):
    points = torch.rand(20, 3, device=device)
    layer = ml3d.layers.ContinuousConv(3, 2, [3, 3, 3], window_function=lambda r: 1 - r).to(device)
    _, tangent = torch.func.jvp(
        lambda p, extent: layer(points, p, points, extent),
        (points, torch.tensor(0.8)),
        (torch.ones_like(points), torch.tensor(1.0)),
    )
    assert not tangent.any()


def test_the_jacobian_of_no_edges(device):
    points = torch.rand(4, 3, device=device)
    jacobian = torch.func.jacrev(lambda q: torch_ops.radius_search(points, q, 0.1).distance)
    assert jacobian(points + 5).shape == (0, 4, 3)


def test_a_period_made_of_tensors_has_their_gradient(device):
    points, size = torch.rand(20, 3, device=device), torch.tensor(0.9, device=device)

    def slope(period):
        total = lambda s: torch_ops.knn_search(points, points, 3, period=period(s)).distance.sum()  # noqa: E731
        return torch.func.grad(total)(size)

    expected = slope(lambda s: torch.stack([s, s, 0 * s]))
    assert expected != 0
    assert_matches(slope(lambda s: [s, s, None]), expected)
