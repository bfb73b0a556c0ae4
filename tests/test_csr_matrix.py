import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
import torch
from conversions import compiled, exported, scripted
from matrices import STRUCTURES, as_tensor
from references import assert_matches

from torch_ops import CsrMatrix, nn


def pruned(device, rows=30, columns=20):
    return (torch.randn(rows, columns) * (torch.rand(rows, columns) < 0.3)).to(device)


def assert_is(matrix, dense):
    assert (matrix.shape, matrix.dtype, matrix.device) == (dense.shape, dense.dtype, dense.device)
    for ours, theirs in ((matrix, dense), (matrix.T, dense.T), (matrix.T.T, dense)):
        x = torch.randn(theirs.size(1), dtype=dense.dtype, device=dense.device)
        assert_matches(ours @ x, theirs.double() @ x.double())


@pytest.mark.parametrize(
    "layout", [torch.strided, torch.sparse_coo, torch.sparse_csr, torch.sparse_csc], ids=str
)
def test_from_torch(layout, device):
    dense = pruned(device)
    assert_is(
        CsrMatrix(dense if layout == torch.strided else dense.to_sparse(layout=layout)), dense
    )


@pytest.mark.parametrize(
    "kind", [scipy.sparse.csr_matrix, scipy.sparse.coo_array, scipy.sparse.csc_array]
)
def test_from_scipy(kind):
    dense = pruned("cpu")
    assert_is(CsrMatrix(kind(dense.numpy())), dense)
    assert_is(CsrMatrix(kind(np.array([[2**40 + 1, 0]]))), torch.tensor([[2**40 + 1, 0]]).double())


def test_bad_arguments(device):
    matrix = CsrMatrix(pruned(device))
    with pytest.raises(TypeError, match="got list"):
        CsrMatrix([[1.0]])
    with pytest.raises(ValueError, match=r"two axes, got shape \[2, 2, 2\]"):
        CsrMatrix(torch.ones(2, 2, 2))
    with pytest.raises(RuntimeError, match=r"col_indices\[0\] is 4294967296"):
        CsrMatrix(
            as_tensor(torch.tensor([0, 1]), torch.tensor([2**32]), torch.ones(1), 5).to(device)
        )
    with pytest.raises(RuntimeError, match=r"x must have shape \[30\], got invalid shape \[20\]"):
        matrix.T @ torch.ones(20, device=device)
    with pytest.raises(ValueError, match=rf"values must have shape \[{matrix.nnz}\], got \[3\]"):
        matrix.with_values(torch.ones(3))


def test_owns_its_copies(device):
    dense = pruned(device)
    source = dense.to_sparse_csr()
    matrix, values = CsrMatrix(source), 2 * source.values()
    doubled = matrix.with_values(values)
    for tensor in (source.crow_indices(), source.col_indices(), source.values(), values):
        tensor.fill_(-1)
    assert_is(matrix, dense)
    assert_is(doubled, 2 * dense)


def test_gradients_of_the_transpose(device):
    matrix = CsrMatrix(pruned(device, 6, 5))
    leaves = [
        torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)
        for shape in (matrix.nnz, (6, 2))
    ]
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda values, y: matrix.with_values(values).T @ y, leaves)


def test_a_sparse_tensor_gets_its_gradient():
    source = torch.eye(2).to_sparse_csr().requires_grad_()
    (CsrMatrix(source) @ torch.tensor([3.0, 4])).sum().backward()
    assert source.grad.values().tolist() == [3, 4]


@pytest.mark.parametrize("trailing", [(), (4,), (3,)], ids=str)
@pytest.mark.parametrize("name", ["stencil", "pruned", "wide", "power_law", "no_entries"])
def test_matmul_into(name, trailing, device):
    crow, col, columns = STRUCTURES[name]()
    matrix = CsrMatrix(as_tensor(crow, col, torch.randn(len(col)), columns)).to(device)
    x = torch.randn(columns, *trailing, device=device)
    product = matrix @ x
    y = torch.full_like(product, float("nan"))
    assert matrix.matmul_into(y, x) is y and torch.equal(y, product)
    y.normal_()
    expected = 2 * product - 0.5 * y
    assert_matches(matrix.matmul_into(y, x, 2, -0.5), expected)


def test_matmul_into_strided_and_overlapping_tensors(device):
    dense = pruned(device, 3000, 3000)
    matrix, both = CsrMatrix(dense), torch.randn(3000, 2, device=device)
    expected = dense @ both[:, 0] + both[:, 1]
    matrix.matmul_into(both[:, 1], both[:, 0], beta=1)
    assert_matches(both[:, 1], expected)
    x = expected.clone()
    assert_matches(matrix.T.matmul_into(x, x), dense.T @ expected)


def test_matmul_into_and_autograd():
    matrix, y, leaf = CsrMatrix(torch.eye(2)), torch.ones(2), torch.ones(2, requires_grad=True)
    with pytest.raises(RuntimeError, match="not implemented"):
        matrix.matmul_into(y, leaf)
    loss = (leaf * y).sum()
    matrix.matmul_into(y, torch.zeros(2))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, saved_and_loaded, lambda a: pickle.loads(pickle.dumps(a))]
)
def test_copies(duplicate, device):
    dense = pruned(device)
    assert_is(duplicate(CsrMatrix(dense)), dense)
    assert_is(duplicate(CsrMatrix(dense).T), dense.T)


def test_to(device):
    dense = pruned("cpu")
    matrix = CsrMatrix(dense)
    assert_is(matrix.T.to(device, torch.float64), dense.T.to(device, torch.float64))
    assert_is(matrix, dense)
    assert (
        repr(matrix.T)
        == f"CsrMatrix(20 x 30, nnz={dense.count_nonzero()}, dtype=torch.float32, device=cpu)"
    )


def test_threads_share_a_first_use(device):
    dense, y = pruned(device, 500, 400), torch.randn(500, device=device)
    matrix = CsrMatrix(dense)
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(lambda _: matrix.T @ y, range(8)):
            assert_matches(result, dense.T @ y)


@pytest.mark.cuda
@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("name", ["stencil", "wide", "power_law"])
def test_cuda_graph(name, warm):
    """Capture fails on any wait. Without a warm-up, the transpose is made inside the graph."""
    crow, col, columns = STRUCTURES[name]()
    values, x = torch.randn(len(col), device="cuda"), torch.randn(columns, device="cuda")
    matrix = CsrMatrix(as_tensor(crow.cuda(), col.cuda(), values, columns))

    def step():
        y = matrix @ x
        return matrix.T @ y, matrix.with_values(values).T.matmul_into(x.clone(), y, 2, 3)

    if warm:
        step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = step()
    for _ in range(2):
        values.normal_(), x.normal_()
        graph.replay()
        for ours, expected in zip(actual, step(), strict=True):
            assert_matches(ours, expected)


class Network(torch.nn.Module):
    def __init__(self, dense):
        super().__init__()
        self.matrix = CsrMatrix(dense)
        self.values = torch.nn.Parameter(torch.randn(self.matrix.nnz, device=dense.device))
        self.layer = nn.SparseLinear.from_dense(dense, dense[:, 0])

    def forward(self, x: torch.Tensor):
        y = self.matrix.matmul(x) + self.layer(x)
        fixed = self.matrix.matmul_into(torch.ones_like(y), x.detach(), 0.5, 2.0)
        return self.matrix.with_values(self.values).T.matmul(y + fixed)


@pytest.mark.parametrize("convert", [scripted, compiled, exported])
def test_a_converted_network_trains_alike(convert, device):
    network = Network(pruned(device))
    other = convert(copy.deepcopy(network), (torch.randn(20, device=device),))
    for _ in range(3):
        x = torch.randn(20, device=device)
        outputs = [model(x) for model in (other, network)]
        assert_matches(*outputs)
        for out in outputs:
            out.square().sum().backward()
        for actual, expected in zip(other.parameters(), network.parameters(), strict=True):
            assert_matches(actual.grad, expected.grad)
            actual.data += 0.5
            expected.data += 0.5


def test_the_operator_in_a_compiled_function(device):
    dense, x = pruned(device), torch.randn(20, device=device)
    function = torch.compile(lambda a, x: a.T @ (a @ x))
    assert_matches(function(CsrMatrix(dense), x), dense.T @ (dense @ x))


@pytest.mark.parametrize("leading", [(), (0,), (1,), (2, 3, 4)], ids=str)
def test_sparse_linear_equals_the_pruned_layer(leading, device):
    dense = torch.nn.Linear(20, 30, device=device)
    dense.weight.data = pruned(device)
    layer = nn.SparseLinear.from_dense(dense)
    x = torch.randn(*leading, 20, device=device, requires_grad=True)
    actual, expected = layer(x), dense(x)
    assert_matches(actual, expected)
    ours = torch.autograd.grad(actual.square().sum(), (x, layer.values, layer.bias))
    by_x, by_weight, by_bias = torch.autograd.grad(
        expected.square().sum(), (x, dense.weight, dense.bias)
    )
    for value, right in zip(ours, (by_x, by_weight[dense.weight != 0], by_bias), strict=True):
        assert_matches(value, right)


def test_sparse_linear_sees_updates_that_leave_no_trace(device):
    dense, x = pruned(device), torch.randn(20, device=device, requires_grad=True)
    layer = nn.SparseLinear(dense, bias=False)
    for factor in (1, 2, 4):
        out = layer(x)
        assert_matches(out, factor * dense @ x)
        assert_matches(*torch.autograd.grad(out.sum(), x), factor * dense.sum(0))
        layer.values.data.mul_(2)


@pytest.mark.parametrize("inference", [False, True])
def test_sparse_linear_loads_another_pattern(inference, device):
    dense, x = pruned(device), torch.randn(20, device=device)
    other = dense.flip(0, 1)
    state = saved_and_loaded(nn.SparseLinear(other).state_dict())
    assert list(state) == ["values", "bias", "crow_indices", "col_indices"]
    assert torch.equal(
        as_tensor(state["crow_indices"], state["col_indices"], state["values"], 20).to_dense(),
        other,
    )
    with torch.inference_mode(inference):
        layer = nn.SparseLinear(dense)
        assert_matches(layer(x), dense @ x)
        layer.load_state_dict(state)
        assert_matches(layer(x), other @ x)


def test_sparse_linear_under_autocast(device):
    dense, x = pruned(device), torch.randn(5, 20, device=device).bfloat16()
    with torch.autocast(device, torch.bfloat16):
        out = nn.SparseLinear(dense)(x)
    assert_matches(out, x.double() @ dense.double().T)


def test_sparse_linear_parameters():
    layer = nn.SparseLinear(torch.ones(400, 400).tril(), dtype=torch.float64)
    assert repr(layer) == "SparseLinear(in_features=400, out_features=400, nnz=80200, bias=True)"
    layer.reset_parameters()
    assert layer.values.dtype == torch.float64 and 0.04 < layer.values[-400:].abs().max() <= 0.05


@pytest.mark.cuda
def test_a_plan_outlives_its_use_on_another_stream():
    dense, y = torch.randn(300, 300, device="cuda"), torch.randn(300, device="cuda")
    matrix, side = CsrMatrix(dense), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        expected = matrix.T @ y
    torch.cuda.synchronize()
    torch.cuda._sleep(200_000_000)
    actual = matrix.T @ y
    del matrix
    with torch.cuda.stream(side):
        overwritten = [torch.zeros(300 * 300, device="cuda") for _ in range(16)]
    torch.cuda.synchronize()
    assert torch.equal(actual, expected) and not overwritten[0].any()


def with_repeats(device):
    """A 7 x 5 matrix, its dense form, and the values of both."""
    rows, columns = (torch.randint(size, (40,), device=device) for size in (7, 5))
    values = torch.randn(40, dtype=torch.float64, device=device, requires_grad=True)
    dense = values.new_zeros(7, 5).index_put((rows, columns), values, accumulate=True)
    return CsrMatrix.from_coo(rows, columns, values, (7, 5)), dense, values


@pytest.mark.parametrize("batch", [(), (3,), (2, 3), (0, 2)], ids=str)
def test_batches_on_either_side(batch, device):
    matrix, dense, values = with_repeats(device)
    x, y = (dense.new_empty(*batch, *shape).normal_() for shape in ((5, 2), (7,)))
    for ours, right in (
        (matrix @ x, dense @ x),
        (y @ matrix, y @ dense),
        (x.mT @ matrix.T, x.mT @ dense.T),
    ):
        assert_matches(ours, right)
        assert_matches(
            *(
                torch.autograd.grad(out.square().sum(), values, retain_graph=True)[0]
                for out in (ours, right)
            )
        )


@pytest.mark.parametrize("transposed", [False, True])
def test_the_parts_of_a_matrix(transposed, device):
    matrix, dense, values = with_repeats(device)
    matrix, dense = (matrix.T, dense.T) if transposed else (matrix, dense)
    parts = [
        x.detach().cpu().numpy()
        for x in (matrix.values(), matrix.col_indices(), matrix.crow_indices())
    ]
    assert_matches(torch.tensor(scipy.sparse.csr_array(tuple(parts), dense.shape).toarray()), dense)
    assert_matches(matrix.diagonal(), dense.diagonal())
    assert_matches(*(torch.autograd.grad(m.diagonal().sum(), values)[0] for m in (matrix, dense)))
    matrix.col_indices().zero_(), matrix.values().detach().zero_()
    assert_matches(matrix.diagonal(), dense.diagonal())


def test_scipy_solves_with_it(device):
    dense = torch.randn(30, 8).relu()
    matrix = CsrMatrix(scipy.sparse.csr_array(dense.numpy()), dtype=torch.float64, device=device)
    assert (matrix.dtype, matrix.device.type) == (torch.float64, device)
    x = torch.randn(8, dtype=torch.float64)
    found = scipy.sparse.linalg.lsqr(
        matrix.to_linear_operator(), (dense.double() @ x).numpy(), atol=1e-12, btol=1e-12
    )[0]
    assert_matches(torch.tensor(found), x, 1e-8)


def test_a_module_moves_and_saves_its_matrix(device):
    dense, x = torch.randn(6, 4).relu(), torch.randn(4, 3, dtype=torch.float64)
    model, other = (torch.nn.Sequential(nn.SparseMatrix(m)) for m in (dense, torch.eye(6, 4)))
    other.to(device, torch.float64).load_state_dict(state := model.state_dict())
    state["0.values"].zero_()
    assert_matches(other(x.to(device)), dense.double() @ x)
    assert_matches(model(x.float()), dense.double() @ x)
    with pytest.raises(RuntimeError, match=r"it has shape \[6, 4\]"):
        torch.nn.Sequential(nn.SparseMatrix(torch.eye(6))).load_state_dict(state)
    with pytest.raises(RuntimeError, match="it lacks"):
        other.load_state_dict({"0.values": state["0.values"]}, strict=False)
    assert len(other.load_state_dict({}, strict=False).missing_keys) == 4
