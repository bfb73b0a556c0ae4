"""Weights from other layers and state dicts, and our layers inside torch's."""

import copy
import warnings

import pytest
import torch
from layers import LAYERS
from references import assert_matches
from test_contract import assert_same_bits
from torch.nn.utils import parametrizations, prune

from torch_ops import nn

each_converter = pytest.mark.parametrize(
    "convert", [nn.SparseLinear.from_dense, nn.QuantizedLinear.from_float]
)


def tolerance(layer):
    return 0.03 if isinstance(layer, nn.QuantizedLinear) else 1e-5


def pruned(layer):
    return prune.l1_unstructured(prune.l1_unstructured(layer, "weight", 0.5), "bias", 0.5)


def old_weight_norm(layer):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.nn.utils.weight_norm(layer)


def conv1d(layer):
    return pytest.importorskip("transformers.pytorch_utils", reason="needs transformers").Conv1D(
        16, 16
    )


SOURCES = [
    pruned,
    old_weight_norm,
    torch.nn.utils.spectral_norm,
    parametrizations.weight_norm,
    parametrizations.spectral_norm,
    parametrizations.orthogonal,
    conv1d,
    lambda layer: pruned(conv1d(layer)),
]


@each_converter
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("source", SOURCES)
def test_takes_what_the_source_would_compute_now(source, training, convert, device):
    layer = source(torch.nn.Linear(16, 16)).to(device).train(training)
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.add_(torch.randn_like(parameter))
    before, x = copy.deepcopy(layer.state_dict()), torch.randn(5, 16, device=device)
    ours = convert(layer)
    assert_same_bits(layer.state_dict().values(), before.values())
    assert ours.training == training
    assert_matches(ours(x), layer(x), tolerance(ours))


class Doubled(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@each_converter
def test_refuses_what_it_does_not_know(convert):
    hooked, patched = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
    hooked.register_forward_hook(lambda module, inputs, out: -out)
    patched.forward = torch.relu
    for layer in (
        Doubled(4, 4),
        torch.nn.Embedding(4, 4),
        torch.nn.Conv1d(4, 4, 1),
        patched,
        hooked,
    ):
        with pytest.raises(
            TypeError, match=r"must be a torch\.nn\.Linear|must have no forward hooks"
        ):
            convert(layer)


def assert_refused(layer, state, message):
    """In a model too, where the names have a prefix."""
    before = copy.deepcopy(layer.state_dict())
    for model, prefix in ((layer, ""), (torch.nn.Sequential(layer), "0.")):
        for strict in (False, True):
            with pytest.raises(RuntimeError, match=message):
                model.load_state_dict({prefix + name: x for name, x in state.items()}, strict)
    assert_same_bits(layer.state_dict().values(), before.values())


def test_a_quantized_layer_refuses_other_encodings(device):
    linear = torch.nn.Linear(200, 4, device=device)
    layer, narrow = (
        nn.QuantizedLinear.from_float(torch.nn.Linear(200, 4, device=device), bits)
        for bits in (8, 4)
    )
    state = nn.QuantizedLinear.from_float(linear).state_dict()
    assert_refused(layer, linear.state_dict(), r"weight must have dtype torch\.int8, .* from_float")
    assert_refused(layer, state | {"weight": state["weight"].byte()}, r"got torch\.uint8")
    assert_refused(layer, narrow.state_dict(), "size mismatch")
    assert_refused(layer, {"weight": state["weight"], "bias": state["bias"]}, "lacks scale")
    assert_refused(layer, state | {"scale": state["scale"].long()}, "scale must have dtype")
    assert_refused(layer, pruned(linear).state_dict(), "it has weight_orig")
    layer.load_state_dict({"bias": state["bias"], "unrelated": 1}, strict=False)
    assert torch.equal(layer.bias, state["bias"])


def test_a_sparse_layer_refuses_other_encodings(device):
    layer = nn.SparseLinear(torch.ones(4, 4).tril(), device=device)
    state = nn.SparseLinear(torch.randn(4, 4).triu(), device=device).state_dict()
    assert_refused(layer, torch.nn.Linear(4, 4).state_dict(), "it has weight")
    assert_refused(layer, nn.SparseLinear(torch.eye(4)).state_dict(), "size mismatch")
    assert_refused(
        layer, state | {"col_indices": state["col_indices"] + 1}, r"col_indices\[3\] is 4"
    )
    assert_refused(layer, state | {"col_indices": state["col_indices"].float()}, "must have dtype")
    assert_refused(layer, {"col_indices": state["col_indices"]}, "lacks values and crow_indices")


def test_convolutions_refuse_each_others_state():
    ours, theirs = nn.ContinuousConv(3, 2, 3), LAYERS["open3d.ContinuousConv"][0]()
    shifted = nn.ContinuousConv(3, 2, 3, align_corners=False, offset=(0.5, 0, 0))
    assert_refused(ours, theirs.state_dict(), "it has kernel")
    assert_refused(theirs, ours.state_dict(), "it has weight")
    assert_refused(ours, shifted.state_dict(), "it has offset")
    assert_refused(ours, nn.ContinuousConv(3, 2, 4).state_dict(), "size mismatch")


def swapped(model, convert):
    """Ours, and a twin whose layers hide ours from torch's fast paths."""

    class Hidden(torch.nn.Linear):
        def forward(self, x):
            return self.inner(x)

    ours, twin = copy.deepcopy(model), copy.deepcopy(model)
    for name, layer in model.named_modules():
        if name.endswith(("linear1", "linear2")):
            hidden = Hidden(1, 1)
            hidden.inner = convert(layer)
            ours.set_submodule(name, convert(layer)), twin.set_submodule(name, hidden)
    return ours, twin


@each_converter
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("kind", ["layer", "encoder", "compiled"])
def test_inside_a_transformer_encoder(kind, masked, convert, device):
    model = torch.nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True, device=device)
    ours, twin = swapped(
        model if kind == "layer" else torch.nn.TransformerEncoder(model, 2), convert
    )
    x = torch.randn(3, 5, 16, device=device)
    mask = (
        torch.arange(5, device=device) >= torch.tensor([[5], [3], [4]], device=device)
        if masked
        else None
    )
    expected = twin.train()(x, src_key_padding_mask=mask)
    ours = torch.compile(ours, fullgraph=True, backend="aot_eager") if kind == "compiled" else ours
    with torch.no_grad():
        assert_matches(
            ours.eval()(x, src_key_padding_mask=mask),
            expected,
            1e-2 if convert == nn.QuantizedLinear.from_float else 1e-5,
        )


@each_converter
@pytest.mark.parametrize("training", [False, True])
def test_as_the_projection_of_attention(training, convert, device):
    attention = torch.nn.MultiheadAttention(16, 2, batch_first=True, device=device).train(training)
    torch.nn.init.normal_(attention.out_proj.bias)
    x = torch.randn(3, 5, 16, device=device)
    with torch.set_grad_enabled(training):
        expected = attention(x, x, x)[0]
        attention.out_proj = layer = convert(attention.out_proj)
        assert_matches(attention(x, x, x)[0], expected, tolerance(layer))
    assert torch.equal(torch.nn.functional.linear(x, layer.weight, layer.bias), layer(x))


def test_the_weight_of_a_quantized_layer_is_its_buffer():
    layer, ones = nn.QuantizedLinear(4, 2), torch.ones(2, 4, dtype=torch.int8)
    layer.weight.copy_(ones)
    assert (
        torch.equal(layer.state_dict()["weight"], ones) and type(layer.weight + 1) is torch.Tensor
    )
    layer.weight.data = 2 * ones
    assert layer(torch.ones(4)).tolist() == [8, 8]
    layer.weight = 3 * ones
    assert torch.equal(copy.deepcopy(layer.weight), 3 * ones)


def test_the_weight_of_a_sparse_layer_has_no_data():
    weight = nn.SparseLinear(torch.ones(2, 3, dtype=torch.float64)).weight
    assert (weight.shape, weight.dtype, weight.size(1)) == ((2, 3), torch.float64, 3)
    for use in (torch.nn.init.zeros_, torch.sum, lambda x: x.data):
        with pytest.raises(RuntimeError, match="has no dense weight"):
            use(weight)


@each_converter
def test_inside_a_transformer_decoder(convert, device):
    model = torch.nn.TransformerDecoderLayer(16, 2, 32, 0.0, batch_first=True, device=device)
    x, memory = torch.randn(2, 3, 5, 16, device=device)
    with torch.no_grad():
        assert_matches(*(layer.eval()(x, memory) for layer in swapped(model, convert)))


def test_the_check_comes_after_the_users_hooks():
    layer, source = nn.QuantizedLinear(4, 3), torch.nn.Linear(4, 3)
    layer.register_load_state_dict_pre_hook(lambda *_: None)
    assert_refused(layer, source.state_dict(), "weight must have dtype torch.int8")
    converted = nn.QuantizedLinear.from_float(source)
    layer.register_load_state_dict_pre_hook(
        lambda _, state, *rest: state.update(converted.state_dict())
    )
    layer.load_state_dict(source.state_dict())
    assert torch.equal(layer.weight, converted.weight)


def test_a_sparse_layer_loads_its_parameters_alone():
    layer, source = (nn.SparseLinear(torch.randn(3, 3).tril()) for _ in range(2))
    layer.load_state_dict(dict(source.named_parameters()), strict=False)
    assert torch.equal(layer.values, source.values)


@each_converter
def test_an_encoder_exports(convert):
    model = torch.nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True).eval()
    ours, twin = swapped(model, convert)
    x = torch.randn(3, 5, 16)
    with torch.no_grad():
        assert_matches(torch.export.export(ours, (x,)).module()(x), twin.train()(x))


@each_converter
@pytest.mark.filterwarnings("ignore:.*nested tensors.*")
def test_after_a_float_layer_that_drops_the_padding(convert, device):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True, device=device)
    model = torch.nn.TransformerEncoder(layer, 2)
    model.layers[1].linear1 = convert(model.layers[1].linear1)
    x = torch.randn(3, 5, 16, device=device)
    mask = torch.arange(5, device=device) >= torch.tensor([[5], [3], [4]], device=device)
    expected = model(x, src_key_padding_mask=mask)[~mask]
    with torch.no_grad():
        assert_matches(model.eval()(x, src_key_padding_mask=mask)[~mask], expected, 1e-2)
