"""Matrices whose values are trained."""

import copy
import random

import pytest
import torch
from conversions import compiled, exported, pickled, scripted
from references import assert_matches

from torch_ops import CsrMatrix, nn


def dense_of(rows, columns, values, shape):
    return values.new_zeros(shape).index_put((rows, columns), values, accumulate=True)


def test_the_gradient_is_in_the_callers_order(device):
    crow, col, x = (
        torch.tensor(v, device=device) for v in ([0, 2, 3], [2, 0, 1], [10.0, 100, 1000])
    )
    values = torch.ones(3, device=device, requires_grad=True)
    (CsrMatrix.from_csr(crow, col, values, (2, 3)) @ x).sum().backward()
    assert values.grad.tolist() == [1000, 10, 100]
    for make, shape in ((torch.sparse_csr_tensor, (2, 3)), (torch.sparse_csc_tensor, (3, 2))):
        with pytest.raises(RuntimeError, match=r"Use CsrMatrix\.from_csr"):
            CsrMatrix(make(crow, col, values, shape, check_invariants=False))


@pytest.mark.seeds(20)
def test_random_entries_in_any_order(seed, device):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape, count = (rng.randint(1, 30), rng.randint(1, 30)), rng.choice([0, 1, 20, 900])
    rows, columns = (torch.randint(size, (count,), device=device) for size in shape)
    values, others = torch.randn(2, count, dtype=torch.float64, device=device)
    values.requires_grad_(rng.random() < 0.7)
    matrix = CsrMatrix.from_coo(
        rows.to(rng.choice([torch.int16, torch.int64])), columns, values, shape
    )
    assert (matrix.shape, matrix.nnz) == (shape, count)
    y = torch.randn(shape[0], 2, dtype=torch.float64, device=device)
    for ours, given in ((matrix, values), (matrix.with_values(others), others)):
        actual, expected = ours.T @ y, dense_of(rows, columns, given, shape).T @ y
        assert_matches(actual, expected)
        if given.requires_grad:
            assert_matches(
                *(torch.autograd.grad(x.square().sum(), given)[0] for x in (actual, expected))
            )


def makers(device):
    """Each gives a parameter, a matrix made of it once, and that matrix as a function."""
    dense = torch.randn(4, 5, device=device).tril()
    rows, columns = dense.nonzero().T
    order, csr = torch.randperm(len(rows), device=device), dense.to_sparse_csr()
    p, w = csr.values().clone().requires_grad_(), dense.clone().requires_grad_()

    def in_order():
        return dense_of(rows, columns, p, (4, 5))

    def shuffled():
        return dense_of(rows[order], columns[order], p, (4, 5))

    coo = CsrMatrix.from_coo(rows[order], columns[order], p, (4, 5))
    return {
        "with_values": (p, CsrMatrix(dense).with_values(p), in_order),
        "from_csr": (p, CsrMatrix.from_csr(csr.crow_indices(), columns, p, (4, 5)), in_order),
        "from_coo": (p, coo, shuffled),
        "moved": (p, coo.T.to("cpu", torch.float64).to(device, torch.float32).T, shuffled),
        "dense": (w, CsrMatrix(w), w.tril),
    }


@pytest.mark.parametrize("name", makers("cpu"))
def test_a_matrix_follows_its_parameter(name, device):
    parameter, matrix, dense = makers(device)[name]
    x, optimiser, losses = torch.randn(5, device=device), torch.optim.SGD([parameter], 0.02), []
    for _ in range(4):
        optimiser.zero_grad()
        loss = (matrix.T @ (matrix @ x)).square().mean()
        expected = (dense().T @ (dense() @ x)).square().mean()
        loss.backward()
        assert_matches(loss, expected)
        assert_matches(parameter.grad, torch.autograd.grad(expected, parameter)[0])
        torch.nn.utils.clip_grad_norm_([parameter], 1)
        optimiser.step()
        losses.append(loss.item())
    assert losses == sorted(set(losses), reverse=True)
    parameter.data.mul_(2)
    with torch.no_grad():
        assert_matches(matrix.matmul_into(x.new_empty(4), x), dense() @ x)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
def test_a_matrix_follows_a_sparse_leaf(layout, device):
    dense, x = torch.randn(4, 5, device=device).tril(), torch.randn(5, device=device)
    leaf = dense.to_sparse(layout=layout).requires_grad_()
    matrix = CsrMatrix(leaf)
    for factor in (1, 2):
        out = matrix @ x
        assert_matches(out, factor * dense @ x)
        assert_matches(torch.autograd.grad(out.sum(), leaf)[0].to_dense(), x * (dense != 0))
        leaf.detach().values().mul_(2)


def test_through_torchs_coo_constructor(device):
    index = torch.tensor([[1, 0, 0, 1], [1, 2, 0, 1]], device=device)
    values = torch.ones(4, device=device, requires_grad=True)
    x = torch.tensor([10.0, 100, 1000], device=device)
    (CsrMatrix(torch.sparse_coo_tensor(index, values)) @ x).sum().backward()
    assert values.grad.tolist() == [100, 1000, 10, 100]


class Graph(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.weights = torch.nn.Parameter(torch.randn(30, device=device))
        self.edges = torch.randint(6, (2, 30), device=device)
        self.matrix = CsrMatrix.from_coo(*self.edges, self.weights, (6, 6))

    def forward(self, x: torch.Tensor):
        return self.matrix.matmul(x)


class ExportableGraph(Graph):
    """torch.export takes a tensor for a constant unless it comes from a module."""

    def forward(self, x: torch.Tensor):
        return self.matrix.with_values(self.weights).matmul(x)


@pytest.mark.parametrize(
    "convert", [lambda model, _: copy.deepcopy(model), pickled, scripted, compiled, exported]
)
def test_a_converted_module_follows_its_parameter(convert, device):
    graph = (ExportableGraph if convert is exported else Graph)(device)
    x = torch.randn(6, device=device)
    model = convert(graph, (x,))
    (weights,) = model.parameters()
    for _ in range(2):
        out, expected = model(x), dense_of(*graph.edges, weights, (6, 6)) @ x
        assert_matches(out, expected)
        assert_matches(*(torch.autograd.grad(y.sum(), weights)[0] for y in (out, expected)))
        weights.data += 1


def test_bad_arguments(device):
    index, values = torch.tensor([0, 1, 2], device=device), torch.ones(3, device=device)
    for message, call in {
        r"rows must lie in \[0, 2\), but rows\[2\] is 2": lambda: CsrMatrix.from_coo(
            index, index, values, (2, 3)
        ),
        r"columns\[0\] is -1": lambda: CsrMatrix.from_coo(index, index - 1, values, (3, 3)),
        r"values must have shape \[3\]": lambda: CsrMatrix.from_coo(
            index, index, values[:2], (3, 3)
        ),
        "rows must be a vector of integers": lambda: CsrMatrix.from_coo(
            values, index, values, (3, 3)
        ),
        "shape must hold": lambda: CsrMatrix.from_coo(index, index, values, (3,)),
        r"crow_indices must have shape \[4\]": lambda: CsrMatrix.from_csr(
            index, index, values, (3, 3)
        ),
        r"end at 3, but crow_indices\[2\] is 2": lambda: CsrMatrix.from_csr(
            index, index, values, (2, 3)
        ),
    }.items():
        with pytest.raises((RuntimeError, ValueError), match=message):
            call()


@pytest.mark.parametrize("shape", [(6,), (1, 6), (1, 1, 6)], ids=str)
def test_one_input_gets_its_bias_within_the_product(shape, device):
    dense = torch.randn(5, 6, dtype=torch.float64, device=device).tril(-1)
    layer, pattern = nn.SparseLinear(dense), dense.nonzero(as_tuple=True)

    def ours(x, values, bias):
        return torch.func.functional_call(layer, {"values": values, "bias": bias}, x)

    def reference(x, values, bias):
        return x @ torch.zeros_like(dense).index_put(pattern, values).T + bias

    inputs = [dense.new_empty(size).normal_() for size in (shape, layer.values.shape, 5)]
    assert_matches(ours(*inputs), reference(*inputs))
    assert torch.autograd.gradcheck(
        ours, [x.clone().requires_grad_() for x in inputs], check_forward_ad=True
    )
    for axes in ((0, None, None), (None, None, 0), (0, 0, 0)):
        batch = [
            x if a is None else torch.stack([x, 1 - x]) for x, a in zip(inputs, axes, strict=True)
        ]
        assert_matches(*(torch.vmap(f, axes)(*batch) for f in (ours, reference)))


@pytest.mark.parametrize("layout", [torch.strided, torch.sparse_coo, torch.sparse_csr], ids=str)
def test_a_followed_tensor_with_another_pattern_raises(layout, device):
    def laid_out(dense):
        return dense if layout == torch.strided else dense.to_sparse(layout=layout)

    eye, x = torch.eye(2, device=device), torch.tensor([1.0, 10], device=device)
    weight = laid_out(eye.clone()).requires_grad_()
    matrix = CsrMatrix(weight)
    with torch.no_grad():
        weight.copy_(laid_out(2 * eye))
        assert (matrix @ x).tolist() == [2, 20]
        weight.copy_(laid_out(eye.flip(0)))
    with pytest.raises(RuntimeError, match="has another pattern now"):
        matrix @ x
