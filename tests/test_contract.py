"""The seven promises, for every entry in operators/. tests/sanitize checks the seventh."""

import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from conversions import scripted
from operators import OPERATORS
from references import TOLERANCE, assert_matches

SIZE = 13


def each(wanted=lambda op: True):
    chosen = [op for op in OPERATORS if wanted(op)]
    return pytest.mark.parametrize("op", chosen, ids=[op.name for op in chosen])


each_dtype = pytest.mark.parametrize(
    ("op", "dtype"),
    [pytest.param(op, dtype, id=f"{op.name}-{dtype}") for op in OPERATORS for dtype in op.dtypes],
)


def inputs_for(op, device, dtype=torch.float32, size=SIZE):
    def convert(name, tensor):
        if not tensor.is_floating_point():
            return tensor.to(device)
        wanted = dtype if name in op.payload else torch.promote_types(dtype, torch.float32)
        return tensor.to(device, wanted)

    return {name: convert(name, tensor) for name, tensor in op.sample(size).items()}


def as_tuple(outputs):
    return (outputs,) if torch.is_tensor(outputs) else tuple(outputs)


def leaves(inputs):
    return [x.detach().requires_grad_(x.is_floating_point()) for x in inputs.values()]


def with_gradients(function, inputs, canonical=lambda *outputs: outputs):
    return outputs_and_gradients(function, leaves(inputs), canonical)


def outputs_and_gradients(function, arguments, canonical=lambda *outputs: outputs):
    """The gradients are those of a fixed weighted sum."""
    outputs = canonical(*as_tuple(function(*arguments)))
    floats = [out for out in outputs if out.is_floating_point()]
    if not floats:
        return outputs
    # Eighths are exact in every type.
    weights = [
        (torch.arange(out.numel(), device=out.device) * 5 % 17 - 7).to(out.dtype).view(out.shape)
        / 8
        for out in floats
    ]
    wanted = [x for x in arguments if x.requires_grad]
    return *outputs, *torch.autograd.grad(floats, wanted, weights, materialize_grads=True)


def exactly(inputs):
    return {
        name: x.cpu().double() if x.is_floating_point() else x.cpu() for name, x in inputs.items()
    }


def assert_all_match(actual, expected, tolerance=None, least_scale=0):
    for ours, theirs in zip(as_tuple(actual), as_tuple(expected), strict=True):
        assert_matches(ours, theirs, tolerance, least_scale)


def assert_same_bits(actual, expected):
    torch.testing.assert_close(as_tuple(actual), as_tuple(expected), rtol=0, atol=0)


def assert_right(op, inputs, dtype=torch.float32, least_scale=0):
    actual = with_gradients(op.call, inputs, op.canonical)
    assert_all_match(
        actual, with_gradients(op.reference, exactly(inputs)), TOLERANCE[dtype], least_scale
    )


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(*inputs)


# 1. Right


@each_dtype
@pytest.mark.parametrize("size", [0, 1, 2, SIZE, 131])
def test_matches_reference(op, dtype, size, device):
    # In the smallest samples a whole gradient can be terms of about 1 that cancel.
    assert_right(op, inputs_for(op, device, dtype, size), dtype, least_scale=int(size <= 2))


@each()
def test_writes_every_output(op, device):
    """In deterministic mode torch fills new memory with NaN, or the largest integer."""
    torch.use_deterministic_algorithms(True)
    try:
        assert_right(op, inputs_for(op, device))
    finally:
        torch.use_deterministic_algorithms(False)


@each(lambda op: op.long_sum)
def test_a_long_sum_keeps_its_digits(op, device):
    """Terms of one sign and nearly one size, whose roundings add up and do not cancel."""
    inputs = {
        name: x.to(device, torch.float32 if x.is_floating_point() else None)
        for name, x in op.long_sum(300_000).items()
    }
    results = [
        [
            out,
            *torch.autograd.grad(
                0.3 * out.sum(),
                [x for name, x in zip(inputs, given, strict=True) if name in op.payload],
            ),
        ]
        for function, given in ((op.call, leaves(inputs)), (op.reference, leaves(exactly(inputs))))
        for out in [function(*given)]
    ]
    assert_all_match(*results, 2e-6)


# 2. Repeatable


@each_dtype
def test_same_bits_every_run(op, dtype, device):
    inputs = inputs_for(op, device, dtype, 700)
    first = with_gradients(op.call, inputs)
    for _ in range(3):
        assert_same_bits(with_gradients(op.call, inputs), first)


@each()
def test_same_bits_whatever_ran_before(op, device):
    """On the very same tensors, which are refilled behind torch's back."""
    inputs, others = inputs_for(op, device, size=700), inputs_for(op, device, size=700)
    expected = with_gradients(op.call, others)

    def raw_call(*tensors):
        raw, arguments = op.raw(*tensors)
        return raw(*arguments)

    def on_the_same_tensors():
        leaves = [x.requires_grad_(x.is_floating_point()) for x in inputs.values()]
        return outputs_and_gradients(raw_call, leaves)

    on_the_same_tensors()
    for name, x in inputs.items():
        x.data.copy_(others[name])
    assert_same_bits(on_the_same_tensors(), expected)


# 3. Differentiable


@each(lambda op: op.differentiable)
def test_gradcheck(op, device):
    arguments = leaves(inputs_for(op, device, torch.float64, 5))
    assert torch.autograd.gradcheck(
        lambda *x: as_tuple(op.call(*x))[0], arguments, check_forward_ad=True
    )


@each(lambda op: op.differentiable)
def test_second_order(op, device):
    arguments = leaves(inputs_for(op, device, torch.float64, 5))
    assert torch.autograd.gradgradcheck(op.call, arguments, fast_mode=True, check_fwd_over_rev=True)


@each(lambda op: op.differentiable)
def test_gradient_of_a_plain_sum(op, device):
    """It arrives with a stride of 0."""
    arguments = leaves(inputs_for(op, device))
    out = as_tuple(op.call(*arguments))[0]
    wanted = [x for x in arguments if x.requires_grad]
    expected = torch.autograd.grad(out, wanted, torch.ones_like(out), retain_graph=True)
    assert_same_bits(torch.autograd.grad(out.sum(), wanted), expected)


# 4. Any tensor


def transposed(x):
    axes = list(reversed(range(x.dim())))
    return x.permute(axes).contiguous().permute(axes)


def sliced(x):
    return torch.stack([x, x + 1], -1)[..., 0]


def misaligned(x):
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


def expanded(x):
    return x[..., :1].expand(x.shape) if x.is_floating_point() and x.dim() > 2 else x


def narrow_indices(x):
    return x.int() if x.dtype == torch.int64 else x


@each()
@pytest.mark.parametrize("layout", [transposed, sliced, misaligned, expanded, narrow_indices])
def test_any_layout(op, layout, device):
    inputs = {name: layout(x) for name, x in inputs_for(op, device).items()}
    before = [x.clone() for x in inputs.values()]
    assert_right(op, inputs)
    raw, arguments = op.raw(*inputs.values())
    assert_all_match(raw(*arguments), op.call(*inputs.values()))
    assert_same_bits(inputs.values(), before)


@each(lambda op: op.payload)
def test_expanded_payload(op, device):
    inputs = inputs_for(op, device)
    payload = inputs[op.payload[0]]
    assert_right(op, {**inputs, op.payload[0]: payload[:1].expand(payload.shape)})


@each(lambda op: op.payload)
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_nan_stays_with_its_outputs(op, value, device):
    inputs = inputs_for(op, device)
    payload, reached = inputs[op.payload[0]], []
    for position in range(0, payload.numel(), 1 + payload.numel() // 7):
        spoilt = {**inputs, op.payload[0]: payload.clone()}
        spoilt[op.payload[0]].view(-1)[position] = value
        actual = op.call(*spoilt.values()).cpu()
        expected = op.reference(*exactly(spoilt).values())
        clean = expected.isfinite()
        assert torch.equal(actual.isfinite(), clean)
        assert_matches(actual[clean], expected[clean])
        reached.append(clean.any() and not clean.all())
    assert any(reached)


# 5. Bad input


@each()
def test_bad_input_raises(op, device):
    inputs = inputs_for(op, device)
    for message, change in op.bad.items():
        bad = {**inputs, **change(inputs)}.values()
        with pytest.raises(RuntimeError, match=message):
            op.call(*bad)
        raw, arguments = op.raw(*bad)
        with pytest.raises(RuntimeError, match=message):
            raw(*arguments)
    assert_right(op, inputs)


@each()
def test_mixed_devices_raise(op, device):
    """Without a GPU, the meta device is the other one."""
    on_cpu = inputs_for(op, "cpu")
    inputs = {name: x.to("meta" if device == "cpu" else device) for name, x in on_cpu.items()}
    for name in list(inputs)[1:]:
        raw, arguments = op.raw(*{**inputs, name: on_cpu[name]}.values())
        with pytest.raises(RuntimeError, match=f"{name} must be on the device of"):
            raw(*arguments)


@each(lambda op: op.unchecked)
def test_unchecked_bad_input_gives_nan(op, device):
    def unchecked(*inputs):
        raw, arguments = op.raw(*inputs)
        return raw(*arguments, check=False)

    inputs = inputs_for(op, device)
    good = op.call(*inputs.values())
    for change in op.unchecked:
        out, *_ = with_gradients(unchecked, {**inputs, **change(inputs)})
        assert out.isnan().any()
    assert_same_bits(op.call(*inputs.values()), good)


# 6. At home in PyTorch


@each()
def test_opcheck(op, device):
    torch.library.opcheck(*op.raw(*leaves(inputs_for(op, device))))


@each()
def test_compile(op, device):
    torch.compiler.reset()
    compiled = torch.compile(op.call, fullgraph=True, dynamic=True)
    for size, stance in ((SIZE, "default"), (29, "fail_on_recompile")):
        inputs = inputs_for(op, device, size=size)
        with torch.compiler.set_stance(stance):
            assert_all_match(with_gradients(compiled, inputs), with_gradients(op.call, inputs))


@each()
def test_export(op, device):
    example = tuple(inputs_for(op, device).values())
    other = tuple(inputs_for(op, device, size=29).values())
    shapes = tuple(
        {axis: torch.export.Dim.DYNAMIC for axis in range(x.dim()) if x.size(axis) != y.size(axis)}
        for x, y in zip(example, other, strict=True)
    )
    file = io.BytesIO()
    torch.export.save(
        torch.export.export(Module(op.call), (example,), dynamic_shapes=(shapes,)), file
    )
    file.seek(0)
    assert_same_bits(torch.export.load(file).module()(other), op.call(*other))


@each()
def test_script_save_load(op, device):
    loaded = scripted(op.call)
    inputs = inputs_for(op, device)
    for _ in range(3):  # the executor optimises after the first runs
        assert_same_bits(with_gradients(loaded, inputs), with_gradients(op.call, inputs))


@each()
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast(op, dtype, device):
    """Only the payload is narrowed, and gradients come back in each input's own type."""
    inputs = inputs_for(op, device)
    with torch.autocast(device, dtype):
        actual = with_gradients(op.call, inputs)
    narrowed = {
        name: x.to(dtype) if op.autocasts and name in op.payload else x
        for name, x in inputs.items()
    }
    expected = with_gradients(op.call, narrowed)
    assert actual[0].dtype == expected[0].dtype
    assert_same_bits([x.double() for x in actual], [x.double() for x in expected])


@each()
def test_inference_mode(op, device):
    inputs = inputs_for(op, device).values()
    with torch.inference_mode():
        actual = op.call(*(x.clone() for x in inputs))
    assert_same_bits(actual, op.call(*inputs))


@each(lambda op: op.static and op.payload)
def test_meta(op):
    inputs = inputs_for(op, "cpu").values()
    out, expected = op.call(*(x.to("meta") for x in inputs)), op.call(*inputs)
    assert (out.shape, out.dtype, out.stride()) == (
        expected.shape,
        expected.dtype,
        expected.stride(),
    )


@each()
def test_threads(op, device):
    samples = [inputs_for(op, device, size=200 + i) for i in range(8)]
    expected = [with_gradients(op.call, inputs) for inputs in samples]

    def work(inputs):
        if device == "cpu":
            return with_gradients(op.call, inputs)
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.default_stream())
        with torch.cuda.stream(stream):
            results = with_gradients(op.call, inputs)
        stream.synchronize()
        return results

    with ThreadPoolExecutor(4) as pool:
        for actual, wanted in zip(pool.map(work, samples), expected, strict=True):
            assert_all_match(actual, wanted)


@pytest.mark.cuda
@each(lambda op: op.static)
def test_cuda_graph(op):
    """Capture fails on any wait, and a kernel on the wrong stream is missing from the replay."""
    inputs, fresh = inputs_for(op, "cuda"), inputs_for(op, "cuda")
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        with_gradients(op.call, inputs)
    with torch.cuda.graph(graph, stream=stream):
        actual = with_gradients(op.call, inputs)
    for name in inputs:
        inputs[name].copy_(fresh[name])
    graph.replay()
    assert_same_bits(actual, with_gradients(op.call, fresh))


@pytest.mark.cuda
@each(lambda op: op.static)
def test_reduce_overhead(op):
    """The first call warms up, the second is captured, and the others are replays."""
    torch.compiler.reset()
    compiled = torch.compile(op.call, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        inputs = inputs_for(op, "cuda")
        assert_all_match(with_gradients(compiled, inputs), with_gradients(op.call, inputs))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each()
def test_runs_on_the_tensors_device(op):
    assert_right(op, inputs_for(op, "cuda:1"))
    assert torch.cuda.current_device() == 0
