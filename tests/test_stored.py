"""What users have saved must open in every later release. Never write the files in stored/ again.

Format version 1:
  layers.pt  for each layer of that time, a state dict, inputs and the output
  model.pt   the scripted model of examples/deploy.py
  model_run.pt  inputs for it, its output, and the gradients of that output's sum of squares
  pickles.pt  the same layers whole, sparse matrices, and a periodic Neighbors with its convolution
  program.pt2, script.pt  a model of layers, a CsrMatrix and conversions, exported and scripted
  program_run.pt  likewise for those two, with the gradients by name
  layer_script.pt  a scripted convolution, whose call takes a Neighbors
  layer_script_run.pt  features, points, and its output on a periodic list
"""

from pathlib import Path

import pytest
import torch
from layers import LAYERS
from references import assert_matches

import torch_ops

TESTS = Path(__file__).parent
VERSION_1 = TESTS / "stored" / "1"
IN_VERSION_1 = [name for name in LAYERS if name not in ("KPConv", "FourierConv", "QuantizedLinear")]


def test_every_recorded_schema_still_works():
    """Saved models hold schemas, so one may only gain arguments that have defaults."""
    lines = (TESTS / "schemas.txt").read_text().splitlines()
    recorded = {schema.name: schema for schema in map(torch._C.parse_schema, lines)}
    current = {
        s.name: s for s in torch._C._jit_get_all_schemas() if s.name.startswith("torch_ops::")
    }
    assert current.keys() == recorded.keys()
    for name, schema in current.items():
        assert schema.is_backward_compatible_with(recorded[name]), name


@pytest.mark.parametrize("name", IN_VERSION_1)
def test_state_dict(name, device):
    state, inputs, expected = torch.load(VERSION_1 / "layers.pt", map_location=device)[name]
    layer = LAYERS[name][0]().to(device)
    layer.load_state_dict(state, strict=True)
    assert_matches(layer(*inputs), expected, 1e-5)


@pytest.mark.parametrize("bits", [8, 4])
def test_a_quantized_state_fits_the_constructors_defaults(bits, device):
    stored = torch.load(VERSION_1 / "layers.pt", map_location=device)
    state, inputs, rounded = stored[f"QuantizedLinear{bits}"]
    layer = torch_ops.nn.QuantizedLinear(130, 3, bits=bits, device=device)
    layer.load_state_dict(state)
    assert_matches(layer(*inputs), rounded, 0.03)


@pytest.mark.skipif(
    not hasattr(torch.jit, "load"), reason="this torch loads TorchScript in C++ only"
)
def test_scripted_model(device):
    model = torch.jit.load(VERSION_1 / "model.pt", map_location=device)
    inputs, expected = torch.load(VERSION_1 / "model_run.pt", map_location=device)
    out = model(*inputs)
    grads = torch.autograd.grad(out.square().sum(), list(model.parameters()))
    for actual, right in zip((out, *grads), expected, strict=True):
        assert_matches(actual, right)


def pickles(device):
    return torch.load(VERSION_1 / "pickles.pt", map_location=device, weights_only=False)


@pytest.mark.parametrize("name", IN_VERSION_1)
def test_pickled_layer(name, device):
    layer, inputs, expected = pickles(device)["layers"][name]
    assert_matches(layer(*inputs), expected, 1e-5)


def test_pickled_matrices(device):
    dense, *matrices = pickles(device)["matrices"]
    for matrix, expected in zip(matrices, (dense, dense.T, 2 * dense), strict=True):
        x = torch.randn(expected.size(0), device=device)
        assert_matches(matrix.to(torch.float64).T @ x.double(), expected.double().T @ x.double())


def test_pickled_neighbors(device):
    near, features, filters, points, expected = pickles(device)["neighbors"]
    assert_matches(
        torch_ops.continuous_conv(features, filters, points, points, 0.8, near), expected
    )


def test_a_pickled_list_does_all_that_a_new_one_does(device):
    old, *_, points, _ = pickles(device)["neighbors"]
    new = torch_ops.radius_search(points, points, 0.4, period=(1, None, 1))
    assert not old.overflowed
    assert_matches(old.cut(3).displacement(points, points), new.cut(3).displacement(points, points))


@pytest.mark.skipif(
    not hasattr(torch.jit, "load"), reason="this torch loads TorchScript in C++ only"
)
def test_a_scripted_layer_takes_a_lists_first_four_fields(device):
    layer = torch.jit.load(VERSION_1 / "layer_script.pt", map_location=device)
    features, points, expected = torch.load(VERSION_1 / "layer_script_run.pt", map_location=device)
    near = torch_ops.radius_search(points, points, 0.4, period=1)
    assert_matches(layer(features, points, points, 0.8, near[:4]), expected)
    assert_matches(layer(features, points, points, 0.8, period=1.0), expected)
    migrated = torch_ops.nn.ContinuousConv(2, 3, (3, 3), device=device)
    migrated.load_state_dict(layer.state_dict())
    assert_matches(migrated(features, points, points, neighbors=near), expected)


@pytest.mark.parametrize("file", ["program.pt2", "script.pt"])
def test_saved_program(file):
    if file == "script.pt" and not hasattr(torch.jit, "load"):
        pytest.skip("this torch loads TorchScript in C++ only")
    path = VERSION_1 / file
    model = torch.jit.load(path) if file == "script.pt" else torch.export.load(path).module()
    inputs, expected, grads = torch.load(VERSION_1 / "program_run.pt")
    out = model(*inputs)
    assert_matches(out, expected)
    out.square().sum().backward()
    for name, parameter in model.named_parameters():
        assert_matches(parameter.grad, grads[name])
