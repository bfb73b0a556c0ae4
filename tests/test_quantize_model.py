import copy
import weakref

import pytest
import torch
import torch.nn.functional as F
from references import assert_matches
from torch.nn import Linear, Module, Sequential

from torch_ops import nn, quantize_model


def tiny(kind):
    transformers = pytest.importorskip("transformers", reason="needs transformers")
    if kind == "gpt2":
        config = transformers.GPT2Config(vocab_size=50, n_embd=64, n_layer=2, n_head=2)
    else:
        sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
        config = transformers.LlamaConfig(vocab_size=50, num_attention_heads=2, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize(("kind", "count", "left"), [("gpt2", 8, ["lm_head"]), ("llama", 15, [])])
def test_a_language_model(kind, count, left, device):
    model, tokens = tiny(kind).to(device), torch.randint(50, (2, 9), device=device)
    expected = model(tokens).logits
    report = quantize_model(model)
    assert (len(report.quantized), list(report.skipped)) == (count, left)
    assert all(type(model.get_submodule(name)) is nn.QuantizedLinear for name in report.quantized)
    assert_matches(model(tokens).logits, expected, 0.02)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_saving(kind, bits, tmp_path):
    model, fresh, tokens = tiny(kind), tiny(kind), torch.randint(50, (2, 9))
    safetensors = pytest.importorskip("safetensors.torch")
    quantize_model(model, bits), quantize_model(fresh, bits)
    safetensors.save_model(model, tmp_path / "model")
    safetensors.load_model(fresh, tmp_path / "model")
    assert torch.equal(fresh(tokens).logits, model(tokens).logits)
    with pytest.raises(RuntimeError, match="from_pretrained could not load"):
        model.save_pretrained(tmp_path / "pretrained")


def test_the_report_counts_bytes():
    model = Sequential(Linear(128, 10), Linear(10, 3, bias=False))
    report = quantize_model(model, 4, skip=["1"])
    assert report.bytes_before == 4 * (1280 + 10 + 30)
    assert report.bytes_saved == 4 * 1280 - (640 + 40 * 5)
    assert str(report).splitlines()[1:] == ["left 1: it is in skip"]
    assert quantize_model(model).quantized == ["1"]


def test_a_layer_in_two_places_stays_one_and_the_float_one_is_freed():
    model = Sequential(*[Linear(4, 4)] * 2)
    before = weakref.ref(model[0])
    assert quantize_model(model).quantized == ["0"]
    assert type(model[0]) is nn.QuantizedLinear and model[0] is model[1] and before() is None


def test_layers_that_cannot_be_swapped():
    class Doubled(Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = Sequential(Linear(4, 4), Linear(4, 4), Doubled(4, 4), Linear(4, 4), Linear(4, 4))
    model[1].weight = model[0].weight
    model[3].register_forward_hook(lambda *call: -call[2])
    report = quantize_model(model)
    assert report.quantized == ["4"]
    for name, word in zip("0123", ("tied", "tied", "own forward", "hooks"), strict=True):
        assert word in report.skipped[name]


def project(x, layer):
    return F.linear(x, layer.weight)


class Parent(Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Linear(8, 8), Linear(8, 8)
        self.inner = Sequential(Linear(8, 8))
        torch.nn.init.normal_(self.second.weight, std=0.3)

    def cast(self, x):
        return x.to(self.first.weight.dtype)


class Direct(Parent):
    def forward(self, x):
        return self.second(x @ self.first.weight)


class InAMethod(Parent):
    def forward(self, x):
        return self.second(self.first(self.cast(x)))


class Inherited(Direct):
    @torch.no_grad()
    def forward(self, x):
        return super().forward(x)


class InAFunction(Parent):
    def forward(self, x):
        return project(x, self.first)


class InALoop(Parent):
    def forward(self, x):
        return sum(x @ layer.weight for layer in self.inner)


class EitherOne(Parent):
    def forward(self, x):
        return x @ (self.second or self.first).weight


@pytest.mark.parametrize("kind", [Direct, InAMethod, Inherited, InAFunction, InALoop, EitherOne])
def test_a_weight_that_its_parent_reads_is_left(kind):
    model, x = kind(), torch.randn(3, 8)
    expected = model(x)
    report = quantize_model(model)
    assert_matches(model(x), expected, 0.02)
    is_traceable = kind in (Direct, InAMethod, Inherited)
    assert report.quantized == (["second", "inner.0"] if is_traceable else [])


def test_torchs_transformer(device):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True, device=device)
    model, x = torch.nn.TransformerEncoder(layer, 1).eval(), torch.randn(2, 5, 16, device=device)
    original = copy.deepcopy(model)
    assert quantize_model(model).quantized == ["layers.0.linear1", "layers.0.linear2"]
    with torch.no_grad():
        assert_matches(model(x), original(x), 0.02)


def test_bad_arguments_change_nothing():
    model = Sequential(Linear(4, 4))
    for options in ({"bits": 3}, {"skip": ["1"]}, {"group_size": 7}):
        with pytest.raises(ValueError, match="must"):
            quantize_model(model, **options)
    with pytest.raises(TypeError, match="from_float"):
        quantize_model(model[0])
    assert type(model[0]) is Linear
